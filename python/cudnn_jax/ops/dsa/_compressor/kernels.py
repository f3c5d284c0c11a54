"""The compressor's kernels. A program holds an entry's whole window, for a strip of channels.

`blocks` holds twice the first token of each entry's block, plus 1 if a block precedes it. It is
negative for an entry with no block.
"""

import triton
import triton.language as tl

from cudnn_jax.ops._softmax_kernels import HIDDEN, LOG2_E, finite


@triton.jit
def forward(x, logits, position_bias, blocks, out, P: tl.constexpr):
    """Its run is one entry."""
    row, entry, channel = _program(P)
    at, is_pooled = _window(blocks, row, entry, channel, P)
    _, _, _, pooled = _pool(x, logits, _bias(position_bias, channel, P), at, is_pooled)
    place, exists = _entry(row, entry, channel, P)
    tl.store(out + place, pooled.to(out.dtype.element_ty), exists)


@triton.jit
def backward(
    x, logits, position_bias, blocks, uses, d_out, d_x, d_logits, bias_parts, P: tl.constexpr
):
    row, run, channel = _program(P)
    bias = _bias(position_bias, channel, P)
    d_bias = tl.zeros_like(bias)
    for step in tl.range(P.run, num_stages=P.stages):
        entry = run * P.run + step
        at, is_pooled = _window(blocks, row, entry, channel, P)
        values, weights, inverse, pooled = _pool(x, logits, bias, at, is_pooled)
        place, exists = _entry(row, entry, channel, P)
        d_values = weights * (inverse * tl.load(d_out + place, exists, 0.0).to(tl.float32))
        d_sums = tl.where(is_pooled, d_values * (values - pooled), 0.0)
        d_bias += d_sums
        spare, is_spare = _unpooled(uses, row, entry, channel, P)
        _store(d_x, at, d_values, is_pooled, spare, is_spare)
        _store(d_logits, at, d_sums, is_pooled, spare, is_spare)
    if bias_parts is not None:
        _, _, offset, is_real = _layout(channel, P)
        part = (row * P.runs + run) * (P.ratio * P.halves * P.width)
        tl.store(bias_parts + part + offset, d_bias, is_real)


@triton.jit
def _program(P: tl.constexpr):
    strip, number = tl.program_id(0) % P.strips, tl.program_id(0) // P.strips
    channel = strip * P.strip + tl.arange(0, P.strip)[None, :]
    return (number // P.runs).to(tl.int64), number % P.runs, channel


@triton.jit
def _layout(channel, P: tl.constexpr):
    """Of a window's slots: the token in its block, whether that is the block before, the offset
    in the block, and whether the slot is more than padding."""
    slot = tl.arange(0, P.window)[:, None]
    token, half = slot % P.ratio, slot // P.ratio
    offset = (token * P.halves + half) * P.width + channel
    return (
        token,
        (half < P.halves - 1).to(tl.int32),
        offset,
        (half < P.halves) & (channel < P.width),
    )


@triton.jit
def _bias(position_bias, channel, P: tl.constexpr):
    _, _, offset, is_real = _layout(channel, P)
    return tl.load(position_bias + offset, is_real, 0.0).to(tl.float32)


@triton.jit
def _entry(row, entry, channel, P: tl.constexpr):
    return (row * P.entries + entry) * P.width + channel, (channel < P.width) & (entry < P.entries)


@triton.jit
def _window(blocks, row, entry, channel, P: tl.constexpr):
    if blocks is None:
        first, follows = tl.where(entry < P.entries, entry * P.ratio, -1), tl.minimum(entry, 1)
    else:
        block = tl.load(blocks + row * P.entries + entry, entry < P.entries, -1)
        first, follows = block >> 1, block & 1
    _, is_before, offset, is_real = _layout(channel, P)
    start = (row * P.length + first) * (P.halves * P.width)
    within = offset - is_before * (P.ratio * P.halves * P.width)
    return start + within, is_real & (first >= 0) & (is_before <= follows)


@triton.jit
def _pool(x, logits, bias, at, is_pooled):
    values = tl.load(x + at, is_pooled, 0.0).to(tl.float32)
    sums = tl.load(logits + at, is_pooled, 0.0).to(tl.float32) + bias
    sums = tl.where(is_pooled, sums, HIDDEN)
    peak = tl.max(sums, 0, keep_dims=True)
    weights = tl.exp2((sums - finite(peak)) * LOG2_E)
    total = tl.sum(weights, 0, keep_dims=True)
    inverse = tl.where(total == 0, 0.0, 1 / total)
    return values, weights, inverse, tl.sum(weights * values, 0, keep_dims=True) * inverse


@triton.jit
def _unpooled(uses, row, number, channel, P: tl.constexpr):
    """Those elements of the row's `number`-th `P.ratio` tokens that lie in no window."""
    within, is_before, offset, is_real = _layout(channel, P)
    token = number * P.ratio + within
    if uses is None:
        full = P.entries - number
    else:
        full = tl.load(uses + row * P.length + token, token < P.length, 0)
    start = (row * P.length + number * P.ratio) * (P.halves * P.width)
    return start + offset, is_real & (token < P.length) & (full <= is_before)


@triton.jit
def _store(gradient, at, values, is_pooled, spare, is_spare):
    if gradient is not None:
        tl.store(gradient + at, values.to(gradient.dtype.element_ty), is_pooled)
        tl.store(gradient + spare, 0.0, is_spare)
