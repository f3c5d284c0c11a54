"""Decoding steps, summaries, and sequences that are sharded."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import cudnn_jax
from tests.support import machine, own_kernels
from tests.support.compare import assert_same, normal
from tests.support.delta_rule import AS_IN_MODELS, GATED, KIMI, NAMES, TOKENS, Case, assert_agree
from tests.support.own_kernels import with_gradients
from tests.support.transforms import collectives, emulated_devices, make_mesh

pytestmark = pytest.mark.usefixtures("kernels")
STATES = {"state": "float32", "returns_state": True}
IMPLEMENTATIONS = ["triton", "xla"]


def exactly(inputs):
    return {name: x.astype("float32") for name, x in inputs.items()}


def one_token(case, inputs, **options):
    given = {n: x[:, 0] if n in TOKENS else x for n, x in inputs.items() if n != "initial_state"}
    return case.function("update_forward")(**given, **case.options, **options)


STEPS = [
    Case(KIMI, 1, 3, (1, 1, 2), (128, 40), options=AS_IN_MODELS, **STATES),
    Case(GATED, 1, 2, (2, 1, 1), (20, 7), "float16", AS_IN_MODELS, "bfloat16", True),
    Case(KIMI, 1, 1, options={"gate_activation": "sigmoid"}, dtype="float32", **STATES),
    Case(GATED, 1, 2, options={"gate_activation": "log"}, **STATES),
]


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("case", STEPS, ids=repr)
def test_a_step_is_the_recurrence(case, implementation):
    inputs = case.inputs()
    state = inputs["initial_state"]
    step = jax.jit(lambda x: one_token(case, x, state=state, implementation=implementation))(inputs)
    out, final = jax.jit(case.expected)(exactly(inputs))
    own_kernels.assert_rounded([step.out, step.state], [out[:, 0], final])
    assert step.state.dtype == state.dtype


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_a_step_changes_only_its_slots_and_in_place(implementation):
    case = Case(KIMI, 1, 4, **STATES)
    inputs, states = case.inputs(), normal(7, (5, *case.state_shape[1:]), "float32")
    inputs["gate"] = inputs["gate"].at[0].set(-jnp.inf)
    indices = np.array([3, -1, 0, 5])
    out, final = case.expected(exactly(inputs) | {"initial_state": states[indices]})
    expected = [out[:, 0].at[1::2].set(0), states.at[indices[::2]].set(final[::2])]

    @functools.partial(jax.jit, donate_argnums=0)
    def run(state):
        options = {"state_indices": indices, "implementation": implementation}
        return one_token(case, inputs, state=state, **options)

    address, step = states.unsafe_buffer_pointer(), run(states)
    own_kernels.assert_rounded([step.out, step.state], expected)
    assert step.state.unsafe_buffer_pointer() == address


@pytest.mark.parametrize("case", STEPS[:2], ids=repr)
def test_steps_compile(case):
    own_kernels.assert_compiles(
        lambda x: one_token(case, x, state=x["initial_state"]), case.inputs()
    )


SUMMARIZED = [
    Case(KIMI, 70, heads=(1, 2, 2), options=AS_IN_MODELS, **STATES),
    Case(GATED, runs=((2, 66), (-1, 2), (0, 1)), options=AS_IN_MODELS, **STATES),
]


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("case", SUMMARIZED, ids=repr)
def test_summaries_map_a_state_and_its_cotangent(case, implementation):
    inputs, options = case.inputs(), case.keywords | {"implementation": implementation}
    (out, final), pull_back = jax.vjp(recurrence := jax.jit(case.expected), exactly(inputs))
    _, carried = recurrence(exactly(inputs | {"value": 0 * inputs["value"]}))
    d_out, d_final = normal(1, out.shape), normal(2, final.shape, "float32")
    d_initial = pull_back((d_out.astype("float32"), d_final))[0]["initial_state"]
    query, value, initial = (inputs.pop(name) for name in ("query", "value", "initial_state"))
    forward = functools.partial(case.function("summary_forward"), value=value, **inputs, **options)
    backward = functools.partial(
        case.function("summary_backward"), d_out, query, **inputs, **options
    )

    ahead, behind = forward(), backward()
    assert ahead.transition.dtype == ahead.final_state.dtype == jnp.float32
    assert_same(behind.transition, ahead.transition.mT)
    assert_same(initial @ ahead.transition, carried)
    assert_same(carried + ahead.final_state, final)
    assert_same(d_final @ behind.transition + behind.d_initial_state, d_initial)
    assert_same(forward(initial_state=initial).final_state, final)
    assert_same(backward(d_final_state=d_final).d_initial_state, d_initial)


def test_a_summary_has_no_gradient():
    case = Case(GATED, 4)
    _, key, value, gate, beta = map(case.inputs().get, TOKENS)
    summary = case.function("summary_forward")
    with pytest.raises(NotImplementedError, match="gated_delta_net_summary has no backward"):
        jax.grad(lambda gate: summary(key, value, gate, beta).final_state.sum())(gate)


def on_shards(case, mesh, function, check_vma=True):
    """`function` takes the inputs and the options of one part."""
    tokens = P(None, "x")
    specs = {name: tokens if name in TOKENS else P() for name in case.inputs()}

    def run(inputs, ids):
        return function(inputs, axis_name="x", **{} if ids is None else {"segment_ids": ids})

    mapped = jax.shard_map(
        run,
        mesh=mesh,
        in_specs=(specs, tokens),
        out_specs=(tokens, P()) if case.returns_state else tokens,
        check_vma=check_vma,
    )
    return lambda inputs: mapped(inputs, case.ids)


# In parts of 10, sequences fill one, span several, end with one, and have padding between them.
PACKED = ((0, 25), (1, 5), (2, 10), (-1, 13), (0, 3), (4, 1), (3, 23))
SHARDED = [
    (Case(KIMI, 80, options=AS_IN_MODELS, **STATES), "triton"),
    (Case(GATED, runs=PACKED, options=AS_IN_MODELS), "triton"),
    (Case(GATED, 560, heads=(1, 1, 2), state="bfloat16", returns_state=True), "triton"),
    (Case(KIMI, runs=PACKED, batch=2, dtype="float32"), None),
    (Case(GATED, 80, dtype="float32", **STATES), "xla"),
    (Case(KIMI, runs=PACKED, batch=2), "triton"),
]


@pytest.mark.parametrize(("case", "implementation"), machine.first(SHARDED, 2), ids=repr)
def test_a_sequence_on_8_emulated_devices_equals_one_device(case, implementation):
    with emulated_devices() as devices:
        inputs, mesh = case.inputs(), make_mesh(devices, (8, 1), AxisType.Auto)
        run = functools.partial(case, implementation=implementation)
        sharded = on_shards(case, mesh, run)
        tolerance = 1e-5 if implementation == "xla" else 2**-6
        assert_agree(with_gradients(sharded, inputs), with_gradients(run, inputs), tolerance)


@pytest.mark.parametrize("check_vma", [True, False])
def test_emulated_devices_exchange_only_summaries_and_the_backward_function_agrees(check_vma):
    case = Case(GATED, 12, **STATES)
    with emulated_devices() as devices:
        inputs, mesh = case.inputs(), make_mesh(devices, (2, 1), AxisType.Auto)
        sharded = on_shards(case, mesh, case, check_vma)
        assert_same(with_gradients(sharded, inputs), with_gradients(case, inputs))
        assert collectives(sharded, inputs) == {"all-gather", "all-reduce"}
        assert {c.operands["key"].shape[1] for c in cudnn_jax.explain(sharded, inputs)} == {6}

        def d_key(inputs, **options):
            out, saved = stateless.function("forward")(**inputs, **options, return_residual=True)
            return stateless.function("backward")(out, out, saved, **inputs, **options).key

        stateless = dataclasses.replace(case, returns_state=False)
        assert_same(jax.jit(on_shards(stateless, mesh, d_key, check_vma))(inputs), d_key(inputs))


@pytest.mark.parametrize("name", NAMES)
def test_the_lanes_of_vmap_can_hold_the_parts(name):
    """On a GPU this runs the real kernels as several devices would."""
    case = Case(name, 280, options=AS_IN_MODELS, **STATES)

    def in_parts(inputs):
        parts = {
            n: x.reshape(2, 1, -1, *x.shape[2:]) if n in TOKENS else x for n, x in inputs.items()
        }
        axes = {each: 0 if each in TOKENS else None for each in inputs}
        out, final = jax.vmap(lambda x: case(x, axis_name="x"), (axes,), axis_name="x")(parts)
        return out.reshape(1, -1, *out.shape[3:]), final[0]

    inputs = case.inputs()
    assert_agree(with_gradients(in_parts, inputs), with_gradients(case.expected, exactly(inputs)))
