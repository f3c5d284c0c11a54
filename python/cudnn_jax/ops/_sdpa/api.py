"""Attention's public functions."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from cudnn_jax._primitive import apply
from cudnn_jax._primitive.config import Implementation
from cudnn_jax._primitive.sharding import as_gradient_of
from cudnn_jax.ops import _arguments as check
from cudnn_jax.ops._sdpa import arguments
from cudnn_jax.ops._sdpa.op import SDPA


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SdpaGradients:
    """Each has the shape of its input, and is None where that input is absent."""

    query: jax.Array
    key: jax.Array
    value: jax.Array
    bias: jax.Array | None = None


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
    precision: jax.lax.PrecisionLike = None,
    implementation: Implementation | None = None,
    return_residual: bool = False,
    checkpoint_name: str = SDPA.name,
) -> Any:
    """Scaled dot-product attention, with the arguments of `jax.nn.dot_product_attention`.

        logits = scale * query @ key.T + bias        over the keys that the query sees
        out    = softmax(logits) @ value
        lse    = log(sum(exp(logits)))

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
      precision: of the matrix products, as in `jax.lax.dot_general`.
      implementation: "cudnn" or "xla" gives that one or raises `UnsupportedError`. None follows
        `cudnn_jax.config`, and by default picks the best that supports the call.
      return_residual: also return `lse`, which is differentiable.
      checkpoint_name: names `out` and `lse` for `jax.checkpoint_policies.save_only_these_names`.

    Returns:
      `out` `[B, T, N, V]`, and with `return_residual` also `lse` `[B, T, N]` in float32.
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
        precision=precision,
    )
    outputs = apply.forward(
        SDPA,
        call.inputs,
        call.options,
        implementation=implementation,
        return_residual=check.flag("return_residual", return_residual),
        checkpoint_name=check.string("checkpoint_name", checkpoint_name),
    )
    out = call.as_given(outputs["out"])
    return (out, call.as_given(outputs["lse"])) if return_residual else out


def sdpa_backward_jax(
    d_out: ArrayLike,
    out: ArrayLike,
    saved: ArrayLike,
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    d_saved: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    precision: jax.lax.PrecisionLike = None,
    implementation: Implementation | None = None,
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

    The other arguments are those that the forward pass was given.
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
        precision=precision,
    )
    dtype, rows = call.inputs["query"].dtype, jnp.shape(query)[:-1]
    like_out = (*rows, call.inputs["value"].shape[-1]), dtype, "the forward pass's output"
    like_lse = rows, jnp.promote_types(dtype, jnp.float32), "the forward pass's log-sum-exp"
    given = {
        "d_out": check.exactly("d_out", d_out, *like_out),
        "out": check.exactly("out", out, *like_out),
        "lse": check.exactly("saved", saved, *like_lse),
    }
    if d_saved is not None:
        given["d_lse"] = check.exactly("d_saved", d_saved, *like_lse)
    operands = call.inputs | {name: call.as_declared(x) for name, x in given.items()}
    gradients = apply.backward(SDPA, operands, call.options, implementation=implementation)

    d_query = call.as_given(gradients["query"])
    if call.query_factor is not None:
        d_query = as_gradient_of(jnp.asarray(query), arguments.scaled(d_query, call.query_factor))
    return SdpaGradients(
        query=d_query,
        key=call.as_given(gradients["key"]),
        value=call.as_given(gradients["value"]),
        bias=None if bias is None else gradients["bias"].reshape(jnp.shape(bias)),
    )
