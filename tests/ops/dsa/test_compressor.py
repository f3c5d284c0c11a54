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
from cudnn_jax.ops.dsa._compressor import op, triton
from tests.support import machine, own_kernels
from tests.support.compare import assert_same, normal
from tests.support.own_kernels import assert_matches, with_gradients
from tests.support.sequences import segment_ids, sequences
from tests.support.transforms import TransformSuite, emulated_devices, make_mesh

pytestmark = pytest.mark.usefixtures("kernels")
PACKED = segment_ids(
    [(0, 3), (1, 13), (-1, 5), (0, 4), (2, 1), (3, 9)], [(-1, 2), (7, 8), (8, 18), (-1, 7)]
)


def make_inputs(shape, ratio, dtype="bfloat16", seed=0):
    return {
        "x": normal([seed, 0], shape, dtype),
        "logits": normal([seed, 1], shape, dtype),
        "position_bias": normal([seed, 2], (ratio, shape[2]), "float32"),
    }


def compress(inputs, implementation="triton", **options):
    return dsa.compressor_forward_jax(**inputs, **options, implementation=implementation)


def by_sequences(inputs, overlap=False, segment_ids=None):
    """Lists each window's tokens and columns."""
    x, logits, bias = (inputs[name] for name in ("x", "logits", "position_bias"))
    ids, ratio = np.zeros(x.shape[:2]) if segment_ids is None else segment_ids, len(bias)
    width = x.shape[2] // (1 + overlap)
    windows = np.full((len(x), x.shape[1] // ratio, (1 + overlap) * ratio), -1)
    for row, first, length in sequences(ids):
        for block in range(length // ratio):
            tokens = np.arange((block - overlap) * ratio, (block + 1) * ratio)
            windows[row, first // ratio + block] = np.where(tokens < 0, -1, first + tokens)
    slots = np.arange(windows.shape[2])[:, None]
    columns = slots // ratio * width + np.arange(width)
    at = np.arange(len(x))[:, None, None, None], windows[..., None], columns[None, None]
    sums = logits[at] + bias[slots % ratio, columns][None, None]
    return (jax.nn.softmax(sums, 2, where=windows[..., None] >= 0) * x[at]).sum(2)


@pytest.mark.parametrize(
    ("shape", "ratio", "dtype", "options"),
    machine.sampled(
        [
            ((2, 35, 24), 4, "bfloat16", {"overlap": True, "segment_ids": PACKED}),
            ((1, 70, 1024), 4, "bfloat16", {"overlap": True}),
            ((2, 23, 10), 3, "float32", {"overlap": True}),
            ((2, 35, 7), 2, "float16", {"segment_ids": PACKED}),
            ((1, 300, 40), 128, "bfloat16", {}),
            ((1, 400, 128), 128, "bfloat16", {"overlap": True}),
            ((1, 1, 1), 1, "float32", {}),
            ((2, 35, 2), 3, "float32", {"overlap": True, "segment_ids": PACKED}),
        ],
        2,
    ),
)
def test_values_and_gradients(shape, ratio, dtype, options, monkeypatch):
    monkeypatch.setattr(triton, "_ENOUGH_WARPS", 4)
    inputs = make_inputs(shape, ratio, dtype)
    for implementation in ("triton", "xla"):
        ours = functools.partial(compress, implementation=implementation, **options)
        assert_matches(ours, functools.partial(by_sequences, **options), inputs)


@pytest.mark.parametrize("implementation", ["triton", "xla"])
def test_nan_outside_the_windows_changes_nothing(implementation):
    inputs = make_inputs((2, 35, 8), 4)
    run = functools.partial(compress, implementation=implementation, overlap=True)
    run = functools.partial(with_gradients, functools.partial(run, segment_ids=PACKED))
    clean = run(inputs)
    is_unused = jax.grad(lambda x: by_sequences(x, True, PACKED).sum())(inputs)["x"] == 0
    assert is_unused[PACKED == -1].all() and not is_unused.all()
    spoilt = {name: jnp.where(is_unused, jnp.nan, inputs[name]) for name in ("x", "logits")}
    assert jax.tree.all(jax.tree.map(np.array_equal, run(inputs | spoilt), clean))


@pytest.mark.parametrize("implementation", ["triton", "xla"])
def test_extreme_logits(implementation):
    logits = jnp.array([[-jnp.inf, -jnp.inf, 3e38, -3e38], [-jnp.inf, 0, -3e38, -3e38]])[None]
    inputs = {"x": jnp.arange(1.0, 9.0).reshape(1, 2, 4), "logits": logits}
    inputs["position_bias"] = jnp.zeros((2, 4))
    out, gradients = with_gradients(lambda x: compress(x, implementation), inputs)
    assert out.ravel().tolist() == [0, 6, 3, 6]
    assert all(jnp.isfinite(x).all() for x in gradients.values())


@pytest.mark.parametrize("shape", [(0, 8, 4), (2, 0, 4), (2, 3, 4), (2, 8, 0)])
@pytest.mark.parametrize("is_packed", [False, True])
def test_nothing_to_pool(shape, is_packed):
    ids = np.zeros(shape[:2], np.int32) if is_packed else None
    run = functools.partial(compress, overlap=True, segment_ids=ids)
    out, gradients = with_gradients(run, make_inputs(shape, 4))
    assert out.shape == (shape[0], shape[1] // 4, shape[2] // 2)
    assert not any(x.any() for x in gradients.values())


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"x": np.ones((4, 6))}, ValueError, "x must be [B, T, D]"),
        ({"x": np.ones((1, 4, 5)), "overlap": True}, ValueError, "x must be [B, T, 2 * D]"),
        ({"logits": np.ones((1, 4, 1))}, ValueError, "logits must have the shape of x"),
        ({"position_bias": np.ones(6)}, ValueError, "position_bias must be [R, 6]"),
        ({"position_bias": np.ones((0, 6))}, ValueError, "position_bias must be [R, 6]"),
        ({"segment_ids": np.ones(4, int)}, ValueError, "segment_ids must have the shape"),
        (make_inputs((1, 300, 1), 257), cudnn_jax.UnsupportedError, "at most 256 tokens"),
    ],
)
def test_bad_arguments(changes, error, words):
    with pytest.raises(error, match=re.escape(words)):
        compress(make_inputs((1, 4, 6), 2) | changes)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_packed_rows_on_emulated_devices(axis_type):
    def run(inputs, ids):
        return with_gradients(functools.partial(compress, segment_ids=ids), inputs)

    with emulated_devices() as devices:
        inputs = make_inputs((2, 35, 4), 4)
        expected = run(inputs, PACKED)
        with jax.set_mesh(make_mesh(devices, (2, 1), axis_type)):
            placed = {
                n: jax.device_put(x, P("x") if x.ndim == 3 else P()) for n, x in inputs.items()
            }
            assert_same(jax.jit(run)(placed, jax.device_put(PACKED, P("x"))), expected)


def test_kernels_compile():
    run = functools.partial(compress, overlap=True, segment_ids=PACKED)
    own_kernels.assert_compiles(functools.partial(with_gradients, run), make_inputs((2, 35, 64), 4))


class TestCompressor(TransformSuite):
    op = op.COMPRESSOR
    implementation = "triton"

    def inputs(self, seed):
        return make_inputs((2, 2, 8), 2, seed=seed)

    def forward(self, inputs, implementation):
        return compress(inputs, implementation)

    def backward(self, d_out, inputs, implementation):
        out, saved = compress(inputs, implementation, return_residual=True)
        return vars(
            dsa.compressor_backward_jax(d_out, out, saved, **inputs, implementation=implementation)
        )
