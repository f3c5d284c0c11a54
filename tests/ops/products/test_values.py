import functools
import itertools
import json
import random
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cudnn_jax
from cudnn_jax import ops
from cudnn_jax._runtime import native
from cudnn_jax._runtime.step import FLOATS, FP8
from cudnn_jax.graph import _launch
from cudnn_jax.graph._kinds import ACTIVATIONS
from tests.support import machine, products
from tests.support.compare import assert_same, normal, wide
from tests.support.products import Case, assert_matches, kinds

pytestmark = pytest.mark.usefixtures("h100")

RELU = {"activation": "relu"}


def conv(x, weight, op="conv", **options):
    return Case(op, {"x": x, "weight": weight, "bias": weight[-1:]}, RELU | options)


def glu(**options):
    weights = {"gate_weight": (32, 48), "up_weight": (32, 48)}
    return Case(
        "gemm_glu", {"x": (2, 40, 32), **weights, "gate_bias": (48,), "up_bias": (48,)}, options
    )


CASES = [
    conv((2, 16, 4), (3, 4, 16), strides=2, dilation=2),
    conv((2, 16, 16), (3, 4, 16), strides=2, dilation=2, groups=4),
    conv((2, 16, 1), (3, 1, 16), strides=2, dilation=2),
    conv((2, 12, 12, 3), (3, 3, 3, 16), strides=2),
    conv((2, 16, 8), (4, 8, 8), padding="CAUSAL", dilation=2),
    conv((2, 9, 9, 8), (7, 7, 1, 8), groups=8, activation="gelu"),
    conv((2, 6, 6, 16), (4, 4, 16, 8), "conv_transpose", strides=2, activation="silu"),
    conv((1, 5, 5, 8), (2, 2, 8, 8), "conv_transpose", strides=3, padding="VALID"),
    Case("matmul", {"a": (3, 40, 32), "b": (32, 24), "bias": (3, 1, 24)}, {"activation": "gelu"}),
    Case("matmul", {"a": (1, 1), "b": (1, 1)}),
    Case(
        "conv",
        {"x": (3, 9, 9, 16), "weight": (3, 3, 16, 8), "bias": (3, 8)},
        {"activation": "silu"},
    ),
    glu(),
    glu(activation=lambda gate, up: jnp.minimum(gate, 1) * jax.nn.sigmoid(1.7 * gate) * (up + 1)),
    conv((2, 8, 12, 3), (4, 3, 3, 16), strides=(4, 3)),
    conv((2, 9, 3), (4, 3, 8), strides=4),
    STEM := conv((2, 16, 16, 3), (7, 7, 3, 64), strides=2),
]
SWEEP = [*map(products.random_convolution, range(48)), *map(products.random_matmul, range(24))]


def name(case):
    return str(case).partition("<function")[0]


@pytest.mark.parametrize("case", CASES + machine.sampled(SWEEP, 24), ids=name)
def test_matches(case):
    # Half the cases get the kernel that all shapes share, and the others cuDNN's first choice.
    with cudnn_jax.config(reproducible=zlib.crc32(name(case).encode()) % 2 == 0):
        assert_matches(case.ours, case.reference, case.inputs())


@pytest.mark.parametrize("case", [*CASES[11:13], glu(activation="gelu")], ids=name)
def test_gated_unit_on_our_kernels(case):
    assert_matches(
        functools.partial(case.ours, implementation="triton"), case.reference, case.inputs()
    )


def test_our_kernels_refuse_a_gated_unit_with_a_bias_for_each_row():
    inputs = glu().inputs() | {"up_bias": normal(0, (40, 48))}
    with pytest.raises(cudnn_jax.UnsupportedError, match=r"one up_bias of \[48\]"):
        glu().ours(inputs, "triton")


@pytest.mark.parametrize("case", [CASES[10], CASES[6], CASES[8], CASES[11]], ids=name)
def test_definition_and_backward_function_match(case):
    inputs = case.inputs()
    exact = {name: x.astype("float32") for name, x in inputs.items()}
    expected = jax.jit(functools.partial(products.with_gradients, case.reference))(exact)

    @functools.partial(jax.jit, static_argnums=0)
    def both(implementation):
        out, saved = case.ours(inputs, implementation, return_residual=True)
        d_out = normal(99, out.shape)
        return {"out": out} | case.gradients(d_out, out, saved, inputs, implementation)

    assert_same(both("xla"), expected)
    assert_same(both("cudnn"), expected)


