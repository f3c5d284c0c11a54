"""The gradients of a chunk's tokens, from what the two scans have left.

Tiles have the keys' channels first, so that more warps can share them.
"""

import triton
import triton.language as tl

from cudnn_jax.ops._delta_rule.kernels import decays, inputs
from cudnn_jax.ops._delta_rule.kernels.inputs import (
    BETA,
    CHUNK,
    KEY,
    KEY_NORM,
    LATE_KEY,
    LEVELS,
    PADDING,
    QUERY,
    QUERY_NORM,
    SUM,
)


@triton.jit
def gradient(
    query, key, gate, beta, a_log, dt_bias, marks, chunks, halvings, own_halvings,
    factors, decay, d_out, states, d_states, errors, d_errors,
    d_query, d_key, d_value, d_gate, d_beta, d_a_log, d_dt_bias,
    P: tl.constexpr, ROWS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Each has all the heads. Those of `a_log` and `dt_bias` are one chunk's part."""
    number, head, first, remaining = inputs.place(chunks, P)
    if remaining > 0:
        is_in_span = inputs.in_span(marks, remaining, P)
        kinds = inputs.marks_of(marks, first, is_in_span)
        is_live = kinds != PADDING
        _prefetch(inputs.rows(query, first, head, P.query_heads, P.key_dim, P), is_live, P.key_dim)
        _prefetch(inputs.rows(key, first, head, P.key_heads, P.key_dim, P), is_live, P.key_dim)
        kept = tl.arange(0, 8)
        _prefetch(factors + (number * P.factors + kept) * CHUNK, kept < P.factors, CHUNK)
        own = inputs.factor(factors, number, 0, P)
        b = tl.load(own + BETA * CHUNK)
        d_q, d_k, d_late_k, d_scores, d_overlaps, d_across = _over_values(
            d_out, states, d_states, errors, d_errors, d_value,
            number, first, head, is_in_span, is_live, b, P, ROWS, STAGES,
        )  # fmt: skip
        i, j = decays.grid()
        d_b = tl.sum(tl.where(i == j, d_overlaps, 0.0), 1)
        slope = inputs.betas(beta, first, head, is_live, P)[1]
        _store_scalars(d_beta, d_b * slope, first, head, is_in_span, P)

        q_factor, k_factor = (
            P.scale * tl.load(own + QUERY_NORM * CHUNK),
            b * tl.load(own + KEY_NORM * CHUNK),
        )
        d_scores *= q_factor[:, None] * k_factor[None, :]
        d_overlaps *= -k_factor[:, None] * k_factor[None, :]
        if P.is_per_channel:
            d_q = (d_q * q_factor[None, :]).to(key.dtype.element_ty)
            d_k = (d_k * -k_factor[None, :]).to(key.dtype.element_ty)
            d_late_k = (d_late_k * k_factor[None, :]).to(key.dtype.element_ty)
            d_across *= tl.load(decay + number * P.key_block + tl.arange(0, P.key_block))
        else:
            d_q *= tl.load(own + QUERY * CHUNK)[None, :]
            d_k *= (b * tl.load(own + KEY * CHUNK))[None, :]
            d_late_k *= (b * tl.load(own + LATE_KEY * CHUNK))[None, :]
        q = inputs.keys(query, first, head, is_live, P.query_heads, P)
        k = inputs.keys(key, first, head, is_live, P.key_heads, P)

        if P.is_per_channel:
            logarithms = inputs.gates(gate, a_log, dt_bias, first, head, kinds, P)[0]
            d_q, d_k, d_log = _through_channels(
                q.T, k.T, logarithms.to(tl.float16).T, d_q, d_k, d_late_k, d_scores, d_overlaps,
                halvings, own_halvings,
            )  # fmt: skip
            d_log = (d_log + d_across[:, None]).T
        else:
            between = decays.between(tl.load(own + SUM * CHUNK))
            d_q, d_k, d_log = _through_heads(
                q, k, d_q, d_k, d_late_k, d_scores * between, d_overlaps * between
            )
            d_log += tl.load(decay + number) * tl.sum(d_across)

        # Reading the inputs again, after a barrier, frees the registers that would hold them.
        tl.debug_barrier()
        q_norm, k_norm = own + QUERY_NORM * CHUNK, own + KEY_NORM * CHUNK
        _through_norm(
            d_query, d_q.T, query, q_norm, first, head, is_in_span, is_live, P.query_heads, P
        )
        _through_norm(d_key, d_k.T, key, k_norm, first, head, is_in_span, is_live, P.key_heads, P)
        _, by_gate, by_a_log = inputs.gates(gate, a_log, dt_bias, first, head, kinds, P)
        if P.is_per_channel:
            _store_vectors(d_gate, d_log * by_gate, first, head, is_in_span, P)
        else:
            _store_scalars(d_gate, d_log * by_gate, first, head, is_in_span, P)
        if d_dt_bias is not None:
            channels = tl.arange(0, P.key_block if P.is_per_channel else 1)
            part = tl.sum(d_log * by_gate, 0)
            tl.store(d_dt_bias + number * P.gate_dim + channels, part, channels < P.gate_dim)
        if d_a_log is not None:
            tl.store(d_a_log + number, tl.sum(d_log * by_a_log))


@triton.jit
def _prefetch(starts, is_read, WIDTH: tl.constexpr):
    """Brings rows into the cache. With one program on a processor, nothing else hides a load."""
    columns = tl.arange(0, 8)[None, :] * (64 * 8 // starts.dtype.element_ty.primitive_bitwidth)
    tl.load(starts[:, None] + columns, is_read[:, None] & (columns < WIDTH), volatile=True)


@triton.jit
def _over_values(
    d_out, states, d_states, errors, d_errors, d_value,
    number, first, head, is_in_span, is_live, beta,
    P: tl.constexpr, ROWS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Stores the values' gradient, and gives all the sums over their axis."""
    d_q = tl.zeros([P.key_block, CHUNK], tl.float32)
    d_k, d_late_k = tl.zeros_like(d_q), tl.zeros_like(d_q)
    d_scores, d_overlaps = (
        tl.zeros([CHUNK, CHUNK], tl.float32),
        tl.zeros([CHUNK, CHUNK], tl.float32),
    )
    d_across = tl.zeros([P.key_block], tl.float32)
    for start in tl.range(0, P.value_width, ROWS, num_stages=STAGES):
        values = start + tl.arange(0, ROWS)
        state = tl.load(inputs.state_rows(states, number, values, P))
        d_state = tl.load(inputs.state_rows(d_states, number, values, P))
        error = tl.load(inputs.block(errors, number, values, P.value_width, CHUNK))
        d_error = tl.load(inputs.block(d_errors, number, values, P.value_width, CHUNK))
        starts = inputs.rows(d_out, first, head, P.heads, P.value_dim, P)
        d_o = inputs.load(starts, is_live, values, P.value_dim)
        d_q = tl.dot(state, d_o.T, d_q)
        d_k = tl.dot(state, d_error, d_k)
        d_late_k = tl.dot(d_state, error, d_late_k)
        d_scores = tl.dot(d_o, error, d_scores)
        d_overlaps = tl.dot(d_error.T, error, d_overlaps)
        d_across += tl.sum(state.to(tl.float32) * d_state, 1)
        if d_value is not None:
            starts = inputs.rows(d_value, first, head, P.heads, P.value_dim, P)
            d_v = (d_error * beta[None, :]).to(d_error.dtype)
            inputs.store(starts, d_v.T, is_in_span, values, P.value_dim)
    return d_q, d_k, d_late_k, d_scores, d_overlaps, d_across


@triton.jit
def _through_channels(
    q, k, logarithms, d_q, d_k, d_late_k, d_scores, d_overlaps, halvings, own_halvings
):
    """It stays in the inputs' dtype, since wider tiles would not fit in the registers."""
    dtype: tl.constexpr = k.dtype
    i, j = decays.grid()
    d_scores, d_overlaps = _mirrored(d_scores.to(dtype)), _mirrored(d_overlaps.to(dtype))

    from_start = tl.exp2(tl.dot(logarithms, decays.summed(halvings, decays.FROM_START).T)).to(dtype)
    d_q *= from_start
    d_k *= from_start
    d_log = tl.dot(q * d_q + k * d_k, decays.summed(own_halvings, decays.FROM_START))
    d_late_k *= tl.exp2(tl.dot(logarithms, decays.summed(halvings, decays.TO_END).T)).to(dtype)
    d_log = tl.dot(k * d_late_k, decays.summed(own_halvings, decays.TO_END), d_log)
    zeros = tl.zeros_like(d_scores)
    d_diagonal = tl.where(i == j, d_scores, zeros)
    d_q = tl.dot(k, d_diagonal, d_q.to(tl.float32)).to(dtype)
    d_k = tl.dot(q, d_diagonal, d_k.to(tl.float32) + d_late_k).to(dtype)

    for level in tl.range(LEVELS, num_stages=3):
        is_later, meets = decays.is_later(j, level), decays.meets(level)
        decay = tl.exp2(tl.dot(logarithms, decays.summed(halvings, level).T)).to(dtype)
        # Later tokens get their query's gradient from `x`, and earlier ones their key's.
        y = k * decay
        x = tl.where(is_later, q * decay, y)
        d_x = tl.dot(x, tl.where(meets, d_scores, zeros)).to(dtype)
        d_y = tl.dot(y, tl.where(meets, d_overlaps, zeros)).to(dtype)
        d_log = tl.dot(x * d_x + y * d_y, decays.summed(own_halvings, level), d_log)
        d_q = tl.where(is_later, d_q + decay * d_x, d_q)
        d_k += decay * tl.where(is_later, d_y, d_y + d_x)
    return d_q, d_k, d_log


@triton.jit
def _through_heads(q, k, d_q, d_k, d_late_k, d_scores, d_overlaps):
    dtype: tl.constexpr = k.dtype
    i, j = decays.grid()
    d_scores = tl.where(j <= i, d_scores, 0.0).to(dtype)
    d_overlaps = tl.where(j < i, d_overlaps, 0.0).to(dtype)
    d_from_start = q.T * d_q.to(dtype) + k.T * d_k.to(dtype)
    d_to_end = k.T * d_late_k.to(dtype)
    d_q = tl.dot(k.T, d_scores.T, d_q).to(dtype)
    d_k = tl.dot(q.T, d_scores, d_k + d_late_k)
    d_k = tl.dot(k.T, d_overlaps, tl.dot(k.T, d_overlaps.T, d_k)).to(dtype)

    # Gate i lies between the tokens j before it and those from it on.
    d_between = d_scores * tl.dot(q, k.T).to(dtype) + d_overlaps * tl.dot(k, k.T).to(dtype)
    d_before = tl.dot(decays.ones(j >= i, dtype), d_between, _column_sums(d_to_end))
    return d_q, d_k, tl.sum(tl.where(j < i, d_before, _column_sums(d_from_start)), 1)


@triton.jit
def _column_sums(x):
    """In each of a chunk's rows. A product is faster, but in float32 outgrows shared memory."""
    if x.dtype == tl.float32:
        return tl.broadcast_to(tl.sum(x, 0)[None, :], [CHUNK, CHUNK])
    else:
        return tl.dot(tl.full([CHUNK, x.shape[0]], 1, x.dtype), x)


@triton.jit
def _mirrored(x):
    i, j = decays.grid()
    return tl.where(j <= i, x, x.T)


@triton.jit
def _through_norm(
    out, d_x, x, norms, first, head, is_in_span, is_live, HEADS: tl.constexpr, P: tl.constexpr
):
    """`d_x` is the gradient of `x` with its norm held fixed."""
    if P.normalizes:
        tile, inverse = (
            inputs.keys(x, first, head, is_live, HEADS, P).to(tl.float32),
            tl.load(norms),
        )
        d_x -= tile * (tl.sum(tile * d_x, 1) * inverse * inverse)[:, None]
    _store_vectors(out, d_x, first, head, is_in_span, P)


@triton.jit
def _store_vectors(x, tile, first, head, is_in_span, P: tl.constexpr):
    if x is not None:
        starts = inputs.rows(x, first, head, P.heads, P.key_dim, P)
        inputs.store(starts, tile, is_in_span, tl.arange(0, P.key_block), P.key_dim)


@triton.jit
def _store_scalars(x, each, first, head, is_in_span, P: tl.constexpr):
    if x is not None:
        starts = inputs.rows(x, first, head, P.heads, 1, P)
        tl.store(starts, each.to(x.dtype.element_ty), is_in_span)
