"""Matmul with an epilogue."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from cudnn_jax._primitive.config import Implementation
from cudnn_jax._primitive.declaration import Arrays
from cudnn_jax._primitive.results import result
from cudnn_jax.ops import _arguments as check
from cudnn_jax.ops._bound import for_backward
from cudnn_jax.ops._products import arguments, op, quantized, training
from cudnn_jax.ops._products.arguments import ScaledOutput


@result
class MatmulGradients:
    """Each is like its input, and is None where that is absent or holds integers."""

    a: jax.Array | None = None
    b: jax.Array | None = None
    bias: jax.Array | None = None
    skip: jax.Array | None = None
    a_scale: jax.Array | None = None
    b_scale: jax.Array | None = None
    out_scale: jax.Array | None = None


def matmul_forward_jax(
    a: ArrayLike,
    b: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    skip: ArrayLike | None = None,
    activation: str | None = None,
    a_scale: ArrayLike | None = None,
    b_scale: ArrayLike | None = None,
    out_scale: ArrayLike | None = None,
    out_dtype: DTypeLike | None = None,
    quantize: DTypeLike | None = None,
    quantize_gradient: DTypeLike | None = None,
    precision: jax.lax.PrecisionLike = None,
    return_amax: bool = False,
    return_residual: bool = False,
    checkpoint_name: str = "matmul",
    implementation: Implementation | None = None,
) -> Any:
    """A matrix product and what follows it, in one kernel.

        out = activation((a @ b) * a_scale * b_scale + skip + bias) / out_scale

    >>> a, b = jnp.ones((2, 8, 16), jnp.bfloat16), jnp.ones((16, 4), jnp.int8)
    >>> ops.matmul_forward_jax(a, b, b_scale=0.5, activation="relu")[0, 0].tolist()
    [8.0, 8.0, 8.0, 8.0]

    Args:
      a: `[..., M, K]`, in a float dtype, FP8 or int8.
      b: `[..., K, N]`, likewise. The leading dimensions broadcast.
      bias: broadcasts to `[..., M, N]`, as does `skip`.
      activation: the name of a function of `jax.nn`, or "gelu_exact".
      a_scale: a number, `[M]`, or what broadcasts to `[..., M, 1]`.
      b_scale: a number, `[N]`, or what broadcasts to `[..., 1, N]`.
      out_scale: a number.
      out_dtype: by default the wider of the factors', or bfloat16 if both have 8 bits. FP8 results
        saturate.
      quantize: an FP8 dtype, for training. The op rounds `a / a_scale` and `b / b_scale` to it,
        and gradients pass straight through the rounding. A scale that is not given is the one
        that fills the dtype's range.
      quantize_gradient: an FP8 dtype. The backward pass then rounds the product's cotangent to
        it, and multiplies that by the rounded factors. It needs a 2-D `b`, and scales per tensor,
        which it raises to powers of two. Its implementation is "triton".
      precision: as in `jnp.matmul`.
      return_amax: whether the result is an object with `out` and `amax`.
      return_residual: whether to return `(out, saved)`, for `matmul_backward_jax`.
      checkpoint_name: by which a policy of `jax.checkpoint` can keep the results.
      implementation: None takes the faster of "cudnn" and "xla".
    """
    call = _parse(
        a,
        b,
        bias,
        skip=skip,
        activation=activation,
        a_scale=a_scale,
        b_scale=b_scale,
        out_scale=out_scale,
        out_dtype=out_dtype,
        quantize=quantize,
        quantize_gradient=quantize_gradient,
        precision=precision,
    )
    return call.forward(implementation, checkpoint_name, return_residual, return_amax)


def matmul_backward_jax(
    d_out: ArrayLike | ScaledOutput,
    out: ArrayLike | ScaledOutput,
    saved: Any,
    a: ArrayLike,
    b: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    implementation: Implementation | None = None,
    **options: Any,
) -> MatmulGradients:
    """The gradients of `matmul_forward_jax`, equal to those from `jax.vjp`. It takes its options.

        d_a = (d_linear * a_scale * b_scale) @ b.T,  d_b = a.T @ (d_linear * a_scale * b_scale)

    These two products run in FP8 only with `quantize_gradient`.

    >>> a, b = jnp.ones((8, 16)), jnp.ones((16, 4))
    >>> out, saved = ops.matmul_forward_jax(a, b, activation="gelu", return_residual=True)
    >>> ops.matmul_backward_jax(out, out, saved, a, b, activation="gelu").b.shape
    (16, 4)
    """
    call = for_backward(_parse, a, b, bias, **options)
    return MatmulGradients(**call.backward(d_out, out, saved, implementation))


def product_dims(a: jax.Array, b: jax.Array, names: tuple[str, str]) -> tuple[Any, list[str]]:
    """The shape of `a @ b`, and the names of its leading dimensions."""
    if min(a.ndim, b.ndim) < 2 or a.shape[-1] != b.shape[-2]:
        raise ValueError(
            f"{names[0]} and {names[1]} must be [..., M, K] and [..., K, N], "
            f"got {a.shape} and {b.shape}"
        )
    try:
        batch = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except ValueError:
        raise ValueError(
            f"the leading dimensions of {names[0]} and {names[1]} must broadcast, "
            f"got {a.shape} and {b.shape}"
        ) from None
    return (*batch, a.shape[-2], b.shape[-1]), [f"batch{axis}" for axis in range(len(batch))]


def _parse(
    a: Any,
    b: Any,
    bias: Any,
    *,
    skip: Any = None,
    activation: Any = None,
    a_scale: Any = None,
    b_scale: Any = None,
    out_scale: Any = None,
    out_dtype: Any = None,
    quantize: Any = None,
    quantize_gradient: Any = None,
    precision: Any = None,
) -> arguments.Arguments:
    a, b = arguments.factor("a", a), arguments.factor("b", b)
    shape, batch = product_dims(a, b, ("a", "b"))
    rounding = None
    if quantize is not None or quantize_gradient is not None:
        rounding, a_scale, b_scale = quantized.parse(
            quantize, quantize_gradient, a, b, a_scale, b_scale
        )
    is_per_row = a_scale is not None and check.array("a_scale", a_scale).ndim == 1
    rows = shape[-2:-1] if is_per_row else (*shape[:-1], 1)
    inputs = {
        "a": a,
        "b": b,
        "a_scale": check.term("a_scale", a_scale, rows, "[M]" if is_per_row else "[..., M, 1]"),
        "b_scale": check.term("b_scale", b_scale, (*shape[:-2], 1, shape[-1]), "[..., 1, N]"),
        "skip": check.term("skip", skip, shape, "[..., M, N]"),
        "bias": check.term("bias", bias, shape, "[..., M, N]"),
        "out_scale": None if out_scale is None else check.scalar("out_scale", out_scale),
    }
    out = [*batch, "m", "n"]
    full = dict.fromkeys(inputs, out) | {"a": [*batch, "m", "k"], "b": [*batch, "k", "n"]}
    full["a_scale"] = ["m"] if is_per_row else out
    declared = op.declare(
        "matmul", _linear, arguments.dims(inputs, full), " ".join(out), ("linear",), tuple(out)
    )
    activation = arguments.named_activation(activation)
    options = arguments.options(
        (a.dtype, b.dtype), inputs, activation, out_dtype, precision, rounding
    )
    if quantize_gradient is not None:
        declared = training.declare(declared)
        if options.out_dtype == "bfloat16":  # Even from a float32 weight, which is only rounded.
            options = dataclasses.replace(options, product_dtype="bfloat16")
    return arguments.Arguments(declared, inputs, options)


def _linear(arrays: Arrays, options: op.Options) -> Arrays:
    a, b = arrays["a"], arrays["b"]
    scales: Arrays = {name: arrays[name] for name in ("a_scale", "b_scale") if name in arrays}
    if "a_scale" in scales and scales["a_scale"].ndim == 1:
        scales["a_scale"] = scales["a_scale"][:, None]
    if options.own:
        product = quantized.product(options, a, b, *jax.lax.stop_gradient([*scales.values()]))
    else:
        product = op.multiply_scaled(a, b, scales, options)
    return {"linear": op.affine(product, {name: arrays.get(name) for name in ("skip", "bias")})}
