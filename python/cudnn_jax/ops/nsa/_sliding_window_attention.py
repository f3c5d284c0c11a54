"""The window of recent tokens. It is `sdpa`, with the family's way to place queries."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from cudnn_jax._primitive.config import Implementation
from cudnn_jax.ops._bound import for_backward
from cudnn_jax.ops._sdpa.api import sdpa_backward_jax, sdpa_forward_jax
from cudnn_jax.ops._sdpa.calls import SdpaGradients
from cudnn_jax.ops._sdpa.positions import POSITION_LIMIT
from cudnn_jax.ops._sparse import sequences
from cudnn_jax.ops.nsa import _arguments


def sliding_window_attention_forward_jax(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    local_window_size: int | tuple[int, int] = (511, 0),
    is_causal: bool = True,
    scale: float | None = None,
    query_offset: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    padding_segment_id: int = -1,
    precision: jax.lax.PrecisionLike = None,
    return_residual: bool = False,
    checkpoint_name: str = "sliding_window_attention",
    implementation: Implementation | None = None,
) -> Any:
    """Attention over each query's neighbours.

        out[t] = softmax(scale * query[t] @ key[J].T) @ value[J],  J = t - before, ..., t + after

    >>> zeros, value = jnp.zeros((1, 3, 1, 1)), jnp.array([2.0, 4.0, 8.0]).reshape(1, 3, 1, 1)
    >>> attend = ops.nsa.sliding_window_attention_forward_jax
    >>> attend(zeros, zeros, value, local_window_size=(1, 0)).ravel().tolist()
    [2.0, 3.0, 6.0]

    Args:
      local_window_size: `(before, after)`, or one int for both. The default holds 512 tokens.
      is_causal: hides the keys after the query.
      implementation: "cudnn", "triton" or "xla" gives that one or raises `UnsupportedError`.
        cuDNN takes no `query_offset`.

    The other arguments, and the results, are those of `selection_attention_forward_jax`.
    """
    arguments = _parse(
        query,
        key,
        value,
        local_window_size=local_window_size,
        is_causal=is_causal,
        scale=scale,
        query_offset=query_offset,
        segment_ids=segment_ids,
        padding_segment_id=padding_segment_id,
        precision=precision,
    )
    return sdpa_forward_jax(
        **arguments,
        return_residual=return_residual,
        checkpoint_name=checkpoint_name,
        implementation=implementation,
    )


def sliding_window_attention_backward_jax(
    d_out: ArrayLike,
    out: ArrayLike,
    saved: ArrayLike,
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    d_saved: ArrayLike | None = None,
    implementation: Implementation | None = None,
    **options: Any,
) -> SdpaGradients:
    """The gradients of `sliding_window_attention_forward_jax`, equal to `jax.vjp`'s.

    It takes that function's options. `d_saved` is the cotangent of the log-sum-exp.

    >>> inputs = [jnp.ones((1, 2, 1, 1))] * 3
    >>> out, lse = ops.nsa.sliding_window_attention_forward_jax(*inputs, return_residual=True)
    >>> gradients = ops.nsa.sliding_window_attention_backward_jax(out, out, lse, *inputs)
    >>> gradients.value.ravel().round(2).tolist()
    [1.5, 0.5]
    """
    arguments = for_backward(_parse, query, key, value, **options)
    return sdpa_backward_jax(
        d_out, out, saved, **arguments, d_saved=d_saved, implementation=implementation
    )


def _parse(
    query: Any,
    key: Any,
    value: Any,
    *,
    local_window_size: Any = (511, 0),
    is_causal: Any = True,
    scale: Any = None,
    query_offset: Any = None,
    segment_ids: Any = None,
    padding_segment_id: Any = -1,
    precision: Any = None,
) -> dict[str, Any]:
    query, key, value = _arguments.heads(query, key, value)
    queries = sequences.parse(query.shape[:2], query_offset, segment_ids, padding_segment_id)
    arguments = {
        "query": query,
        "key": key,
        "value": value,
        "local_window_size": local_window_size,
        "is_causal": is_causal,
        "scale": _arguments.scale(scale, query),
        "precision": precision,
    }
    if queries.positions is not None:  # sdpa would join the runs of an id that comes back.
        starts, ends = queries.earlier_keys(key.shape[1])
        arguments["query_segment_ids"] = jnp.where(starts < ends, starts, -1)
    elif queries.offsets is not None:
        arguments["query_positions"] = jnp.minimum(queries.offsets, POSITION_LIMIT) + queries.tokens
    return arguments
