import numpy as np
import pytest

from cudnn_jax.ops import nsa
from cudnn_jax.ops._sdpa.op import SDPA
from tests.support import machine
from tests.support.nsa import AttentionSuite, assert_attends, make_inputs, mask
from tests.support.sequences import segment_ids

pytestmark = pytest.mark.usefixtures("kernels")
attend = nsa.sliding_window_attention_forward_jax
PACKED = segment_ids([(3, 13), (-1, 2), (4, 2), (3, 8), (-1, 1)], [(0, 5), (1, 21)])

CASES = [
    ((2, 26, 26, 4, 2, 16, 8), {"local_window_size": (9, 0), "segment_ids": PACKED}, "cudnn"),
    (
        (2, 3, 30, 2, 1, 8, 8),
        {"local_window_size": 4, "query_offset": np.array([28, -1])},
        "triton",
    ),
    ((1, 20, 20, 2, 2, 8, 8), {"local_window_size": (2, 3), "is_causal": False}, "cudnn"),
    ((1, 700, 700, 16, 1, 192, 128), {}, "cudnn"),
]


@pytest.mark.parametrize(("sizes", "options", "implementation"), machine.first(CASES, 2))
def test_values_and_gradients(sizes, options, implementation):
    before, after = np.broadcast_to(options.get("local_window_size", (511, 0)), 2)
    after *= not options.get("is_causal", True)

    def sees(row, token, position, start, end, keys):
        is_near = (keys - start >= position - before) & (keys - start <= position + after)
        return is_near & (keys >= start) & (keys < end) & (position >= 0)

    inputs, spoils = make_inputs(*sizes), "segment_ids" in options
    seen = mask(inputs, sees, **options)
    assert_attends(attend, inputs, seen, [implementation, "xla"], spoils, **options)


@pytest.mark.thorough
class TestSlidingWindowAttention(AttentionSuite):
    op, keys, implementation = SDPA, 4, "cudnn"
    functions = attend, nsa.sliding_window_attention_backward_jax

    def options(self, inputs):
        return {"local_window_size": 2, "scale": 0.25, "checkpoint_name": SDPA.name}
