import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import cudnn_jax
from cudnn_jax import ops
from cudnn_jax.ops import KeyIntervals
from cudnn_jax.ops._sdpa.op import FLEX
from tests.support import machine, own_kernels
from tests.support.attention import Case, assert_matches, cotangents_for, ours, visible
from tests.support.compare import assert_same, normal
from tests.support.transforms import TransformSuite, sampled_suite

pytestmark = pytest.mark.usefixtures("kernels")

attend = functools.partial(ops.flex_attention_forward_jax, implementation="triton")
LENGTH = 300
ROW, COLUMN = np.indices((LENGTH, LENGTH))
IDS = np.array([[5] * 100 + [2] * 170 + [-1] * 30, [0] * 3 + [-1] * 7 + [0] * 150 + [1] * 140])
RUNS = np.cumsum(np.diff(IDS, prepend=9) != 0, 1)
SAME = ((RUNS[:, :, None] == RUNS[:, None]) & (IDS != -1)[:, :, None])[:, None]
PREFIXES = np.array([20, 200])
causal, window = (functools.partial(f, LENGTH) for f in (KeyIntervals.causal, KeyIntervals.window))


def documents():
    """JAX remembers the dtype that it gave an array, even once `enable_x64` has changed."""
    return KeyIntervals.documents(IDS.copy())


MASKS = {
    "causal documents": (lambda: causal() & documents(), SAME & (COLUMN <= ROW)),
    "causal": (causal, COLUMN <= ROW),
    "offsets": (lambda: causal(offset=-PREFIXES), ROW - PREFIXES[:, None, None, None] >= COLUMN),
    "window": (lambda: window((30, 4), offset=2), (COLUMN >= ROW - 28) & (COLUMN <= ROW + 6)),
    "huge window": (lambda: window(2**40, offset=2**31 - 1), COLUMN >= 0),
    "documents": (documents, SAME),
    "prefix": (
        lambda: KeyIntervals.prefix_lm(LENGTH, PREFIXES),
        (COLUMN <= ROW) | (PREFIXES[:, None, None, None] > COLUMN),
    ),
    "sinks and window": (
        lambda: (window(9) | KeyIntervals(0, 4)) & (causal() | KeyIntervals(290, 999)),
        ((abs(ROW - COLUMN) <= 9) | (COLUMN < 4)) & ((COLUMN <= ROW) | (COLUMN >= 290)),
    ),
}


def options_of(case, intervals):
    options = {name: x for name, x in case.options().items() if x is not None and x is not False}
    return options | {"intervals": intervals}


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("name", MASKS)
def test_helpers(name, x64):
    make, expected = MASKS[name]
    with jax.enable_x64(x64):
        mask = jax.jit(make)().to_mask(LENGTH)
    np.testing.assert_array_equal(*np.broadcast_arrays(mask, expected))


def test_ends_beyond_int32_do_not_wrap():
    assert KeyIntervals(np.array([3 - 2**32]), 2**32 + 3).to_mask(8).all()


def test_a_traced_offset_of_64_bits_may_be_negative():
    with jax.enable_x64():
        mask = causal(offset=jnp.int64(-5)).to_mask(LENGTH)
    np.testing.assert_array_equal(mask[0, 0], COLUMN <= ROW - 5)


@pytest.mark.parametrize("name", machine.sampled(MASKS, 7))
def test_common_masks(name):
    case, (make, seen) = Case(queries=LENGTH, keys=LENGTH, heads=2, key_heads=1), MASKS[name]
    seen = np.broadcast_to(seen, case.logits_shape())
    assert_matches(case.inputs(), {"intervals": make()}, seen=seen, implementation="triton")


@pytest.mark.parametrize("seed", machine.sampled(range(12), 8))
def test_random_intervals(seed):
    """They overlap, are reversed, and reach the ends of int32."""
    rng = np.random.default_rng(seed)
    case = Case(
        queries=int(rng.choice([1, 77, 260])),
        keys=int(rng.choice([5, 128, 400])),
        heads=2,
        key_heads=int(rng.choice([1, 2])),
        head_dim=int(rng.choice([12, 64, 128])),
        dtype=str(rng.choice(["bfloat16", "float16"])),
        through_lse=seed % 2 == 0,
    )
    if seed % 4 == 0:
        case = dataclasses.replace(
            case, score_mod="per_head", sinks="n", softcap=4.0, max_logit=True
        )
    shape = (*case.logits_shape(rng.choice(["bnt", "t", "bt", "n"]))[:3], rng.choice([1, 2, 5]))
    starts = rng.integers(-50, case.keys + 20, shape, np.int32)
    stops = starts + rng.integers(-30, case.keys, shape, np.int32)
    starts[rng.random(shape) < 0.05], stops[rng.random(shape) < 0.05] = -(2**31), 2**31 - 1
    key = np.arange(case.keys)
    mask = ((starts[..., None] <= key) & (key < stops[..., None])).any(3)
    options = options_of(case, KeyIntervals(starts, stops))
    seen = visible(case.logits_shape(), options | {"mask": mask})
    implementation = "xla" if seed == 8 else "triton"
    assert_matches(
        case.inputs(),
        options,
        seen=seen,
        through_lse=case.through_lse,
        implementation=implementation,
    )


