"""The compressor in plain JAX."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from cudnn_jax._primitive.declaration import Arrays
from cudnn_jax._primitive.precision import wide
from cudnn_jax.ops._arrays import pick, shifted


class Options(NamedTuple):
    halves: int
    """Of the channels: 2 if blocks overlap, else 1."""


def has_full_blocks(positions: jax.Array, tokens: jax.Array, ratio: int, count: int) -> jax.Array:
    """Whether each token's sequence fills `count` blocks, from the one that holds the token."""
    position = pick(positions, tokens)
    ahead = count * ratio - 1 - position % ratio
    return (position >= 0) & (pick(positions, tokens + ahead) == position + ahead)


def blocks(positions: jax.Array, ratio: int) -> tuple[jax.Array, jax.Array]:
    """The first token of each entry's block or -1, and whether a block precedes it: `[B, E]`."""
    shape = positions.shape[0], positions.shape[1] // ratio
    inside = ratio * jax.lax.broadcasted_iota(jnp.int32, shape, 1) + ratio - 1
    position, is_full = pick(positions, inside), has_full_blocks(positions, inside, ratio, 1)
    return jnp.where(is_full, inside - position % ratio, -1), is_full & (position >= ratio)


def forward(arrays: Arrays, options: Options) -> Arrays:
    (batch, length, channels), ratio = arrays["x"].shape, arrays["position_bias"].shape[0]
    shape, inputs = (batch, length // ratio, ratio, channels), (arrays["x"], arrays["logits"])
    if "positions" in arrays:
        first, follows = blocks(arrays["positions"], ratio)
        tokens = first[..., None] + jnp.arange(ratio, dtype=jnp.int32)[None, None]
        x, logits = (pick(y, jnp.where(first[..., None] < 0, -1, tokens)) for y in inputs)
    else:
        follows = jax.lax.broadcasted_iota(jnp.int32, shape[:2], 1) > 0
        x, logits = (y[:, : length - length % ratio].reshape(shape) for y in inputs)
    x = wide(x)
    logits = logits.astype(x.dtype) + arrays["position_bias"].astype(x.dtype)[None, None]

    if options.halves == 2:

        def window(y: jax.Array, absent: float) -> jax.Array:
            before, own = jnp.split(y, 2, axis=3)
            before = jnp.where(follows[..., None, None], shifted(before, 1), absent)
            return jnp.concatenate([before, own], 2)

        x, logits = window(x, 0), window(logits, -jnp.inf)
    peak = jax.lax.stop_gradient(logits.max(2, keepdims=True))
    weights = jnp.exp(logits - jnp.where(peak == -jnp.inf, 0, peak))
    total = weights.sum(2)
    out = (weights * x).sum(2) / jnp.where(total == 0, 1, total)
    if "positions" in arrays:
        out = jnp.where(first[..., None] < 0, 0, out)
    return {"out": out.astype(arrays["x"].dtype)}
