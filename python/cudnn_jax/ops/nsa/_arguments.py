"""Checks of the arguments that the family's ops share."""

from typing import Any

import jax

from cudnn_jax.ops import _arguments as check
from cudnn_jax.ops._sdpa.arguments import check_heads
from cudnn_jax.ops._sparse.sequences import Sequences


def heads(query: Any, key: Any, value: Any) -> tuple[jax.Array, jax.Array, jax.Array]:
    arrays = check.real("query", query), check.array("key", key), check.array("value", value)
    if arrays[0].ndim != 4 or not all(arrays[0].shape[2:]):
        raise ValueError(f"query must be [B, T, N, D] with N, D > 0, got shape {arrays[0].shape}")
    check_heads(*arrays)
    return arrays


def scale(given: Any, query: jax.Array) -> float:
    return query.shape[3] ** -0.5 if given is None else check.number("scale", given)


def ratio(given: Any, queries: Sequences, keys: int) -> int:
    """The tokens that a compressed key stands for. A wrong guess could show a query its future."""
    length = queries.shape[1]
    if given is None:
        if queries.offsets is not None or not keys or not length or length % keys:
            raise ValueError(
                "ratio must be given, unless there is no query_offset and the "
                f"{length} tokens are a multiple of the {keys} keys"
            )
        return length // keys
    found = check.integer("ratio", given, 1)
    if queries.offsets is None and keys < length // found:
        raise ValueError(f"key must have T // ratio = {length // found} rows or more, got {keys}")
    return found
