"""Flex attention's public functions."""

from collections.abc import Callable
from typing import Any

import jax
from jax.typing import ArrayLike

from cudnn_jax._primitive.config import Implementation
from cudnn_jax.ops import _arguments as check
from cudnn_jax.ops._bound import for_backward
from cudnn_jax.ops._flex_attention.intervals import LAYOUT, KeyIntervals, ends
from cudnn_jax.ops._sdpa import arguments, calls
from cudnn_jax.ops._sdpa.calls import SdpaGradients, SdpaOutput
from cudnn_jax.ops._sdpa.op import FLEX


def flex_attention_forward_jax(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    intervals: KeyIntervals,
    *,
    scale: ArrayLike | None = None,
    softcap: float | None = None,
    sinks: ArrayLike | None = None,
    score_mod: Callable[..., jax.Array] | None = None,
    dropout_rate: float = 0.0,
    dropout_key: jax.Array | None = None,
    precision: jax.lax.PrecisionLike = None,
    implementation: Implementation | None = None,
    return_residual: bool = False,
    return_max_logit: bool = False,
    checkpoint_name: str = FLEX.name,
) -> Any:
    """Attention in which each query sees a few intervals of keys, and pays only for those.

        out[i] = softmax(score_mod(scale * query[i] @ key[J].T)) @ value[J]
        J      = the keys j with start <= j < stop for any interval of query i

    A query that sees no key gives zeros, zero gradients and an `lse` of -inf.

    >>> q = k = v = jnp.ones((2, 256, 4, 64), jnp.bfloat16)
    >>> ids = jnp.arange(256) // 100
    >>> intervals = ops.KeyIntervals.causal(256) & ops.KeyIntervals.documents(ids)
    >>> ops.flex_attention_forward_jax(q, k, v, intervals).shape
    (2, 256, 4, 64)

    Args:
      query: `[B, T, N, H]`. All arrays may come without the batch dimension.
      key: `[B, S, K, H]`, where K divides N.
      value: `[B, S, K, V]`.
      intervals: they may be traced, so new ones compile nothing.
      score_mod: `f(score, batch, head, i, j)`, where `i` and `j` index the arrays.
      implementation: "triton" or "xla" gives that one or raises `UnsupportedError`.

    The other arguments, and the results, are those of `sdpa_forward_jax`.
    """
    call = _parse(
        query,
        key,
        value,
        intervals,
        scale=scale,
        softcap=softcap,
        sinks=sinks,
        score_mod=score_mod,
        dropout_rate=dropout_rate,
        dropout_key=dropout_key,
        precision=precision,
    )
    return calls.forward(call, implementation, checkpoint_name, return_residual, return_max_logit)


def flex_attention_backward_jax(
    d_out: ArrayLike | SdpaOutput,
    out: ArrayLike | SdpaOutput,
    saved: ArrayLike,
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    intervals: KeyIntervals,
    *,
    d_saved: ArrayLike | None = None,
    implementation: Implementation | None = None,
    **options: Any,
) -> SdpaGradients:
    """The gradients of `flex_attention_forward_jax`, as `sdpa_backward_jax` gives them.

    >>> q = k = v = jnp.ones((2, 256, 4, 64), jnp.bfloat16)
    >>> intervals = ops.KeyIntervals.causal(256)
    >>> out, lse = ops.flex_attention_forward_jax(q, k, v, intervals, return_residual=True)
    >>> ops.flex_attention_backward_jax(out, out, lse, q, k, v, intervals).key.shape
    (2, 256, 4, 64)
    """
    call = for_backward(_parse, query, key, value, intervals, **options)
    outputs = d_out, out, saved, d_saved
    return calls.backward(call, outputs, options | {"query": query}, implementation)


def _parse(query: Any, key: Any, value: Any, intervals: Any, **options: Any) -> arguments.Arguments:
    call = arguments.parse_sparse(FLEX, query, key, value, **options)
    if not isinstance(intervals, KeyIntervals):
        raise TypeError(
            f"intervals must be an ops.KeyIntervals, got {type(intervals).__name__}. "
            "A boolean mask goes to sdpa_forward_jax."
        )
    starts, stops = ends(intervals)
    batch, queries, heads, _ = call.inputs["query"].shape
    check.broadcastable("intervals", starts, (batch, heads, queries, starts.shape[3]), LAYOUT)
    return call.given({"starts": starts, "stops": stops})
