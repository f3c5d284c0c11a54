"""The norms' Triton kernels, on arrays of `[GROUPS, ROWS, COLUMNS]`.

A program takes `STEPS` tiles from a strip of one group's columns, and `PARTS` programs share a
strip. An operand's span is "shared" (one row), "group" (a row for each) or "row" (all rows).
`STATISTICS` is "row" for those of each row, which a tile then holds whole, or the span of given
ones. Each program writes its own part of a sum over rows, so no kernel needs atomics.
"""

import triton
import triton.language as tl

from cudnn_jax.ops._activation_kernels import activate, pull_back


@triton.jit
def forward(
    x,
    weight,
    bias,
    pre_add,
    gate,
    skip,
    mean,
    inverse,
    out,
    sum,
    amax,
    GROUPS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE: tl.constexpr,
    PARTS: tl.constexpr,
    STEPS: tl.constexpr,
    STAGES: tl.constexpr,
    HOLDS: tl.constexpr,
    WEIGHT: tl.constexpr,
    BIAS: tl.constexpr,
    STATISTICS: tl.constexpr,
    IS_CENTERED: tl.constexpr,
    EPSILON: tl.constexpr,
    WEIGHT_OFFSET: tl.constexpr,
    GATING: tl.constexpr,
    ACTIVATION: tl.constexpr,
    IS_ROTATED: tl.constexpr,
):
    strip, part = _program(GROUPS, COLUMNS, TILE, PARTS, STATISTICS != "row")
    held_mean = _held(mean, STATISTICS, strip, COLUMNS)
    held_inverse = _held(inverse, STATISTICS, strip, COLUMNS)
    held_weight = _held(weight, WEIGHT, strip, COLUMNS)
    held_bias = _held(bias, BIAS, strip, COLUMNS)

    for step in tl.range(STEPS, num_stages=STAGES):
        row, has_row, at, inside = _tile(strip, part + step * PARTS, ROWS, COLUMNS, TILE)
        value = _summed(x, pre_add, sum, at, inside)
        if STATISTICS == "row":
            if IS_CENTERED:
                row_mean = tl.sum(value, 1, keep_dims=True) / COLUMNS
                value = tl.where(inside, value - row_mean, 0.0)
                _store(mean, row, row_mean, has_row)
            row_inverse = tl.rsqrt(tl.sum(value * value, 1, keep_dims=True) / COLUMNS + EPSILON)
            _store(inverse, row, row_inverse, has_row)
            y = value * row_inverse
        else:
            y = (value - held_mean) * held_inverse

        place = strip, at, inside
        if weight is not None:
            y *= _parameter(weight, held_weight, WEIGHT, HOLDS, place, COLUMNS) + WEIGHT_OFFSET
        y += _parameter(bias, held_bias, BIAS, HOLDS, place, COLUMNS)
        if gate is not None:
            y *= activate(_load(gate, at, inside), GATING)
        if skip is not None:
            y += _load(skip, at, inside)
        y = activate(y, ACTIVATION)
        if IS_ROTATED:
            y = _hadamard(y)
        _store(out, at, y, inside)
        if amax is not None:  # As integers, magnitudes keep their order, and NaN is the largest.
            bits = tl.where(inside, y.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 0)
            largest = tl.max(bits, 1, keep_dims=True)
            _store(amax, row, largest.to(tl.float32, bitcast=True), has_row)


