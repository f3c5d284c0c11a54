import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cudnn_jax
from cudnn_jax.ops import nsa
from cudnn_jax.ops.nsa._selection_attention import op, triton
from tests.support import machine, own_kernels
from tests.support.compare import assert_same
from tests.support.nsa import AttentionSuite, assert_attends, make_inputs, mask
from tests.support.own_kernels import with_gradients
from tests.support.sequences import segment_ids
from tests.support.transforms import emulated_devices, sampled_suite

pytestmark = pytest.mark.usefixtures("kernels")
attend = functools.partial(nsa.selection_attention_forward_jax, implementation="triton")
PACKED = segment_ids([(3, 13), (-1, 2), (4, 1), (3, 9), (-1, 1)], [(0, 2), (1, 24)])
LONG = segment_ids([(0, 201), (1, 30), (-1, 7), (2, 162)])


def lists(inputs, slots, block_size):
    """With repeats, slots out of range, a block that all share, and a query with none."""
    (batch, length), (_, keys, key_heads, _) = inputs["query"].shape[:2], inputs["key"].shape
    shape = batch, length, key_heads, slots
    indices = np.random.default_rng(slots).integers(-1, keys // block_size + 2, shape)
    indices[..., -1], indices[:, -1, 0, :2] = 0, [2**31 - 1, -(2**31)]
    indices[:, length // 2, -1] = 2**32 // block_size
    return indices


def selected(inputs, block_indices, block_size, block_counts=None, is_causal=True, **placing):
    def sees(row, token, position, start, end, keys):
        found = []
        for head, listed in enumerate(block_indices[row, token]):
            count = None if block_counts is None else max(block_counts[row, token, head], 0)
            found.append(np.isin((keys - start) // block_size, listed[:count]))
        return found & (keys >= start) & (keys < (start + position + 1 if is_causal else end))

    return mask(inputs, sees, **placing)


CASES = [
    ((2, 26, 26, 6, 2, 24, 10), 3, 4, "bfloat16", {"segment_ids": PACKED, "scale": -0.3}),
    ((2, 5, 150, 2, 1, 80, 16), 3, 48, "float32", {"query_offset": np.array([140, -2])}),
    ((2, 26, 26, 2, 2, 8, 8), 4, 3, "float16", {"segment_ids": PACKED, "is_causal": False}),
    ((1, 400, 400, 32, 2, 128, 128), 4, 64, "bfloat16", {}),
    ((1, 400, 400, 32, 2, 192, 128), 4, 64, "bfloat16", {"segment_ids": LONG}),
    ((2, 70, 333, 8, 2, 64, 64), 5, 128, "float16", {"is_causal": False}),
    ((3, 1, 500, 16, 1, 128, 128), 16, 16, "bfloat16", {"query_offset": np.array([499, 9, 700])}),
    ((1, 90, 90, 128, 1, 256, 256), 3, 32, "bfloat16", {}),
    ((1, 90, 90, 20, 1, 256, 200), 3, 64, "float32", {}),
    ((1, 40, 300, 3, 3, 33, 7), 100, 1, "float16", {"query_offset": 260}),
    ((2, 3, 3, 1, 1, 1, 1), 2, 64, "bfloat16", {}),
]


@pytest.mark.parametrize(
    ("sizes", "slots", "block_size", "dtype", "options"), machine.first(CASES, 3)
)
def test_values_and_gradients(sizes, slots, block_size, dtype, options, monkeypatch):
    monkeypatch.setattr(triton, "_SHORTEST_CHUNK", 8)
    inputs = make_inputs(*sizes, dtype)
    indices = lists(inputs, slots, block_size)
    options = options | {"block_indices": indices, "block_size": block_size}
    if not options.get("is_causal", True):
        options["block_counts"] = np.random.default_rng(0).integers(
            -1, slots + 2, indices.shape[:3]
        )
    assert_attends(attend, inputs, selected(inputs, **options), ("triton", "xla"), **options)


def test_nan_in_a_listed_key_shows_and_large_logits_do_not_overflow():
    inputs, indices = make_inputs(1, 2, 4, 2, 1, 8, 8), np.arange(2).reshape(1, 2, 1, 1)
    inputs["key"] = inputs["key"].at[0, 0, 0, 5].set(jnp.nan)
    run = functools.partial(attend, block_size=2, is_causal=False, scale=1e4)
    ours, plain = (
        run(**inputs, block_indices=indices, implementation=i) for i in ("triton", "xla")
    )
    assert jnp.isnan(ours[0, 0]).all() and jnp.isnan(plain[0, 0]).all()
    assert_same(ours[0, 1], plain[0, 1])


def test_nan_reaches_neither_padding_nor_the_keys_of_another_sequence():
    inputs, ids = make_inputs(1, 8, 8, 2, 1, 8, 8), segment_ids([(0, 3), (1, 4), (-1, 1)])
    options = {
        "block_indices": np.zeros((1, 8, 1, 1), int),
        "block_size": 2**30,
        "segment_ids": ids,
    }
    out, pull_back = jax.vjp(lambda x: attend(**x, **options), inputs)
    (gradients,) = pull_back(out.at[0, 1].set(jnp.nan))
    assert all(jnp.isfinite(x[0, 3:]).all() for x in gradients.values())
    inputs = {name: x.at[0, 1].set(jnp.nan) for name, x in inputs.items()}
    out, gradients = with_gradients(lambda x: attend(**x, **options), inputs)
    assert not any(x[0, 7].any() for x in (out, *gradients.values()))


@pytest.mark.parametrize("name", ["query", "key", "value"])
def test_one_gradient_alone(name):
    inputs = make_inputs(1, 6, 6, 2, 1, 8, 8)
    run = functools.partial(attend, block_indices=lists(inputs, 3, 2), block_size=2)
    _, alone = with_gradients(lambda x: run(**inputs | {name: x}), inputs[name])
    assert_same(alone, with_gradients(lambda x: run(**x), inputs)[1][name])


@pytest.mark.parametrize("sizes", [(0, 2, 2, 3), (1, 0, 2, 3), (1, 2, 0, 3), (1, 2, 2, 0)])
def test_empty_arrays(sizes):
    indices = np.zeros((*sizes[:2], 1, sizes[3]), int)
    inputs = make_inputs(*sizes[:3], 2, 1, 8, 4)
    out, gradients = with_gradients(lambda x: attend(**x, block_indices=indices), inputs)
    assert out.shape == (*sizes[:2], 2, 4)
    assert not any(x.any() for x in (out, *gradients.values()))


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"query": np.ones((3, 2, 8))}, ValueError, "query must be [B, T, N, D]"),
        ({"value": np.ones((1, 6, 1, 8))}, TypeError, "value must have the dtype of query"),
        ({"block_indices": np.ones((1, 3, 2, 4), int)}, ValueError, "[B, T, K] = [1, 3, 1]"),
        ({"block_indices": np.ones((1, 3, 1, 4))}, TypeError, "block_indices must"),
        ({"block_counts": np.ones(3, int)}, ValueError, "block_counts must have the shape"),
        ({"block_size": 0}, ValueError, "block_size must"),
        ({"segment_ids": np.ones((1, 3), int)}, ValueError, "key must have T = 3 rows, got 6"),
        ({"segment_ids": np.ones((1, 3), int), "query_offset": 1}, ValueError, "does not go with"),
        (make_inputs(1, 3, 6, 2, 1, 264, 8), cudnn_jax.UnsupportedError, "at most 256"),
        (make_inputs(1, 3, 6, 130, 1, 8, 8), cudnn_jax.UnsupportedError, "128 for each key head"),
    ],
)
def test_bad_arguments(changes, error, words):
    inputs = make_inputs(1, 3, 6, 2, 1, 8, 8) | {"block_indices": np.ones((1, 3, 1, 4), int)}
    with pytest.raises(error, match=re.escape(words)):
        attend(**inputs | changes)


