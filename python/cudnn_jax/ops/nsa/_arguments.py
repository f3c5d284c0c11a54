"""Checks of the arguments that the family's ops share."""

from typing import Any

import jax

from cudnn_jax.ops import _arguments as check
from cudnn_jax.ops._sdpa.checks import check_heads
from cudnn_jax.ops._sparse.sequences import Sequences, tokens


def heads(query: Any, key: Any, value: Any) -> tuple[jax.Array, jax.Array, jax.Array]:
    arrays = check.real("query", query), check.array("key", key), check.array("value", value)
    if arrays[0].ndim != 4 or not all(arrays[0].shape[2:]):
        raise ValueError(f"query must be [B, T, N, D] with N, D > 0, got shape {arrays[0].shape}")
    check_heads(*arrays)
    return arrays


def scale(given: Any, query: jax.Array) -> float:
    return query.shape[3] ** -0.5 if given is None else check.number("scale", given)


def ratio(given: Any, queries: Sequences, keys: int) -> int:
    found = tokens("ratio", given)
    if queries.offsets is None and keys < (needed := queries.shape[1] // found):
        raise ValueError(f"key must have T // ratio = {needed} rows or more, got {keys}")
    return found
