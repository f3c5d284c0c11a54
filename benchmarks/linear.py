"""Linear attention at the sizes of Kimi Linear and Qwen3-Next, with the options that they use."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from benchmarks import pytorch
from benchmarks.harness import OURS, Row
from cudnn_jax import ops

HEADS, WIDTH = 32, 128
_KEY_HEADS = {"kda": HEADS, "gdn": 16}
# FLA tunes once for all lengths, so a middling one comes first.
_SIZES = {"8k": (1, 8192), "4x2k": (4, 2048), "2k": (1, 2048), "32k": (1, 32768)}
_DOCUMENTS = (3000, 500, 1800, 130, 4096, 2200, 900, 64, 2694, 1000)
_CHUNK = 64
_OPTIONS: Any = {
    "normalize_query_key": True,
    "gate_activation": "softplus",
    "beta_activation": "sigmoid",
}


def _ours(
    kind: str, implementation: str, *inputs: jax.Array, ids: Any = None, offsets: Any = None
) -> jax.Array:
    *tokens, a_log, dt_bias = inputs
    function: Any = (
        ops.kimi_delta_attention_forward_jax if kind == "kda" else ops.gated_delta_net_forward_jax
    )
    given = {"a_log": a_log, "dt_bias": dt_bias, "segment_ids": ids}
    return function(*tokens, **given, **_OPTIONS, implementation=implementation)


def _peer(kind: str, ids: Any = None, offsets: Any = None) -> Callable[..., Any]:
    from fla.ops import gated_delta_rule, kda

    pytorch.shorten_triton_tuning()
    function = kda.chunk_kda if kind == "kda" else gated_delta_rule.chunk_gated_delta_rule
    fused = {f"use_{each}_in_kernel": True for each in ("qk_l2norm", "gate", "beta_sigmoid")}

    def run(*inputs: Any) -> Any:
        *tokens, a_log, dt_bias = inputs
        return function(
            *tokens, A_log=a_log, dt_bias=dt_bias.flatten(), cu_seqlens=offsets, **fused
        )[0]

    return run


def _row(kind: str, name: str, batch: int, length: int, **constants: Any) -> Row:
    tokens, gate = (batch, length), (HEADS, WIDTH) if kind == "kda" else (HEADS,)
    keys, values = (*tokens, _KEY_HEADS[kind], WIDTH), (*tokens, HEADS, WIDTH)
    flops = 2 * batch * length * HEADS * WIDTH * (3 * WIDTH + 2 * _CHUNK)
    peer = functools.partial(_peer, kind)
    candidates = {OURS: "triton"} | ({"plain JAX": "xla"} if name == "2k" else {})
    return Row(
        f"{kind}/{name}",
        f"{batch} x {length}, {_KEY_HEADS[kind]}:{HEADS} heads of {WIDTH}"
        + (f", {len(_DOCUMENTS)} documents" if constants else ""),
        (keys, keys, values, tokens + gate, (*tokens, HEADS), (HEADS,), gate),
        {label: functools.partial(_ours, kind, each) for label, each in candidates.items()},
        flops,
        2 * flops,
        constants,
        torch_peers={"FLA": peer, "FLA as a graph": pytorch.Captured(peer)},
        means={6: -4},  # A state then lasts for dozens of tokens.
        out_shape=values,
        cublas_only=True,
    )


def rows() -> list[Row]:
    packed = {
        "ids": np.repeat(np.arange(len(_DOCUMENTS), dtype=np.int32), _DOCUMENTS)[None],
        "offsets": np.cumsum((0, *_DOCUMENTS), dtype=np.int32),
    }
    return [
        row
        for kind in _KEY_HEADS
        for row in (
            *(_row(kind, name, *size) for name, size in _SIZES.items()),
            _row(kind, "packed", 1, sum(_DOCUMENTS), **packed),
        )
    ]
