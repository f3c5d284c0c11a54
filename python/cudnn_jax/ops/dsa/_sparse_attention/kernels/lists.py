"""A row's heads and its list of keys, as rows of matrices."""

import triton
import triton.language as tl


@triton.jit
def keys(indices, row, slot, P: tl.constexpr):
    """The rows of `key_value` in these slots, and which slots are used."""
    index = tl.load(indices + row * P.slots + slot, slot < P.slots, -1)
    return row // P.length * P.keys + index, (index >= 0) & (index < P.keys)
