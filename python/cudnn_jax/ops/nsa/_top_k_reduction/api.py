"""The public function of the top-k reduction."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from cudnn_jax._primitive import precision as precisions
from cudnn_jax._primitive.config import Implementation
from cudnn_jax._primitive.sharding import explicit_sharding, shard_size
from cudnn_jax.ops import _arguments as check
from cudnn_jax.ops._bound import Bound
from cudnn_jax.ops._sparse import sequences
from cudnn_jax.ops._sparse.top_k.definition import TopK
from cudnn_jax.ops.nsa import _arguments
from cudnn_jax.ops.nsa._top_k_reduction.definition import Options
from cudnn_jax.ops.nsa._top_k_reduction.op import REDUCTION


def top_k_reduction_forward_jax(
    query: ArrayLike,
    key: ArrayLike,
    lse: ArrayLike,
    k: int = 16,
    *,
    ratio: int,
    block_size: int = 64,
    first_blocks: int = 1,
    last_blocks: int = 2,
    scale: float | None = None,
    query_offset: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    padding_segment_id: int = -1,
    precision: jax.lax.PrecisionLike = None,
    return_values: bool = False,
    implementation: Implementation | None = None,
) -> Any:
    """For each query and key head, the `k` blocks of tokens that got the most attention.

        score[t, b] = sum of exp(scale * query[t, h] @ key[j] - lse[t, h])

    The sum is over the query heads `h` of the key head, and the compressed keys `j` of block `b`.
    These blocks always win: the sequence's `first_blocks`, the `last_blocks` that are complete at
    token `t`, and the incomplete one that holds `t`. Later ones never do. Ties go to the earlier
    block. No gradient passes through.

    >>> query, lse = jnp.ones((1, 5, 1, 1)), jnp.zeros((1, 5, 1))
    >>> key = jnp.array([0.0, 1.0, 3.0, 2.0, 0.0]).reshape(1, 5, 1, 1)
    >>> options = {"ratio": 1, "block_size": 1, "last_blocks": 1}
    >>> ops.nsa.top_k_reduction_forward_jax(query, key, lse, 3, **options)[0, :, 0].tolist()
    [[0, -1, -1], [0, 1, -1], [0, 1, 2], [0, 2, 3], [0, 2, 4]]

    Args:
      query, key: those of `compression_attention_forward_jax`.
      lse: the log-sum-exp that it gave.
      k: it counts the blocks that always win, too.
      block_size: in tokens, a multiple of `ratio`.
      return_values: also return the scores: inf for a block that always wins, and -inf beside -1.
      implementation: "triton" or "xla" gives that one or raises `UnsupportedError`.

    The other options have to be those that the compression attention was given.

    Returns:
      `[B, T, K, k]` in int32, ascending and filled up with -1, or with `return_values` an object
      with `indices` and `values`. Blocks are counted from the start of their sequence.
    """
    query, key, _ = _arguments.heads(query, key, key)
    like = query.shape[:3], precisions.wide_dtype(query), "compression attention's"
    lse = check.exactly("lse", lse, *like)
    queries = sequences.parse(query.shape[:2], query_offset, segment_ids, padding_segment_id)
    keys, key_heads = key.shape[1:3]
    options = Options(
        check.integer("k", k, 1),
        sequences.tokens("block_size", block_size),
        check.integer("first_blocks", first_blocks, 0),
        check.integer("last_blocks", last_blocks, 0),
        _arguments.ratio(ratio, queries, keys),
        _arguments.scale(scale, query),
        precisions.freeze(precision),
    )
    _check_sizes(options)
    if queries.positions is None:
        lengths = queries.earlier_keys(jax.core.min_dim((keys + 1) * options.ratio, 2**30) - 1)[1]
    else:
        lengths = queries.positions + 1
    inputs = {
        "query": _in_groups(query, key_heads),
        "key": key,
        "lse": _in_groups(lse, key_heads),
        "starts": queries.earlier_keys(keys, options.ratio)[0],
        "lengths": lengths,
    }
    asked = ["values"] * check.flag("return_values", return_values)
    call = Bound(REDUCTION, jax.lax.stop_gradient(inputs), options)
    found = call.outputs(implementation, REDUCTION.name, asked)
    return TopK(**found) if asked else found["indices"]


def _check_sizes(options: Options) -> None:
    if options.block_size % options.ratio:
        raise ValueError(
            f"block_size must be a multiple of ratio, {options.ratio}, got {options.block_size}"
        )
    fixed = options.first_blocks + options.last_blocks + (options.block_size > 1)
    if options.k < fixed:
        raise ValueError(
            f"k must leave room for the {fixed} blocks that always win, got {options.k}. "
            "Lower first_blocks or last_blocks."
        )


def _in_groups(x: jax.Array, key_heads: int) -> jax.Array:
    """The heads as `[K, N / K]`. A group is scored as a whole, so no mesh may split it."""
    shape = *x.shape[:2], key_heads, x.shape[2] // key_heads, *x.shape[3:]
    sharding = explicit_sharding(x)
    if not sharding:
        return x.reshape(shape)
    kept = sharding.spec[: 2 if shard_size(x, 2) % shape[3] else 3]
    whole = sharding.update(spec=jax.P(*kept))
    return jnp.reshape(jax.sharding.reshard(x, whole), shape, out_sharding=whole)
