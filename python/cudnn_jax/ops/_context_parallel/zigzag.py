"""The order in which every device has the same share of a causal mask.

Cut the sequence into 2n chunks. Device r holds chunks 2r and 2r + 1 in the plain order, and chunks
r and 2n - 1 - r in this one: an early chunk with few keys before it, and a late one with many.
"""

import jax

from cudnn_jax._primitive.declaration import Arrays
from cudnn_jax.ops._context_parallel.shards import Context, either, halves, joined


def _routes(devices: int, parity: int) -> list[tuple[int, int]]:
    """Where the even or the odd chunks go. Each device gets one of either kind."""
    chunks = range(parity, 2 * devices, 2)
    return [(chunk // 2, min(chunk, 2 * devices - 1 - chunk)) for chunk in chunks]


def enter(arrays: Arrays, context: Context) -> Arrays:
    even, odd = (
        jax.lax.ppermute(half, context.axis, _routes(context.devices, parity))
        for parity, half in enumerate(halves(arrays))
    )
    is_even = context.index % 2 == 0
    return joined(either(is_even, even, odd), either(is_even, odd, even))


def leave(arrays: Arrays, context: Context) -> Arrays:
    early, late = halves(arrays)
    is_even = context.index % 2 == 0
    even, odd = (
        jax.lax.ppermute(half, context.axis, [r[::-1] for r in _routes(context.devices, parity)])
        for parity, half in enumerate((either(is_even, early, late), either(is_even, late, early)))
    )
    return joined(even, odd)
