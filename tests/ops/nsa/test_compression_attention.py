import functools
import re

import jax
import numpy as np
import pytest

import cudnn_jax
from cudnn_jax.ops import nsa
from cudnn_jax.ops._sdpa.triton import hopper
from cudnn_jax.ops.nsa._compression_attention import op
from tests.support import machine
from tests.support.nsa import AttentionSuite, assert_attends, make_inputs, mask
from tests.support.own_kernels import with_gradients
from tests.support.sequences import segment_ids
from tests.support.transforms import emulated_devices, sampled_suite

pytestmark = pytest.mark.usefixtures("kernels")
attend = nsa.compression_attention_forward_jax
PACKED = segment_ids([(3, 13), (-1, 2), (4, 2), (3, 8), (-1, 1)], [(0, 5), (1, 21)])
LONG = segment_ids([(0, 601), (1, 15), (-1, 7), (2, 377)])

CASES = [
    ((2, 26, 8, 4, 2, 24, 8), 3, "bfloat16", {"segment_ids": PACKED, "scale": -0.3}),
    ((1, 1024, 64, 16, 2, 192, 128), 16, "bfloat16", {}),
    ((2, 5, 30, 2, 1, 8, 8), 4, "float32", {"query_offset": np.array([100, -2])}),
    ((2, 22, 7, 6, 2, 16, 8), 4, "float16", {}),
    ((2, 1023, 31, 16, 1, 128, 128), 32, "bfloat16", {}),
    ((1, 1000, 62, 8, 2, 128, 128), 16, "float16", {"segment_ids": LONG}),
    ((1, 9, 1, 2, 2, 64, 64), 8, "bfloat16", {}),
    ((1, 40, 40, 2, 2, 64, 64), 1, "bfloat16", {}),
]


@pytest.mark.parametrize(("sizes", "ratio", "dtype", "options"), machine.sampled(CASES, 3))
def test_values_and_gradients(sizes, ratio, dtype, options):
    def sees(row, token, position, start, end, keys):
        own = keys - start // ratio
        return (own >= 0) & ((own + 1) * ratio - 1 <= position)

    inputs = make_inputs(*sizes, dtype)
    seen, implementations = (
        mask(inputs, sees, **options),
        ["triton", "xla"] + ["cudnn"] * (not options),
    )
    assert_attends(attend, inputs, seen, implementations, ratio=ratio, **options)


@pytest.mark.parametrize(
    ("keys", "width", "on_hopper", "expected"),
    [
        (2, 128, False, "triton"),
        (2, 192, True, "cudnn"),
        (4096, 128, False, "cudnn"),
        (4096, 128, True, "triton"),
    ],
)
def test_default_implementation(monkeypatch, keys, width, on_hopper, expected):
    monkeypatch.setattr(hopper, "has_hopper", lambda _: on_hopper)
    inputs = jax.eval_shape(lambda: make_inputs(1, 4 * keys, keys, 8, 1, width, 128))
    both = functools.partial(with_gradients, lambda x: attend(**x, ratio=4))
    with emulated_devices():
        choices = cudnn_jax.explain(both, inputs)
    jax.clear_caches()
    assert [choice.implementation for choice in choices] == [expected] * 2


@pytest.mark.parametrize("sizes", [(0, 4, 1), (1, 0, 0), (1, 3, 0), (1, 3, 1)])
def test_empty_arrays_and_a_sequence_shorter_than_the_ratio(sizes):
    inputs = make_inputs(*sizes, 2, 1, 8, 4)
    out, gradients = with_gradients(lambda x: attend(**x, ratio=4, implementation="triton"), inputs)
    assert out.shape == (*sizes[:2], 2, 4)
    assert not any(x.any() for x in (out, *gradients.values()))


@pytest.mark.parametrize(
    ("keys", "options", "error", "words"),
    [
        (3, {}, TypeError, "'ratio'"),
        (3, {"ratio": 2**31 - 1}, ValueError, f"ratio must be from 1 to {2**30}"),
        (2, {"ratio": 4}, ValueError, "key must have T // ratio = 3 rows or more, got 2"),
        (4, {"ratio": 4, "segment_ids": np.ones((1, 12), int)}, ValueError, "= 3 rows, got 4"),
        (3, {"ratio": 4, "query_offset": 0}, cudnn_jax.UnsupportedError, "no query_offset"),
    ],
)
def test_bad_arguments(keys, options, error, words):
    with pytest.raises(error, match=re.escape(words)):
        attend(**make_inputs(1, 12, keys, 2, 1, 8, 8), **options, implementation="cudnn")


@sampled_suite
class TestCompressionAttention(AttentionSuite):
    op, keys, implementation = op.COMPRESSION, 2, "cudnn"
    functions = attend, nsa.compression_attention_backward_jax

    def options(self, inputs):
        return {"ratio": 2, "scale": 0.25}
