"""Attention's public functions."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from cudnn_jax._primitive import apply
from cudnn_jax._primitive.config import Implementation
from cudnn_jax._primitive.declaration import Arrays
from cudnn_jax._primitive.sharding import as_gradient_of
from cudnn_jax.ops import _arguments as check
from cudnn_jax.ops._sdpa import arguments, fp8
from cudnn_jax.ops._sdpa.op import SDPA


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SdpaOutput:
    """The result where statistics are asked for. They have no gradient, and are None otherwise."""

    out: jax.Array
    max_logit: jax.Array | None = None
    amax: jax.Array | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SdpaGradients:
    """Each has the shape of its input, and is None where that input is absent."""

    query: jax.Array
    key: jax.Array
    value: jax.Array
    bias: jax.Array | None = None
    sinks: jax.Array | None = None
    amax: "SdpaGradients | None" = None
    """With `return_amax`, the largest magnitude of each FP8 gradient, before its scale."""


def sdpa_forward_jax(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    causal_alignment: Literal["top_left", "bottom_right"] = "top_left",
    query_segment_ids: ArrayLike | None = None,
    key_segment_ids: ArrayLike | None = None,
    padding_segment_id: int = -1,
    max_segments: int | None = None,
    dropout_rate: float = 0.0,
    dropout_key: jax.Array | None = None,
    softcap: float | None = None,
    alibi_slopes: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    score_mod: Callable[..., jax.Array] | None = None,
    query_scale: ArrayLike | None = None,
    key_scale: ArrayLike | None = None,
    value_scale: ArrayLike | None = None,
    out_scale: ArrayLike | None = None,
    precision: jax.lax.PrecisionLike = None,
    implementation: Implementation | None = None,
    return_residual: bool = False,
    return_max_logit: bool = False,
    return_amax: bool = False,
    checkpoint_name: str = SDPA.name,
) -> Any:
    """Scaled dot-product attention: the arguments of `jax.nn.dot_product_attention`, and more.

        scores = score_mod(softcap * tanh(scale * query @ key.T / softcap), ...)
        logits = scores - alibi_slopes * |i - j| + bias        over the keys j that query i sees
        lse    = log(sum(exp(logits)) + exp(sinks))
        out    = dropout(exp(logits - lse)) @ value

    A query that sees no key gives zeros, zero gradients and an `lse` of -inf.

    >>> q = k = v = jnp.ones((2, 128, 4, 64), jnp.bfloat16)
    >>> out, lse = ops.sdpa_forward_jax(q, k, v, is_causal=True, return_residual=True)
    >>> out.shape, lse.shape
    ((2, 128, 4, 64), (2, 128, 4))

    Args:
      query: `[B, T, N, H]`. All arrays may come without the batch dimension.
      key: `[B, S, K, H]`, where K divides N. Key head `i` serves the `i`-th run of N / K heads.
      value: `[B, S, K, V]`.
      bias: broadcasts to `[B, N, T, S]`. An entry at or below -2**23, or at its dtype's lowest
        value, hides its key.
      mask: booleans that broadcast to `[B, N, T, S]`; True where the query sees the key.
      scale: 1 / sqrt(H) by default. A traced scale is multiplied into the query.
      is_causal: query `i` sees keys up to `i`.
      query_seq_lengths: `[B]` integers. Later queries are padding: they see no key.
      key_value_seq_lengths: `[B]` integers. Later keys are padding. Padding may hold NaN, and
        lengths are clipped to the arrays.
      local_window_size: `(before, after)`, or one int for both: query `i` sees keys `i - before`
        to `i + after`.
      causal_alignment: with "bottom_right", a sequence's last query has the position `i` of its
        last key, as in decoding from a cache that holds `key_value_seq_lengths` keys.
      query_segment_ids: `[B, T]` integers. The tokens of a row that share an id are a sequence
        of their own, whose positions begin at 0.
      key_segment_ids: `[B, S]` integers; by default those of the queries.
      padding_segment_id: the id of padding.
      max_segments: a promise that no row has more segments, and that each segment's tokens are
        adjacent. It saves a wait for the host. On cuDNN, a row that breaks it has a NaN in
        every token.
      dropout_rate: the share of weights that are zeroed.
      dropout_key: a key from `jax.random.key`. Each implementation draws its own mask from it.
      softcap: bounds the scores to `(-softcap, softcap)`.
      alibi_slopes: broadcasts to `[B, N]`.
      sinks: broadcasts to `[B, N]`: the logit of one more key, whose value is zero.
      score_mod: `f(score, batch, head, i, j)`, a JAX function of five scalars that gives a new
        score. It hides a key as a bias does, and may close over arrays.
      query_scale, key_scale, value_scale, out_scale: for FP8 arrays, whose numbers are
        `stored * scale`: positive, and 1 by default.
        `out` has the dtype of `query`, and saturates.
      precision: of the matrix products, as in `jax.lax.dot_general`.
      implementation: "cudnn" or "xla" gives that one or raises `UnsupportedError`. None follows
        `cudnn_jax.config`, and by default picks the best that supports the call.
      return_residual: also return `lse`, which is differentiable.
      return_max_logit: also give each head's largest visible logit, `[N]`.
      return_amax: for FP8, also give the largest magnitude of `out`, before its scale.
      checkpoint_name: names `out` and `lse` for `jax.checkpoint_policies.save_only_these_names`.

    Returns:
      `out` `[B, T, N, V]`, and with `return_residual` also `lse` `[B, T, N]` in float32. With
      `return_max_logit` or `return_amax`, an `SdpaOutput` takes the place of `out`.
    """
    call = arguments.parse(
        query,
        key,
        value,
        bias,
        mask,
        scale=scale,
        is_causal=is_causal,
        query_seq_lengths=query_seq_lengths,
        key_value_seq_lengths=key_value_seq_lengths,
        local_window_size=local_window_size,
        causal_alignment=causal_alignment,
        query_segment_ids=query_segment_ids,
        key_segment_ids=key_segment_ids,
        padding_segment_id=padding_segment_id,
        max_segments=max_segments,
        dropout_rate=dropout_rate,
        dropout_key=dropout_key,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        score_mod=score_mod,
        query_scale=query_scale,
        key_scale=key_scale,
        value_scale=value_scale,
        out_scale=out_scale,
        precision=precision,
    )
    extras = {
        "lse": check.flag("return_residual", return_residual),
        "max_logit": check.flag("return_max_logit", return_max_logit),
        "amax": check.flag("return_amax", return_amax),
    }
    arguments.require_fp8("return_amax", return_amax, call.inputs["query"])
    outputs = apply.forward(
        call.op,
        call.inputs,
        call.options,
        implementation=implementation,
        checkpoint_name=check.string("checkpoint_name", checkpoint_name),
        extras=[name for name, is_wanted in extras.items() if is_wanted],
    )
    out: Any = call.as_given(outputs["out"])
    if return_max_logit:
        largest = jax.lax.stop_gradient(outputs["max_logit"]).max(0, initial=-jnp.inf)
        out = SdpaOutput(out, largest, outputs.get("amax"))
    elif return_amax:
        out = SdpaOutput(out, amax=outputs["amax"])
    return (out, call.as_given(outputs["lse"])) if return_residual else out


def sdpa_backward_jax(
    d_out: ArrayLike | SdpaOutput,
    out: ArrayLike | SdpaOutput,
    saved: ArrayLike,
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    d_saved: ArrayLike | None = None,
    d_out_scale: ArrayLike | None = None,
    d_query_scale: ArrayLike | None = None,
    d_key_scale: ArrayLike | None = None,
    d_value_scale: ArrayLike | None = None,
    return_amax: bool = False,
    implementation: Implementation | None = None,
    **options: Any,
) -> SdpaGradients:
    """The gradients of `sdpa_forward_jax`, equal to those from `jax.vjp`.

        weights  = exp(logits - saved)
        d_logits = weights * (d_out @ value.T - sum(d_out * out) + d_saved)

    `out` and `saved` may come from attention over more keys than are given here, as in ring
    attention; the results are then these keys' share. Under `jit`, a gradient that is not used
    is not computed.

    >>> q = k = v = jnp.ones((2, 128, 4, 64), jnp.bfloat16)
    >>> out, lse = ops.sdpa_forward_jax(q, k, v, return_residual=True)
    >>> ops.sdpa_backward_jax(jnp.ones_like(out), out, lse, q, k, v).key.shape
    (2, 128, 4, 64)

    Args:
      d_out: the cotangent of `out`.
      out: the forward pass's result.
      saved: its log-sum-exp.
      d_saved: the cotangent of `saved`, if it has one. On cuDNN this doubles the cost.
      d_out_scale, d_query_scale, d_key_scale, d_value_scale: for FP8, where `d_out` may have
        either FP8 dtype and the gradients have the same. Each is by default 1 over the scale of
        its array, which gives the gradients of the stored numbers, as `jax.vjp` does.
      return_amax: for FP8, also give `gradients.amax`.
      **options: those that the forward pass was given. With dropout, the implementation, the
        config and the sharding must be the forward pass's too, or the mask is another.
    """
    for only_forward in ("return_max_logit", "checkpoint_name"):
        options.pop(only_forward, None)
    call = arguments.parse(query, key, value, bias, mask, **options)
    d_out, out = (x.out if isinstance(x, SdpaOutput) else x for x in (d_out, out))
    given = call.checked_outputs(d_out, out, saved, d_saved)
    scales = {
        "query": d_query_scale,
        "key": d_key_scale,
        "value": d_value_scale,
        "out": d_out_scale,
    }
    operands = call.inputs | given | _gradient_scales(call, scales)
    arguments.require_fp8("return_amax", check.flag("return_amax", return_amax), operands["query"])
    wanted = {*fp8.INPUTS, "bias", "sinks", *(["gradient_scales"] if return_amax else [])}
    gradients = apply.backward(
        call.op, operands, call.options, implementation=implementation, wanted=wanted
    )

    d_query = call.as_given(gradients["query"])
    if call.query_factor is not None and not fp8.is_fp8(d_query):
        d_query = as_gradient_of(jnp.asarray(query), arguments.scaled(d_query, call.query_factor))
    sinks = options.get("sinks")
    return SdpaGradients(
        query=d_query,
        key=call.as_given(gradients["key"]),
        value=call.as_given(gradients["value"]),
        bias=None if bias is None else gradients["bias"].reshape(jnp.shape(bias)),
        sinks=None if sinks is None else _like(jnp.asarray(sinks), gradients["sinks"]),
        amax=_amaxes(call, gradients["gradient_scales"]) if return_amax else None,
    )


def _amaxes(call: arguments.Arguments, found: jax.Array) -> SdpaGradients:
    factor = 1 if call.query_factor is None else abs(call.query_factor)
    return SdpaGradients(found[0] * factor, found[1], found[2])


def _like(x: jax.Array, gradient: jax.Array) -> jax.Array:
    return gradient.reshape(x.shape).astype(x.dtype)


def _gradient_scales(call: arguments.Arguments, scales: dict[str, Any]) -> Arrays:
    query = call.inputs["query"]
    for name, x in scales.items():
        arguments.require_fp8(f"d_{name}_scale", x is not None, query)
    if not fp8.is_fp8(query):
        return {}
    chosen = fp8.gradient_scales(call.inputs)
    for name, x in scales.items():
        if x is not None:
            chosen[name] = check.scalar(f"d_{name}_scale", x)
    if call.query_factor is not None and scales["query"] is not None:
        chosen["query"] /= call.query_factor  # It is part of the query's scale by now.
    return {"gradient_scales": jnp.stack(list(chosen.values()))}
