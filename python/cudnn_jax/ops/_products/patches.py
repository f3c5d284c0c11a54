"""Convolutions of few channels, with pixels merged: tensor cores need many channels."""

import dataclasses
import functools
import itertools
import math
import operator
from typing import Any

import jax
import jax.numpy as jnp

from cudnn_jax._primitive.launcher import is_symbolic
from cudnn_jax._primitive.precision import wide
from cudnn_jax._runtime.kernels import blocks
from cudnn_jax.graph._windows import Geometry

_CHANNELS = 8  # Tensor cores take multiples of this.

Convolution = tuple[Geometry, jax.Array, jax.Array]


def as_channels(geometry: Geometry, x: jax.Array, weight: jax.Array) -> Convolution:
    """The same convolution, in a faster form if it has one."""
    given = geometry, x, weight
    is_plain = geometry.groups == 1 and not geometry.is_transposed
    if not is_plain or is_symbolic([x, weight]) or not x.size or x.shape[-1] >= _CHANNELS:
        return given
    return _tiles_merged(*given) or _rows_merged(*given) or given


def _tiles_merged(geometry: Geometry, x: jax.Array, weight: jax.Array) -> Convolution | None:
    """Windows that tile the image, as a ViT's do, become pixels."""
    (batch, *space, channels), window = x.shape, weight.shape[:-2]
    ones = (1,) * len(window)
    is_padded = any(map(any, geometry.pads(x.shape, weight.shape)))
    is_tiled = (geometry.strides, geometry.dilation) == (window, ones) and window != ones
    if not is_tiled or is_padded or any(map(operator.mod, space, window)):
        return None
    counts, merged = list(map(operator.floordiv, space, window)), math.prod(weight.shape[:-1])
    x = x.reshape(batch, *itertools.chain(*zip(counts, window, strict=True)), channels)
    x = x.transpose(0, *range(1, x.ndim - 1, 2), *range(2, x.ndim - 1, 2), -1)
    return (
        Geometry(ones, "VALID", ones, 1, False),
        x.reshape(batch, *counts, merged),
        weight.reshape(*ones, merged, weight.shape[-1]),
    )


def _rows_merged(geometry: Geometry, x: jax.Array, weight: jax.Array) -> Convolution | None:
    """Each row of a window, as in a ResNet's stem, becomes a pixel.

    Patches of `strides` would need zero weights, through which a NaN would spread.
    """
    *window, width, channels, features = weight.shape
    *strides, stride = geometry.strides
    *pads, (before, after) = geometry.pads(x.shape, weight.shape)
    gap, merged = geometry.dilation[-1], _CHANNELS * blocks(width * channels, _CHANNELS)
    travel = before + x.shape[-2] + after - (width - 1) * gap
    halves_the_work = 2 * merged <= width * _CHANNELS
    is_smaller_than_the_result = merged * math.prod(strides) <= features
    if not (halves_the_work and is_smaller_than_the_result and travel > 0):
        return None
    cuts = tuple((start, start + travel, stride) for start in range(0, width * gap, gap))
    x = _side_by_side(cuts, _padded(x, -2, before, after))
    weight = weight.reshape(*window, 1, width * channels, features)
    spare = merged - width * channels
    return (
        dataclasses.replace(geometry, strides=(*strides, 1), padding=(*pads, (0, 0))),
        _padded(x, -1, 0, spare),
        _padded(weight, -2, 0, spare),
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _side_by_side(cuts: tuple[tuple[int, int, int], ...], x: jax.Array) -> jax.Array:
    return jnp.concatenate([jax.lax.slice_in_dim(x, *cut, axis=-2) for cut in cuts], -1)


@_side_by_side.defjvp
def _summed_in_float32(cuts: Any, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    y = _side_by_side(cuts, *primals)
    return y, _side_by_side.fun(cuts, wide(*tangents)).astype(y.dtype)


def _padded(x: jax.Array, axis: int, before: int, after: int) -> jax.Array:
    pads = [(0, 0, 0)] * x.ndim
    pads[axis] = before, after, 0
    return jax.lax.pad(x, x.dtype.type(0), pads)
