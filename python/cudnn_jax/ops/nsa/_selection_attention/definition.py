"""Selection attention in plain JAX. It holds every query's keys at once.

A query's blocks are counted from the key `starts`, and it sees them up to the key `ends`.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from cudnn_jax._primitive.declaration import Arrays
from cudnn_jax._primitive.precision import Frozen, wide_dtype
from cudnn_jax.ops._arrays import keep
from cudnn_jax.ops._sparse import softmax
from cudnn_jax.ops._sparse.lists import listed


class Options(NamedTuple):
    block_size: int
    scale: float
    precision: Frozen


def first_keys(arrays: Arrays, block_size: int, step: int) -> jax.Array:
    """Every `step`-th key of each listed block, `[B, T, K, pieces]`, or -1 where it is not seen."""
    indices = arrays["indices"]
    starts, ends = (arrays[name][..., None, None] for name in ("starts", "ends"))
    slot = jax.lax.broadcasted_iota(jnp.int32, indices.shape, 3)
    is_before = slot[..., None, :] < slot[..., None]
    is_repeated = ((indices[..., None, :] == indices[..., None]) & is_before).any(4)
    is_used = (indices >= 0) & (indices <= (ends - starts) // block_size) & ~is_repeated
    if "counts" in arrays:
        is_used &= slot < arrays["counts"][..., None]
    within = jnp.arange(0, block_size, step, dtype=jnp.int32)[None, None, None, None]
    keys = (starts + indices * block_size)[..., None] + within
    return jax.lax.collapse(jnp.where(is_used[..., None] & (keys < ends[..., None]), keys, -1), 3)


def forward(arrays: Arrays, options: Options) -> Arrays:
    query, rows = arrays["query"], first_keys(arrays, options.block_size, 1)
    key, value = (jax.vmap(listed, (2, 2), 2)(arrays[name], rows) for name in ("key", "value"))
    query = keep(arrays["starts"] < arrays["ends"], query)
    groups = query.reshape(*rows.shape[:3], query.shape[2] // rows.shape[2], query.shape[3])
    multiply = functools.partial(
        jnp.einsum, precision=options.precision, preferred_element_type=wide_dtype(query)
    )
    logits = options.scale * multiply("btkgd,btkjd->btkgj", groups, key)
    found = softmax.attend(
        jnp.where(rows[:, :, :, None] >= 0, logits, -jnp.inf),
        lambda weights: multiply("btkgj,btkjv->btkgv", weights.astype(value.dtype), value),
    )
    out, lse = (jax.lax.collapse(found[name], 2, 4) for name in ("out", "lse"))
    return {"out": out.astype(value.dtype), "lse": lse}
