"""Inside a kernel: parts of a softmax."""

import triton
import triton.language as tl

LOG2_E, LN_2 = tl.constexpr(1.4426950408889634), tl.constexpr(0.6931471805599453)
HIDDEN = tl.constexpr(float("-inf"))


@triton.jit
def finite(peak):
    return tl.where(peak == HIDDEN, 0.0, peak)


@triton.jit
def exp(x):
    """In half the instructions of `tl.exp`, which cares for subnormal numbers.

    Give it the whole difference. Scaling the two sides first overflows under a huge bias.
    """
    return tl.exp2(x * LOG2_E)


@triton.jit
def advance(logits, peak, total):
    """For logits in units of log(2): their weights, the earlier sums' factor, peak and total."""
    higher = tl.maximum(peak, tl.max(logits, 1))
    weights = tl.exp2(logits - finite(higher)[:, None])
    decay = tl.exp2(peak - finite(higher))
    return weights, decay, higher, total * decay + tl.sum(weights, 1)
