"""The kernel of top-k, which reads each score once.

A program appends the scores above a floor to a list of its own, in their order. When the list is
full, it bisects for a higher floor that at least `K` of them reach, and drops the others. Scores
are compared as integers, called ranks.
"""

import triton
import triton.language as tl

_TOP = tl.constexpr(2**31 - 1)
_MINUS_INFINITY = tl.constexpr(-0x7F800001)
_ABOVE = tl.constexpr(2**16)


@triton.jit
def pick(
    scores,
    starts,
    ends,
    indices,
    lists,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    K: tl.constexpr,
    KEPT: tl.constexpr,
    CAPACITY: tl.constexpr,
    TILE: tl.constexpr,
    MIRRORED: tl.constexpr,
):
    """A full list is cut to at most `KEPT` entries, which leaves room for a tile."""
    own = lists.to(tl.pointer_type(tl.int64)) + tl.program_id(0) * CAPACITY
    lane = tl.arange(0, TILE)
    for row in range(tl.program_id(0), ROWS, tl.num_programs(0)):
        start, end = _bound(starts, row, 0, COLUMNS), _bound(ends, row, COLUMNS, COLUMNS)
        if MIRRORED:
            start, end = COLUMNS - end, COLUMNS - start
        line = scores + tl.cast(row, tl.int64) * COLUMNS
        count, floor = tl.full([], 0, tl.int32), tl.full([], _MINUS_INFINITY, tl.int32)
        following = _load(line, start // TILE * TILE + lane, COLUMNS, MIRRORED)
        for tile in range(start // TILE, tl.cdiv(end, TILE)):
            column, rank = tile * TILE + lane, _rank(following)
            following = _load(line, column + TILE, COLUMNS, MIRRORED)
            enters = (rank > floor) & (column >= start) & (column < end)
            entering = tl.sum(enters.to(tl.int32))
            if count + entering > CAPACITY:
                floor, staying, ties = _raise_floor(own, count, floor, K, KEPT, CAPACITY)
                passed = 0
                for left in range(0, count, TILE):
                    listed, moved, stays, passed = _sift(
                        own, left + lane, count, floor, ties, passed
                    )
                    tl.store(own + moved, listed, stays)
                count = staying
            if entering > 0:
                place = count + tl.cumsum(enters.to(tl.int32), 0) - 1
                tl.store(own + place, (rank.to(tl.int64) << 32) | column, enters)
                count += entering

        floor, winners, tied = _raise_floor(own, count, floor, K, K, CAPACITY)
        out, seen = indices + tl.cast(row, tl.int64) * K, 0
        for first in range(0, count, TILE):
            best, slot, wins, seen = _sift(own, first + lane, count, floor, tied, seen)
            picked = best.to(tl.int32)
            if MIRRORED:
                picked, slot = COLUMNS - 1 - picked, winners - 1 - slot
            tl.store(out + slot, picked, wins)
        for first in range(winners, K, TILE):
            tl.store(out + first + lane, -1, first + lane < K)


@triton.jit
def _bound(bounds, row, DEFAULT: tl.constexpr, COLUMNS: tl.constexpr):
    if bounds is None:
        return tl.full([], DEFAULT, tl.int32)
    else:
        return tl.minimum(tl.maximum(tl.load(bounds + row), 0), COLUMNS)


@triton.jit
def _load(line, column, COLUMNS: tl.constexpr, MIRRORED: tl.constexpr):
    return tl.load(line + (COLUMNS - 1 - column if MIRRORED else column), column < COLUMNS)


@triton.jit
def _rank(score):
    x = score.to(tl.float32)
    bits = x.to(tl.int32, bitcast=True)
    return tl.where(x == x, bits ^ ((bits >> 31) & _TOP), _TOP)


@triton.jit
def _raise_floor(
    own, count, floor, LEAST: tl.constexpr, MOST: tl.constexpr, CAPACITY: tl.constexpr
):
    """A floor that `LEAST` entries reach, how many stay, and how many of those lie on it."""
    slot = tl.arange(0, CAPACITY)
    tl.debug_barrier()
    rank = tl.where(slot < count, (tl.load(own + slot) >> 32).to(tl.int32), -_TOP)
    ceiling = tl.max(rank)
    while (count > MOST) & (floor < ceiling):
        middle = (floor >> 1) + (ceiling >> 1) + ((floor | ceiling) & 1)
        reaching = tl.sum((rank >= middle).to(tl.int32))
        if reaching >= LEAST:
            floor, count = middle, reaching
        else:
            ceiling = middle - 1
    total = tl.sum(_marks(rank, floor))
    ties = tl.minimum(total & (_ABOVE - 1), MOST - (total >> 16))
    return floor, (total >> 16) + ties, ties


@triton.jit
def _marks(rank, floor):
    """Their sum counts the ranks above the floor in its upper half, and the ties in its lower."""
    return tl.where(rank > floor, _ABOVE, (rank == floor).to(tl.int32))


@triton.jit
def _sift(own, slot, count, floor, ties, passed):
    """Of the list's next slots: the entries, their new places, and which stay."""
    entries = tl.load(own + slot)
    tl.debug_barrier()
    rank = tl.where(slot < count, (entries >> 32).to(tl.int32), -_TOP)
    marks = _marks(rank, floor)
    so_far = passed + tl.cumsum(marks, 0)
    tied = so_far & (_ABOVE - 1)
    stays = (rank > floor) | ((rank == floor) & (tied <= ties))
    return entries, (so_far >> 16) + tl.minimum(tied, ties) - 1, stays, passed + tl.sum(marks)
