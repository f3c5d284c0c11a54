"""The dimensions that vmap puts in front of a call: its lanes."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from cudnn_jax._primitive.config import Settings
from cudnn_jax._primitive.declaration import Call, primal
from cudnn_jax._primitive.explain import record

Run = Callable[..., Sequence[jax.Array]]


def lane_shape(call: Call, operands: Sequence[Any]) -> tuple[int, ...]:
    return jnp.broadcast_shapes(*(x.shape[: call.lead] for x in operands))


def define(call: Call, *operands: jax.Array) -> list[jax.Array]:
    """The op's definition, mapped over the lanes."""
    if not call.lead:
        results = call.op.define(call.direction, call.named(operands), call.options)
        return [results[name] for name in call.results]
    size = lane_shape(call, operands)[0]
    axes = [0 if x.shape[0] == size else None for x in operands]
    lane = functools.partial(define, call.replace(lead=call.lead - 1))
    return jax.vmap(lane, axes)(*(x if x.shape[0] == size else x[0] for x in operands))


def result_types(call: Call, operands: Sequence[Any]) -> list[jax.ShapeDtypeStruct]:
    lanes, defined = lane_shape(call, operands), defined_results(call, operands)
    return [
        jax.ShapeDtypeStruct(lanes + defined[name].shape, defined[name].dtype)
        for name in call.results
    ]


def defined_results(call: Call, operands: Sequence[Any]) -> dict[str, jax.ShapeDtypeStruct]:
    """Every result that the definition gives for one lane of these operands."""
    types = tuple(jax.ShapeDtypeStruct(x.shape[call.lead :], x.dtype) for x in operands)
    return _defined_results(call.replace(results=(), lead=0, settings=Settings()), types)


@functools.lru_cache(maxsize=1024)
def _defined_results(call: Call, types: tuple[Any, ...]) -> dict[str, jax.ShapeDtypeStruct]:
    definition = functools.partial(call.op.define, call.direction, options=call.options)
    return jax.eval_shape(definition, call.named(types))


def run_lanes(call: Call, run: Run, *operands: jax.Array) -> Sequence[jax.Array]:
    """Calls `run`, which knows no lanes: once if they can join the batch, else once per lane."""
    if not call.lead:
        return run(*operands)
    if _can_fold(call, operands):
        return _fold(call, run, operands)
    if call.op.is_tuned and call.settings.implementation is None:
        reason = "it would need a launch for each lane of vmap"
        record(call, operands, "xla", dict.fromkeys(call.passes.implementations, reason))
        return define(call, *operands)

    lanes = lane_shape(call, operands)

    def run_lane(index: tuple[jax.Array, ...]) -> Sequence[jax.Array]:
        # Clipping sends every lane to entry 0 of an operand that they share.
        return run(*(x.at[index].get(mode="clip") for x in operands))

    results = jax.lax.map(run_lane, tuple(index.ravel() for index in jnp.indices(lanes)))
    return [x.reshape(lanes + x.shape[1:]) for x in results]


def _has_batch(call: Call, name: str) -> bool:
    return bool(call.op.parallel) and call.op.dims[name][:1] == call.op.parallel[:1]


def _can_fold(call: Call, operands: Sequence[jax.Array]) -> bool:
    """An operand with no batch, such as a weight, has to be the same in every lane."""

    def is_shared(name: str, x: jax.Array) -> bool:
        return (
            math.prod(x.shape[: call.lead]) == 1 and call.op.parallel[0] not in call.op.dims[name]
        )

    return (
        not call.is_random
        and all(_has_batch(call, name) for name in call.results)
        and all(_has_batch(call, n) or is_shared(n, x) for n, x in call.named(operands).items())
    )


def _fold(call: Call, run: Run, operands: Sequence[jax.Array]) -> list[jax.Array]:
    outer = call.lead + 1
    batched = (x for name, x in call.named(operands).items() if _has_batch(call, name))
    full = jnp.broadcast_shapes(*(x.shape[:outer] for x in batched))
    differentiated = {primal(name) for name in call.results}

    def fold(name: str, x: jax.Array) -> jax.Array:
        if not _has_batch(call, name):
            return x.reshape(x.shape[call.lead :])
        inner = x.shape[outer:]
        shared = all(size == 1 for size in x.shape[:outer])
        if shared and name in call.op.broadcasts and name not in differentiated:
            return x.reshape(1, *inner)
        sizes = (*full[:-1], x.shape[call.lead]) if name in call.op.serves_runs else full
        return jnp.broadcast_to(x, sizes + inner).reshape(math.prod(sizes), *inner)

    def unfold(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        if x.size == math.prod(shape):
            return x.reshape(shape)
        x = x.reshape(full + x.shape[1:])
        return x.sum(call.lead, keepdims=True)

    results = run(*map(fold, call.operands, operands))
    return [unfold(x, t.shape) for x, t in zip(results, result_types(call, operands), strict=True)]
