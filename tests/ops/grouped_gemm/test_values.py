import contextlib
import dataclasses
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cudnn_jax
from cudnn_jax import ops
from cudnn_jax._primitive import emulation
from cudnn_jax._runtime import kernels as triton
from cudnn_jax.ops._grouped_gemm import launches
from tests.support import grouped, machine, own_kernels
from tests.support.compare import assert_same, normal
from tests.support.grouped import Case

BOTH = ("bias", "router_weight")
UNEVEN = (100, 0, 131, 9)
LARGEST = 2**31 - 1


def squared_relu(gate, up):
    return jnp.square(jax.nn.relu(gate)) * jnp.tanh(up) + 1


PLAIN = Case(UNEVEN, terms=("bias",))
GATED = Case(UNEVEN, activation="silu", terms=BOTH)
CASES = [
    Case(UNEVEN),
    dataclasses.replace(GATED, sizes=(-5, 70, LARGEST, LARGEST, 3), depth=72, columns=136),
    Case((0, 256, 0), depth=7, columns=3, terms=("bias",)),
    Case((30, 50, 70, 20, 40), offset=1, experts=2, activation=squared_relu, terms=BOTH),
    Case((1, 0, 2, 0, 0, 1), rows=4, activation="clamped_swiglu", terms=BOTH, dtype="float16"),
    PLAIN,
    GATED,
    Case((0, 0, 0), activation="gelu", terms=BOTH),
    Case((1,), rows=1, depth=1, columns=1),
    Case((64, 128, 1, 63), depth=8, columns=8, dtype="float16", activation="gelu"),
    Case((-LARGEST, 200, 200, -1)),
    *(Case((90, 80, 70), offset=n, experts=2) for n in (-1, 2, 3, LARGEST, -LARGEST)),
    Case((1300, 129, 700), rows=2200, depth=1160, columns=520, terms=("bias",)),
    Case((1300, 129, 700), rows=2200, depth=328, columns=1160, activation="silu", terms=BOTH),
    Case(tuple(range(90)), rows=4100, depth=64, columns=24),
]


@pytest.fixture(params=["general", pytest.param("hopper", marks=pytest.mark.gpu)])
def family(request):
    """With few programs, so that each takes several jobs."""
    context = cudnn_jax.testing.emulate if request.param == "general" else contextlib.nullcontext
    with context(), mock.patch.object(triton, "PROCESSORS", 3):
        yield request.param


def assert_matches(case, implementation="triton"):
    # The gate and the up value are rounded, and then their gradients.
    roundings = 6 if case.activation else 1
    own_kernels.assert_matches(
        lambda x: case(x, implementation), case.expected, case.inputs(), roundings
    )


def functions(function, *arguments):
    steps = [step for choice in cudnn_jax.explain(function, *arguments) for step in choice.steps]
    return [step.kernel.function.rpartition(".")[2] for step in steps]


@pytest.mark.parametrize("case", [*CASES[:5], *machine.sampled(CASES[5:], 7)], ids=str)
def test_kernels(case, family):
    assert_matches(case)


@pytest.mark.parametrize("seed", machine.sampled(range(36), 19))
def test_drawn_calls(seed, family):
    assert_matches(grouped.drawn(seed))


@pytest.mark.parametrize("case", machine.sampled(CASES[:-3], 2), ids=str)
def test_definition(case):
    exact = dataclasses.replace(case, dtype="float32")
    with jax.default_matmul_precision("highest"):
        assert_matches(exact, "xla")


@pytest.mark.parametrize("case", [PLAIN, GATED], ids=str)
def test_each_pass_runs_the_kernels_of_its_family(case, family):
    found = functions(jax.value_and_grad(lambda x: case(x).sum()), case.inputs())
    sides = len(case.sides)
    assert found.count(f"{family}:product") == 2
    assert found.count(f"{family}:weight_gradient") == (sides if family == "hopper" else 2 * sides)


@pytest.mark.parametrize("case", [PLAIN, GATED], ids=str)
@pytest.mark.parametrize("implementation", ["triton", "xla"])
def test_nan_stays_in_its_group(case, implementation, family):
    inputs = case.inputs()
    d_out = normal(9, (case.rows, case.columns))
    clean = case(inputs, implementation), case.backward(d_out, inputs, implementation)

    def spoil(x):  # The spare rows, the last group's rows, and the empty group's expert.
        return x.at[231:].set(jnp.nan) if len(x) == case.rows else x.at[1].set(jnp.nan)

    inputs, d_out = jax.tree.map(spoil, (inputs, d_out))
    spoilt = case(inputs, implementation), case.backward(d_out, inputs, implementation)
    for x, expected in zip(*map(jax.tree.leaves, (spoilt, clean)), strict=True):
        last = np.r_[231:240] if len(x) == case.rows else np.r_[3]
        assert jnp.isnan(x[last]).all()
        np.testing.assert_array_equal(*(np.delete(y, last, 0) for y in (x, expected)))


