"""From attention's public arguments to its declared inputs and frozen options."""

import dataclasses
import math
import operator
from typing import Any

import jax
import jax.numpy as jnp

from cudnn_jax._primitive import precision as precisions
from cudnn_jax._primitive.declaration import Arrays
from cudnn_jax.ops import _arguments as check
from cudnn_jax.ops._sdpa.options import Options, within

_DTYPES = ("bfloat16", "float16", "float32", "float64")
_LOGITS = "[batch, heads, queries, keys]"
_LONGEST = 2**30


@dataclasses.dataclass(frozen=True)
class Arguments:
    inputs: Arrays
    options: Options
    is_batched: bool
    query_factor: jax.Array | None
    """A traced scale. It is in `inputs["query"]` already, since options are static."""

    def as_given(self, x: jax.Array) -> jax.Array:
        return x if self.is_batched else x[0]

    def as_declared(self, x: jax.Array) -> jax.Array:
        return x if self.is_batched else x[None]


def parse(
    query: Any,
    key: Any,
    value: Any,
    bias: Any,
    mask: Any,
    *,
    scale: Any,
    is_causal: Any,
    query_seq_lengths: Any,
    key_value_seq_lengths: Any,
    local_window_size: Any,
    precision: Any,
) -> Arguments:
    inputs = {
        name: check.array(name, x) for name, x in (("query", query), ("key", key), ("value", value))
    }
    _check_heads(**inputs)
    is_batched = inputs["query"].ndim == 4
    if not is_batched:
        inputs = {name: x[None] for name, x in inputs.items()}
    batch, queries, heads, head_dim = inputs["query"].shape
    keys = inputs["key"].shape[1]

    logits = (batch, heads, queries, keys)
    if bias is not None:
        inputs["bias"] = check.broadcastable("bias", _bias(bias), logits, _LOGITS)
    if mask is not None:
        inputs["mask"] = check.broadcastable("mask", _mask(mask), logits, _LOGITS)
    if query_seq_lengths is not None:
        inputs["query_lengths"] = _lengths("query_seq_lengths", query_seq_lengths, batch)
    if key_value_seq_lengths is not None:
        inputs["key_lengths"] = _lengths("key_value_seq_lengths", key_value_seq_lengths, batch)

    static_scale, query_factor = _scale(scale, head_dim)
    if query_factor is not None:
        if "query_lengths" in inputs:  # NaN in the padding would reach the scale's gradient.
            inputs["query"] = jnp.where(
                within(inputs["query_lengths"], queries), inputs["query"], 0
            )
        inputs["query"] = scaled(inputs["query"], query_factor)
    before, after = _window(local_window_size)
    if check.flag("is_causal", is_causal):
        after = min(after or 0, 0)
    options = Options(
        static_scale, _limit(before, queries), _limit(after, keys), precisions.freeze(precision)
    )
    return Arguments(inputs, options, is_batched, query_factor)


def scaled(x: jax.Array, factor: jax.Array) -> jax.Array:
    wide = jnp.promote_types(x.dtype, jnp.float32)
    return (x.astype(wide) * factor.astype(wide)).astype(x.dtype)


def _check_heads(query: jax.Array, key: jax.Array, value: jax.Array) -> None:
    if query.ndim not in (3, 4):
        raise ValueError(
            "query must be [batch, length, heads, head_dim] or [length, heads, head_dim], "
            f"got shape {query.shape}. Use jax.vmap for further batch dimensions."
        )
    if query.dtype.name not in _DTYPES:
        raise TypeError(f"query must have one of the dtypes {_DTYPES}, got {query.dtype}")
    for name, x in (("key", key), ("value", value)):
        if x.dtype != query.dtype:
            raise TypeError(f"{name} must have the dtype of query, {query.dtype}, got {x.dtype}")
    if (
        key.ndim != query.ndim
        or key.shape[:-3] + key.shape[-1:] != query.shape[:-3] + query.shape[-1:]
    ):
        raise ValueError(
            f"key must have the rank, batch and head_dim of query {query.shape}, got {key.shape}"
        )
    if value.shape[:-1] != key.shape[:-1]:
        raise ValueError(
            f"value must have the batch, length and heads of key {key.shape}, got {value.shape}"
        )
    if key.shape[-2] == 0 or query.shape[-2] % key.shape[-2]:
        raise ValueError(
            f"key must have a number of heads that divides query's {query.shape[-2]}, "
            f"got {key.shape[-2]}"
        )


def _bias(bias: Any) -> jax.Array:
    bias = check.array("bias", bias)
    if bias.dtype.name in _DTYPES:
        return bias
    if jnp.issubdtype(bias.dtype, jnp.integer):
        return bias.astype(jnp.float32)
    raise TypeError(
        f"bias must be an integer or one of {_DTYPES}, got {bias.dtype}. Pass booleans as mask=."
    )


def _mask(mask: Any) -> jax.Array:
    mask = check.array("mask", mask)
    if mask.dtype != jnp.bool_:
        raise TypeError(
            f"mask must be boolean, got {mask.dtype}. Pass mask != 0 if it holds ones and zeros, "
            "or pass it as bias= if it is to be added to the logits."
        )
    return mask


def _lengths(name: str, lengths: Any, batch: int) -> jax.Array:
    lengths = check.array(name, lengths)
    if not jnp.issubdtype(lengths.dtype, jnp.integer):
        raise TypeError(f"{name} must hold integers, got {lengths.dtype}")
    if lengths.shape == () and batch == 1:
        lengths = lengths[None]
    if lengths.shape != (batch,):
        raise ValueError(f"{name} must have shape [batch] = {(batch,)}, got {lengths.shape}")
    if not jnp.can_cast(lengths.dtype, jnp.int32):
        lengths = jnp.clip(lengths, 0, _LONGEST)
    return lengths.astype(jnp.int32)


def _scale(scale: Any, head_dim: int) -> tuple[float, jax.Array | None]:
    if scale is None:
        return 1 / math.sqrt(head_dim or 1), None
    if isinstance(scale, jax.core.Tracer) and scale.shape == ():
        return 1.0, jnp.asarray(scale)
    if isinstance(scale, str | bytes) or getattr(scale, "shape", ()) != ():
        raise TypeError(f"scale must be a number, got {scale!r}")
    try:
        number = float(scale)
    except TypeError:
        raise TypeError(f"scale must be a number, got {scale!r}") from None
    if not math.isfinite(number):
        raise ValueError(f"scale must be finite, got {scale!r}")
    return number, None


def _window(size: Any) -> tuple[int | None, int | None]:
    if size is None:
        return None, None
    try:
        before, after = map(
            operator.index, size if isinstance(size, tuple | list) else (size, size)
        )
    except (TypeError, ValueError):
        raise TypeError(
            "local_window_size must be an int or a pair of ints (keys before, keys after), "
            f"known while tracing, got {size!r}"
        ) from None
    return max(before, -_LONGEST), max(after, -_LONGEST)


def _limit(reach: int | None, length: int) -> int | None:
    """Drops a limit that hides nothing, so that the call gets the plainer kernel."""
    if reach is None or (isinstance(length, int) and reach >= length - 1):
        return None
    return reach