@pytest.mark.parametrize("seed", machine.sampled(range(24), 6))
def test_few_channels_are_merged_and_each_nan_stays_in_its_windows(seed):
    rng = random.Random(seed)
    axes, channels = rng.choice([1, 2, 3]), rng.choice([1, 2, 3])

    def each(*choices):
        return tuple(rng.choice(choices) for _ in range(axes))

    pairs = tuple(zip(each(-1, 0, 4), each(-2, 0, 5), strict=True))
    options = {"strides": each(1, 2), "dilation": each(1, 2), "activation": None}
    options["padding"] = rng.choice(["SAME", "VALID", "CAUSAL", pairs])
    case = conv(
        (2, *each(8, 9)[1:], rng.choice([18, 21]), channels),
        (*each(2, 3)[1:], 7, channels, 96),
        **options,
    )
    inputs = case.inputs()
    (step,) = cudnn_jax.explain(case.ours, inputs)[0].steps
    assert step.operands[0].shape[-1] >= 7 * channels
    assert_matches(case.ours, case.reference, inputs)
    inputs["x"] = inputs["x"].at[(0, *each(3, 4, 5), 0)].set(jnp.nan)
    with jax.default_device(jax.devices("cpu")[0]):
        expected = np.isnan(case.reference(jax.device_get(inputs)))
    np.testing.assert_array_equal(np.isnan(case.ours(inputs)), expected)


def backward_on(implementation, case, inputs):
    out, saved = case.ours(inputs, "xla", return_residual=True)
    d_out = normal(99, out.shape).astype(out.dtype)
    return case.gradients(d_out, out, saved, inputs, implementation)


RAGGED = {"a": (2, 70, 16), "b": (16, 131), "bias": (131,), "skip": (70, 131)}
SMOOTH = [
    *(Case("matmul", RAGGED, {"activation": each}) for each in sorted({*ACTIVATIONS} - {"relu"})),
    *(each for each in CASES + SWEEP if each.options.get("activation") in ("silu", "gelu")),
]


@pytest.mark.parametrize("case", machine.sampled(SMOOTH, 9), ids=name)
def test_our_kernel_takes_gradients_through_the_activation(case):
    inputs = case.inputs()
    machine.fill_free_memory_with_nan()
    actual = jax.jit(functools.partial(backward_on, "triton", case))(inputs)
    assert all(x.dtype == case.dtype for x in actual.values())
    assert_same(actual, jax.jit(functools.partial(backward_on, "xla", case))(inputs), 2**-5)


@pytest.mark.parametrize(
    ("options", "reproducible", "words"),
    [
        (RELU, False, "other than ReLU"),
        ({"activation": "gelu", "out_scale": 2}, False, "unscaled"),
        ({"activation": "gelu"}, True, "not fixed"),
    ],
)
def test_what_our_kernel_for_the_activation_refuses(options, reproducible, words):
    case = Case("matmul", RAGGED, options)
    refusal = pytest.raises(cudnn_jax.UnsupportedError, match=words)
    with cudnn_jax.config(reproducible=reproducible), refusal:
        backward_on("triton", case, case.inputs())


@pytest.mark.parametrize("activation", machine.sampled(sorted(ACTIVATIONS), 4))
def test_activation_is_fused_and_right_on_extreme_values(activation):
    values = [0, 1e-4, 0.3, 1, 2.9, 7, 30, 100, 1e4, 1e30, np.inf, np.nan]
    bias = jnp.array(values + [-x for x in values], jnp.float32)
    a, b = jnp.zeros((8, 8)), jnp.zeros((8, 24))

    def run(bias):
        return ops.matmul_forward_jax(a, b, bias, activation=activation, implementation="cudnn")

    expected = ACTIVATIONS[activation](bias)
    np.testing.assert_allclose(run(bias)[3], expected, rtol=2e-3, atol=2e-4)
    assert len(kinds(run, bias)[0]) > 1 + (activation != "identity")


