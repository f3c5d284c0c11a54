"""Pooling's Triton kernels. Sizes are triples, and a tile is some pixels by some channels."""

import triton
import triton.language as tl


@triton.jit
def forward(
    x,
    out,
    taps,
    IS_MAX: tl.constexpr,
    COUNTS_PADDING: tl.constexpr,
    BATCH: tl.constexpr,
    CHANNELS: tl.constexpr,
    SPACE: tl.constexpr,
    POOLED: tl.constexpr,
    WINDOW: tl.constexpr,
    STRIDES: tl.constexpr,
    PADDING: tl.constexpr,
    TILE: tl.constexpr,
    UNROLL: tl.constexpr,
):
    at, inside, sample, d, h, w, channel = _tile(BATCH, POOLED, CHANNELS, TILE)
    d, h, w = d * STRIDES[0] - PADDING[0], h * STRIDES[1] - PADDING[1], w * STRIDES[2] - PADDING[2]
    EMPTY: tl.constexpr = float("-inf") if IS_MAX else 0.0
    result = tl.full(TILE, EMPTY, tl.float32)
    held = result
    chosen = tl.zeros(TILE, tl.int32)
    for tap in tl.range(WINDOW[0] * WINDOW[1] * WINDOW[2], loop_unroll_factor=UNROLL):
        i, j, k = tap // (WINDOW[1] * WINDOW[2]), tap // WINDOW[2] % WINDOW[1], tap % WINDOW[2]
        source, exists = _pixel(sample, d + i, h + j, w + k, SPACE)
        value = tl.load(x + source * CHANNELS + channel, inside & exists, EMPTY).to(tl.float32)
        if IS_MAX:
            result = tl.maximum(result, value, propagate_nan=tl.PropagateNan.ALL)
            stays = held >= value
            held, chosen = tl.where(stays, held, value), tl.where(stays, chosen, tap)
        else:
            result += value
    if not IS_MAX:
        result /= _count(d, h, w, SPACE, WINDOW, COUNTS_PADDING)
    if out is not None:
        tl.store(out + at, result.to(out.dtype.element_ty), inside)
    if taps is not None:
        tl.store(taps + at, chosen.to(taps.dtype.element_ty), inside)


@triton.jit
def backward(
    d_out,
    taps,
    d_x,
    IS_MAX: tl.constexpr,
    COUNTS_PADDING: tl.constexpr,
    BATCH: tl.constexpr,
    CHANNELS: tl.constexpr,
    SPACE: tl.constexpr,
    POOLED: tl.constexpr,
    WINDOW: tl.constexpr,
    STRIDES: tl.constexpr,
    PADDING: tl.constexpr,
    TILE: tl.constexpr,
    UNROLL: tl.constexpr,
):
    """Each pixel gathers from the windows that hold it, so nothing is written twice."""
    at, inside, sample, d, h, w, channel = _tile(BATCH, SPACE, CHANNELS, TILE)
    d, h, w = d + PADDING[0], h + PADDING[1], w + PADDING[2]
    DEEP: tl.constexpr = (WINDOW[0] + STRIDES[0] - 1) // STRIDES[0]
    HIGH: tl.constexpr = (WINDOW[1] + STRIDES[1] - 1) // STRIDES[1]
    WIDE: tl.constexpr = (WINDOW[2] + STRIDES[2] - 1) // STRIDES[2]
    total = tl.zeros(TILE, tl.float32)
    for back in tl.range(DEEP * HIGH * WIDE, loop_unroll_factor=UNROLL):
        p = d // STRIDES[0] - back // (HIGH * WIDE)
        q = h // STRIDES[1] - back // WIDE % HIGH
        r = w // STRIDES[2] - back % WIDE
        i, j, k = d - p * STRIDES[0], h - q * STRIDES[1], w - r * STRIDES[2]
        source, exists = _pixel(sample, p, q, r, POOLED)
        holds = inside & (exists & (i < WINDOW[0]) & (j < WINDOW[1]) & (k < WINDOW[2]))
        value = tl.load(d_out + source * CHANNELS + channel, holds, 0.0).to(tl.float32)
        if IS_MAX:
            chosen = tl.load(taps + source * CHANNELS + channel, holds, 0)
            total += tl.where(chosen == (i * WINDOW[1] + j) * WINDOW[2] + k, value, 0.0)
        else:
            corner = d - i - PADDING[0], h - j - PADDING[1], w - k - PADDING[2]
            count = _count(corner[0], corner[1], corner[2], SPACE, WINDOW, COUNTS_PADDING)
            total += value * (1 / tl.maximum(count, 1.0))
    tl.store(d_x + at, total.to(d_x.dtype.element_ty), inside)


@triton.jit
def _tile(BATCH: tl.constexpr, SIZE: tl.constexpr, CHANNELS: tl.constexpr, TILE: tl.constexpr):
    BLOCKS: tl.constexpr = (CHANNELS + TILE[1] - 1) // TILE[1]
    pixel = tl.program_id(0) // BLOCKS * TILE[0] + tl.arange(0, TILE[0])[:, None]
    channel = tl.program_id(0) % BLOCKS * TILE[1] + tl.arange(0, TILE[1])[None, :]
    line = pixel // SIZE[2]
    plane = line // SIZE[1]
    sample = plane // SIZE[0]
    at, inside = pixel.to(tl.int64) * CHANNELS + channel, (sample < BATCH) & (channel < CHANNELS)
    return at, inside, sample, plane % SIZE[0], line % SIZE[1], pixel % SIZE[2], channel


@triton.jit
def _pixel(sample, d, h, w, SIZE: tl.constexpr):
    exists = (d >= 0) & (d < SIZE[0]) & (h >= 0) & (h < SIZE[1]) & (w >= 0) & (w < SIZE[2])
    return (((sample * SIZE[0] + d) * SIZE[1] + h) * SIZE[2] + w).to(tl.int64), exists


@triton.jit
def _count(d, h, w, SPACE: tl.constexpr, WINDOW: tl.constexpr, COUNTS_PADDING: tl.constexpr):
    """Of the window whose first corner this is."""
    if COUNTS_PADDING:
        return WINDOW[0] * WINDOW[1] * WINDOW[2] * 1.0
    else:
        count = _overlap(d, WINDOW[0], SPACE[0]) * _overlap(h, WINDOW[1], SPACE[1])
        return (count * _overlap(w, WINDOW[2], SPACE[2])).to(tl.float32)


@triton.jit
def _overlap(start, WINDOW: tl.constexpr, SIZE: tl.constexpr):
    return tl.maximum(tl.minimum(start + WINDOW, SIZE) - tl.maximum(start, 0), 0)
