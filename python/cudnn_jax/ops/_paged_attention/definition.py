"""Paged attention and the cache's update in plain JAX."""

import jax
import jax.numpy as jnp

from cudnn_jax._primitive.declaration import Arrays
from cudnn_jax.ops._paged_attention import tokens
from cudnn_jax.ops._sdpa import definition as sdpa
from cudnn_jax.ops._sdpa.options import Options

_TOKENS_AT_ONCE = 32


def forward(arrays: Arrays, options: Options) -> Arrays:
    """Each token is attention with one query, over its sequence's keys up to its own."""
    query, table = arrays["query"], arrays["page_table"]
    if "pool" in arrays:
        pools = arrays["pool"][:, :, :, 0], arrays["pool"][:, :, :, 1]
    else:
        pools = arrays["key_pool"], arrays["value_pool"]

    def attend(token: tuple[jax.Array, tokens.Tokens]) -> Arrays:
        query, (sequence, position) = token
        pages = jnp.clip(table[sequence], 0, len(pools[0]) - 1)
        key, value = (jax.lax.collapse(pool[pages], 0, 2) for pool in pools)
        one = {"query": query[None], "key": key, "value": value}
        one |= {"query_lengths": (position >= 0).astype(jnp.int32), "key_lengths": position + 1}
        one |= {name: arrays[name] for name in ("sinks",) if name in arrays}
        results = sdpa.forward({name: x[None] for name, x in one.items()}, options)
        return {name: results[name][0, 0] for name in ("out", "lse")}

    located = tokens.locate(arrays, len(query), tokens.key_lengths(arrays))
    return jax.lax.map(attend, (query, located), batch_size=_TOKENS_AT_ONCE)


def update(arrays: Arrays, _: None) -> Arrays:
    key, value = arrays["key"], arrays["value"]
    page, slot = tokens.destinations(arrays)
    rows = (
        {"pool": jnp.stack([key, value], 2)}
        if "pool" in arrays
        else {"key_pool": key, "value_pool": value}
    )
    return {
        f"new_{name}": arrays[name].at[page, slot].set(x, mode="drop", wrap_negative_indices=False)
        for name, x in rows.items()
    }
