"""Inside a kernel: from a tile of products to its logits, and back to their gradients.

Queries may run along either axis of a tile. Their indices, and the keys', come as a row and a
column.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from cudnn_jax.ops._lines.kernels import evaluate
from cudnn_jax.ops._sdpa.triton import problem
from cudnn_jax.ops._sdpa.triton.kernels import scores, tiles
from cudnn_jax.ops._softmax_kernels import HIDDEN, finite

_MASK_BITS = tl.constexpr(problem.MASK_BITS)


class Given(NamedTuple):
    """What shapes the logits of one head. Absent arrays are None."""

    batch: Any
    head: Any
    starts: Any
    stops: Any
    query_segments: Any
    key_segments: Any
    query_positions: Any
    key_positions: Any
    mask: Any
    bias: Any
    terms: Any
    seeds: Any


@triton.jit
def first_interval(given, i, P: tl.constexpr):
    """For a program that holds its queries, and so need read this only once."""
    if given.starts is None:
        return 0, 0
    else:
        return _interval(given, i, 0, P)


@triton.jit
def from_products(products, given, i, j, first_key, interval, is_partial, P: tl.constexpr):
    """The logits, perhaps unscaled and -inf where hidden, and the score function's registers."""
    logits = products if P.is_scaled_late else products * P.scale
    registers = (logits,)
    if P.score is not None:
        query = _position(given.query_positions, given, i, P.queries.length)
        key = _position(given.key_positions, given, j, P.keys.length)
        inputs = logits, query, key, given.batch, given.head
        registers = evaluate(inputs, given.terms, P.score)
        logits = tl.broadcast(registers[P.score.result], products)[0]
        is_hidden = logits <= P.hiding_score
    if given.bias is not None:
        bias = _bias(given, i, j, P).to(tl.float32)
        logits = tl.where(bias <= P.hiding_bias, HIDDEN, logits + bias)
    if P.score is not None and P.score.hides:
        logits = tl.where(is_hidden, HIDDEN, logits)
    if is_partial:
        logits = tl.where(_is_visible(given, i, j, first_key, interval, P), logits, HIDDEN)
    return logits, registers


@triton.jit
def weigh(logits, shift, P: tl.constexpr):
    return tl.exp2((logits * P.inner - shift) * P.outer)


@triton.jit
def fold(logits, peak, total, P: tl.constexpr):
    """A tile's weights, the factor of the earlier sums, and the rows' new peak and total."""
    higher = tl.maximum(peak, tl.max(logits, 1) * P.inner)
    weights = weigh(logits, finite(higher)[:, None], P)
    decay = tl.exp2((peak - finite(higher)) * P.outer)
    return weights, decay, higher, total * decay + tl.sum(weights, 1)


@triton.jit
def normalized(mixed, total):
    return tl.where((total == 0)[:, None], 0.0, mixed * (1 / total)[:, None])


@triton.jit
def write_statistics(lse, peaks, peak, total, batch, head, i, P: tl.constexpr):
    at, is_real = in_lse(batch, head, i, P), i < P.queries.length
    if lse is not None:
        tl.store(lse + at, peak * P.shift_unit + tl.log(total), is_real)
    if peaks is not None:
        tl.store(peaks + at, tl.where(total == total, peak * P.shift_unit, total), is_real)


@triton.jit
def in_lse(batch, head, i, P: tl.constexpr):
    return (batch.to(tl.int64) * P.queries.length + i) * P.queries.heads + head


@triton.jit
def gradients(logits, d_weights, shift, baseline, given, i, j, P: tl.constexpr):
    """The weights after dropout, and the cotangent of the logits."""
    weights = weigh(logits, shift, P)
    if P.score is not None:  # Past the last query it may give anything.
        weights = tl.where(i < P.queries.length, weights, 0.0)
    d_logits = weights * (dropped(d_weights, given, i, j, P) - baseline)
    return dropped(weights, given, i, j, P), d_logits


@triton.jit
def to_scores(d_logits, registers, P: tl.constexpr):
    if P.score is None:
        return d_logits
    else:
        return scores.pull_back(d_logits, registers[P.score.slope])


