"""Tiles of queries and keys for the family's kernels. A tile is a tuple of `P.parts`."""

import triton
import triton.language as tl

from cudnn_jax.ops._sparse.kernels import tiles


@triton.jit
def program(P: tl.constexpr):
    """Its batch, key head and first query. One head's keys at a time stay in the cache."""
    plane = tl.program_id(0) // P.tiles
    first = (P.tiles - 1 - tl.program_id(0) % P.tiles) * P.queries  # The longest go first.
    return (plane // P.key_heads).to(tl.int64), plane % P.key_heads, first


@triton.jit
def rows(batch, key_head, query, head, P: tl.constexpr):
    """Of these queries and heads: the tokens, the rows of `[B * T * N, D]`, and which exist."""
    token = batch * P.length + query
    row = (token * P.key_heads + key_head) * P.group + head
    return token, row, (query < P.length) & (head < P.group)


@triton.jit
def load(x, rows, exists, P: tl.constexpr):
    parts = ()
    for part in tl.static_range(len(P.parts)):
        parts += (tiles.factor(x, rows, exists, part * P.parts[0], P.parts[part], P.width),)
    return parts


@triton.jit
def zeros(ROWS: tl.constexpr, P: tl.constexpr):
    parts = ()
    for part in tl.static_range(len(P.parts)):
        parts += (tl.zeros([ROWS, P.parts[part]], tl.float32),)
    return parts


@triton.jit
def products(a, b):
    """`a @ b.T`."""
    total = tl.dot(a[0], b[0].T)
    if len(a) > 1:
        total = tl.dot(a[1], b[1].T, total)
    return total


@triton.jit
def add_mixed(totals, weights, x):
    """`totals + weights @ x`."""
    parts = ()
    for part in tl.static_range(len(x)):
        parts += (tl.dot(weights, x[part], totals[part]),)
    return parts
