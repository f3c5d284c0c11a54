"""The kernel that scores blocks. It leaves those after a query's own unwritten."""

import triton
import triton.language as tl

from cudnn_jax.ops._softmax_kernels import LOG2_E
from cudnn_jax.ops.nsa import _group_kernels as groups

_ALWAYS, _NONE = tl.constexpr(float("inf")), tl.constexpr(2**31 - 1)


@triton.jit
def score(query, key, lse, starts, lengths, scores, P: tl.constexpr):
    """Keys run down the product. Heads run across it in steps of a tile's queries, so that a
    thread holds all the heads of a score, and sums them."""
    BLOCKS: tl.constexpr = P.tile_keys // P.block_rows
    batch, key_head, first = groups.program(P)
    across = tl.arange(0, P.queries * P.heads)
    _, own, is_own = groups.rows(
        batch, key_head, first + across % P.queries, across // P.queries, P
    )
    q = groups.load(query, own, is_own, P)
    shift = LOG2_E * tl.load(lse + own, is_own, _ALWAYS)

    member = first + tl.arange(0, P.queries)
    token, exists = batch * P.length + member, member < P.length
    length = tl.load(lengths + token, exists, 0)
    pending = tl.where(length > 0, tl.load(starts + token, exists, 0), _NONE)
    recent, end = length // P.block_size - P.last_blocks, tl.cdiv(length, P.block_size)
    lines = scores + (token * P.key_heads + key_head)[None, :] * P.columns
    down = tl.arange(0, P.tile_keys)
    rows = (down // P.block_rows * P.keys_of_a_block + down % P.block_rows) * P.key_heads

    start = tl.min(pending)
    while start != _NONE:  # Once for each sequence among the queries.
        stop = tl.where(pending == start, end, 0)
        total = tl.zeros([BLOCKS, P.queries], tl.float32)
        for turn in tl.range(tl.cdiv(tl.max(stop), BLOCKS) * P.turns, num_stages=P.stages):
            tile, within = turn // P.turns, turn % P.turns * P.block_rows
            top = start + tile * (BLOCKS * P.keys_of_a_block) + within
            is_key = within + down % P.block_rows < P.keys_of_a_block
            origin = key + ((batch * P.keys + top) * P.key_heads + key_head) * P.width
            k = groups.load(origin, rows, is_key & (top + rows // P.key_heads < P.keys), P)
            weights = tl.exp2(groups.products(k, q) * (P.scale * LOG2_E) - shift[None, :])
            sums = tl.sum(weights.reshape(P.tile_keys, P.heads, P.queries), 1)
            sums = tl.where(is_key[:, None], sums, 0.0).reshape(BLOCKS, P.block_rows, P.queries)
            total = tl.where(within > 0, total, 0.0) + tl.sum(sums, 1)
            block = tile * BLOCKS + tl.arange(0, BLOCKS)[:, None]
            always_wins = (block < P.first_blocks) | (block >= recent[None, :])
            tl.store(lines + block, tl.where(always_wins, _ALWAYS, total), block < stop[None, :])
        pending = tl.where(pending == start, _NONE, pending)
        start = tl.min(pending)
