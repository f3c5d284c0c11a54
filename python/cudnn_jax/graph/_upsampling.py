"""Upsampling of a channels-last array, as elementwise work.

`jax.image.resize` would multiply by a dense matrix, which is slow and spreads NaN.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from cudnn_jax._primitive.precision import wide


def nearest(x: jax.Array, factors: Sequence[int]) -> jax.Array:
    for axis, factor in enumerate(factors, 1):
        x = jnp.repeat(x, factor, axis)
    return x


def linear(x: jax.Array, factors: Sequence[int]) -> jax.Array:
    y = wide(x)
    for axis, factor in enumerate(factors, 1):
        y = _interpolated(y, axis, factor) if y.size else jnp.repeat(y, factor, axis)
    return y.astype(jnp.result_type(x, 1.0))


def _interpolated(x: jax.Array, axis: int, factor: int) -> jax.Array:
    padded = jnp.pad(x, [(1, 1) if each == axis else (0, 0) for each in range(x.ndim)], "edge")
    before, own, after = (
        jnp.expand_dims(jax.lax.slice_in_dim(padded, i, i + x.shape[axis], 1, axis), axis + 1)
        for i in range(3)
    )
    phases = [factor if each == axis + 1 else 1 for each in range(own.ndim)]
    offset = (jax.lax.broadcasted_iota(x.dtype, phases, axis + 1) + 0.5) / factor - 0.5
    neighbour = jnp.where(offset < 0, before, after)
    mixed = jnp.where(offset == 0, own, (1 - abs(offset)) * own + abs(offset) * neighbour)
    return jax.lax.collapse(mixed, axis, axis + 2)
