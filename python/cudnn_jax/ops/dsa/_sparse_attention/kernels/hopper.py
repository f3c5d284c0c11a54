"""The 16-bit forward pass on Hopper, in Gluon. It takes the arguments of that in `general.py`.

One warpgroup gathers the keys. Two others share 64 heads: each takes half of a tile's keys for the
logits, and half of the channels for the result, which then fills its registers.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from cudnn_jax.ops._hopper_kernels import barriers
from cudnn_jax.ops._softmax_kernels import HIDDEN, LN_2, LOG2_E, finite
from cudnn_jax.ops.dsa._sparse_attention.kernels import lists

_SIDE, _STAGES, _COPYING_WARPS = gl.constexpr(64), gl.constexpr(2), gl.constexpr(4)
_SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(128, 16, rank=2))


class _Shared(NamedTuple):
    queries: Any
    keys: Any
    weights: Any
    is_full: Any
    is_free: Any


@gluon.jit
def attend(query, key_value, indices, lengths, sinks, out, lse, P: gl.constexpr):
    dtype: gl.constexpr = query.dtype.element_ty
    shared = _Shared(
        _buffers(dtype, 1, P),
        _buffers(dtype, _STAGES, P),
        gl.allocate_shared_memory(dtype, [_SIDE, _SIDE], _SWIZZLED),
        barriers(_STAGES, 32 * _COPYING_WARPS),
        barriers(_STAGES, 1),
    )
    tiles = gl.cdiv(gl.load(lengths + gl.program_id(0) // P.head_tiles), _SIDE)
    gl.warp_specialize(
        [
            (_multiply, (shared, tiles, indices, sinks, out, lse, P)),
            (_gather, (shared, tiles, indices, query, key_value, P)),
        ],
        worker_num_warps=[_COPYING_WARPS],
        worker_num_regs=[40],
    )


@gluon.constexpr_function
def _in_registers(width):
    return gl.NVMMADistributedLayout([3, 0], [4, 2], [16, width // 2, 16])


@gluon.constexpr_function
def _in_memory(warps):
    return gl.BlockedLayout([1, 8], [4, 8], [warps, 1], [1, 0])


@gluon.jit
def _buffers(dtype: gl.constexpr, COUNT: gl.constexpr, P: gl.constexpr):
    """For the channels of the values, and for any others."""
    parts = (gl.allocate_shared_memory(dtype, [COUNT, _SIDE, P.value_width], _SWIZZLED),)
    if P.rest:
        parts += (gl.allocate_shared_memory(dtype, [COUNT, _SIDE, P.rest], _SWIZZLED),)
    return parts


@gluon.jit
def _row_and_heads(LAYOUT: gl.constexpr, P: gl.constexpr):
    heads = gl.program_id(0) % P.head_tiles * _SIDE + gl.arange(0, _SIDE, gl.SliceLayout(1, LAYOUT))
    return (gl.program_id(0) // P.head_tiles).to(gl.int64), heads


@gluon.jit
def _gather(shared, tiles, indices, query, key_value, P: gl.constexpr):
    LAYOUT: gl.constexpr = _in_memory(_COPYING_WARPS)
    row, head = _row_and_heads(LAYOUT, P)
    if tiles > 0:
        _copy(shared.queries, 0, query, row * P.heads + head, head < P.heads, P)
    for tile in range(tiles):
        slot = tile * _SIDE + gl.arange(0, _SIDE, gl.SliceLayout(1, LAYOUT))
        keys, is_used = lists.keys(indices, row, slot, P)
        mbarrier.wait(shared.is_free.index(tile % _STAGES), (tile // _STAGES + 1) % 2)
        _copy(shared.keys, tile % _STAGES, key_value, keys, is_used, P)
        async_copy.mbarrier_arrive(shared.is_full.index(tile % _STAGES), increment_count=False)


@gluon.jit
def _copy(buffers, stage, x, rows, exists, P: gl.constexpr):
    """Rows that do not exist become zeros."""
    ACROSS: gl.constexpr = gl.SliceLayout(0, _in_memory(_COPYING_WARPS))
    for part in gl.static_range(len(buffers)):
        columns = part * P.value_width + gl.arange(0, buffers[part].shape[2], ACROSS)
        at = x + rows[:, None] * P.width + columns[None, :]
        async_copy.async_copy_global_to_shared(buffers[part].index(stage), at, exists[:, None])


@gluon.jit
def _multiply(shared, tiles, indices, sinks, out, lse, P: gl.constexpr):
    V: gl.constexpr = P.value_width
    LOGITS: gl.constexpr = _in_registers(_SIDE)
    row, head = _row_and_heads(LOGITS, P)
    sink = gl.full([_SIDE], HIDDEN, gl.float32, gl.SliceLayout(1, LOGITS))
    if sinks is not None:
        sink = LOG2_E * gl.load(sinks + head, head < P.heads, 0.0).to(gl.float32)
    peak, totals = sink, gl.zeros([_SIDE, _SIDE], gl.float32, LOGITS)
    mixed = gl.zeros([_SIDE, V], gl.float32, _in_registers(V))
    for tile in range(tiles):
        stage, slot = tile % _STAGES, tile * _SIDE + gl.arange(0, _SIDE, gl.SliceLayout(0, LOGITS))
        mbarrier.wait(shared.is_full.index(stage), tile // _STAGES % 2)
        hopper.fence_async_shared()
        is_used = lists.keys(indices, row, slot, P)[1]
        products = gl.zeros([_SIDE, _SIDE], gl.float32, LOGITS)
        for part in gl.static_range(len(shared.keys)):
            q, k = shared.queries[part].index(0), shared.keys[part].index(stage).permute((1, 0))
            products = hopper.warpgroup_mma(q, k, products, use_acc=part > 0, is_async=True)
        products = hopper.warpgroup_mma_wait(0, (products,))

        logits = gl.where(is_used[None, :], products * (P.scale * LOG2_E), HIDDEN)
        higher = gl.maximum(peak, gl.max(logits, 1))
        weights = gl.exp2(logits - finite(higher)[:, None])
        decay, peak = gl.exp2(peak - finite(higher)), higher
        shared.weights.store(weights.to(out.dtype.element_ty))
        totals = totals * decay[:, None] + weights
        mixed *= _for_each_channel(decay, V)
        hopper.fence_async_shared()
        gl.thread_barrier()
        values = shared.keys[0].index(stage)
        mixed = hopper.warpgroup_mma(shared.weights, values, mixed, is_async=True)
        mixed = hopper.warpgroup_mma_wait(0, (mixed,))
        gl.thread_barrier()
        mbarrier.arrive(shared.is_free.index(stage))

    total = gl.sum(totals, 1) + gl.exp2(sink - finite(peak))
    gl.store(lse + row * P.heads + head, LN_2 * (peak + gl.log2(total)), head < P.heads)
    mixed *= _for_each_channel(gl.where(total == 0, 0.0, 1 / total), V)
    _store(out, mixed, shared.queries[0].index(0), P)


@gluon.jit
def _for_each_channel(x, V: gl.constexpr):
    return gl.convert_layout(x, gl.SliceLayout(1, _in_registers(V)), True)[:, None]


@gluon.jit
def _store(out, mixed, staging, P: gl.constexpr):
    LAYOUT: gl.constexpr = _in_memory(gl.num_warps())
    row, head = _row_and_heads(LAYOUT, P)
    staging.store(mixed.to(staging.dtype))
    columns = gl.arange(0, P.value_width, gl.SliceLayout(0, LAYOUT))
    at = out + (row * P.heads + head)[:, None] * P.value_width + columns[None, :]
    gl.store(at, staging.load(LAYOUT), (head < P.heads)[:, None])
