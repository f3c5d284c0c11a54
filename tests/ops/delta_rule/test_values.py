import dataclasses
import functools
import itertools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cudnn_jax
from cudnn_jax._runtime import kernels
from cudnn_jax.ops._delta_rule import spans
from tests.support import machine, own_kernels
from tests.support.compare import assert_same
from tests.support.delta_rule import (
    AS_IN_MODELS,
    GATED,
    KIMI,
    NAMES,
    Case,
    assert_agree,
    assert_matches,
)
from tests.support.own_kernels import with_gradients

pytestmark = pytest.mark.usefixtures("kernels")

STATES = {"state": "float32", "returns_state": True}
# The id 0 comes twice, 1 never, 2 has one token, and 5 and 7 have no states.
RUNS = ((0, 70), (-1, 5), (5, 3), (2, 1), (0, 60), (7, 20), (-1, 9))
BOUNDED = {"gate_activation": "sigmoid", "gate_lower_bound": -2.0, "scale": 0.3}
VARIANTS = [
    {"heads": (1, 1, 2), "widths": (128, 128), "length": 128, "options": AS_IN_MODELS},
    {"runs": RUNS, "batch": 2, "options": AS_IN_MODELS, **STATES},
    {"length": 1, "widths": (1, 1), **STATES},
    {"heads": (4, 2, 1), "length": 65, "widths": (20, 72), "dtype": "float16", **STATES},
    {"options": {"gate_activation": "log"}, "state": "bfloat16", "returns_state": True},
    {"options": BOUNDED | {"beta_activation": "twice_sigmoid"}, "dtype": "float32"},
    {"runs": RUNS, "returns_state": True},
    {"widths": (256, 256), "length": 100, **STATES},
    {"widths": (128, 128), "dtype": "float32", "runs": RUNS, **STATES},
    {"length": 1100, "batch": 2, "heads": (2, 2, 2), "widths": (96, 192), **STATES},
    {"runs": ((3, 900), (4, 1), (-1, 300), (3, 1300), (9, 70)), "widths": (64, 64)},
]
CASES = [Case(name, **variant) for variant in VARIANTS for name in NAMES]


def drawn(seed):
    draw = np.random.default_rng(seed)

    def one_of(*choices):
        return choices[draw.integers(len(choices))]

    runs = tuple((int(draw.integers(-1, 5)), one_of(1, 2, 63, 64, 90)) for _ in range(4))
    options = {
        "normalize_query_key": one_of(False, True),
        "gate_activation": one_of(None, "softplus", "sigmoid"),
        "beta_activation": one_of(None, "sigmoid"),
    }
    return Case(
        NAMES[seed % 2],
        length=one_of(2, 63, 64, 129, 200),
        batch=one_of(1, 2),
        heads=one_of((1, 1, 1), (3, 3, 3), (1, 2, 2), (2, 1, 1)),
        widths=(one_of(7, 16, 64, 100, 128), one_of(5, 32, 128, 136)),
        dtype=one_of("bfloat16", "float16"),
        options=options,
        state=one_of(None, "float32"),
        returns_state=one_of(False, True),
        runs=one_of(None, runs),
    )


@pytest.mark.parametrize("case", machine.first(CASES, 4), ids=repr)
def test_kernels(case):
    assert_matches(case)


@pytest.mark.parametrize("seed", machine.first(range(12), 1))
def test_drawn_calls(seed):
    assert_matches(drawn(seed))


@pytest.mark.parametrize("case", machine.sampled(CASES[2:12], 5), ids=repr)
def test_the_definition_is_the_recurrence(case):
    case = dataclasses.replace(case, dtype="float32", state=case.state and "float32")
    inputs = case.inputs()
    actual = with_gradients(lambda x: case(x, "xla", precision="highest"), inputs)
    assert_same(actual, with_gradients(case.expected, inputs), 2e-5)


@pytest.mark.parametrize("name", NAMES)
def test_wide_programs_and_rows_cut_between_sequences(name):
    case = Case(name, runs=((3, 30), (4, 100), (-1, 3), (3, 20)), widths=(16, 128))
    with (
        mock.patch.object(kernels, "PROCESSORS", 1),
        mock.patch.object(spans, "_SHORTEST_SPAN", 40),
    ):
        assert_matches(case)


