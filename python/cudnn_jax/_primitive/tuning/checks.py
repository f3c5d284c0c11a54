"""The data on which a trial runs, and the comparison of its results."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cudnn_jax._primitive.declaration import Call

_FACTORS = 2
_TOLERANCE = 2**-5


def operands(call: Call, types: Sequence[Any], is_exact: jax.Array) -> list[jax.Array]:
    arrays = call.named(samples(types, is_exact))
    if call.op.examples:
        arrays |= call.op.examples(arrays)
    if call.passes.definition is None:  # It computes anew what the kernels read from `saved`.
        inputs = {name: x for name, x in arrays.items() if name in call.op.inputs}
        arrays |= call.op.define("forward", inputs, call.options)
    return [arrays[name] for name in call.operands]


def samples(types: Any, is_exact: jax.Array) -> Any:
    """Scattered values, since zeros run faster than real data.

    Exact ones are powers of two, so that their products are the same however they are rounded. The
    factors, which come first, are the smaller, so that a misread bias shows beside a long sum.
    """

    def sample(seed: int, t: Any) -> jax.Array:
        # A hash compiles in a fraction of the time that jax.random takes.
        bits = jax.lax.iota(jnp.uint32, t.size).reshape(t.shape) + np.uint32(
            seed * 0x3C6EF37 % 2**32
        )
        for factor in (0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35):
            bits = (bits ^ bits >> 15) * np.uint32(factor)
        x = (bits >> 8).astype(jnp.float32) / 2**23 - 1
        size = 0.25 if seed <= _FACTORS else 1.0
        if t.dtype == jnp.int32:  # Ids. Real ones seldom change, so they do not while timing.
            return jnp.where(is_exact, jnp.round(x), 0).astype(t.dtype)
        if not jnp.issubdtype(t.dtype, jnp.floating):
            return jnp.round(x).astype(t.dtype)
        return jnp.where(is_exact, jnp.where(x < 0, -size, size), x).astype(t.dtype)

    leaves, structure = jax.tree.flatten(types)
    return jax.tree.unflatten(structure, [sample(seed, t) for seed, t in enumerate(leaves, 1)])


def agree(actual: Sequence[jax.Array], expected: Sequence[jax.Array]) -> jax.Array:
    def close(a: jax.Array, e: jax.Array) -> jax.Array:
        if not jnp.issubdtype(e.dtype, jnp.floating):
            return jnp.broadcast_to((a == e).all(), 3)
        tolerance = max(_TOLERANCE, float(jnp.finfo(e.dtype).eps))
        a, e = a.astype(jnp.float32), e.astype(jnp.float32)
        counts = jnp.isfinite(e)
        unit = jnp.abs(e).max(where=counts, initial=1e-30)  # So that squares do not overflow.
        error, size = (jnp.square(jnp.where(counts, x, 0) / unit) for x in (a - e, e))
        checks = [norm(error) <= tolerance**2 * norm(size) for norm in (jnp.sum, jnp.max)]
        return jnp.stack([*checks, counts.any() | ~jnp.isfinite(a).any()])

    return jnp.stack([close(a, e) for a, e in zip(actual, expected, strict=True)]).all()
