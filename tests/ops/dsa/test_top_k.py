import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import cudnn_jax
from cudnn_jax.ops import dsa
from cudnn_jax.ops._sparse.top_k import triton
from tests.support import machine, own_kernels
from tests.support.compare import normal, wide
from tests.support.transforms import collectives, emulated_devices, make_mesh

pytestmark = pytest.mark.usefixtures("kernels")
top_k = functools.partial(dsa.top_k_forward_jax, implementation="triton")


def by_sorting(scores, k, starts=0, ends=2**31, tie_break="first"):
    scores = wide(scores)
    picked = np.full((*scores.shape[:-1], k), -1)
    for row in np.ndindex(scores.shape[:-1]):
        start, end = (np.broadcast_to(x, scores.shape[:-1])[row] for x in (starts, ends))
        x, columns = scores[row], np.arange(scores.shape[-1])
        counts = (columns >= start) & (columns < end) & (x != -np.inf)
        x, columns = x[counts], columns[counts]
        numbers = np.where(np.isnan(x), 0, x)
        ties = -columns if tie_break == "first" else columns
        best = np.lexsort((ties, ~np.signbit(numbers), numbers, np.isnan(x)))[::-1][:k]
        picked[row][: len(best)] = np.sort(columns[best])
    return picked


def assert_picks(scores, k, **options):
    expected = by_sorting(scores, k, **options)
    machine.fill_free_memory_with_nan()
    for implementation in ("triton", "xla"):
        run = jax.jit(functools.partial(top_k, k=k, **options, implementation=implementation))
        np.testing.assert_array_equal(run(scores), expected, implementation)


def hard_rows(columns, dtype):
    rng = np.random.default_rng(columns)
    noise, ramp = rng.standard_normal(columns), np.arange(columns)
    info = jnp.finfo(dtype)
    extremes = [0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan, info.max, info.min, info.tiny]
    rows = [
        noise,
        ramp / columns,
        -ramp / columns,
        np.ones(columns),
        np.round(noise),
        np.where(noise > 0, 0.0, -0.0),
        np.where(noise > 2, noise, -np.inf),
        np.full(columns, -np.inf),
        rng.choice(np.float64(extremes), columns),
        1 + rng.integers(0, 3, columns) * float(info.eps),
    ]
    return jnp.asarray(np.stack(rows).astype(dtype))


@pytest.mark.parametrize(
    ("columns", "k", "dtype", "tie_break"),
    machine.sampled(
        [
            (5000, 1000, "float32", "first"),
            (1, 1, "float32", "first"),
            (4099, 16, "bfloat16", "last"),
            (32768, 2048, "float32", "first"),
            (37, 50, "float16", "last"),
            (20001, 4096, "float32", "last"),
            (3000, 1, "float16", "first"),
            (2048, 2048, "bfloat16", "first"),
            (100, 5000, "float32", "first"),
        ],
        2,
    ),
)
def test_hard_rows(columns, k, dtype, tie_break):
    assert_picks(hard_rows(columns, dtype), k, tie_break=tie_break)