def on_every_engine(function, inputs, monkeypatch):
    """The step of a call with one launch, and its result on each of cuDNN's engines."""
    results = {}
    with cudnn_jax.config(reproducible=True):
        (step,) = cudnn_jax.explain(function, inputs)[0].steps
        engines = native.engines(step, 0) if machine.HAS_GPU else ['{"id": "emulated"}']
        for engine in {json.loads(each)["id"]: each for each in engines}.values():
            monkeypatch.setattr(native, "plan", lambda s, *_, e=engine: native.build(s, e, 0))
            if machine.HAS_GPU:
                jax.clear_caches()
            results[engine] = function(inputs)
    return step, results


@pytest.mark.parametrize("activation", [None, "relu"])
@pytest.mark.parametrize("case", [CASES[3], STEM, conv((2, 8, 8, 32), (3, 3, 32, 32))], ids=name)
def test_nan_passes_through_every_engine_of_a_convolution(case, activation, monkeypatch):
    inputs = case.inputs()
    inputs["x"] = inputs["x"].at[0, 0, 0, 0].set(jnp.nan).at[1, 5, 5, 0].set(jnp.nan)
    case = Case(case.op, case.shapes, case.options | {"activation": activation})
    with jax.default_device(jax.devices("cpu")[0]):
        expected = np.isnan(case.reference(jax.device_get(inputs)))
    for engine, out in on_every_engine(case.ours, inputs, monkeypatch)[1].items():
        np.testing.assert_array_equal(np.isnan(out), expected, engine)


MIXED = [
    (op, epilogue, *dtypes)
    for dtypes in itertools.product((*FLOATS[::-1], FP8[0]), FLOATS)
    for op, epilogue in itertools.product(("matmul", "conv"), ("", "bias"))
    if dtypes[0] != dtypes[1]
]


@pytest.mark.parametrize(("op", "epilogue", "factors", "result"), machine.sampled(MIXED, 7))
def test_every_engine_writes_the_dtype_that_is_asked(op, epilogue, factors, result, monkeypatch):
    shapes = [(2, 16, 32), (32, 16)] if op == "matmul" else [(2, 8, 8, 32), (3, 3, 32, 16)]
    case = Case(
        op, dict(zip(["a", "b"] if op == "matmul" else ["x", "weight"], shapes, strict=True))
    )
    inputs = {name: x.astype(factors) for name, x in case.inputs().items()}
    inputs |= {"bias": normal(5, (16,), result)} if epilogue else {}
    expected = case.reference({name: x.astype("float32") for name, x in inputs.items()})
    run = functools.partial(case.ours, out_dtype=result)
    step, outs = on_every_engine(run, inputs, monkeypatch)
    assert step.results[0].dtype in ("float32", step.operands[0].dtype) or factors in FP8
    for out in outs.values():
        assert out.dtype == result
        assert_same(out, expected)


def test_gradients_of_a_float32_product_of_bfloat16_factors():
    case = Case("matmul", {"a": (2, 5, 16), "b": (16, 8)})
    assert_matches(functools.partial(case.ours, out_dtype="float32"), case.reference, case.inputs())


@pytest.mark.parametrize("implementation", ["cudnn", "xla"])
def test_a_bias_gradient_is_summed_in_float32(implementation):
    a, b, bias = (jnp.ones(shape, jnp.bfloat16) for shape in ((24, 64, 8), (8, 8), (8,)))
    layer = functools.partial(ops.matmul_forward_jax, a, b, implementation=implementation)
    assert (jax.vjp(layer, bias)[1](a)[0] == 24 * 64).all()


@pytest.mark.parametrize("implementation", ["cudnn", "xla"])
def test_a_weight_gradient_is_summed_in_float32(implementation):
    a, b, d_out = (jnp.ones(s, jnp.bfloat16) for s in ((4, 320, 24), (24, 16), (4, 320, 16)))
    layer = functools.partial(ops.matmul_forward_jax, implementation=implementation)
    _, d_b = jax.jit(lambda a, b, d_out: jax.vjp(layer, a, b)[1](d_out))(a, b, d_out)
    assert (d_b == 4 * 320).all()


