"""Which keys a query sees in block-sparse attention."""

import jax
import jax.numpy as jnp

from cudnn_jax._primitive.declaration import Arrays
from cudnn_jax.ops._sdpa.options import Options


def chosen(arrays: Arrays, options: Options) -> jax.Array:
    """Booleans that broadcast to `[batch, heads, query blocks, key blocks]`."""
    indices, blocks = arrays["block_indices"], -(-arrays["key"].shape[1] // _size(options))
    if "block_counts" in arrays:
        places = jnp.arange(indices.shape[3])[None, None, None]
        indices = jnp.where(places < arrays["block_counts"][..., None], indices, -1)

    def mark(row: jax.Array) -> jax.Array:
        none = jnp.zeros_like(row, bool, blocks)
        return none.at[row].set(True, mode="drop", wrap_negative_indices=False)

    return jax.vmap(jax.vmap(jax.vmap(mark)))(indices)


def real_keys(arrays: Arrays, options: Options) -> jax.Array:
    """Booleans that broadcast to `[batch, heads, 1, keys]`."""
    keys = arrays["key"].shape[1]
    sizes = _for_tokens(arrays["block_sizes"][:, :, None], 3, keys, options)
    return jnp.arange(keys)[None, None, None] % _size(options) < sizes


def visible(arrays: Arrays, options: Options) -> jax.Array:
    seen = chosen(arrays, options)
    for axis, side in ((2, "query"), (3, "key")):
        seen = _for_tokens(seen, axis, arrays[side].shape[1], options)
    return seen & real_keys(arrays, options) if "block_sizes" in arrays else seen


def _for_tokens(x: jax.Array, axis: int, length: int, options: Options) -> jax.Array:
    if x.shape[axis] == 1:
        return x
    return jax.lax.slice_in_dim(jnp.repeat(x, _size(options), axis), 0, length, axis=axis)


def _size(options: Options) -> int:
    assert options.block_size is not None
    return options.block_size
