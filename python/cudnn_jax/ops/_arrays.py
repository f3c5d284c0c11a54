"""Small operations on arrays that several ops need, in plain JAX."""

import functools
from typing import Any

import jax
import jax.numpy as jnp


def keep(real: jax.Array | None, x: jax.Array, otherwise: jax.typing.ArrayLike = 0) -> jax.Array:
    """`x` `[batch, length, ...]` at the real tokens. A product would not stop a NaN."""
    if real is None:
        return x
    real = jnp.expand_dims(real, range(real.ndim, x.ndim))
    return jnp.where(real, x, jnp.asarray(otherwise, x.dtype))


def take(x: jax.Array, ids: jax.Array, fill: float = 0, *, are_unique: bool = False) -> jax.Array:
    """`x[ids]`, with `fill` for an id out of range."""
    if not x.shape[0]:
        return jnp.full(ids.shape + x.shape[1:], fill, x.dtype)
    return x.at[ids].get(
        mode="fill", fill_value=fill, wrap_negative_indices=False, unique_indices=are_unique
    )


def ranks(x: jax.Array) -> jax.Array:
    """Integers in the order of the floats, with every NaN at the top."""
    bits = jax.lax.bitcast_convert_type(x, f"int{8 * x.dtype.itemsize}")
    top = jnp.iinfo(bits.dtype).max
    return jnp.where(jnp.isnan(x), top, jnp.where(bits < 0, bits ^ top, bits))


def searchsorted(ordered: jax.Array, x: jax.Array, **options: Any) -> jax.Array:
    """`jnp.searchsorted`, which before JAX 0.12 fails in a shard_map that leaves Auto axes."""
    search: Any = functools.partial(jnp.searchsorted, **options)
    mesh = jax.typeof(ordered).sharding.mesh
    if mesh.manual_axes and mesh.auto_axes:
        search = jax.sharding.explicit_axes(search, axes=mesh.auto_axes, in_sharding=jax.P())
    return search(ordered, x)


def pick(x: jax.Array, index: jax.Array) -> jax.Array:
    """`x[b, index[b, ...]]`, with zeros for an index outside."""
    return jax.vmap(take)(x, index)


def shifted(x: jax.Array, lag: int) -> jax.Array:
    """`x[:, t - lag]`, after zeros."""
    return jnp.pad(x, [(0, 0), (lag, 0)] + [(0, 0)] * (x.ndim - 2))[:, : x.shape[1]]


def pad(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    if x.shape == shape:
        return x
    return jnp.pad(x, [(0, full - size) for size, full in zip(x.shape, shape, strict=True)])


def largest_magnitude(x: jax.Array, axis: int | None = None) -> jax.Array:
    """As an integer NaN is the largest, and a CPU's maximum of floats may drop it."""
    magnitudes = jnp.abs(jax.lax.stop_gradient(x).astype(jnp.float32))
    return magnitudes.view(jnp.int32).max(axis, initial=0).view(jnp.float32)
