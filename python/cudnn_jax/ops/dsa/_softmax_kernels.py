"""What the family's Triton kernels share for a softmax."""

import triton
import triton.language as tl

LOG2_E, LN_2 = tl.constexpr(1.4426950408889634), tl.constexpr(0.6931471805599453)
HIDDEN = tl.constexpr(float("-inf"))


@triton.jit
def finite(peak):
    return tl.where(peak == HIDDEN, 0.0, peak)
