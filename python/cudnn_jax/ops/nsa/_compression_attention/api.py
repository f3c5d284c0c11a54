"""The public functions of compression attention."""

from typing import Any

import jax
from jax.typing import ArrayLike

from cudnn_jax._primitive import precision as precisions
from cudnn_jax._primitive.config import Implementation
from cudnn_jax.ops._bound import Bound, for_backward
from cudnn_jax.ops._sdpa.calls import SdpaGradients
from cudnn_jax.ops._sdpa.options import Options as SdpaOptions
from cudnn_jax.ops._sparse import sequences
from cudnn_jax.ops.nsa import _arguments
from cudnn_jax.ops.nsa._compression_attention.definition import Options
from cudnn_jax.ops.nsa._compression_attention.op import COMPRESSION


def compression_attention_forward_jax(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    ratio: int,
    scale: float | None = None,
    query_offset: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    padding_segment_id: int = -1,
    precision: jax.lax.PrecisionLike = None,
    return_residual: bool = False,
    checkpoint_name: str = COMPRESSION.name,
    implementation: Implementation | None = None,
) -> Any:
    """Causal attention over keys that each stand for `ratio` tokens.

        out[t] = softmax(scale * query[t] @ key[:n].T) @ value[:n],  n = (t + 1) // ratio

    So key `j` may be made of any tokens before `(j + 1) * ratio`. The first `ratio - 1` queries
    see none, and give zeros.

    >>> query, key = jnp.zeros((1, 4, 1, 1)), jnp.array([2.0, 4.0]).reshape(1, 2, 1, 1)
    >>> ops.nsa.compression_attention_forward_jax(query, key, key, ratio=2).ravel().tolist()
    [0.0, 2.0, 2.0, 3.0]

    Args:
      query: `[B, T, N, D]`.
      key: `[B, S, K, D]`, where K divides N. With `segment_ids`, `S` is `T // ratio`, and a
        sequence that begins at token `t` has its keys from `t // ratio` on.
      value: `[B, S, K, V]`.
      ratio: it has no default, since a wrong guess from the shapes could show a query its future.
      return_residual: also return the log-sum-exp, which `top_k_reduction_forward_jax` takes.
      implementation: "cudnn", "triton" or "xla" gives that one or raises `UnsupportedError`.
        cuDNN takes neither `query_offset` nor `segment_ids`.

    The other arguments, and the results, are those of `selection_attention_forward_jax`.
    """
    call = _parse(
        query,
        key,
        value,
        ratio=ratio,
        scale=scale,
        query_offset=query_offset,
        segment_ids=segment_ids,
        padding_segment_id=padding_segment_id,
        precision=precision,
    )
    outputs, saved = call.forward(implementation, checkpoint_name, return_residual)
    return (outputs["out"], saved["lse"]) if return_residual else outputs["out"]


def compression_attention_backward_jax(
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
    """The gradients of `compression_attention_forward_jax`, equal to `jax.vjp`'s.

    It takes that function's options. `d_saved` is the cotangent of the log-sum-exp.

    >>> inputs = jnp.zeros((1, 4, 1, 1)), jnp.ones((1, 2, 1, 1)), jnp.ones((1, 2, 1, 1))
    >>> attend = ops.nsa.compression_attention_forward_jax
    >>> out, lse = attend(*inputs, ratio=2, return_residual=True)
    >>> gradients = ops.nsa.compression_attention_backward_jax(out, out, lse, *inputs, ratio=2)
    >>> gradients.value.ravel().tolist()
    [2.5, 0.5]
    """
    call = for_backward(_parse, query, key, value, **options)
    gradients: Any = call.backward(d_out, out, {"lse": saved}, implementation, d_saved)
    return SdpaGradients(**gradients)


def _parse(
    query: Any,
    key: Any,
    value: Any,
    *,
    ratio: Any,
    scale: Any = None,
    query_offset: Any = None,
    segment_ids: Any = None,
    padding_segment_id: Any = -1,
    precision: Any = None,
) -> Bound:
    query, key, value = _arguments.heads(query, key, value)
    queries = sequences.parse(query.shape[:2], query_offset, segment_ids, padding_segment_id)
    ratio = _arguments.ratio(ratio, queries, key.shape[1])
    starts, ends = queries.earlier_keys(key.shape[1], ratio)
    inputs = {"query": query, "key": key, "value": value, "starts": starts, "ends": ends}
    options = Options(
        SdpaOptions(_arguments.scale(scale, query), None, None, precisions.freeze(precision)),
        ratio,
        length=query.shape[1] if query_offset is None and segment_ids is None else None,
        is_packed=segment_ids is not None,
    )
    return Bound(COMPRESSION, inputs, options)
