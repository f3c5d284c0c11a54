"""Convolution and its transpose, with an epilogue."""

import functools
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from cudnn_jax._primitive.config import Implementation
from cudnn_jax._primitive.declaration import Arrays
from cudnn_jax._primitive.results import result
from cudnn_jax.graph._windows import Geometry, Padding, PerAxis
from cudnn_jax.ops import _arguments as check
from cudnn_jax.ops._bound import for_backward
from cudnn_jax.ops._products import arguments, op, patches
from cudnn_jax.ops._products.arguments import ScaledOutput


@result
class ConvGradients:
    """Each is like its input, and is None where that is absent or holds integers."""

    x: jax.Array | None = None
    weight: jax.Array | None = None
    bias: jax.Array | None = None
    skip: jax.Array | None = None
    x_scale: jax.Array | None = None
    weight_scale: jax.Array | None = None
    out_scale: jax.Array | None = None


def conv_forward_jax(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    strides: PerAxis = 1,
    padding: Padding = "SAME",
    dilation: PerAxis = 1,
    groups: int = 1,
    skip: ArrayLike | None = None,
    activation: str | None = None,
    x_scale: ArrayLike | None = None,
    weight_scale: ArrayLike | None = None,
    out_scale: ArrayLike | None = None,
    out_dtype: DTypeLike | None = None,
    precision: jax.lax.PrecisionLike = None,
    return_amax: bool = False,
    return_residual: bool = False,
    checkpoint_name: str = "conv",
    implementation: Implementation | None = None,
) -> Any:
    """A convolution as Flax's `Conv` computes it, and what follows it, in one kernel.

        product[n, o, k] = sum over r, c of x[n, o * strides + r * dilation, c] * weight[r, c, k]
        out = activation(product * x_scale * weight_scale + skip + bias) / out_scale

    >>> x, weight = jnp.ones((2, 8, 8, 4), jnp.bfloat16), jnp.ones((3, 3, 4, 16), jnp.bfloat16)
    >>> ops.conv_forward_jax(x, weight, jnp.zeros(16), strides=2, activation="relu").shape
    (2, 4, 4, 16)

    Args:
      x: `[N, *space, C]`, with 1 to 3 axes of space, in a float dtype or FP8.
      weight: `[*window, C / groups, K]`.
      bias: `[K]` or `[N, K]`.
      strides: an int, or one for each axis of space, as is `dilation`.
      padding: "SAME", "SAME_LOWER", "VALID", "CAUSAL", an int, or for each axis an int or a pair
        `(before, after)`. Negative padding crops.
      groups: the channels are split into so many, and each is convolved by itself.
      skip: broadcasts to the result.
      x_scale: a number.
      weight_scale: a number, or `[K]`.

    The other arguments are as in `matmul_forward_jax`.
    """
    call = _parse(
        "conv",
        x,
        weight,
        bias,
        strides=strides,
        padding=padding,
        dilation=dilation,
        groups=groups,
        skip=skip,
        activation=activation,
        x_scale=x_scale,
        weight_scale=weight_scale,
        out_scale=out_scale,
        out_dtype=out_dtype,
        precision=precision,
    )
    return call.forward(implementation, checkpoint_name, return_residual, return_amax)


def conv_backward_jax(
    d_out: ArrayLike | ScaledOutput,
    out: ArrayLike | ScaledOutput,
    saved: Any,
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    implementation: Implementation | None = None,
    **options: Any,
) -> ConvGradients:
    """The gradients of `conv_forward_jax`, equal to those from `jax.vjp`. It takes its options.

        d_weight[r] = sum over n, o of outer(x[n, o * strides + r * dilation], d_product[n, o])

    >>> x, weight = jnp.ones((2, 8, 4)), jnp.ones((3, 4, 16))
    >>> out, saved = ops.conv_forward_jax(x, weight, activation="silu", return_residual=True)
    >>> ops.conv_backward_jax(out, out, saved, x, weight, activation="silu").weight.shape
    (3, 4, 16)
    """
    call = for_backward(_parse, "conv", x, weight, bias, **options)
    return ConvGradients(**call.backward(d_out, out, saved, implementation))


def conv_transpose_forward_jax(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    return_amax: bool = False,
    return_residual: bool = False,
    checkpoint_name: str = "conv_transpose",
    implementation: Implementation | None = None,
    **options: Any,
) -> Any:
    """A transposed convolution, as `jax.lax.conv_transpose` and Flax's `ConvTranspose`.

        out = conv_forward_jax(x with strides - 1 zeros between its elements, weight, strides=1)

    It takes the arguments of `conv_forward_jax`. "SAME" and "CAUSAL" multiply each size by its
    stride. Explicit padding is that of the convolution above.

    >>> x, weight = jnp.ones((2, 8, 8, 4), jnp.bfloat16), jnp.ones((3, 3, 4, 16), jnp.bfloat16)
    >>> ops.conv_transpose_forward_jax(x, weight, strides=2).shape
    (2, 16, 16, 16)
    """
    call = _parse("conv_transpose", x, weight, bias, **options)
    return call.forward(implementation, checkpoint_name, return_residual, return_amax)


