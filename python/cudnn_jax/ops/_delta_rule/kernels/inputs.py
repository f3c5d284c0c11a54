"""Where a chunk's tokens lie, and what the options make of them."""

import triton
import triton.language as tl

from cudnn_jax.ops._activation_kernels import value_and_slope
from cudnn_jax.ops._delta_rule import definition, problem, spans
from cudnn_jax.ops._softmax_kernels import LOG2_E

CHUNK = tl.constexpr(spans.CHUNK)
LEVELS = tl.constexpr(spans.CHUNK.bit_length() - 1)
CONTINUES, PADDING = tl.constexpr(spans.CONTINUES), tl.constexpr(spans.PADDING)
BETA, QUERY_NORM, KEY_NORM, SUM, QUERY, KEY, LATE_KEY = map(tl.constexpr, problem.FACTORS)
_CHUNK_WORDS = tl.constexpr(problem.CHUNK_WORDS)
_NORM_EPSILON = tl.constexpr(definition.NORM_EPSILON)
_SMALLEST_DECAY = tl.constexpr(definition.SMALLEST_DECAY)
# Its exponential is 0 in float32, and a chunk's sum of it is still precise.
_NO_TRACE = tl.constexpr(-110.0)


@triton.jit
def place(chunks, P: tl.constexpr):
    """Of a program for each chunk and head: its number, its head, its first token through all
    rows, and the tokens that remain in its span."""
    number = tl.program_id(0)
    chunk = number // P.heads
    if chunks is None:
        start = chunk % P.chunks * CHUNK
        remaining = P.length - start
    else:
        start = tl.load(chunks + chunk * _CHUNK_WORDS)
        remaining = tl.load(chunks + chunk * _CHUNK_WORDS + 1)
    first = (chunk // P.chunks).to(tl.int64) * P.length + start
    return number.to(tl.int64), number % P.heads, first, remaining


@triton.jit
def in_span(marks, remaining, P: tl.constexpr):
    if marks is None and P.has_whole_chunks:
        return tl.full([CHUNK], True, tl.int1)
    else:
        return tl.arange(0, CHUNK) < remaining


@triton.jit
def marks_of(marks, first, is_in_span):
    if marks is None:
        return tl.where(is_in_span, CONTINUES, PADDING)
    else:
        return tl.load(marks + first + tl.arange(0, CHUNK), is_in_span, PADDING)


@triton.jit
def rows(x, first, head, HEADS: tl.constexpr, DIM: tl.constexpr, P: tl.constexpr):
    """The start of each token's vector in `[B, T, HEADS, DIM]`."""
    start = x + (first * HEADS + head // (P.heads // HEADS)) * DIM
    return start + tl.arange(0, CHUNK) * (HEADS * DIM)


@triton.jit
def load(starts, is_read, columns, DIM: tl.constexpr):
    mask = is_read[:, None] & (columns < DIM)[None, :]
    return tl.load(starts[:, None] + columns[None, :], mask, 0.0)


@triton.jit
def store(starts, x, is_written, columns, DIM: tl.constexpr):
    mask = is_written[:, None] & (columns < DIM)[None, :]
    tl.store(starts[:, None] + columns[None, :], x.to(starts.dtype.element_ty), mask)


@triton.jit
def keys(x, first, head, is_live, HEADS: tl.constexpr, P: tl.constexpr):
    """A chunk's keys or queries, `[CHUNK, key_block]`."""
    starts = rows(x, first, head, HEADS, P.key_dim, P)
    return load(starts, is_live, tl.arange(0, P.key_block), P.key_dim)


@triton.jit
def block(x, number, places, HEIGHT: tl.constexpr, WIDTH: tl.constexpr):
    """Whole rows of one of the matrices that our kernels leave for each other."""
    return x + number * (HEIGHT * WIDTH) + (places[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :])


@triton.jit
def state_rows(x, number, values, P: tl.constexpr):
    """Some rows of a chunk's state, as the columns of a tile."""
    places = tl.arange(0, P.key_block)[:, None] * P.value_width + values[None, :]
    return x + number * (P.key_block * P.value_width) + places


@triton.jit
def factor(factors, number, WHICH: tl.constexpr, P: tl.constexpr):
    return factors + (number * P.factors + WHICH) * CHUNK + tl.arange(0, CHUNK)


@triton.jit
def inverse_norms(x, P: tl.constexpr):
    if P.normalizes:
        wide = x.to(tl.float32)
        return tl.rsqrt(tl.sum(wide * wide, 1) + _NORM_EPSILON)
    else:
        return tl.full([x.shape[0]], 1.0, tl.float32)


@triton.jit
def betas(beta, first, head, is_live, P: tl.constexpr):
    """With their slopes. Both are 0 for padding."""
    given = tl.load(rows(beta, first, head, P.heads, 1, P), is_live, 0.0)
    value, slope = activate_beta(given.to(tl.float32), P)
    return tl.where(is_live, value, 0.0), tl.where(is_live, slope, 0.0)


@triton.jit
def activate_beta(x, P: tl.constexpr):
    if P.beta_range is None:
        return x, 1.0
    else:
        value, slope = value_and_slope(x, "sigmoid")
        return P.beta_range * value, P.beta_range * slope


@triton.jit
def gates(gate, a_log, dt_bias, first, head, marks, P: tl.constexpr):
    """The decays' logarithms to base 2, and the natural ones' slopes by the gate and `a_log`.

    Each is `[CHUNK, key_block]`, or with one gate for all channels `[CHUNK]`.
    """
    starts, channels = rows(gate, first, head, P.heads, P.gate_dim, P), tl.arange(0, P.key_block)
    if P.is_per_channel:
        given = load(starts, marks == CONTINUES, channels, P.key_dim)
        channels, marks = tl.broadcast_to(channels[None, :], given.shape), marks[:, None]
    else:
        given = tl.load(starts, marks == CONTINUES, 0.0)
    value, by_gate, by_a_log = activate_gate(
        given.to(tl.float32), a_log, dt_bias, head, channels, P
    )
    counts = (marks == CONTINUES) & ~(value < _NO_TRACE)
    value = tl.where(counts, value, tl.where(marks == PADDING, 0.0, _NO_TRACE))
    return value * LOG2_E, tl.where(counts, by_gate, 0.0), tl.where(counts, by_a_log, 0.0)


@triton.jit
def activate_gate(x, a_log, dt_bias, head, channels, P: tl.constexpr):
    rate = 1.0 if a_log is None else tl.exp(tl.load(a_log + head).to(tl.float32))
    if dt_bias is not None:
        if P.is_per_channel:
            x += tl.load(dt_bias + head * P.key_dim + channels, channels < P.key_dim, 0.0)
        else:
            x += tl.load(dt_bias + head)
    if P.gate_activation == "softplus":
        value, slope = value_and_slope(x, "softplus")
        return -rate * value, -rate * slope, -rate * value
    elif P.gate_activation == "sigmoid":
        value, slope = value_and_slope(rate * x, "sigmoid")
        slope *= P.gate_lower_bound * rate
        return P.gate_lower_bound * value, slope, slope * x
    elif P.gate_activation == "log":
        is_small = x < _SMALLEST_DECAY
        return tl.log(tl.where(is_small, _SMALLEST_DECAY, x)), tl.where(is_small, 0.0, 1 / x), 0.0
    else:
        return x, 1.0, 0.0
