"""The forward pass, on any GPU. Logits are in units of log(2)."""

import triton
import triton.language as tl

from cudnn_jax.ops._rounding_kernels import as_factor
from cudnn_jax.ops._softmax_kernels import HIDDEN, LN_2, LOG2_E, advance
from cudnn_jax.ops._sparse.kernels import tiles
from cudnn_jax.ops.dsa._sparse_attention.kernels import lists


@triton.jit
def attend(query, key_value, indices, lengths, sinks, out, lse, P: tl.constexpr):
    T: tl.constexpr = P.tile
    row = (tl.program_id(0) // P.head_tiles).to(tl.int64)
    head = tl.program_id(0) % P.head_tiles * T.heads + tl.arange(0, T.heads)
    own, is_own = row * P.heads + head, head < P.heads
    q = tiles.factor(query, own, is_own, 0, T.channels, P.width)
    if P.rest:
        q_rest = tiles.factor(query, own, is_own, T.channels, P.rest, P.width)
    peak = tl.full([T.heads], HIDDEN, tl.float32)
    if sinks is not None:
        peak = LOG2_E * tl.load(sinks + head, is_own, 0.0).to(tl.float32)
    total, mixed = tl.where(peak == HIDDEN, 0.0, 1.0), tl.zeros(q.shape, tl.float32)

    for tile in tl.range(tl.cdiv(tl.load(lengths + row), T.slots), num_stages=T.stages):
        keys, is_used = lists.keys(indices, row, tile * T.slots + tl.arange(0, T.slots), P)
        k = tiles.factor(key_value, keys, is_used, 0, T.channels, P.width)
        products = tl.dot(q, k.T)
        if P.rest:
            k_rest = tiles.factor(key_value, keys, is_used, T.channels, P.rest, P.width)
            products = tl.dot(q_rest, k_rest.T, products)
        logits = tl.where(is_used[None, :], products * (P.scale * LOG2_E), HIDDEN)
        weights, decay, peak, total = advance(logits, peak, total)
        mixed = tl.dot(as_factor(weights, k.dtype), k, mixed * decay[:, None])

    inverse = tl.where(total == 0, 0.0, 1 / total)
    tiles.store(out, own, is_own, 0, mixed * inverse[:, None], P.value_width)
    tl.store(lse + own, LN_2 * (peak + tl.log2(total)), is_own)