def test_blocks_outside_the_intervals_are_not_visited():
    """A weight of 0 would not stop their NaN."""
    case = Case(batch=1, queries=130, keys=512, heads=1)
    inputs, intervals = case.inputs(), KeyIntervals([[5, 384]], [[100, 600]])
    spoilt = inputs | {name: inputs[name].at[:, 128:384].set(jnp.nan) for name in ("key", "value")}
    seen = np.broadcast_to(intervals.to_mask(512), case.logits_shape())
    options = {"intervals": intervals}
    assert_matches(spoilt, options, seen=seen, oracle_inputs=inputs, implementation="triton")


@pytest.mark.parametrize("shape", [(0,), (1,)], ids=["none", "empty"])
def test_no_interval_gives_zeros(shape):
    inputs = Case(queries=130).inputs()
    options = {"intervals": KeyIntervals(np.ones(shape, int), np.ones(shape, int))}
    results = ours(inputs, options, cotangents_for(inputs), False, "triton")
    assert (results.pop("lse") == -np.inf).all()
    assert not any(x.any() for x in results.values())


def test_intervals_follow_vmap_and_need_no_batch():
    q, k, v = Case(batch=2, queries=40, keys=40, heads=1).inputs().values()
    prefixes = jnp.array([3, 30])
    mapped = jax.vmap(lambda q, k, v, n: attend(q, k, v, KeyIntervals.prefix_lm(40, n)))
    expected = attend(q, k, v, KeyIntervals.prefix_lm(40, prefixes), implementation="xla")
    assert_same(mapped(q, k, v, prefixes), expected)
    assert_same(jax.vmap(attend)(q, k, v, KeyIntervals.prefix_lm(40, prefixes)), expected)


def test_union_on_an_explicit_mesh():
    def union(ids):
        return (KeyIntervals.documents(ids) | KeyIntervals(0, 2)).to_mask(LENGTH)

    mesh = jax.make_mesh((2,), ("x",), (AxisType.Explicit,), devices=jax.devices("cpu")[:2])
    with jax.set_mesh(mesh):
        mask = jax.jit(union)(jax.device_put(IDS, jax.P("x")))
    np.testing.assert_array_equal(mask, SAME | (COLUMN < 2))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda f: f(np.ones((8, 8), bool)), TypeError, "intervals must be an ops.KeyIntervals"),
        (lambda f: f(KeyIntervals(0.0, 3)), TypeError, "intervals.starts must hold integers"),
        (lambda f: f(KeyIntervals.causal(9)), ValueError, "intervals must broadcast to"),
        (lambda f: f(KeyIntervals(0, np.arange(8))), ValueError, "one axis is ambiguous"),
        (lambda f: f(KeyIntervals(0, 2**70)), ValueError, "intervals.stops holds an integer"),
        (lambda f: f(KeyIntervals([[0, 1]], [[1, 2, 3]])), ValueError, "must broadcast together"),
        (lambda f: KeyIntervals.causal(8) | causal(), ValueError, "of both intervals must"),
        (lambda f: KeyIntervals.causal(8, offset=IDS), ValueError, "offset must be one integer"),
        (lambda f: KeyIntervals.window(8, None), TypeError, "local_window_size must be"),
        (lambda f: KeyIntervals.documents(3), ValueError, "segment_ids must be"),
        (
            lambda f: f(KeyIntervals(0, 3), implementation="cudnn"),
            cudnn_jax.UnsupportedError,
            "no such",
        ),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(functools.partial(attend, *Case(queries=8, keys=8).inputs().values()))


def test_backward_takes_no_mask_of_sdpa():
    q = jnp.ones((8, 1, 16), jnp.bfloat16)
    with pytest.raises(TypeError, match="is_causal is not an argument"):
        ops.flex_attention_backward_jax(
            q, q, q[..., 0], q, q, q, KeyIntervals(0, 8), is_causal=True
        )


@pytest.mark.thorough
def test_kernels_compile():
    inputs = Case(queries=LENGTH, keys=LENGTH).inputs()
    options = {"intervals": MASKS["sinks and window"][0]()}
    own_kernels.assert_compiles(
        lambda x: ours(x, options, cotangents_for(x), False, "triton"), inputs
    )


@sampled_suite
class TestTransforms(TransformSuite):
    op, implementation = FLEX, "triton"
    intervals = KeyIntervals(np.arange(16)[:, None] - 5, np.arange(16)[:, None] + 1)

    def inputs(self, seed):
        shapes = {"query": (2, 16, 4, 16), "key": (2, 16, 2, 16), "value": (2, 16, 2, 16)}
        return {name: normal([seed, i], shape) for i, (name, shape) in enumerate(shapes.items())}

    def forward(self, inputs, implementation):
        return attend(**inputs, intervals=self.intervals, implementation=implementation)

    def backward(self, d_out, inputs, implementation):
        others = {"intervals": self.intervals, "implementation": implementation}
        out, lse = attend(**inputs, **others, return_residual=True)
        gradients = ops.flex_attention_backward_jax(d_out, out, lse, **inputs, **others)
        return {name: getattr(gradients, name) for name in inputs}
