"""The products for any GPU, dtype and size. Each program does one job."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from cudnn_jax.ops._activation_kernels import activate
from cudnn_jax.ops._grouped_gemm.kernels import jobs as job_list
from cudnn_jax.ops._grouped_gemm.problem import SCALE_BLOCK
from cudnn_jax.ops._lines.kernels import evaluate

_SCALE_BLOCK = tl.constexpr(SCALE_BLOCK)


class _Place(NamedTuple):
    """Of a tile. Its rows are a column, and its columns a row."""

    expert: Any
    rows: Any
    is_row: Any
    first_column: Any
    columns: Any
    is_column: Any


@triton.jit
def product(
    jobs,
    counts,
    a,
    second_a,
    weight,
    second_weight,
    a_scale,
    scale,
    second_scale,
    bias,
    second_bias,
    router_weight,
    out,
    gate,
    up,
    P: tl.constexpr,
):
    """A second weight gives the up value, or with `second_a` a product that is added."""
    S: tl.constexpr = P.schedule
    count = tl.load(counts + tl.program_id(1))
    if tl.program_id(0) >= count:
        return
    expert, _, end, row, column = job_list.read(jobs, tl.program_id(0), count, S)
    rows = row + tl.arange(0, S.tile.rows)[:, None]
    tile = _place(expert, rows, rows < end, column, S)

    if P.gating is not None:
        y, second = _multiply(a, weight, second_weight, (a_scale, scale, second_scale), tile, 0, P)
        y, second = _biased(y, bias, tile, P), _biased(second, second_bias, tile, P)
        _store(gate, y, tile, S)
        _store(up, second, tile, S)
        y = gated(y.to(tl.float32), second.to(tl.float32), P.gating)
        if router_weight is not None:
            y *= tl.load(router_weight + rows, rows < end).to(tl.float32)
    else:
        y = _multiply(a, weight, None, (a_scale, scale, None), tile, 0, P)[0]
        if second_a is not None:
            y += _multiply(second_a, second_weight, None, (None, None, None), tile, 1, P)[0]
        y = _biased(y, bias, tile, P)
    _store(out, y, tile, S)


@triton.jit
def weight_gradient(jobs, counts, a, d_out, out, P: tl.constexpr):
    """With no `a` it is a bias's: the gradient of a weight that multiplies a column of ones."""
    S: tl.constexpr = P.schedule
    expert, start, end, row, column = job_list.read(jobs, tl.program_id(0), S.capacity, S)
    rows = row + tl.arange(0, S.tile.rows)
    is_row = rows < P.depth
    tile = _place(expert, expert.to(tl.int64) * P.depth + rows[:, None], is_row[:, None], column, S)
    total = tl.zeros((S.tile.rows, S.tile.columns), tl.float32)
    for first in tl.range(start, end, S.tile.depth, num_stages=S.tile.stages):
        tokens = first + tl.arange(0, S.tile.depth)[:, None]
        is_token, tokens = tokens < end, tokens.to(tl.int64)
        d = tl.load(d_out + tokens * S.columns + tile.columns, is_token & tile.is_column, 0.0)
        if a is None:
            x = tl.full((S.tile.depth, S.tile.rows), 1, tl.float32).to(d.dtype)
        else:
            x = tl.load(a + tokens * P.depth + rows[None, :], is_token & is_row[None, :], 0.0)
        total = tl.dot(x.T, d, total, P.precision)
    _store(out, total, tile, S)


@triton.jit
def gated(gate, up, G: tl.constexpr):
    if G.name is not None:
        return activate(gate, G.name) * up
    else:
        return tl.broadcast(evaluate((gate, up), None, G)[G.result].to(tl.float32), gate)[0]


@triton.jit
def _place(expert, rows, is_row, column, S: tl.constexpr):
    columns = column + tl.arange(0, S.tile.columns)[None, :]
    return _Place(expert, rows.to(tl.int64), is_row, column, columns, columns < S.columns)


