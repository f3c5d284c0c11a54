"""A sink is one more key, with a given logit and a value of zero."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from cudnn_jax._primitive.declaration import Arrays
from cudnn_jax.ops._arrays import keep
from cudnn_jax.ops._sdpa.options import Options, sum_to_shape
from cudnn_jax.ops._sdpa.positions import real_tokens


def merge(*parts: tuple[jax.Array | None, jax.Array]) -> tuple[jax.Array, jax.Array]:
    """One attention from two over different keys: each an output, or None for 0, and its lse."""
    (_, first), (_, second) = parts
    is_empty = (first == -jnp.inf) & (second == -jnp.inf)
    lses = [jnp.where(is_empty, 0, x) for x in (first, second)]
    total = jnp.logaddexp(*lses)
    weighted = [
        out.astype(total.dtype) * jnp.exp(lse - total)[..., None]
        for (out, _), lse in zip(parts, lses, strict=True)
        if out is not None
    ]
    return functools.reduce(jnp.add, weighted), jnp.where(is_empty, -jnp.inf, total)


def forward(attend: Callable[[Arrays], Arrays], arrays: Arrays, options: Options) -> Arrays:
    results = attend(arrays)
    if "sinks" not in arrays:
        return results
    sinks = keep(real_tokens("query", arrays, options), arrays["sinks"][:, None], -jnp.inf)
    out, lse = merge((results["out"], results["lse"]), (None, sinks))
    return results | {"out": out.astype(results["out"].dtype), "lse": lse}


def backward(attend: Callable[[Arrays], Arrays], arrays: Arrays, options: Options) -> Arrays:
    """`out` and `lse` include the sink, so the other gradients need nothing from it."""
    gradients = attend(arrays)
    if "sinks" not in arrays:
        return gradients
    sinks, lse = arrays["sinks"], arrays["lse"]
    counts = keep(real_tokens("query", arrays, options), lse != -jnp.inf, False)
    out, d_out = (keep(counts, arrays[name]).astype(lse.dtype) for name in ("out", "d_out"))
    weights = jnp.exp(keep(counts, sinks[:, None] - lse, -jnp.inf))
    d_logits = weights * (
        keep(counts, arrays.get("d_lse", jnp.zeros_like(lse))) - (out * d_out).sum(-1)
    )
    return gradients | {"d_sinks": sum_to_shape(d_logits.sum(1), sinks.shape)}
