"""Which tokens are real, where they stand in their sequences, and which keys a query sees."""

import functools
from typing import Literal

import jax
import jax.numpy as jnp

from cudnn_jax._primitive.declaration import Arrays
from cudnn_jax.ops._arrays import keep
from cudnn_jax.ops._sdpa import blocks
from cudnn_jax.ops._sdpa.options import Options

Side = Literal["query", "key"]

PADDING = frozenset({"query_lengths", "key_lengths", "query_segments", "key_segments"})
"""The inputs that make some tokens padding, beside stored positions."""
POSITION_LIMIT = 2**30
"""Positions lie below it, so that a window's ends fit in int32."""


def real_tokens(side: Side, arrays: Arrays, options: Options) -> jax.Array | None:
    """`[batch, length]`, False for padding. None if there can be no padding."""
    tests = []
    if f"{side}_lengths" in arrays:
        tests.append(within(arrays[f"{side}_lengths"], arrays[side].shape[1]))
    if f"{side}_segments" in arrays:
        tests.append(arrays[f"{side}_segments"] != options.padding_segment_id)
    if (stored := arrays.get(f"{side}_positions")) is not None:
        tests.append((stored >= 0) & (stored < POSITION_LIMIT))
    return functools.reduce(jnp.logical_and, tests) if tests else None


def within(lengths: jax.Array, size: int) -> jax.Array:
    return jnp.arange(size)[None] < lengths[:, None]


def without_padding(arrays: Arrays, options: Options) -> Arrays:
    """Query, key and value with zeros for padding: a weight of 0 does not stop a NaN."""
    queries, keys = real_tokens("query", arrays, options), real_tokens("key", arrays, options)
    sides = {"query": queries, "key": keys, "value": keys}
    return {name: keep(real, arrays[name]) for name, real in sides.items()}


def length(side: Side, arrays: Arrays) -> jax.Array:
    """`[batch]`, inside the array."""
    batch, size = arrays[side].shape[:2]
    return jnp.clip(arrays.get(f"{side}_lengths", jnp.full(batch, size, jnp.int32)), 0, size)


def positions(arrays: Arrays, options: Options) -> tuple[jax.Array, jax.Array]:
    """Of the queries and the keys, shaped to broadcast against the logits."""
    query, key = (jnp.arange(arrays[n].shape[1], dtype=jnp.int32)[None] for n in ("query", "key"))
    surplus = (length("key", arrays) - length("query", arrays))[:, None]
    if "query_segments" in arrays:

        def count(side: Side, among: Side, where: jax.typing.ArrayLike = True) -> jax.Array:
            return (_in_segment(side, among, arrays, options) & where).sum(-1, dtype=jnp.int32)

        surplus = count("query", "key") - count("query", "query")
        query = count("query", "query", query[:, None] < query[:, :, None])
        key = count("key", "key", key[:, None] < key[:, :, None])
    if options.bottom_right:
        query += surplus
    query, key = arrays.get("query_positions", query), arrays.get("key_positions", key)
    return query[:, None, :, None] + options.origin[0], key[:, None, None, :] + options.origin[1]


def visible(arrays: Arrays, options: Options) -> jax.Array:
    """Broadcasts to `[batch, heads, queries, keys]`. The bias may hide further keys."""
    query, key = positions(arrays, options)
    seen = arrays.get("mask", jnp.ones((1, 1, 1, 1), bool))
    if options.keys_before is not None:
        seen &= key >= query - options.keys_before
    if options.keys_after is not None:
        seen &= key <= query + options.keys_after
    if "starts" in arrays:
        starts, stops, key = (
            arrays["starts"][:, :, :, None],
            arrays["stops"][:, :, :, None],
            key[..., None],
        )
        seen &= ((starts <= key) & (key < stops)).any(-1)
    if "block_indices" in arrays:
        seen &= blocks.visible(arrays, options)
    if "query_segments" in arrays:
        seen &= _in_segment("query", "key", arrays, options)[:, None]
    if (real := real_tokens("query", arrays, options)) is not None:
        seen &= real[:, None, :, None]
    if (real := real_tokens("key", arrays, options)) is not None:
        seen &= real[:, None, None, :]
    return seen


def _in_segment(side: Side, among: Side, arrays: Arrays, options: Options) -> jax.Array:
    """For each token of `side`, the real tokens of `among` that share its segment."""
    same = arrays[f"{side}_segments"][:, :, None] == arrays[f"{among}_segments"][:, None]
    real = real_tokens(among, arrays, options)
    return same if real is None else same & real[:, None]
