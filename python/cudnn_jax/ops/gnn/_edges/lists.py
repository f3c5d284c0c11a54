"""A graph's arrays, made from its lists of edges."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from cudnn_jax._primitive.declaration import Arrays
from cudnn_jax.ops.gnn._edges.ends import grouped

DIMS = {
    "offsets": "i",
    "sources": "e",
    "destinations": "e",
    "edge_rows": "e",
    "reverse_offsets": "j",
    "reverse_order": "e",
    "reverse_destinations": "e",
}
"""Of a graph's arrays, as an op's inputs."""


@functools.partial(jax.jit, static_argnames=("sources", "destinations"))
def from_edges(
    senders: jax.Array,
    receivers: jax.Array,
    mask: ArrayLike = 1,
    *,
    sources: int,
    destinations: int,
) -> Arrays:
    is_real = (senders >= 0) & (senders < sources) & jnp.asarray(mask, bool)
    offsets, rows = grouped(jnp.where(is_real, receivers, -1), destinations)
    return from_lists(offsets, senders[rows], rows, count=sources)


@functools.partial(jax.jit, static_argnames="count")
def from_lists(
    offsets: jax.Array, sources: jax.Array, rows: jax.Array | None = None, *, count: int
) -> Arrays:
    """A graph's arrays. Padding has the source -1, and a destination past the last."""
    offsets = jax.lax.cummax(offsets.clip(0, len(sources)).at[0].set(0))
    ending = jnp.zeros(len(sources) + 1, jnp.int32).at[offsets[1:]].add(1)
    destinations = jnp.cumsum(ending[:-1], dtype=jnp.int32)
    sources = jnp.where(destinations < len(offsets) - 1, sources, -1)
    reverse_offsets, reverse_order = grouped(sources, count)
    return ({} if rows is None else {"edge_rows": rows}) | {
        "offsets": offsets,
        "sources": sources,
        "destinations": destinations,
        "reverse_offsets": reverse_offsets,
        "reverse_order": reverse_order,
        "reverse_destinations": destinations[reverse_order],
    }


def on_the_host(
    senders: Any, receivers: Any, mask: Any = 1, *, sources: int, destinations: int
) -> Arrays:
    """`from_edges` in NumPy, for checked lists."""

    def group(ids: Any, is_real: Any, size: int) -> tuple[Any, Any, Any]:
        keys = np.where(is_real, ids.astype(np.int64), size)
        order = np.argsort(keys, kind="stable")
        return np.searchsorted(keys[order], np.arange(size + 1)), order, keys[order]

    is_real = (senders >= 0) & (receivers >= 0) & (mask != 0)
    offsets, rows, targets = group(receivers, is_real, destinations)
    origins = np.where(is_real, senders.astype(np.int64), -1)[rows]
    reverse_offsets, order, _ = group(origins, origins >= 0, sources)
    found = offsets, origins, targets, rows, reverse_offsets, order, targets[order]
    return {name: x.astype(np.int32) for name, x in zip(DIMS, found, strict=True)}
