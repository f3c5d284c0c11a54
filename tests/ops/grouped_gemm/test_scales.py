"""FP8 and int8 factors, against the products of what they stand for."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from tests.support import machine
from tests.support.compare import assert_same, normal
from tests.support.grouped import Case
from tests.support.own_kernels import with_gradients
from tests.support.transforms import emulated_devices, make_mesh

E4M3, E5M2 = jnp.float8_e4m3fn, jnp.float8_e5m2
M, E, K, N = 140, 3, 320, 256
PLAIN = Case((133, 0, 4), M, K, N, terms=("bias",))
GATED = Case((133, 0, 4), M, K, N, "silu", ("router_weight",))
FEW = Case((3, 0, 4), 8, K, N)
CASES = [
    (PLAIN, E4M3, E4M3, (M, 3), (E, 3, 2)),
    (PLAIN, E4M3, E4M3, (), ()),
    (FEW, jnp.bfloat16, jnp.int8, None, (E, 1, N)),
    (PLAIN, E5M2, E4M3, (M, 1), (E, 1, N)),
    (GATED, E4M3, E4M3, (M, 1), (E, 3, N)),
    (GATED, E4M3, E4M3, (M, 3), (E, 3, 2)),
    (GATED, E4M3, E4M3, (), (E, 1, 1)),
    (PLAIN, jnp.float16, E4M3, None, (E, 3, 2)),
    (PLAIN, E4M3, E4M3, (1, 3), (1, 1, 2)),
    (PLAIN, E4M3, E4M3, None, None),
    (Case((500,), 512, 136, 128), jnp.bfloat16, E4M3, None, (1, 2, 1)),
    (FEW, E4M3, E4M3, (8, 3), (E, 3, 2)),
]
SCALES = {"a": "a_scale", "b": "b_scale", "gate_weight": "gate_scale", "up_weight": "up_scale"}


def quantized(case, a_dtype, b_dtype, a_shape, b_shape):
    inputs, draw = case.inputs(), np.random.default_rng(0)
    for name in [name for name in inputs if name in SCALES]:
        dtype, shape, gain = (a_dtype, a_shape, 1) if name == "a" else (b_dtype, b_shape, 256)
        inputs[name] = (inputs[name] * gain).astype(dtype)
        if shape is not None:
            inputs[SCALES[name]] = jnp.asarray(draw.uniform(0.3, 3, shape) / gain, "float32")
    return inputs


def expected(case, inputs):
    wide = {name: x.astype("float32") for name, x in inputs.items()}
    for name, scale in SCALES.items():
        if scale in wide:
            x, scale = wide[name], wide[scale]
            pairs = zip(x.shape, scale.shape, strict=False)
            index = [np.arange(n) // (1 if m == n else n if m == 1 else 128) for n, m in pairs]
            wide[name] = x * scale[np.ix_(*index)]
    return case.expected(wide)


@pytest.mark.parametrize(("case", "a", "b", "a_shape", "b_shape"), machine.sampled(CASES, 2))
def test_values_and_gradients(case, a, b, a_shape, b_shape, kernels):
    inputs = quantized(case, a, b, a_shape, b_shape)
    moving = {name: x for name, x in inputs.items() if x.itemsize > 1}
    exact = with_gradients(lambda x: expected(case, inputs | x), moving)
    for implementation in ("triton", "xla"):
        out, gradients = with_gradients(lambda x, i=implementation: case(inputs | x, i), moving)
        assert_same(out, exact[0])
        assert_same(gradients, exact[1], 2**-5)  # In a scale's, rounded terms cancel.


def test_gradients_of_stored_numbers_have_their_dtype(kernels):
    inputs = quantized(FEW, E4M3, E4M3, (), (E, 1, 1))
    actual, exact = (with_gradients(f, inputs)[1] for f in (FEW, lambda x: expected(FEW, x)))
    assert actual["a"].dtype == actual["b"].dtype == E4M3
    assert_same(actual, exact, 2**-4)


def test_a_higher_precision_sums_in_float32(kernels):
    case = Case((40,), 40, depth=8192, columns=64)
    inputs = {name: jnp.abs(x * 8).astype(E4M3) for name, x in case.inputs().items()}
    out = case(inputs, precision="highest", out_dtype="float32")
    assert_same(out, expected(case, inputs), 2**-10)  # Within a block, a sum is cut to 14 bits.


def test_nan_in_spare_rows_reaches_no_scale(kernels):
    inputs = quantized(FEW, E4M3, E4M3, (), ())
    inputs["a"] = inputs["a"].at[7].set(jnp.nan)
    for implementation in ("triton", "xla"):
        results = with_gradients(lambda x, i=implementation: FEW(x, i), inputs)
        assert all(jnp.isfinite(x).all() for x in jax.tree.leaves(results))


def test_blocks_follow_shards_that_cut_them():
    case = Case((3, 0, 4), 8, 128, N)
    with emulated_devices() as devices:
        inputs = quantized(case, E4M3, E4M3, (8, 1), (E, 1, 2))
        exact = expected(case, inputs)
        with jax.set_mesh(make_mesh(devices, (4, 2), AxisType.Explicit)):
            specs = {"a": P("y"), "b": P(None, None, "x")}
            placed = {n: jax.device_put(x, specs.get(n, P())) for n, x in inputs.items()}
            assert_same(jax.jit(case)(placed), exact)


def test_scales_of_lanes(kernels):
    inputs = quantized(FEW, E4M3, E4M3, (), (E, 3, 1))
    lanes = {
        n: jnp.stack([x, x * (2 + normal(0, x.shape, "float32") / 4)])
        for n, x in inputs.items()
        if "scale" in n
    }
    actual, exact = (
        jax.vmap(lambda x, f=f: f(inputs | x))(lanes) for f in (FEW, lambda x: expected(FEW, x))
    )
    assert_same(actual, exact)


@pytest.mark.parametrize(
    ("dtype", "value", "scale", "cotangent"),
    [("float16", 0.01, 1000.0, 1.0), ("float16", 20, 1e-8, 1e5), ("bfloat16", 1, 1.003, 1.0)],
)
def test_a_wide_result_keeps_its_range_and_precision(dtype, value, scale, cotangent, kernels):
    case = Case((512,), 512, 4, 4)
    a, b = jnp.full((512, 4), value, dtype), jnp.full((1, 4, 4), 100, "int8")
    out, pull_back = jax.vjp(
        lambda s: case({"a": a, "b": b}, b_scale=s, out_dtype="float32"), scale
    )
    unscaled = 400 * float(a[0, 0])
    np.testing.assert_allclose(out, unscaled * scale, 1e-5)
    np.testing.assert_allclose(
        pull_back(jnp.full_like(out, cotangent))[0], 2048 * unscaled * cotangent, 2**-9
    )


def test_a_python_scale_suits_the_kernel_under_x64(kernels):
    with jax.enable_x64(True):
        assert_same(FEW(FEW.inputs(), a_scale=2.0), 2 * FEW(FEW.inputs()))
