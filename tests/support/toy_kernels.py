"""Kernels that try what the runtime offers, and that no op needs yet."""

import triton
import triton.language as tl


@triton.jit
def scale(x, out, ROWS: tl.constexpr, BLOCK: tl.constexpr, FACTOR: tl.constexpr):
    """Through tensor descriptors, which need scratch memory."""
    source = tl.make_tensor_descriptor(x, [ROWS, 64], [64, 1], [BLOCK, 64])
    target = tl.make_tensor_descriptor(out, [ROWS, 64], [64, 1], [BLOCK, 64])
    corner = [tl.program_id(0) * BLOCK, 0]
    target.store(corner, source.load(corner) * FACTOR)


@triton.jit
def touch(x, ACCESS: tl.constexpr, FIRST: tl.constexpr):
    """Eight numbers, of which the last is masked."""
    i = tl.arange(0, 8)
    if ACCESS == "reads":
        tl.load(x + FIRST + i, i < 7)
    elif ACCESS == "writes":
        tl.store(x + FIRST + i, 1.0, i < 7)
    else:
        tl.atomic_add(x + FIRST + i, 1.0, i < 7)
