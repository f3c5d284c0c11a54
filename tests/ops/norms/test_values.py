import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cudnn_jax
from cudnn_jax import ops
from cudnn_jax.graph._kinds import ACTIVATIONS
from tests.support import machine
from tests.support.compare import assert_same, normal, wide
from tests.support.norms import Case, random_case
from tests.support.own_kernels import (
    assert_compiles,
    assert_matches,
    assert_rounded,
    configuration,
    with_gradients,
)

KINDS = ("layer", "rms", "batch", "instance", "group")
AFFINE = {"weight": (64,), "bias": (64,)}
BLOCKS = [
    Case("batch", (4, 9, 9, 64), AFFINE | {"skip": None}, {"activation": "relu"}),
    Case("rms", (2, 9, 4, 64), {"weight": (64,), "gate": None}, {"zero_centered_weight": True}),
    Case("layer", (3, 200, 64), {"weight": (3, 1, 64), "bias": (3, 1, 64), "pre_add": None}),
    Case("group", (2, 13, 13, 64), AFFINE, {"activation": "silu"}),
    Case("rms", (9, 64), {"weight": (64,), "pre_add": None}, in_float32=("pre_add",)),
    Case("layer", (3, 7, 64), {"weight": (3, 7, 64), "bias": (7, 1)}, {"out_dtype": "float32"}),
    Case("layer", (3, 20, 5, 6), {"weight": (), "bias": (1, 20, 1, 1)}, {"axes": 1}),
    Case("layer", (3, 5, 6, 7), {"weight": (6, 7), "bias": (7,)}, {"axes": (-2, -1)}),
    Case("rms", (4, 5, 6), {"weight": (6,), "bias": (6,)}, {"axes": (2, 0)}),
    Case("batch", (4, 8, 5, 7), {"weight": (8, 1, 1)}, {"axes": (0, 2, 3)}),
    Case("batch", (500, 3), {"weight": (3,)}),
    Case("instance", (2, 40, 520), {"weight": (2, 1, 520), "pre_add": None}),
    Case("group", (5, 64), AFFINE, {"num_groups": 4}),
    Case("layer", (70,), {"weight": (70,)}),
    Case("layer", (9, 5000), {"weight": (5000,), "bias": (5000,)}),
    Case("rms", (5, 16384), {"weight": (16384,)}, dtype="float16"),
    Case("layer", (3, 9000), {"weight": (9000,), "bias": (9000,)}),
    Case("group", (2, 300, 120), {"weight": (2, 300, 1), "skip": None}, {"num_groups": 12}),
    Case("group", (2, 4200, 8), {"weight": (2, 1, 8)}, {"num_groups": 2, "activation": "silu"}),
]


@pytest.mark.parametrize(("number", "case"), list(enumerate(BLOCKS)), ids=str)
def test_blocks_of_models_and_odd_layouts(number, case):
    with configuration(number):
        assert_matches(case.ours, case.reference, case.inputs())


@pytest.mark.parametrize("seed", machine.sampled(range(60), 7))
def test_random_cases(seed):
    case = random_case(seed)
    with configuration(seed):
        # A gradient of the sum is rounded to its dtype first, and so is that of a skip.
        roundings = 1 + bool(case.operands.keys() & {"pre_add", "skip"})
        assert_matches(case.ours, case.reference, case.inputs(), roundings)


