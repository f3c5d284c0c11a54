"""A sequence whose parts lie on the devices of a mesh axis.

Each device sums up its part, composes the summaries before its own, and runs the op from that
state. In the backward pass the reverse summaries go through the transpose of that composition, and
reach the op's own rule as the cotangent of each part's final state.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from cudnn_jax._primitive import apply, config
from cudnn_jax._primitive.declaration import Arrays, cotangent
from cudnn_jax._primitive.manual_axes import vary_together
from cudnn_jax._primitive.precision import wide_dtype
from cudnn_jax.ops import _arguments as check
from cudnn_jax.ops._bound import Bound
from cudnn_jax.ops._delta_rule import definition, op
from cudnn_jax.ops._delta_rule.definition import Options

# With segment ids, a part has the states of its first and its last sequence.
_FIRST, _LAST, _STATES = 0, 1, 2


class _Context(NamedTuple):
    """The backward rule runs after the user's contexts have ended."""

    name: str
    axis: str
    options: Any
    settings: config.Settings


def forward(
    call: Bound, axis: str, implementation: config.Implementation | None, checkpoint_name: str
) -> Arrays:
    arrays = {name: x for name, x in call.inputs.items() if x is not None}
    devices, index = check.axis_size(axis), jax.lax.axis_index(axis)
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
    summary = (_summarize if is_plain else _summarize_unseen)(context, arrays)
    compose = functools.partial(_entering, summary["transition"], links, axis)
    entering = compose(summary["final_state"])
    start = entering + arrays["initial_state"] if "initial_state" in arrays else entering
    local = Bound(call.op, arrays | {"initial_state": start}, options)
    outputs = local.outputs(implementation, checkpoint_name)
    if not is_plain:
        outputs = _send_back(context, outputs, compose(outputs["final_state"]), arrays)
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


def _summarize(context: _Context, arrays: Arrays) -> Arrays:
    declare = op.reverse_summary if "d_out" in arrays else op.summary
    declared = declare(context.name, is_packed="segment_ids" in arrays)
    inputs = {name: x for name, x in arrays.items() if name in declared.inputs}
    with config.override(**vars(context.settings)):
        return apply.forward(
            declared, inputs, context.options, implementation=None, checkpoint_name=declared.name
        )


# `_send_back` accounts for all that passes between the parts.
_summarize_unseen = jax.custom_vjp(_summarize, nondiff_argnums=(0,))
_summarize_unseen.defvjp(lambda *inputs: (_summarize(*inputs), None), lambda *_: (None,))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _send_back(context: _Context, outputs: Arrays, entering: jax.Array, arrays: Arrays) -> Arrays:
    """`entering` is never read, and so never computed. It only receives the reverse summary."""
    return outputs


def _send_back_transposed(context: _Context, arrays: Arrays, d_outputs: Arrays) -> tuple:
    given = {cotangent(name): x for name, x in d_outputs.items()}
    return d_outputs, _summarize(context, arrays | given)["d_initial_state"], None


_send_back.defvjp(lambda _, outputs, __, arrays: (outputs, arrays), _send_back_transposed)


def _entering(transition: jax.Array, links: Arrays, axis: str, state: jax.Array) -> jax.Array:
    """What the earlier parts leave, if each maps `x` to `x @ transition + state`."""
    if links:
        is_whole = links["last"] == _FIRST
        state = _where(is_whole, state[:, _FIRST], state[:, _LAST])
        transition = _where(is_whole & links["joins"], transition[:, _FIRST], 0)

    def step(x: jax.Array, summary: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        return jnp.matmul(x, summary[0], precision="highest") + summary[1], x

    _, before = jax.lax.scan(
        step, jnp.zeros_like(state), jax.lax.all_gather((transition, state), axis)
    )
    own = before[jax.lax.axis_index(axis)]
    return jnp.stack([_where(links["joins"], own, 0), jnp.zeros_like(own)], 1) if links else own


def _where(rows: jax.Array, x: jax.Array, other: jax.Array | int) -> jax.Array:
    return jnp.where(rows[:, None, None, None], x, other)
