"""The kernels that hold a tile of queries.

A visit is two words: a piece's first key, and how many of its keys any query sees, above a bit for
each query that lists it.
"""

import triton
import triton.language as tl

from cudnn_jax.ops._rounding_kernels import as_factor
from cudnn_jax.ops._softmax_kernels import HIDDEN, LN_2, LOG2_E, advance
from cudnn_jax.ops._sparse.kernels import tiles
from cudnn_jax.ops.nsa import _group_kernels as groups


@triton.jit
def plan(firsts, ends, visits, counts, P: tl.constexpr):
    SLOTS: tl.constexpr = P.visits // P.queries
    batch, key_head, start = groups.program(P)
    token = batch * P.length + start
    lists = firsts + (token * P.key_heads + key_head) * P.slots
    member, slot = tl.arange(0, P.visits) // SLOTS, tl.arange(0, P.visits) % SLOTS
    exists = (start + member < P.length) & (slot < P.slots)
    first = tl.load(lists + member * (P.key_heads * P.slots) + slot, exists, -1)
    members, end = tl.zeros_like(first), tl.zeros_like(first)
    for other in range(tl.minimum(P.length - start, P.queries)):
        is_shared = tl.zeros_like(first)
        for place in range(P.slots):
            is_shared |= first == tl.load(lists + other * (P.key_heads * P.slots) + place)
        members |= is_shared << other
        end = tl.maximum(end, is_shared * tl.load(ends + token + other))
    leads = (first >= 0) & (members & ((1 << member) - 1) == 0)
    visit = _own_visits(visits, P) + 2 * (tl.cumsum(leads.to(tl.int32), 0) - 1)
    tl.store(visit, first, leads)
    tl.store(visit + 1, tl.minimum(end - first, P.piece) << 16 | members, leads)
    tl.store(counts + tl.program_id(0), tl.sum(leads.to(tl.int32)))


@triton.jit
def attend(query, key, value, ends, visits, counts, out, lse, P: tl.constexpr):
    own, is_own, end = _rows(ends, P)
    q = groups.load(query, own, is_own, P)
    peak, total = tl.full(own.shape, HIDDEN, tl.float32), tl.zeros(own.shape, tl.float32)
    mixed = tl.zeros([own.shape[0], P.tile_width], tl.float32)
    for visit in tl.range(tl.load(counts + tl.program_id(0)), num_stages=P.stages):
        k, v, is_seen = _visited(key, value, visits, visit, end, P)
        logits = tl.where(is_seen, groups.products(q, k) * (P.scale * LOG2_E), HIDDEN)
        weights, decay, peak, total = advance(logits, peak, total)
        mixed = tl.dot(as_factor(weights, v.dtype), v, mixed * decay[:, None])
    mixed = tl.where(total[:, None] == 0, 0.0, mixed * (1 / total)[:, None])
    tiles.store(out, own, is_own, 0, mixed, P.value_width)
    tl.store(lse + own, LN_2 * (peak + tl.log2(total)), is_own)


@triton.jit
def query_gradient(
    query, key, value, ends, lse, d_out, deltas, visits, counts, d_query, P: tl.constexpr
):
    own, is_own, end = _rows(ends, P)
    q = groups.load(query, own, is_own, P)
    shift = LOG2_E * tl.load(lse + own, is_own, HIDDEN)
    sees = shift != HIDDEN  # The cotangents of the others may be NaN.
    d_o = tiles.factor(d_out, own, sees, 0, P.tile_width, P.value_width)
    shift, delta = shift[:, None], tl.load(deltas + own, sees, 0.0)[:, None]
    d_q = groups.zeros(own.shape[0], P)
    for visit in tl.range(tl.load(counts + tl.program_id(0)), num_stages=P.stages):
        k, v, is_seen = _visited(key, value, visits, visit, end, P)
        logits = tl.where(is_seen, groups.products(q, k) * (P.scale * LOG2_E) - shift, HIDDEN)
        d_logits = tl.exp2(logits) * (tl.dot(d_o, v.T) - delta)
        d_q = groups.add_mixed(d_q, as_factor(d_logits, v.dtype), k)
    for part in tl.static_range(len(d_q)):
        sums = tl.where(sees[:, None], P.scale * d_q[part], 0.0)
        tiles.store(d_query, own, is_own, part * P.parts[0], sums, P.width)


@triton.jit
def _rows(ends, P: tl.constexpr):
    batch, key_head, start = groups.program(P)
    down = tl.arange(0, P.queries * P.heads)
    token, own, is_own = groups.rows(batch, key_head, start + down // P.heads, down % P.heads, P)
    return own, is_own, tl.load(ends + token, is_own, 0)


@triton.jit
def _own_visits(visits, P: tl.constexpr):
    return visits + tl.program_id(0).to(tl.int64) * (2 * P.visits)


@triton.jit
def _visited(key, value, visits, number, end, P: tl.constexpr):
    """A piece's keys and values, and which of them each row sees."""
    batch, key_head, _ = groups.program(P)
    visit = _own_visits(visits, P) + 2 * number
    first, marks = tl.load(visit), tl.load(visit + 1)
    lane, row = tl.arange(0, P.tile_keys), (batch * P.keys + first) * P.key_heads + key_head
    rows, exists = lane * P.key_heads, lane < marks >> 16
    k = groups.load(key + row * P.width, rows, exists, P)
    v = tiles.factor(value + row * P.value_width, rows, exists, 0, P.tile_width, P.value_width)
    lists_it = (marks >> tl.arange(0, end.shape[0]) // P.heads) & 1
    return k, v, lane[None, :] < (lists_it * tl.minimum(end - first, P.piece))[:, None]
