"""A matmul that rounds its factors to FP8, and the scales that it does so with."""

import functools
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp

from cudnn_jax._primitive.precision import wide
from cudnn_jax._runtime.step import FP8
from cudnn_jax.ops import _arguments as check
from cudnn_jax.ops._products import op


class Rounding(NamedTuple):
    factors: str
    gradient: str | None


def parse(
    factors: Any, gradient: Any, a: jax.Array, b: jax.Array, a_scale: Any, b_scale: Any
) -> tuple[Rounding, Any, Any]:
    """With the two scales, which may not have been given."""
    if factors is None:
        raise ValueError("quantize_gradient must come with quantize")
    factors = check.dtype("quantize", factors, FP8)
    if min(a.itemsize, b.itemsize) == 1:
        raise TypeError(f"with quantize, a and b must be wider, got {a.dtype} and {b.dtype}")
    a_scale = filling_scale(op.amax(a), factors) if a_scale is None else a_scale
    b_scale = filling_scale(op.amax(b), factors) if b_scale is None else b_scale
    if gradient is not None:
        gradient = check.dtype("quantize_gradient", gradient, FP8)
        if b.ndim != 2:
            raise ValueError(f"with quantize_gradient, b must be a matrix, got shape {b.shape}")
        # The backward products sum over the rows and over the columns.
        a_scale, b_scale = check.scalar("a_scale", a_scale), check.scalar("b_scale", b_scale)
    return Rounding(factors, gradient), a_scale, b_scale


def filling_scale(amax: jax.Array, dtype: Any) -> jax.Array:
    return jnp.maximum(amax / float(jnp.finfo(dtype).max), jnp.finfo(jnp.float32).tiny)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def product(options: op.Options, a: Any, b: Any, a_scale: Any, b_scale: Any) -> jax.Array:
    dtype = cast(Rounding, options.own).factors
    stored = _rounded(a, a_scale, dtype), _rounded(b, b_scale, dtype)
    return op.multiply_scaled(*stored, {"a_scale": a_scale, "b_scale": b_scale}, options)


@product.defjvp
def _straight_through(options: op.Options, primals: Any, tangents: Any) -> Any:
    """The derivative of the plain product, in the factors' own dtype and range."""
    out = product(options, *primals)
    _, tangent = jax.jvp(functools.partial(op.multiply, options=options), primals[:2], tangents[:2])
    return out, tangent.astype(out.dtype)


def _rounded(x: jax.Array, scale: jax.Array, dtype: Any) -> jax.Array:
    rank = max(x.ndim, scale.ndim)
    x, scale = (jax.lax.broadcast_to_rank(each, rank) for each in (x, scale))
    return op.saturated(wide(x) / scale, dtype)