@functools.cache
def programs(name, implementation):
    case = Case(name, 200, **STATES)
    functions = lambda x: case(x, implementation), case.expected
    return case, *(jax.jit(functools.partial(with_gradients, each)) for each in functions)


def hard_inputs(case, kind):
    inputs, draw = case.inputs(), np.random.default_rng(1)
    gate, beta = inputs["gate"], inputs["beta"]
    extremes = np.float32([0, 0, 0, -1e-6, -5, -50, -1e30, -np.inf])
    same_keys = jnp.broadcast_to(jnp.zeros(32, beta.dtype).at[:16].set(0.25), inputs["key"].shape)
    changes = {
        **{f"gate {x}": {"gate": jnp.full_like(gate, x)} for x in (0, -5, -50, -np.inf)},
        "mixed gates": {"gate": jnp.asarray(draw.choice(extremes, gate.shape))},
        "rare resets": {"gate": jnp.where(draw.random(gate.shape) < 0.02, -np.inf, gate)},
        **{f"beta {x}": {"beta": jnp.full_like(beta, x)} for x in (0, 1)},
        "one key": {"key": same_keys, "beta": jnp.ones_like(beta), "gate": jnp.zeros_like(gate)},
    }
    return inputs | changes[kind]


@pytest.mark.parametrize(
    "kind",
    [
        *(f"gate {x}" for x in (0, -5, -50, -np.inf)),
        *("mixed gates", "rare resets", "beta 0", "beta 1", "one key"),
    ],
)
@pytest.mark.parametrize("implementation", ["triton", "xla"])
@pytest.mark.parametrize("name", NAMES)
def test_hard_input_is_finite_and_right(name, implementation, kind):
    case, ours, recurrence = programs(name, implementation)
    inputs = hard_inputs(case, kind)
    exact = recurrence({each: x.astype("float32") for each, x in inputs.items()})
    for (path, a), e in zip(
        jax.tree.leaves_with_path(ours(inputs)), jax.tree.leaves(exact), strict=True
    ):
        # With one key, a chunk's terms cancel down to those of single tokens.
        allowed = 2**-4 if kind == "one key" else 2**-6
        error = np.linalg.norm(np.float64(a) - np.float64(e))
        assert error <= allowed * np.linalg.norm(np.float64(e)) + 1e-18, path


@pytest.mark.parametrize(
    ("name", "dtype"), machine.sampled(itertools.product(NAMES[::-1], ("float16", "bfloat16")), 4)
)
def test_queries_and_keys_of_any_norm_are_normalized(name, dtype):
    case = Case(name, 64, 3, dtype=dtype, options=AS_IN_MODELS)
    inputs, factors = case.inputs(), np.ones((3, 64, 1, 1))
    factors[0], factors[1], factors[2, 5] = 100, 0.01, 0
    assert_matches(
        case, inputs | {n: (inputs[n] * factors).astype(dtype) for n in ("query", "key")}
    )


def test_float32_has_the_range_for_a_state_that_grows():
    case = Case(GATED, 64, widths=(128, 16), dtype="float32")
    inputs = case.inputs()
    inputs["key"] *= 6
    exact = case.expected(inputs)
    assert abs(exact).max() > 1e6
    assert_same(case(inputs), exact, 2**-4)  # The errors of TF32 grow with it.


@pytest.mark.parametrize("name", NAMES)
def test_a_state_carried_over_two_calls_at_a_log_decay_of_minus_5(name):
    case = Case(name, 200, **STATES)
    inputs = case.inputs() | {"gate": jnp.full_like(case.inputs()["gate"], -5)}

    def twice(inputs):
        state, outs = inputs.pop("initial_state"), []
        for part in (slice(100), slice(100, None)):
            out, state = case({n: x[:, part] for n, x in inputs.items()} | {"initial_state": state})
            outs.append(out)
        return jnp.concatenate(outs, 1), state

    exact = with_gradients(case.expected, {n: x.astype("float32") for n, x in inputs.items()})
    assert_same(with_gradients(twice, inputs), exact)


@pytest.mark.parametrize("name", NAMES)
def test_tiny_decays_that_are_given_as_they_are_keep_their_gradients(name):
    case = Case(name, 70, options={"gate_activation": "log"})
    shape = case.inputs()["gate"].shape
    gate = np.random.default_rng(0).choice(np.float32([1, 1, 0.5, 1e-4, 1e-9, 0, -1]), shape)
    inputs = case.inputs() | {"gate": jnp.asarray(gate)}
    exact = with_gradients(case.expected, {n: x.astype("float32") for n, x in inputs.items()})
    assert_same(with_gradients(case, inputs), exact)


