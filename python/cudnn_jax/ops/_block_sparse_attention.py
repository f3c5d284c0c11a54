"""Block-sparse attention's public functions."""

from collections.abc import Callable
from typing import Any

import jax
from jax.typing import ArrayLike

from cudnn_jax._primitive.config import Implementation
from cudnn_jax.ops import _arguments as check
from cudnn_jax.ops._bound import for_backward
from cudnn_jax.ops._sdpa import arguments, calls
from cudnn_jax.ops._sdpa.calls import SdpaGradients, SdpaOutput
from cudnn_jax.ops._sdpa.op import BLOCK_SPARSE

_BLOCK_SIZES = (64, 128)


def block_sparse_attention_forward_jax(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    block_indices: ArrayLike,
    block_counts: ArrayLike | None = None,
    *,
    block_size: int = 64,
    block_sizes: ArrayLike | None = None,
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
    checkpoint_name: str = BLOCK_SPARSE.name,
) -> Any:
    """Attention in which each block of queries sees a list of blocks of keys.

        out[i] = softmax(scale * query[i] @ key[J].T) @ value[J]
        J      = the keys j whose block j // block_size is in the list of block i // block_size

    A query that sees no key gives zeros, zero gradients and an `lse` of -inf.

    >>> q = k = v = jnp.ones((2, 256, 4, 64), jnp.bfloat16)
    >>> own_and_first = jnp.array([[0, -1], [1, 0], [2, 0], [3, 0]])
    >>> ops.block_sparse_attention_forward_jax(q, k, v, own_and_first).shape
    (2, 256, 4, 64)

    Args:
      query: `[B, T, N, H]`. All arrays may come without the batch dimension.
      key: `[B, S, K, H]`, where K divides N. The last block of either side may be short.
      value: `[B, S, K, V]`.
      block_indices: integers that broadcast to `[B, N, query blocks, slots]`, in any order. One
        that is out of range, such as -1, is skipped. One that is repeated counts once.
      block_counts: integers that broadcast to `[B, N, query blocks]`: how many of each list's
        first slots count. By default all do.
      block_size: 64 or 128, for queries and keys.
      block_sizes: integers that broadcast to `[B, N, key blocks]`: how many of each block's first
        keys are seen. The others must be finite, as behind a mask.
      score_mod: `f(score, batch, head, i, j)`, where `i` and `j` index the arrays. It is the way
        to a causal mask inside the blocks.
      implementation: "triton" or "xla" gives that one or raises `UnsupportedError`.

    The other arguments, and the results, are those of `sdpa_forward_jax`.
    """
    call = _parse(
        query,
        key,
        value,
        block_indices,
        block_counts,
        block_size=block_size,
        block_sizes=block_sizes,
        scale=scale,
        softcap=softcap,
        sinks=sinks,
        score_mod=score_mod,
        dropout_rate=dropout_rate,
        dropout_key=dropout_key,
        precision=precision,
    )
    return calls.forward(call, implementation, checkpoint_name, return_residual, return_max_logit)


def block_sparse_attention_backward_jax(
    d_out: ArrayLike | SdpaOutput,
    out: ArrayLike | SdpaOutput,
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
    """The gradients of `block_sparse_attention_forward_jax`, as `sdpa_backward_jax` gives them.

    >>> inputs = *[jnp.ones((2, 256, 4, 64), jnp.bfloat16)] * 3, jnp.arange(4)[:, None]
    >>> out, lse = ops.block_sparse_attention_forward_jax(*inputs, return_residual=True)
    >>> ops.block_sparse_attention_backward_jax(out, out, lse, *inputs).key.shape
    (2, 256, 4, 64)
    """
    call = for_backward(_parse, query, key, value, block_indices, block_counts, **options)
    outputs = d_out, out, saved, d_saved
    return calls.backward(call, outputs, options | {"query": query}, implementation)


def _parse(
    query: Any,
    key: Any,
    value: Any,
    block_indices: Any,
    block_counts: Any,
    *,
    block_size: Any = _BLOCK_SIZES[0],
    block_sizes: Any = None,
    **options: Any,
) -> arguments.Arguments:
    call = arguments.parse_sparse(BLOCK_SPARSE, query, key, value, **options)
    if (size := check.integer("block_size", block_size, -(2**31))) not in _BLOCK_SIZES:
        raise ValueError(f"block_size must be one of {_BLOCK_SIZES}, got {block_size!r}")
    batch, _, heads, _ = call.inputs["query"].shape
    rows, columns = (-(-call.inputs[name].shape[1] // size) for name in ("query", "key"))
    indices = check.indices("block_indices", block_indices)
    if indices.ndim < 2:
        raise ValueError(f"block_indices must end in [query blocks, slots], got {indices.shape}")
    inputs = {
        name: check.broadcastable(
            name, check.indices(name, x), (batch, heads, *sizes), f"[batch, heads, {words}]"
        )
        for name, x, sizes, words in (
            ("block_indices", indices, (rows, indices.shape[-1]), "query blocks, slots"),
            ("block_counts", block_counts, (rows,), "query blocks"),
            ("block_sizes", block_sizes, (columns,), "key blocks"),
        )
        if x is not None
    }
    return call.given(inputs, block_size=size)
