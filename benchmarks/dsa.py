"""The steps of DeepSeek sparse attention, at the sizes of DeepSeek-V3.2 and V4."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.harness import OURS, Row
from cudnn_jax.ops import dsa

PEER = "plain JAX"
QUERIES, HEADS, WIDTH, PICKED = 4096, 64, 128, 2048
_DOCUMENTS = (12001, 2000, 7203, 522, 16384, 8801, 3602, 255, 10768, 4000)


def in_parts(
    function: Callable[..., jax.Array], *for_each_query: jax.Array, at_once: int = 256
) -> jax.Array:
    """`function` takes one query. Whole, the plain forms would hold tens of gigabytes."""
    rows = [x[0] for x in for_each_query]
    each = jax.checkpoint(lambda row: function(*row))
    return jax.lax.map(each, rows, batch_size=at_once)[None]


def _lists(keys: int, slots: int) -> np.ndarray:
    """One random key from each of `slots` equal stretches."""
    stretch = keys // slots
    within = np.random.default_rng(0).integers(0, stretch, (1, QUERIES, slots), np.int32)
    return within + stretch * np.arange(slots, dtype=np.int32)


def _top_k(name: str, rows: int, columns: int) -> Row:
    def scores(high: jax.Array, low: jax.Array) -> list[jax.Array]:
        return [high.astype(jnp.float32) + low.astype(jnp.float32) / 64]

    # The two give their indices in different orders.
    candidates = {
        OURS: lambda x: dsa.top_k_forward_jax(x, PICKED, implementation="triton").sum(1),
        PEER: lambda x: jax.lax.top_k(x, PICKED)[1].sum(1),
    }
    return Row(
        name,
        f"{PICKED} of {columns}, {rows} rows, float32",
        ((rows, columns),) * 2,
        candidates,
        0,
        None,
        prepare=dict.fromkeys(candidates, scores),
        tolerance=1e-4,
        moved_bytes=4 * rows * (columns + PICKED),
        loops_if_short=True,
    )


def _compressor(name: str, width: int, ratio: int, **constants: Any) -> Row:
    length, overlap = sum(_DOCUMENTS), ratio == 4
    channels = width * (1 + overlap)
    run = functools.partial(dsa.compressor_forward_jax, overlap=overlap)
    read, written = 4 * length * channels, 2 * length // ratio * width
    return Row(
        name,
        f"{length} tokens of {channels} to {width}, in blocks of {ratio}"
        + f", {len(_DOCUMENTS)} documents" * bool(constants),
        ((1, length, channels), (1, length, channels), (ratio, channels)),
        {
            OURS: functools.partial(run, implementation="triton"),
            PEER: functools.partial(run, implementation="xla"),
        },
        0,
        0,
        constants,
        out_shape=(1, length // ratio, width),
        backward_bytes=2 * read + written,
        loops_if_short=True,
    )


def _scores(query: jax.Array, weights: jax.Array, keys: jax.Array) -> jax.Array:
    return (weights.astype(jnp.float32)[:, None] * jax.nn.relu(query @ keys.T)).sum(0)


def _indexer(name: str, keys: int, **constants: Any) -> Row:
    def plain(query: jax.Array, key: jax.Array, weights: jax.Array, **listed: Any) -> jax.Array:
        wide = key[0].astype(jnp.float32)  # Its gradient is a long sum.

        def one(query: jax.Array, weights: jax.Array, indices: Any = ...) -> jax.Array:
            return _scores(query, weights, wide[indices].astype(key.dtype))

        return in_parts(one, query, weights, *listed.values())

    ours = functools.partial(dsa.indexer_forward_jax, query_offset=keys, implementation="triton")
    columns = PICKED if constants else keys
    flops = 2 * QUERIES * columns * HEADS * WIDTH
    return Row(
        name,
        f"{QUERIES} queries, {f'{PICKED} of ' * bool(constants)}{keys} keys, {HEADS} x {WIDTH}",
        ((1, QUERIES, HEADS, WIDTH), (1, keys, WIDTH), (1, QUERIES, HEADS)),
        {OURS: ours, PEER: plain},
        flops,
        3 * flops,
        constants,
        out_shape=(1, QUERIES, columns),
    )


def _picking(name: str, queries: int, keys: int) -> Row:
    def plain(query: jax.Array, key: jax.Array, weights: jax.Array) -> jax.Array:
        def one(query: jax.Array, weights: jax.Array, position: jax.Array) -> jax.Array:
            scores = _scores(query, weights, key[0])
            best, at = jax.lax.top_k(
                jnp.where(jnp.arange(keys) > position, -jnp.inf, scores), PICKED
            )
            return jnp.where(best == -jnp.inf, -1, at).sum()

        return in_parts(one, query, weights, jnp.arange(keys - queries, keys)[None])

    def ours(*inputs: Any) -> jax.Array:
        options: Any = {"k": PICKED, "query_offset": keys - queries, "implementation": "triton"}
        return dsa.indexer_top_k_forward_jax(*inputs, **options).sum(2)

    return Row(
        name,
        f"the last {queries} of {keys} tokens, causal, {HEADS} x {WIDTH}, the best {PICKED}",
        ((1, queries, HEADS, WIDTH), (1, keys, WIDTH), (1, queries, HEADS)),
        {OURS: ours, PEER: plain},
        queries * (2 * keys - queries) * HEADS * WIDTH,
        None,
        tolerance=2**-8,
    )


def _attention(name: str, keys: int, slots: int, heads: int, width: int) -> Row:
    def plain(query: jax.Array, key_value: jax.Array, indices: jax.Array) -> jax.Array:
        wide = key_value[0].astype(jnp.float32)

        def one(query: jax.Array, indices: jax.Array) -> jax.Array:
            listed = wide[indices].astype(query.dtype)
            logits = jnp.matmul(query, listed.T, preferred_element_type=jnp.float32) * width**-0.5
            return jax.nn.softmax(logits).astype(query.dtype) @ listed[:, :512]

        return in_parts(one, query, indices)

    ours = functools.partial(
        dsa.sparse_attention_forward_jax, value_dim=512, implementation="triton"
    )
    products = 2 * QUERIES * slots * heads
    return Row(
        name,
        f"{QUERIES} queries, {slots} of {keys} keys, {heads} x {width}",
        ((1, QUERIES, heads, width), (1, keys, width)),
        {OURS: ours, PEER: plain},
        products * (width + 512),
        products * (3 * width + 2 * 512),
        {"indices": _lists(keys, slots)},
        out_shape=(1, QUERIES, heads, 512),
    )


def rows() -> list[Row]:
    ids = np.repeat(np.arange(len(_DOCUMENTS), dtype=np.int32), _DOCUMENTS)[None]
    return [
        _top_k("dsa/top-k", QUERIES, 32768),
        _top_k("dsa/top-k-decode", 64, 32768),
        _compressor("dsa/csa", 512, 4),
        _compressor("dsa/csa-narrow", 128, 4),
        _compressor("dsa/csa-packed", 512, 4, segment_ids=ids),
        _compressor("dsa/hca", 512, 128),
        _indexer("dsa/indexer", 32768),
        _indexer("dsa/indexer-listed", 32768, indices=_lists(32768, PICKED)),
        _picking("dsa/pick-8k", 8192, 8192),
        _picking("dsa/pick-64k", QUERIES, 65536),
        _attention("dsa/v3.2-8k", 8192, PICKED, 128, 576),
        _attention("dsa/v3.2-64k", 65536, PICKED, 128, 576),
        _attention("dsa/v4-64k", 16384, 1024, 64, 512),
    ]
