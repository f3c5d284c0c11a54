"""The one kernel that visits edges.

For node `n`, and each place `p` from `offsets[n]` to `offsets[n + 1]`:

    term    = table[rows[p]]
    term    = activation(term + held[n] + features[feature_rows[p]])    with an activation
    term    = term if winners[rows[p]] == slots[p] else 0               with winners
    dots[slots[p]] = term . held[n], or term . vector
    out[n]  = the reduction of weights[slots[p]] * term, and places[n] the `p` of its extreme

An absent list of rows or slots stands for `p`. The places are cut into chunks, and `owners` holds
the node at the start of each. A node with more edges than a chunk is left to the programs of its
chunks, whose states `merge` adds in a fixed order. Every index that is read is checked.

A tile is `[heads, nodes, edges, channels]`, since Triton deals out threads along the last axis, and
then from the first. It gives all the layout of the last load, which must be that of a table.
"""

import triton
import triton.language as tl

from cudnn_jax.ops._activation_kernels import value_and_slope
from cudnn_jax.ops.gnn._edges.kernels import reductions

_NAN = tl.constexpr(float("nan"))


@triton.jit
def walk(
    offsets,
    owners,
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
    program, part = tl.program_id(0) // P.parts, tl.program_id(0) % P.parts
    head = (part // P.strips * P.tile_heads + tl.arange(0, P.tile_heads))[:, None, None, None]
    channel = (part % P.strips * P.tile_width + tl.arange(0, P.tile_width))[None, None, None, :]
    is_head, is_column = head < P.heads, (head < P.heads) & (channel < P.width)
    job, node, begin, end, is_mine = _jobs(offsets, owners, program, P)
    if held is not None:
        own = _row(held, node, head, channel, is_mine & is_column, P.held_heads, P)
    if vector is not None:
        against = tl.load(vector + head * P.width + channel, is_column, 0.0).to(tl.float32)
    elif dots is not None:
        against = own

    total = reductions.empty([P.tile_heads, P.tile_nodes, 1, P.tile_width], P)
    place = begin + tl.arange(0, P.tile_edges)[None, None, :, None]
    following = _listed(rows, place, end)
    for _ in range(tl.cdiv(tl.max(end - begin), P.tile_edges)):
        row, slot, exists = following, _listed(slots, place, end), place < end
        following = _listed(rows, place + P.tile_edges, end)
        if weights is not None:
            is_weighted = exists & (slot >= 0) & (slot < P.weight_rows) & is_head
            own_weights = weights + slot.to(tl.int64) * P.weight_heads
            weight = tl.load(own_weights + _shared(head, P.weight_heads), is_weighted, 0.0)
        is_row = exists & (row >= 0) & (row < P.table_rows)
        term = _row(table, row, head, channel, is_row & is_column, P.table_heads, P)
        term += tl.where(exists & ~is_row, _NAN, 0.0)
        if P.activation != "":
            term += own
            if features is not None:
                line = _listed(feature_rows, place, end)
                is_line = exists & (line >= 0) & (line < P.edges)
                term += _row(features, line, head, channel, is_line & is_column, P.heads, P)
            term = _activated(term, P)[P.takes_slope]
        if winners is not None:
            at = (row.to(tl.int64) * P.heads + head) * P.width + channel
            term = tl.where(tl.load(winners + at, is_row & is_column) == slot, term, 0.0)
        if dots is not None:
            products = tl.sum(tl.where(is_column, term * against, 0.0), 3, keep_dims=True)
            line = (part % P.strips).to(tl.int64) * P.edges + slot
            is_slot = exists & (slot >= 0) & (slot < P.edges) & is_head
            tl.store(dots + line * P.heads + head, products, is_slot)
        if weights is not None:
            term *= weight
        total = reductions.add(total, reductions.state(term, place, P), exists, 2, P)
        place += P.tile_edges

    column, is_stored = head * P.width + channel, is_mine & is_column
    if program >= P.chunk_programs:
        at = node.to(tl.int64) * (P.heads * P.width) + column
        reductions.finish(out, places, at, is_stored, total, end - begin, P)
    elif spills is not None:
        at = job.to(tl.int64) * (P.heads * P.width) + column
        tl.store(reductions.spilled(spills, P) + at, total, is_stored)


@triton.jit
def merge(
    offsets,
    owners,
    spills,
    out,
    places,
    P: tl.constexpr,
    RUN: tl.constexpr,
    STRIP: tl.constexpr,
    ROWS: tl.constexpr,
):
    """A program finishes the long nodes whose first chunk is in its run."""
    COLUMNS: tl.constexpr = P.heads * P.width
    STRIPS: tl.constexpr = (COLUMNS + STRIP - 1) // STRIP
    column = tl.program_id(0) % STRIPS * STRIP + tl.arange(0, STRIP)[None, :]
    run = tl.program_id(0) // STRIPS * RUN + tl.arange(0, RUN)
    _nodes, begins, _ends, is_long = _owner(offsets, owners, run, P)
    pending = tl.where(is_long & (run * P.chunk - begins < P.chunk), run, P.chunks)
    first = tl.min(pending)
    while first < P.chunks:
        node, begin, end, _ = _owner(offsets, owners, first, P)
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
def _jobs(offsets, owners, program, P: tl.constexpr):
    """Chunks come first, as they take longest. A node's first one begins at its first edge."""
    lane = tl.arange(0, P.tile_nodes)[None, :, None, None]
    job = program * P.tile_nodes + lane
    node = job - P.chunk_programs * P.tile_nodes
    begin, end = _span(offsets, node, P)
    is_mine = (node >= 0) & (node < P.nodes) & (end - begin <= P.chunk)
    if owners is not None and program < P.chunk_programs:
        node, begin, end, is_mine = _owner(offsets, owners, job, P)
        begin = tl.where(job * P.chunk - begin < P.chunk, begin, job * P.chunk)
        end = tl.minimum(end, (job + 1) * P.chunk)
    return job, node, begin, tl.where(is_mine, end, begin), is_mine


@triton.jit
def _owner(offsets, owners, chunk, P: tl.constexpr):
    """A chunk's node, where that begins and ends, and whether it is long."""
    node = tl.load(owners + chunk, chunk < P.chunks, -1)
    begin, end = _span(offsets, node, P)
    return node, begin, end, end - begin > P.chunk


@triton.jit
def _span(offsets, node, P: tl.constexpr):
    exists = (node >= 0) & (node < P.nodes)
    end = tl.minimum(tl.maximum(tl.load(offsets + node + 1, exists, 0), 0), P.edges)
    return tl.minimum(tl.maximum(tl.load(offsets + node, exists, 0), 0), end), end


@triton.jit
def _listed(entries, place, end):
    if entries is None:
        return place
    else:
        return tl.load(entries + place, place < end, -1)


@triton.jit
def _shared(head, HEADS: tl.constexpr):
    return head * 0 if HEADS == 1 else head


@triton.jit
def _row(x, row, head, channel, exists, HEADS: tl.constexpr, P: tl.constexpr):
    at = row.to(tl.int64) * (HEADS * P.width) + (_shared(head, HEADS) * P.width + channel)
    return tl.load(x + at, exists, 0.0).to(tl.float32)


@triton.jit
def _activated(z, P: tl.constexpr):
    """The value and the slope."""
    if P.activation == "leaky_relu":
        slope = tl.where(z >= 0, 1.0, P.alpha)
        return z * slope, slope
    elif P.activation == "linear" or P.activation == "scalar":
        slope = tl.full(z.shape, 1.0 if P.activation == "linear" else P.alpha, tl.float32)
        return z * slope, slope
    else:
        return value_and_slope(z, P.activation)
