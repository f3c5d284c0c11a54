"""What each edge is attached to: a node, a type, or a row of features."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from cudnn_jax._primitive.declaration import Arrays
from cudnn_jax.ops._arrays import searchsorted


class Ends(NamedTuple):
    ids: jax.Array
    """For each position. One out of range belongs to no group."""
    size: int
    offsets: jax.Array | None = None
    """Of each id's group in `order`. None for rows, of which each has one edge."""
    order: jax.Array | None = None
    """The positions, sorted by id. None if they are so already."""

    @classmethod
    def of(cls, ids: jax.Array, size: int) -> "Ends":
        return cls(ids, size, *grouped(ids, size))

    @property
    def degrees(self) -> jax.Array:
        assert self.offsets is not None
        return jnp.diff(self.offsets)


def both_ends(arrays: Arrays) -> tuple[Ends, Ends]:
    """A graph's destinations and sources."""
    offsets, reverse = arrays["offsets"], arrays["reverse_offsets"]
    sources = Ends(arrays["sources"], reverse.shape[0] - 1, reverse, arrays["reverse_order"])
    return Ends(arrays["destinations"], offsets.shape[0] - 1, offsets), sources


def grouped(ids: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
    """The offsets of the groups, and the stable order that puts ids out of range last."""
    keys = jnp.where((ids >= 0) & (ids < size), ids, size)
    keys, order = jax.lax.sort_key_val(keys, jnp.arange(len(ids), dtype=jnp.int32))
    offsets = searchsorted(keys, jnp.arange(size + 1, dtype=jnp.int32))
    return offsets.astype(jnp.int32), order