@triton.jit
def backward(
    x,
    weight,
    bias,
    gate,
    skip,
    mean,
    inverse,
    offset,
    slope,
    d_out,
    d_sum,
    d_x,
    d_pre_add,
    d_weight,
    d_bias,
    d_gate,
    d_skip,
    sums,
    GROUPS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE: tl.constexpr,
    PARTS: tl.constexpr,
    STEPS: tl.constexpr,
    STAGES: tl.constexpr,
    HOLDS: tl.constexpr,
    WEIGHT: tl.constexpr,
    BIAS: tl.constexpr,
    STATISTICS: tl.constexpr,
    IS_CENTERED: tl.constexpr,
    WEIGHT_OFFSET: tl.constexpr,
    GATING: tl.constexpr,
    ACTIVATION: tl.constexpr,
    IS_ROTATED: tl.constexpr,
    SUMS: tl.constexpr,
):
    """`x` is the forward pass's sum, if it had a `pre_add`.

    `sums` is `[GROUPS, PARTS, len(SUMS), COLUMNS]`. `SUMS` picks from d_weight, d_bias, d_mean and
    d_inverse by their places; Triton drops the work of the others.
    """
    strip, part = _program(GROUPS, COLUMNS, TILE, PARTS, offset is not None)
    group, column, has_column = strip
    held_weight = _held(weight, WEIGHT, strip, COLUMNS)
    held_bias = _held(bias, BIAS, strip, COLUMNS)
    held_mean = _held(mean, STATISTICS, strip, COLUMNS)
    held_inverse = _held(inverse, STATISTICS, strip, COLUMNS)
    held_offset = _held(offset, STATISTICS, strip, COLUMNS)
    held_slope = _held(slope, STATISTICS, strip, COLUMNS)
    weight_sum = tl.zeros(TILE, tl.float32)
    bias_sum = tl.zeros(TILE, tl.float32)
    mean_sum = tl.zeros(TILE, tl.float32)
    inverse_sum = tl.zeros(TILE, tl.float32)

    for step in tl.range(STEPS, num_stages=STAGES):
        row, has_row, at, inside = _tile(strip, part + step * PARTS, ROWS, COLUMNS, TILE)
        value = _load(x, at, inside)
        d_y = _load(d_out, at, inside)
        center = _load(mean, row, has_row) if STATISTICS == "row" and IS_CENTERED else held_mean
        factor = _load(inverse, row, has_row) if STATISTICS == "row" else held_inverse
        centered = value - center
        normal = centered * factor
        place = strip, at, inside
        scale = 1.0
        if weight is not None:
            scale = _parameter(weight, held_weight, WEIGHT, HOLDS, place, COLUMNS) + WEIGHT_OFFSET

        if IS_ROTATED:
            d_y = _hadamard(d_y)
        y = normal * scale + _parameter(bias, held_bias, BIAS, HOLDS, place, COLUMNS)
        raw_gate = 0.0 if gate is None else _load(gate, at, inside)
        opening = 1.0 if gate is None else activate(raw_gate, GATING)
        if ACTIVATION != "identity":
            z = y * opening if skip is None else y * opening + _load(skip, at, inside)
            d_y = pull_back(d_y, z, ACTIVATION)
        _store(d_skip, at, d_y, inside)
        if d_gate is not None:
            _store(d_gate, at, pull_back(d_y * y, raw_gate, GATING), inside)
        d_y *= opening

        _store(d_weight, at, d_y * normal, inside)
        _store(d_bias, at, d_y, inside)
        d_normal = d_y * scale
        weight_sum += d_y * normal
        bias_sum += d_y
        mean_sum -= d_normal * factor
        inverse_sum += d_normal * centered

        if STATISTICS == "row":
            along = tl.sum(d_normal * normal, 1, keep_dims=True) / COLUMNS
            if IS_CENTERED:
                d_normal -= tl.sum(d_normal, 1, keep_dims=True) / COLUMNS
                if not HOLDS:  # Beside two sums, a wide row would not fit into the registers.
                    again = tl.load(x + at, inside, 0.0, eviction_policy="evict_first")
                    normal = (again.to(tl.float32) - center) * factor
            d_value = (d_normal - normal * along) * factor
        else:
            d_value = d_normal * factor
            if offset is not None:
                d_value += held_offset + held_slope * centered
        if d_sum is not None:
            d_value += _load(d_sum, at, inside)
        _store(d_x, at, d_value, inside)
        _store(d_pre_add, at, d_value, inside)

    totals = weight_sum, bias_sum, mean_sum, inverse_sum
    for i in tl.static_range(len(SUMS)):
        at_part = ((group * PARTS + part) * len(SUMS) + i) * COLUMNS + column
        _store(sums, at_part, tl.sum(totals[SUMS[i]], 0, keep_dims=True), has_column)


@triton.jit
def moments(
    x,
    pre_add,
    sum,
    parts,
    GROUPS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE: tl.constexpr,
    PARTS: tl.constexpr,
    STEPS: tl.constexpr,
    STAGES: tl.constexpr,
    HOLDS: tl.constexpr,
):
    """`parts` is `[GROUPS, PARTS, 3, COLUMNS]`: a count, mean and variance from each program.

    Every lane sums the distances from its own first value, so that a large mean cancels exactly.
    """
    strip, part = _program(GROUPS, COLUMNS, TILE, PARTS, False)
    group, column, has_column = strip
    _, has_first, at_first, inside_first = _tile(strip, part, ROWS, COLUMNS, TILE)
    pivot = _summed(x, pre_add, sum, at_first, inside_first)
    seen = has_first.to(tl.float32)
    total = tl.zeros(TILE, tl.float32)
    squares = tl.zeros(TILE, tl.float32)
    for step in tl.range(1, STEPS, num_stages=STAGES):
        _, has_row, at, inside = _tile(strip, part + step * PARTS, ROWS, COLUMNS, TILE)
        distance = tl.where(has_row, _summed(x, pre_add, sum, at, inside) - pivot, 0.0)
        seen += has_row.to(tl.float32)
        total += distance
        squares += distance * distance

    shift = total / tl.maximum(seen, 1.0)
    count = tl.sum(seen, 0, keep_dims=True)
    mean = tl.sum(pivot * seen + total, 0, keep_dims=True) / count
    apart = pivot - mean + shift
    variance = tl.sum(squares - total * shift + seen * apart * apart, 0, keep_dims=True) / count
    at_part = (group * PARTS + part) * 3 * COLUMNS + column
    _store(parts, at_part, count, has_column)
    _store(parts, at_part + COLUMNS, mean, has_column)
    _store(parts, at_part + 2 * COLUMNS, tl.where(variance < 0, 0.0, variance), has_column)


