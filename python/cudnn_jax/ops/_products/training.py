"""A matmul whose three products are all in FP8. Our kernel rounds, and cuBLAS multiplies."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp

from cudnn_jax._primitive.declaration import Arrays, Op, Pass, Request
from cudnn_jax._primitive.sharding import explicit_sharding
from cudnn_jax.ops._products import cublas, op
from cudnn_jax.ops._products.quantized import Rounding, filling_scale
from cudnn_jax.ops._products.rounding import to_fp8

_FACTORS = ("a", "b", "a_scale", "b_scale")
_SAVED = ("a_transposed", "b_rounded")


@functools.cache
def declare(plain: Op) -> Op:
    *rows, inner = plain.dims["a"]
    saved = dict(zip(_SAVED, (" ".join([inner, *rows]), plain.inputs["b"]), strict=True))
    maxima = {"a_amax": "", "b_amax": ""}
    return dataclasses.replace(
        plain,
        outputs={**plain.outputs, **saved, **maxima},
        residuals=plain.residuals.union(saved),
        statistics=plain.statistics.union(maxima),
        forward=Pass(_forward, {"triton": _forward}),
        backward=Pass(_backward, {"triton": _backward}),
        is_tuned=False,
        is_staged=True,
    )


class _Factor(NamedTuple):
    exact: jax.Array
    """Only second derivatives read it."""
    stored: jax.Array
    scale: jax.Array


def _forward(arrays: Arrays, options: op.Options, request: Request | None = None) -> Arrays:
    a, b, a_scale, b_scale = _operands(arrays)
    dtype = cast(Rounding, options.own).factors
    a_fp8, b_fp8 = to_fp8(a, a_scale, dtype, request), to_fp8(b, b_scale, dtype, request)
    saved = dict(zip(_SAVED, (a_fp8["transposed"], b_fp8["rounded"]), strict=True))
    rows, columns = (
        _Factor(a, a_fp8["rounded"], a_scale),
        _Factor(b.T, b_fp8["transposed"], b_scale),
    )
    product = _contract(rows, columns, options)
    if request is None:
        factors = {name: arrays[name] for name in _FACTORS}
        product = _with_rounded_gradients(options, product, factors | saved)
    results = op.forward(_epilogue, arrays | {"product": product}, options)
    return results | saved | {"a_amax": a_fp8["amax"], "b_amax": b_fp8["amax"]}


def _backward(arrays: Arrays, options: op.Options, request: Request | None = None) -> Arrays:
    unread = {"product": arrays["d_out"].astype(options.product_dtype)}  # Only its type counts.
    gradients = op.backward(_epilogue, ("linear",), arrays | unread, options)
    gradients["d_a"], gradients["d_b"] = _gradients(
        arrays, gradients["d_product"], options, request
    )
    return gradients


def _epilogue(arrays: Arrays, _: op.Options) -> Arrays:
    return {"linear": op.affine(arrays["product"], {n: arrays.get(n) for n in ("skip", "bias")})}


def _gradients(
    arrays: Arrays, d_product: jax.Array, options: op.Options, request: Request | None
) -> tuple[jax.Array, jax.Array]:
    a, b, a_scale, b_scale = _operands(arrays)
    dtype = cast(str, cast(Rounding, options.own).gradient)
    scale = _power_of_two(filling_scale(op.amax(d_product), dtype))
    d_fp8 = to_fp8(d_product, scale, dtype, request)
    d_rows = _Factor(d_product, d_fp8["rounded"], scale)
    d_columns = _Factor(jnp.moveaxis(d_product, -1, 0), d_fp8["transposed"], scale)
    a_columns = _Factor(jnp.moveaxis(a, -1, 0), arrays["a_transposed"], a_scale)
    d_a = _contract(d_rows, _Factor(b, arrays["b_rounded"], b_scale), options, like=a)
    d_b = _contract(a_columns, d_columns, options, like=b, is_long=True)
    return d_a.astype(a.dtype), d_b.astype(b.dtype)


def _operands(arrays: Arrays) -> tuple[jax.Array, ...]:
    a, b, *scales = (arrays[name] for name in _FACTORS)
    return a, b, *map(_power_of_two, scales)


def _power_of_two(scale: jax.Array) -> jax.Array:
    """The next one up. It is exact in bfloat16, in which XLA applies it, and values that
    stay in range round alike under any such scale, and so on any number of devices."""
    scale = jax.lax.stop_gradient(scale).astype(jnp.float32)
    return jax.lax.reduce_precision(1.499 * scale, exponent_bits=8, mantissa_bits=0)


def _contract(
    x: _Factor, y: _Factor, options: op.Options, like: Any = None, *, is_long: bool = False
) -> jax.Array:
    """Over all axes of `y` but its first, which are the last of `x`."""
    dtype, shared = options.product_dtype, tuple(range(1 - y.stored.ndim, 0))
    multiply = functools.partial(
        jnp.tensordot,
        axes=(shared, shared),
        preferred_element_type=dtype,
        out_sharding=None if like is None else explicit_sharding(like),
    )
    widened = (
        cublas.standing_for(
            each.exact.astype(dtype), each.stored.astype(dtype) * each.scale.astype(dtype)
        )
        for each in (x, y)
    )
    scale = (x.scale * y.scale).astype(dtype)
    columns, *summed = y.stored.shape
    return cublas.in_fp8(
        multiply(*widened, precision=options.precision),
        lambda algorithm: multiply(x.stored, y.stored, precision=algorithm) * scale,
        (x.stored.dtype, y.stored.dtype),
        (math.prod(x.stored.shape[: shared[0]]), math.prod(summed), columns),
        is_precise=is_long or options.precision != jax.lax.Precision.DEFAULT,
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _with_rounded_gradients(options: op.Options, product: jax.Array, arrays: Arrays) -> jax.Array:
    """Gives the definition, which JAX differentiates, the gradients of the backward pass."""
    return product


def _pull_back(options: op.Options, arrays: Arrays, d_product: jax.Array) -> tuple[None, Any]:
    d_a, d_b = _gradients(arrays, d_product, options, None)
    return None, dict.fromkeys(arrays) | {"a": d_a, "b": d_b}


_with_rounded_gradients.defvjp(lambda _, product, arrays: (product, arrays), _pull_back)
