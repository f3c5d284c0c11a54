"""The indexer in plain JAX."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from cudnn_jax._primitive.declaration import Arrays
from cudnn_jax._primitive.precision import Frozen, wide_dtype
from cudnn_jax._primitive.sharding import vary_together
from cudnn_jax._runtime.kernels import blocks
from cudnn_jax.ops.dsa._lists import listed
from cudnn_jax.ops.dsa._top_k import definition as selection

SCORES_AT_ONCE = 2**25


class Options(NamedTuple):
    scale: float
    precision: Frozen


def forward(arrays: Arrays, options: Options) -> Arrays:
    query, key, dtype = arrays["query"], arrays["key"], wide_dtype(arrays["query"])
    if "indices" in arrays:
        columns, key, product = arrays["indices"], listed(key, arrays["indices"]), "bthd,btsd->bths"
    else:
        columns, product = jnp.arange(key.shape[1], dtype=jnp.int32)[None, None], "bthd,bsd->bths"
    z = jnp.einsum(product, query, key, precision=options.precision, preferred_element_type=dtype)
    scores = options.scale * (arrays["weights"].astype(dtype)[..., None] * jax.nn.relu(z)).sum(2)
    is_seen = (columns >= arrays["starts"][..., None]) & (columns < arrays["ends"][..., None])
    return {"out": jnp.where(is_seen, scores, -jnp.inf)}


def top_k(arrays: Arrays, options: tuple[Options, selection.Options]) -> Arrays:
    scoring, picking = options

    def pick_keys(part: Arrays) -> jax.Array:
        return selection.forward({"scores": forward(part, scoring)["out"]}, picking)["indices"]

    return in_parts(pick_keys, arrays, picking.k, least_rows=1, copies=arrays["query"].shape[2])


def in_parts(
    pick_keys: Callable[[Arrays], jax.Array], arrays: Arrays, k: int, least_rows: int, copies: int
) -> Arrays:
    """Runs `pick_keys` on runs of the queries. It holds each of their scores `copies` times."""
    batch, length = arrays["starts"].shape
    sizes = batch, length, arrays["key"].shape[1], copies
    if not all(isinstance(size, int) and size for size in sizes):  # Empty, or symbolic.
        return {"indices": pick_keys(arrays)}
    rows = max(SCORES_AT_ONCE // (arrays["key"].shape[1] * copies), least_rows)
    parts = blocks(length, max(rows // batch, 1))
    size = blocks(length, parts)

    def add_part(number: jax.Array, indices: jax.Array) -> jax.Array:
        first = jnp.minimum(number * size, length - size)
        part = {
            name: x if name == "key" else jax.lax.dynamic_slice_in_dim(x, first, size, 1)
            for name, x in arrays.items()
        }
        return jax.lax.dynamic_update_slice_in_dim(indices, pick_keys(part), first, 1)

    if parts == 1:
        return {"indices": pick_keys(arrays)}
    empty, *_ = vary_together([jnp.zeros((batch, length, k), jnp.int32), *arrays.values()])
    return {"indices": jax.lax.fori_loop(0, parts, add_part, empty)}
