"""The public functions for serving from a paged cache."""

from typing import Any

import jax
from jax.typing import ArrayLike

from cudnn_jax._primitive import apply
from cudnn_jax._primitive import precision as precisions
from cudnn_jax._primitive.config import Implementation
from cudnn_jax._primitive.precision import wide_dtype
from cudnn_jax._primitive.results import result
from cudnn_jax.ops import _arguments as check
from cudnn_jax.ops._paged_attention import arguments
from cudnn_jax.ops._paged_attention.op import KV_CACHE_UPDATE, PAGED_ATTENTION
from cudnn_jax.ops._sdpa.checks import limit, per_head, scaled, split_scale, window
from cudnn_jax.ops._sdpa.options import Options


@result
class KvCache:
    """The pools after an update. `value_pool` is None if they are interleaved."""

    key_pool: jax.Array
    value_pool: jax.Array | None = None


def paged_attention_forward_jax(
    query: ArrayLike,
    key_pool: ArrayLike,
    value_pool: ArrayLike | None = None,
    *,
    page_table: ArrayLike,
    key_value_seq_lengths: ArrayLike,
    query_offsets: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    softcap: float | None = None,
    sinks: ArrayLike | None = None,
    precision: jax.lax.PrecisionLike = None,
    implementation: Implementation | None = None,
    return_residual: bool = False,
) -> Any:
    """Causal attention for serving: many sequences' newest tokens, over their cached keys.

        key[b, j] = key_pool[page_table[b, j // page_size], j % page_size]

    Each sequence gives what `sdpa_forward_jax` does with `is_causal=True` and
    `causal_alignment="bottom_right"`, so its queries' own keys must be in the cache already.
    There is no backward pass, except as plain JAX with `implementation="xla"`.

    >>> pool = jnp.ones((6, 16, 2, 64), jnp.bfloat16)
    >>> ops.paged_attention_forward_jax(
    ...     jnp.ones((21, 8, 64), jnp.bfloat16), pool, pool,
    ...     page_table=jnp.array([[4, 0], [1, 5]]),
    ...     key_value_seq_lengths=jnp.array([20, 9]),
    ...     query_offsets=jnp.array([0, 20, 21]),  # A prompt of 20 tokens, and one decoded token.
    ... ).shape
    (21, 8, 64)

    Args:
      query: `[tokens, N, H]`, one sequence after another.
      key_pool: `[pages, page_size, K, H]`, where K divides N; or with no `value_pool`,
        `[pages, page_size, K, 2, H]`, each key followed by its value. What no sequence uses
        must be finite all the same, so begin with zeros.
      value_pool: `[pages, page_size, K, V]`.
      page_table: `[sequences, pages per sequence]` integers, clipped to the pool.
      key_value_seq_lengths: `[sequences]` integers, clipped to what the table can hold.
      query_offsets: `[sequences + 1]` rising integers: sequence `b` has the tokens from entry `b`
        up to entry `b + 1`. Other tokens give zeros. None is one token for each sequence.
      scale, local_window_size, softcap, precision, implementation: as in `sdpa_forward_jax`.
      sinks: `[N]`, as in `sdpa_forward_jax`.
      return_residual: also return the log-sum-exp.

    Returns:
      `out` `[tokens, N, V]`, and with `return_residual` also `lse` `[tokens, N]` in float32.
    """
    query = arguments.flat_tokens("query", query)
    tokens, heads, head_dim = query.shape
    inputs = arguments.pools(key_pool, value_pool)
    pool = next(iter(inputs.values()))
    check.exactly("query", query, (tokens, heads, pool.shape[-1]), pool.dtype, "key_pool's heads")
    if heads % pool.shape[2]:
        raise ValueError(
            f"key_pool must have a number of heads that divides query's {heads}, "
            f"got {pool.shape[2]}"
        )
    inputs |= arguments.addresses(page_table, key_value_seq_lengths, query_offsets, tokens)
    if sinks is not None:
        wide = wide_dtype(query)
        inputs["sinks"] = per_head("sinks", sinks, (heads,), "[heads]", wide)
    static_scale, factor = split_scale(scale, head_dim)
    inputs["query"] = query if factor is None else scaled(query, factor)
    before, after = window(local_window_size, is_causal=True)
    options = Options(
        static_scale,
        limit(before, inputs["page_table"].shape[1] * pool.shape[1]),
        after,
        precisions.freeze(precision),
        bottom_right=True,
        softcap=None if softcap is None else check.positive("softcap", softcap),
    )
    outputs = apply.forward(
        PAGED_ATTENTION,
        inputs,
        options,
        implementation=implementation,
        checkpoint_name=PAGED_ATTENTION.name,
        extras=["lse"] if check.flag("return_residual", return_residual) else [],
    )
    return (outputs["out"], outputs["lse"]) if return_residual else outputs["out"]


def kv_cache_update_forward_jax(
    key: ArrayLike,
    value: ArrayLike,
    key_pool: ArrayLike,
    value_pool: ArrayLike | None = None,
    *,
    page_table: ArrayLike,
    key_value_seq_lengths: ArrayLike,
    query_offsets: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> KvCache:
    """Writes new tokens' keys and values into a paged cache, as the last of their sequences.

        key_pool[page_table[b, j // page_size], j % page_size] = key of sequence b at position j

    It writes in place if the pools are donated to `jax.jit`. The kernel is `"triton"`.
    A token that belongs to no sequence, or whose page is outside the table or the pool, is skipped.

    >>> pool, new = jnp.zeros((6, 16, 2, 64)), jnp.ones((1, 2, 64))
    >>> cache = ops.kv_cache_update_forward_jax(
    ...     new, new, pool, pool, page_table=[[4, 0]], key_value_seq_lengths=[18]
    ... )
    >>> cache.key_pool[0, :3, 0, 0].tolist()
    [0.0, 1.0, 0.0]

    Args:
      key: `[tokens, K, H]`.
      value: `[tokens, K, V]`.

    The other arguments are those that `paged_attention_forward_jax` gets next, so the lengths
    include the new tokens.
    """
    pools = arguments.pools(key_pool, value_pool)
    tokens = arguments.flat_tokens("key", key).shape[0]
    inputs = pools | arguments.addresses(page_table, key_value_seq_lengths, query_offsets, tokens)
    for name, x in (("key", key), ("value", value)):
        pool = pools["pool" if value_pool is None else f"{name}_pool"]
        shape = (tokens, pool.shape[2], pool.shape[-1])
        inputs[name] = check.exactly(name, x, shape, pool.dtype, "the pool's tokens")
    outputs = apply.forward(
        KV_CACHE_UPDATE,
        inputs,
        None,
        implementation=implementation,
        checkpoint_name=KV_CACHE_UPDATE.name,
    )
    return KvCache(*(outputs[f"new_{name}"] for name in pools))
