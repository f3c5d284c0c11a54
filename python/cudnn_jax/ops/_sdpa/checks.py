"""The arguments that all forms of attention take."""

import math
import operator
from typing import Any

import jax
import jax.numpy as jnp

from cudnn_jax._runtime.step import FP8
from cudnn_jax.ops import _arguments as check
from cudnn_jax.ops._sdpa.positions import POSITION_LIMIT


def scaled(x: jax.Array, factor: jax.Array) -> jax.Array:
    wide = jnp.promote_types(x.dtype, jnp.float32)
    return (x.astype(wide) * factor.astype(wide)).astype(x.dtype)


def check_heads(query: jax.Array, key: jax.Array, value: jax.Array) -> None:
    if query.ndim not in (3, 4):
        raise ValueError(
            "query must be [batch, length, heads, head_dim] or [length, heads, head_dim], "
            f"got shape {query.shape}. Use jax.vmap for further batch dimensions."
        )
    if query.dtype.name not in (dtypes := check.REALS + FP8):
        raise TypeError(f"query must have one of the dtypes {dtypes}, got {query.dtype}")
    for name, x in (("key", key), ("value", value)):
        if x.dtype != query.dtype:
            raise TypeError(f"{name} must have the dtype of query, {query.dtype}, got {x.dtype}")
    if (
        key.ndim != query.ndim
        or key.shape[:-3] + key.shape[-1:] != query.shape[:-3] + query.shape[-1:]
    ):
        raise ValueError(
            f"key must have the rank, batch and head_dim of query {query.shape}, got {key.shape}"
        )
    if value.shape[:-1] != key.shape[:-1]:
        raise ValueError(
            f"value must have the batch, length and heads of key {key.shape}, got {value.shape}"
        )
    if key.shape[-2] == 0 or query.shape[-2] % key.shape[-2]:
        raise ValueError(
            f"key must have a number of heads that divides query's {query.shape[-2]}, "
            f"got {key.shape[-2]}"
        )


def per_head(name: str, x: Any, shape: tuple[int, ...], layout: str, dtype: Any) -> jax.Array:
    return check.broadcastable(name, check.real(name, x), shape, layout).astype(dtype)


def split_scale(scale: Any, head_dim: int) -> tuple[float, jax.Array | None]:
    """The part that is static, and the part that is traced."""
    if scale is None:
        return 1 / math.sqrt(head_dim or 1), None
    if isinstance(scale, jax.core.Tracer) and scale.shape == ():
        return 1.0, jnp.asarray(scale)
    return check.number("scale", scale), None


def window(size: Any, is_causal: Any) -> tuple[int | None, int | None]:
    """How many keys a query sees before and after its own position."""
    before, after = _window(size)
    return before, min(after or 0, 0) if check.flag("is_causal", is_causal) else after


def _window(size: Any) -> tuple[int | None, int | None]:
    if size is None:
        return None, None
    try:
        before, after = map(
            operator.index, size if isinstance(size, tuple | list) else (size, size)
        )
    except (TypeError, ValueError):
        raise TypeError(
            "local_window_size must be an int or a pair of ints (keys before, keys after), "
            f"known while tracing, got {size!r}"
        ) from None
    return max(before, -POSITION_LIMIT), max(after, -POSITION_LIMIT)


def limit(reach: int | None, length: int) -> int | None:
    """Drops a limit that hides nothing, so that the call gets the plainer kernel."""
    if reach is None or (isinstance(length, int) and reach >= length - 1):
        return None
    return reach
