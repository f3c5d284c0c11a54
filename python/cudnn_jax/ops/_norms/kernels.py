"""The norms' Triton kernels, on arrays of `[groups, ROWS, COLUMNS]`.

A program takes `STEPS` tiles of one group. The statistics are those of a row, or are `GIVEN` for
each column. An operand's span is "shared" (one row), "group" (a row for each) or "row" (all rows).
A sum over rows is written as `[groups, PARTS, COLUMNS]`, so no kernel needs atomics.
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
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE: tl.constexpr,
    PARTS: tl.constexpr,
    STEPS: tl.constexpr,
    STAGES: tl.constexpr,
    HOLDS: tl.constexpr,
    WEIGHT: tl.constexpr,
    BIAS: tl.constexpr,
    GIVEN: tl.constexpr,
    IS_CENTERED: tl.constexpr,
    EPSILON: tl.constexpr,
    WEIGHT_OFFSET: tl.constexpr,
    GATING: tl.constexpr,
    ACTIVATION: tl.constexpr,
    IS_ROTATED: tl.constexpr,
):
    group, part, column = _program(COLUMNS, TILE, PARTS)
    held_weight = _held(weight, WEIGHT, group, column, COLUMNS)
    held_bias = _held(bias, BIAS, group, column, COLUMNS)
    if GIVEN is not None:
        given_mean = _held(mean, GIVEN, group, column, COLUMNS)
        given_inverse = _held(inverse, GIVEN, group, column, COLUMNS)

    for step in tl.range(STEPS, num_stages=STAGES):
        row, has_row, at, inside = _tile(group, part + step * PARTS, column, ROWS, COLUMNS, TILE)
        value = _summed(x, pre_add, sum, at, inside)
        if GIVEN is not None:
            y = (value - given_mean) * given_inverse
        else:
            if IS_CENTERED:
                row_mean = tl.sum(value, 1, keep_dims=True) / COLUMNS
                value = tl.where(column < COLUMNS, value - row_mean, 0.0)
                _store(mean, row, row_mean, has_row)
            row_inverse = tl.rsqrt(tl.sum(value * value, 1, keep_dims=True) / COLUMNS + EPSILON)
            _store(inverse, row, row_inverse, has_row)
            y = value * row_inverse

        place = group, column, at, inside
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
    d_mean,
    d_inverse,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE: tl.constexpr,
    PARTS: tl.constexpr,
    STEPS: tl.constexpr,
    STAGES: tl.constexpr,
    HOLDS: tl.constexpr,
    WEIGHT: tl.constexpr,
    BIAS: tl.constexpr,
    GIVEN: tl.constexpr,
    IS_CENTERED: tl.constexpr,
    WEIGHT_OFFSET: tl.constexpr,
    GATING: tl.constexpr,
    ACTIVATION: tl.constexpr,
    IS_ROTATED: tl.constexpr,
):
    """`x` is the forward pass's sum, if it had a `pre_add`."""
    group, part, column = _program(COLUMNS, TILE, PARTS)
    held_weight = _held(weight, WEIGHT, group, column, COLUMNS)
    held_bias = _held(bias, BIAS, group, column, COLUMNS)
    if GIVEN is not None:
        given_mean = _held(mean, GIVEN, group, column, COLUMNS)
        given_inverse = _held(inverse, GIVEN, group, column, COLUMNS)
        given_offset = _held(offset, GIVEN, group, column, COLUMNS)
        given_slope = _held(slope, GIVEN, group, column, COLUMNS)
    weight_sum = tl.zeros(TILE, tl.float32)
    bias_sum = tl.zeros(TILE, tl.float32)
    mean_sum = tl.zeros(TILE, tl.float32)
    inverse_sum = tl.zeros(TILE, tl.float32)

    for step in tl.range(STEPS, num_stages=STAGES):
        row, has_row, at, inside = _tile(group, part + step * PARTS, column, ROWS, COLUMNS, TILE)
        centered = _load(x, at, inside)
        d_y = _load(d_out, at, inside)
        if GIVEN is not None:
            centered -= given_mean
            factor = given_inverse
        else:
            if IS_CENTERED:
                row_mean = _load(mean, row, has_row)
                centered -= row_mean
            factor = _load(inverse, row, has_row)
        normal = centered * factor
        place = group, column, at, inside
        scale = 1.0
        if weight is not None:
            scale = _parameter(weight, held_weight, WEIGHT, HOLDS, place, COLUMNS) + WEIGHT_OFFSET

        if IS_ROTATED:
            d_y = _hadamard(d_y)
        y = normal * scale + _parameter(bias, held_bias, BIAS, HOLDS, place, COLUMNS)
        if gate is not None:
            raw_gate = _load(gate, at, inside)
            opening = activate(raw_gate, GATING)
        else:
            opening = 1.0
        if ACTIVATION != "identity":
            z = y * opening + _load(skip, at, inside) if skip is not None else y * opening
            d_y = pull_back(d_y, z, ACTIVATION)
        _store(d_skip, at, d_y, inside)
        if d_gate is not None:
            _store(d_gate, at, pull_back(d_y * y, raw_gate, GATING), inside)
        d_y *= opening

        if WEIGHT == "row":
            _store(d_weight, at, d_y * normal, inside)
        if BIAS == "row":
            _store(d_bias, at, d_y, inside)
        weight_sum += d_y * normal
        bias_sum += d_y

        d_normal = d_y * scale
        if GIVEN is not None:
            mean_sum -= d_normal * factor
            inverse_sum += d_normal * centered
            d_value = d_normal * factor
            if offset is not None:
                d_value += given_offset + given_slope * centered
        else:
            along = tl.sum(d_normal * normal, 1, keep_dims=True) / COLUMNS
            if IS_CENTERED:
                d_normal -= tl.sum(d_normal, 1, keep_dims=True) / COLUMNS
                if not HOLDS:  # With two sums, a wide row would not fit into the registers.
                    again = tl.load(x + at, inside, 0.0, eviction_policy="evict_first")
                    normal = (again.to(tl.float32) - row_mean) * factor
            d_value = (d_normal - normal * along) * factor
        if d_sum is not None:
            d_value += _load(d_sum, at, inside)
        _store(d_x, at, d_value, inside)
        _store(d_pre_add, at, d_value, inside)

    at_part = (group * PARTS + part) * COLUMNS + column
    if WEIGHT != "row":
        _store_sum(d_weight, at_part, weight_sum, column < COLUMNS)
    if BIAS != "row":
        _store_sum(d_bias, at_part, bias_sum, column < COLUMNS)
    _store_sum(d_mean, at_part, mean_sum, column < COLUMNS)
    _store_sum(d_inverse, at_part, inverse_sum, column < COLUMNS)


