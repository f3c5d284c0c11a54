"""A softmax over gathered keys, in plain JAX."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from cudnn_jax._primitive.declaration import Arrays


def attend(
    logits: jax.Array, mix: Callable[[jax.Array], jax.Array], sinks: ArrayLike = -jnp.inf
) -> Arrays:
    """`mix` multiplies weights by the values. Where all logits are -inf, `out` is zero."""
    peak = jax.lax.stop_gradient(jnp.maximum(logits.max(-1, initial=-jnp.inf), sinks))
    # Not read off the peak: XLA's max on a CPU drops NaN, which would then pass for no key.
    is_empty = (logits == -jnp.inf).all(-1) & (sinks == -jnp.inf)
    peak = jnp.where(is_empty, 0, peak)
    weights = jnp.exp(logits - peak[..., None])
    total = jnp.where(is_empty, 1, weights.sum(-1) + jnp.exp(sinks - peak))
    return {
        "out": mix(weights) / total[..., None],
        "lse": jnp.where(is_empty, -jnp.inf, peak + jnp.log(total)),
    }
