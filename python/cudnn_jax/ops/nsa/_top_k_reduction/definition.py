"""The top-k reduction in plain JAX.

`starts` holds the first key of each query's sequence, and `lengths` its tokens up to the query.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from cudnn_jax._primitive.declaration import Arrays
from cudnn_jax._primitive.precision import Frozen
from cudnn_jax.ops._sparse.top_k import definition as selection
from cudnn_jax.ops._sparse.top_k.parts import in_parts


class Options(NamedTuple):
    k: int
    block_size: int
    first_blocks: int
    last_blocks: int
    ratio: int
    scale: float
    precision: Frozen

    @property
    def keys_of_a_block(self) -> int:
        return self.block_size // self.ratio


def forward(arrays: Arrays, options: Options) -> Arrays:
    def pick(part: Arrays) -> Arrays:
        return picked(selection.forward, _scores(part, options), part, options)

    held = arrays["key"].shape[1] * arrays["lse"].shape[2] * arrays["lse"].shape[3]
    return in_parts(pick, arrays, blank(arrays, options), held, least_rows=1)


def columns(arrays: Arrays, options: Options) -> int:
    """The most blocks that a query can have."""
    return arrays["key"].shape[1] // options.keys_of_a_block + 1


def blank(arrays: Arrays, options: Options) -> Arrays:
    shape, dtype = (*arrays["lse"].shape[:3], options.k), arrays["lse"].dtype
    return {"indices": jnp.zeros(shape, jnp.int32), "values": jnp.zeros(shape, dtype)}


def picked(
    top_k: Callable[[Arrays, selection.Options], Arrays],
    scores: jax.Array,
    arrays: Arrays,
    options: Options,
) -> Arrays:
    """Only the `scores` of the blocks up to each query's own are read."""
    ends = jnp.broadcast_to(
        -(-arrays["lengths"][..., None] // options.block_size), scores.shape[:3]
    )
    found = top_k({"scores": scores, "ends": ends}, selection.Options(options.k, last_wins=False))
    values = jnp.take_along_axis(scores, found["indices"], 3)
    return found | {"values": jnp.where(found["indices"] < 0, -jnp.inf, values)}


def _scores(arrays: Arrays, options: Options) -> jax.Array:
    lse, blocks, size = arrays["lse"], columns(arrays, options), options.keys_of_a_block
    products = jnp.einsum(
        "btngd,bsnd->btngs",
        arrays["query"],
        arrays["key"],
        precision=options.precision,
        preferred_element_type=lse.dtype,
    )
    weights = jnp.exp(options.scale * products - lse[..., None]).sum(3)
    weights = jnp.pad(weights, [(0, 0)] * 3 + [(0, blocks * size - weights.shape[3])])
    keys = (
        arrays["starts"][..., None, None]
        + jnp.arange(blocks * size, dtype=jnp.int32)[None, None, None]
    )
    own = jnp.take_along_axis(weights, keys, 3, mode="clip")
    scores = own.reshape(*own.shape[:3], blocks, size).sum(4)
    block = jax.lax.broadcasted_iota(jnp.int32, scores.shape, 3)
    recent = arrays["lengths"][..., None, None] // options.block_size - options.last_blocks
    return jnp.where((block < options.first_blocks) | (block >= recent), jnp.inf, scores)
