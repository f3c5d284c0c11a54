"""Flax's pooling functions, which linen and NNX share."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from cudnn_jax import ops
from cudnn_jax._primitive.config import Implementation
from cudnn_jax.flax._hooks import needs_flax


def max_pool(
    inputs: jax.Array,
    window_shape: tuple[int, ...],
    strides: tuple[int, ...] | None = None,
    padding: Any = "VALID",
    *,
    implementation: Implementation | None = None,
) -> jax.Array:
    """Flax's function, on `ops.max_pool_forward_jax`."""
    options = _options("max_pool", inputs, window_shape, strides, padding, implementation)
    if options is None:
        return nn.max_pool(inputs, window_shape, strides, padding)
    return ops.max_pool_forward_jax(inputs, window_shape, **options)


def min_pool(
    inputs: jax.Array,
    window_shape: tuple[int, ...],
    strides: tuple[int, ...] | None = None,
    padding: Any = "VALID",
    *,
    implementation: Implementation | None = None,
) -> jax.Array:
    """Flax's function, as the negative of the negatives' maximum."""
    options = _options("min_pool", inputs, window_shape, strides, padding, implementation)
    if options is None:
        return nn.pooling.min_pool(inputs, window_shape, strides, padding)
    return -ops.max_pool_forward_jax(-inputs, window_shape, **options)


def avg_pool(
    inputs: jax.Array,
    window_shape: tuple[int, ...],
    strides: tuple[int, ...] | None = None,
    padding: Any = "VALID",
    count_include_pad: bool = True,
    *,
    implementation: Implementation | None = None,
) -> jax.Array:
    """Flax's function, on `ops.avg_pool_forward_jax`."""
    options = _options("avg_pool", inputs, window_shape, strides, padding, implementation)
    if options is None:
        return nn.avg_pool(inputs, window_shape, strides, padding, count_include_pad)
    y = ops.avg_pool_forward_jax(
        inputs, window_shape, count_include_pad=count_include_pad, **options
    )
    # Flax divides by counts of the default dtype.
    return y if count_include_pad else y.astype(jnp.promote_types(y.dtype, jnp.result_type(float)))


def _options(
    name: str, x: Any, window: Any, strides: Any, padding: Any, implementation: Any
) -> dict[str, Any] | None:
    """The op's, or None if Flax has to pool."""
    is_named = isinstance(padding, str)
    if needs_flax(
        name,
        jnp.asarray(x),
        implementation,
        this_many_axes=not 1 <= len(window) <= 3,
        negative_padding=not is_named and np.min(padding, initial=0) < 0,
    ):
        return None
    padding = padding.upper() if is_named else padding
    return {"strides": strides or None, "padding": padding, "implementation": implementation}
