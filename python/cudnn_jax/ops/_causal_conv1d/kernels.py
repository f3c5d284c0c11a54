"""The causal convolution's Triton kernels.

A program walks along a chunk of tokens with the last `WIDTH` of them in registers, so it reads each
once. `marks` says of each token that it continues a sequence, is padding, or begins one: from
zeros, or from the state before that number.
"""

import triton
import triton.language as tl

from cudnn_jax.ops._activation_kernels import activate, pull_back
from cudnn_jax.ops._causal_conv1d import triton as launcher

CONTINUES = tl.constexpr(launcher.CONTINUES)
PADDING = tl.constexpr(launcher.PADDING)


@triton.jit
def forward(
    x,
    weight,
    bias,
    state,
    marks,
    out,
    LENGTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    STATES: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
    STAGES: tl.constexpr,
    UNROLL: tl.constexpr,
):
    _, row, start, channel, exists = _program(LENGTH, CHANNELS, BLOCK, CHUNK)
    taps, shift = _parameters(weight, bias, channel, exists, CHANNELS, WIDTH)
    window = _zeros(WIDTH, BLOCK)
    for step in tl.range(CHUNK + WIDTH - 1, num_stages=STAGES, loop_unroll_factor=UNROLL):
        token = start + step - (WIDTH - 1)
        window, mark = _advance(
            window, x, state, marks, row, token, channel, exists, LENGTH, CHANNELS, STATES
        )
        y = activate(_mix(window, taps, shift), ACTIVATION)
        if marks is not None:
            y = tl.where(mark == PADDING, 0.0, y)
        at = (row * LENGTH + token) * CHANNELS + channel
        is_own = (token >= start) & (token < LENGTH)
        tl.store(out + at, y.to(out.dtype.element_ty), exists & is_own)


@triton.jit
def backward(
    x,
    weight,
    bias,
    state,
    marks,
    d_out,
    d_x,
    sums,
    LENGTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    STATES: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
    STAGES: tl.constexpr,
    UNROLL: tl.constexpr,
):
    """`sums` is `[chunks, WIDTH + 1, CHANNELS]`: each chunk's part of d_weight, then of d_bias."""
    chunk, row, start, channel, exists = _program(LENGTH, CHANNELS, BLOCK, CHUNK)
    taps, shift = _parameters(weight, bias, channel, exists, CHANNELS, WIDTH)
    window = _zeros(WIDTH, BLOCK)
    d_window = _zeros(WIDTH, BLOCK)
    totals = _zeros(WIDTH + 1, BLOCK)
    position = 0
    for step in tl.range(CHUNK + 2 * (WIDTH - 1), num_stages=STAGES, loop_unroll_factor=UNROLL):
        token = start + step - (WIDTH - 1)
        at = (row * LENGTH + token) * CHANNELS + channel
        counts = (token >= start) & (token < LENGTH)
        d_y = tl.load(d_out + at, exists & counts, 0.0).to(tl.float32)
        window, mark = _advance(
            window, x, state, marks, row, token, channel, exists, LENGTH, CHANNELS, STATES
        )
        if marks is not None:
            counts &= mark != PADDING
            position = tl.where(mark == CONTINUES, position + 1, 0)
        d_z = tl.where(counts, pull_back(d_y, _mix(window, taps, shift), ACTIVATION), 0.0)

        waiting = ()
        for i in tl.static_range(WIDTH):
            share = d_z * taps[i]
            if marks is not None:
                share = tl.where(position >= WIDTH - 1 - i, share, 0.0)
            if i < WIDTH - 1:
                share += d_window[i + 1]
            waiting += (share,)
        d_window = waiting
        if d_x is not None:  # The oldest token has now had all its shares.
            oldest = token - (WIDTH - 1)
            is_own = exists & (oldest >= start) & (oldest < LENGTH)
            tl.store(
                d_x + at - (WIDTH - 1) * CHANNELS, d_window[0].to(d_x.dtype.element_ty), is_own
            )

        d_own = tl.where(token < start + CHUNK, d_z, 0.0)
        added = ()
        for i in tl.static_range(WIDTH):
            added += (totals[i] + d_own * window[i],)
        totals = added + (totals[WIDTH] + d_own,)  # noqa: RUF005

    if sums is not None:
        for i in tl.static_range(WIDTH + 1):
            tl.store(sums + (chunk * (WIDTH + 1) + i) * CHANNELS + channel, totals[i], exists)


