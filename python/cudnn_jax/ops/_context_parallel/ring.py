"""Keys and values go round the devices, so that none ever holds more than two shards of them.

Under a causal mask both sides are in zigzag order. After its own keys, a device then sees exactly
two of the four pairs of chunks in each shard that arrives, and sees them whole: its late queries
see the early keys; and either its early queries see those too, or its late ones see the late keys.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from cudnn_jax._primitive.declaration import Arrays
from cudnn_jax.ops._context_parallel import zigzag
from cudnn_jax.ops._context_parallel.shards import (
    Context,
    either,
    halves,
    joined,
    split_sides,
    widened,
)
from cudnn_jax.ops._sdpa.sinks import merge

Combine = Callable[[Arrays, Arrays], Arrays]


def forward(inputs: Arrays, context: Context) -> Arrays:
    return _around(context.attend, _merged, inputs, context, inputs["query"].dtype)


def backward(arrays: Arrays, context: Context) -> Arrays:
    return _around(context.attend_backward, _summed, arrays, context, arrays["query"].dtype)


def _merged(a: Arrays, b: Arrays) -> Arrays:
    out, lse = merge((a["out"], a["lse"]), (b["out"], b["lse"]))
    return {"out": out, "lse": lse}


def _summed(a: Arrays, b: Arrays) -> Arrays:
    return {name: a[name] + b[name] for name in a}


def _around(
    attend: Callable[..., Arrays], combine: Combine, arrays: Arrays, context: Context, dtype: Any
) -> Arrays:
    """Results for queries stay with their device. Those for keys travel with the keys."""
    if context.is_causal:
        arrays = zigzag.enter(arrays, context)
    queries, keys = split_sides(arrays)
    devices = context.devices

    def passed_on(arrays: Arrays) -> Arrays:
        return jax.lax.ppermute(
            arrays, context.axis, [(i, (i + 1) % devices) for i in range(devices)]
        )

    def visit(state: tuple[Arrays, Arrays], keys: Arrays, distance: Any) -> tuple[Arrays, Arrays]:
        per_query, per_key = state[0], passed_on(state[1])
        if not context.is_causal:
            new_per_query, new_per_key = split_sides(attend(queries | keys))
            return combine(per_query, new_per_query), _summed(per_key, new_per_key)
        (early_queries, late_queries), (early_keys, late_keys) = halves(queries), halves(keys)
        is_earlier = context.index >= distance
        certain = split_sides(attend(late_queries | early_keys))
        other = split_sides(
            attend(either(is_earlier, early_queries | early_keys, late_queries | late_keys))
        )
        early, late = halves(per_query)
        per_query = _added_to_one(combine, is_earlier, early, combine(late, certain[0]), other[0])
        early, late = halves(per_key)
        return per_query, _added_to_one(
            _summed, is_earlier, _summed(early, certain[1]), late, other[1]
        )

    def step(carry: Any, distance: jax.Array) -> tuple[Any, None]:
        state, keys = carry  # The next keys are on their way while these are in use.
        return (visit(state, keys, distance), passed_on(keys)), None

    state = split_sides(widened(attend(arrays, is_causal=context.is_causal)))
    if devices > 1 and queries["query"].size and keys["key"].size:
        (state, keys), _ = jax.lax.scan(step, (state, passed_on(keys)), jnp.arange(1, devices - 1))
        state = visit(state, keys, devices - 1)
    per_query, per_key = (
        {name: x if name == "lse" else x.astype(dtype) for name, x in side.items()}
        for side in state
    )
    results = per_query | passed_on(per_key)
    return zigzag.leave(results, context) if context.is_causal else results


def _added_to_one(
    combine: Combine, is_early: jax.Array, early: Arrays, late: Arrays, new: Arrays
) -> Arrays:
    updated = combine(either(is_early, early, late), new)
    return joined(either(is_early, updated, early), either(is_early, late, updated))
