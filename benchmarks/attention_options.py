"""Attention's options, on the shape of a large language model. Few peers have them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import attention, flex
from benchmarks.harness import OURS, Function, Row
from cudnn_jax import ops

SHAPE = BATCH, LENGTH, HEADS, _ = (4, 4096, 32, 128)
DOCUMENT = 512
PLAIN_JAX = "plain JAX"

attend = ops.sdpa_forward_jax


def ignoring_constants(function: Function) -> Function:
    return lambda *inputs, **_: function(*inputs)


def _causal(name: str, description: str, constants: Any = (), **options: Any) -> Row:
    """No peer has these options, so the plain definition checks them."""
    row = attention.row(name, f"causal, {description}", SHAPE, visible=0.5)
    ours: Function = functools.partial(attend, is_causal=True, **options)
    return dataclasses.replace(
        row,
        candidates={OURS: ours, PLAIN_JAX: functools.partial(ours, implementation="xla")},
        constants=dict(constants),
        baselines={"causal": ignoring_constants(functools.partial(attend, is_causal=True))},
    )


def _documents(name: str, description: str, **options: Any) -> Row:
    def ours(*inputs: jax.Array, segment_ids: jax.Array) -> jax.Array:
        return attend(*inputs, query_segment_ids=segment_ids, is_causal=True, **options)

    def masked(
        query: jax.Array, key: jax.Array, value: jax.Array, segment_ids: jax.Array
    ) -> jax.Array:
        mask = (segment_ids[:, :, None] == segment_ids[:, None])[:, None]
        return jax.nn.dot_product_attention(
            query, key, value, mask=mask, is_causal=True, implementation="cudnn"
        )

    description = f"causal, documents of {DOCUMENT}{description}"
    return dataclasses.replace(
        attention.row(name, description, SHAPE, visible=DOCUMENT / LENGTH / 2),
        candidates={OURS: ours, "jax.nn cudnn": masked},
        constants={
            "segment_ids": np.tile(np.arange(LENGTH, dtype=np.int32) // DOCUMENT, (BATCH, 1))
        },
        baselines={"flex_attention": flex.MASKS["documents"].ours},
        torch_peers=flex.MASKS["documents"].peers(),
        torch_heads_first=True,
    )


def _fp8() -> Row:
    def quantized(query: jax.Array, key: jax.Array, value: jax.Array) -> list[jax.Array]:
        # A mean of 4096 values is small, and would otherwise be lost below e4m3's range.
        return [x.astype(jnp.float8_e4m3fn) for x in (query, key, value * 32)]

    def rounded(*inputs: jax.Array) -> list[jax.Array]:
        return [x.astype(jnp.bfloat16) for x in quantized(*inputs)]

    row = attention.row(
        "sdpa/fp8", "not causal; ours in e4m3, the peers in bfloat16", SHAPE, keys=LENGTH
    )
    peers = {name: f for name, f in row.candidates.items() if name != "jax.nn default"}
    prepare: dict[str, Callable[..., Any]] = dict.fromkeys(peers, rounded)
    return dataclasses.replace(
        row,
        candidates=peers,
        prepare=prepare | {OURS: quantized},
        baselines={"bfloat16": attend},
        flops=row.flops / 2,  # The limit is measured in bfloat16, and FP8's is twice that.
        tolerance=float(jnp.finfo(jnp.float8_e4m3fn).eps) / 2,
    )


def rows() -> list[Row]:
    slopes = np.exp2(-8 * np.arange(1, HEADS + 1, dtype=np.float32) / HEADS)

    def relative(
        score: jax.Array, _: Any, head: jax.Array, i: jax.Array, j: jax.Array
    ) -> jax.Array:
        return score * jax.lax.rsqrt(1 + (i - j) / (64.0 + head))

    return [
        _documents("sdpa/documents", ""),
        _documents("sdpa/documents-promised", ", `max_segments=8`", max_segments=8),
        _causal("sdpa/softcap", "softcap", softcap=30.0),
        _causal("sdpa/alibi", "ALiBi", {"alibi_slopes": slopes}),
        _causal("sdpa/sinks", "sinks", {"sinks": np.linspace(0, 8, HEADS, dtype=np.float32)}),
        _causal("sdpa/score-mod", "scores that decay with distance", score_mod=relative),
        _fp8(),
    ]
