"""Listing the jobs. No other kernel reads the group sizes, which may hold anything."""

import triton
import triton.language as tl

from cudnn_jax.ops._grouped_gemm import problem

_WORDS = tl.constexpr(problem.JOB_WORDS)
_BAND = tl.constexpr(8)  # Rows of tiles that run together, and so share weights in the cache.
_JOBS_AT_ONCE = tl.constexpr(256)
_ZEROS_AT_ONCE = tl.constexpr(4096)


@triton.jit
def schedule(group_sizes, origin, a, weight, jobs, counts, out, gate, up, S: tl.constexpr):
    """Program `e` lists the jobs of expert `e`. All clear the rows that no job will write.

    The factors are not read. Without them XLA would allocate the results early, or merge the
    schedules of two products and then copy the results.
    """
    program, lane = tl.program_id(0), tl.program_id(1)
    experts = tl.arange(0, S.expert_slots)
    starts, ends = _bounds(group_sizes + lane * S.groups, origin + 2 * lane, S)
    sizes, is_mine = ends - starts, experts == program
    start, size = tl.sum(tl.where(is_mine, starts, 0)), tl.sum(tl.where(is_mine, sizes, 0))
    if S.weight_rows:
        # A job takes as long as its group is large, so the largest come first.
        heights = tl.where(experts < S.experts, S.down, 0)
        is_earlier = (sizes > size) | ((sizes == size) & (experts < program))
    else:
        heights, is_earlier = tl.cdiv(sizes, S.tile.rows), experts < program
    count, height = tl.sum(heights) * S.across, tl.sum(tl.where(is_mine, heights, 0))
    first = tl.sum(tl.where(is_earlier, heights, 0)) * S.across
    tl.store(counts + lane, count, program == 0)

    start += lane * S.rows
    for done in range(0, height * S.across, _JOBS_AT_ONCE):
        numbers = done + tl.arange(0, _JOBS_AT_ONCE)
        is_real = numbers < height * S.across
        row, column = _place(tl.where(is_real, numbers, 0), height, S)
        if not S.weight_rows:
            row += start
        at = jobs + (lane * S.capacity + _dealt(first + numbers, count, S)) * _WORDS
        words = lane * S.experts + program, start, start + size, row, column
        for word in tl.static_range(len(words)):
            tl.store(at + word, words[word], is_real)

    for number in tl.static_range(3):
        if (out, gate, up)[number] is not None:
            x = (out, gate, up)[number] + lane.to(tl.int64) * S.rows * S.columns
            _clear(x, 0, tl.min(starts), S)
            _clear(x, tl.max(ends), S.rows, S)


@triton.jit
def read(jobs, number, count, S: tl.constexpr):
    """Beyond the `count` jobs of this lane, it gives one with no rows."""
    at, is_real = jobs + (tl.program_id(1) * S.capacity + number) * _WORDS, number < count
    job = ()
    for word in tl.static_range(5):
        job += (tl.load(at + word, is_real, 0),)
    expert, start, end, row, column = job
    if S.weight_rows:
        row = tl.multiple_of(row, S.tile.rows)
    return expert, start, end, row, tl.multiple_of(column, S.tile.columns)


@triton.jit
def _bounds(group_sizes, origin, S: tl.constexpr):
    """The rows of each expert. They are in order, and within the lane."""
    first_row, first = tl.load(origin), tl.load(origin + 1)
    groups, experts = tl.arange(0, S.group_slots), tl.arange(0, S.expert_slots)
    before = _sizes(group_sizes, groups, groups < first, S)
    sizes = _sizes(group_sizes, first + experts, experts < S.experts, S)
    ends = tl.cumsum(sizes) + tl.sum(before) - first_row
    return _clipped(ends - sizes, S), _clipped(ends, S)


@triton.jit
def _sizes(group_sizes, groups, counts, S: tl.constexpr):
    sizes = tl.load(group_sizes + groups, counts & (groups >= 0) & (groups < S.groups), 0)
    return tl.maximum(sizes, 0).to(tl.int64)


@triton.jit
def _clipped(rows, S: tl.constexpr):
    return tl.minimum(tl.maximum(rows, 0), S.rows).to(tl.int32)


@triton.jit
def _place(numbers, height, S: tl.constexpr):
    """Of an expert's tiles: down each column of a band, and then to the next band."""
    above, within = numbers // (_BAND * S.across) * _BAND, numbers % (_BAND * S.across)
    band = tl.minimum(height - above, _BAND)
    return (above + within % band) * S.tile.rows, within // band * S.tile.columns


@triton.jit
def _dealt(numbers, count, S: tl.constexpr):
    """Every other whole turn is dealt backwards, so that no program always has the longer job.

    Half the programs begin with the short jobs, which wait for their stores.
    """
    if S.weight_rows and S.programs:
        turn, program, turns = numbers // S.programs, numbers % S.programs, count // S.programs
        program = tl.where(turn % 2 == 1, S.programs - 1 - program, program)
        moved = tl.where(2 * program < S.programs, turn, turns - 1 - turn)
        numbers = tl.where(turn < turns, moved * S.programs + program, numbers)
    return numbers


@triton.jit
def _clear(x, start, end, S: tl.constexpr):
    x += tl.cast(start, tl.int64) * S.columns
    size = (end - start).to(tl.int64) * S.columns
    for done in range(
        tl.program_id(0), tl.cdiv(size, _ZEROS_AT_ONCE).to(tl.int32), tl.num_programs(0)
    ):
        at = tl.cast(done, tl.int64) * _ZEROS_AT_ONCE + tl.arange(0, _ZEROS_AT_ONCE)
        tl.store(x + at, tl.zeros([_ZEROS_AT_ONCE], tl.float32).to(x.dtype.element_ty), at < size)