@pytest.mark.parametrize("seed", machine.sampled(range(8), 4))
def test_random_ranges(seed, monkeypatch):
    """On so few programs that each takes several rows."""
    monkeypatch.setattr(triton, "_WARPS_AT_ONCE", 8)
    rng = np.random.default_rng(seed)
    rows, columns = [(7,), (2, 3), (), (2, 1, 3)][seed % 4], int(rng.integers(2, 7000))
    starts, ends = np.sort(rng.integers(-columns // 2, 2 * columns, (2, *rows)), 0)
    scores = jnp.round(normal(seed, (*rows, columns), "float32") * 300)
    options = {"starts": starts // 2, "ends": ends, "tie_break": ["first", "last"][seed // 2 % 2]}
    assert_picks(scores, int(rng.integers(1, 600)), **options)


def test_wild_ranges_are_clipped():
    starts, ends = np.array([[-(2**40), 9, 2**31 - 1, 5], [2**40, 3, 2**31 - 1, -(2**31)]])
    assert_picks(normal(0, (4, 20)), 3, starts=starts, ends=ends)


@pytest.mark.parametrize("shape", [(0, 5), (3, 0)])
def test_empty_arrays(shape):
    picked = top_k(jnp.zeros(shape), 2, return_values=True)
    np.testing.assert_array_equal(picked.indices, np.full((shape[0], 2), -1))
    np.testing.assert_array_equal(picked.values, np.full((shape[0], 2), -np.inf))


def test_values_are_differentiable():
    scores = jnp.array([[1.0, 5.0, 3.0], [7.0, -jnp.inf, 9.0]])

    def values(x):
        return top_k(x, 2, ends=np.array([3, 2]), return_values=True).values

    out, pull_back = jax.vjp(values, scores)
    assert out.tolist() == [[5, 3], [7, -np.inf]]
    assert pull_back(jnp.array([[1.0, 2.0], [3.0, 4.0]]))[0].tolist() == [[0, 1, 2], [3, 0, 0]]


def test_export_for_any_number_of_columns():
    any_size = jax.ShapeDtypeStruct(jax.export.symbolic_shape("2, c"), jnp.bfloat16)
    exported = jax.export.export(jax.jit(lambda x: top_k(x, 4, implementation="xla")))(any_size)
    for scores in (normal(0, (2, 3)), normal(0, (2, 9))):
        np.testing.assert_array_equal(exported.call(scores), by_sorting(scores, 4))


def test_vmap_and_scan():
    scores, ends = normal(0, (3, 2, 40)), jnp.array([40, 2, 17])
    expected = by_sorting(scores, 4, ends=ends[:, None])
    one = jax.jit(lambda x, end: top_k(x, 4, ends=end))
    np.testing.assert_array_equal(jax.vmap(one, (1, 0))(scores.swapaxes(0, 1), ends), expected)
    np.testing.assert_array_equal(jax.lax.map(lambda x: one(*x), (scores, ends)), expected)
    shared = jax.vmap(one, (None, 0))(scores[0], ends)
    np.testing.assert_array_equal(shared, by_sorting(scores[0 * ends], 4, ends=ends[:, None]))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_rows_stay_on_their_emulated_devices(axis_type):
    def run(scores):
        return top_k(scores, 4, ends=np.array([30, 20]), return_values=True)

    with emulated_devices() as devices:
        scores = normal(0, (2, 2, 40))
        expected, mesh = run(scores), make_mesh(devices, (2, 2), axis_type)
        with jax.set_mesh(mesh):
            placed = jax.device_put(scores, P("x", "y"))
            assert collectives(run, placed) == set()
            assert jax.tree.all(jax.tree.map(np.array_equal, jax.jit(run)(placed), expected))
            mapped = jax.shard_map(run, in_specs=P("x"), out_specs=P("x"))
            by_shards = mapped(jax.device_put(scores, P("x")))
            np.testing.assert_array_equal(by_shards.indices, expected.indices)


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"scores": 1.0}, ValueError, "scores must be [..., C]"),
        ({"scores": np.ones(4, np.int32)}, TypeError, "scores must have one of the dtypes"),
        ({"k": 0}, ValueError, "k must be from 1"),
        ({"ends": np.ones(3, np.int32)}, ValueError, "ends must broadcast"),
        ({"starts": 0.5}, TypeError, "starts must hold integers"),
        ({"tie_break": 1}, ValueError, "tie_break must be one of"),
        ({"scores": np.ones(5000), "k": 4097}, cudnn_jax.UnsupportedError, "at most 4096"),
    ],
)
def test_bad_arguments(changes, error, words):
    with pytest.raises(error, match=re.escape(words)):
        top_k(**{"scores": np.ones((2, 4), np.float32), "k": 2} | changes)


@pytest.mark.parametrize(("columns", "k"), [(1, 1), (32768, 2048)])
def test_kernel_compiles(columns, k):
    own_kernels.assert_compiles(lambda x: top_k(x, k, ends=5), jnp.zeros((2, columns)))


@pytest.mark.gpu
def test_a_full_gpu():
    scores = jnp.round(normal(0, (3000, 9000), "float32") * 1000)
    ends = np.arange(3000) * 3
    expected = top_k(scores, 512, ends=ends, implementation="xla")
    for _ in range(5):
        assert jnp.array_equal(top_k(scores, 512, ends=ends), expected)
