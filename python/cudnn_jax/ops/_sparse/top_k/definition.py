"""Top-k in plain JAX."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from cudnn_jax._primitive.declaration import Arrays
from cudnn_jax._primitive.results import result
from cudnn_jax.ops._arrays import ranks


@result
class TopK:
    indices: jax.Array
    values: jax.Array


class Options(NamedTuple):
    k: int
    last_wins: bool


def forward(arrays: Arrays, options: Options) -> Arrays:
    scores = arrays["scores"]
    width = scores.shape[-1]
    columns = jax.lax.broadcasted_iota(jnp.int32, scores.shape, scores.ndim - 1)
    counts = scores != -jnp.inf
    if "starts" in arrays:
        counts &= columns >= arrays["starts"][..., None]
    if "ends" in arrays:
        counts &= columns < arrays["ends"][..., None]
    order = ranks(scores)
    lowest = jnp.iinfo(order.dtype).min
    order = jnp.where(counts, order, lowest)
    best, picked = jax.lax.top_k(
        jnp.flip(order, -1) if options.last_wins else order, jax.core.min_dim(options.k, width)
    )
    picked = width - 1 - picked if options.last_wins else picked
    picked = jnp.sort(jnp.where(best == lowest, width, picked))
    pads = [(0, 0)] * (scores.ndim - 1) + [(0, options.k - picked.shape[-1])]
    return {"indices": jnp.pad(jnp.where(picked == width, -1, picked), pads, constant_values=-1)}