@pytest.mark.usefixtures("h100")
@pytest.mark.parametrize("implementation", ["cudnn", "xla"])
@pytest.mark.parametrize(
    "case",
    machine.sampled(
        [
            *(Case(kind, (4, 6, 64), AFFINE) for kind in KINDS[:4]),
            Case("rms", (12, 64), {"weight": (64,)}, {"zero_centered_weight": True}),
            Case("layer", (3, 7, 24), {"pre_add": None}, dtype="float32"),
            *(BLOCKS[i] for i in (0, 1, 2, 7, 9)),
        ],
        2,
    ),
    ids=str,
)
def test_other_implementations(case, implementation):
    function = functools.partial(case.ours, implementation=implementation)
    exact = with_gradients(case.reference, jax.tree.map(jnp.float32, case.inputs()))
    assert_same(with_gradients(function, case.inputs()), exact, 2**-7)


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("name", sorted(ACTIVATIONS))
def test_activations_at_their_kinks_and_far_out(name):
    """With a weight of 0, the activation sees exactly the skip."""
    points = np.float32([0, 1e-6, 1e-3, 0.04, 0.24, 0.26, 0.5, 1, 2, 3, 4, 6, 7, 20, 100, 1e4])
    z = np.concatenate([points, -points, [np.nan]]).astype(np.float32)

    def ours(z):
        options = {"skip": z, "activation": name, "implementation": "triton"}
        return ops.rms_norm_forward_jax(jnp.ones_like(z), 0.0, **options)

    def value_and_slope(f, z):
        return jax.device_get(jax.jit(lambda z: (f(z), jax.grad(lambda z: f(z).sum())(z)))(z))

    actual = value_and_slope(ours, z)
    with jax.enable_x64():
        expected = value_and_slope(ACTIVATIONS[name], z.astype(np.float64))
    far = np.abs(z) > 1
    np.testing.assert_allclose(actual[0][~far], expected[0][~far], 1e-5, 1e-12)
    np.testing.assert_allclose(actual[0][far], expected[0][far], 1e-5, 1e-6)
    np.testing.assert_allclose(actual[1][:-1], expected[1][:-1], 1e-5, 2e-5)


@pytest.mark.usefixtures("kernels")
def test_a_flat_activation_stops_an_infinite_cotangent():
    def loss(x):
        return jnp.sqrt(
            ops.rms_norm_forward_jax(x, activation="relu", implementation="triton")
        ).sum()

    assert jnp.isfinite(jax.grad(loss)(normal(0, (4, 16), "float32"))).all()


@pytest.mark.parametrize(
    ("kind", "implementation"),
    [(k, i) for k in KINDS for i in ("triton", "cudnn", "xla") if (k, i) != ("group", "cudnn")],
)
def test_a_mean_of_a_thousand_deviations(kind, implementation):
    x = normal(0, (2, 700, 64), "float32") + 1000
    x = x.at[0, 0].add(30)  # The first value is no guide to the mean.
    case, y = Case(kind, x.shape), wide(x)
    axes = {"batch": (0, 1), "instance": 1, "group": (1, 3)}.get(kind, 2)
    y = y.reshape(2, 700, 32, 2) if kind == "group" else y
    y = y - y.mean(axes, keepdims=True) * (kind != "rms")
    expected = (y / np.sqrt((y * y).mean(axes, keepdims=True))).reshape(x.shape)
    with configuration(0):
        actual = jax.jit(lambda x: case.ours({"x": x}, implementation))(x)
    np.testing.assert_allclose(actual, expected, 1e-4, 1e-3)  # One unit of x is 6e-5.


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("kind", KINDS)
def test_nan_stays_within_its_statistics_and_constants_give_zeros(kind):
    case = Case(kind, (3, 5, 64))
    x = jnp.full(case.shape, 3.0, jnp.bfloat16).at[1, 2, 7].set(jnp.nan)
    np.testing.assert_allclose(wide(case.ours({"x": x})), wide(case.ours({"x": x}, "xla")), 0, 1e-3)


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("kind", KINDS)
def test_an_empty_batch(kind):
    case = Case(kind, (0, 5, 64), AFFINE)
    out, gradients = with_gradients(case.ours, case.inputs())
    assert out.shape == case.shape and not gradients["bias"].any() and not gradients["weight"].any()


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("implementation", ["triton", "cudnn", "xla"])
def test_batch_norm_trains_and_infers_as_flax_does(implementation):
    linen = pytest.importorskip("flax.linen")
    x, weight, bias = (normal(i, s, "float32") for i, s in enumerate([(6, 5, 8), (8,), (8,)]))
    running = {"mean": normal(3, (8,), "float32"), "var": jnp.full(8, 2.0)}

    def flax(inputs, is_inference):
        layer = linen.BatchNorm(is_inference, momentum=0.9, epsilon=1e-6)
        parameters = {"scale": inputs["weight"], "bias": inputs["bias"]}
        variables = {"params": parameters, "batch_stats": running}
        out, new = layer.apply(variables, inputs["x"], mutable="batch_stats")
        new = jax.lax.stop_gradient(new["batch_stats"])
        return out if is_inference else (out, new["mean"], new["var"])

    def ours(inputs, is_inference):
        options = {"running_mean": running["mean"], "running_variance": running["var"]}
        with cudnn_jax.config(implementation=implementation):
            result = ops.batch_norm_forward_jax(
                **inputs, **options, use_running_average=is_inference, momentum=0.9
            )
        return (
            result if is_inference else (result.out, result.running_mean, result.running_variance)
        )

    for mode in (False, True):
        functions = (functools.partial(f, is_inference=mode) for f in (ours, flax))
        assert_matches(*functions, {"x": 3 * x + 1, "weight": weight, "bias": bias})