@triton.jit
def dropped(weights, given, i, j, P: tl.constexpr):
    """Philox for each query and each key, and a cheap hash of the two for each weight."""
    if given.seeds is not None:
        seeds = given.seeds + (given.batch.to(tl.int64) * P.queries.heads + given.head) * 2
        seed = (tl.load(seeds).to(tl.int64) << 32) + tl.load(seeds + 1)
        bits = tl.randint4x(seed, i)[0].to(tl.uint32) + tl.randint4x(seed, j)[1].to(tl.uint32)
        bits = (bits ^ bits >> 16) * 0x21F0AAAD
        bits = (bits ^ bits >> 15) * 0x735A2D97
        is_kept = (bits >> 1).to(tl.int32) >= int(P.dropout_rate * 2**31)
        weights *= tl.where(is_kept, 1 / (1 - P.dropout_rate), 0.0)
    return weights


@triton.jit
def _is_visible(given, i, j, first_key, interval, P: tl.constexpr):
    visible = j < P.keys.length
    if P.keys.length % P.key_block == 0:
        visible = j == j  # True, in a layout that Gluon can tell.
    if P.keys_before is not None:
        visible &= j >= i - P.keys_before
    if P.keys_after is not None:
        visible &= j <= i + P.keys_after
    if given.starts is not None:
        position = _position(given.key_positions, given, j, P.keys.length)
        start, stop = _interval(given, i, 0, P) if interval is None else interval
        is_inside = (start <= position) & (position < stop)
        for number in tl.range(1, P.interval_count, num_stages=1):
            other_start, other_stop = _interval(given, i, number, P)
            is_inside |= (other_start <= position) & (position < other_stop)
        visible &= is_inside
    if given.query_segments is not None:
        query = _of_tokens(given.query_segments, given, i, P.queries.length)
        visible &= query == _of_tokens(given.key_segments, given, j, P.keys.length)
    if given.mask is not None:
        visible &= _is_in_mask(given, i, j, first_key, P)
    return visible


@triton.jit
def _is_in_mask(given, i, j, first_key, P: tl.constexpr):
    """A load of a whole tile in a branch would make Triton compute every softmax twice."""
    words = tiles.of_head(given.mask, given.batch, given.head, P.mask)
    if P.mask.row_stride:
        words += tl.minimum(i, P.queries.length - 1).to(tl.int64) * P.mask.row_stride
    word = 0
    for offset in tl.static_range(0, j.numel, _MASK_BITS):
        column = tl.minimum(first_key + offset, P.keys.length - 1) // _MASK_BITS
        word = tl.where(
            j - first_key >= offset, tl.load(words + column * P.mask.column_stride), word
        )
    return (word >> j % _MASK_BITS) & 1 != 0


@triton.jit
def _interval(given, i, number, P: tl.constexpr):
    at = i.to(tl.int64) * P.intervals.row_stride + number
    starts = tiles.of_head(given.starts, given.batch, given.head, P.intervals)
    stops = tiles.of_head(given.stops, given.batch, given.head, P.intervals)
    is_real = i < P.queries.length
    return tl.load(starts + at, is_real, 0), tl.load(stops + at, is_real, 0)


@triton.jit
def _position(positions, given, index, LENGTH: tl.constexpr):
    return index if positions is None else _of_tokens(positions, given, index, LENGTH)


@triton.jit
def _of_tokens(x, given, index, LENGTH: tl.constexpr):
    return tl.load(x + given.batch.to(tl.int64) * LENGTH + index, index < LENGTH, 0)


@triton.jit
def _bias(given, i, j, P: tl.constexpr):
    """Only along the axes that it has."""
    x = tiles.of_head(given.bias, given.batch, given.head, P.bias)
    if P.bias.row_stride == 0:
        return tl.load(x + j * P.bias.column_stride, j < P.keys.length, 0.0)
    elif P.bias.column_stride == 0:
        return tl.load(x + i, i < P.queries.length, 0.0)
    else:
        inside = (i < P.queries.length) & (j < P.keys.length)
        return tl.load(x + i.to(tl.int64) * P.bias.row_stride + j, inside, 0.0)
