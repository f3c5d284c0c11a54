import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cudnn_jax.ops import nsa
from cudnn_jax.ops._sparse.top_k import parts
from cudnn_jax.ops.nsa._top_k_reduction import triton
from tests.support import machine, own_kernels
from tests.support.compare import wide
from tests.support.nsa import make_inputs, queries
from tests.support.sequences import segment_ids
from tests.support.transforms import emulated_devices, make_mesh

pytestmark = pytest.mark.usefixtures("kernels")
pick = functools.partial(nsa.top_k_reduction_forward_jax, implementation="triton")
PACKED = segment_ids([(3, 31), (-1, 2), (4, 1), (3, 25), (-1, 1)])
LONG = segment_ids([(0, 1201), (1, 30), (-1, 7), (2, 810)])


def operands(sizes, dtype="bfloat16", **options):
    inputs = make_inputs(*sizes, 8, dtype)
    given = options | {"return_residual": True, "implementation": "xla"}
    _, lse = nsa.compression_attention_forward_jax(**inputs, **given)
    return {"query": inputs["query"], "key": inputs["key"], "lse": lse}


def scores(inputs, ratio, block_size, first_blocks=1, last_blocks=2, scale=None, **placing):
    """Each real query's row and token, and its `[K, blocks]`."""
    query, key, lse = map(wide, inputs.values())
    key_heads, width = key.shape[2:]
    for row, token, position, start, _ in queries(inputs, **placing):
        found = np.full((key_heads, max(position // block_size + 1, 0)), np.inf)
        groups = query[row, token].reshape(key_heads, -1, width) * (scale or width**-0.5)
        logits = np.einsum("kgd,skd->skg", groups, key[row, start // ratio :])
        for block in range(first_blocks, (position + 1) // block_size - last_blocks):
            own = logits[block * block_size // ratio : (block + 1) * block_size // ratio]
            found[:, block] = np.exp(own - lse[row, token].reshape(key_heads, -1)).sum((0, 2))
        yield row, token, found


CASES = [
    (
        (1, 60, 30, 6, 2, 24),
        5,
        6,
        {"ratio": 2, "segment_ids": PACKED, "scale": -0.3},
        {"last_blocks": 0},
    ),
    (
        (2, 2, 330, 2, 1, 80),
        3,
        40,
        {"ratio": 1, "query_offset": np.array([320, -1])},
        {"last_blocks": 1, "first_blocks": 0},
    ),
    ((1, 2048, 128, 32, 2, 128), 16, 64, {"ratio": 16}, {}),
    ((1, 2048, 64, 32, 2, 192), 8, 64, {"ratio": 32, "segment_ids": LONG}, {}),
    (
        (3, 1, 4000, 16, 1, 128),
        16,
        64,
        {"ratio": 16, "query_offset": np.array([63999, 9, 700])},
        {},
    ),
    ((1, 300, 300, 128, 1, 256), 7, 3, {"ratio": 1}, {"first_blocks": 2}),
    ((2, 500, 62, 3, 3, 33), 40, 8, {"ratio": 8}, {}),
]


@pytest.mark.parametrize("implementation", ["triton", "xla"])
@pytest.mark.parametrize(("sizes", "k", "block_size", "shared", "fixed"), machine.first(CASES, 2))
def test_the_best_blocks_win(sizes, k, block_size, shared, fixed, implementation, monkeypatch):
    monkeypatch.setattr(parts, "SCORES_AT_ONCE", 1)
    monkeypatch.setattr(triton, "ROWS_TO_FILL_A_GPU", max(sizes[1] // 2 - 1, 1))
    dtype = {80: "float32", 33: "float16"}.get(sizes[5], "bfloat16")
    inputs, options = operands(sizes, dtype, **shared), shared | fixed | {"block_size": block_size}
    if "segment_ids" in options:
        is_padding = (options["segment_ids"] < 0)[..., None, None]
        inputs["query"] = jnp.where(is_padding, jnp.nan, inputs["query"])
    machine.fill_free_memory_with_nan()
    found = pick(**inputs, k=k, **options, return_values=True, implementation=implementation)
    indices, values = np.array(found.indices), np.asarray(found.values)
    tolerance = 2**-8 if dtype == "float32" else 1e-4
    assert (values[indices < 0] == -np.inf).all()
    for row, token, exact in scores(inputs, **options):
        count = min(k, exact.shape[1])
        picked = indices[row, token, :, :count]
        assert (np.diff(picked, prepend=-1) > 0).all()
        theirs = np.take_along_axis(exact, picked, 1)
        best = np.sort(exact)[:, exact.shape[1] - count :]
        np.testing.assert_allclose(np.sort(theirs), best, 2 * tolerance)
        np.testing.assert_allclose(values[row, token, :, :count], theirs, tolerance)
        indices[row, token, :, :count] = -1
    assert (indices == -1).all()


@pytest.mark.parametrize("implementation", ["triton", "xla"])
def test_ties_and_scores_of_zero_go_to_the_earlier_block(implementation):
    query, key = jnp.ones((1, 1, 2, 8)), jnp.ones((1, 20, 1, 8))
    options = {"k": 6, "block_size": 4, "ratio": 2, "query_offset": 37}
    for lse in (0.0, 1e9):
        found = pick(query, key, jnp.full((1, 1, 2), lse), **options, implementation=implementation)
        assert found.ravel().tolist() == [0, 1, 2, 7, 8, 9]


@pytest.mark.parametrize(("length", "keys"), [(0, 0), (3, 0), (9, 2)])
def test_a_sequence_shorter_than_a_block_selects_that_block(length, keys):
    found = pick(**operands((1, length, keys, 2, 1, 8), ratio=4), k=4, ratio=4)
    np.testing.assert_array_equal(found, np.tile([0, -1, -1, -1], (1, length, 1, 1)))


def test_emulated_kernels_stay_in_their_buffers():
    with emulated_devices(), own_kernels.accesses_outside() as strays:
        inputs = operands((1, 11, 5, 3, 1, 72), ratio=2)
        for placing in ({"segment_ids": PACKED[:, 25:36]}, {"query_offset": 2**31 - 1}):
            pick(**inputs, k=4, ratio=2, block_size=6, **placing).tolist()
    assert strays and not any(strays)


def test_export_with_a_symbolic_length():
    shapes = "1, 2 * t, 2, 8", "1, t, 1, 8", "1, 2 * t, 2"
    inputs = tuple(operands((1, 12, 6, 2, 1, 8), ratio=2).values())
    run = jax.jit(functools.partial(pick, k=5, ratio=2, block_size=2, implementation="xla"))
    exported = jax.export.export(run)(*jax.export.symbolic_args_specs(inputs, shapes))
    np.testing.assert_array_equal(exported.call(*inputs), run(*inputs))


@pytest.mark.parametrize("key_heads", [1, 2])
def test_heads_split_in_a_partly_manual_mesh(key_heads):
    run = functools.partial(pick, k=3, ratio=1, block_size=1, last_blocks=0)
    with emulated_devices() as devices:
        inputs = operands((2, 8, 8, 4, key_heads, 8), ratio=1)
        expected = run(**inputs)
        with jax.set_mesh(make_mesh(devices, (2, 2), jax.sharding.AxisType.Explicit)):
            specs = dict.fromkeys(inputs, jax.P("x", None, "y")) | {"key": jax.P("x")}
            mapped = jax.shard_map(lambda x: run(**x), out_specs=jax.P("x"), axis_names={"x"})
            np.testing.assert_array_equal(jax.jit(mapped)(jax.device_put(inputs, specs)), expected)


def test_vmap_and_no_gradient():
    inputs = operands((2, 8, 8, 2, 1, 8), ratio=1)
    run = functools.partial(pick, k=2, ratio=1, block_size=1, last_blocks=0, return_values=True)
    lanes = jax.vmap(run)(**{name: x[:, None] for name, x in inputs.items()})
    np.testing.assert_array_equal(lanes.indices[:, 0], run(**inputs).indices)
    gradients = jax.grad(lambda x: run(**x).values[:, -1, :, 1].sum())(inputs)
    assert not any(x.any() for x in gradients.values())


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"lse": np.ones((1, 8, 1), np.float32)}, ValueError, "lse must have the shape"),
        ({"block_size": 6}, ValueError, "block_size must be a multiple of ratio, 4"),
        ({"k": 3}, ValueError, "k must leave room for the 4 blocks"),
        ({"last_blocks": -1}, ValueError, "last_blocks must"),
    ],
)
def test_bad_arguments(changes, error, words):
    with pytest.raises(error, match=re.escape(words)):
        pick(**operands((1, 8, 2, 2, 1, 8), ratio=4) | changes, ratio=4)


def test_kernels_compile(monkeypatch):
    monkeypatch.setattr(triton, "_STAGES", 1)
    own_kernels.assert_compiles(lambda x: pick(**x, ratio=4), operands((1, 8, 2, 2, 1, 8), ratio=4))
