"""Sizes that need a whole GPU."""

import functools

import jax
import jax.numpy as jnp
import pytest

from cudnn_jax import ops
from tests.support import machine
from tests.support.compare import assert_same

pytestmark = pytest.mark.large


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


@pytest.mark.parametrize("shape", [(2100, 256, 32, 128), (1, 1024, 16640, 128)], ids=str)
def test_more_than_2_to_the_31_elements(shape):
    """Checked at both ends of the batch and the heads, which are independent of the rest."""
    q = random(0, shape)
    k, v = (random(seed, (*shape[:2], shape[2] // 8, shape[3])) for seed in (1, 2))
    assert q.size > 2**31
    results = both_passes("cudnn", q, k, v, q)

    def one_key_head(x, index):
        group = x.shape[2] // k.shape[2]
        start = index % k.shape[2] * group
        return x[index, :, start : start + group][None]

    for index in (0, -1):
        expected = both_passes("xla", *(one_key_head(x, index) for x in (q, k, v, q)))
        assert_same([one_key_head(x, index) for x in results], list(expected))


def test_shared_bias_of_more_than_2_to_the_31_elements():
    @functools.partial(jax.jit, static_argnums=0)
    def gradient(implementation, q, k, v, bias):
        attend = functools.partial(ops.sdpa_forward_jax, q, k, v, implementation=implementation)
        return jax.vjp(attend, bias)[1](q)[0]

    inputs = [random(seed, (2, 4096, 132, 64)) for seed in range(3)]
    bias = random(3, (1, 132, 4096, 4096))
    actual = gradient("cudnn", *inputs, bias)
    for head in (jnp.s_[:1], jnp.s_[-1:]):
        expected = gradient("xla", *(x[:, :, head] for x in inputs), bias[:, head])
        assert_same(actual[:, head], expected)
