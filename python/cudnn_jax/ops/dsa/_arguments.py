"""Checks of the arguments that the family's ops share."""

from typing import Any

import jax

from cudnn_jax.ops import _arguments as check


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