@triton.jit
def merge(
    parts,
    moments,
    GROUPS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE: tl.constexpr,
    PARTS: tl.constexpr,
):
    """`moments` is `[GROUPS, COLUMNS, 2]`. XLA would take four launches."""
    strip, _ = _program(GROUPS, COLUMNS, TILE, 1, False)
    group, column, has_column = strip
    part = tl.arange(0, TILE[0])[:, None]
    at, inside = (group * PARTS + part) * 3 * COLUMNS + column, (part < PARTS) & has_column
    shares = _load(parts, at, inside) / ROWS
    first = _load(parts, (group * PARTS * 3 + 1) * COLUMNS + column, has_column)
    means = tl.where(inside, _load(parts, at + COLUMNS, inside) - first, 0.0)
    mean = tl.sum(shares * means, 0, keep_dims=True)
    spreads = _load(parts, at + 2 * COLUMNS, inside) + (means - mean) * (means - mean)
    at_pair = (group * COLUMNS + column) * 2
    _store(moments, at_pair, first + mean, has_column)
    _store(moments, at_pair + 1, tl.sum(shares * spreads, 0, keep_dims=True), has_column)


@triton.jit
def _program(
    GROUPS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE: tl.constexpr,
    PARTS: tl.constexpr,
    FOLLOWS_A_SUM: tl.constexpr,
):
    """Its strip, as a group, columns and which of them exist; and its part of the rows."""
    BLOCKS: tl.constexpr = (COLUMNS + TILE[1] - 1) // TILE[1]
    column = tl.program_id(0) % BLOCKS * TILE[1] + tl.arange(0, TILE[1])[None, :]
    rest = tl.program_id(0) // BLOCKS
    if FOLLOWS_A_SUM:  # That left the last rows of every group in the cache, so they come first.
        group, part = rest % GROUPS, PARTS - 1 - rest // GROUPS
    else:
        group, part = rest // PARTS, rest % PARTS
    return (group.to(tl.int64), column, column < COLUMNS), part


@triton.jit
def _tile(strip, index, ROWS: tl.constexpr, COLUMNS: tl.constexpr, TILE: tl.constexpr):
    """Its rows in the whole array, which of them exist, and the same of its elements."""
    group, column, has_column = strip
    within = index.to(tl.int64) * TILE[0] + tl.arange(0, TILE[0])[:, None]
    row = group * ROWS + within
    return row, within < ROWS, row * COLUMNS + column, (within < ROWS) & has_column


@triton.jit
def _held(pointer, SPAN: tl.constexpr, strip, COLUMNS: tl.constexpr):
    """An operand that is the same in all the rows of a group."""
    group, column, has_column = strip
    if pointer is None or SPAN == "row":
        return 0.0
    elif SPAN == "group":
        return _load(pointer, group * COLUMNS + column, has_column)
    else:
        return _load(pointer, column, has_column)


@triton.jit
def _parameter(
    pointer, held, SPAN: tl.constexpr, HOLDS: tl.constexpr, place, COLUMNS: tl.constexpr
):
    """Reading it again for each tile frees the registers that would hold it."""
    strip, at, inside = place
    if SPAN == "row":
        return _load(pointer, at, inside)
    else:
        return held if HOLDS else _held(pointer, SPAN, strip, COLUMNS)


@triton.jit
def _summed(x, pre_add, sum, at, inside):
    """The sum is rounded first, as it would be between two ops."""
    value = _load(x, at, inside)
    if pre_add is not None:
        value += _load(pre_add, at, inside)
        if x.dtype == pre_add.dtype:
            value = value.to(x.dtype.element_ty).to(tl.float32)
        _store(sum, at, value, inside)
    return value


@triton.jit
def _hadamard(y):
    """Multiplies each run of 16 columns by the orthonormal Hadamard matrix."""
    pairs = y
    for level in tl.static_range(4):
        pairs = tl.reshape(pairs, (y.shape[0], y.shape[1] >> (level + 1), 2, 1 << level))
        second = tl.arange(0, 2)[None, None, :, None] == 1
        total = tl.sum(pairs, 2, keep_dims=True)
        pairs = tl.where(second, total - 2 * pairs, total)
    return tl.reshape(pairs, y.shape) * 0.25


@triton.jit
def _load(pointer, at, inside):
    return tl.load(pointer + at, inside, 0.0).to(tl.float32)


@triton.jit
def _store(pointer, at, value, inside):
    if pointer is not None:
        tl.store(pointer + at, value.to(pointer.dtype.element_ty), inside)
