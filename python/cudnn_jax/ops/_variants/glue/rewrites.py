"""Primitives that are written in terms of others. A PRNG key is its two words."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from cudnn_jax._runtime.step import Unsupported

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)


def _split(x: jax.Array, *, sizes: Any, axis: int) -> list[jax.Array]:
    ends = itertools.accumulate(sizes, initial=0)
    return [lax.slice_in_dim(x, *pair, axis=axis) for pair in itertools.pairwise(ends)]


def _tile(x: jax.Array, *, reps: Any) -> jax.Array:
    shape = [size for pair in zip(reps, x.shape, strict=True) for size in pair]
    tiles = lax.broadcast_in_dim(x, shape, range(1, len(shape), 2))
    return tiles.reshape(np.multiply(reps, x.shape))


def _cumulative(combine: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    return lambda x, *, axis, reverse: lax.associative_scan(combine, x, reverse, axis)


def _position_of(extreme: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    def first(x: jax.Array, *, axes: Any, index_dtype: Any) -> jax.Array:
        is_extreme = (x == extreme(x, axes, keepdims=True)) | (x != x)
        places = lax.broadcasted_iota(index_dtype, x.shape, axes[0])
        return jnp.where(is_extreme, places, x.shape[axes[0]]).min(axes).astype(index_dtype)

    return first


def _reduce_precision(x: jax.Array, *, exponent_bits: int, mantissa_bits: int) -> jax.Array:
    if x.dtype != jnp.float32 or exponent_bits != 8 or mantissa_bits >= 23:
        raise Unsupported("it only shortens the mantissa of float32")
    bits, last = x.view(jnp.int32), 1 << (23 - mantissa_bits)
    rounded = (bits + (last // 2 - 1) + (bits & last != 0).astype(jnp.int32)) & -last
    return jnp.where(x == x, rounded.view(jnp.float32), x)


def rounded_to_fp8(x: jax.Array, dtype: Any) -> jax.Array:
    """In float32. Unlike a GPU's conversion, and like XLA's, it does not saturate."""
    x, info = x.astype(jnp.float32), jnp.finfo(dtype)
    power = (x.view(jnp.int32) & 0x7F800000).view(jnp.float32)
    unit = jnp.maximum(power, float(info.smallest_normal)) * float(info.eps)
    rounded = jnp.round(x / unit) * unit
    beyond = x * jnp.inf if dtype == jnp.float8_e5m2 else jnp.nan
    return jnp.where(jnp.abs(rounded) <= float(info.max), rounded, beyond)


def _random_bits(
    key: jax.Array, *, bit_width: int, shape: Any, num_streams: int = 1, **_: Any
) -> jax.Array:
    """JAX's partitionable Threefry-2x32 (Salmon et al., 2011)."""
    if (key.shape, bit_width, num_streams) != ((2,), 32, 1) or not jax.threefry_partitionable.value:
        raise Unsupported("it draws only 32 bits, from one key of partitionable Threefry")
    words = key[0], key[1], key[0] ^ key[1] ^ np.uint32(0x1BD11BDA)
    counts = lax.iota(jnp.uint32, int(np.prod(shape)))
    low, high = jnp.full_like(counts, words[0]), counts + words[1]
    for turn in range(1, 6):
        for bits in _ROTATIONS[(turn - 1) % 2]:
            low += high
            high = (high * np.uint32(2**bits) | high >> np.uint32(32 - bits)) ^ low
        low, high = low + words[turn % 3], high + words[(turn + 1) % 3] + np.uint32(turn)
    return (low ^ high).reshape(shape)


def _random_wrap(words: jax.Array, *, impl: Any) -> jax.Array:
    if impl.name != "threefry2x32":
        raise Unsupported(f"it takes no keys of the kind {impl.name}")
    return words


def _expanded(*xs: jax.Array, _prim: Any) -> list[jax.Array]:
    """From JAX 0.12 on, `searchsorted` is one of these."""
    return jax.tree.leaves(_prim.expand(*_prim.in_tree.unflatten(xs)))


REWRITES: dict[str, Callable[..., Any]] = {
    "split": _split,
    "stack": lambda *xs, axis: lax.concatenate([lax.expand_dims(x, [axis]) for x in xs], axis),
    "unstack": lambda x, *, axis: [
        lax.index_in_dim(x, i, axis, False) for i in range(x.shape[axis])
    ],
    "tile": _tile,
    "cumsum": _cumulative(lax.add),
    "cummax": _cumulative(lax.max),
    "cummin": _cumulative(lax.min),
    "argmax": _position_of(jnp.max),
    "argmin": _position_of(jnp.min),
    "lt_to": lambda a, b: _in_total_order(lax.lt, a, b),
    "le_to": lambda a, b: _in_total_order(lax.le, a, b),
    "call_hi_primitive": _expanded,
    "optimization_barrier": lambda *xs: xs,
    "reduce_precision": _reduce_precision,
    "random_bits": _random_bits,
    "random_wrap": _random_wrap,
}


def _in_total_order(compare: Callable[..., jax.Array], a: jax.Array, b: jax.Array) -> jax.Array:
    if not jnp.issubdtype(a.dtype, jnp.integer):
        raise Unsupported(f"it searches no arrays of {a.dtype}")
    return compare(a, b)
