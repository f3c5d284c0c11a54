"""Four products, whose programs stay resident and take the result's tiles in turn, and one pass.

The backward ones work on the strip of the vocabulary that begins at column `first`. Descriptors
read zeros beyond an array, and write nothing there.
"""

import triton
import triton.language as tl

from cudnn_jax.ops._activation_kernels import value_and_slope
from cudnn_jax.ops._softmax_kernels import HIDDEN, exp, finite

_BAND = tl.constexpr(16)


@triton.jit
def statistics(x, weight, bias, labels, lse, picked, peaks, powers, P: tl.constexpr):
    """`lse` has a row for each tile of the vocabulary. Only labels that occur write `picked`.

    `powers` are `exp(logits - peaks)` times the softcap's slope, with a peak for each tile too.
    """
    T: tl.constexpr = P.tile
    xs, weights = _matrix(x, P.tokens, P.width, T.rows, T.depth), _weights(weight, P)
    if powers is not None:
        results = _matrix(powers, P.tokens, P.strip, T.rows, T.columns // 2)
    tiles = tl.cdiv(P.tokens, T.rows) * tl.cdiv(P.vocabulary, T.columns)
    for tile in range(tl.program_id(0), tiles, P.programs):
        row, column = _corner(tile, P.tokens, P.vocabulary, T)
        sums = _product(xs, weights, row, column, 0, P.width, False, P.is_transposed, P)
        logits, slope = _logits(sums, bias, column, P)
        rows = row + tl.arange(0, T.rows)
        is_real = rows < P.tokens
        label = tl.load(labels + rows, is_real, -1) - column
        found = tl.sum(tl.where(tl.arange(0, T.columns)[None, :] == label[:, None], logits, 0.0), 1)
        tl.store(picked + rows, found, (label >= 0) & (label < T.columns))
        peak = tl.max(logits, 1)
        exponentials = exp(logits - finite(peak)[:, None])
        at = (column // T.columns).to(tl.int64) * P.tokens + rows
        tl.store(lse + at, finite(peak) + tl.log(tl.sum(exponentials, 1)), is_real)
        if powers is not None:
            tl.store(peaks + at, peak, is_real)
            _write(results, row, column, (exponentials * slope).to(results.dtype), False, T)


@triton.jit
def logit_gradient(x, weight, bias, labels, lse, d_lse, d_picked, first, d_logits, P: tl.constexpr):
    T: tl.constexpr = P.tile
    xs, weights = _matrix(x, P.tokens, P.width, T.rows, T.depth), _weights(weight, P)
    results = _matrix(d_logits, P.tokens, P.strip, T.rows, T.columns // 2)
    start, count = _strip(first, P)
    tiles = tl.cdiv(P.tokens, T.rows) * tl.cdiv(count, T.columns)
    for tile in range(tl.program_id(0), tiles, P.programs):
        row, column = _corner(tile, P.tokens, count, T)
        sums = _product(xs, weights, row, start + column, 0, P.width, False, P.is_transposed, P)
        rows = row + tl.arange(0, T.rows)
        is_real = rows < P.tokens
        label = tl.load(labels + rows, is_real, -1)[:, None]
        shift = finite(tl.load(lse + rows, is_real, 0.0))[:, None]
        of_all = tl.load(d_lse + rows, is_real, 0.0)[:, None]
        of_label = tl.load(d_picked + rows, is_real, 0.0)[:, None]
        halves = _halves(sums)
        for half in tl.static_range(2):
            left = column + half * (T.columns // 2)
            logits, slope = _logits(halves[half], bias, start + left, P)
            is_label = tl.arange(0, T.columns // 2)[None, :] == label - (start + left)
            d = of_all * exp(logits - shift) + tl.where(is_label, of_label, 0.0)
            results.store([row, left], (d * slope).to(results.dtype))


@triton.jit
def normalize(factors, labels, d_label, d_logits, P: tl.constexpr, ROWS: tl.constexpr):
    """Turns the `powers` of `statistics` into the logits' cotangents, in their buffer."""
    tiles = tl.cdiv(P.vocabulary, P.tile.columns)
    tile, rows = tl.program_id(0) % tiles, tl.program_id(0) // tiles * ROWS + tl.arange(0, ROWS)
    rows, columns = rows[:, None], (tile * P.tile.columns + tl.arange(0, P.tile.columns))[None, :]
    is_real = rows < P.tokens
    at = d_logits + rows.to(tl.int64) * P.strip + columns
    d = tl.load(at, is_real) * tl.load(factors + tile.to(tl.int64) * P.tokens + rows, is_real)
    is_label = columns == tl.load(labels + rows, is_real)
    tl.store(at, tl.where(is_label, tl.load(d_label + rows, is_real), d), is_real)


@triton.jit
def x_gradient(d_logits, weight, first, unit, d_x, P: tl.constexpr):
    T: tl.constexpr = P.tile
    lefts = _matrix(d_logits, P.tokens, P.strip, T.rows, T.depth)
    if P.is_transposed:
        rights = _matrix(weight, P.vocabulary, P.width, T.depth, T.columns)
    else:
        rights = _matrix(weight, P.width, P.padded_vocabulary, T.columns, T.depth)
    results = _matrix(d_x, P.tokens, P.width, T.rows, T.columns // 2)
    start, count = _strip(first, P)
    tiles = tl.cdiv(P.tokens, T.rows) * tl.cdiv(P.width, T.columns)
    for tile in range(tl.program_id(0), tiles, P.programs):
        row, column = _corner(tile, P.tokens, P.width, T)
        sums = _product(lefts, rights, row, column, start, count, False, not P.is_transposed, P)
        _write(results, row, column, _times(sums, unit, P), P.summed == "d_x", T)


@triton.jit
def weight_gradient(x, d_logits, first, unit, d_weight, P: tl.constexpr):
    T: tl.constexpr = P.tile
    start, count = _strip(first, P)
    if P.is_transposed:
        lefts = _matrix(d_logits, P.tokens, P.strip, T.depth, T.rows)
        rights = _matrix(x, P.tokens, P.width, T.depth, T.columns)
        results = _matrix(d_weight, P.vocabulary, P.width, T.rows, T.columns // 2)
        top, left, height, width = start, 0, count, P.width
    else:
        lefts = _matrix(x, P.tokens, P.width, T.depth, T.rows)
        rights = _matrix(d_logits, P.tokens, P.strip, T.depth, T.columns)
        results = _matrix(d_weight, P.width, P.padded_vocabulary, T.rows, T.columns // 2)
        top, left, height, width = 0, start, P.width, count
    tiles = tl.cdiv(height, T.rows) * tl.cdiv(width, T.columns)
    for tile in range(tl.program_id(0), tiles, P.programs):
        row, column = _corner(tile, height, width, T)
        sums = _product(lefts, rights, row, column, 0, P.tokens, True, False, P)
        _write(results, top + row, left + column, _times(sums, unit, P), P.summed == "d_weight", T)


@triton.jit
def _times(sums, unit, P: tl.constexpr):
    if P.scale != 1:
        sums *= P.scale
    return sums if unit is None else sums * tl.load(unit)


@triton.jit
def _write(results, row, column, x, ADDS: tl.constexpr, T: tl.constexpr):
    """In a launch an entry gets one atomic sum, so its bits are fixed."""
    halves = _halves(x)
    for half in tl.static_range(2):
        at = row, column + half * (T.columns // 2)
        if ADDS:
            results.atomic_add(at, halves[half])
        else:
            results.store(at, halves[half].to(results.dtype))


@triton.jit
def _matrix(x, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, DOWN: tl.constexpr, ACROSS: tl.constexpr):
    return tl.make_tensor_descriptor(x, [HEIGHT, WIDTH], [WIDTH, 1], [DOWN, ACROSS])


@triton.jit
def _weights(weight, P: tl.constexpr):
    if P.is_transposed:
        return _matrix(weight, P.vocabulary, P.width, P.tile.columns, P.tile.depth)
    else:
        return _matrix(weight, P.width, P.padded_vocabulary, P.tile.depth, P.tile.columns)


@triton.jit
def _strip(first, P: tl.constexpr):
    start = 0 if first is None else tl.load(first)
    return start, tl.minimum(P.vocabulary - start, P.strip)


@triton.jit
def _corner(tile, height, width, T: tl.constexpr):
    """Tiles run down a band of rows, and then across, so that the L2 cache holds their factors."""
    in_band = _BAND * tl.cdiv(width, T.columns)
    top = tile // in_band * _BAND
    down = tl.minimum(tl.cdiv(height, T.rows) - top, _BAND)
    return (top + tile % in_band % down) * T.rows, tile % in_band // down * T.columns


@triton.jit
def _product(
    lefts,
    rights,
    row,
    column,
    skipped,
    depth,
    TURNS_LEFT: tl.constexpr,
    TURNS_RIGHT: tl.constexpr,
    P: tl.constexpr,
):
    """Along the sum, the right factor begins after `skipped` entries."""
    T: tl.constexpr = P.tile
    sums = tl.zeros([T.rows, T.columns], tl.float32)
    for step in tl.range(tl.cdiv(depth, T.depth), num_stages=T.stages):
        k = step * T.depth
        left = lefts.load([k, row]).T if TURNS_LEFT else lefts.load([row, k])
        if TURNS_RIGHT:
            right = rights.load([column, skipped + k]).T
        else:
            right = rights.load([skipped + k, column])
        sums = tl.dot(left, right, sums, input_precision=P.precision)
    return sums


@triton.jit
def _logits(sums, bias, column, P: tl.constexpr):
    """With their slope under the softcap. They are -inf beyond the vocabulary."""
    columns = (column + tl.arange(0, sums.shape[1]))[None, :]
    logits, slope = _times(sums, None, P), 1.0
    if bias is not None:
        logits += tl.load(bias + columns, columns < P.vocabulary, 0.0).to(tl.float32)
    if P.softcap is not None:
        logits, slope = value_and_slope(logits * (1 / P.softcap), "tanh")
        logits *= P.softcap
    if P.vocabulary % P.tile.columns:
        logits = tl.where(columns < P.vocabulary, logits, HIDDEN)
    return logits, slope


@triton.jit
def _halves(x):
    """A half needs less shared memory on its way out."""
    return x.reshape(x.shape[0], 2, x.shape[1] // 2).permute(0, 2, 1).split()