@pytest.mark.parametrize(
    ("name", "dtype", "implementation"),
    [
        (KIMI, "bfloat16", "triton"),
        (GATED, "float16", "triton"),
        (GATED, "bfloat16", "xla"),
        *machine.sampled([(KIMI, "bfloat16", "xla"), (GATED, "bfloat16", "triton")], 2),
    ],
)
def test_nan_in_padding_changes_nothing(name, dtype, implementation):
    runs = (-1, 3), (0, 9), (-1, 70), (4, 5)
    case = Case(name, runs=runs, dtype=dtype, options=AS_IN_MODELS, **STATES)
    inputs, run = (
        case.inputs(),
        jax.jit(lambda x: with_gradients(lambda x: case(x, implementation), x)),
    )
    spoilt = {
        n: x.at[case.ids == -1].set(jnp.nan)
        for n, x in inputs.items()
        if x.shape[:2] == case.tokens
    }
    (out, _), gradients = clean = run(inputs)
    jax.tree.map(np.testing.assert_array_equal, run(inputs | spoilt), clean)
    assert len(spoilt) == 5 and out.any()
    assert not any(x[case.ids == -1].any() for x in (out, *map(gradients.get, spoilt)))


@pytest.mark.parametrize("name", NAMES)
def test_nan_shows_and_stays_in_its_sequence_if_that_has_a_state(name):
    case = Case(name, runs=((0, 30), (1, 30), (2, 30)), returns_state=True)
    inputs, run = case.inputs(), jax.jit(case)
    for each, x in inputs.items():
        out, final = run(inputs | {each: x.at[0, 40].set(jnp.nan)})
        assert np.isnan(np.float32(out[0, 40])).all(), each
        assert (
            np.isfinite(np.float32(out[case.ids != 1])).all() and np.isfinite(final[0, ::2]).all()
        )


@pytest.mark.parametrize(
    "changes", [{"length": 0}, {"batch": 0}, {"runs": ((0, 0),)}, {"widths": (4, 0)}], ids=str
)
def test_empty_arrays_leave_the_state(changes):
    case = Case(KIMI, **STATES | changes)
    inputs = case.inputs()
    (out, final), gradients = with_gradients(case, inputs)
    assert out.shape == inputs["value"].shape
    np.testing.assert_array_equal(final, inputs["initial_state"])
    assert jax.tree.map(jnp.shape, gradients) == jax.tree.map(jnp.shape, inputs)


def test_the_gradient_of_the_state_alone_takes_one_walk():
    case = Case(GATED, **STATES)
    inputs = case.inputs()

    def gradient(function):
        return jax.grad(lambda x: sum(y.sum() for y in function(inputs | {"initial_state": x})))

    state = inputs["initial_state"]
    assert_same(gradient(case)(state), gradient(lambda x: case(x, "xla"))(state))
    assert len(cudnn_jax.explain(gradient(case), state)[-1].steps) == 2


@pytest.mark.parametrize(
    ("changes", "options", "reason"),
    [
        ({"widths": (264, 8)}, {}, "at most 256"),
        ({"dtype": "float32"}, {"precision": "highest"}, "tensor cores"),
        ({"dtype": "float16"}, {"gate_activation": "log"}, "small gates"),
    ],
)
def test_refusals_say_why(changes, options, reason):
    case = Case(KIMI, 4, options=options, **changes)
    with pytest.raises(cudnn_jax.UnsupportedError, match=reason):
        with_gradients(case, case.inputs())


@pytest.mark.parametrize("case", machine.sampled(CASES[:4], 3), ids=repr)
def test_kernels_compile(case):
    own_kernels.assert_compiles(functools.partial(with_gradients, case), case.inputs())


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
def test_a_full_gpu_gives_the_definition_and_equal_bits_each_time(name):
    case = Case(name, 2048, 2, (16, 16, 32), (128, 128), options=AS_IN_MODELS)
    inputs = case.inputs()
    run = jax.jit(functools.partial(with_gradients, case))
    first = run(inputs)
    assert_agree(first, with_gradients(lambda x: case(x, "xla"), inputs))
    for _ in range(10):
        assert jax.tree.all(jax.tree.map(jnp.array_equal, run(inputs), first))
