"""What the linen and NNX attention functions share."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from cudnn_jax import ops
from cudnn_jax._primitive import config
from cudnn_jax._primitive.errors import fall_back, is_a_fallback
from cudnn_jax._primitive.explain import Choice, tell, types_of
from cudnn_jax.ops import _arguments as check


class Dropout(NamedTuple):
    rate: float
    key: jax.Array | None
    is_shared: bool
    """Flax's `broadcast_dropout`: one mask serves every sequence and head."""

    @classmethod
    def of(cls, rate: float, key: Any, is_shared: bool, deterministic: bool) -> "Dropout":
        if deterministic or not rate > 0:
            return cls(0.0, None, False)
        return cls(rate, check.prng_key("dropout_rng", key), is_shared)


def attend(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: Any,
    mask: Any,
    dropout: Dropout,
    **options: Any,
) -> jax.Array:
    """`sdpa_forward_jax` with Flax's numeric masks and dropout, and any batch dimensions."""
    if mask is not None:
        mask = check.array("mask", mask).astype(bool)
    if query.ndim <= 4:
        call: Callable[..., Any] = functools.partial(
            ops.sdpa_forward_jax, query, key, value, bias, **options
        )
        if dropout.rate and dropout.is_shared:
            return _with_shared_dropout(call, mask, dropout, (query.shape[-3], key.shape[-3]))
        return call(mask, dropout_rate=dropout.rate, dropout_key=dropout.key)

    for name, x in (("key", key), ("value", value)):
        if x.shape[:-3] != query.shape[:-3]:
            raise ValueError(
                f"{name} must have the batch dimensions of query {query.shape}, got {x.shape}"
            )
    logits = (*query.shape[:-3], query.shape[-2], query.shape[-3], key.shape[-3])

    def by_lane(name: str, x: Any) -> tuple[jax.Array | None, int | None]:
        if x is None:
            return None, None
        x = check.broadcastable(name, check.array(name, x), logits, "[..., heads, queries, keys]")
        return (x[0], None) if x.shape[0] == 1 else (_mapped_like(query, x), 0)

    (bias, bias_axis), (mask, mask_axis) = by_lane("bias", bias), by_lane("mask", mask)
    key, value = _mapped_like(query, key), _mapped_like(query, value)

    def lane(dropout_key: jax.Array | None, *arrays: Any) -> jax.Array:
        query, key, value, bias, mask = arrays
        return attend(query, key, value, bias, mask, dropout._replace(key=dropout_key), **options)

    if dropout.key is None or dropout.is_shared:
        keys, keys_axis = dropout.key, None
    else:
        keys, keys_axis = _mapped_like(query, jax.random.split(dropout.key, len(query))), 0
    axes = (keys_axis, 0, 0, 0, bias_axis, mask_axis)
    return jax.vmap(lane, axes)(keys, query, key, value, bias, mask)


def _with_shared_dropout(
    call: Callable[..., Any], mask: jax.Array | None, dropout: Dropout, shape: tuple[int, int]
) -> jax.Array:
    """cuDNN cannot share a mask, so this is attention over the kept keys, times their share."""
    assert dropout.key is not None
    _, lse = call(mask, return_residual=True)
    kept = jax.random.bernoulli(dropout.key, 1 - dropout.rate, shape)
    if mask is not None:
        kept = jnp.logical_and(
            *(jnp.expand_dims(x, range(max(mask.ndim, 2) - x.ndim)) for x in (kept, mask))
        )
    out, kept_lse = call(kept, return_residual=True)
    share = jnp.exp(kept_lse - jnp.where(lse == -jnp.inf, 0, lse)) / (1 - dropout.rate)
    return (out * share[..., None]).astype(out.dtype)


def _mapped_like(query: jax.Array, x: jax.Array) -> jax.Array:
    """On an Explicit mesh, vmap wants every mapped axis to be sharded alike."""
    wanted, own = (jax.typeof(each).sharding for each in (query, x))
    if wanted.spec[0] == own.spec[0]:
        return x
    mesh = wanted.mesh if wanted.spec[0] else own.mesh
    rest = [None if entry == wanted.spec[0] else entry for entry in own.spec[1:]]
    return jax.sharding.reshard(x, jax.NamedSharding(mesh, jax.P(wanted.spec[0], *rest)))


def needs_flax(
    query: jax.Array, implementation: config.Implementation | None, **features: bool
) -> bool:
    """Whether a feature in use needs Flax's own function. That counts as falling back."""
    used = [name for name, is_used in features.items() if is_used]
    if not used:
        return False
    settings, listed = config.current(implementation), ", ".join(used)
    if is_a_fallback(settings, on_gpu=jax.default_backend() == "gpu"):
        fall_back(settings, f"No kernel supports dot_product_attention with {listed}.")
    refusals = {"cudnn": f"it does not support {listed}"}
    operands = types_of({"query": query})
    tell(settings, Choice("dot_product_attention", "xla", operands, ("out",), refusals, None, ()))
    return True


def with_causal_mask(mask: Any, query: jax.Array, key: jax.Array) -> jax.Array:
    causal = jnp.tri(query.shape[-3], key.shape[-3], dtype=bool)
    causal = jnp.expand_dims(causal, range(query.ndim - 2))
    return causal if mask is None else jnp.where(mask, causal, False)
