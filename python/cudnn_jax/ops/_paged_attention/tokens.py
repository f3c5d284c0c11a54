"""Where each flat token belongs. Whatever the operands hold, its sequence is in range."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from cudnn_jax._primitive.declaration import Arrays


class Tokens(NamedTuple):
    sequence: jax.Array
    position: jax.Array
    """Among its sequence's keys. Negative for a token of no sequence, or one that precedes them."""


def page_size(arrays: Arrays) -> int:
    return arrays["pool" if "pool" in arrays else "key_pool"].shape[1]


def offsets(arrays: Arrays, count: int) -> jax.Array:
    """Each sequence's first token, and then the end."""
    if "query_offsets" not in arrays:
        return jnp.arange(count + 1, dtype=jnp.int32)
    return jax.lax.cummax(jnp.clip(arrays["query_offsets"], 0, count))


def key_lengths(arrays: Arrays) -> jax.Array:
    return jnp.clip(arrays["key_lengths"], 0, arrays["page_table"].shape[1] * page_size(arrays))


def locate(arrays: Arrays, count: int, lengths: jax.Array) -> Tokens:
    """A sequence's tokens are the last of its `lengths` keys."""
    index = jnp.arange(count, dtype=jnp.int32)
    if "query_offsets" not in arrays:
        return Tokens(index, lengths - 1)
    bounds = offsets(arrays, count)
    sequence = (bounds[None, 1:-1] <= index[:, None]).sum(1, dtype=jnp.int32)
    position = lengths[sequence] - (bounds[sequence + 1] - index)
    return Tokens(sequence, jnp.where((bounds[0] <= index) & (index < bounds[-1]), position, -1))


def destinations(arrays: Arrays) -> tuple[jax.Array, jax.Array]:
    """Each new token's page, which is outside the pool if it has none, and its slot there."""
    sequence, position = locate(arrays, len(arrays["key"]), jnp.maximum(arrays["key_lengths"], 0))
    entry, slot = jnp.divmod(position, page_size(arrays))
    entries = arrays["page_table"].at[sequence, entry]
    return entries.get(mode="fill", fill_value=-1, wrap_negative_indices=False), slot
