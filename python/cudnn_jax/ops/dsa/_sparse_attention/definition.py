"""Sparse attention in plain JAX. It holds every query's keys at once."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from cudnn_jax._primitive.declaration import Arrays
from cudnn_jax._primitive.precision import Frozen, wide_dtype
from cudnn_jax.ops.dsa._lists import listed


class Options(NamedTuple):
    value_dim: int
    scale: float
    precision: Frozen


def is_used(arrays: Arrays) -> jax.Array:
    return (arrays["indices"] >= 0) & (arrays["indices"] < arrays["key_value"].shape[1])


def forward(arrays: Arrays, options: Options) -> Arrays:
    keys, logits = _keys_and_logits(arrays, options)
    sinks = arrays.get("sinks", jnp.full(logits.shape[2], -jnp.inf)).astype(logits.dtype)
    sinks = sinks[None, None]
    peak = jax.lax.stop_gradient(jnp.maximum(logits.max(3, initial=-jnp.inf), sinks))
    is_empty = peak == -jnp.inf
    peak = jnp.where(is_empty, 0, peak)
    weights = jnp.exp(logits - peak[..., None])
    total = jnp.where(is_empty, 1, weights.sum(3) + jnp.exp(sinks - peak))
    mixed = jnp.einsum(
        "bthk,btkv->bthv",
        weights.astype(keys.dtype),
        keys[..., : options.value_dim],
        precision=options.precision,
        preferred_element_type=logits.dtype,
    )
    return {
        "out": (mixed / total[..., None]).astype(keys.dtype),
        "lse": jnp.where(is_empty, -jnp.inf, peak + jnp.log(total)),
    }


def weights(arrays: Arrays, options: Options) -> Arrays:
    logits, lse = _keys_and_logits(arrays, options)[1], arrays["lse"][..., None]
    return {"out": jnp.exp(logits - jnp.where(lse == -jnp.inf, 0, lse)).sum(2)}


def _keys_and_logits(arrays: Arrays, options: Options) -> tuple[jax.Array, jax.Array]:
    keys = listed(arrays["key_value"], arrays["indices"])
    products = jnp.einsum(
        "bthd,btkd->bthk",
        arrays["query"],
        keys,
        precision=options.precision,
        preferred_element_type=wide_dtype(keys),
    )
    return keys, jnp.where(is_used(arrays)[:, :, None], options.scale * products, -jnp.inf)
