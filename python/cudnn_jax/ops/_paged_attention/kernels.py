"""The Triton kernel of the cache's update."""

import triton
import triton.language as tl


@triton.jit
def write_tokens(
    key,
    value,
    rows,
    new_key_pool,
    new_value_pool,
    new_pool,
    HEADS: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Copies a block of one token's key and value to its row of the pools, unless that is -1."""
    token = tl.program_id(0).to(tl.int64)
    row = tl.load(rows + token).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    has_key = (row >= 0) & (column < HEADS * KEY_WIDTH)
    has_value = (row >= 0) & (column < HEADS * VALUE_WIDTH)
    new_key = tl.load(key + token * (HEADS * KEY_WIDTH) + column, has_key)
    new_value = tl.load(value + token * (HEADS * VALUE_WIDTH) + column, has_value)
    if new_pool is not None:
        place = (row * HEADS + column // KEY_WIDTH) * (2 * KEY_WIDTH) + column % KEY_WIDTH
        tl.store(new_pool + place, new_key, has_key)
        tl.store(new_pool + place + KEY_WIDTH, new_value, has_value)
    else:
        tl.store(new_key_pool + row * (HEADS * KEY_WIDTH) + column, new_key, has_key)
        tl.store(new_value_pool + row * (HEADS * VALUE_WIDTH) + column, new_value, has_value)
