"""What the Gluon kernels share: layouts, and rings of buffers between a program's warps."""

from typing import Any, NamedTuple

from triton._C.libtriton import ir
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma


class Ring(NamedTuple):
    """The barriers of some stages. Their `turn`-th use falls on the stage `turn % stages`."""

    is_full: Any
    is_free: Any


@gluon.constexpr_function
def in_registers(width):
    """As a warpgroup's tensor cores leave their sums."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 16])


@gluon.constexpr_function
def swizzled(rank):
    return gl.NVMMASharedLayout(128, 16, rank=rank)


@gluon.jit
def barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    found = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for number in gl.static_range(COUNT):
        mbarrier.init(found.index(number), ARRIVALS)
    return found


@gluon.jit
def ring(STAGES: gl.constexpr, READERS: gl.constexpr):
    return Ring(barriers(STAGES, 1), barriers(STAGES, READERS))


@gluon.jit
def stage(buffers, turn):
    return buffers.index((gl.cast(turn, gl.uint32) % buffers.shape[0]).to(gl.int32))


@gluon.jit
def wait(signals, turn):
    mbarrier.wait(
        stage(signals, turn), (gl.cast(turn, gl.uint32) // signals.shape[0] % 2).to(gl.int32)
    )


@gluon.jit
def claim(ring, turn):
    """Waits until the readers have left the stage, and gives the barrier that tells them."""
    wait(ring.is_free, turn + ring.is_free.shape[0])
    return stage(ring.is_full, turn)


@gluon.jit
def release(ring, turn):
    mbarrier.arrive(stage(ring.is_free, turn))


@gluon.jit
def as_block_of(descriptor, buffer):
    return buffer._reinterpret(descriptor.dtype, descriptor.block_shape, descriptor.layout)


@gluon.jit
def load(descriptor, at, is_full, buffer):
    tma.async_copy_global_to_shared(descriptor, at, is_full, as_block_of(descriptor, buffer))


@gl._core.builtin
def add_to(descriptor, at, buffer, _semantic=None):
    """A copy to memory that adds. Triton 3.6 has the instruction, and Gluon no name for it."""
    at = _semantic._convert_to_ir_values(at, require_i64=False)
    kind = ir.DESCRIPTOR_REDUCE_KIND.ADD
    _semantic.builder.create_async_tma_reduce(kind, descriptor.handle, at, buffer.handle)


@gluon.jit
def packed(x, dtype: gl.constexpr):
    """Rounded, as pairs in 32 bits. Across a loop, a lone 16-bit number takes a register."""
    PACK: gl.constexpr = f"cvt.rn.{'bf16' if dtype == gl.bfloat16 else 'f16'}x2.f32 $0, $2, $1;"
    numbers = x.reshape(x.shape[0], x.shape[1] // 2, 2).split()
    return gl.inline_asm_elementwise(PACK, "=r,f,f", numbers, gl.int32, True, 1)


@gluon.jit
def unpacked(pairs, dtype: gl.constexpr):
    WIDTH: gl.constexpr = 2 * pairs.shape[1]
    low, high = gl.inline_asm_elementwise(
        "mov.b32 {$0, $1}, $2;", "=h,=h,r", [pairs], (gl.int16, gl.int16), False, 1
    )
    bits = gl.join(low, high).reshape(pairs.shape[0], WIDTH)
    return gl.convert_layout(bits, in_registers(WIDTH), True).to(dtype, bitcast=True)
