"""Attention's static options, and what they mean for a single query and key."""

import dataclasses

import jax
import jax.numpy as jnp

from cudnn_jax._primitive.precision import Frozen

# From here down, float32 cannot hold a logit beside the bias.
_HIDING_BIAS = -(2.0**23)


@dataclasses.dataclass(frozen=True)
class Options:
    scale: float
    keys_before: int | None
    """Query `i` sees keys `i - keys_before` to `i + keys_after`. None is no limit."""
    keys_after: int | None
    precision: Frozen


def hides(bias: jax.Array) -> jax.Array:
    """Where a bias stands for a mask, as -inf, `finfo.min` and -1e9 do."""
    return bias <= max(float(jnp.finfo(bias.dtype).min), _HIDING_BIAS)


def within(lengths: jax.Array, size: int) -> jax.Array:
    """Which rows of a `[batch, size, heads, head_dim]` array are not padding."""
    return (jnp.arange(size)[None] < lengths[:, None])[:, :, None, None]


def sum_to_shape(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """The transpose of broadcasting from `shape`."""
    return x.sum([axis for axis, size in enumerate(shape) if size != x.shape[axis]], keepdims=True)
