"""The 16-bit products on Hopper, in Gluon. They take the arguments of those in `general.py`.

A program stays on its processor, and takes jobs of 128 x 256 in turn. One warp copies the factors
into a ring of stages. Two warpgroups each multiply half of the rows, and hold the rounded result
back: they finish it a quarter at a time, while the tensor cores work on the next job.

Everything is copied in square blocks, whose layout in shared memory lets four of them stand for one
wide matrix. So a gate's and an up weight are multiplied by one instruction.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from cudnn_jax.ops._grouped_gemm.kernels import jobs as job_list
from cudnn_jax.ops._grouped_gemm.kernels.general import gated
from cudnn_jax.ops._hopper_kernels import (
    as_block_of,
    barriers,
    in_registers,
    load,
    packed,
    swizzled,
    unpacked,
)

_SIDE = gl.constexpr(64)
_HALVES, _QUARTERS = gl.constexpr(2), gl.constexpr(4)
_UPPER, _LOWER = gl.constexpr(0), gl.constexpr(1)
_STAGE_BYTES = gl.constexpr((2 + 4) * 64 * 64 * 2)
_FAR = gl.constexpr(2**30)


class _Ring(NamedTuple):
    left: Any
    right: Any
    is_full: Any
    is_free: Any


@gluon.jit
def product(
    jobs,
    counts,
    a,
    second_a,
    weight,
    second_weight,
    bias,
    second_bias,
    router_weight,
    out,
    gate,
    up,
    P: gl.constexpr,
):
    N: gl.constexpr = P.schedule.columns
    lefts, rights, results = (_rows(a, P.depth),), (_weights(weight, 0, P),), (_rows(out, N),)
    if second_a is not None:
        lefts += (_rows(second_a, P.depth),)
    if second_weight is not None:
        rights += (_weights(second_weight, 1, P),)
    if gate is not None:
        results += (_rows(gate, N), _rows(up, N))
    _run(jobs, counts, lefts, rights, results, (bias, second_bias, router_weight), P)


@gluon.jit
def weight_gradient(jobs, counts, a, d_out, out, P: gl.constexpr):
    N: gl.constexpr = P.schedule.columns
    result = _matrices(out, P.lanes * P.schedule.experts, P.depth, N)
    _run(jobs, counts, (_rows(a, P.depth),), (_rows(d_out, N),), (result,), (None, None, None), P)


@gluon.jit
def _run(jobs, counts, lefts, rights, results, terms, P: gl.constexpr):
    STAGES: gl.constexpr = P.schedule.tile.stages
    ring = _Ring(
        _blocks(lefts[0].dtype, STAGES * _HALVES),
        _blocks(lefts[0].dtype, STAGES * _QUARTERS),
        barriers(STAGES, 1),
        barriers(STAGES, _HALVES),
    )
    hopper.fence_async_shared()
    count = gl.load(counts + gl.program_id(1))
    upper, lower = _blocks(lefts[0].dtype, 2), _blocks(lefts[0].dtype, 2)
    gl.warp_specialize(
        [
            (_multiply, (jobs, count, ring, lefts, results, terms, upper, _UPPER, P)),
            (_multiply, (jobs, count, ring, lefts, results, terms, lower, _LOWER, P)),
            (_copy, (jobs, count, ring, lefts, rights, P)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[232, 40],
    )


@gluon.jit
def _blocks(dtype: gl.constexpr, COUNT: gl.constexpr):
    return gl.allocate_shared_memory(dtype, [COUNT, _SIDE, _SIDE], swizzled(2))


@gluon.jit
def _rows(x, WIDTH: gl.constexpr):
    """With `_until`, a view of `x` that ends at any row, beyond which a copy skips or gives zeros.

    The third axis has the bound. The second moves it to the row, and the first takes away the
    third's length again, since addresses wrap around. A base before the array would be simpler,
    but a copy that passes a bound reads at the base.
    """
    return tma.make_tensor_descriptor(
        x,
        [_FAR + 1, _FAR + 1, _FAR, WIDTH],
        [2**34 - WIDTH, WIDTH, WIDTH, 1],
        [1, 1, _SIDE, _SIDE],
        swizzled(4),
    )


@gluon.jit
def _until(end, row, column):
    return _FAR, end, _FAR - end + row, column


@gluon.jit
def _matrices(x, COUNT: gl.constexpr, HEIGHT: gl.constexpr, WIDTH: gl.constexpr):
    return tma.make_tensor_descriptor(
        x, [COUNT, HEIGHT, WIDTH], [HEIGHT * WIDTH, WIDTH, 1], [1, _SIDE, _SIDE], swizzled(3)
    )


@gluon.jit
def _weights(x, NUMBER: gl.constexpr, P: gl.constexpr):
    if P.is_transposed:
        return _matrices(x, P.matrices[NUMBER], P.schedule.columns, P.depth)
    else:
        return _matrices(x, P.matrices[NUMBER], P.depth, P.schedule.columns)


@gluon.jit
def _steps(job, lefts, P: gl.constexpr):
    """An empty group takes one, which multiplies zeros."""
    _, start, end, _, _ = job
    if P.schedule.weight_rows:
        return gl.maximum(gl.cdiv(end - start, _SIDE), 1)
    else:
        return gl.cdiv(P.depth, _SIDE) * len(lefts)


@gluon.jit
def _copy(jobs, count, ring, lefts, rights, P: gl.constexpr):
    S: gl.constexpr = P.schedule
    done = 0
    following = job_list.read(jobs, gl.program_id(0), count, S)
    for number in range(gl.program_id(0), count, S.programs):
        job = following
        following = job_list.read(jobs, number + S.programs, count, S)
        for step in range(_steps(job, lefts, P)):
            stage = done % S.tile.stages
            mbarrier.wait(ring.is_free.index(stage), (done // S.tile.stages + 1) % 2)
            mbarrier.expect(ring.is_full.index(stage), _STAGE_BYTES)
            if len(lefts) == 1 or step < gl.cdiv(P.depth, _SIDE):
                _copy_stage(ring, stage, job, step, lefts[0], rights, 0, P)
            else:
                later = step - gl.cdiv(P.depth, _SIDE)
                _copy_stage(ring, stage, job, later, lefts[1], rights, 1, P)
            done += 1


@gluon.jit
def _copy_stage(ring, stage, job, step, left, rights, WEIGHT: gl.constexpr, P: gl.constexpr):
    expert, start, end, row, column = job
    is_full, k = ring.is_full.index(stage), step * _SIDE
    for half in gl.static_range(_HALVES):
        if P.schedule.weight_rows:
            at = _until(end, start + k, row + half * _SIDE)
        else:
            at = _until(end, row + half * _SIDE, k)
        load(left, at, is_full, ring.left.index(stage * _HALVES + half))
    for quarter in gl.static_range(_QUARTERS):
        block, n = ring.right.index(stage * _QUARTERS + quarter), column + quarter * _SIDE
        if P.schedule.weight_rows:
            load(rights[0], _until(end, start + k, n), is_full, block)
        elif P.gating is not None and quarter >= 2:
            load(rights[1], (expert % P.matrices[1], k, n - 2 * _SIDE), is_full, block)
        elif P.is_transposed:
            load(rights[WEIGHT], (expert % P.matrices[WEIGHT], n, k), is_full, block)
        else:
            load(rights[WEIGHT], (expert % P.matrices[WEIGHT], k, n), is_full, block)


@gluon.jit
def _multiply(
    jobs, count, ring, lefts, results, terms, staging, HALF: gl.constexpr, P: gl.constexpr
):
    S: gl.constexpr = P.schedule
    done = 0
    sums = gl.zeros([_SIDE, _QUARTERS * _SIDE], gl.float32, in_registers(_QUARTERS * _SIDE))
    # The first result is that of no job, and lies beyond every bound.
    zero = gl.to_tensor(0)
    earlier = zero + P.lanes * S.experts, zero, zero, zero, zero
    held = _rounded(sums, (zero, zero), staging.dtype)
    weights = _router_weights(terms[2], earlier, HALF)
    for number in range(gl.program_id(0), count, S.programs):
        job = job_list.read(jobs, number, count, S)
        for quarter in gl.static_range(_QUARTERS):
            if quarter == 0 or quarter < _steps(job, lefts, P):
                pending = _begin_step(ring, done, sums, quarter > 0, HALF, P)
                _finish(quarter, held, weights, earlier, results, staging, HALF, P)
                sums = _end_step(ring, done, pending, P)
                done += 1
            else:
                _finish(quarter, held, weights, earlier, results, staging, HALF, P)
        biases = _biases(terms, job, P)
        weights = _router_weights(terms[2], job, HALF)
        for _ in range(_QUARTERS, _steps(job, lefts, P)):
            sums = _end_step(ring, done, _begin_step(ring, done, sums, True, HALF, P), P)
            done += 1
        held, earlier = _rounded(sums, biases, staging.dtype), job
    for quarter in gl.static_range(_QUARTERS):
        _finish(quarter, held, weights, earlier, results, staging, HALF, P)
    tma.store_wait(0)


@gluon.jit
def _begin_step(ring, done, sums, ADDS: gl.constexpr, HALF: gl.constexpr, P: gl.constexpr):
    STAGES: gl.constexpr = P.schedule.tile.stages
    stage = done % STAGES
    left = ring.left.index(stage * _HALVES + HALF)
    if P.schedule.weight_rows:
        left = left.permute((1, 0))
    if P.is_transposed:
        right = _reshaped(ring.right, STAGES, _QUARTERS * _SIDE, _SIDE).index(stage).permute((1, 0))
    else:
        right = _reshaped(ring.right, STAGES, _SIDE, _QUARTERS * _SIDE).index(stage)
    mbarrier.wait(ring.is_full.index(stage), done // STAGES % 2)
    return hopper.warpgroup_mma(left, right, sums, use_acc=ADDS, is_async=True)


@gluon.jit
def _reshaped(blocks, COUNT: gl.constexpr, HEIGHT: gl.constexpr, WIDTH: gl.constexpr):
    return blocks._reinterpret(blocks.dtype, [COUNT, HEIGHT, WIDTH], swizzled(2))


@gluon.jit
def _end_step(ring, done, pending, P: gl.constexpr):
    """Meanwhile the other warpgroup keeps the tensor cores busy."""
    sums = hopper.warpgroup_mma_wait(0, (pending,))
    mbarrier.arrive(ring.is_free.index(done % P.schedule.tile.stages))
    return sums


@gluon.jit
def _router_weights(router_weight, job, HALF: gl.constexpr):
    _, _, end, row, _ = job
    if router_weight is None:
        return 1.0
    else:
        rows = row + HALF * _SIDE + gl.arange(0, _SIDE, gl.SliceLayout(1, in_registers(_SIDE)))
        return gl.load(router_weight + rows, rows < end, 0.0).to(gl.float32)[:, None]


@gluon.jit
def _biases(terms, job, P: gl.constexpr):
    """Of the two halves of the columns. An absent one is a single 0."""
    if P.gating is None:
        return _bias(terms[0], job, 0, P), _bias(terms[0], job, 2 * _SIDE, P)
    else:
        return _bias(terms[0], job, 0, P), _bias(terms[1], job, 0, P)


@gluon.jit
def _bias(bias, job, OFFSET: gl.constexpr, P: gl.constexpr):
    if bias is None:
        return 0
    else:
        expert, _, _, _, column = job
        columns = (
            column + OFFSET + gl.arange(0, 2 * _SIDE, gl.SliceLayout(0, in_registers(2 * _SIDE)))
        )
        at = bias + expert.to(gl.int64) * P.schedule.columns + columns
        return gl.load(at, columns < P.schedule.columns, 0.0)


@gluon.jit
def _halves(x):
    left, right = x.reshape(x.shape[0], 2, x.shape[1] // 2).permute(0, 2, 1).split()
    LAYOUT: gl.constexpr = in_registers(x.shape[1] // 2)
    return gl.convert_layout(left, LAYOUT, True), gl.convert_layout(right, LAYOUT, True)


@gluon.jit
def _rounded(sums, biases, dtype: gl.constexpr):
    """The quarters, packed."""
    halves, quarters = _halves(sums), ()
    for half in gl.static_range(2):
        x = halves[half]
        if len(biases[half].shape):
            x += biases[half].to(gl.float32)[None, :]
        quarters += _halves(x)
    pairs = ()
    for quarter in gl.static_range(_QUARTERS):
        pairs += (packed(quarters[quarter], dtype),)
    return pairs


@gluon.jit
def _finish(
    QUARTER: gl.constexpr, held, weights, job, results, staging, HALF: gl.constexpr, P: gl.constexpr
):
    expert, _, end, row, column = job
    row += HALF * _SIDE
    if P.gating is None:
        x, column = unpacked(held[QUARTER], staging.dtype), column + QUARTER * _SIDE
        at = (expert, row, column) if P.schedule.weight_rows else _until(end, row, column)
        _store(results[0], at, x, staging.index(QUARTER % 2))
    else:
        PAIR: gl.constexpr = QUARTER // 2
        at = _until(end, row, column + PAIR * _SIDE)
        gate, up = unpacked(held[PAIR], staging.dtype), unpacked(held[2 + PAIR], staging.dtype)
        # Stores take the two blocks in turn.
        if QUARTER % 2:
            y = gated(gate.to(gl.float32), up.to(gl.float32), P.gating) * weights
            _store(results[0], at, y.to(staging.dtype), staging.index(PAIR))
        elif len(results) > 1:
            _store(results[1], at, gate, staging.index(PAIR))
            _store(results[2], at, up, staging.index(1 - PAIR))


@gluon.jit
def _store(descriptor, at, x, block):
    tma.store_wait(1)
    block.store(x)
    hopper.fence_async_shared()
    tma.async_copy_shared_to_global(descriptor, at, as_block_of(descriptor, block))
