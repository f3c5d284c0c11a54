"""Attention in plain JAX. Logits are `[batch, heads, queries, keys]`."""

import functools

import jax
import jax.numpy as jnp

from cudnn_jax._primitive.declaration import Arrays
from cudnn_jax._primitive.precision import wide_dtype
from cudnn_jax.ops._arrays import keep
from cudnn_jax.ops._sdpa import dropout, fp8, positions, scores, sinks
from cudnn_jax.ops._sdpa.options import Options, hides


def forward(arrays: Arrays, options: Options) -> Arrays:
    plain = functools.partial(_forward, options=options)
    return fp8.forward(
        functools.partial(sinks.forward, plain, options=options), arrays, jnp.float32
    )


def backward(arrays: Arrays, options: Options) -> Arrays:
    """Trusts the `out` and `lse` that it is given, which may cover further keys."""
    plain = functools.partial(_backward, options=options)
    return fp8.backward(
        functools.partial(sinks.backward, plain, options=options), arrays, jnp.float32
    )


def _forward(arrays: Arrays, options: Options) -> Arrays:
    query, key, value = positions.without_padding(arrays, options).values()
    logits = _logits(_pair(query, key, options) * options.scale, arrays, options)
    # Not read off the peak: XLA's max on a CPU drops NaN, which would then pass for no key.
    blind = (logits == -jnp.inf).all(-1, keepdims=True)
    largest = jax.lax.stop_gradient(logits.max(-1, keepdims=True, initial=-jnp.inf))
    peak = jnp.where(blind, 0, largest)
    weights = jnp.exp(logits - peak)
    total = jnp.where(blind, 1, weights.sum(-1, keepdims=True))
    out = _mix_keys(_dropped(weights / total, arrays, options), value, options)
    lse = jnp.where(blind, -jnp.inf, peak + jnp.log(total))
    results = {
        "out": jnp.where(blind.swapaxes(1, 2), 0, out).astype(value.dtype),
        "lse": lse[..., 0].swapaxes(1, 2),
        "max_logit": largest.max((2, 3), initial=-jnp.inf),
    }
    if "seeds" in arrays:
        results["draw"] = jnp.zeros_like(arrays["seeds"][..., 0])
    return results


def _backward(arrays: Arrays, options: Options) -> Arrays:
    arrays = dropout.checked(arrays, jnp.uint32(0))
    query, key, value = positions.without_padding(arrays, options).values()
    learnt = scores.operands(arrays, options) | {n: arrays[n] for n in ("bias",) if n in arrays}
    logits, pull_back = jax.vjp(
        lambda products, learnt: _logits(products, arrays | learnt, options),
        _pair(query, key, options) * options.scale,
        {name: x for name, x in learnt.items() if jnp.issubdtype(x.dtype, jnp.floating)},
    )
    counts = keep(positions.real_tokens("query", arrays, options), arrays["lse"] != -jnp.inf, False)
    out, d_out, lse = (keep(counts, arrays[name]) for name in ("out", "d_out", "lse"))

    baseline = (out.astype(logits.dtype) * d_out.astype(logits.dtype)).sum(-1)
    if "d_lse" in arrays:
        baseline -= keep(counts, arrays["d_lse"])
    weights = jnp.exp(logits - lse.swapaxes(1, 2)[..., None])
    d_weights = _dropped(_pair(d_out, value, options), arrays, options)
    d_products, gradients = pull_back(weights * (d_weights - baseline.swapaxes(1, 2)[..., None]))
    gradients |= {
        "query": _mix_keys(d_products, key, options) * options.scale,
        "key": _mix_queries(d_products, query, key.shape[2], options) * options.scale,
        "value": _mix_queries(_dropped(weights, arrays, options), d_out, key.shape[2], options),
    }
    return {f"d_{name}": x.astype(arrays[name].dtype) for name, x in gradients.items()}


def _logits(scaled: jax.Array, arrays: Arrays, options: Options) -> jax.Array:
    """Modified and biased, and -inf where the query does not see the key."""
    visible = positions.visible(arrays, options)
    if "bias" in arrays:
        visible &= ~hides(arrays["bias"])
    query_index, key_index = positions.positions(arrays, options)
    if options.score_mod:  # Where it is hidden its derivative may be anything, and 0 * inf is NaN.
        scaled, query_index, key_index = (
            jnp.where(visible, x, 0) for x in (scaled, query_index, key_index)
        )
    logits = scores.modify(
        scaled, query_index, key_index, scores.operands(arrays, options), options
    )
    if options.score_mod:
        visible &= ~hides(logits)
    if "bias" in arrays:
        logits += arrays["bias"].astype(logits.dtype)
    return jnp.where(visible, logits, -jnp.inf)


def _dropped(weights: jax.Array, arrays: Arrays, options: Options) -> jax.Array:
    if "seeds" not in arrays:
        return weights
    return weights * dropout.factors(arrays["seeds"], options.dropout_rate, weights)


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
    wide = wide_dtype(b)
    return jnp.einsum(
        formula, a.astype(b.dtype), b, precision=options.precision, preferred_element_type=wide
    )


def _group(x: jax.Array, axis: int, key_heads: int) -> jax.Array:
    group = x.shape[axis] // key_heads
    return x.reshape(*x.shape[:axis], key_heads, group, *x.shape[axis + 1 :])


def _ungroup(x: jax.Array, axis: int) -> jax.Array:
    return jax.lax.collapse(x, axis, axis + 2)
