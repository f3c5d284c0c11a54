"""The indexer's kernels. A tile's rows are the heads of a group of queries.

With `indices`, a group is one query, and its keys are gathered.
"""

import triton
import triton.language as tl

from cudnn_jax.ops._rounding_kernels import as_factor
from cudnn_jax.ops._softmax_kernels import HIDDEN
from cudnn_jax.ops._sparse.kernels import tiles


@triton.jit
def score(
    query,
    key,
    weights,
    starts,
    ends,
    indices,
    out,
    P: tl.constexpr,
    SPAN: tl.constexpr,
    FILLS: tl.constexpr,
):
    """Keys run down the product, so that a thread holds many heads of one score, and sums them."""
    SPANS: tl.constexpr = (P.columns + SPAN - 1) // SPAN
    batch, group = _batch_and_group(tl.program_id(0) // SPANS, P)
    token, exists, start, end = _queries(starts, ends, batch, group, P)
    left = tl.program_id(0) % SPANS * SPAN
    right = tl.minimum(left + SPAN, P.columns)
    low, high = _seen(start, end, indices, P)
    low, high = tl.maximum(low, left), tl.minimum(high, right)
    lines = out + token[None, :] * P.columns

    if low < high:
        row, is_real = _rows(batch, group, P)
        q = _vectors(query, row, is_real, P)
        w = P.scale * tl.load(weights + row, is_real, 0.0).to(tl.float32)
        for tile in tl.range(low // P.tile_keys, tl.cdiv(high, P.tile_keys), num_stages=P.stages):
            slot = tile * P.tile_keys + tl.arange(0, P.tile_keys)
            column, k = _keys(key, indices, batch, group, slot, P)
            z = tl.maximum(tl.dot(k, q.T), 0.0, tl.PropagateNan.ALL) * w[None, :]
            if P.heads < P.tile_heads:
                z = tl.where(is_real[None, :], z, 0.0)
            sums = tl.sum(z.reshape(P.tile_keys, P.group, P.tile_heads), 2)
            is_seen = (column[:, None] >= start[None, :]) & (column[:, None] < end[None, :])
            is_inside = exists[None, :] & (slot[:, None] < P.columns)
            tl.store(lines + slot[:, None], tl.where(is_seen, sums, HIDDEN), is_inside)
    if FILLS and indices is None:
        first = tl.where(low < high, low // P.tile_keys, 0)
        last = tl.where(low < high, tl.cdiv(high, P.tile_keys), 0)
        for tile in range(left // P.tile_keys, tl.cdiv(right, P.tile_keys)):
            if (tile < first) | (tile >= last):
                unseen = tile * P.tile_keys + tl.arange(0, P.tile_keys)[:, None]
                tl.store(lines + unseen, HIDDEN, exists[None, :] & (unseen < P.columns))


@triton.jit
def query_gradient(
    query, key, weights, starts, ends, indices, d_out, d_query, d_weights, d_key, P: tl.constexpr
):
    """The sum of the active keys, each times its cotangent, gives both of a head's gradients."""
    batch, group = _batch_and_group(tl.program_id(0), P)
    token, exists, start, end = _queries(starts, ends, batch, group, P)
    low, high = _seen(start, end, indices, P)
    row, is_real = _rows(batch, group, P)
    q = _vectors(query, row, is_real, P)
    w = P.scale * tl.load(weights + row, is_real, 0.0).to(tl.float32)
    weighted = as_factor(q * w[:, None], q.dtype)
    total = tl.zeros(q.shape, tl.float32)
    for tile in tl.range(low // P.tile_keys, tl.cdiv(high, P.tile_keys), num_stages=P.stages):
        slot = tile * P.tile_keys + tl.arange(0, P.tile_keys)
        column, k = _keys(key, indices, batch, group, slot, P)
        d = _cotangents(d_out, token, exists, start, end, slot, column, P)
        d_z = as_factor(tl.where(tl.dot(q, k.T) > 0, _for_each_head(d, P), 0.0), q.dtype)
        if d_query is not None or d_weights is not None:
            total = tl.dot(d_z, k, total)
        if d_key is not None:
            is_key = (column >= 0) & (column < P.keys)
            tiles.add(d_key, batch * P.keys + column, is_key, 0, tl.dot(d_z.T, weighted), P.width)

    if d_query is not None:
        tiles.store(d_query, row, is_real, 0, total * w[:, None], P.width)
    if d_weights is not None:
        d_w = P.scale * tl.sum(total * q, 1)
        tl.store(d_weights + row, d_w.to(d_weights.dtype.element_ty), is_real)


@triton.jit
def key_gradient(
    query,
    key,
    weights,
    starts,
    ends,
    first_groups,
    end_groups,
    d_out,
    parts,
    P: tl.constexpr,
    PARTS: tl.constexpr,
):
    """`PARTS` programs share a tile of keys, and take the groups that see it in turn."""
    number, part = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS
    batch = (number // P.key_tiles).to(tl.int64)
    column = number % P.key_tiles * P.tile_keys + tl.arange(0, P.tile_keys)
    k = _vectors(key, batch * P.keys + column, column < P.keys, P)
    total = tl.zeros(k.shape, tl.float32)
    first = tl.load(first_groups + number) + part
    turns = tl.maximum(tl.cdiv(tl.load(end_groups + number) - first, PARTS), 1)
    tl.assume(turns > 0)  # Otherwise ptxas would wait for each product as it is issued.
    for turn in tl.range(turns, num_stages=P.stages):
        group = first + turn * PARTS
        token, exists, start, end = _queries(starts, ends, batch, group, P)
        row, is_real = _rows(batch, group, P)
        q = _vectors(query, row, is_real, P)
        w = P.scale * tl.load(weights + row, is_real, 0.0).to(tl.float32)
        d = _cotangents(d_out, token, exists, start, end, column, column, P)
        d_z = tl.where(tl.dot(k, q.T) > 0, _for_each_head(d, P).T * w[None, :], 0.0)
        total = tl.dot(as_factor(d_z, q.dtype), q, total)
    rows = tl.num_programs(0) // (PARTS * P.key_tiles)
    tiles.store(parts, (part * rows + batch) * P.keys + column, column < P.keys, 0, total, P.width)


@triton.jit
def _batch_and_group(number, P: tl.constexpr):
    """Late queries see the most keys, so they go first."""
    return (number // P.groups).to(tl.int64), P.groups - 1 - number % P.groups


@triton.jit
def _queries(starts, ends, batch, group, P: tl.constexpr):
    position = group * P.group + tl.arange(0, P.group)
    token, exists = batch * P.length + position, position < P.length
    return token, exists, tl.load(starts + token, exists, 0), tl.load(ends + token, exists, 0)


@triton.jit
def _seen(start, end, indices, P: tl.constexpr):
    """The columns of the scores that the group has to compute."""
    if indices is None:
        is_any = start < end
        return tl.min(tl.where(is_any, start, P.keys)), tl.max(tl.where(is_any, end, 0))
    else:
        return tl.full([], 0, tl.int32), tl.full([], P.columns, tl.int32)


@triton.jit
def _rows(batch, group, P: tl.constexpr):
    row = tl.arange(0, P.group * P.tile_heads)
    position, head = group * P.group + row // P.tile_heads, row % P.tile_heads
    is_real = (position < P.length) & (head < P.heads)
    return (batch * P.length + position) * P.heads + head, is_real


@triton.jit
def _vectors(x, row, exists, P: tl.constexpr):
    return tiles.factor(x, row, exists, 0, P.tile_width, P.width)


@triton.jit
def _keys(key, indices, batch, group, slot, P: tl.constexpr):
    column = slot
    if indices is not None:
        line = indices + (batch * P.length + group) * P.columns
        column = tl.load(line + slot, slot < P.columns, -1)
    return column, _vectors(key, batch * P.keys + column, (column >= 0) & (column < P.keys), P)


@triton.jit
def _cotangents(d_out, token, exists, start, end, slot, column, P: tl.constexpr):
    is_inside = exists[:, None] & (slot[None, :] < P.columns)
    d = tl.load(d_out + token[:, None] * P.columns + slot[None, :], is_inside, 0.0)
    return tl.where((column[None, :] >= start[:, None]) & (column[None, :] < end[:, None]), d, 0.0)


@triton.jit
def _for_each_head(x, P: tl.constexpr):
    spread = tl.broadcast_to(x[:, None, :], P.group, P.tile_heads, P.tile_keys)
    return spread.reshape(P.group * P.tile_heads, P.tile_keys)
