import functools
import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import cudnn_jax
from cudnn_jax import ops
from cudnn_jax._runtime import kernels
from cudnn_jax._runtime.step import Unsupported
from tests.support import machine
from tests.support.compare import assert_same, normal, wide
from tests.support.transforms import collectives, emulated_devices, make_mesh

update = ops.kv_cache_update_forward_jax


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("implementation", ["triton", "xla"])
@pytest.mark.parametrize("seed", range(8))
def test_equals_a_loop_and_skips_what_is_out_of_range(seed, implementation):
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
    addresses = {"page_table": table, "key_value_seq_lengths": lengths, "query_offsets": offsets}
    cache = update(key, value, *pools, **addresses, implementation=implementation)
    actual = cache.key_pool if seed % 2 else jnp.stack([cache.key_pool, cache.value_pool], 3)
    np.testing.assert_array_equal(wide(actual), wide(expected))
    np.testing.assert_array_equal(wide(pool), wide(normal(1, pool.shape)), "it was not donated")


def write(key, value, key_pool, value_pool, implementation="triton"):
    addresses = {"page_table": [[2, 0], [1, 3]], "key_value_seq_lengths": [6, 3]}
    addresses |= {"query_offsets": [0, 3, 5], "implementation": implementation}
    return update(key, value, key_pool, value_pool, **addresses)


def arrays(heads, key_width, value_width, dtype="bfloat16"):
    shapes = [
        (*lead, heads, width) for lead in ((5,), (4, 4)) for width in (key_width, value_width)
    ]
    return [normal(seed, shape, dtype) for seed, shape in enumerate(shapes)]


def assert_equal(actual, expected):
    jax.tree.map(lambda a, e: np.testing.assert_array_equal(wide(a), wide(e)), actual, expected)


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize(
    "sizes", [(1, 1, 1, "float16"), (3, 7, 20, "float32"), (9, 192, 128, "bfloat16")], ids=str
)
def test_any_widths(sizes):
    given = arrays(*sizes)
    assert_equal(write(*given), write(*given, "xla"))


@pytest.mark.usefixtures("kernels")
def test_vmap():
    lanes = [jnp.stack([x, -x]) for x in arrays(2, 8, 8)]
    expected = jax.vmap(functools.partial(write, implementation="xla"))(*lanes)
    assert_equal(jax.vmap(write)(*lanes), expected)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_sharded_heads_stay_on_their_devices(axis_type):
    with emulated_devices() as devices:
        given = arrays(4, 8, 8)
        expected = write(*given, "xla")
        with jax.set_mesh(make_mesh(devices, (2, 1), axis_type)):
            placed = [jax.device_put(x, jax.P(*[None] * (x.ndim - 2), "x")) for x in given]
            assert_equal(jax.jit(write)(*placed), expected)
            (choice,) = cudnn_jax.explain(write, *placed)
            assert choice.implementation == "triton" and choice.operands["key"].shape == (5, 2, 8)
            assert collectives(write, *placed) == set()


@pytest.mark.parametrize("capability", [80, 90])
def test_kernel_compiles(capability):
    with cudnn_jax.testing.emulate():
        (choice,) = cudnn_jax.explain(write, *arrays(8, 128, 128))
    described = json.loads(kernels.compiled(choice.steps[0], capability).to_json())["kernel"]
    binary = bytes.fromhex(described["binary"])
    assert binary.startswith(b"\x7fELF") and str(machine.ROOT).encode() not in binary
    with pytest.raises(Unsupported, match="compute capability 8"):
        kernels.compiled(choice.steps[0], 75)


def test_without_triton_it_falls_back(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    given = arrays(1, 3, 3)
    with (
        cudnn_jax.testing.emulate(),
        pytest.warns(cudnn_jax.FallbackWarning, match="not installed"),
    ):
        assert_equal(write(*given, None), write(*given, "xla"))


@pytest.mark.large
def test_a_pool_beyond_2_to_the_31():
    pages, new = 2**15 + 2, normal(0, (1, 8, 128))
    addresses = {"page_table": [[pages - 1]], "key_value_seq_lengths": [64]}
    step = jax.jit(
        lambda pool: update(new, -new, pool, **addresses, implementation="triton").key_pool,
        donate_argnums=0,
    )
    pool = step(jnp.zeros((pages, 64, 8, 2, 128), jnp.bfloat16))
    assert_equal(pool[-1, -1], jnp.stack([new[0], -new[0]], 1))
    assert not jax.jit(lambda pool: pool[:-1].any())(pool)


@pytest.mark.usefixtures("kernels")
def test_decoding_equals_one_causal_call_and_plans_once():
    q, k, v = (normal(seed, (2, 50, heads, 32)) for seed, heads in enumerate((4, 2, 2)))
    table = np.array([[7, 1, 4, 2], [0, 6, 3, 5]])

    @functools.partial(jax.jit, donate_argnums=0)
    def step(pool, i):
        cache = {"page_table": table, "key_value_seq_lengths": jnp.full(2, i + 1)}
        pool = update(k[:, i], v[:, i], pool, **cache, implementation="triton").key_pool
        return pool, ops.paged_attention_forward_jax(q[:, i], pool, **cache, implementation="cudnn")

    pool, outs, before = jnp.zeros((8, 16, 2, 2, 32), jnp.bfloat16), [], cudnn_jax.cache_info()
    for i in range(50):
        pool, out = step(pool, i)
        outs.append(out)
    assert cudnn_jax.cache_info().size - before.size <= 2 and step._cache_size() == 1
    assert_same(
        jnp.stack(outs, 1), ops.sdpa_forward_jax(q, k, v, is_causal=True, implementation="xla")
    )


@pytest.mark.gpu
@pytest.mark.parametrize("offsets", [None, np.arange(5)])
def test_a_step_makes_no_copy_of_the_pool(offsets):
    def step(pool, new, table, lengths):
        cache = {"page_table": table, "key_value_seq_lengths": lengths, "query_offsets": offsets}
        pool = update(new, new, pool, **cache, implementation="triton").key_pool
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
