"""Attention in plain JAX. Logits are `[batch, heads, queries, keys]`."""

import jax
import jax.numpy as jnp

from cudnn_jax._primitive.declaration import Arrays
from cudnn_jax.ops._sdpa.options import Options, hides, sum_to_shape, within


def forward(arrays: Arrays, options: Options) -> Arrays:
    query, key, value = _without_padding(arrays)
    logits = _logits(query, key, arrays, options)
    # Not read off the peak: XLA's max on a CPU drops NaN, which would then pass for no key.
    blind = (logits == -jnp.inf).all(-1, keepdims=True)
    peak = jax.lax.stop_gradient(logits.max(-1, keepdims=True, initial=-jnp.inf))
    peak = jnp.where(blind, 0, peak)
    weights = jnp.exp(logits - peak)
    total = jnp.where(blind, 1, weights.sum(-1, keepdims=True))
    out = _mix_keys(weights / total, value, options)
    lse = jnp.where(blind, -jnp.inf, peak + jnp.log(total))
    return {
        "out": jnp.where(blind.swapaxes(1, 2), 0, out).astype(value.dtype),
        "lse": lse[..., 0].swapaxes(1, 2),
    }


def backward(arrays: Arrays, options: Options) -> Arrays:
    """Trusts the `out` and `lse` that it is given, which may cover further keys."""
    query, key, value = _without_padding(arrays)
    logits = _logits(query, key, arrays, options)
    lse = arrays["lse"][..., None]
    counts = lse != -jnp.inf
    if "query_lengths" in arrays:
        counts &= within(arrays["query_lengths"], query.shape[1])
    out, d_out, lse = (jnp.where(counts, x, 0) for x in (arrays["out"], arrays["d_out"], lse))

    baseline = (out.astype(logits.dtype) * d_out.astype(logits.dtype)).sum(-1, keepdims=True)
    if "d_lse" in arrays:
        baseline -= jnp.where(counts, arrays["d_lse"][..., None], 0)
    weights = jnp.exp(logits - lse.swapaxes(1, 2))
    d_logits = weights * (_pair(d_out, value, options) - baseline.swapaxes(1, 2))
    gradients = {
        "query": _mix_keys(d_logits, key, options) * options.scale,
        "key": _mix_queries(d_logits, query, key.shape[2], options) * options.scale,
        "value": _mix_queries(weights, d_out, key.shape[2], options),
    }
    if "bias" in arrays:
        gradients["bias"] = sum_to_shape(d_logits, arrays["bias"].shape)
    return {f"d_{name}": x.astype(arrays[name].dtype) for name, x in gradients.items()}


def _without_padding(arrays: Arrays) -> list[jax.Array]:
    """Query, key and value, with zeros past their lengths: a weight of 0 does not stop a NaN."""
    lengths = {"query": "query_lengths", "key": "key_lengths", "value": "key_lengths"}
    return [
        jnp.where(within(arrays[length], arrays[name].shape[1]), arrays[name], 0)
        if length in arrays
        else arrays[name]
        for name, length in lengths.items()
    ]


def _logits(query: jax.Array, key: jax.Array, arrays: Arrays, options: Options) -> jax.Array:
    """Scaled and biased, and -inf where the query does not see the key."""
    logits = _pair(query, key, options) * options.scale
    row = jnp.arange(query.shape[1])[None, None, :, None]
    column = jnp.arange(key.shape[1])[None, None, None, :]
    visible = arrays.get("mask", jnp.ones((1, 1, 1, 1), bool))
    if "bias" in arrays:
        logits += arrays["bias"].astype(logits.dtype)
        visible &= ~hides(arrays["bias"])
    if options.keys_before is not None:
        visible &= column >= row - options.keys_before
    if options.keys_after is not None:
        visible &= column <= row + options.keys_after
    for name, position in (("query_lengths", row), ("key_lengths", column)):
        if name in arrays:
            visible &= position < arrays[name][:, None, None, None]
    return jnp.where(visible, logits, -jnp.inf)


def _pair(per_query: jax.Array, per_key: jax.Array, options: Options) -> jax.Array:
    grouped = _group(per_query, 2, per_key.shape[2])
    return _ungroup(_contract("btkgh,bskh->bkgts", grouped, per_key, options), 1)


def _mix_keys(weights: jax.Array, per_key: jax.Array, options: Options) -> jax.Array:
    grouped = _group(weights, 1, per_key.shape[2])
    return _ungroup(_contract("bkgts,bskh->btkgh", grouped, per_key, options), 2)


def _mix_queries(
    weights: jax.Array, per_query: jax.Array, key_heads: int, options: Options
) -> jax.Array:
    operands = _group(weights, 1, key_heads), _group(per_query, 2, key_heads)
    return _contract("bkgts,btkgh->bskh", *operands, options)


def _contract(formula: str, a: jax.Array, b: jax.Array, options: Options) -> jax.Array:
    """Multiplies in the dtype of `b`, and sums in at least float32."""
    wide = jnp.promote_types(b.dtype, jnp.float32)
    return jnp.einsum(
        formula, a.astype(b.dtype), b, precision=options.precision, preferred_element_type=wide
    )


def _group(x: jax.Array, axis: int, key_heads: int) -> jax.Array:
    group = x.shape[axis] // key_heads
    return x.reshape(*x.shape[:axis], key_heads, group, *x.shape[axis + 1 :])


def _ungroup(x: jax.Array, axis: int) -> jax.Array:
    return jax.lax.collapse(x, axis, axis + 2)
