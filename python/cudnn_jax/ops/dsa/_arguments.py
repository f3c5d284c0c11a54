"""Checks of the arguments that the family's ops share."""

from typing import Any

import jax
import jax.numpy as jnp

from cudnn_jax._primitive.sharding import explicit_sharding
from cudnn_jax.ops import _arguments as check
from cudnn_jax.ops import _runs


def query_and_keys(query: Any, keys: Any, name: str) -> tuple[jax.Array, jax.Array]:
    query, keys = check.real("query", query), check.array(name, keys)
    if query.ndim != 4:
        raise ValueError(f"query must be [B, T, H, D], got shape {query.shape}")
    batch, width = query.shape[0], query.shape[3]
    if keys.ndim != 3 or (keys.shape[0], keys.shape[2]) != (batch, width):
        raise ValueError(f"{name} must be [B, S, D] = [{batch}, S, {width}], got {keys.shape}")
    return query, check.exactly(name, keys, keys.shape, query.dtype, "query")


def lists(indices: Any, query: jax.Array) -> jax.Array:
    indices, (batch, length) = check.indices("indices", indices), query.shape[:2]
    if indices.shape[:-1] != (batch, length):
        raise ValueError(f"indices must be [{batch}, {length}, K], got shape {indices.shape}")
    return indices


def positions(
    segment_ids: Any, padding_segment_id: Any, shape: tuple[int, ...]
) -> jax.Array | None:
    """Each token's position in its run of equal ids, or -1 for padding. None with no ids."""
    padding_id = check.integer("padding_segment_id", padding_segment_id, -(2**31))
    ids, _ = _runs.parse(segment_ids, None, shape, None, returns_state=False)
    if ids is None:
        return None
    if sharding := explicit_sharding(ids):
        ids = jax.sharding.reshard(ids, sharding.update(spec=jax.P(*sharding.spec[:1])))
    runs = _runs.Runs(ids, ids == padding_id, states=0)
    firsts = jax.lax.cummax(jnp.where(runs.continues, 0, runs.tokens), axis=1)
    return jnp.where(runs.is_padding, -1, runs.tokens - firsts)
