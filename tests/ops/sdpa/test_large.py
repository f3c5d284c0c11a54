"""Sizes that need a whole GPU."""

import functools

import jax
import jax.numpy as jnp
import pytest

import cudnn_jax
from cudnn_jax import ops
from tests.support import machine
from tests.support.compare import assert_same

pytestmark = pytest.mark.large
both = pytest.mark.parametrize("implementation", ["cudnn", "triton"])


@functools.partial(jax.jit, static_argnums=(1,))
def random(seed, shape):
    return jax.random.normal(jax.random.key(seed), shape, jnp.bfloat16)


@functools.partial(jax.jit, static_argnums=0)
def both_passes(implementation, q, k, v, d_out):
    attend = functools.partial(ops.sdpa_forward_jax, is_causal=True, implementation=implementation)
    out, pull_back = jax.vjp(attend, q, k, v)
    return out, *pull_back(d_out)


def test_memory_is_linear_in_length():
    """In a process of its own, so that the allocator's peak is this call's."""
    process = machine.run_python("""
        import jax
        from tests.ops.sdpa.test_large import both_passes, random
        from tests.support.compare import assert_same

        inputs = [random(seed, (1, 131072, 8, 128)) for seed in range(4)]
        results = jax.block_until_ready(both_passes("cudnn", *inputs))
        print(jax.devices()[0].memory_stats()["peak_bytes_in_use"] / 2**30)
        # Under a causal mask, the first rows' outputs and query gradients ignore all later rows.
        expected = both_passes("xla", *(x[:, :1024] for x in inputs))
        assert_same([x[:, :1024] for x in results[:2]], list(expected[:2]))
        assert all(jax.numpy.isfinite(x).all() for x in results)
    """)
    print(f"peak: {float(process.stdout):.2f} GiB")
    assert float(process.stdout) < 4


@both
@pytest.mark.parametrize("shape", [(2100, 256, 32, 128), (1, 1024, 16640, 128)], ids=str)
def test_more_than_2_to_the_31_elements(shape, implementation):
    """Checked at both ends of the batch and the heads, which are independent of the rest."""
    q = random(0, shape)
    k, v = (random(seed, (*shape[:2], shape[2] // 8, shape[3])) for seed in (1, 2))
    assert q.size > 2**31
    results = both_passes(implementation, q, k, v, q)

    def one_key_head(x, index):
        group = x.shape[2] // k.shape[2]
        start = index % k.shape[2] * group
        return x[index, :, start : start + group][None]

    for index in (0, -1):
        expected = both_passes("xla", *(one_key_head(x, index) for x in (q, k, v, q)))
        assert_same([one_key_head(x, index) for x in results], list(expected))


def test_transposed_float32_values_of_more_than_2_to_the_31_elements():
    @functools.partial(jax.jit, static_argnums=0)
    def attend(implementation, q, k):
        return ops.sdpa_forward_jax(q, k, k, implementation=implementation)

    q, k = (random(0, (2100, length, 32, 128)).astype(jnp.float32) for length in (16, 256))
    assert k.size > 2**31
    assert_same(attend("triton", q, k)[-1:], attend("xla", q[-1:], k[-1:]), 2**-8)


@both
def test_shared_bias_of_more_than_2_to_the_31_elements(implementation):
    @functools.partial(jax.jit, static_argnums=0)
    def gradient(implementation, q, k, v, bias):
        attend = functools.partial(ops.sdpa_forward_jax, q, k, v, implementation=implementation)
        return jax.vjp(attend, bias)[1](q)[0]

    inputs = [random(seed, (2, 4096, 132, 64)) for seed in range(3)]
    bias = random(3, (1, 132, 4096, 4096))
    actual = gradient(implementation, *inputs, bias)
    for head in (jnp.s_[:1], jnp.s_[-1:]):
        expected = gradient("xla", *(x[:, :, head] for x in inputs), bias[:, head])
        assert_same(actual[:, head], expected)


def test_mask_of_more_than_2_to_the_31_elements():
    @jax.jit
    def masked(mask, q, k, v, d_out):
        attend = functools.partial(ops.sdpa_forward_jax, mask=mask, implementation="triton")
        out, pull_back = jax.vjp(attend, q, k, v)
        return out, *pull_back(d_out)

    length = 50_000
    inputs = [random(seed, (1, length, 1, 64)) for seed in range(4)]
    mask = jax.jit(lambda: jnp.tri(length, dtype=bool))()
    actual, expected = masked(mask, *inputs), both_passes("cudnn", *inputs)
    for end in (jnp.s_[:, :1000], jnp.s_[:, -1000:]):
        assert_same([x[end] for x in actual], [x[end] for x in expected])


def test_reproducible_backward_within_its_workspace():
    """In one launch, cuDNN would want 32 GiB."""
    inputs = [random(seed, (1, 32768, 16, 128)) for seed in range(4)]
    with cudnn_jax.config(reproducible=True):
        compiled = both_passes.lower("cudnn", *inputs).compile()
        backward = cudnn_jax.explain(both_passes, "cudnn", *inputs)[1]
    assert backward.workspace_bytes <= 2**31
    assert compiled.memory_analysis().temp_size_in_bytes < 2**32
    first = compiled(*inputs)
    for _ in range(19):
        assert all(map(jnp.array_equal, compiled(*inputs), first))
    assert_same(first, both_passes("cudnn", *inputs))


@pytest.mark.parametrize(("batch", "with_backward"), [(530, True), (1060, False)])
def test_packed_sequences_beyond_2_to_the_31_and_32_elements(batch, with_backward):
    @functools.partial(jax.jit, static_argnums=0)
    def packed(implementation, q, k, v):
        ids = jnp.arange(q.shape[1]) // 200
        options = {"query_segment_ids": ids, "max_segments": 16, "implementation": implementation}
        out, pull_back = jax.vjp(functools.partial(ops.sdpa_forward_jax, **options), q, k, v)
        return [out, *pull_back(q)] if with_backward else [out]

    inputs = [random(seed, (batch, 1024, heads, 128)) for seed, heads in enumerate((32, 4, 4))]
    results = packed("cudnn", *inputs)
    for row in (jnp.s_[:1], jnp.s_[-1:]):
        assert_same([x[row] for x in results], packed("xla", *(x[row] for x in inputs)))


@pytest.mark.parametrize("offsets", [None, (0, 1, 100)], ids=["decode", "mixed"])
def test_pages_beyond_2_to_the_32_elements(offsets):
    pool = random(0, (36000, 64, 8, 2, 128))
    pages = jnp.array([[35999, 0, 17000], [20000, 35998, 5]])
    attend = functools.partial(
        ops.paged_attention_forward_jax,
        random(1, (offsets[-1] if offsets else 2, 32, 128)),
        key_value_seq_lengths=jnp.array([150, 192]),
        query_offsets=offsets,
    )
    few = jnp.stack([pool[page] for page in pages.ravel().tolist()])
    expected = attend(few, page_table=jnp.arange(6).reshape(2, 3), implementation="xla")
    assert_same(attend(pool, page_table=pages, implementation="cudnn"), expected)