def test_each_pass_is_as_few_launches_as_it_can_be():
    shapes = {"x": (2, 8, 8, 16), "weight": (3, 3, 16, 16), "bias": (2, 16), "skip": (2, 4, 4, 16)}
    case = Case("conv", shapes, RELU | {"strides": 2})
    launches = kinds(functools.partial(products.with_gradients, case.ours), case.inputs())
    assert sorted(launches) == [
        ["conv", "add", "add", "max", "ne", "select"],
        ["conv_data_gradient"],
        ["conv_weight_gradient"],
    ]


@pytest.mark.parametrize("activation", [None, "leaky_relu"])
def test_highest_precision_is_never_tf32(activation):
    case = Case(
        "conv",
        {"x": (2, 9, 9, 64), "weight": (3, 3, 64, 32), "bias": (32,)},
        {"activation": activation},
        "float32",
    )
    inputs = case.inputs()
    with jax.default_matmul_precision("highest"):
        actual, expected = (products.with_gradients(f, inputs) for f in (case.ours, case.reference))
    assert_same(actual, expected, 4e-6)


def test_highest_precision_matmul_is_refused():
    a = normal(0, (64, 64), "float32")
    with pytest.raises(cudnn_jax.UnsupportedError, match="less precise than was asked"):
        ops.matmul_forward_jax(a, a, precision="highest", implementation="cudnn")


@pytest.mark.parametrize(
    "case",
    [
        Case("matmul", {"a": (0, 8), "b": (8, 8), "bias": (8,)}),
        Case("matmul", {"a": (4, 0), "b": (0, 8), "bias": (8,)}),
        conv((1, 2, 8), (1, 8, 8), strides=2, padding=[(2, -2)], activation=None),
        conv((0, 4, 8), (3, 8, 8)),
        conv((2, 2, 8), (3, 8, 8), padding="VALID"),
    ],
    ids=name,
)
def test_empty_arrays_and_windows(case):
    actual, expected = (
        products.with_gradients(f, case.inputs()) for f in (case.ours, case.reference)
    )
    jax.tree.map(lambda a, e: np.testing.assert_allclose(wide(a), wide(e), 2**-7), actual, expected)


@pytest.mark.parametrize("case", [conv((4, 8, 8, 8), (3, 3, 8, 8)), CASES[8]], ids=name)
def test_what_is_too_large_for_a_launch_is_split(case, monkeypatch):
    monkeypatch.setattr(_launch, "_MOST_ELEMENTS", 1300)
    jax.clear_caches()
    assert_matches(case.ours, case.reference, case.inputs())
    assert len(kinds(case.ours, case.inputs())) > 1
    jax.clear_caches()


@pytest.mark.large
@pytest.mark.parametrize("op", ["matmul", "conv"])
def test_beyond_2_to_the_31(op):
    copies, small = 2**11 + 1, normal(0, (1, 2**14, 64))
    weight = normal(1, (1, 64, 64) if op == "conv" else (64, 64)) / 8
    function = functools.partial(getattr(ops, f"{op}_forward_jax"), activation="tanh")

    @functools.partial(jax.jit, static_argnums=1)
    def last(x, implementation):
        out, pull_back = jax.vjp(
            functools.partial(function, implementation=implementation), x, weight
        )
        d_x, d_weight = pull_back(x)
        return out[-1], d_x[-1], d_weight.astype(jnp.float32) / len(x)

    assert_same(last(jnp.tile(small, (copies, 1, 1)), "cudnn"), last(small, "xla"))


@pytest.mark.large
def test_our_kernel_for_the_activation_beyond_2_to_the_31():
    copies, small, b = 2**11 + 1, normal(0, (1, 2**14, 64)), normal(1, (64, 64)) / 8

    @functools.partial(jax.jit, static_argnums=1)
    def last(a, implementation):
        operands, options = (a, b, jnp.zeros(64)), {"activation": "tanh"}
        out, saved = ops.matmul_forward_jax(*operands, **options, return_residual=True)
        options["implementation"] = implementation
        gradients = ops.matmul_backward_jax(a, out, saved, *operands, **options)
        return gradients.a[-1], gradients.bias / len(a)

    assert_same(last(jnp.tile(small, (copies, 1, 1)), "triton"), last(small, "xla"))