def conv_transpose_backward_jax(
    d_out: ArrayLike | ScaledOutput,
    out: ArrayLike | ScaledOutput,
    saved: Any,
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    implementation: Implementation | None = None,
    **options: Any,
) -> ConvGradients:
    """The gradients of `conv_transpose_forward_jax`, equal to those from `jax.vjp`.

        d_x = a convolution of d_product with the reversed weight, with these strides

    >>> x, weight = jnp.ones((2, 8, 4)), jnp.ones((3, 4, 16))
    >>> out, saved = ops.conv_transpose_forward_jax(x, weight, strides=2, return_residual=True)
    >>> ops.conv_transpose_backward_jax(out, out, saved, x, weight, strides=2).x.shape
    (2, 8, 4)
    """
    call = for_backward(_parse, "conv_transpose", x, weight, bias, **options)
    return ConvGradients(**call.backward(d_out, out, saved, implementation))


def _parse(
    name: str,
    x: Any,
    weight: Any,
    bias: Any,
    /,
    *,
    strides: Any = 1,
    padding: Any = "SAME",
    dilation: Any = 1,
    groups: Any = 1,
    skip: Any = None,
    activation: Any = None,
    x_scale: Any = None,
    weight_scale: Any = None,
    out_scale: Any = None,
    out_dtype: Any = None,
    precision: Any = None,
) -> arguments.Arguments:
    x, weight = arguments.factor("x", x), arguments.factor("weight", weight)
    geometry = Geometry.parse(
        x.shape, weight.shape, strides, padding, dilation, groups, is_transposed=name != "conv"
    )
    shape = _result_shape(geometry, x.shape, weight.shape)
    inputs = {
        "x": x,
        "weight": weight,
        "x_scale": None if x_scale is None else check.scalar("x_scale", x_scale),
        "weight_scale": check.term("weight_scale", weight_scale, shape[-1:], "[K]"),
        "skip": check.term("skip", skip, shape, "[N, *space, K]"),
        "bias": check.term("bias", bias, (shape[0], shape[-1]), "[N, K]"),
        "out_scale": None if out_scale is None else check.scalar("out_scale", out_scale),
    }
    size, window, result = ([f"{each}{axis}" for axis in range(x.ndim - 2)] for each in "xwy")
    out = ["n", *result, "k"]
    full = dict.fromkeys(inputs, out)
    full |= {"x": ["n", *size, "c"], "weight": [*window, "c", "k"], "bias": ["n", "k"]}
    parallel = ("n", "k") if geometry.groups == 1 else ("n",)
    dims = arguments.dims(inputs, full)
    activation, dtypes = arguments.named_activation(activation), (x.dtype, weight.dtype)
    options = arguments.options(dtypes, inputs, activation, out_dtype, precision, geometry)
    is_bare = len(dims) == 2 and not activation and {*dtypes} == {jnp.dtype(options.out_dtype)}
    xla_suffices = is_bare and _is_one_call(geometry, x, weight)
    declared = op.declare(name, _linear, dims, " ".join(out), ("linear",), parallel, xla_suffices)
    return arguments.Arguments(declared, inputs, options)


def _is_one_call(geometry: Geometry, x: jax.Array, weight: jax.Array) -> bool:
    """Whether XLA hands it to cuDNN as it is. It copies `x` to pad the sides unequally."""
    is_even = all(before == after for before, after in geometry.pads(x.shape, weight.shape))
    return is_even and not geometry.is_transposed and x.dtype.name in check.REALS


@functools.lru_cache(maxsize=1024)
def _result_shape(geometry: Geometry, *shapes: tuple[int, ...]) -> tuple[int, ...]:
    types = (jax.ShapeDtypeStruct(shape, "float32") for shape in shapes)
    return jax.eval_shape(geometry.convolve, *types).shape


def _linear(arrays: Arrays, options: op.Options) -> Arrays:
    # JAX cannot differentiate a convolution whose result is wider than its operands.
    x, weight = (arrays[name].astype(options.product_dtype) for name in ("x", "weight"))
    geometry, x, weight = patches.as_channels(cast(Geometry, options.own), x, weight)
    product = geometry.convolve(x, weight, options.precision)
    terms = {name: arrays.get(name) for name in ("x_scale", "weight_scale", "skip", "bias")}
    if "bias" in arrays and arrays["bias"].ndim == 2:
        terms["bias"] = jax.lax.expand_dims(arrays["bias"], range(1, x.ndim - 1))
    return {"linear": op.affine(product, terms)}
