"""What the linen and NNX attention functions and layers share."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from cudnn_jax import ops
from cudnn_jax._primitive.errors import UnsupportedError
from cudnn_jax.flax import _masks
from cudnn_jax.flax._hooks import inherited
from cudnn_jax.ops import _arguments as check

_PER_SEQUENCE = {
    "query_seq_lengths": 0,
    "key_value_seq_lengths": 0,
    "query_segment_ids": 1,
    "key_segment_ids": 1,
    "query_positions": 1,
    "key_positions": 1,
}
"""The options that have the batch dimensions, and how many more."""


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
    if returns := [name for name in options if name.startswith("return_")]:
        raise TypeError(f"{returns[0]} is for sdpa_forward_jax; Flax expects a single array")
    logits = (*query.shape[:-3], query.shape[-2], query.shape[-3], key.shape[-3])
    if isinstance(mask, _masks.Mask):
        options |= _masks.as_options(mask, logits, options)
        mask = options.pop("mask")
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

    def by_lane(name: str, x: Any) -> tuple[jax.Array | None, int | None]:
        if x is None:
            return None, None
        x = check.broadcastable(name, check.array(name, x), logits, "[..., heads, queries, keys]")
        return (x[0], None) if x.shape[0] == 1 else (_mapped_like(query, x), 0)

    (bias, bias_axis), (mask, mask_axis) = by_lane("bias", bias), by_lane("mask", mask)
    key, value = _mapped_like(query, key), _mapped_like(query, value)

    mapped = {}
    for name, rank in _PER_SEQUENCE.items():
        if (x := options.pop(name, None)) is not None:
            x = check.array(name, x)
            shape = query.shape[:-3] + x.shape[x.ndim - rank :]
            x = check.broadcastable(name, x, shape, "the batch")
            mapped[name] = _mapped_like(query, jnp.broadcast_to(x, shape))

    def lane(dropout_key: jax.Array | None, mapped: Any, *arrays: Any) -> jax.Array:
        query, key, value, bias, mask = arrays
        own = dropout._replace(key=dropout_key)
        return attend(query, key, value, bias, mask, own, **options, **mapped)

    if dropout.key is None or dropout.is_shared:
        keys, keys_axis = dropout.key, None
    else:
        keys, keys_axis = _mapped_like(query, jax.random.split(dropout.key, len(query))), 0
    axes = (keys_axis, 0, 0, 0, 0, bias_axis, mask_axis)
    return jax.vmap(lane, axes)(keys, mapped, query, key, value, bias, mask)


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


def mask_for_flax(mask: Any, query: Any, key: Any, is_causal: bool, options: Any) -> Any:
    """An array for Flax's own function, which knows none of our `options`."""
    if given := [name for name, value in options.items() if value is not None]:
        raise UnsupportedError(f"{given[0]} cannot be combined with what only Flax supports")
    array = None if mask is None else jnp.asarray(mask)
    if not is_causal or _masks.is_decoding(mask):
        return array
    causal = jnp.tri(query.shape[-3], key.shape[-3], dtype=bool)
    causal = jnp.expand_dims(causal, range(query.ndim - 2))
    return causal if array is None else jnp.where(array, causal, False)


def call_layer(
    method: Any, inputs: Any, mask: Any, options: dict[str, Any], **attributes: Any
) -> jax.Array:
    """Flax's call, with `mask` and our `options` led around it, to the layer's `attention_fn`."""
    layer = method.__self__
    own = {n: options.pop(n) for n in inspect.signature(method).parameters if n in options}
    if layer.implementation is not None:
        options = {"implementation": layer.implementation} | options

    @functools.wraps(layer.attention_fn)  # linen reads the signature.
    def attention_fn(*arrays: jax.Array, **given: Any) -> jax.Array:
        if "mask" in given:
            filled = given["mask"]
            given["mask"] = mask if filled is None else _masks.with_cache(mask, filled)
        elif mask is not None or layer.decode:
            raise TypeError("attention_fn must name `mask` in its signature, or linen drops it")
        if given.get("module") is not None:
            given["module"] = layer
        return layer.attention_fn(*arrays, **given | options)

    return inherited(method, attention_fn=attention_fn, **attributes)(*inputs, **own)
