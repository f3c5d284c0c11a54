"""Our compiler of glue, against XLA."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import cudnn_jax
from cudnn_jax._runtime import kernels
from cudnn_jax.ops._variants import calls, standalone
from tests.support import machine, own_kernels
from tests.support.variants import Memory, assert_equal, jitted

pytestmark = pytest.mark.usefixtures("kernels")
DRAW = np.random.default_rng(0)
X = DRAW.standard_normal((3, 5, 8)).astype(np.float32)
N = DRAW.integers(-4, 9, (3, 5)).astype(np.int32)


def run(function, *inputs):
    return Memory().run(standalone.variant_of(function), *inputs)


def long_chain(x, _):
    for step in range(14):
        x = jnp.roll(x, step) / 2 + x / 2
    return x


FUNCTIONS = {
    "views": lambda x, n: (
        x[1:, ::2, ::-1].T,
        x[1],
        x[2, 1, 1:],
        jnp.tile(n, (2, 3)),
        *jnp.unstack(n),
    ),
    "repeated results": lambda x, n: (
        x,
        x,
        (y := x + 1),
        y.ravel(),
        jnp.asarray(np.arange(7)),
        jnp.zeros(3),
    ),
    "padding": lambda x, n: (
        lax.pad(x, 7.0, [(1, -1, 0), (0, 0, 2), (-3, 2, 1)]),
        jnp.concatenate([n, n[:, :0], -n[:, :2]] * 6, 1),
    ),
    "reductions": lambda x, n: (
        x.sum((0, 2)),
        x.astype("bfloat16").sum(1),
        jnp.where(n[..., None] == 3, jnp.nan, x).max(0),
        (n.min(), (n > 0).any(1), (n > -4).all(0), x[:0].sum(0), x.argmax(1), n.argmin(1)),
    ),
    "long reductions": lambda x, n: (jnp.tile(x, (900, 1, 1)).sum(0), jnp.tile(n, 4000).sum()),
    "gathers": lambda x, n: (
        x.at[n].get(mode="fill", wrap_negative_indices=False),
        x.at[:, n, n[::-1]].get(mode="clip"),
        jnp.take_along_axis(x, n[..., None], 2),
        lax.dynamic_slice(x, n[0, :3] * 2**28, (2, 5, 3)),
    ),
    "scatters": lambda x, n: (
        x,
        x.at[:, jnp.array([4, 9, 0]) + (n[0, 0] > 99)].set(x[:, :3] * 2),
        jnp.zeros(6, jnp.int32).at[n].add(n),
        x.at[n[0]].add(jnp.tile(x[:1], (5, 1, 1))),
        (n[0].at[n].max(n[::-1]), n[1].at[n].min(-n)),
        x.astype("bfloat16").at[np.array([2, 7, 0])].add(1.3, unique_indices=True),
        jax.vmap(lambda row, i: row.at[i].set(True))(x[:, 0] > 9, n),
        lax.dynamic_update_slice(x, -x[:2, :2], n[1, :3]),
    ),
    "sorting": lambda x, n: (
        lax.sort_key_val(n, x[..., 0]),
        jnp.argsort((x.ravel() * 3).astype(jnp.int32)),
        jnp.searchsorted(jnp.sort(n.ravel()), n),
    ),
    "scans": lambda x, n: (
        (jnp.cumsum(n, 1), lax.cummax(x, 2, reverse=True)),
        lax.scan(lambda total, row: (total + row, total * x[0]), x[0], x, reverse=True),
    ),
    "bits": lambda x, n: (
        (x.view(jnp.int8), x.view(jnp.int32) >> 3, lax.reduce_precision(x, 8, 2)),
        jax.random.bits(jax.random.wrap_key_data(n[0, :2].astype(jnp.uint32)), (2, 3)),
    ),
    "long chain": long_chain,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_equals_xla(name):
    with own_kernels.accesses_outside() as strays:
        assert_equal(run(FUNCTIONS[name], X, N), jitted(FUNCTIONS[name], X, N))
    assert machine.HAS_GPU or (strays and not any(strays))


@pytest.mark.parametrize("dtype", [jnp.float8_e4m3fn, jnp.float8_e5m2])
@np.errstate(invalid="ignore")
def test_rounding_to_fp8_is_exact(dtype):
    every = np.arange(0, 2**16, 8, np.uint16).view(jnp.bfloat16).astype(np.float32)
    x = np.concatenate([every, np.nextafter(every, np.float32(0))])
    found = run(lambda x: x.astype(dtype), x)
    np.testing.assert_array_equal(found.astype(float), x.astype(dtype).astype(float))


def random_step(x, draw):
    axis = int(draw.integers(x.ndim))
    size = x.shape[axis]
    steps = [
        lambda: x.transpose(draw.permutation(x.ndim)),
        lambda: x.reshape(draw.permutation(x.shape)),
        lambda: lax.slice_in_dim(x, size // 3, size, int(draw.integers(1, 3)), axis),
        lambda: jnp.flip(x, axis),
        lambda: jnp.concatenate([x, x + 1], axis),
        lambda: lax.pad(x, np.int32(5), [*map(tuple, draw.integers(0, 2, (x.ndim, 3)).tolist())]),
        lambda: x - x.max(axis, keepdims=True),
        lambda: jnp.take(x, draw.integers(0, size, 3), axis),
        lambda: jnp.cumsum(x % 3 > 0, axis, jnp.int32),
        lambda: jnp.repeat(x, 2, axis) * 3,
    ]
    return steps[draw.integers(len(steps))]()


@pytest.mark.parametrize("seed", machine.first(range(60), 3))
def test_random_programs(seed):
    def program(x):
        draw = np.random.default_rng(seed)
        found = [x]
        for _ in range(7):
            found.append(random_step(found[-1], draw))
        return found[-1], found[draw.integers(7)]

    x = np.arange(84, dtype=np.int32).reshape(2, 3, 14)
    assert_equal(run(program, x), jitted(program, x))


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x, n: lax.cond(n[0, 0] > 0, jnp.sin, jnp.cos, x), "it branches on data"),
        (lambda x, n: x.at[n[0]].max(1.0), "it has no scatter-max of float32"),
        (lambda x, n: jnp.sort(x), "it sorts only"),
        (lambda x, n: -x.astype(jnp.float8_e4m3fn), "it does not compute in float8_e4m3fn"),
        (lambda x, n: x.prod(), "it has no instruction for reduce_prod"),
    ],
)
def test_refusals(function, words):
    with pytest.raises(cudnn_jax.UnsupportedError, match=words):
        run(function, X, N)


def schedule_of(function, *inputs):
    types = tuple((x.shape, x.dtype.name) for x in inputs)
    outline = standalone.arguments.split((inputs, {}), lambda x: isinstance(x, np.ndarray), [])
    return calls.traced(calls.Signature.now(function, outline, types, 0))[0].schedule


def test_memory_is_reused_and_equal_work_is_done_once():
    def twice(x):
        first, second = (functools.reduce(lambda y, _: jnp.sort(-y), range(4), x) for _ in "ab")
        return first + second

    found = schedule_of(twice, np.zeros(64, np.int32))
    assert len(found.entries) == 4 * 3 + 1 and found.workspace_bytes == 4 * 256


def test_kernels_compile():
    def function(x, n):
        return jnp.sort(n).at[n[0]].add(1), x.astype("bfloat16").at[n].add(1).max(0) > 0

    for entry in schedule_of(function, X, N).entries:
        assert kernels.compiled(entry.step, 80).kernel.compiled["binary"].startswith("7f454c46")


@pytest.mark.large
def test_beyond_32_bit_offsets():
    def function(n):
        wide = jnp.broadcast_to(n.astype(jnp.int8)[..., None], (3, 5, 2**28 + 16))
        flipped = lax.bitcast_convert_type(wide, jnp.uint8)[::-1]
        return flipped[..., -1], flipped.max(2)

    expected = N[::-1].astype(np.uint8)
    assert_equal(run(function, N), (expected, expected))