def test_an_empty_group_and_spare_rows_get_zeros_and_no_copy_for_each_expert(family):
    case = Case(UNEVEN)
    both = jax.jit(lambda x: (out := case(x), case.backward(out + 1, x, "triton")))
    out, gradients = both(case.inputs())
    assert out[:240].any(1).all() and not out[240:].any() and not gradients["a"][240:].any()
    assert [bool(x.any()) for x in gradients["b"]] == [True, False, True, True]
    for function in (both, jax.jit(jax.grad(lambda x: case(x, "xla").sum()))):
        assert not re.search(r"[\[,]4,256,", function.lower(case.inputs()).compile().as_text())


def test_it_is_ragged_dot(kernels):
    a, b = Case(UNEVEN).inputs().values()
    options = {"precision": "highest", "preferred_element_type": jnp.float32}
    out = ops.grouped_gemm_forward_jax(a, b, np.array(UNEVEN), **options, implementation="triton")
    expected = jax.lax.ragged_dot(a, b, np.array(UNEVEN), **options)
    assert out.dtype == expected.dtype
    assert_same(out, expected, 1e-5)


@pytest.mark.parametrize(("precision", "error"), [("highest", 1e-6), (None, 2**-9)])
def test_float32_is_as_precise_as_asked(precision, error, kernels):
    case = Case(UNEVEN, depth=40, activation="silu", dtype="float32")
    actual = own_kernels.with_gradients(lambda x: case(x, precision=precision), case.inputs())
    assert_same(actual, own_kernels.with_gradients(case.expected, case.inputs()), 2 * error)


def test_terms_may_have_other_dtypes(family):
    inputs = GATED.inputs()
    inputs |= {n: inputs[n].astype("float32") for n in ("up_bias", "router_weight")}
    actual = own_kernels.with_gradients(GATED, inputs)
    exact = jax.tree.map(lambda x: x.astype("float32"), inputs)
    assert_same(actual, own_kernels.with_gradients(GATED.expected, exact))


def test_the_gradient_passes_at_the_clamps_and_not_beyond(family):
    case = Case((64,), rows=64, depth=8, columns=8, activation="clamped_swiglu")
    values = jnp.array([[7, 7.5, -7, -7.5, 6, 30, -30, 1]], jnp.bfloat16)
    inputs = case.inputs() | {"a": jnp.zeros((64, 8), jnp.bfloat16)}
    inputs |= {"gate_bias": jnp.abs(values), "up_bias": values}
    gradients = jax.grad(lambda x: case(x).sum())(inputs)
    for name in ("gate_bias", "up_bias"):
        assert ((gradients[name] != 0) == (jnp.abs(values) <= 7)).all()
    assert_same(case(inputs), case.expected(jax.tree.map(lambda x: x.astype("float32"), inputs)))


def test_silu_is_right_for_each_gate_however_large_or_small(family):
    sizes = np.array([0, 1e-30, 1e-3, 1, 9, 30, 80, 89, 200, 1e30, 3e38, np.inf])
    gates = jnp.array([[*sizes, *-sizes]], jnp.bfloat16)
    case = Case((64,), rows=64, depth=8, columns=gates.size, activation="silu")
    inputs = case.inputs() | {"a": jnp.zeros((64, 8), jnp.bfloat16)}
    out = case(inputs | {"gate_bias": gates, "up_bias": jnp.ones_like(gates)})
    expected = jax.nn.silu(gates.astype("float32")).repeat(64, 0)
    np.testing.assert_allclose(out.astype("float32"), expected, rtol=2**-8, atol=1e-36)


@pytest.mark.parametrize("shape", [(0, 8, 8, 2), (8, 0, 8, 2), (8, 8, 0, 2), (8, 8, 8, 0)])
def test_empty_arrays(shape, kernels):
    rows, depth, columns, experts = shape
    assert_matches(Case((3,) * experts, rows, depth, columns, "silu", BOTH), None)


def test_new_sizes_need_no_new_program_and_a_rerun_gives_equal_bits(family):
    inputs = GATED.inputs()
    both = jax.jit(
        lambda x, sizes: jax.value_and_grad(lambda x: GATED(x, group_sizes=sizes).sum())(x)
    )
    program = both.lower(inputs, np.array(UNEVEN, np.int32)).compile()
    for sizes in ((0, 0, 0, 256), (1, 2, 3, 4)):
        first, again = (program(inputs, np.array(sizes, np.int32)) for _ in range(2))
        jax.tree.map(np.testing.assert_array_equal, first, again)
        case = dataclasses.replace(GATED, sizes=sizes)
        assert_same(first[1], jax.grad(lambda x, case=case: case(x, "xla").sum())(inputs))