def test_kernels_compile(monkeypatch):
    monkeypatch.setattr(triton, "_TILES", dict.fromkeys(triton._TILES, [(16, 16, 1)] * 2))
    inputs = make_inputs(1, 3, 6, 2, 1, 72, 8)
    run = functools.partial(attend, block_indices=lists(inputs, 3, 2), block_size=2)
    own_kernels.assert_compiles(functools.partial(with_gradients, lambda x: run(**x)), inputs)


def test_emulated_kernels_stay_in_their_buffers(monkeypatch):
    monkeypatch.setattr(triton, "_SHORTEST_CHUNK", 8)
    with emulated_devices(), own_kernels.accesses_outside() as strays:
        inputs = make_inputs(1, 9, 9, 3, 1, 72, 5)
        for placing in ({"segment_ids": PACKED[1:, :9]}, {"query_offset": 2**31 - 1}):
            options = placing | {"block_indices": lists(inputs, 3, 4), "block_size": 4}
            with_gradients(lambda x, options=options: attend(**x, **options), inputs)[0].tolist()
    assert strays and not any(strays)


@pytest.mark.gpu
def test_many_queries_on_few_blocks_give_the_same_bits_each_time():
    inputs = make_inputs(2, 4000, 300, 16, 1, 128, 128)
    indices = lists(inputs, 4, 64)
    run = functools.partial(attend, block_indices=indices, is_causal=False)
    seen = selected(inputs, indices, 64, is_causal=False)
    with cudnn_jax.config(reproducible=True):
        assert_attends(run, inputs, seen, ["triton"])
        both = jax.jit(functools.partial(with_gradients, lambda x: run(**x)))
        first = jax.tree.leaves(both(inputs))
        for _ in range(10):
            assert all(map(jnp.array_equal, jax.tree.leaves(both(inputs)), first))


@sampled_suite
class TestSelectionAttention(AttentionSuite):
    op, keys = op.SELECTION, 5
    functions = nsa.selection_attention_forward_jax, nsa.selection_attention_backward_jax

    def options(self, inputs):
        lists = *inputs["query"].shape[:2], inputs["key"].shape[2], 2
        indices = jnp.broadcast_to(jnp.array([1, -1]), lists)
        return {"block_indices": indices, "block_size": 3, "query_offset": 3, "scale": 0.25}
