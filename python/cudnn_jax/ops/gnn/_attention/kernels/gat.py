"""GAT with the softmax inside the walks, so that nothing is stored for an edge.

Each walk finds an edge's logit from the row that it gathers. The backward pass walks twice. Into
the destinations, it finds `d_scores`, and leaves four `notes` for each: its score, its largest
logit, 1 over its total, and the `delta` of the softmax's gradient. Out of the sources, it finds all
the rest. A log-sum-exp would lose the total beside a large logit.
"""

import triton
import triton.language as tl

from cudnn_jax.ops._softmax_kernels import exp
from cudnn_jax.ops.gnn._edges.kernels import lists
from cudnn_jax.ops.gnn._edges.kernels.walk import activated

_NOTHING = tl.constexpr(float("-inf"))


@triton.jit
def into_destinations(
    offsets,
    ids,
    order,
    rows,
    edge_rows,
    src,
    dst,
    src_weight,
    dst_weight,
    dropout_mask,
    d_out,
    out,
    notes,
    d_scores,
    spills,
    spilled_totals,
    P: tl.constexpr,
):
    """Gives `out`, or from `d_out` the `notes` and `d_scores`."""
    head, channel, is_column = lists.columns(tl.program_id(0) % P.parts, P)
    column = head * P.width + channel
    src_vector, dst_vector = _vectors(src_weight, dst_weight, column, is_column)
    for tile in range(tl.program_id(0) // P.parts, P.tiles, P.programs):
        job, node, begin, end, is_mine, _is_first = lists.jobs(offsets, ids, order, tile, P)
        is_stored = is_mine & is_column
        score = _dot(lists.row_of(dst, node, head, channel, is_stored, P.heads, P), dst_vector)
        if d_out is not None:
            d_own = lists.row_of(d_out, node, head, channel, is_stored, P.heads, P, lists.ONCE)
        total = tl.zeros([P.tile_heads, P.tile_nodes, 1, 1], tl.float32)
        mixed = tl.zeros([P.tile_heads, P.tile_nodes, 1, P.tile_width], tl.float32)
        peak, slopes, sloped = total + _NOTHING, total, mixed
        place = begin + tl.arange(0, P.tile_edges)[None, None, :, None]
        following = lists.listed(rows, place, end)
        for _ in range(tl.cdiv(tl.max(end - begin), P.tile_edges)):
            row, exists = following, place < end
            following = lists.listed(rows, place + P.tile_edges, end)
            factor = _dropout(dropout_mask, edge_rows, place, exists, head, P)
            is_row = lists.is_below(row, P.table_rows)
            x = lists.row_of(src, row, head, channel, is_row & is_column, P.heads, P)
            logit, slope = activated(_dot(x, src_vector) + score, P)
            logit = tl.where(is_row, logit, lists.spoilt(_NOTHING, row, exists, P))
            peak, fade, weight = _weights(peak, logit, 2)
            total = total * fade + _sum(weight, 2)
            mixed = mixed * fade + _sum(weight * factor * x, 2)
            if d_out is not None:
                slopes = slopes * fade + _sum(weight * slope, 2)
                sloped = sloped * fade + _sum(weight * factor * slope * x, 2)
            place += P.tile_edges

        if d_out is None:
            sums, lane, is_lane = mixed, channel, is_stored
        else:
            lane, is_lane = tl.arange(0, 4)[None, None, None, :], is_mine & (head < P.heads)
            sums = _four(lane, score, slopes, _dot(mixed, d_own), _dot(sloped, d_own))
        if tile >= P.chunk_tiles:
            _finish(out, notes, d_scores, node, head, lane, is_lane, peak, total, sums, P)
        elif spills is not None:
            at = _slot(job, head, P)
            tl.store(spills + at * P.sums + lane, sums, is_lane)
            tl.store(spilled_totals + at * 2, peak, is_mine & (head < P.heads))
            tl.store(spilled_totals + at * 2 + 1, total, is_mine & (head < P.heads))


@triton.jit
def merge_destinations(
    offsets,
    ids,
    order,
    spills,
    spilled_totals,
    out,
    notes,
    d_scores,
    P: tl.constexpr,
    ROWS: tl.constexpr,
):
    """A program finishes one head of the long nodes whose first chunk is in its run."""
    LANES: tl.constexpr = P.tile_width if notes is None else 4
    head, lane = tl.program_id(0) // P.runs, tl.arange(0, LANES)[None, None, None, :]
    pending = lists.first_chunks(offsets, ids, order, tl.program_id(0) % P.runs, P)
    first = tl.min(pending)
    while first < P.chunks:
        node, _begin, end, _ = lists.owner(offsets, ids, order, first, P)
        total, sums = tl.zeros([1, 1, 1, 1], tl.float32), tl.zeros([1, 1, 1, LANES], tl.float32)
        peak, last = total + _NOTHING, tl.cdiv(end, P.chunk)
        for top in range(first, last, ROWS):
            chunk = top + tl.arange(0, ROWS)[None, None, :, None]
            at, exists = _slot(chunk, head, P), chunk < last
            peak, fade, weight = _weights(
                peak, tl.load(spilled_totals + at * 2, exists, _NOTHING), 2
            )
            total = total * fade + _sum(
                weight * tl.load(spilled_totals + at * 2 + 1, exists, 0.0), 2
            )
            part = tl.load(spills + at * P.sums + lane, exists & (lane < P.sums), 0.0)
            sums = sums * fade + _sum(weight * part, 2)
        if notes is not None:
            score = tl.load(spills + _slot(first, head, P) * P.sums)
            sums = tl.where(lane == 0, score, sums)
        _finish(out, notes, d_scores, node, head, lane, lane < P.sums, peak, total, sums, P)
        pending = tl.where(pending == first, P.chunks, pending)
        first = tl.min(pending)


@triton.jit
def out_of_sources(
    offsets,
    ids,
    order,
    rows,
    edge_rows,
    src,
    src_weight,
    dst_weight,
    dropout_mask,
    d_out,
    notes,
    d_scores,
    d_src,
    d_src_weights,
    d_dst_weights,
    spills,
    P: tl.constexpr,
):
    """Each program gives its share of the weights' gradients. With `d_dst_weights`, the first
    sources are also the destinations, and get their gradient."""
    program = tl.program_id(0) // P.parts
    head, channel, is_column = lists.columns(tl.program_id(0) % P.parts, P)
    column, is_head = head * P.width + channel, head < P.heads
    src_vector, dst_vector = _vectors(src_weight, dst_weight, column, is_column)
    zeros = tl.zeros([P.tile_heads, P.tile_nodes, 1, P.tile_width], tl.float32)
    d_src_vector, d_dst_vector = zeros, zeros
    for tile in range(program, P.tiles, P.programs):
        job, node, begin, end, is_mine, is_first = lists.jobs(offsets, ids, order, tile, P)
        is_stored = is_mine & is_column
        if d_dst_weights is not None:
            is_destination = is_mine & is_first & (node < P.table_rows) & is_head
            d_dst_score = tl.load(d_scores + _slot(node, head, P), is_destination, 0.0)
        own = lists.row_of(src, node, head, channel, is_stored, P.heads, P, lists.ONCE)
        score = _dot(own, src_vector)
        mixed, sloped, deltas = zeros, zeros, tl.zeros_like(score)
        place = begin + tl.arange(0, P.tile_edges)[None, None, :, None]
        following = lists.listed(rows, place, end)
        for _ in range(tl.cdiv(tl.max(end - begin), P.tile_edges)):
            row, exists = following, place < end
            following = lists.listed(rows, place + P.tile_edges, end)
            factor = _dropout(
                dropout_mask, edge_rows, lists.listed(order, place, end), exists, head, P
            )
            noted = notes + _slot(row, head, P) * 4
            is_row = lists.is_below(row, P.table_rows)
            other, peak = _pair(noted, is_row & is_head)
            inverse, delta = _pair(noted + 2, is_row & is_head)
            d_row = lists.row_of(d_out, row, head, channel, is_row & is_column, P.heads, P)
            logit, slope = activated(score + other, P)
            weight = exp(tl.minimum(logit, peak) - peak) * inverse  # It may be rounded otherwise.
            mixed += _sum(weight * factor * d_row, 2)
            sloped += _sum(weight * factor * slope * d_row, 2)
            deltas += _sum(weight * slope * delta, 2)
            place += P.tile_edges

        d_score = _dot(sloped, own) - deltas
        mixed = tl.where(end > begin, mixed + d_score * src_vector, 0.0)
        d_src_vector += tl.where(end > begin, d_score * own, 0.0)
        if d_dst_weights is not None:
            mixed += d_dst_score * dst_vector
            d_dst_vector += tl.where(d_dst_score == 0, 0.0, d_dst_score * own)
        if tile >= P.chunk_tiles:
            at = d_src + node.to(tl.int64) * (P.heads * P.width) + column
            tl.store(at, mixed.to(d_src.dtype.element_ty), is_stored, eviction_policy=lists.ONCE)
        elif spills is not None:
            tl.store(spills + job.to(tl.int64) * (P.heads * P.width) + column, mixed, is_stored)

    share = program.to(tl.int64) * (P.heads * P.width) + column
    tl.store(d_src_weights + share, _sum(d_src_vector, 1), is_column)
    if d_dst_weights is not None:
        tl.store(d_dst_weights + share, _sum(d_dst_vector, 1), is_column)


@triton.jit
def _weights(peak, logit, AXIS: tl.constexpr):
    """The new peak, the factor that takes earlier sums to it, and the logits' weights there."""
    higher = tl.maximum(peak, tl.max(logit, AXIS, keep_dims=True))
    base = tl.where(higher == _NOTHING, 0.0, higher)
    return higher, exp(peak - base), exp(logit - base)


@triton.jit
def _finish(out, notes, d_scores, node, head, lane, is_lane, peak, total, sums, P: tl.constexpr):
    """Where nothing has a weight, the means are zero, and the notes keep all weights so."""
    inverse = tl.where(total == 0, 0.0, 1 / total)
    means = tl.where(total == 0, 0.0, sums * inverse)
    if notes is None:
        at = out + _slot(node, head, P) * P.width + lane
        tl.store(at, means.to(out.dtype.element_ty), is_lane, eviction_policy=lists.ONCE)
    else:
        slot, delta = _slot(node, head, P), _lane(means, lane, 2)
        d_score = _lane(means, lane, 3) - delta * _lane(means, lane, 1)
        noted = _four(lane, sums, tl.where(total == 0, 0.0, peak), inverse, delta)
        tl.store(notes + slot * 4 + lane, noted, is_lane)
        tl.store(d_scores + slot + lane, d_score, is_lane & (lane == 0))


@triton.jit
def _slot(node, head, P: tl.constexpr):
    return node.to(tl.int64) * P.heads + head


@triton.jit
def _pair(at, exists):
    """Two floats, in one load."""
    both = tl.load(at.to(tl.pointer_type(tl.int64)), exists, 0)
    low, high = both.to(tl.int32), (both >> 32).to(tl.int32)
    return low.to(tl.float32, bitcast=True), high.to(tl.float32, bitcast=True)


@triton.jit
def _dropout(dropout_mask, edge_rows, position, exists, head, P: tl.constexpr):
    if dropout_mask is None:
        return 1.0
    else:
        row = lists.looked_up(edge_rows, tl.where(exists, position, -1), P.edges)
        is_row = lists.is_below(row, P.edges) & (head < P.heads)
        return tl.load(dropout_mask + _slot(row, head, P), is_row, 0.0).to(tl.float32)


@triton.jit
def _vectors(src_weight, dst_weight, column, is_column):
    src_vector = tl.load(src_weight + column, is_column, 0.0).to(tl.float32)
    return src_vector, tl.load(dst_weight + column, is_column, 0.0).to(tl.float32)


@triton.jit
def _four(lane, first, second, third, fourth):
    return tl.where(
        lane < 2, tl.where(lane == 0, first, second), tl.where(lane == 2, third, fourth)
    )


@triton.jit
def _lane(x, lane, WANTED: tl.constexpr):
    return _sum(tl.where(lane == WANTED, x, 0.0), 3)


@triton.jit
def _dot(x, y):
    return _sum(x * y, 3)


@triton.jit
def _sum(x, AXIS: tl.constexpr):
    return tl.sum(x, AXIS, keep_dims=True)
