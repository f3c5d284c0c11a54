"""Checks of public arguments. Every error names the argument and what was expected."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def array(name: str, x: Any) -> jax.Array:
    if isinstance(x, jax.Array):
        return x
    try:
        return jnp.asarray(x)
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be an array, got {type(x).__name__}") from None


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be a Python bool, known while tracing, got {value!r}")
    return bool(value)


def string(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, got {value!r}")
    return value


def exactly(name: str, x: Any, shape: Sequence[int], dtype: Any, like: str) -> jax.Array:
    x = array(name, x)
    if x.shape != tuple(shape):
        raise ValueError(f"{name} must have the shape of {like}, {tuple(shape)}, got {x.shape}")
    if x.dtype != dtype:
        raise TypeError(f"{name} must have the dtype of {like}, {dtype}, got {x.dtype}")
    return x


def broadcastable(name: str, x: jax.Array, shape: Sequence[int], layout: str) -> jax.Array:
    """`x` with dimensions of size 1 put in front, up to the rank of `shape`."""
    pairs = zip(reversed(x.shape), reversed(shape), strict=False)
    if x.ndim > len(shape) or any(size not in (1, full) for size, full in pairs):
        raise ValueError(f"{name} must broadcast to {layout} = {tuple(shape)}, got {x.shape}")
    return x if x.ndim == len(shape) else jnp.expand_dims(x, range(len(shape) - x.ndim))
