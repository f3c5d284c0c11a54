import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cudnn_jax
from cudnn_jax import ops
from tests.support.compare import assert_same, normal, wide

update = ops.kv_cache_update_forward_jax


@pytest.mark.parametrize("seed", range(8))
def test_equals_a_loop_and_skips_what_is_out_of_range(seed):
    rng = np.random.default_rng(seed)
    table = rng.permutation(14)[:12].reshape(4, 3) - 1  # The pool has pages 0 to 11.
    lengths, counts = (
        rng.integers(-1, 15, 4),
        rng.integers(0, 6, 4) if seed % 4 else np.ones(4, int),
    )
    offsets = np.append(0, counts.cumsum()) + bool(seed % 4)
    key, value = normal(0, (2, offsets[-1] + 2 * bool(seed % 4), 2, 8))
    pool = normal(1, (12, 4, 2, 2, 8))

    expected = np.array(pool)
    for b, length in enumerate(lengths):
        for token, position in zip(
            range(*offsets[b : b + 2]), range(length - counts[b], length), strict=True
        ):
            if 0 <= position < 12 and 0 <= (page := table[b, position // 4]) < 12:
                expected[page, position % 4] = np.stack([key[token], value[token]], 1)

    pools = [pool] if seed % 2 else [pool[:, :, :, 0], pool[:, :, :, 1]]
    offsets = offsets if seed % 4 else None
    cache = update(
        key, value, *pools, page_table=table, key_value_seq_lengths=lengths, query_offsets=offsets
    )
    actual = cache.key_pool if seed % 2 else jnp.stack([cache.key_pool, cache.value_pool], 3)
    np.testing.assert_array_equal(wide(actual), wide(expected))


@pytest.mark.usefixtures("kernels")
def test_decoding_equals_one_causal_call_and_builds_one_plan():
    q, k, v = (normal(seed, (2, 50, heads, 32)) for seed, heads in enumerate((4, 2, 2)))
    table = np.array([[7, 1, 4, 2], [0, 6, 3, 5]])

    @functools.partial(jax.jit, donate_argnums=0)
    def step(pool, i):
        cache = {"page_table": table, "key_value_seq_lengths": jnp.full(2, i + 1)}
        pool = update(k[:, i], v[:, i], pool, **cache).key_pool
        return pool, ops.paged_attention_forward_jax(q[:, i], pool, **cache, implementation="cudnn")

    pool, outs, before = jnp.zeros((8, 16, 2, 2, 32), jnp.bfloat16), [], cudnn_jax.cache_info()
    for i in range(50):
        pool, out = step(pool, i)
        outs.append(out)
    assert cudnn_jax.cache_info().size - before.size <= 1 and step._cache_size() == 1
    assert_same(
        jnp.stack(outs, 1), ops.sdpa_forward_jax(q, k, v, is_causal=True, implementation="xla")
    )


@pytest.mark.gpu
@pytest.mark.parametrize("offsets", [None, np.arange(5)])
def test_a_step_makes_no_copy_of_the_pool(offsets):
    def step(pool, new, table, lengths):
        cache = {"page_table": table, "key_value_seq_lengths": lengths, "query_offsets": offsets}
        pool = update(new, new, pool, **cache).key_pool
        return pool, ops.paged_attention_forward_jax(new, pool, **cache, implementation="cudnn")

    pool = jnp.zeros((1024, 64, 8, 2, 128), jnp.bfloat16)
    given = pool, normal(0, (4, 8, 128)), np.zeros((4, 8), np.int32), np.ones(4, np.int32)
    memory = jax.jit(step, donate_argnums=0).lower(*given).compile().memory_analysis()
    assert memory.alias_size_in_bytes == pool.nbytes
    assert memory.temp_size_in_bytes < pool.nbytes / 100


def test_new_tokens_must_fit_the_pool():
    pool, new = jnp.zeros((4, 4, 2, 8)), jnp.zeros((1, 2, 8))
    addresses = {"page_table": [[0]], "key_value_seq_lengths": [1]}
    with pytest.raises(ValueError, match=r"^value must have the shape .* \(1, 2, 8\)"):
        update(new, new[:, :1], pool, pool, **addresses)
    with pytest.raises(TypeError, match=r"^key must have the dtype"):
        update(new.astype("bfloat16"), new, pool, pool, **addresses)