@triton.jit
def moments(
    x,
    pre_add,
    sum,
    count,
    mean,
    variance,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE: tl.constexpr,
    PARTS: tl.constexpr,
    STEPS: tl.constexpr,
    STAGES: tl.constexpr,
    HOLDS: tl.constexpr,
):
    """Each column's count, mean and variance over this program's rows.

    Every lane sums the distances from its own first value, so that a large mean cancels exactly.
    """
    group, part, column = _program(COLUMNS, TILE, PARTS)
    _, has_first, at_first, inside_first = _tile(group, part, column, ROWS, COLUMNS, TILE)
    pivot = _summed(x, pre_add, sum, at_first, inside_first)
    seen = has_first.to(tl.float32)
    total = tl.zeros(TILE, tl.float32)
    squares = tl.zeros(TILE, tl.float32)
    for step in tl.range(1, STEPS, num_stages=STAGES):
        _, has_row, at, inside = _tile(group, part + step * PARTS, column, ROWS, COLUMNS, TILE)
        distance = tl.where(has_row, _summed(x, pre_add, sum, at, inside) - pivot, 0.0)
        seen += has_row.to(tl.float32)
        total += distance
        squares += distance * distance

    shift = total / tl.maximum(seen, 1.0)
    rows = tl.sum(seen, 0, keep_dims=True)
    center = tl.sum(pivot * seen + total, 0, keep_dims=True) / rows
    apart = pivot - center + shift
    spread = tl.sum(squares - total * shift + seen * apart * apart, 0, keep_dims=True) / rows
    at_part = (group * PARTS + part) * COLUMNS + column
    _store(count, at_part, rows, column < COLUMNS)
    _store(mean, at_part, center, column < COLUMNS)
    _store(variance, at_part, tl.where(spread < 0, 0.0, spread), column < COLUMNS)


@triton.jit
def _program(COLUMNS: tl.constexpr, TILE: tl.constexpr, PARTS: tl.constexpr):
    BLOCKS: tl.constexpr = (COLUMNS + TILE[1] - 1) // TILE[1]
    program = tl.program_id(0)
    column = program % BLOCKS * TILE[1] + tl.arange(0, TILE[1])[None, :]
    return (program // BLOCKS // PARTS).to(tl.int64), program // BLOCKS % PARTS, column


@triton.jit
def _tile(group, index, column, ROWS: tl.constexpr, COLUMNS: tl.constexpr, TILE: tl.constexpr):
    """Its rows in the whole array, which of them exist, and the same of its elements."""
    within = index.to(tl.int64) * TILE[0] + tl.arange(0, TILE[0])[:, None]
    row = group * ROWS + within
    return row, within < ROWS, row * COLUMNS + column, (within < ROWS) & (column < COLUMNS)


@triton.jit
def _held(pointer, SPAN: tl.constexpr, group, column, COLUMNS: tl.constexpr):
    """An operand that is the same in all the rows of a group."""
    if pointer is None or SPAN == "row":
        return 0.0
    elif SPAN == "group":
        return _load(pointer, group * COLUMNS + column, column < COLUMNS)
    else:
        return _load(pointer, column, column < COLUMNS)


@triton.jit
def _parameter(
    pointer, held, SPAN: tl.constexpr, HOLDS: tl.constexpr, place, COLUMNS: tl.constexpr
):
    """Reading it again for each tile frees the registers that would hold it."""
    group, column, at, inside = place
    if SPAN == "row":
        return _load(pointer, at, inside)
    else:
        return held if HOLDS else _held(pointer, SPAN, group, column, COLUMNS)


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


@triton.jit
def _store_sum(pointer, at, tile, inside):
    if pointer is not None:
        tl.store(pointer + at, tl.sum(tile, 0, keep_dims=True), inside)
