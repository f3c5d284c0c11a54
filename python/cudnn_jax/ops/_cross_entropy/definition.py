"""Each token's log-sum-exp and its label's logit, in plain JAX.

Both combine over shards of the vocabulary, which learn their place from the operand `columns`.
"""

import dataclasses
from collections.abc import Hashable

import jax
import jax.numpy as jnp

from cudnn_jax._primitive.declaration import Arrays, Request, cotangent, primal
from cudnn_jax._primitive.precision import Frozen, wide, wide_dtype

IGNORED = -1
"""The only negative label that a loss is given."""
EARLY = {name: f"{name}_gradient" for name in ("x", "weight", "bias")}
"""The residuals of a sum of losses: its gradients, which only its cotangent has yet to scale."""


@dataclasses.dataclass(frozen=True)
class Options:
    precision: Frozen
    softcap: float | None = None
    is_transposed: bool = False
    """Whether the weight is `[V, D]`."""
    scale: float = 1.0


def forward(arrays: Arrays, options: Options) -> Arrays:
    logits = _logits(arrays, options)
    return {
        "picked": jnp.where(_is_label(arrays), logits, 0).sum(-1),
        "lse": jax.nn.logsumexp(logits, -1),
    }


def backward(arrays: Arrays, options: Options) -> Arrays:
    """Trusts the `lse` that it is given, which may cover further shards."""
    learnt = {name: arrays[name] for name in ("x", "weight", "bias") if name in arrays}
    logits, pull_back = jax.vjp(lambda learnt: _logits(learnt, options), learnt)
    lse, d_lse, d_picked = (arrays[name][..., None] for name in ("lse", "d_lse", "d_picked"))
    d_logits = d_lse * jnp.exp(logits - finite(lse)) + jnp.where(_is_label(arrays), d_picked, 0)
    return {cotangent(name): x for name, x in pull_back(d_logits)[0].items()}


def summed_forward(arrays: Arrays, options: Options) -> Arrays:
    """What is summed over tokens stays wide, since only its scaled value need fit."""
    found, counts = forward(arrays, options), counts_of(arrays)
    widened = {name: wide(x) for name, x in arrays.items() if name in EARLY}
    gradients = backward(arrays | widened | found | {"d_lse": counts, "d_picked": -counts}, options)
    gradients["d_x"] = gradients["d_x"].astype(arrays["x"].dtype)
    return {EARLY[primal(name)]: x for name, x in gradients.items()} | {"out": total(found, counts)}


def summed_backward(arrays: Arrays, options: Options, *_: Request) -> Arrays:
    learnt = {name: arrays[name] for name in EARLY if name in arrays}
    gradients = {name: wide(arrays[EARLY[name]]) * arrays["d_out"] for name in learnt}
    # The residuals have cotangents if the backward function is itself differentiated.
    if given := {n: arrays[cotangent(n)] for n in EARLY.values() if cotangent(n) in arrays}:

        def residuals(learnt: Arrays) -> Arrays:
            found = summed_forward(arrays | learnt, options)
            return {name: found[name] for name in given}

        (further,) = jax.vjp(residuals, learnt)[1](given)
        gradients = {name: x + wide(further[name]) for name, x in gradients.items()}
    return {cotangent(name): x.astype(learnt[name].dtype) for name, x in gradients.items()}


def counts_of(arrays: Arrays) -> jax.Array:
    """Each token's factor in a sum."""
    labels = arrays["labels"]
    return counted(jnp.ones_like(labels, wide_dtype(arrays["x"])), labels, len(arrays["columns"]))


def counted(x: jax.Array, labels: jax.Array, vocabulary: int) -> jax.Array:
    """A loss or its cotangent: 0 where the label is ignored, and NaN where it is wrong."""
    return jnp.where(labels == IGNORED, 0, x * jnp.where(labels < vocabulary, 1, jnp.nan))


def total(found: Arrays, counts: jax.Array) -> jax.Array:
    return jnp.where(counts == 0, 0, counts * (found["lse"] - found["picked"])).sum()


def merge(lse: jax.Array, axes: tuple[Hashable, ...]) -> jax.Array:
    peak = finite(jax.lax.pmax(jax.lax.stop_gradient(lse), axes))
    return peak + jnp.log(jax.lax.psum(jnp.exp(lse - peak), axes))


def finite(lse: jax.Array) -> jax.Array:
    """A bias may hide all of a shard."""
    return jnp.where(lse == -jnp.inf, 0, lse)


def _logits(arrays: Arrays, options: Options) -> jax.Array:
    x, formula = arrays["x"], "...d,vd->...v" if options.is_transposed else "...d,dv->...v"
    logits = options.scale * jnp.einsum(
        formula,
        x,
        arrays["weight"],
        precision=options.precision,
        preferred_element_type=wide_dtype(x),
    )
    if "bias" in arrays:
        logits += jax.lax.broadcast_to_rank(arrays["bias"].astype(logits.dtype), x.ndim)
    return options.softcap * jnp.tanh(logits / options.softcap) if options.softcap else logits


def _is_label(arrays: Arrays) -> jax.Array:
    labels = arrays["labels"][..., None]
    return labels == jax.lax.broadcast_to_rank(arrays["columns"], labels.ndim)
