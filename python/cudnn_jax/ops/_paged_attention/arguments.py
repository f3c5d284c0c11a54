"""Checks of the pools, and of the arguments that address them."""

from typing import Any

import jax

from cudnn_jax._primitive.declaration import Arrays
from cudnn_jax.ops import _arguments as check


def flat_tokens(name: str, x: Any) -> jax.Array:
    x = check.array(name, x)
    if x.ndim != 3:
        raise ValueError(f"{name} must be [tokens, heads, head_dim], got shape {x.shape}")
    return x


def pools(key_pool: Any, value_pool: Any) -> Arrays:
    key_pool = check.array("key_pool", key_pool)
    check.real("key_pool", key_pool)
    is_well_formed = key_pool.shape[3:-1] == (2,) if value_pool is None else key_pool.ndim == 4
    if not is_well_formed or 0 in key_pool.shape:
        raise ValueError(
            "key_pool must be [pages, page_size, heads, head_dim], or with no value_pool "
            f"[pages, page_size, heads, 2, head_dim], and not empty; got shape {key_pool.shape}"
        )
    if value_pool is None:
        return {"pool": key_pool}
    value_pool = check.array("value_pool", value_pool)
    shape = (*key_pool.shape[:3], *(value_pool.shape[-1:] or [1]))
    check.exactly("value_pool", value_pool, shape, key_pool.dtype, "key_pool but for head_dim")
    return {"key_pool": key_pool, "value_pool": value_pool}


def addresses(page_table: Any, lengths: Any, query_offsets: Any, tokens: int) -> Arrays:
    table = check.indices("page_table", page_table)
    if table.ndim != 2 or 0 in table.shape:
        raise ValueError(
            f"page_table must be [sequences, pages] and not empty, got shape {table.shape}"
        )

    def vector(name: str, x: Any, size: int, layout: str) -> jax.Array:
        x = check.indices(name, x)
        if x.shape != (size,):
            raise ValueError(f"{name} must have shape {layout} = {(size,)}, got {x.shape}")
        return x

    found = {
        "page_table": table,
        "key_lengths": vector("key_value_seq_lengths", lengths, len(table), "[sequences]"),
    }
    if query_offsets is not None:
        found["query_offsets"] = vector(
            "query_offsets", query_offsets, len(table) + 1, "[sequences + 1]"
        )
    elif tokens != len(table):
        raise ValueError(
            f"query_offsets must be given, unless each of the {len(table)} sequences has one "
            f"token; got {tokens} tokens"
        )
    return found
