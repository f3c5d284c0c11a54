"""Sparse attention in plain JAX. It holds every query's keys at once."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from cudnn_jax._primitive.declaration import Arrays
from cudnn_jax._primitive.precision import Frozen, wide_dtype
from cudnn_jax.ops._sparse import softmax
from cudnn_jax.ops._sparse.lists import listed


class Options(NamedTuple):
    value_dim: int
    scale: float
    precision: Frozen


def is_used(arrays: Arrays) -> jax.Array:
    return (arrays["indices"] >= 0) & (arrays["indices"] < arrays["key_value"].shape[1])


def forward(arrays: Arrays, options: Options) -> Arrays:
    keys, logits = _keys_and_logits(arrays, options)
    sinks = arrays.get("sinks", jnp.full(logits.shape[2], -jnp.inf)).astype(logits.dtype)

    def mix(weights: jax.Array) -> jax.Array:
        return jnp.einsum(
            "bthk,btkv->bthv",
            weights.astype(keys.dtype),
            keys[..., : options.value_dim],
            precision=options.precision,
            preferred_element_type=logits.dtype,
        )

    found = softmax.attend(logits, mix, sinks[None, None])
    return found | {"out": found["out"].astype(keys.dtype)}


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
