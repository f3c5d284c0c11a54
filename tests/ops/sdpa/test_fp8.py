"""FP8 attention against float32 attention on the numbers that its inputs stand for."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import cudnn_jax
from cudnn_jax import ops
from tests.support import machine
from tests.support.attention import Case, naive, visible
from tests.support.compare import assert_same, normal, wide
from tests.support.transforms import emulated_devices, make_mesh, stack

pytestmark = pytest.mark.usefixtures("kernels")

E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"
SCALES = {"query_scale": 0.5, "key_scale": 1.5, "value_scale": 3.0, "out_scale": 0.125}
GRADIENT_SCALES = {
    "d_out_scale": 2.0**-10,
    "d_query_scale": 2.0**-14,
    "d_key_scale": 2.0**-13,
    "d_value_scale": 2.0**-12,
}
fp8_case = functools.partial(Case, queries=256, keys=256, head_dim=128, dtype=E4M3)
# Each with the kernels of its forward pass, and of its backward pass given an e5m2 cotangent.
CASES = [
    (fp8_case(), "sdpa_fp8", "sdpa_fp8_backward"),
    (fp8_case(is_causal=True, key_heads=2, dtype=E5M2), "sdpa_fp8", "sdpa_fp8_backward"),
    (fp8_case(window=(30, 9)), "sdpa_fp8", "sdpa_fp8_backward"),
    (fp8_case(keys=384, is_causal=True, bottom_right=True), "sdpa_fp8", "sdpa_fp8_backward"),
    (fp8_case(queries=200, keys=77, window=(30, 0)), "sdpa_fp8", "sdpa_backward"),
    (fp8_case(queries=77, keys=77, head_dim=40), "sdpa_fp8", "sdpa_backward"),
    (fp8_case(head_dim=192, value_dim=128), "sdpa_fp8", "sdpa_backward"),
    (fp8_case(head_dim=256, keys=1024), "sdpa_fp8", "sdpa_backward"),
    (fp8_case(queries=1, keys=512, key_heads=1), "sdpa", "sdpa_backward"),
    (fp8_case(is_causal=True, softcap=2.0, alibi="n"), "sdpa", "sdpa_backward"),
    (fp8_case(bias="nts", bias_dtype="float32", sinks="n"), "sdpa", "sdpa_backward"),
    (fp8_case(key_lengths=(0, 100), query_lengths=(256, 30)), "sdpa", "sdpa_backward"),
]


def tolerance(*dtypes):
    """Weights and results are each rounded, by a quarter of eps on average."""
    return max(float(jnp.finfo(dtype).eps) for dtype in dtypes) / 2


def exact(case, inputs, d_out):
    real = {n: x.astype("float32") * SCALES.get(f"{n}_scale", 1) for n, x in inputs.items()}
    seen = visible(case.logits_shape(), case.options())
    out, pull_back = jax.vjp(lambda x: naive(x, seen, case.head_dim**-0.5, case.options())[0], real)
    return out, pull_back(d_out)[0]


@pytest.mark.parametrize(("case", "forward", "backward"), machine.sampled(CASES, 3), ids=str)
def test_both_passes_with_scales_and_amax(case, forward, backward):
    inputs = case.inputs()
    options = case.options() | SCALES | {"implementation": "cudnn", "return_amax": True}
    d_out = normal(5, (*inputs["query"].shape[:3], inputs["value"].shape[3]), E5M2)

    @jax.jit
    def run(inputs, d_out):
        result, lse = ops.sdpa_forward_jax(**inputs, **options, return_residual=True)
        return result, ops.sdpa_backward_jax(
            d_out, result, lse, **inputs, **options, **GRADIENT_SCALES
        )

    kinds = [c.steps[0].nodes[0].kind for c in cudnn_jax.explain(run, inputs, d_out)]
    assert kinds == [forward, backward]
    result, gradients = run(case.with_nan_padding(inputs), d_out)
    with jax.default_device(jax.devices("cpu")[0]):
        on_cpu = jax.device_get((inputs, d_out.astype("float32") * GRADIENT_SCALES["d_out_scale"]))
        out, expected = jax.jit(functools.partial(exact, case))(*on_cpu)
    assert result.out.dtype == case.dtype and result.max_logit is None
    assert_same(wide(result.out) * SCALES["out_scale"], out, tolerance(case.dtype))
    np.testing.assert_allclose(result.amax, abs(wide(out)).max(), rtol=tolerance(case.dtype))
    for name in ("query", "key", "value"):
        stored = getattr(gradients, name)
        assert stored.dtype == E5M2
        assert_same(
            wide(stored) * GRADIENT_SCALES[f"d_{name}_scale"], expected[name], tolerance(E5M2)
        )
        amax = getattr(gradients.amax, name)
        np.testing.assert_allclose(amax, abs(wide(expected[name])).max(), rtol=2 * tolerance(E5M2))


@pytest.mark.parametrize("implementation", ["cudnn", "xla"])
def test_vjp_gives_the_gradients_of_the_stored_numbers_and_the_scales(implementation):
    case = fp8_case(queries=128, keys=128, head_dim=32, is_causal=True)
    inputs, scales = case.inputs(), jax.tree.map(jnp.float32, SCALES)
    attend = functools.partial(ops.sdpa_forward_jax, is_causal=True, implementation=implementation)

    def oracle(inputs, scales):
        real = {name: x * scales[f"{name}_scale"] for name, x in inputs.items()}
        return naive(real, np.tri(128, dtype=bool)[None, None], 32**-0.5)[0] / scales["out_scale"]

    out, pull_back = jax.vjp(lambda x, s: attend(**x, **s), inputs, scales)
    d_out = normal(5, out.shape, E4M3)
    as_float = functools.partial(jax.tree.map, lambda x: x.astype("float32"))
    expected = jax.vjp(oracle, as_float(inputs), scales)[1](as_float(d_out))
    assert_same(pull_back(d_out), expected, tolerance(E4M3))

    lse = attend(**inputs, **scales, return_residual=True)[1]
    direct = ops.sdpa_backward_jax(
        d_out, out, lse, **inputs, **scales, is_causal=True, implementation=implementation
    )
    assert_same({name: getattr(direct, name) for name in inputs}, expected[0], tolerance(E4M3))


def attend(inputs, **options):
    return ops.sdpa_forward_jax(
        **inputs, **{"implementation": "cudnn", "return_amax": True} | options
    )


@pytest.mark.parametrize("implementation", ["cudnn", "xla"])
def test_output_saturates_and_amax_tells(implementation):
    result = attend(fp8_case().inputs(), out_scale=2.0**-12, implementation=implementation)
    assert abs(wide(result.out)).max() == 448 and result.amax * 2**12 > 448


def test_without_amax():
    inputs = fp8_case().inputs()
    assert_same(attend(inputs, return_amax=False), attend(inputs).out, 0)


def test_traced_scale():
    inputs = fp8_case().inputs()
    traced = jax.jit(lambda scale: attend(inputs, scale=scale))
    assert_same(traced(0.2), attend(inputs, scale=0.2), tolerance(E4M3))
    assert np.isnan(wide(traced(-0.2).out)).all(), "the kernel cannot take it, and must not pretend"


def test_each_lane_has_its_own_scale_and_amax():
    inputs, scales = fp8_case().inputs(), jnp.array([1.0, 4.0])
    mapped = jax.vmap(lambda scale: attend(inputs, value_scale=scale))(scales)
    assert_same(mapped, stack([attend(inputs, value_scale=scale) for scale in scales]), 0)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_amax_on_a_mesh_is_the_largest_of_all_shards(axis_type):
    def run(inputs):
        result, lse = attend(inputs, return_residual=True)
        options = {"implementation": "cudnn", "return_amax": True}
        return result, ops.sdpa_backward_jax(inputs["query"], result, lse, **inputs, **options)

    with emulated_devices() as devices:
        inputs = dataclasses.replace(fp8_case(), queries=16, keys=16).inputs()
        expected = run(inputs)
        with jax.set_mesh(make_mesh(devices, (2, 2), axis_type)):
            assert_same(jax.jit(run)(jax.device_put(inputs, P("x", None, "y"))), expected)
