"""Pooling's public functions."""

from typing import Any

import jax
from jax.typing import ArrayLike

from cudnn_jax._primitive.config import Implementation
from cudnn_jax._primitive.results import result
from cudnn_jax.graph._windows import Padding, PerAxis, Pooling
from cudnn_jax.ops import _arguments as check
from cudnn_jax.ops._bound import Bound, for_backward
from cudnn_jax.ops._pool import op
from cudnn_jax.ops._pool.definition import Options


@result
class PoolGradients:
    x: jax.Array


def max_pool_forward_jax(
    x: ArrayLike,
    window: PerAxis,
    *,
    strides: PerAxis | None = None,
    padding: Padding = "VALID",
    return_residual: bool = False,
    checkpoint_name: str = "max_pool",
    implementation: Implementation | None = None,
) -> Any:
    """The largest value of each window, as `flax.linen.max_pool`. NaN spreads.

        out[n, i, c] = max over k of x[n, i * stride + k - padding, c]

    Of equal values, the first gets the whole gradient.

    >>> ops.max_pool_forward_jax(jnp.arange(4.0).reshape(1, 4, 1), 2, strides=2).ravel().tolist()
    [1.0, 3.0]

    Args:
      x: `[*batch, *space, C]`, with 1 to 3 axes of space.
      window: a size for each axis of space. With one int, `x` has one batch axis.
      strides: 1 by default, as in Flax.
      padding: "VALID", "SAME", "SAME_LOWER", an int, or for each axis an int or a pair.
      return_residual: also return `saved`, for `max_pool_backward_jax`.
      checkpoint_name: under which a remat policy may keep the results.
      implementation: "triton", "xla", or None for the faster.
    """
    call = _parse_max(x, window, strides=strides, padding=padding)
    outputs, saved = call.forward(implementation, checkpoint_name, return_residual)
    return (outputs["out"], saved) if return_residual else outputs["out"]


def avg_pool_forward_jax(
    x: ArrayLike,
    window: PerAxis,
    *,
    strides: PerAxis | None = None,
    padding: Padding = "VALID",
    count_include_pad: bool = True,
    return_residual: bool = False,
    checkpoint_name: str = "avg_pool",
    implementation: Implementation | None = None,
) -> Any:
    """The mean of each window, as `flax.linen.avg_pool`, but summed in float32.

        out[n, i, c] = mean over k of x[n, i * stride + k - padding, c]

    >>> ops.avg_pool_forward_jax(jnp.arange(4.0).reshape(1, 4, 1), 2, strides=2).ravel().tolist()
    [0.5, 2.5]

    Args:
      count_include_pad: whether padding counts as zeros, or does not count.

    The other arguments are as in `max_pool_forward_jax`.
    """
    call = _parse_avg(
        x, window, strides=strides, padding=padding, count_include_pad=count_include_pad
    )
    outputs, saved = call.forward(implementation, checkpoint_name, return_residual)
    return (outputs["out"], saved) if return_residual else outputs["out"]


def max_pool_backward_jax(
    d_out: ArrayLike,
    out: ArrayLike,
    saved: Any,
    x: ArrayLike,
    window: PerAxis,
    *,
    implementation: Implementation | None = None,
    **options: Any,
) -> PoolGradients:
    """The gradient of `max_pool_forward_jax`, equal to that of `jax.vjp`. It takes its options.

    >>> x = jnp.ones((1, 2, 1))
    >>> out, saved = ops.max_pool_forward_jax(x, 2, return_residual=True)
    >>> ops.max_pool_backward_jax(out, out, saved, x, 2).x.ravel().tolist()
    [1.0, 0.0]
    """
    call = for_backward(_parse_max, x, window, **options)
    return PoolGradients(**call.backward(d_out, out, saved, implementation))


def avg_pool_backward_jax(
    d_out: ArrayLike,
    out: ArrayLike,
    saved: Any,
    x: ArrayLike,
    window: PerAxis,
    *,
    implementation: Implementation | None = None,
    **options: Any,
) -> PoolGradients:
    """The gradient of `avg_pool_forward_jax`, equal to that of `jax.vjp`. It takes its options.

    >>> x = jnp.ones((1, 2, 1))
    >>> out, saved = ops.avg_pool_forward_jax(x, 2, return_residual=True)
    >>> ops.avg_pool_backward_jax(out, out, saved, x, 2).x.ravel().tolist()
    [0.5, 0.5]
    """
    call = for_backward(_parse_avg, x, window, **options)
    return PoolGradients(**call.backward(d_out, out, saved, implementation))


def _parse_max(x: Any, window: Any, *, strides: Any = None, padding: Any = "VALID") -> Bound:
    return _parse("max_pool", x, window, strides, padding, True)


def _parse_avg(
    x: Any,
    window: Any,
    *,
    strides: Any = None,
    padding: Any = "VALID",
    count_include_pad: Any = True,
) -> Bound:
    counts_padding = check.flag("count_include_pad", count_include_pad)
    return _parse("avg_pool", x, window, strides, padding, counts_padding)


def _parse(name: str, x: Any, window: Any, strides: Any, padding: Any, counts: bool) -> Bound:
    x = check.real("x", x)
    axes = len(window) if isinstance(window, tuple | list) else x.ndim - 2
    if not 1 <= axes <= min(3, x.ndim - 1):
        raise ValueError(
            "x must be [*batch, *space, C], with the 1 to 3 axes of space that window has; "
            f"got shape {x.shape} and window {window!r}"
        )
    windows = Pooling.parse(axes, window, 1 if strides is None else strides, padding)
    if not isinstance(windows.padding, str) and min(map(min, windows.padding)) < 0:
        raise ValueError(f"padding may not be negative, got {padding!r}")
    declared = op.declare(name, max(x.ndim - axes - 1, 1), axes)
    return Bound(declared, {"x": x}, Options(windows, counts))
