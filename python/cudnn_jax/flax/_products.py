"""What the linen and NNX layers that multiply share. Their attributes have the same names."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cudnn_jax import ops
from cudnn_jax._primitive import config
from cudnn_jax._primitive.manual_axes import varying
from cudnn_jax.flax._hooks import State, activated, has_hook, inherited, needs_flax
from cudnn_jax.ops._products import quantized

_FACTORS, _GRADIENT = "float8_e4m3fn", "float8_e5m2"
_HEADROOM = 2  # A value may grow by so much from one step to the next before it saturates.
_PADDED_BY_FLAX = ("CIRCULAR", "REFLECT", "CAUSAL")


class _Operands(Exception):
    """Ends Flax's call once that has found, masked, padded and promoted its arrays."""


def dense(method: Any, inputs: Any, history: State | None, **sharding: Any) -> jax.Array:
    """`history` is the variable of FP8's scaling, if the layer has one to update."""
    layer = method.__self__
    is_named = config.current(layer.implementation).implementation not in (None, "xla")
    if not (layer.fused_activation or layer.fp8 or is_named):
        # cuBLAS fuses the bias, and XLA can sum a sharded inner dimension.
        return inherited(method)(inputs, **sharding)

    def multiply(x: jax.Array, kernel: jax.Array, bias: Any, **options: Any) -> jax.Array:
        if layer.fp8:
            options |= {"quantize": _FACTORS, "quantize_gradient": _GRADIENT}
        if history:
            options["a_scale"], options["b_scale"] = map(_delayed_scale, history.get()[0])
            options["return_amax"] = True
        y = ops.matmul_forward_jax(jnp.atleast_2d(x), kernel, bias, **options)
        if history:
            _remember(history, y.a_amax, y.b_amax)
            y = y.out
        return y[0] if x.ndim == 1 else y

    is_custom = has_hook(layer, "dot_general")
    if is_custom and layer.fp8:
        raise ValueError("fp8 cannot be combined with a dot_general of your own")
    return _run(method, inputs, multiply, sharding, custom_dot_general=is_custom)


def conv(method: Any, inputs: Any, **sharding: Any) -> jax.Array:
    layer = method.__self__
    padding = layer.padding
    if isinstance(padding, str):
        padding = "VALID" if padding in _PADDED_BY_FLAX else padding.upper()
    op = functools.partial(ops.conv_forward_jax, padding=padding, groups=layer.feature_group_count)
    return _run(
        method,
        inputs,
        functools.partial(_convolve, op, layer, inputs),
        sharding,
        custom_conv_general_dilated=has_hook(layer, "conv_general_dilated"),
        input_dilation=not {*np.ravel(layer.input_dilation)} <= {None, 1},
        this_many_axes=not 1 <= np.size(layer.kernel_size) <= 3,
    )


def conv_transpose(method: Any, inputs: Any) -> jax.Array:
    layer = method.__self__

    def op(x: jax.Array, kernel: jax.Array, bias: Any, **options: Any) -> jax.Array:
        if layer.transpose_kernel:
            kernel = jnp.flip(kernel, range(kernel.ndim - 2)).swapaxes(-1, -2)
        return ops.conv_transpose_forward_jax(x, kernel, bias, padding=layer.padding, **options)

    return _run(
        method,
        inputs,
        functools.partial(_convolve, op, layer, inputs),
        {},
        this_padding=isinstance(layer.padding, str) and layer.padding not in ("SAME", "VALID"),
        this_many_axes=not 1 <= np.size(layer.kernel_size) <= 3,
    )


def _run(
    method: Any, inputs: Any, op: Callable[..., jax.Array], sharding: Any, **unserved: bool
) -> jax.Array:
    """Flax's call up to `promote_dtype`, the only hook that every such layer has, and then `op`."""
    layer = method.__self__

    def promote_dtype(*arguments: Any, **options: Any) -> Any:
        operands = layer.promote_dtype(*arguments, **options)
        if needs_flax(type(layer).__name__, operands[0], layer.implementation, **unserved):
            return operands
        raise _Operands(*operands, jax.tree.leaves(arguments)[1])

    try:
        return activated(layer, inherited(method, promote_dtype=promote_dtype)(inputs, **sharding))
    except _Operands as found:
        x, kernel, bias, parameter = found.args
    product = getattr(layer, "preferred_element_type", None) or jnp.result_type(x, kernel)
    only_casts = getattr(layer.promote_dtype, "__module__", "").startswith("flax.")
    if getattr(layer, "fp8", False) and only_casts and parameter.dtype == jnp.float32:
        kernel = parameter  # It is rounded as it is, with no 16-bit copy on the way.
    y = op(
        x,
        kernel,
        bias,
        activation=layer.fused_activation,
        out_dtype=product if bias is None else jnp.result_type(product, bias),
        precision=layer.precision,
        implementation=layer.implementation,
    )
    wanted = sharding.get("out_sharding")
    return y if wanted is None else jax.sharding.reshard(y, wanted)


def _convolve(
    op: Callable[..., jax.Array], layer: Any, inputs: Any, *operands: Any, **options: Any
) -> jax.Array:
    """Flax has merged the batch axes of `inputs` into one."""
    given = layer.strides, layer.kernel_dilation
    strides, dilation = (1 if x is None else np.asarray(x).tolist() for x in given)
    y = op(*operands, strides=strides, dilation=dilation, **options)
    return y.reshape(inputs.shape[: inputs.ndim - y.ndim + 1] + y.shape[1:])


def empty_history(length: int) -> jax.Array:
    """For the input and the kernel. In one array, XLA handles both with each small kernel."""
    return jnp.zeros((length, 2), jnp.float32)


def _delayed_scale(largest: jax.Array) -> jax.Array:
    """From earlier calls, so that rounding an array need not wait for a pass over it."""
    return jnp.where(largest > 0, quantized.filling_scale(_HEADROOM * largest, _FACTORS), 1)


def _remember(history: State, *maxima: jax.Array) -> None:
    """Each entry is the largest from its call on, so a scale needs no kernel to search them."""
    amax = jnp.stack(jax.lax.optimization_barrier(maxima))  # Or XLA may reduce on one thread.
    amax = jnp.where(jnp.isfinite(amax), amax, 0)  # One overflow would spoil many steps.
    if axes := tuple(sorted(varying(amax) - varying(history.get()))):
        amax = jax.lax.pmax(amax, axes)
    history.set(jnp.maximum(jnp.pad(history.get()[1:], ((0, 1), (0, 0))), amax[None]))
