"""The public functions of sparse attention."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from cudnn_jax._primitive import precision as precisions
from cudnn_jax._primitive.config import Implementation
from cudnn_jax._primitive.results import result
from cudnn_jax.ops import _arguments as check
from cudnn_jax.ops._bound import Bound, for_backward, parsed
from cudnn_jax.ops.dsa import _arguments
from cudnn_jax.ops.dsa._sparse_attention.definition import Options
from cudnn_jax.ops.dsa._sparse_attention.op import ATTENTION, WEIGHTS


@result
class SparseAttentionGradients:
    query: jax.Array
    key_value: jax.Array
    sinks: jax.Array | None = None


def sparse_attention_forward_jax(
    query: ArrayLike,
    key_value: ArrayLike,
    indices: ArrayLike,
    counts: ArrayLike | None = None,
    *,
    value_dim: int | None = None,
    scale: float | None = None,
    sinks: ArrayLike | None = None,
    precision: jax.lax.PrecisionLike = None,
    return_residual: bool = False,
    checkpoint_name: str = ATTENTION.name,
    implementation: Implementation | None = None,
) -> Any:
    """Attention in which all heads of a query see one list of keys, which are also the values.

        keys   = key_value[indices[t]]
        out[t] = softmax(scale * query[t] @ keys.T) @ keys[:, :value_dim]

    No causal mask is added. A query with no key gives zeros and zero gradients.

    >>> query, key_value = jnp.zeros((1, 2, 1, 1)), jnp.array([[[1.0], [2.0], [4.0]]])
    >>> indices = jnp.array([[[0, 2], [-1, -1]]])
    >>> ops.dsa.sparse_attention_forward_jax(query, key_value, indices).ravel().tolist()
    [2.5, 0.0]

    Args:
      query: `[B, T, H, D]`.
      key_value: `[B, S, D]`, of the dtype of `query`.
      indices: `[B, T, K]`, in any order. One out of range, such as -1, is skipped. One that is
        repeated counts each time.
      counts: `[B, T]`: how many of each list's first slots count. By default all do.
      value_dim: by default `D`. DeepSeek-V3.2's is 512 of 576.
      scale: by default `D ** -0.5`.
      sinks: `[H]`: the logit of one more key, whose value is zero. It is not scaled.
      return_residual: also return `saved`: the log-sum-exp `[B, T, H]`, with the sinks, in at least
        float32. It is differentiable, and -inf where there is neither key nor sink.
      checkpoint_name: under which a remat policy may keep the results.
      implementation: "triton" or "xla" gives that one or raises `UnsupportedError`.

    Returns:
      `[B, T, H, value_dim]`.
    """
    options = {"value_dim": value_dim, "scale": scale, "sinks": sinks, "precision": precision}
    call = _parse(query, key_value, indices, counts, **options)
    outputs, saved = call.forward(implementation, checkpoint_name, return_residual)
    return (outputs["out"], saved["lse"]) if return_residual else outputs["out"]


def sparse_attention_backward_jax(
    d_out: ArrayLike,
    out: ArrayLike,
    saved: ArrayLike,
    query: ArrayLike,
    key_value: ArrayLike,
    indices: ArrayLike,
    counts: ArrayLike | None = None,
    *,
    d_saved: ArrayLike | None = None,
    implementation: Implementation | None = None,
    **options: Any,
) -> SparseAttentionGradients:
    """The gradients of `sparse_attention_forward_jax`, equal to `jax.vjp`'s. It takes its options.

    `d_saved` is the cotangent of the log-sum-exp.

    >>> inputs = jnp.zeros((1, 1, 1, 1)), jnp.ones((1, 3, 1)), jnp.array([[[0, 2]]])
    >>> out, lse = ops.dsa.sparse_attention_forward_jax(*inputs, return_residual=True)
    >>> ops.dsa.sparse_attention_backward_jax(out, out, lse, *inputs).key_value.ravel().tolist()
    [0.5, 0.0, 0.5]
    """
    call = for_backward(_parse, query, key_value, indices, counts, **options)
    gradients = call.backward(d_out, out, {"lse": saved}, implementation, d_lse=d_saved)
    return SparseAttentionGradients(**gradients)


def sparse_attention_weights_forward_jax(
    query: ArrayLike,
    key_value: ArrayLike,
    indices: ArrayLike,
    counts: ArrayLike | None = None,
    *,
    lse: ArrayLike,
    implementation: Implementation | None = None,
    **options: Any,
) -> jax.Array:
    """The weight that `sparse_attention_forward_jax` gave each slot, summed over the heads.

    It takes that function's arguments and its `lse`, and gives `[B, T, K]` in at least float32.
    This is the target of `indexer_loss_forward_jax`, so it stops gradients.

    >>> inputs = jnp.zeros((1, 1, 2, 1)), jnp.ones((1, 3, 1)), jnp.array([[[0, -1, 2]]])
    >>> _, lse = ops.dsa.sparse_attention_forward_jax(*inputs, return_residual=True)
    >>> ops.dsa.sparse_attention_weights_forward_jax(*inputs, lse=lse).tolist()
    [[[1.0, 0.0, 1.0]]]
    """
    attention = parsed(_parse, query, key_value, indices, counts, **options)
    inputs: Any = {name: x for name, x in attention.inputs.items() if name != "sinks"}
    like = inputs["query"].shape[:3], precisions.wide_dtype(inputs["query"]), "the forward pass's"
    inputs["lse"] = check.exactly("lse", lse, *like)
    call = Bound(WEIGHTS, jax.lax.stop_gradient(inputs), attention.options)
    return call.outputs(implementation, WEIGHTS.name)["out"]


def _parse(
    query: Any,
    key_value: Any,
    indices: Any,
    counts: Any,
    *,
    value_dim: Any = None,
    scale: Any = None,
    sinks: Any = None,
    precision: Any = None,
) -> Bound:
    query, key_value = _arguments.query_and_keys(query, key_value, "key_value")
    batch, length, heads, width = query.shape
    indices = _arguments.lists(indices, query)
    if counts is not None:
        counts = check.indices("counts", counts)
        check.shaped("counts", counts, (batch, length), "query's [B, T]")
        slots = jnp.arange(indices.shape[2], dtype=jnp.int32)[None, None]
        indices = jnp.where(slots < counts[..., None], indices, -1)
    if sinks is not None:
        sinks = check.real("sinks", sinks)
        check.shaped("sinks", sinks, [heads], "query's heads")
    value_dim = check.integer("value_dim", width if value_dim is None else value_dim, 1)
    if value_dim > width:
        raise ValueError(f"value_dim must be at most D = {width}, got {value_dim}")
    scale = width**-0.5 if scale is None else check.number("scale", scale)
    inputs = {"query": query, "key_value": key_value, "indices": indices, "sinks": sinks}
    return Bound(ATTENTION, inputs, Options(value_dim, scale, precisions.freeze(precision)))