@pytest.mark.parametrize("shared", [(), ("gate_weight",), ("gate_weight", "up_weight")], ids=str)
def test_lanes_with_their_own_sizes_share_one_launch(shared, family):
    case = dataclasses.replace(GATED, rows=140, depth=16, columns=16, sizes=(0, 0))
    sizes = np.array([(130, 10), (0, 0), (3, 70)], np.int32)
    lanes = [case.inputs(seed) | {n: case.inputs()[n] for n in shared} for seed in range(3)]
    axes = {name: None if name in shared else 0 for name in lanes[0]}
    inputs = {n: lanes[0][n] if n in shared else jnp.stack([x[n] for x in lanes]) for n in axes}

    def mapped(implementation):
        lane = lambda x, sizes: case(x, implementation, group_sizes=sizes)  # noqa: E731
        return lambda inputs: jax.vmap(lane, (axes, 0))(inputs, sizes)

    assert functions(mapped(None), inputs) == ["jobs:schedule", f"{family}:product"]
    actual, expected = (own_kernels.with_gradients(mapped(i), inputs) for i in ("triton", "xla"))
    assert_same(actual, expected)
    for out, x, own in zip(actual[0][::2], lanes[::2], sizes[::2].tolist(), strict=True):
        assert_same(out, dataclasses.replace(case, sizes=own).expected(x))


@pytest.mark.parametrize("case", machine.sampled([*CASES[:1], *CASES[10:16]], 3), ids=str)
def test_cudnn_gives_the_product_and_the_gradient_of_its_rows(case, h100):
    inputs = case.inputs()
    own_kernels.assert_matches(
        lambda x: case(x | {"b": inputs["b"]}, "cudnn"),
        lambda x: case.expected(x | {"b": np.asarray(inputs["b"], np.float32)}),
        {"a": inputs["a"]},
    )


def test_refusals_say_why(kernels):
    case = Case(UNEVEN)
    with pytest.raises(cudnn_jax.UnsupportedError, match="only the gradient of a"):
        jax.grad(lambda x: case(x, "cudnn").sum())(case.inputs())
    with pytest.raises(cudnn_jax.UnsupportedError, match="no bias"):
        PLAIN(PLAIN.inputs(), "cudnn")
    with pytest.raises(cudnn_jax.UnsupportedError, match=r"activation .* atan2"):
        GATED(GATED.inputs(), activation=jnp.arctan2)


@pytest.mark.parametrize("case", machine.first(CASES[3:7], 1), ids=str)
def test_general_kernels_compile(case):
    own_kernels.assert_compiles(jax.value_and_grad(lambda x: case(x).sum()), case.inputs())


@pytest.mark.parametrize("case", machine.sampled([CASES[3], PLAIN, GATED], 2), ids=str)
def test_hopper_kernels_compile_and_fit(case, monkeypatch):
    monkeypatch.setattr(launches, "has_hopper", lambda _: True)
    compiled = []

    def launch(step, _):
        if "hopper" in step.kernel.function:
            compiled.append(triton.compiled(step, 90).kernel.compiled)
        return {t.name: jnp.zeros(t.shape, t.dtype) for t in step.results}

    monkeypatch.setattr(emulation, "launch", launch)
    with cudnn_jax.testing.emulate(), jax.default_device(jax.devices("cpu")[0]):
        cudnn_jax.explain(jax.value_and_grad(lambda x: case(x).sum()), case.inputs())
    assert len(compiled) == 2 + len(case.sides)
    assert all(each["shared_bytes"] <= 227 * 1024 for each in compiled)


@pytest.mark.gpu
@pytest.mark.parametrize("activation", [None, "silu"])
def test_a_timing_runs_on_full_groups_and_finds_nothing_wrong(activation):
    case = Case((0,) * 16, rows=16384, depth=1024, columns=1024, activation=activation)
    with cudnn_jax.config(autotune=True):
        choices = cudnn_jax.explain(jax.value_and_grad(lambda x: case(x).sum()), case.inputs())
    assert [set(choice.microseconds) - {"xla"} for choice in choices] == [
        {"triton"} if activation else {"triton", "cudnn"},
        {"triton"},
    ]
    fastest_possible = 2 * 16384 * 1024**2 / 1e9  # In microseconds, at 1,000 TFLOP/s.
    assert all(min(choice.microseconds.values()) > fastest_possible for choice in choices)