@triton.jit
def update(
    x,
    weight,
    bias,
    state_indices,
    out,
    new_state,
    SLOTS: tl.constexpr,
    DEPTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK: tl.constexpr,
):
    _, row, _, channel, exists = _program(1, CHANNELS, BLOCK, 1)
    taps, shift = _parameters(weight, bias, channel, exists, CHANNELS, WIDTH)
    slot = row if state_indices is None else tl.load(state_indices + row).to(tl.int64)
    is_live = exists & (slot >= 0) & (slot < SLOTS)
    entries = new_state + slot * DEPTH * CHANNELS + channel
    history = ()
    for i in tl.static_range(DEPTH):
        history += (tl.load(entries + i * CHANNELS, is_live, 0.0),)
    history += (tl.load(x + row * CHANNELS + channel, exists, 0.0),)
    tl.debug_barrier()  # Two threads may hold one channel, and both have to read before one writes.
    for i in tl.static_range(DEPTH):
        tl.store(entries + i * CHANNELS, history[i + 1], is_live)
    y = tl.where(
        is_live, activate(_mix(history[DEPTH + 1 - WIDTH :], taps, shift), ACTIVATION), 0.0
    )
    tl.store(out + row * CHANNELS + channel, y.to(out.dtype.element_ty), exists)


@triton.jit
def _program(
    LENGTH: tl.constexpr, CHANNELS: tl.constexpr, BLOCK: tl.constexpr, CHUNK: tl.constexpr
):
    BLOCKS: tl.constexpr = (CHANNELS + BLOCK - 1) // BLOCK
    CHUNKS: tl.constexpr = (LENGTH + CHUNK - 1) // CHUNK
    chunk = tl.program_id(0) // BLOCKS
    channel = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    row, start = (chunk // CHUNKS).to(tl.int64), chunk % CHUNKS * CHUNK
    return chunk.to(tl.int64), row, start, channel, channel < CHANNELS


@triton.jit
def _parameters(weight, bias, channel, exists, CHANNELS: tl.constexpr, WIDTH: tl.constexpr):
    taps = ()
    for i in tl.static_range(WIDTH):
        taps += (tl.load(weight + i * CHANNELS + channel, exists, 0.0).to(tl.float32),)
    return taps, 0.0 if bias is None else tl.load(bias + channel, exists, 0.0).to(tl.float32)


@triton.jit
def _zeros(COUNT: tl.constexpr, BLOCK: tl.constexpr):
    zeros = ()
    for _ in tl.static_range(COUNT):
        zeros += (tl.zeros((BLOCK,), tl.float32),)
    return zeros


@triton.jit
def _advance(
    window,
    x,
    state,
    marks,
    row,
    token,
    channel,
    exists,
    LENGTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    STATES: tl.constexpr,
):
    """The window that ends at `token`, and the token's mark."""
    REACH: tl.constexpr = len(window) - 1
    is_inside = (token >= 0) & (token < LENGTH)
    at = (row * LENGTH + token) * CHANNELS + channel
    newest = tl.load(x + at, exists & is_inside, 0.0).to(tl.float32)
    mark = CONTINUES
    if marks is not None:
        mark = tl.load(marks + row * LENGTH + token, is_inside, PADDING)
        newest = tl.where(mark == PADDING, 0.0, newest)
        if mark != CONTINUES:
            has_state = exists & (mark > 0) & (mark <= STATES)
            fresh = (window[0],)
            for i in tl.static_range(REACH):
                if state is None:
                    fresh += (tl.zeros_like(newest),)
                else:
                    entry = ((row * STATES + mark - 1) * REACH + i) * CHANNELS + channel
                    fresh += (tl.load(state + entry, has_state, 0.0).to(tl.float32),)
            window = fresh
    elif state is not None:
        entry = ((row + 1) * REACH + token) * CHANNELS + channel
        earlier = tl.load(state + entry, exists & (token < 0), 0.0).to(tl.float32)
        newest = tl.where(token < 0, earlier, newest)
    return window[1:] + (newest,), mark  # noqa: RUF005


@triton.jit
def _mix(window, taps, shift):
    z = shift
    for i in tl.static_range(len(taps)):
        z += window[i].to(tl.float32) * taps[i]
    return z
