"""Attention's rows: shapes from real models, and the peers on them."""

import dataclasses
import functools
import math
from typing import Any

import jax
import numpy as np

from benchmarks.harness import OURS, Function, Row
from cudnn_jax import ops

CHAIN_LINKS = 100


def _flash_attention_3(
    *inputs: jax.Array, is_causal: bool = False, local_window_size: Any = (-1, -1)
) -> jax.Array:
    from flash_attn3_jax import flash_mha

    query, key, value = inputs
    return flash_mha(query, key, value, is_causal=is_causal, window_size=local_window_size)


def candidates_with(**options: Any) -> dict[str, Function]:
    functions: dict[str, Function] = {
        OURS: ops.sdpa_forward_jax,
        "jax.nn default": jax.nn.dot_product_attention,
        "jax.nn cudnn": functools.partial(jax.nn.dot_product_attention, implementation="cudnn"),
        "FlashAttention-3": _flash_attention_3,
    }
    return {name: functools.partial(function, **options) for name, function in functions.items()}


def row(
    name: str,
    description: str,
    query: tuple[int, int, int, int],
    *,
    key_heads: int | None = None,
    keys: int | None = None,
    bias: tuple[int, ...] | None = None,
    visible: float = 1.0,
    **options: Any,
) -> Row:
    """`visible` is the share of logits that are not masked. Rows with `keys` are forward only."""
    batch, length, heads, head_dim = query
    key = (batch, keys or length, key_heads or heads, head_dim)
    flops = 4 * math.prod(query) * key[1] * visible
    shapes = (query, key, key, bias) if bias else (query, key, key)
    description = f"{list(query)}, {description}"
    return Row(
        name, description, shapes, candidates_with(**options), flops, None if keys else 2.5 * flops
    )


def beside_cudnn(row: Row) -> Row:
    """For a row in which our own kernels come first."""
    on_cudnn = functools.partial(row.candidates[OURS], implementation="cudnn")
    return dataclasses.replace(row, baselines={"cudnn": on_cudnn})


def _grouped_window() -> Row:
    windowed = row(
        "sdpa/grouped-window",
        "causal, 8 key heads, window of 4096",
        (1, 16384, 32, 128),
        key_heads=8,
        is_causal=True,
        local_window_size=(4095, 0),
        visible=7 / 32,
    )
    # The logits of `jax.nn`'s default take 32 GiB.
    return dataclasses.replace(beside_cudnn(windowed), compiles_alone=True)


def _chain() -> Row:
    shape = (1, 128, 4, 64)

    def chained(attend: Function, query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
        for _ in range(CHAIN_LINKS):
            query = attend(query, key, value) * 1.5
        return query

    candidates = {name: functools.partial(chained, f) for name, f in candidates_with().items()}
    description = f"{list(shape)}, {CHAIN_LINKS} calls in a row, each followed by a multiply"
    flops = CHAIN_LINKS * 4 * math.prod(shape) * shape[1]
    on_triton = functools.partial(ops.sdpa_forward_jax, implementation="triton")
    baselines: dict[str, Function] = {"triton": functools.partial(chained, on_triton)}
    return Row(
        "sdpa/chain", description, (shape,) * 3, candidates, flops, None, baselines=baselines
    )


def rows() -> list[Row]:
    llm = (4, 4096, 32, 128)
    causal: dict[str, Any] = {"is_causal": True, "visible": 0.5}
    lengths = np.random.default_rng(0).integers(256, 513, 32, np.int32)
    return [
        beside_cudnn(row("sdpa/causal", "causal", llm, **causal)),
        beside_cudnn(row("sdpa/full", "not causal", llm)),
        beside_cudnn(
            row("sdpa/grouped", "causal, 8 key heads", (2, 8192, 32, 128), key_heads=8, **causal)
        ),
        beside_cudnn(row("sdpa/causal-64", "causal", (32, 1024, 16, 64), **causal)),
        row("sdpa/encoder", "not causal", (32, 1024, 16, 64)),
        dataclasses.replace(
            row(
                "sdpa/window",
                "causal, window of 1024",
                llm,
                is_causal=True,
                local_window_size=(1023, 0),
                visible=7 / 32,
            ),
            baselines={"causal": candidates_with(is_causal=True)[OURS]},
        ),
        _grouped_window(),
        row("sdpa/vit", "not causal", (256, 197, 12, 64)),
        row(
            "sdpa/padded",
            "lengths from 256 to 512",
            (32, 512, 16, 64),
            query_seq_lengths=lengths,
            key_value_seq_lengths=lengths,
            visible=float(np.mean(np.square(lengths / 512))),
        ),
        beside_cudnn(
            row("sdpa/bias", "bias [1, N, T, S]", (16, 1024, 16, 64), bias=(1, 16, 1024, 1024))
        ),
        row("sdpa/decode", "4096 keys, 8 key heads", (64, 1, 32, 128), keys=4096, key_heads=8),
        row(
            "sdpa/decode-long",
            "131072 keys, 8 key heads",
            (1, 1, 32, 128),
            keys=131072,
            key_heads=8,
        ),
        _chain(),
    ]
