"""The dimensions that vmap puts in front of a call: its lanes."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from cudnn_jax._primitive.declaration import Call, primal

Run = Callable[..., Sequence[jax.Array]]


def lane_shape(call: Call, operands: Sequence[Any]) -> tuple[int, ...]:
    return jnp.broadcast_shapes(*(x.shape[: call.lead] for x in operands))


def define(call: Call, *operands: jax.Array) -> list[jax.Array]:
    """The op's definition, mapped over the lanes."""
    if not call.lead:
        results = call.passes.definition(call.named(operands), call.options)
        return [results[name] for name in call.results]
    size = lane_shape(call, operands)[0]
    axes = [0 if x.shape[0] == size else None for x in operands]
    lane = functools.partial(define, call.replace(lead=call.lead - 1))
    return jax.vmap(lane, axes)(*(x if x.shape[0] == size else x[0] for x in operands))


def result_types(call: Call, operands: Sequence[Any]) -> list[jax.ShapeDtypeStruct]:
    return _result_types(call, tuple((x.shape, x.dtype) for x in operands))


@functools.lru_cache(maxsize=1024)
def _result_types(call: Call, operands: tuple[Any, ...]) -> list[jax.ShapeDtypeStruct]:
    types = (jax.ShapeDtypeStruct(shape, dtype) for shape, dtype in operands)
    return jax.eval_shape(functools.partial(define, call), *types)


def defined_results(call: Call, operands: Sequence[Any]) -> dict[str, jax.ShapeDtypeStruct]:
    """Every result that the definition gives for these operands, which have no lanes."""
    types = call.named([jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands])
    return jax.eval_shape(lambda arrays: call.passes.definition(arrays, call.options), types)


def run_lanes(call: Call, run: Run, *operands: jax.Array) -> Sequence[jax.Array]:
    """Calls `run`, which knows no lanes: once if they can join the batch, else once per lane."""
    if not call.lead:
        return run(*operands)
    batch_dim = call.op.parallel[:1]
    is_batched = all(call.op.dims[name][:1] == batch_dim for name in call.operands + call.results)
    if is_batched and not call.is_random:
        return _fold(call, run, operands)

    lanes = lane_shape(call, operands)

    def run_lane(index: tuple[jax.Array, ...]) -> Sequence[jax.Array]:
        # Clipping sends every lane to entry 0 of an operand that they share.
        return run(*(x.at[index].get(mode="clip") for x in operands))

    results = jax.lax.map(run_lane, tuple(index.ravel() for index in jnp.indices(lanes)))
    return [x.reshape(lanes + x.shape[1:]) for x in results]


def _fold(call: Call, run: Run, operands: Sequence[jax.Array]) -> list[jax.Array]:
    outer = call.lead + 1
    full = jnp.broadcast_shapes(*(x.shape[:outer] for x in operands))
    differentiated = {primal(name) for name in call.results}

    def fold(name: str, x: jax.Array) -> jax.Array:
        inner = x.shape[outer:]
        shared = all(size == 1 for size in x.shape[:outer])
        if shared and name in call.op.broadcasts and name not in differentiated:
            return x.reshape(1, *inner)
        return jnp.broadcast_to(x, full + inner).reshape(math.prod(full), *inner)

    def unfold(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        x = x.reshape(full + x.shape[1:])
        return x if x.shape == shape else x.sum(call.lead, keepdims=True)

    results = run(*map(fold, call.operands, operands))
    return [unfold(x, t.shape) for x, t in zip(results, result_types(call, operands), strict=True)]
