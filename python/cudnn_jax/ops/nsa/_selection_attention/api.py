"""The public functions of selection attention."""

from typing import Any

import jax
from jax.typing import ArrayLike

from cudnn_jax._primitive import precision as precisions
from cudnn_jax._primitive.config import Implementation
from cudnn_jax.ops import _arguments as check
from cudnn_jax.ops._bound import Bound, for_backward
from cudnn_jax.ops._sdpa.calls import SdpaGradients
from cudnn_jax.ops._sparse import sequences
from cudnn_jax.ops.nsa import _arguments
from cudnn_jax.ops.nsa._selection_attention.definition import Options
from cudnn_jax.ops.nsa._selection_attention.op import SELECTION


def selection_attention_forward_jax(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    block_indices: ArrayLike,
    block_counts: ArrayLike | None = None,
    *,
    block_size: int = 64,
    is_causal: bool = True,
    scale: float | None = None,
    query_offset: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    padding_segment_id: int = -1,
    precision: jax.lax.PrecisionLike = None,
    return_residual: bool = False,
    checkpoint_name: str = SELECTION.name,
    implementation: Implementation | None = None,
) -> Any:
    """Attention in which each query sees its own list of blocks, for each key head.

        out[t] = softmax(scale * query[t] @ key[J].T) @ value[J]
        J      = the tokens j <= t with j // block_size in block_indices[t]

    A query with no key gives zeros and zero gradients.

    >>> zeros, value = jnp.zeros((1, 4, 1, 1)), jnp.array([2.0, 4.0, 8.0, 6.0]).reshape(1, 4, 1, 1)
    >>> blocks = jnp.array([-1, 0, 1, 1]).reshape(1, 4, 1, 1)
    >>> attend = ops.nsa.selection_attention_forward_jax
    >>> attend(zeros, zeros, value, blocks, block_size=2).ravel().tolist()
    [0.0, 3.0, 8.0, 7.0]

    Args:
      query: `[B, T, N, D]`.
      key: `[B, S, K, D]`, where K divides N. Key head `i` serves the `i`-th run of N / K heads.
      value: `[B, S, K, V]`.
      block_indices: `[B, T, K, slots]`, counted from the start of the query's sequence, in any
        order. One out of range, such as -1, is skipped. One that is repeated counts once.
      block_counts: `[B, T, K]`: how many of each list's first slots count. By default all do.
      is_causal: if False, a query sees its blocks whole, up to the end of its sequence.
      scale: by default `D ** -0.5`.
      query_offset: a number or `[B]`, which may be traced: the position of the first query.
      segment_ids: `[B, T]`, in place of `query_offset`. A sequence is a run of equal ids, and sees
        only its own keys.
      padding_segment_id: tokens with this id see no key, and may hold NaN.
      return_residual: also return `saved`: the log-sum-exp `[B, T, N]`, in at least float32. It is
        differentiable, and -inf where there is no key.
      checkpoint_name: under which a remat policy may keep the results.
      implementation: "triton" or "xla" gives that one or raises `UnsupportedError`.

    Returns:
      `[B, T, N, V]`.
    """
    call = _parse(
        query,
        key,
        value,
        block_indices,
        block_counts,
        block_size=block_size,
        is_causal=is_causal,
        scale=scale,
        query_offset=query_offset,
        segment_ids=segment_ids,
        padding_segment_id=padding_segment_id,
        precision=precision,
    )
    outputs, saved = call.forward(implementation, checkpoint_name, return_residual)
    return (outputs["out"], saved["lse"]) if return_residual else outputs["out"]


def selection_attention_backward_jax(
    d_out: ArrayLike,
    out: ArrayLike,
    saved: ArrayLike,
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    block_indices: ArrayLike,
    block_counts: ArrayLike | None = None,
    *,
    d_saved: ArrayLike | None = None,
    implementation: Implementation | None = None,
    **options: Any,
) -> SdpaGradients:
    """The gradients of `selection_attention_forward_jax`, equal to `jax.vjp`'s.

    It takes that function's options. `d_saved` is the cotangent of the log-sum-exp.

    >>> inputs = *[jnp.ones((1, 2, 1, 1))] * 3, jnp.zeros((1, 2, 1, 1), int)
    >>> out, lse = ops.nsa.selection_attention_forward_jax(*inputs, return_residual=True)
    >>> gradients = ops.nsa.selection_attention_backward_jax(out, out, lse, *inputs)
    >>> gradients.value.ravel().round(2).tolist()
    [1.5, 0.5]
    """
    call = for_backward(_parse, query, key, value, block_indices, block_counts, **options)
    gradients: Any = call.backward(d_out, out, {"lse": saved}, implementation, d_saved)
    return SdpaGradients(**gradients)


def _parse(
    query: Any,
    key: Any,
    value: Any,
    block_indices: Any,
    block_counts: Any,
    *,
    block_size: Any = 64,
    is_causal: Any = True,
    scale: Any = None,
    query_offset: Any = None,
    segment_ids: Any = None,
    padding_segment_id: Any = -1,
    precision: Any = None,
) -> Bound:
    query, key, value = _arguments.heads(query, key, value)
    lists = *query.shape[:2], key.shape[2]
    indices, counts = check.indices("block_indices", block_indices), None
    if indices.shape[:-1] != lists:
        raise ValueError(
            f"block_indices must be [B, T, K, slots] with [B, T, K] = {list(lists)}, "
            f"got shape {indices.shape}"
        )
    if block_counts is not None:
        counts = check.indices("block_counts", block_counts)
        check.shaped("block_counts", counts, lists, "[B, T, K]")

    queries = sequences.parse(query.shape[:2], query_offset, segment_ids, padding_segment_id)
    starts, ends = queries.earlier_keys(key.shape[1])
    if not check.flag("is_causal", is_causal):
        ends = queries.last_keys(key.shape[1])
    inputs = {"query": query, "key": key, "value": value, "indices": indices, "counts": counts}
    block_size = check.integer("block_size", block_size, 1)
    if isinstance(keys := key.shape[1], int):  # A longer block holds no more keys.
        block_size = min(block_size, keys + 64 - keys % 64)
    options = Options(block_size, _arguments.scale(scale, query), precisions.freeze(precision))
    return Bound(SELECTION, inputs | {"starts": starts, "ends": ends}, options)
