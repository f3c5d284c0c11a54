"""Rounding that the Triton kernels share."""

import triton
import triton.language as tl


@triton.jit
def as_factor(x, dtype: tl.constexpr):
    """For a product on tensor cores. They truncate float32, so it gets half a unit of TF32."""
    if dtype == tl.float32:
        rounded = (x.to(tl.int32, bitcast=True) + 0x1000).to(tl.float32, bitcast=True)
        return tl.where(x == x, rounded, x)
    else:
        return x.to(dtype)
