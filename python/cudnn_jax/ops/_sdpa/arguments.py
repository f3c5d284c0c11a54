"""From attention's public arguments to its declared inputs and frozen options."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from cudnn_jax._primitive import precision as precisions
from cudnn_jax._primitive.declaration import Arrays, Op
from cudnn_jax._primitive.precision import wide_dtype
from cudnn_jax._runtime.step import FP8
from cudnn_jax.ops import _arguments as check
from cudnn_jax.ops._sdpa import dropout, fp8, positions
from cudnn_jax.ops._sdpa.checks import (
    check_heads,
    limit,
    per_head,
    scaled,
    split_scale,
    window,
)
from cudnn_jax.ops._sdpa.op import SDPA, with_terms
from cudnn_jax.ops._sdpa.options import Options
from cudnn_jax.ops._sdpa.positions import POSITION_LIMIT
from cudnn_jax.ops._sdpa.score_mod import trace

_LOGITS = "[batch, heads, queries, keys]"
_SPARSE_OPTIONS = {
    "scale",
    "softcap",
    "sinks",
    "score_mod",
    "dropout_rate",
    "dropout_key",
    "precision",
}


@dataclasses.dataclass(frozen=True)
class Arguments:
    inputs: Arrays
    options: Options
    is_batched: bool
    query_factor: jax.Array | None
    """A traced scale that is in `inputs["query"]` already, since options are static."""
    form: Op = SDPA

    @property
    def op(self) -> Op:
        terms = self.options.score_mod.terms if self.options.score_mod else ()
        return with_terms(self.form, *((name, self.inputs[name].ndim) for name in terms))

    def as_given(self, x: jax.Array) -> jax.Array:
        return x if self.is_batched else x[0]

    def as_declared(self, x: jax.Array) -> jax.Array:
        return x if self.is_batched else x[None]

    def given(self, inputs: Arrays, **options: Any) -> "Arguments":
        """With further inputs and options."""
        return dataclasses.replace(
            self, inputs=self.inputs | inputs, options=self.options.replace(**options)
        )

    def checked_outputs(self, d_out: Any, out: Any, saved: Any, d_saved: Any) -> Arrays:
        """What the backward pass takes beside the inputs."""
        query, d_out = self.inputs["query"], check.array("d_out", d_out)
        rows = query.shape[0 if self.is_batched else 1 : 3]
        shape, label = (*rows, self.inputs["value"].shape[-1]), "the forward pass's output"
        like_lse = rows, wide_dtype(query), "the forward pass's log-sum-exp"
        gradient_dtype = d_out.dtype if fp8.is_fp8(query) and fp8.is_fp8(d_out) else query.dtype
        given = {
            "d_out": check.exactly("d_out", d_out, shape, gradient_dtype, label),
            "out": check.exactly("out", out, shape, query.dtype, label),
            "lse": check.exactly("saved", saved, *like_lse),
        }
        if d_saved is not None:
            given["d_lse"] = check.exactly("d_saved", d_saved, *like_lse)
        return {name: self.as_declared(x) for name, x in given.items()}


def parse(
    query: Any,
    key: Any,
    value: Any,
    bias: Any = None,
    mask: Any = None,
    *,
    scale: Any = None,
    is_causal: Any = False,
    query_seq_lengths: Any = None,
    key_value_seq_lengths: Any = None,
    local_window_size: Any = None,
    causal_alignment: Any = "top_left",
    query_segment_ids: Any = None,
    key_segment_ids: Any = None,
    padding_segment_id: Any = -1,
    max_segments: Any = None,
    query_positions: Any = None,
    key_positions: Any = None,
    dropout_rate: Any = 0.0,
    dropout_key: Any = None,
    softcap: Any = None,
    alibi_slopes: Any = None,
    sinks: Any = None,
    score_mod: Any = None,
    query_scale: Any = None,
    key_scale: Any = None,
    value_scale: Any = None,
    out_scale: Any = None,
    precision: Any = None,
    **unknown: Any,
) -> Arguments:
    check.no_others(unknown)
    inputs = {
        name: check.array(name, x) for name, x in (("query", query), ("key", key), ("value", value))
    }
    check_heads(**inputs)
    is_batched = inputs["query"].ndim == 4
    if not is_batched:
        inputs = {name: x[None] for name, x in inputs.items()}
    batch, queries, heads, head_dim = inputs["query"].shape
    keys, wide = inputs["key"].shape[1], wide_dtype(inputs["query"])

    logits = (batch, heads, queries, keys)
    if bias is not None:
        inputs["bias"] = check.broadcastable("bias", _bias(bias), logits, _LOGITS)
    if mask is not None:
        inputs["mask"] = check.broadcastable("mask", _mask(mask), logits, _LOGITS)
    if query_seq_lengths is not None:
        inputs["query_lengths"] = _lengths("query_seq_lengths", query_seq_lengths, batch)
    if key_value_seq_lengths is not None:
        inputs["key_lengths"] = _lengths("key_value_seq_lengths", key_value_seq_lengths, batch)
    inputs |= _segments(query_segment_ids, key_segment_ids, batch, queries, keys)
    stored = {
        name: _per_token(name, check.indices(name, x), batch, length)
        for name, x, length in (
            ("query_positions", query_positions, queries),
            ("key_positions", key_positions, keys),
        )
        if x is not None
    }
    inputs |= stored
    for name, label, x in (("slopes", "alibi_slopes", alibi_slopes), ("sinks", "sinks", sinks)):
        if x is not None:
            inputs[name] = per_head(label, x, (batch, heads), "[batch, heads]", wide)
    inputs |= _fp8_scales(
        inputs["query"],
        query_scale=query_scale,
        key_scale=key_scale,
        value_scale=value_scale,
        out_scale=out_scale,
    )
    if rate := _dropout_rate(dropout_rate):
        inputs["seeds"] = dropout.seeds(check.prng_key("dropout_key", dropout_key), inputs["query"])
    traced_mod, terms = (None, {}) if score_mod is None else trace(score_mod, wide, batch, heads)

    alignment = check.one_of("causal_alignment", causal_alignment, ("top_left", "bottom_right"))
    bottom_right = alignment == "bottom_right"
    if bottom_right and stored:
        raise ValueError(f'causal_alignment must be "top_left" with {next(iter(stored))}')
    before, after = window(local_window_size, is_causal)
    reaches = (keys, queries) if bottom_right else (queries, keys)
    if stored:
        reaches = POSITION_LIMIT, POSITION_LIMIT
    static_scale, query_factor = split_scale(scale, head_dim)
    options = Options(
        static_scale,
        limit(before, reaches[0]),
        limit(after, reaches[1]),
        precisions.freeze(precision),
        bottom_right,
        softcap=None if softcap is None else check.positive("softcap", softcap),
        score_mod=traced_mod,
        dropout_rate=rate,
        padding_segment_id=check.padding_segment_id(padding_segment_id),
        max_segments=None
        if max_segments is None
        else check.integer("max_segments", max_segments, 1),
    )
    if query_factor is not None and "query_scale" in inputs:
        inputs["query_scale"] *= query_factor.astype(jnp.float32)
    elif query_factor is not None:  # NaN in the padding would reach the scale's gradient.
        inputs["query"] = scaled(positions.without_padding(inputs, options)["query"], query_factor)
    return Arguments(inputs | terms, options, is_batched, query_factor)


def parse_sparse(op: Op, query: Any, key: Any, value: Any, **options: Any) -> Arguments:
    """The sparse forms have masks of their own, and no FP8."""
    check.no_others(options.keys() - _SPARSE_OPTIONS)
    return dataclasses.replace(parse(check.real("query", query), key, value, **options), form=op)


def _bias(bias: Any) -> jax.Array:
    bias = check.array("bias", bias)
    if bias.dtype.name in check.REALS:
        return bias
    if jnp.issubdtype(bias.dtype, jnp.integer):
        return bias.astype(jnp.float32)
    raise TypeError(
        f"bias must be an integer or one of {check.REALS}, got {bias.dtype}. "
        "Pass booleans as mask=."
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
    lengths = check.indices(name, lengths)
    if lengths.shape == () and batch == 1:
        lengths = lengths[None]
    if lengths.shape != (batch,):
        raise ValueError(f"{name} must have shape [batch] = {(batch,)}, got {lengths.shape}")
    return lengths


def _segments(query_ids: Any, key_ids: Any, batch: int, queries: int, keys: int) -> Arrays:
    if query_ids is None and key_ids is None:
        return {}
    if query_ids is None or (key_ids is None and queries != keys):
        missing = "query" if query_ids is None else "key"
        raise ValueError(f"{missing}_segment_ids must be given too")
    segments = {}
    for side, ids, length in (
        ("query", query_ids, queries),
        ("key", query_ids if key_ids is None else key_ids, keys),
    ):
        name = f"{side}_segment_ids"
        segments[f"{side}_segments"] = _per_token(name, check.segment_ids(name, ids), batch, length)
    return segments


def _per_token(name: str, x: jax.Array, batch: int, length: int) -> jax.Array:
    if x.shape not in ((batch, length), (length,), (1, length)):
        raise ValueError(
            f"{name} must have shape [batch, length] = {(batch, length)}, got {x.shape}"
        )
    return jnp.broadcast_to(x, (batch, length))


def _fp8_scales(query: jax.Array, **scales: Any) -> Arrays:
    if fp8.is_fp8(query):
        return {name: check.scalar(name, 1.0 if x is None else x) for name, x in scales.items()}
    for name, x in scales.items():
        require_fp8(name, x is not None, query)
    return {}


def require_fp8(name: str, is_given: bool, query: jax.Array) -> None:
    if is_given and not fp8.is_fp8(query):
        raise TypeError(f"{name} must come with a query in one of {FP8}, got {query.dtype}")


def _dropout_rate(rate: Any) -> float:
    if not 0 <= (number := check.number("dropout_rate", rate)) < 1:
        raise ValueError(f"dropout_rate must be at least 0 and less than 1, got {rate!r}")
    return number
