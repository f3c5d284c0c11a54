"""A sequence whose parts lie on the devices of a mesh axis.

Each device sums up its part, composes the summaries before its own, and runs the op from that
state. The backward pass does the same from the other end, and hands the result to the op's own
rule as the cotangent of the part's final state.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from cudnn_jax._primitive import apply, config
from cudnn_jax._primitive.declaration import Arrays, cotangent
from cudnn_jax._primitive.precision import wide_dtype
from cudnn_jax._primitive.sharding import vary_together
from cudnn_jax.ops._bound import Bound
from cudnn_jax.ops._delta_rule import definition, op
from cudnn_jax.ops._delta_rule.definition import Options

# With segment ids, a part has the states of its first and its last sequence.
_FIRST, _LAST, _STATES = 0, 1, 2


class _Context(NamedTuple):
    """The backward rule runs after the user's contexts have ended."""

    name: str
    axis: str
    options: Options
    settings: config.Settings

    def summarize(self, arrays: Arrays) -> Arrays:
        declare = op.reverse_summary if "d_out" in arrays else op.summary
        declared = declare(self.name, is_packed="segment_ids" in arrays)
        inputs = {name: x for name, x in arrays.items() if name in declared.inputs}
        with config.override(**vars(self.settings)):
            return apply.forward(
                declared, inputs, self.options, implementation=None, checkpoint_name=declared.name
            )


def forward(
    call: Bound, axis: str, implementation: config.Implementation | None, checkpoint_name: str
) -> Arrays:
    arrays = {name: x for name, x in call.inputs.items() if x is not None}
    try:
        index, devices = jax.lax.axis_index(axis), jax.lax.axis_size(axis)
    except NameError:
        raise ValueError(
            f"axis_name must name an axis of shard_map, pmap or vmap, got {axis!r}"
        ) from None
    options, kind = (
        call.options._replace(returns_state=True),
        definition.state_type(arrays, call.options),
    )
    links: Arrays = {}
    if "segment_ids" in arrays:
        if options.states:
            raise ValueError("axis_name with segment_ids takes and returns no states")
        arrays["segment_ids"], links = _renumbered(arrays, options, axis)
        options = options._replace(states=_STATES, padding_id=-1)
    arrays = dict(zip(arrays, vary_together([*arrays.values(), index]), strict=False))
    if (initial := arrays.pop("initial_state", None)) is not None:
        arrays["initial_state"] = jnp.where(index == 0, initial, 0).astype(
            wide_dtype(arrays["key"])
        )

    context = _Context(call.op.name, axis, options, config.current(implementation))
    is_plain = context.settings.implementation == "xla"
    entering, transition = (_enter if is_plain else _enter_unseen)(context, arrays, links)
    start = entering + arrays["initial_state"] if "initial_state" in arrays else entering
    local = Bound(call.op, arrays | {"initial_state": start}, options)
    outputs, _ = local.forward(implementation, checkpoint_name, return_residual=False)
    if not is_plain:
        outputs = _leave(context, outputs, arrays, links, transition)
    if not call.options.returns_state:
        return {"out": outputs["out"]}
    final = jax.lax.psum(jnp.where(index == devices - 1, outputs["final_state"], 0), axis)
    return {"out": outputs["out"], "final_state": final.astype(kind.dtype)}


def backward(
    call: Bound, given: Arrays, axis: str, implementation: config.Implementation | None
) -> Arrays:
    """`given` has the outputs' cotangents."""

    def run(floats: Arrays) -> Arrays:
        whole = call._replace(inputs={**call.inputs, **floats})
        return forward(whole, axis, implementation, call.op.name)

    outputs, pull_back = jax.vjp(run, {n: x for n, x in call.inputs.items() if n != "segment_ids"})
    return pull_back({n: vary_together([given[cotangent(n)], x])[0] for n, x in outputs.items()})[0]


def _renumbered(arrays: Arrays, options: Options, axis: str) -> tuple[jax.Array, Arrays]:
    """The part's own ids, and for each row whether its first sequence began earlier, and which
    state its last one has."""
    runs = definition.spans(arrays, options)
    if not runs.ids.shape[1]:
        raise ValueError("axis_name with segment_ids needs a token on each device")
    numbers = jnp.cumsum(~runs.continues, 1, jnp.int32) - 1
    ids = jnp.where(numbers == numbers[:, -1:], _LAST, numbers + _STATES)
    ids = jnp.where(numbers == 0, _FIRST, ids)
    index = jax.lax.axis_index(axis)
    joins = (jax.lax.all_gather(runs.ids[:, -1], axis)[index - 1] == runs.ids[:, 0]) & (index > 0)
    return jnp.where(runs.is_padding, -1, ids), {"joins": joins, "last": ids[:, -1]}


def _enter(context: _Context, arrays: Arrays, links: Arrays) -> tuple[jax.Array, jax.Array]:
    """What earlier parts leave, and this part's transition from its first state to its last."""
    summary = context.summarize(arrays)
    state, transition = summary["final_state"], summary["transition"]
    if not links:
        return _composed(state, transition, context.axis, reverse=False), transition
    state = _where(links["last"] == _FIRST, state[:, _FIRST], state[:, _LAST])
    transition = _where((links["last"] == _FIRST) & links["joins"], transition[:, _FIRST], 0)
    entering = _where(links["joins"], _composed(state, transition, context.axis, reverse=False), 0)
    return jnp.stack([entering, jnp.zeros_like(entering)], 1), transition


# `_leave` accounts for all that passes between the parts.
_enter_unseen = jax.custom_vjp(_enter, nondiff_argnums=(0,))
_enter_unseen.defvjp(lambda *inputs: (_enter(*inputs), None), lambda *_: (None, None))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _leave(context: _Context, outputs: Arrays, *_: object) -> Arrays:
    return outputs


def _leave_backward(context: _Context, saved: tuple, cotangents: Arrays) -> tuple:
    arrays, links, transition = saved
    d_final = cotangents["final_state"]
    given = {"d_out": cotangents["out"], "d_final_state": d_final}
    d_entering = context.summarize(arrays | given)["d_initial_state"]
    if links:
        d_entering = _where(links["joins"], d_entering[:, _FIRST], 0)
    d_leaving = _composed(d_entering, transition.mT, context.axis, reverse=True)
    if links:
        slots = [_where(links["last"] == slot, d_leaving, 0) for slot in range(_STATES)]
        d_leaving = jnp.stack(slots, 1)
    return cotangents | {"final_state": d_final + d_leaving}, None, None, None


_leave.defvjp(lambda _, outputs, *saved: (outputs, saved), _leave_backward)


def _composed(offset: jax.Array, transition: jax.Array, axis: str, *, reverse: bool) -> jax.Array:
    """What the maps `x @ transition + offset` of the devices before this one make of 0."""

    def step(x: jax.Array, summary: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        return jnp.matmul(x, summary[1], precision="highest") + summary[0], x

    summaries = jax.lax.all_gather((offset, transition), axis)
    _, before = jax.lax.scan(step, jnp.zeros_like(offset), summaries, reverse=reverse)
    return before[jax.lax.axis_index(axis)]


def _where(rows: jax.Array, x: jax.Array, other: jax.Array | int) -> jax.Array:
    return jnp.where(rows[:, None, None, None], x, other)