@pytest.mark.parametrize("implementation", ["triton", "xla"])
@pytest.mark.parametrize(("shape", "run"), [((6, 48), 3), ((2, 4, 2064), None), ((1, 16), None)])
def test_rotation_and_amax(shape, run, implementation):
    inputs = {"x": normal(0, shape), "weight": normal(1, shape[-1:])}
    matrix = np.float32([[(-1) ** (i & j).bit_count() / 4 for j in range(16)] for i in range(16)])

    def ours(inputs):
        options = {"rows_per_cta": run, "implementation": implementation}
        result = ops.rmsnorm_rht_amax_forward_jax(**inputs, **options)
        return result.out, result.amax

    def reference(inputs):
        y = Case("rms", shape, options={"epsilon": 1e-5}).reference(inputs)
        out = (y.reshape(-1, 16) @ matrix).reshape(shape)
        runs = jnp.abs(out).reshape(*shape[:-2], -1, (run or min(2, shape[-2])) * shape[-1])
        return out, jax.lax.stop_gradient(runs.max(-1))

    with configuration(shape[0]):
        assert_matches(ours, reference, inputs)
        amax = ours(inputs | {"x": inputs["x"].at[..., 0, 3].set(jnp.nan)})[1]
    assert jnp.isnan(amax[..., 0]).all() and jnp.isfinite(amax[..., 1:]).all()


@pytest.mark.parametrize(("rows", "entries"), [(1184, 148), (1176, 294), (590, 295), (7, 7)])
def test_the_default_run_of_an_amax(rows, entries):
    x = jax.ShapeDtypeStruct((rows, 16), "bfloat16")
    assert jax.eval_shape(ops.rmsnorm_rht_amax_forward_jax, x).amax.shape == (entries,)


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("case", [BLOCKS[i] for i in (0, 1, 4, 11)], ids=str)
def test_backward_function_with_fused_work(case):
    forward, backward = (getattr(ops, f"{case.kind}_norm_{d}_jax") for d in ("forward", "backward"))
    inputs, options = case.inputs(), case.options | {"implementation": "triton"}
    out, saved = forward(**inputs, **options, return_residual=True)
    expected = jax.vjp(lambda inputs: forward(**inputs, **options), inputs)[1](out)[0]
    gradients = vars(backward(out, out, saved, **inputs, **options))
    assert_rounded({n: x for n, x in gradients.items() if x is not None}, expected, 0)


@pytest.mark.usefixtures("kernels")
def test_saved_is_the_same_on_every_implementation():
    for kind in KINDS[:4]:
        function = getattr(ops, f"{kind}_norm_forward_jax")
        first, *others = (
            function(normal(0, (4, 6, 64)), return_residual=True, implementation=name)[1]
            for name in ("xla", "triton", "cudnn")
        )
        assert_rounded(others, [first, first])


@pytest.mark.parametrize("case", BLOCKS[:3], ids=str)
def test_kernels_compile(case):
    assert_compiles(functools.partial(with_gradients, case.ours), case.inputs())


def test_the_rotating_kernels_compile():
    def rotated(inputs):
        return jax.tree.leaves(ops.rmsnorm_rht_amax_forward_jax(**inputs))

    assert_compiles(functools.partial(with_gradients, rotated), {"x": normal(0, (8, 64))})
