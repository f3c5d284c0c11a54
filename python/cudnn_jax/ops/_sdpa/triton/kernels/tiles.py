"""Inside a kernel: where a program works, and how it moves and multiplies tiles."""

import triton
import triton.language as tl

from cudnn_jax.ops._rounding_kernels import as_factor
from cudnn_jax.ops._sdpa.triton import problem

_EMPTY, _PARTIAL = tl.constexpr(problem.EMPTY), tl.constexpr(problem.PARTIAL)


@triton.jit
def list_blocks(
    kinds,
    plan,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    IS_TRANSPOSED: tl.constexpr,
    CHUNK: tl.constexpr,
):
    """A row of `plan` is a count, and that many entries of `2 * column + is_partial`."""
    program = tl.program_id(0).to(tl.int64)
    kinds += program // ROWS * (ROWS * COLUMNS) + program % ROWS * (1 if IS_TRANSPOSED else COLUMNS)
    plan += program * (COLUMNS + 1)
    count = 0
    for first in range(0, COLUMNS, CHUNK):
        column = first + tl.arange(0, CHUNK)
        at = column.to(tl.int64) * (ROWS if IS_TRANSPOSED else 1)
        kind = tl.load(kinds + at, column < COLUMNS, _EMPTY)
        is_listed = (kind != _EMPTY).to(tl.int32)
        entry = 2 * column + (kind == _PARTIAL).to(tl.int32)
        tl.store(plan + count + tl.cumsum(is_listed), entry, kind != _EMPTY)
        count += tl.sum(is_listed)
    tl.store(plan, count)


@triton.jit
def place(job, HEADS: tl.constexpr, R: tl.constexpr, T: tl.constexpr):
    """A job's sequence, head and first token. Under a causal mask the longest come first."""
    TILES: tl.constexpr = (R.held.length + T.held - 1) // T.held
    tile = job // T.section % TILES
    head = job // (T.section * TILES) * T.section + job % T.section
    return head // HEADS, head % HEADS, (TILES - 1 - tile if R.holds_queries else tile) * T.held


@triton.jit
def route(plan, batch, head, first, R: tl.constexpr, T: tl.constexpr):
    """The number of tiles that a job streams, and what `stop` needs to find them."""
    if plan is not None:
        row = of_head(plan, batch, head, R.plan)
        row += (first // R.held_block).to(tl.int64) * R.plan.row_stride
        return tl.load(row) * (R.streamed_block // T.streamed), row + 1
    else:
        start, end = 0, R.streamed.length
        if R.behind is not None:
            start = tl.maximum(first - R.behind, 0) // T.streamed
        if R.ahead is not None:
            end = tl.minimum(tl.maximum(first + T.held + R.ahead, 0), end)
        return tl.maximum((end + T.streamed - 1) // T.streamed - start, 0), (start, first)


@triton.jit
def stop(route, step, R: tl.constexpr, T: tl.constexpr):
    """The first token of a streamed tile, and whether some of its logits may be hidden."""
    if R.plan is not None:
        PARTS: tl.constexpr = R.streamed_block // T.streamed
        entry = tl.load(route + step // PARTS)
        return (entry >> 1) * R.streamed_block + step % PARTS * T.streamed, (entry & 1) != 0
    elif R.behind is None and R.ahead is None:
        return step * T.streamed, True
    else:
        token, first = (route[0] + step) * T.streamed, route[1]
        if R.holds_queries:
            is_partial = token + T.streamed > R.streamed.length
        else:
            is_partial = first + T.held > R.held.length
        if R.behind is not None:
            is_partial |= token < first + T.held - 1 - R.behind
        if R.ahead is not None:
            is_partial |= token + T.streamed - 1 > first + R.ahead
        return token, is_partial


@triton.jit
def of_head(x, batch, head, LAYOUT: tl.constexpr):
    x += (batch // LAYOUT.batch_run).to(tl.int64) * LAYOUT.batch_stride
    return x + (head // LAYOUT.head_run).to(tl.int64) * LAYOUT.head_stride


@triton.jit
def read(x, batch, head, first, X: tl.constexpr, ROWS: tl.constexpr):
    at, inside = _rows(x, batch, head, first, X, ROWS)
    return tl.load(at, inside, 0.0)


@triton.jit
def write(x, tile, batch, head, first, X: tl.constexpr, COPIES: tl.constexpr = 1):
    at, inside = _rows(x, batch, head, first, X, tile.shape[0], COPIES)
    tl.store(at, tile.to(x.dtype.element_ty), inside)


@triton.jit
def _rows(x, batch, head, first, X: tl.constexpr, ROWS: tl.constexpr, COPIES: tl.constexpr = 1):
    STRIDE: tl.constexpr = X.heads * COPIES * X.size
    row, column = tl.arange(0, ROWS)[:, None], tl.arange(0, X.width)[None, :]
    x += (batch.to(tl.int64) * X.length + first) * STRIDE + head * X.size
    return x + (row * STRIDE + column), (first + row < X.length) & (column < X.size)


@triton.jit
def stream(x, batch, X: tl.constexpr, T: tl.constexpr):
    """For `take`, which gives zeros outside the sequence."""
    x += batch.to(tl.int64) * (X.length * X.heads * X.size)
    if T.has_descriptors:
        return tl.make_tensor_descriptor(
            x, [X.heads, X.length, X.size], [X.size, X.heads * X.size, 1], [1, T.streamed, X.width]
        )
    else:
        return x


@triton.jit
def take(source, head, first, X: tl.constexpr, T: tl.constexpr):
    if T.has_descriptors:
        return source.load([head, first, 0]).reshape(T.streamed, X.width)
    else:
        at, inside = _rows(source, tl.zeros((), tl.int32), head, first, X, T.streamed)
        return tl.load(at) if X.fills_its_tiles else tl.load(at, inside, 0.0)


@triton.jit
def stream_transposed(x, batch, X: tl.constexpr, T: tl.constexpr):
    """For `take_transposed`, from a copy `[batch, heads, size, aligned length]`."""
    ROW: tl.constexpr = X.aligned_length
    x += batch.to(tl.int64) * (X.heads * X.size * ROW)
    return tl.make_tensor_descriptor(
        x, [X.heads, X.size, ROW], [X.size * ROW, ROW, 1], [1, X.width, T.streamed]
    )


@triton.jit
def take_transposed(source, head, first, X: tl.constexpr, T: tl.constexpr):
    """The tile that `take` gives, laid out as `mix` needs it in TF32."""
    return tl.trans(source.load([head, 0, first]).reshape(X.width, T.streamed))


@triton.jit
def pair(a, b, P: tl.constexpr):
    """The product of each row of `a` with each row of `b`."""
    return tl.dot(a, tl.trans(b), input_precision=P.precision)


@triton.jit
def mix(weights, rows, total, P: tl.constexpr):
    if P.precision == "tf32":
        weights = as_factor(weights, rows.dtype)
    return tl.dot(weights.to(rows.dtype), rows, total, input_precision=P.precision)
