"""Inside a kernel: parts of a softmax."""

import triton
import triton.language as tl

LOG2_E, LN_2 = tl.constexpr(1.4426950408889634), tl.constexpr(0.6931471805599453)
HIDDEN = tl.constexpr(float("-inf"))


@triton.jit
def finite(peak):
    return tl.where(peak == HIDDEN, 0.0, peak)


@triton.jit
def advance(logits, peak, total):
    """For logits in units of log(2): their weights, the earlier sums' factor, peak and total."""
    higher = tl.maximum(peak, tl.max(logits, 1))
    weights = tl.exp2(logits - finite(higher)[:, None])
    decay = tl.exp2(peak - finite(higher))
    return weights, decay, higher, total * decay + tl.sum(weights, 1)
