"""Finding the edges of a program's nodes. `P` is a `Tiling`. Every index that is read is checked.

Node `n` has the places from `offsets[n]` to `offsets[n + 1]`, and place `p` belongs to the node
`ids[order[p]]`. An absent list stands for `p`. The places are cut into chunks. A node with more
edges than a chunk is left to the programs of its chunks, whose states a merge adds in order.

A tile is `[heads, nodes, edges, channels]`, since Triton deals out threads along the last axis, and
then from the first. It gives all the layout of the last load, which must be that of a table.
"""

import triton
import triton.language as tl

_NAN, _USUAL = tl.constexpr(float("nan")), tl.constexpr("")
ONCE = tl.constexpr("evict_first")
"""For a node's own row, which should not push the gathered ones out of the cache."""


@triton.jit
def columns(part, P: tl.constexpr):
    """The heads and channels of a part of the rows, and which of them exist."""
    head = (part // P.strips * P.tile_heads + tl.arange(0, P.tile_heads))[:, None, None, None]
    channel = (part % P.strips * P.tile_width + tl.arange(0, P.tile_width))[None, None, None, :]
    return head, channel, (head < P.heads) & (channel < P.width)


@triton.jit
def jobs(offsets, ids, order, tile, P: tl.constexpr):
    """Chunks come first, as they take longest. A node's first one begins at its first edge."""
    job = tile * P.tile_nodes + tl.arange(0, P.tile_nodes)[None, :, None, None]
    node = job - P.chunk_tiles * P.tile_nodes
    begin, end = _span(offsets, node, P)
    is_mine, is_first = (node >= 0) & (node < P.nodes) & (end - begin <= P.chunk), node >= 0
    if P.chunks > 0 and tile < P.chunk_tiles:
        node, begin, end, is_mine = owner(offsets, ids, order, job, P)
        is_first = job * P.chunk - begin < P.chunk
        begin = tl.where(is_first, begin, job * P.chunk)
        end = tl.minimum(end, (job + 1) * P.chunk)
    return job, node, begin, tl.where(is_mine, end, begin), is_mine, is_first


@triton.jit
def owner(offsets, ids, order, chunk, P: tl.constexpr):
    """A chunk's node, where that begins and ends, and whether it is long."""
    node = looked_up(ids, looked_up(order, chunk * P.chunk, P.edges), P.edges)
    begin, end = _span(offsets, node, P)
    return node, begin, end, end - begin > P.chunk


@triton.jit
def first_chunks(offsets, ids, order, run, P: tl.constexpr):
    """Those of a run's chunks with which a long node begins. The others become `P.chunks`."""
    chunk = run * P.run + tl.arange(0, P.run)
    _node, begin, _end, is_long = owner(offsets, ids, order, chunk, P)
    return tl.where(is_long & (chunk * P.chunk - begin < P.chunk), chunk, P.chunks)


@triton.jit
def listed(entries, place, end):
    if entries is None:
        return place
    else:
        return tl.load(entries + place, place < end, -1)


@triton.jit
def looked_up(entries, place, end):
    """As `listed`, for a place that was itself read."""
    return listed(entries, tl.where(place < 0, end, place), end)


@triton.jit
def shared(head, HEADS: tl.constexpr):
    return head * 0 if HEADS == 1 else head


@triton.jit
def row_of(
    x,
    row,
    head,
    channel,
    exists,
    HEADS: tl.constexpr,
    P: tl.constexpr,
    EVICTION: tl.constexpr = _USUAL,
):
    at = x + (shared(head, HEADS) * P.width + channel) + row.to(tl.int64) * (HEADS * P.width)
    return tl.load(at, exists, 0.0, eviction_policy=EVICTION).to(tl.float32)


@triton.jit
def is_below(index, end):
    """And not negative, in one comparison."""
    return index.to(tl.uint32, bitcast=True) < end


@triton.jit
def spoilt(x, row, exists, P: tl.constexpr):
    """NaN for an edge whose row is out of range."""
    return tl.where(exists & ~is_below(row, P.table_rows), _NAN, x)


@triton.jit
def _span(offsets, node, P: tl.constexpr):
    exists = (node >= 0) & (node < P.nodes)
    end = tl.minimum(tl.maximum(tl.load(offsets + node + 1, exists, 0), 0), P.edges)
    return tl.minimum(tl.maximum(tl.load(offsets + node, exists, 0), 0), end), end
