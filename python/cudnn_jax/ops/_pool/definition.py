"""Pooling in plain JAX, as Flax has it."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cudnn_jax._primitive.declaration import Arrays
from cudnn_jax._primitive.precision import wide
from cudnn_jax.graph._windows import Pooling


class Options(NamedTuple):
    windows: Pooling
    counts_padding: bool = True


def average(arrays: Arrays, options: Options) -> Arrays:
    x, windows = arrays["x"], options.windows
    total = windows.reduce(wide(x), 0.0, jax.lax.add)
    count: Any = math.prod(windows.window)
    if not options.counts_padding:
        batch = [1] * (x.ndim - len(windows.window) - 1)
        ones = jnp.ones((*batch, *windows.space(x.shape), 1), total.dtype)
        count = windows.reduce(ones, 0.0, jax.lax.add)
    return {"out": (total / count).astype(x.dtype)}


def maximum(arrays: Arrays, options: Options) -> Arrays:
    x, windows = arrays["x"], options.windows
    out = windows.reduce(x, -np.inf, jax.lax.max)
    return {"out": out, "taps": _taps(jax.lax.stop_gradient(x), windows)}


def _taps(x: jax.Array, windows: Pooling) -> jax.Array:
    """The place in each window, in row-major order, to which JAX sends its gradient."""
    lowest = np.array(-np.inf, x.dtype)
    x = jax.lax.pad(x, lowest, [(*pair, 0) for pair in windows.pads(x.shape)])
    axes = range(x.ndim - 1 - len(windows.window), x.ndim - 1)
    steps = [math.prod(windows.window[i + 1 :]) for i in range(len(axes))]

    def number(shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
        """Within a window, these count up from its first element."""
        terms = zip(axes, steps, strides, strict=True)
        return sum(jax.lax.broadcasted_iota(jnp.int32, shape, a) * n * s for a, n, s in terms)

    def choose(a: Any, b: Any) -> Any:
        """The later one, unless the earlier is at least as large. A comparison with NaN fails."""
        earlier_stays = jnp.where(a[1] < b[1], a[0] >= b[0], b[0] >= a[0])
        takes_a = (b[1] < 0) | ((a[1] >= 0) & (earlier_stays == (a[1] < b[1])))
        return jnp.where(takes_a, a[0], b[0]), jnp.where(takes_a, a[1], b[1])

    unpadded = Pooling(windows.window, windows.strides, "VALID")
    numbered = x, number(x.shape, (1,) * len(axes))
    _, chosen = unpadded.reduce(numbered, (lowest, np.int32(-1)), choose)
    dtype = jnp.int8 if math.prod(windows.window) <= 128 else jnp.int32
    return (chosen - number(chosen.shape, windows.strides)).astype(dtype)
