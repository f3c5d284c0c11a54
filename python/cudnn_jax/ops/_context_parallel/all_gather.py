"""Each device gathers all keys and values, and attends with its own queries."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from cudnn_jax._primitive.declaration import Arrays
from cudnn_jax.ops._context_parallel import zigzag
from cudnn_jax.ops._context_parallel.shards import Context, halves, joined, split_sides, widened


def forward(inputs: Arrays, context: Context) -> Arrays:
    return _with_all_keys(context.attend, inputs, context)[0]


def backward(arrays: Arrays, context: Context) -> Arrays:
    d_queries, d_keys = _with_all_keys(context.attend_backward, arrays, context)
    return d_queries | jax.lax.psum_scatter(d_keys, context.axis, scatter_dimension=1, tiled=True)


def _with_all_keys(
    attend: Callable[..., Arrays], arrays: Arrays, context: Context
) -> tuple[Arrays, Arrays]:
    """The results for this device's queries, and its share of those for all keys."""
    queries, keys = split_sides(arrays)
    keys = jax.lax.all_gather(keys, context.axis, axis=1, tiled=True)
    if not context.is_causal:
        per_query, per_key = split_sides(attend(queries | keys))
        return per_query, widened(per_key)

    def up_to_its_end(chunk: Arrays, number: jax.Array) -> tuple[Arrays, Arrays]:
        batch, length = chunk["query"].shape[:2]
        lengths = {"key_value_seq_lengths": jnp.full(batch, (number + 1) * length)}
        results = attend(chunk | keys | lengths, is_causal=True, causal_alignment="bottom_right")
        return split_sides(results)

    numbers = context.index, 2 * context.devices - 1 - context.index
    early, late = map(up_to_its_end, halves(zigzag.enter(queries, context)), numbers)
    per_key = jax.tree.map(jnp.add, widened(early[1]), widened(late[1]))
    return zigzag.leave(joined(early[0], late[0]), context), per_key
