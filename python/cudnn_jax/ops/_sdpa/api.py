"""Attention's public functions."""

from collections.abc import Callable
from typing import Any, Literal

import jax
from jax.typing import ArrayLike

from cudnn_jax._primitive.config import Implementation
from cudnn_jax.ops._bound import for_backward
from cudnn_jax.ops._sdpa import arguments, calls
from cudnn_jax.ops._sdpa.calls import SdpaGradients, SdpaOutput
from cudnn_jax.ops._sdpa.op import SDPA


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
    query_positions: ArrayLike | None = None,
    key_positions: ArrayLike | None = None,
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
      query_positions: `[B, T]` integers that stand for `i` in causal masks, windows, ALiBi and
        `score_mod`, in any order. One that is negative, or 2**30 or more, marks padding.
      key_positions: `[B, S]` integers that stand for `j` in the same way.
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
      implementation: "cudnn", "triton" or "xla" gives that one or raises `UnsupportedError`.
        None follows `cudnn_jax.config`, and by default picks the best that supports the call.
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
        query_positions=query_positions,
        key_positions=key_positions,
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
    return calls.forward(
        call, implementation, checkpoint_name, return_residual, return_max_logit, return_amax
    )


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
    call = for_backward(arguments.parse, query, key, value, bias, mask, **options)
    scales = {
        "query": d_query_scale,
        "key": d_key_scale,
        "value": d_value_scale,
        "out": d_out_scale,
    }
    outputs, originals = (d_out, out, saved, d_saved), options | {"query": query, "bias": bias}
    return calls.backward(call, outputs, originals, implementation, scales, return_amax)
