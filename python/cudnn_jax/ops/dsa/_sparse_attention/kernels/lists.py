"""A row's heads and its list of keys, as rows of matrices."""

import triton
import triton.language as tl

LOG2_E, LN_2 = tl.constexpr(1.4426950408889634), tl.constexpr(0.6931471805599453)
HIDDEN = tl.constexpr(float("-inf"))


@triton.jit
def keys(indices, row, slot, P: tl.constexpr):
    """The rows of `key_value` in these slots, and which slots are used."""
    index = tl.load(indices + row * P.slots + slot, slot < P.slots, -1)
    return row // P.length * P.keys + index, (index >= 0) & (index < P.keys)


@triton.jit
def finite(peak):
    return tl.where(peak == HIDDEN, 0.0, peak)
