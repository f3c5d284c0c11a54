"""What passes from the copying warp to the two warpgroups, and from those back to memory."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from cudnn_jax.ops import _hopper_kernels as rings
from cudnn_jax.ops._hopper_kernels import in_registers, stage, swizzled
from cudnn_jax.ops._sdpa.triton import problem

ROWS, WIDTH = gl.constexpr(problem.WARPGROUP_ROWS), gl.constexpr(problem.HOPPER_WIDTH)
UPPER, LOWER = gl.constexpr(0), gl.constexpr(1)
_READERS = gl.constexpr(2)


class Stream(NamedTuple):
    source: Any
    buffers: Any
    ring: Any


@gluon.jit
def tokens(x, X: gl.constexpr, LENGTH: gl.constexpr, P: gl.constexpr, COPIES: gl.constexpr = 1):
    """A descriptor of tiles. It reads zeros beyond a sequence or a head, and writes nothing."""
    STRIDE: gl.constexpr = X.heads * COPIES * X.size
    return tma.make_tensor_descriptor(
        x,
        [P.batch, X.heads * COPIES, X.length, X.size],
        [X.length * STRIDE, X.size, STRIDE, 1],
        [1, 1, LENGTH, WIDTH],
        swizzled(4),
    )


@gluon.jit
def stream(x, X: gl.constexpr, LENGTH: gl.constexpr, STAGES: gl.constexpr, P: gl.constexpr):
    buffers = gl.allocate_shared_memory(x.dtype.element_ty, [STAGES, LENGTH, WIDTH], swizzled(2))
    return Stream(tokens(x, X, LENGTH, P), buffers, rings.ring(STAGES, _READERS))


@gluon.jit
def fetch(stream, turn, batch, head, first, FURTHER_BYTES: gl.constexpr = 0):
    """Gives the barrier, on which a further copy may count too."""
    is_full = rings.claim(stream.ring, turn)
    mbarrier.expect(is_full, stream.buffers.shape[1] * WIDTH * 2 + FURTHER_BYTES)
    rings.load(stream.source, (batch, head, first, 0), is_full, stage(stream.buffers, turn))
    return is_full


@gluon.jit
def take(stream, turn):
    rings.wait(stream.ring.is_full, turn)
    return stage(stream.buffers, turn)


@gluon.jit
def release(stream, turn):
    rings.release(stream.ring, turn)


@gluon.jit
def queue(counter):
    """Of the jobs after a program's first, which has its own number."""
    slots = gl.allocate_shared_memory(gl.int32, [2, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return Stream(counter, slots, rings.ring(2, _READERS))


@gluon.jit
def draw(queue, turn):
    job = gl.atomic_add(queue.source, 1, sem="relaxed") + gl.num_programs(0)
    is_full = rings.claim(queue.ring, turn)
    stage(queue.buffers, turn).store(gl.full([1], job, gl.int32, _in_every_thread(1)))
    mbarrier.arrive(is_full)
    return job


@gluon.jit
def receive(queue, turn):
    job = gl.sum(take(queue, turn).load(_in_every_thread(4)), 0)
    release(queue, turn)
    return job


@gluon.constexpr_function
def _in_every_thread(warps):
    return gl.BlockedLayout([1], [32], [warps], [0])


@gluon.jit
def begin_pairs(a, b):
    """The product of each row of `a` with each row of `b`."""
    COLUMNS: gl.constexpr = b.shape[0]
    unused = gl.zeros([ROWS, COLUMNS], gl.float32, in_registers(COLUMNS))
    return hopper.warpgroup_mma(a, b.permute((1, 0)), unused, use_acc=False, is_async=True)


@gluon.jit
def as_factor(x):
    return gl.convert_layout(x, gl.DotOperandLayout(0, in_registers(WIDTH), 2), True)


@gluon.jit
def staging(x):
    """Where a warpgroup puts a result for a copy to take."""
    return gl.allocate_shared_memory(x.dtype.element_ty, [ROWS, WIDTH], swizzled(2))


@gluon.jit
def refill(buffer, x):
    tma.store_wait(0)
    gl.thread_barrier()  # Only the thread that began the last copy has waited for it.
    buffer.store(x)


@gluon.jit
def write(descriptor, x, buffer, batch, head, first):
    refill(buffer, x.to(buffer.dtype))
    hopper.fence_async_shared()
    block = rings.as_block_of(descriptor, buffer)
    tma.async_copy_shared_to_global(descriptor, (batch, head, first, 0), block)
