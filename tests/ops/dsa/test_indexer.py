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
from cudnn_jax.ops._sparse.top_k import parts
from cudnn_jax.ops.dsa._indexer import op, triton
from tests.support import machine, own_kernels
from tests.support.compare import assert_same, normal
from tests.support.own_kernels import assert_rounded, with_gradients
from tests.support.sequences import lists, segment_ids, sequences
from tests.support.transforms import (
    TransformSuite,
    collectives,
    emulated_devices,
    make_mesh,
    sampled_suite,
)

pytestmark = pytest.mark.usefixtures("kernels")
PACKED = segment_ids([(0, 3), (1, 70), (-1, 5), (0, 72)], [(-1, 2), (7, 1), (8, 140), (-1, 7)])


def make_inputs(batch, length, keys, heads, width, dtype="bfloat16", seed=0):
    """Their products are exact, so that rounding moves none across the kink of the ReLU."""
    shapes = {"query": (batch, length, heads, width), "key": (batch, keys, width)}
    inputs = {
        name: jnp.round(8 * normal([seed, i], shape, dtype)) / 8
        for i, (name, shape) in enumerate(shapes.items())
    }
    return inputs | {"weights": normal([seed, 2], (batch, length, heads), dtype)}


def index(inputs, implementation="triton", **options):
    return dsa.indexer_forward_jax(**inputs, **options, implementation=implementation)


