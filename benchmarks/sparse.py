"""Attention on our own kernels: block-sparse, under a mask, and in float32."""

import dataclasses
import functools
from typing import Any

import flax.linen
import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import attention
from benchmarks.attention_options import PLAIN_JAX, SHAPE, attend, ignoring_constants
from benchmarks.harness import OURS, Function, Row
from cudnn_jax import ops
from cudnn_jax.flax import linen

_VIDEO = (1, 32768, 12, 128)
_DENSITY = 0.1


def _against(peer: str, **options: Any) -> dict[str, Function]:
    every = attention.candidates_with(**options)
    return {OURS: functools.partial(every[OURS], implementation="triton"), peer: every[peer]}


def _gathered(*inputs: jax.Array, block_indices: jax.Array) -> jax.Array:
    """One head at a time, on copies of the keys that each block of queries sees."""
    blocks, size = block_indices.shape[1], inputs[0].shape[-1]

    def of_head(arrays: Any) -> jax.Array:
        indices, query, *others = arrays
        seen = (x[indices].reshape(blocks, -1, 1, size) for x in others)
        return jax.nn.dot_product_attention(query[:, :, None], *seen).reshape(-1, size)

    by_head = (x[0].swapaxes(0, 1).reshape(x.shape[2], blocks, -1, size) for x in inputs)
    return jax.lax.map(jax.checkpoint(of_head), (block_indices, *by_head)).swapaxes(0, 1)[None]


def _block_sparse(size: int) -> Row:
    _, length, heads, _ = _VIDEO
    blocks = length // size
    slots = round(blocks * _DENSITY)
    order = np.random.default_rng(0).random((heads, blocks, blocks)).argsort()
    ours = functools.partial(
        ops.block_sparse_attention_forward_jax, block_size=size, implementation="triton"
    )
    description = f"{slots} of {blocks} blocks of {size}, at random"
    return dataclasses.replace(
        attention.row(f"sparse/blocks-{size}", description, _VIDEO, visible=slots / blocks),
        candidates={OURS: ours, PLAIN_JAX: _gathered},
        constants={"block_indices": order[..., :slots].astype(np.int32)},
        baselines={"dense": ignoring_constants(attend)},
    )


def _causal_mask() -> Row:
    batch, length, _, _ = SHAPE
    return dataclasses.replace(
        attention.row("sparse/mask", "causal, as booleans [B, 1, T, S]", SHAPE, visible=0.5),
        candidates=_against("jax.nn cudnn"),
        constants={"mask": np.tile(np.tri(length, dtype=bool), (batch, 1, 1, 1))},
        baselines={"causal": ignoring_constants(functools.partial(attend, is_causal=True))},
    )


def _triangle() -> Row:
    size, description = 768, "bias [1, N, T, S] and mask [B, 1, 1, S]"
    return dataclasses.replace(
        attention.row("sparse/triangle", description, (size, size, 4, 32), bias=(1, 4, size, size)),
        candidates=_against("jax.nn default"),
        constants={"mask": np.random.default_rng(0).random((size, 1, 1, size)) < 0.9},
    )


def _flax_masks() -> Row:
    def mask(module: Any, real: jax.Array) -> Any:
        causal, padding = module.make_causal_mask(real), module.make_attention_mask(real, real)
        return module.combine_masks(causal, padding)

    def with_ours(module: Any, q: Any, k: Any, v: Any, real: jax.Array) -> jax.Array:
        return linen.dot_product_attention(q, k, v, mask=mask(module, real))

    def flaxs(q: Any, k: Any, v: Any, real: jax.Array) -> jax.Array:
        out = flax.linen.dot_product_attention(q, k, v, mask=mask(flax.linen, real))
        return out * real[:, :, None, None]

    real = np.arange(2048) < np.linspace(1024, 2048, 8)[:, None]
    visible = float(np.square(real.mean(1)).mean() / 2)
    words = "Flax's causal and padding masks, a quarter padding"
    return dataclasses.replace(
        attention.row("sparse/flax-masks", words, (8, 2048, 16, 64), visible=visible),
        candidates={OURS: functools.partial(with_ours, linen), PLAIN_JAX: flaxs},
        constants={"real": real},
        baselines={"Flax's array": functools.partial(with_ours, flax.linen)},
    )


def _float32(head_dim: int, is_causal: bool) -> Row:
    def widened(*inputs: jax.Array) -> list[jax.Array]:
        return [x.astype(jnp.float32) for x in inputs]

    candidates = _against("jax.nn default", is_causal=is_causal)
    row = attention.row(
        f"sparse/float32-{head_dim}",
        f"float32, {'' if is_causal else 'not '}causal",
        (2, 4096, 16, head_dim),
        visible=1 if is_causal else 2,  # The limit is measured in bfloat16, and TF32's is half.
    )
    return dataclasses.replace(
        row, candidates=candidates, prepare=dict.fromkeys(candidates, widened)
    )


def rows() -> list[Row]:
    return [
        _block_sparse(64),
        _block_sparse(128),
        _causal_mask(),
        _triangle(),
        _flax_masks(),
        _float32(64, is_causal=False),
        _float32(128, is_causal=True),
    ]
