"""A matmul that rounds its factors to FP8, and perhaps its cotangent too."""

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
    a_scale = filling_scale(amax(a), factors) if a_scale is None else a_scale
    b_scale = filling_scale(amax(b), factors) if b_scale is None else b_scale
    if gradient is not None:
        gradient = check.dtype("quantize_gradient", gradient, FP8)
        if b.ndim != 2:
            raise ValueError(f"with quantize_gradient, b must be a matrix, got shape {b.shape}")
        # The backward products sum over the rows and over the columns.
        a_scale, b_scale = check.scalar("a_scale", a_scale), check.scalar("b_scale", b_scale)
    return Rounding(factors, gradient), a_scale, b_scale


def amax(x: jax.Array) -> jax.Array:
    return jnp.abs(jax.lax.stop_gradient(x)).max(initial=0).astype(jnp.float32)


def filling_scale(amax: jax.Array, dtype: Any) -> jax.Array:
    return jnp.maximum(amax / float(jnp.finfo(dtype).max), jnp.finfo(jnp.float32).tiny)


def product(options: op.Options, *operands: jax.Array) -> jax.Array:
    """Of `a`, `b`, `a_scale` and `b_scale`."""
    rounds_gradient = cast(Rounding, options.own).gradient is not None
    return (_in_both_passes if rounds_gradient else _in_the_forward_pass)(options, *operands)


def _rounded(x: jax.Array, scale: jax.Array, dtype: Any) -> jax.Array:
    rank = max(x.ndim, scale.ndim)
    x, scale = (jax.lax.broadcast_to_rank(each, rank) for each in (x, scale))
    return op.saturated(wide(x) / scale, dtype)


def _product(options: op.Options, a: Any, b: Any, a_scale: Any, b_scale: Any) -> jax.Array:
    dtype = cast(Rounding, options.own).factors
    stored = op.multiply(_rounded(a, a_scale, dtype), _rounded(b, b_scale, dtype), options)
    return op.affine(stored, {"a_scale": a_scale, "b_scale": b_scale})


_in_the_forward_pass = jax.custom_jvp(_product, nondiff_argnums=(0,))
_in_both_passes = jax.custom_vjp(_product, nondiff_argnums=(0,))


@_in_the_forward_pass.defjvp
def _straight_through(options: op.Options, primals: Any, tangents: Any) -> Any:
    """The derivative of the plain product, in the factors' own dtype and range."""
    out = _in_the_forward_pass(options, *primals)
    _, tangent = jax.jvp(functools.partial(op.multiply, options=options), primals[:2], tangents[:2])
    return out, tangent.astype(out.dtype)


def _saving_operands(options: op.Options, *operands: jax.Array) -> tuple[jax.Array, Any]:
    """Not the rounded ones: the backward pass needs those transposed, which is a copy anyway."""
    return _in_the_forward_pass(options, *operands), operands


def _rounded_gradients(options: op.Options, operands: Any, d_out: jax.Array) -> tuple[Any, ...]:
    (a, b, a_scale, b_scale), dtypes = operands, cast(Rounding, options.own)
    scale = filling_scale(amax(d_out), dtypes.gradient)
    d_rows = jax.lax.collapse(_rounded(d_out, scale, dtypes.gradient), 0, -1)
    a_rows = jax.lax.collapse(_rounded(a, a_scale, dtypes.factors), 0, -1)
    d_a = op.multiply(d_rows, _rounded(b, b_scale, dtypes.factors).T, options) * (scale * b_scale)
    d_b = op.multiply(a_rows.T, d_rows, options) * (scale * a_scale)
    return d_a.reshape(a.shape).astype(a.dtype), d_b.astype(b.dtype), None, None


_in_both_passes.defvjp(_saving_operands, _rounded_gradients)