def by_heads(inputs, indices=None, scale=1.0, ratio=1, query_offset=0, segment_ids=None):
    query, key, weights = (inputs[name] for name in ("query", "key", "weights"))
    (batch, length), keys = query.shape[:2], key.shape[1]
    is_seen = np.zeros((batch, length, keys), bool)
    offsets = np.broadcast_to(query_offset, batch)
    for row, first, count in sequences(
        np.zeros((batch, length)) if segment_ids is None else segment_ids
    ):
        for t in range(count):
            seen = max((int(offsets[row]) + t + 1) // ratio, 0)
            is_seen[row, first + t, first // ratio : first // ratio + seen] = True
    z = jnp.einsum("bthd,bsd->hbts", query, key, precision="highest")
    scores = scale * (jnp.moveaxis(weights, 2, 0)[..., None] * jnp.where(z > 0, z, 0)).sum(0)
    scores = jnp.where(is_seen, scores, -jnp.inf)
    if indices is None:
        return scores
    picked = jnp.take_along_axis(scores, indices.clip(0, keys - 1), 2)
    return jnp.where((indices >= 0) & (indices < keys), picked, -jnp.inf)


CASES = [
    ((2, 150, 37, 3, 24), "bfloat16", {"ratio": 4, "segment_ids": PACKED, "scale": -0.3}),
    ((1, 9, 600, 64, 128), "bfloat16", {"query_offset": 591}),
    ((2, 5, 90, 5, 16), "float16", {"query_offset": 80, "indices": lists(2, 5, 90, 70)}),
    ((2, 150, 150, 16, 32), "float16", {"segment_ids": PACKED}),
    ((3, 7, 300, 20, 7), "float32", {"query_offset": np.array([-3, 2**31 - 1, 290]), "ratio": 2}),
    ((1, 6, 300, 64, 128), "bfloat16", {"query_offset": 294, "indices": lists(1, 6, 300, 256)}),
    ((1, 1, 1, 1, 1), "bfloat16", {}),
    ((1, 3, 70, 128, 256), "float32", {"query_offset": 66}),
    ((1, 3, 70, 64, 256), "float32", {"query_offset": 66, "indices": lists(1, 3, 70, 40)}),
    ((1, 300, 300, 64, 128), "float32", {}),
]


@pytest.mark.parametrize(("sizes", "dtype", "options"), machine.sampled(CASES, 2))
def test_values_and_gradients(sizes, dtype, options):
    inputs = make_inputs(*sizes, dtype)
    exact = {name: x.astype(jnp.float32) for name, x in inputs.items()}
    scores, gradients = with_gradients(functools.partial(by_heads, **options), exact)
    machine.fill_free_memory_with_nan()
    for implementation in ("triton", "xla"):
        run = functools.partial(index, implementation=implementation, **options)
        actual, pulled = with_gradients(run, inputs)
        np.testing.assert_array_equal(actual == -jnp.inf, scores == -jnp.inf)
        assert_rounded(*(jnp.where(x == -jnp.inf, 0, x) for x in (actual, scores)))
        # TF32 has float16's precision. A factor is rounded, and then the result.
        rounded = "float16" if dtype == "float32" else dtype
        assert all(x.dtype == dtype for x in pulled.values())
        assert_rounded({n: x.astype(rounded) for n, x in pulled.items()}, gradients, roundings=3)


@pytest.mark.parametrize("indices", [None, lists(1, 4, 6, 5)], ids=["dense", "listed"])
def test_cotangents_of_hidden_keys_are_ignored_and_nan_in_a_key_shows(indices):
    inputs, run = make_inputs(1, 4, 6, 2, 8), functools.partial(index, indices=indices)
    out, pull_back = jax.vjp(run, inputs)
    clean, spoilt = (pull_back(jnp.where(out == -jnp.inf, x, 1.0)) for x in (0.0, jnp.nan))
    assert jax.tree.all(jax.tree.map(np.array_equal, spoilt, clean))
    out = run(inputs | {"key": inputs["key"].at[0, 0, 3].set(jnp.nan)})
    assert jnp.isnan(out[0, 1:, 0]).all()


@pytest.mark.parametrize("indices", [None, lists(2, 5, 6, 4)], ids=["dense", "listed"])
def test_loss_is_the_divergence_from_the_target(indices):
    inputs, options = make_inputs(2, 5, 6, 2, 8), {"indices": indices, "query_offset": -1}
    is_seen = np.asarray(index(inputs, **options) > -jnp.inf)
    target = np.random.default_rng(0).random(is_seen.shape, np.float32).round(1)
    target[1, 3] = 0

    def by_rows(inputs):
        scores, loss = by_heads(inputs, **options), jnp.zeros((2, 5))
        for row in np.ndindex(loss.shape):
            shares = target[row][is_seen[row]]
            if shares.any():
                softmax = jax.nn.softmax(scores[row][is_seen[row]])
                terms = jax.scipy.special.rel_entr(shares / shares.sum(), softmax)
                loss = loss.at[row].set(terms.sum())
        return loss

    given = options | {"target": np.where(is_seen, target, np.nan), "implementation": "triton"}
    ours = with_gradients(lambda x: dsa.indexer_loss_forward_jax(**x, **given), inputs)
    assert_same(ours, with_gradients(by_rows, {n: x.astype("float32") for n, x in inputs.items()}))
    loss, saved = dsa.indexer_loss_forward_jax(**inputs, **given, return_residual=True)
    direct = dsa.indexer_loss_backward_jax(jnp.ones_like(loss), loss, saved, **inputs, **given)
    assert_same(vars(direct), jax.grad(lambda x: by_rows(x).sum())(inputs))


@pytest.mark.parametrize("size", [1e-9, 1e6])
def test_float16_takes_cotangents_of_any_size(size):
    def gradient(inputs, implementation):
        def loss(weights):
            return size * index(inputs | {"weights": weights}, implementation, query_offset=9).sum()

        return jax.grad(loss)(inputs["weights"].astype("float32"))

    inputs = make_inputs(1, 4, 6, 2, 8, "float16")
    assert_same(gradient(inputs, "triton"), gradient(inputs, "xla"))


def test_nan_in_padding_changes_nothing():
    ids, inputs = segment_ids([(0, 2), (-1, 1), (1, 3)]), make_inputs(1, 6, 6, 3, 8)
    run = functools.partial(with_gradients, functools.partial(index, segment_ids=ids))
    spoilt = {name: x.at[:, 2].set(jnp.nan) for name, x in inputs.items()}
    assert jax.tree.all(jax.tree.map(np.array_equal, run(spoilt), run(inputs)))


def test_an_infinite_key_does_not_meet_the_heads_that_fill_a_tile():
    ones = jnp.ones((1, 1, 3, 1))
    inputs = {"query": ones, "key": jnp.full((1, 1, 1), -jnp.inf), "weights": ones[..., 0]}
    assert index(inputs).item() == 0


def test_the_loss_takes_a_shared_cotangent_on_emulated_devices():
    def backward(inputs):
        given = inputs | {"target": jnp.ones((len(inputs["key"]), 4, 4))}
        loss, saved = dsa.indexer_loss_forward_jax(**given, return_residual=True)
        return dsa.indexer_loss_backward_jax(jnp.ones(loss.shape), loss, saved, **given)

    with emulated_devices() as devices:
        inputs, mesh = make_inputs(2, 4, 4, 2, 8), make_mesh(devices, (2, 1), AxisType.Auto)
        mapped = jax.shard_map(backward, mesh=mesh, in_specs=P("x"), out_specs=P("x"))
        assert_same(jax.jit(mapped)(inputs), backward(inputs))


@pytest.mark.parametrize("name", ["query", "key", "weights"])
@pytest.mark.parametrize("indices", [None, lists(1, 4, 6, 5)], ids=["dense", "listed"])
def test_one_gradient_alone(name, indices):
    inputs, run = make_inputs(1, 4, 6, 2, 8), functools.partial(index, indices=indices)
    _, alone = with_gradients(lambda x: run(inputs | {name: x}), inputs[name])
    assert_same(alone, with_gradients(run, inputs)[1][name])


@pytest.mark.parametrize("sizes", [(0, 2, 2, 1, 4), (1, 0, 2, 1, 4), (1, 2, 0, 1, 4)])
def test_empty_arrays(sizes):
    inputs = make_inputs(*sizes)
    out, gradients = with_gradients(index, inputs)
    assert out.shape == sizes[:3] and not any(x.any() for x in gradients.values())
    picked = dsa.indexer_top_k_forward_jax(**inputs, k=3, implementation="triton")
    np.testing.assert_array_equal(picked, np.full((*sizes[:2], 3), -1))
    assert (index(inputs, indices=picked) == -jnp.inf).all()


def test_packed_sequences_are_compressed_and_scored_as_if_alone():
    ids, inputs = segment_ids([(0, 6), (1, 11), (-1, 2), (0, 9)]), make_inputs(1, 28, 28, 2, 8)

    def scores(tokens, **packing):
        query, x, weights = (inputs[name][:, tokens] for name in ("query", "key", "weights"))
        key = dsa.compressor_forward_jax(x, x, jnp.zeros((4, 8)), **packing)
        return index({"query": query, "key": key, "weights": weights}, ratio=4, **packing)

    packed = scores(slice(None), segment_ids=ids)
    for _, first, length in sequences(ids):
        own, entries = slice(first, first + length), slice(first // 4, first // 4 + length // 4)
        np.testing.assert_allclose(packed[:, own, entries], scores(own), rtol=1e-5)
        assert (packed.at[:, own, entries].set(-jnp.inf)[:, own] == -jnp.inf).all()


@pytest.mark.parametrize("implementation", ["triton", "xla"])
@pytest.mark.parametrize(
    ("keys", "options"),
    [(75, {"ratio": 2, "segment_ids": PACKED[:, 60:90]}), (200, {"query_offset": 150})],
)
def test_top_k_in_parts_equals_top_k_of_the_scores(keys, options, implementation, monkeypatch):
    monkeypatch.setattr(parts, "SCORES_AT_ONCE", 1)
    monkeypatch.setattr(triton, "ROWS_TO_FILL_A_GPU", 16)
    inputs = make_inputs(2, 30, 15 if "ratio" in options else keys, 2, 8)
    inputs["weights"] = jnp.round(inputs["weights"])  # The scores are exact, and many are tied.
    picking = {"k": 5, "tie_break": "last", "implementation": implementation}
    machine.fill_free_memory_with_nan()
    actual = dsa.indexer_top_k_forward_jax(**inputs, **options, **picking)
    expected = dsa.top_k_forward_jax(index(inputs, "xla", **options), **picking)
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("implementation", ["triton", "xla"])
def test_top_k_never_holds_the_scores(implementation):
    def pick(*inputs):
        return dsa.indexer_top_k_forward_jax(*inputs, 64, implementation=implementation)

    shapes = (1, 65536, 4, 16), (1, 65536, 16), (1, 65536, 4)
    lowered = jax.jit(pick).lower(*(jax.ShapeDtypeStruct(x, jnp.bfloat16) for x in shapes))
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 4 * 65536**2 / 16


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_picking_and_training_with_queries_on_emulated_devices(axis_type, monkeypatch):
    monkeypatch.setattr(parts, "SCORES_AT_ONCE", 1)
    monkeypatch.setattr(triton, "ROWS_TO_FILL_A_GPU", 2)

    def pick(inputs, **options):
        return dsa.indexer_top_k_forward_jax(**inputs, k=2, **options, implementation="triton")

    def run(inputs, ids):
        def scores(x):
            out = index(x, indices=pick(x, segment_ids=ids), segment_ids=ids)
            return jnp.where(out == -jnp.inf, 0, out)

        return with_gradients(scores, inputs)

    with emulated_devices() as devices:
        inputs, ids = make_inputs(2, 6, 6, 2, 8), segment_ids([(0, 2), (1, 4)], [(0, 5), (-1, 1)])
        expected = run(inputs, ids)
        with jax.set_mesh(make_mesh(devices, (2, 2), axis_type)):
            specs = {name: P("x") if name == "key" else P("x", "y") for name in inputs}
            placed = jax.device_put(inputs, specs)
            assert_same(jax.jit(run)(placed, jax.device_put(ids, P("x", "y"))), expected)
            assert collectives(pick, placed) == set()


def test_listed_key_gradients_are_not_reproducible():
    run = functools.partial(index, indices=lists(1, 4, 6, 5))
    with (
        cudnn_jax.config(reproducible=True),
        pytest.raises(cudnn_jax.UnsupportedError, match="order"),
    ):
        with_gradients(run, make_inputs(1, 4, 6, 2, 8))


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"query": np.ones((4, 2, 8))}, ValueError, "query must be [B, T, H, D]"),
        ({"key": np.ones((1, 6, 1, 8))}, ValueError, "key must be [B, S, D] = [1, S, 8]"),
        ({"key": jnp.ones((1, 6, 8), "float16")}, TypeError, "key must have the dtype of query"),
        ({"weights": np.ones((1, 4))}, ValueError, "weights must have the shape"),
        ({"indices": np.ones((4, 2), int)}, ValueError, "indices must be [1, 4, K]"),
        ({"ratio": 0}, ValueError, "ratio must be from 1"),
        ({"query_offset": [1, 2]}, ValueError, "query_offset must broadcast"),
        ({"segment_ids": np.ones((1, 4), int)}, ValueError, "key must have T = 4 rows"),
        ({"segment_ids": np.ones((1, 4), int), "query_offset": 0}, ValueError, "does not go with"),
        ({"precision": "highest"}, cudnn_jax.UnsupportedError, "on tensor cores"),
    ],
)
def test_bad_arguments(changes, error, words):
    with pytest.raises(error, match=re.escape(words)):
        index(make_inputs(1, 4, 6, 2, 8, "float32") | changes)


@pytest.mark.parametrize(("sizes", "dtype", "options"), [CASES[0], CASES[2]])
def test_kernels_compile(sizes, dtype, options):
    run = functools.partial(with_gradients, functools.partial(index, **options))
    own_kernels.assert_compiles(run, make_inputs(*sizes, dtype))


@sampled_suite
class TestIndexer(TransformSuite):
    op = op.DENSE
    implementation = "triton"

    def inputs(self, seed):
        return make_inputs(2, 2, 5, 4, 8, seed=seed)

    def forward(self, inputs, implementation):
        return index(inputs, implementation, query_offset=9, scale=0.25)

    def backward(self, d_out, inputs, implementation):
        options = {"query_offset": 9, "scale": 0.25, "implementation": implementation}
        out, saved = index(inputs, **options, return_residual=True)
        return vars(dsa.indexer_backward_jax(d_out, out, saved, **inputs, **options))
