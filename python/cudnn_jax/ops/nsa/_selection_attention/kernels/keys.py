"""The gradients of keys and values, from a sorted list of pairs.

`pieces` holds each pair's first key, as a row of `[B * S * K, D]`, `listers` its group of queries,
and `sizes` how many keys that sees. A piece's run of pairs may span chunks. The chunk in which it
begins adds its part to the zeroed gradients, and the others spill theirs for a second launch, so
the order of each sum is fixed. Additions are atomic only since a tile may reach into the next
sequence, with zeros.
"""

import triton
import triton.language as tl

from cudnn_jax.ops._rounding_kernels import as_factor
from cudnn_jax.ops._softmax_kernels import HIDDEN, LOG2_E
from cudnn_jax.ops._sparse.kernels import tiles
from cudnn_jax.ops.nsa import _group_kernels as groups


@triton.jit
def key_gradients(
    query,
    key,
    value,
    lse,
    d_out,
    deltas,
    pieces,
    listers,
    sizes,
    d_key,
    d_value,
    key_spills,
    value_spills,
    P: tl.constexpr,
):
    lane, across = tl.arange(0, P.tile_keys), tl.arange(0, P.queries * P.heads)
    head, every = across % P.heads, tl.full(across.shape, True, tl.int1)
    begin = tl.program_id(0) * P.chunk
    piece = _piece(pieces, begin, P)
    while piece < _none(P):
        chunk = tl.program_id(0) * P.chunk + tl.arange(0, P.chunk)
        in_run = _piece(pieces, chunk, P) == piece
        count = tl.sum(in_run.to(tl.int32))
        rows, exists = _keys(piece, P)[0], lane < tl.max(tl.load(sizes + chunk, in_run, 0))
        k = groups.load(key, rows, exists, P)
        v = tiles.factor(value, rows, exists, 0, P.tile_width, P.value_width)
        d_k, d_v = groups.zeros(P.tile_keys, P), tl.zeros(v.shape, tl.float32)
        turns = tl.cdiv(count, P.queries)
        tl.assume(turns > 0)
        for turn in tl.range(turns, num_stages=P.stages):
            pair = turn * P.queries + across // P.heads
            size = tl.load(sizes + begin + pair, pair < count, 0)
            # Spare columns repeat real ones with no weight, which is cheaper than masked loads.
            own = tl.load(listers + begin + tl.minimum(pair, count - 1)).to(tl.int64) * P.group
            if P.group < P.heads:
                own, size = own + head % P.group, tl.where(head < P.group, size, 0)
            else:
                own += head
            q = groups.load(query, own, every, P)
            d_o = tiles.factor(d_out, own, every, 0, P.tile_width, P.value_width)
            logits = (
                groups.products(k, q) * (P.scale * LOG2_E) - LOG2_E * tl.load(lse + own)[None, :]
            )
            weights = tl.exp2(tl.where(lane[:, None] < size[None, :], logits, HIDDEN))
            if d_value is not None:
                d_v = tl.dot(as_factor(weights, v.dtype), d_o, d_v)
            if d_key is not None:
                d_logits = weights * (tl.dot(v, d_o.T) - tl.load(deltas + own)[None, :])
                d_k = groups.add_mixed(d_k, as_factor(d_logits, v.dtype), q)

        spills = _piece(pieces, begin - 1, P) == piece
        if d_key is not None:
            for part in tl.static_range(len(d_k)):
                sums = tl.where(exists[:, None], P.scale * d_k[part], 0.0)
                _put(d_key, key_spills, spills, piece, part * P.parts[0], sums, P.width, P)
        if d_value is not None:
            d_v = tl.where(exists[:, None], d_v, 0.0)
            _put(d_value, value_spills, spills, piece, 0, d_v, P.value_width, P)
        begin += count
        piece = tl.where(begin % P.chunk > 0, _piece(pieces, begin, P), _none(P))


@triton.jit
def add_spills(pieces, spills, total, P: tl.constexpr, WIDTH: tl.constexpr, STRIP: tl.constexpr):
    """The second chunk of a run adds all of its spills."""
    chunk, left = tl.program_id(0), tl.program_id(1) * STRIP
    piece = _piece(pieces, chunk * P.chunk, P)
    spilled = (piece < _none(P)) & (_piece(pieces, chunk * P.chunk - 1, P) == piece)
    if spilled & (_piece(pieces, (chunk - 1) * P.chunk - 1, P) != piece):
        lane, sums = tl.arange(0, P.tile_keys), tl.zeros([P.tile_keys, STRIP], tl.float32)
        while _piece(pieces, chunk * P.chunk, P) == piece:
            own = chunk.to(tl.int64) * P.piece + lane
            at, is_inside = tiles.places(own, lane < P.piece, left, STRIP, WIDTH)
            sums += tl.load(spills + at, is_inside, 0.0)
            chunk += 1
        rows, exists = _keys(piece, P)
        tiles.add(total, rows, exists, left, sums, WIDTH)


@triton.jit
def _none(P: tl.constexpr):
    return P.batch * P.keys * P.key_heads


@triton.jit
def _piece(pieces, pair, P: tl.constexpr):
    return tl.load(pieces + pair, (pair >= 0) & (pair < P.pairs), _none(P))


@triton.jit
def _keys(piece, P: tl.constexpr):
    """Their rows of `key`, and which exist."""
    lane = tl.arange(0, P.tile_keys)
    keys = piece // P.key_heads % P.keys + lane
    return piece.to(tl.int64) + lane * P.key_heads, (lane < P.piece) & (keys < P.keys)


@triton.jit
def _put(total, spilled, spills, piece, left, tile, WIDTH: tl.constexpr, P: tl.constexpr):
    if spills:
        lane = tl.arange(0, P.tile_keys)
        own = tl.program_id(0).to(tl.int64) * P.piece + lane
        tiles.store(spilled, own, lane < P.piece, left, tile, WIDTH)
    else:
        rows, exists = _keys(piece, P)
        tiles.add(total, rows, exists, left, tile, WIDTH)
