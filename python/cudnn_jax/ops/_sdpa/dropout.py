"""Dropout's seeds, one for each sequence and head, so that every shard has its own."""

import jax
import jax.numpy as jnp

from cudnn_jax._primitive.declaration import Arrays
from cudnn_jax._primitive.manual_axes import varying


def seeds(key: jax.Array, query: jax.Array) -> jax.Array:
    for axis in sorted(varying(query) - varying(key)):
        key = jax.random.fold_in(key, jax.lax.axis_index(axis))
    batch, _, heads, _ = query.shape
    return jax.random.bits(key, (batch, heads, 2), jnp.uint32)


def factors(seeds: jax.Array, rate: float, like: jax.Array) -> jax.Array:
    """What the definition multiplies the weights `like` by."""

    def draw(seed: jax.Array) -> jax.Array:
        key = jax.random.wrap_key_data(seed, impl="threefry2x32")
        return jax.random.bernoulli(key, jnp.float32(1 - rate), like.shape[2:])

    return jax.vmap(jax.vmap(draw))(seeds).astype(like.dtype) / (1 - rate)


def checked(arrays: Arrays, draw: jax.Array) -> Arrays:
    """Makes the gradients NaN unless the forward pass's masks came from the same `draw`.

    Only XLA can bring that about, by sharding the query differently in the two passes.
    """
    if "draw" not in arrays:
        return arrays
    return arrays | {"lse": jnp.where((arrays["draw"] == draw)[:, None], arrays["lse"], jnp.nan)}
