"""The indexer's public functions."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from cudnn_jax._primitive import precision as precisions
from cudnn_jax._primitive.config import Implementation
from cudnn_jax._primitive.results import result
from cudnn_jax.ops import _arguments as check
from cudnn_jax.ops._bound import Bound, for_backward, parsed
from cudnn_jax.ops._sparse import sequences
from cudnn_jax.ops.dsa import _arguments
from cudnn_jax.ops.dsa._indexer import op
from cudnn_jax.ops.dsa._indexer.definition import Options
from cudnn_jax.ops.dsa._top_k.api import TieBreak, parse_options


@result
class IndexerGradients:
    query: jax.Array
    key: jax.Array
    weights: jax.Array


def indexer_forward_jax(
    query: ArrayLike,
    key: ArrayLike,
    weights: ArrayLike,
    indices: ArrayLike | None = None,
    *,
    scale: float = 1.0,
    ratio: int = 1,
    query_offset: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    padding_segment_id: int = -1,
    precision: jax.lax.PrecisionLike = None,
    return_residual: bool = False,
    checkpoint_name: str = op.DENSE.name,
    implementation: Implementation | None = None,
) -> Any:
    """DeepSeek's lightning indexer: a causal score of each key for each query.

        out[t, s] = scale * sum over h of weights[t, h] * relu(query[t, h] @ key[s])

    It is -inf unless `s < (query_offset + t + 1) // ratio`.

    >>> query, key, weights = jnp.ones((1, 2, 3, 1)), jnp.ones((1, 2, 1)), jnp.ones((1, 2, 3))
    >>> ops.dsa.indexer_forward_jax(query, key, weights).tolist()
    [[[3.0, -inf], [3.0, 3.0]]]

    Args:
      query: `[B, T, H, D]`.
      key: `[B, S, D]`, of the dtype of `query`. For the gradients, hidden keys must be finite too.
      weights: `[B, T, H]`.
      indices: `[B, T, K]`. Only these keys are scored. One out of range, such as -1, gives -inf.
      ratio: the tokens that a key stands for: the compressor's `R`.
      query_offset: a number or `[B]`, which may be traced: the position of the first query.
      segment_ids: `[B, T]`, in place of `query_offset`. A sequence is a run of equal ids, and sees
        only its own keys. These lie where the compressor puts them, so `S` is `T // ratio`.
      padding_segment_id: tokens with this id see no key, and may hold NaN.
      return_residual: also return `saved`, for `indexer_backward_jax`.
      checkpoint_name: under which a remat policy may keep the result.
      implementation: "triton" or "xla" gives that one or raises `UnsupportedError`.

    Returns:
      `[B, T, S]`, or with `indices` `[B, T, K]`, in at least float32.
    """
    call = _parse(
        query,
        key,
        weights,
        indices,
        scale=scale,
        ratio=ratio,
        query_offset=query_offset,
        segment_ids=segment_ids,
        padding_segment_id=padding_segment_id,
        precision=precision,
    )
    outputs, saved = call.forward(implementation, checkpoint_name, return_residual)
    return (outputs["out"], saved) if return_residual else outputs["out"]


def indexer_backward_jax(
    d_out: ArrayLike,
    out: ArrayLike,
    saved: Any,
    query: ArrayLike,
    key: ArrayLike,
    weights: ArrayLike,
    indices: ArrayLike | None = None,
    *,
    implementation: Implementation | None = None,
    **options: Any,
) -> IndexerGradients:
    """The gradients of `indexer_forward_jax`, equal to `jax.vjp`'s. It takes its options.

    The cotangent of a hidden key's score is ignored.

    >>> inputs = jnp.ones((1, 2, 1, 1)), jnp.ones((1, 2, 1)), jnp.ones((1, 2, 1))
    >>> out, saved = ops.dsa.indexer_forward_jax(*inputs, return_residual=True)
    >>> ops.dsa.indexer_backward_jax(out, out, saved, *inputs).key.ravel().tolist()
    [2.0, 1.0]
    """
    call = for_backward(_parse, query, key, weights, indices, **options)
    return IndexerGradients(**call.backward(d_out, out, saved, implementation))


def indexer_top_k_forward_jax(
    query: ArrayLike,
    key: ArrayLike,
    weights: ArrayLike,
    k: int,
    *,
    tie_break: TieBreak = "first",
    implementation: Implementation | None = None,
    **options: Any,
) -> jax.Array:
    """`top_k_forward_jax` of `indexer_forward_jax`, which holds the scores of few queries at once.

    It takes the indexer's options, and gives `[B, T, k]` in int32. For their scores, and to train
    the indexer, pass them to `indexer_forward_jax` as `indices`.

    >>> query, key = jnp.ones((1, 3, 1, 1)), jnp.array([[[2.0], [1.0], [3.0]]])
    >>> ops.dsa.indexer_top_k_forward_jax(query, key, jnp.ones((1, 3, 1)), 2).tolist()
    [[[0, -1], [0, 1], [0, 2]]]
    """
    scoring = parsed(_parse, query, key, weights, None, **options)
    both = scoring.options, parse_options(k, tie_break)
    call = Bound(op.TOP_K, jax.lax.stop_gradient(scoring.inputs), both)
    return call.outputs(implementation, op.TOP_K.name)["indices"]


def _parse(
    query: Any,
    key: Any,
    weights: Any,
    indices: Any,
    *,
    scale: Any = 1.0,
    ratio: Any = 1,
    query_offset: Any = None,
    segment_ids: Any = None,
    padding_segment_id: Any = -1,
    precision: Any = None,
) -> Bound:
    query, key = _arguments.query_and_keys(query, key, "key")
    weights = check.real("weights", weights)
    check.shaped("weights", weights, query.shape[:3], "query's [B, T, H]")
    indices = None if indices is None else _arguments.lists(indices, query)

    ratio = sequences.tokens("ratio", ratio)
    queries = sequences.parse(query.shape[:2], query_offset, segment_ids, padding_segment_id)
    starts, ends = queries.earlier_keys(key.shape[1], ratio)
    if queries.positions is not None:
        is_padding = queries.positions[..., None] < 0
        query, weights = (
            jnp.where(is_padding[..., None], 0, query),
            jnp.where(is_padding, 0, weights),
        )
        key = jnp.where(is_padding, 0, key) if ratio == 1 else key
    inputs = {"query": query, "key": key, "weights": weights, "starts": starts, "ends": ends}
    options = Options(check.number("scale", scale), precisions.freeze(precision))
    return Bound(op.DENSE if indices is None else op.LISTED, inputs | {"indices": indices}, options)
