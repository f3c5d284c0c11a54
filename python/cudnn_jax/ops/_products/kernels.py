"""Triton kernels for the passes around a product, on arrays of `[ROWS, COLUMNS]`."""

import triton
import triton.language as tl

from cudnn_jax.ops._activation_kernels import pull_back


@triton.jit
def round_to_fp8(
    x,
    scale,
    rounded,
    transposed,
    amax,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE: tl.constexpr,
    LARGEST: tl.constexpr,
):
    """`amax` has an entry for each program."""
    row, column, inside = _tile(tl.program_id(0), ROWS, COLUMNS, TILE)
    value = tl.load(x + row * COLUMNS + column, inside, 0.0).to(tl.float32)
    if amax is not None:  # As integers, magnitudes keep their order, and NaN is the largest.
        largest = tl.max(value.to(tl.int32, bitcast=True) & 0x7FFFFFFF)
        tl.store(amax + tl.program_id(0), largest.to(tl.float32, bitcast=True))
    if rounded is not None:
        tl.store(rounded + row * COLUMNS + column, _scaled(value, scale, LARGEST), inside)
    if transposed is not None:
        tl.store(transposed + column * ROWS + row, _scaled(value, scale, LARGEST), inside)


@triton.jit
def _scaled(value, scale, LARGEST: tl.constexpr):
    # Volatile, so that the layouts share no conversion: ptxas 12 would lose every fourth byte.
    value *= 1 / tl.load(scale, volatile=True)
    return tl.clamp(value, -LARGEST, LARGEST, tl.PropagateNan.ALL)


@triton.jit
def through_activation(
    d_out,
    linear,
    d_linear,
    d_bias,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE: tl.constexpr,
    ACTIVATION: tl.constexpr,
):
    """`d_bias` has a row for each row of tiles."""
    row, column, inside = _tile(tl.program_id(0), ROWS, COLUMNS, TILE)
    at = row * COLUMNS + column
    gradient = pull_back(
        tl.load(d_out + at, inside, 0.0).to(tl.float32),
        tl.load(linear + at, inside, 0.0).to(tl.float32),
        ACTIVATION,
    )
    tl.store(d_linear + at, gradient, inside)
    if d_bias is not None:
        part = tl.program_id(0).to(tl.int64) // tl.cdiv(COLUMNS, TILE[1])
        total = tl.sum(gradient, 0, keep_dims=True)
        tl.store(d_bias + part * COLUMNS + column, total, column < COLUMNS)


@triton.jit
def _tile(program, ROWS: tl.constexpr, COLUMNS: tl.constexpr, TILE: tl.constexpr):
    across = tl.cdiv(COLUMNS, TILE[1])
    row = (program // across).to(tl.int64) * TILE[0] + tl.arange(0, TILE[0])[:, None]
    column = (program % across).to(tl.int64) * TILE[1] + tl.arange(0, TILE[1])[None, :]
    return row, column, (row < ROWS) & (column < COLUMNS)
