"""Lists of keys in plain JAX."""

import jax

from cudnn_jax._primitive.precision import wide
from cudnn_jax.ops._arrays import pick


def listed(keys: jax.Array, indices: jax.Array) -> jax.Array:
    """Gathered from a wide copy, since a key's gradient is a sum over many queries."""
    return pick(wide(keys), indices).astype(keys.dtype)
