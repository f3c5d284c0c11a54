"""The general kernel that visits edges.

For node `n`, and each of its places `p`:

    term    = table[rows[p]]
    term    = activation(term + held[n] + features[feature_rows[p]])    with an activation
    term    = term if winners[rows[p]] == slots[p] else 0               with winners
    dots[slots[p]] = term . held[n], or term . vector
    out[n]  = the reduction of weights[slots[p]] * term, and places[n] the `p` of its extreme
"""

import triton
import triton.language as tl

from cudnn_jax.ops._activation_kernels import value_and_slope
from cudnn_jax.ops.gnn._edges.kernels import lists, reductions


@triton.jit
def walk(
    offsets,
    ids,
    order,
    table,
    rows,
    weights,
    slots,
    held,
    features,
    feature_rows,
    vector,
    winners,
    out,
    places,
    dots,
    spills,
    P: tl.constexpr,
):
    part = tl.program_id(0) % P.parts
    head, channel, is_column = lists.columns(part, P)
    is_head, column = head < P.heads, head * P.width + channel
    if vector is not None:
        against = tl.load(vector + column, is_column, 0.0).to(tl.float32)
    for tile in range(tl.program_id(0) // P.parts, P.tiles, P.programs):
        job, node, begin, end, is_mine, _is_first = lists.jobs(offsets, ids, order, tile, P)
        is_stored = is_mine & is_column
        if held is not None:
            own = lists.row_of(held, node, head, channel, is_stored, P.held_heads, P, lists.ONCE)
        total = reductions.empty([P.tile_heads, P.tile_nodes, 1, P.tile_width], P)
        place = begin + tl.arange(0, P.tile_edges)[None, None, :, None]
        following = lists.listed(rows, place, end)
        for _ in range(tl.cdiv(tl.max(end - begin), P.tile_edges)):
            row, slot, exists = following, lists.listed(slots, place, end), place < end
            following = lists.listed(rows, place + P.tile_edges, end)
            if weights is not None:
                is_weighted = exists & lists.is_below(slot, P.weight_rows) & is_head
                own_weights = weights + slot.to(tl.int64) * P.weight_heads
                weight = tl.load(own_weights + lists.shared(head, P.weight_heads), is_weighted, 0.0)
            is_row = exists & lists.is_below(row, P.table_rows) & is_column
            term = lists.row_of(table, row, head, channel, is_row, P.table_heads, P)
            term += lists.spoilt(0.0, row, exists, P)
            if P.activation != "":
                term += own
                if features is not None:
                    line = lists.listed(feature_rows, place, end)
                    is_line = exists & lists.is_below(line, P.edges) & is_column
                    term += lists.row_of(features, line, head, channel, is_line, P.heads, P)
                term = activated(term, P)[P.takes_slope]
            if winners is not None:
                winner = tl.load(winners + row.to(tl.int64) * (P.heads * P.width) + column, is_row)
                term = tl.where(winner == slot, term, 0.0)
            if dots is not None:
                products = term * (own if vector is None else against)
                products = tl.sum(tl.where(is_column, products, 0.0), 3, keep_dims=True)
                line = (part % P.strips).to(tl.int64) * P.edges + slot
                is_slot = exists & lists.is_below(slot, P.edges) & is_head
                tl.store(dots + line * P.heads + head, products, is_slot)
            if weights is not None:
                term *= weight
            counts = exists if P.picks or P.activation != "" else True  # Or else it is zero.
            total = reductions.add(total, reductions.state(term, place, P), counts, 2, P)
            place += P.tile_edges

        if tile >= P.chunk_tiles:
            at = node.to(tl.int64) * (P.heads * P.width) + column
            reductions.finish(out, places, at, is_stored, total, end - begin, P)
        elif spills is not None:
            at = job.to(tl.int64) * (P.heads * P.width) + column
            tl.store(reductions.spilled(spills, P) + at, total, is_stored)


@triton.jit
def merge(
    offsets,
    ids,
    order,
    spills,
    out,
    places,
    P: tl.constexpr,
    STRIP: tl.constexpr,
    ROWS: tl.constexpr,
):
    """A program finishes the long nodes whose first chunk is in its run."""
    COLUMNS: tl.constexpr = P.heads * P.width
    column = tl.program_id(0) // P.runs * STRIP + tl.arange(0, STRIP)[None, :]
    pending = lists.first_chunks(offsets, ids, order, tl.program_id(0) % P.runs, P)
    first = tl.min(pending)
    while first < P.chunks:
        node, begin, end, _ = lists.owner(offsets, ids, order, first, P)
        total, last = reductions.empty([1, STRIP], P), tl.cdiv(end, P.chunk)
        for top in range(first, last, ROWS):
            chunk = top + tl.arange(0, ROWS)[:, None]
            exists = (chunk < last) & (column < COLUMNS)
            at = chunk.to(tl.int64) * COLUMNS + column
            states = tl.load(reductions.spilled(spills, P) + at, exists)
            total = reductions.add(total, states, exists, 0, P)
        own = node.to(tl.int64) * COLUMNS + column
        reductions.finish(out, places, own, column < COLUMNS, total, end - begin, P)
        pending = tl.where(pending == first, P.chunks, pending)
        first = tl.min(pending)


@triton.jit
def activated(z, P: tl.constexpr):
    """The value and the slope."""
    if P.activation == "leaky_relu":
        slope = tl.where(z >= 0, 1.0, P.alpha)
        return z * slope, slope
    elif P.activation == "linear" or P.activation == "scalar":
        slope = tl.full(z.shape, 1.0 if P.activation == "linear" else P.alpha, tl.float32)
        return z * slope, slope
    else:
        return value_and_slope(z, P.activation)
