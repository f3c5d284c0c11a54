"""The backward pass. `weights` and `d_logits` are those of some rows, from the row `first`.

The scale is applied last, so that float16 underflows later.
"""

import triton
import triton.language as tl

from cudnn_jax.ops._softmax_kernels import LOG2_E, finite
from cudnn_jax.ops._sparse.kernels import tiles
from cudnn_jax.ops.dsa._sparse_attention.kernels import lists


@triton.jit
def weigh(
    query,
    key_value,
    indices,
    lengths,
    lse,
    d_out,
    deltas,
    first,
    weights,
    d_logits,
    sums,
    P: tl.constexpr,
):
    """With no `d_out`, it gives only the weights' `sums` over each tile of heads."""
    T: tl.constexpr = P.tile
    held, row, head, tile = _program(first, P.slot_tiles, P)
    if tile * T.slots < _length(lengths, row, P):
        slot = tile * T.slots + tl.arange(0, T.slots)
        keys, is_used = lists.keys(indices, row, slot, P)
        own, is_own = row * P.heads + head, head < P.heads
        products = tl.zeros([T.heads, T.slots], tl.float32)
        d_weights = tl.zeros([T.heads, T.slots], tl.float32)
        for strip in tl.range(P.strips, num_stages=T.stages):
            left = strip * T.channels
            k = tiles.factor(key_value, keys, is_used, left, T.channels, P.width)
            q = tiles.factor(query, own, is_own, left, T.channels, P.width)
            products = tl.dot(q, k.T, products)
            if d_out is not None:
                d_o = tiles.factor(d_out, own, is_own, left, T.channels, P.value_width)
                d_weights = tl.dot(d_o, k.T, d_weights)

        shift = LOG2_E * finite(tl.load(lse + own, is_own, 0.0))
        p = tl.exp2(products * (P.scale * LOG2_E) - shift[:, None])
        p = tl.where(is_own[:, None] & is_used[None, :], p, 0.0)
        if sums is not None:
            line = row * P.head_tiles + tl.program_id(0) % P.head_tiles
            tl.store(sums + line * P.slots + slot, tl.sum(p, 0), slot < P.slots)
        if weights is not None:
            tiles.store(weights, held * P.heads + head, is_own, tile * T.slots, p, P.slots)
        if d_logits is not None:
            d = p * (d_weights - tl.load(deltas + own, is_own, 0.0)[:, None])
            d = tl.where(is_used[None, :], d, 0.0)
            tiles.store(d_logits, held * P.heads + head, is_own, tile * T.slots, d, P.slots)


@triton.jit
def query_gradient(key_value, indices, lengths, first, d_logits, total, P: tl.constexpr):
    T: tl.constexpr = P.tile
    held, row, head, strip = _program(first, P.strips, P)
    is_own, left = (head < P.heads) & (row < P.rows), strip * T.channels
    d_q = tl.zeros([T.heads, T.channels], tl.float32)
    for tile in tl.range(tl.cdiv(_length(lengths, row, P), T.slots), num_stages=T.stages):
        keys, is_used = lists.keys(indices, row, tile * T.slots + tl.arange(0, T.slots), P)
        d = tiles.factor(d_logits, held * P.heads + head, is_own, tile * T.slots, T.slots, P.slots)
        d_q = tl.dot(d, tiles.factor(key_value, keys, is_used, left, T.channels, P.width), d_q)
    tiles.store(total, row * P.heads + head, is_own, left, P.scale * d_q, P.width)


@triton.jit
def key_gradient(query, d_out, indices, lengths, first, weights, d_logits, total, P: tl.constexpr):
    T: tl.constexpr = P.tile
    held, row, head, strip = _program(first, P.strips, P)
    is_own, left = (head < P.heads) & (row < P.rows), strip * T.channels
    q = tiles.factor(query, row * P.heads + head, is_own, left, T.channels, P.width)
    d_o = tiles.factor(d_out, row * P.heads + head, is_own, left, T.channels, P.value_width)
    count, stretch = tl.cdiv(_length(lengths, row, P), T.slots), tl.program_id(1)
    begin, end = count * stretch // P.stretches, count * (stretch + 1) // P.stretches
    for tile in tl.range(begin, end, num_stages=T.stages):
        keys, is_used = lists.keys(indices, row, tile * T.slots + tl.arange(0, T.slots), P)
        d = tiles.factor(d_logits, held * P.heads + head, is_own, tile * T.slots, T.slots, P.slots)
        p = tiles.factor(weights, held * P.heads + head, is_own, tile * T.slots, T.slots, P.slots)
        tiles.add(total, keys, is_used, left, tl.dot(p.T, d_o, P.scale * tl.dot(d.T, q)), P.width)


@triton.jit
def _program(first, PARTS: tl.constexpr, P: tl.constexpr):
    """Its row among those held and among all, its heads, and which of `PARTS` it takes."""
    number = tl.program_id(0) // P.head_tiles
    head = tl.program_id(0) % P.head_tiles * P.tile.heads + tl.arange(0, P.tile.heads)
    held = (number // PARTS).to(tl.int64)
    row = held
    if first is not None:
        row += tl.load(first)
    return held, row, head, number % PARTS


@triton.jit
def _length(lengths, row, P: tl.constexpr):
    if lengths is None:
        return tl.full([], P.slots, tl.int32)
    else:
        return tl.load(lengths + row, row < P.rows, 0)