@triton.jit
def _multiply(a, weight, second_weight, scales, tile, FIRST: tl.constexpr, P: tl.constexpr):
    """The scaled products of `a` with each weight."""
    T: tl.constexpr = P.schedule.tile
    y = tl.zeros((T.rows, T.columns), tl.float32)
    second = tl.zeros((T.rows, T.columns), tl.float32)
    for k in tl.range(0, P.depth, T.depth, num_stages=T.stages):
        depths = k + tl.arange(0, T.depth)[None, :]
        x = _factor(a + tile.rows * P.depth + depths, tile.is_row & _is_within(depths, P), P)
        w = _weights(weight, tile.expert % P.matrices[FIRST], k, tile, P)
        y = _add_product(y, x, w, scales[0], scales[1], k, tile, P.scales[0], P)
        if second_weight is not None:
            w = _weights(second_weight, tile.expert % P.matrices[1], k, tile, P)
            second = _add_product(second, x, w, scales[0], scales[2], k, tile, P.scales[1], P)
    if not P.has_blocks:
        y *= _scale(scales[0], scales[1], 0, tile, P.scales[0], P)
        second *= _scale(scales[0], scales[2], 0, tile, P.scales[1], P)
    return y, second


@triton.jit
def _is_within(depths, P: tl.constexpr):
    return (depths < P.depth) | (P.depth % P.schedule.tile.depth == 0)


@triton.jit
def _factor(at, is_real, P: tl.constexpr):
    x = tl.load(at, is_real, tl.zeros(at.shape, tl.float32).to(at.dtype.element_ty))
    if P.factor_dtype is not None and x.dtype != getattr(tl, P.factor_dtype):
        x = x.to(tl.float32).to(getattr(tl, P.factor_dtype))
    return x


@triton.jit
def _weights(weight, matrix, k, tile, P: tl.constexpr):
    depths = k + tl.arange(0, P.schedule.tile.depth)[:, None]
    weight += matrix.to(tl.int64) * P.depth * P.schedule.columns
    if P.is_transposed:
        at = weight + tile.columns.to(tl.int64) * P.depth + depths
    else:
        at = weight + depths.to(tl.int64) * P.schedule.columns + tile.columns
    return _factor(at, tile.is_column & _is_within(depths, P), P)


@triton.jit
def _add_product(total, x, w, a_scale, scale, k, tile, SCALE: tl.constexpr, P: tl.constexpr):
    if P.has_blocks:
        block = tl.dot(x, w, None, P.precision)
        return total + block * _scale(a_scale, scale, k // _SCALE_BLOCK, tile, SCALE, P)
    elif P.is_precise:
        return tl.dot(x, w, total, max_num_imprecise_acc=P.schedule.tile.depth)
    else:
        return tl.dot(x, w, total, P.precision)


@triton.jit
def _scale(a_scale, scale, block, tile, SCALE: tl.constexpr, P: tl.constexpr):
    factor = 1.0
    if a_scale is not None:
        at = tile.rows // P.a_scale.run * P.a_scale.blocks + block % P.a_scale.blocks
        factor *= tl.load(a_scale + at, tile.is_row, 0.0).to(tl.float32)
    if scale is not None:
        at = (tile.expert // SCALE.run * SCALE.blocks + block % SCALE.blocks).to(tl.int64)
        if SCALE.columns == 1 or SCALE.width % P.schedule.tile.columns == 0:
            found = tl.load(scale + at * SCALE.columns + tile.first_column // SCALE.width)
        else:
            found = tl.load(
                scale + at * SCALE.columns + tile.columns // SCALE.width, tile.is_column, 0.0
            )
        factor *= found.to(tl.float32)
    return factor


@triton.jit
def _biased(y, bias, tile, P: tl.constexpr):
    """Rounded, so that the activation sees what the backward pass will."""
    if bias is not None:
        at = tile.expert.to(tl.int64) * P.schedule.columns + tile.columns
        y += tl.load(bias + at, tile.is_column, 0.0).to(tl.float32)
    return y.to(getattr(tl, P.product_dtype))


@triton.jit
def _store(out, y, tile, S: tl.constexpr):
    if out is not None:
        y = y.to(tl.float32).to(out.dtype.element_ty)
        tl.store(out + tile.rows * S.columns + tile.columns, y, tile.is_row & tile.is_column)
