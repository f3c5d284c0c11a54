"""The gradients of a chunk's tokens, from what the two scans have left.

Tiles have the keys' channels first, so that more warps can share them.
"""

import triton
import triton.language as tl

from cudnn_jax.ops._delta_rule.kernels import decays, inputs
from cudnn_jax.ops._delta_rule.kernels.inputs import CHUNK, LEVELS, PADDING


@triton.jit
def gradient(
    query, key, gate, beta, a_log, dt_bias, marks, chunks,
    d_out, states, d_states, errors, d_errors,
    d_query, d_key, d_value, d_gate, d_beta, d_a_log, d_dt_bias,
    P: tl.constexpr, ROWS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Each has all the heads. Those of `a_log` and `dt_bias` are one chunk's part."""
    number, head, first, remaining = inputs.place(chunks, P)
    if remaining > 0:
        is_in_span = inputs.in_span(marks, remaining, P)
        kinds = inputs.marks_of(marks, first, is_in_span)
        b, b_slope = inputs.betas(beta, first, head, kinds != PADDING, P)
        d_q, d_k, d_late_k, d_scores, d_overlaps, d_across, d_b = _over_values(
            d_out, states, d_states, errors, d_errors, d_value,
            number, first, head, is_in_span, kinds != PADDING, b, P, ROWS, STAGES,
        )  # fmt: skip
        _store_scalars(d_beta, d_b * b_slope, first, head, is_in_span, P)

        q = inputs.keys(query, first, head, kinds != PADDING, P.query_heads, P).T
        k = inputs.keys(key, first, head, kinds != PADDING, P.key_heads, P).T
        q_norm, k_norm = inputs.inverse_norm(q, 0, P), inputs.inverse_norm(k, 0, P)
        q_factor, k_factor = P.scale * q_norm, b * k_norm
        d_q *= q_factor[None, :]
        d_k *= -k_factor[None, :]
        d_late_k *= k_factor[None, :]
        d_scores *= q_factor[:, None] * k_factor[None, :]
        d_overlaps *= -k_factor[:, None] * k_factor[None, :]

        logarithms, by_gate, by_a_log = inputs.gates(gate, a_log, dt_bias, first, head, kinds, P)
        if P.is_per_channel:
            d_q, d_k, d_log = _through_channels(
                q, k, logarithms, d_q, d_k, d_late_k, d_scores, d_overlaps, d_across
            )
            # Reading the gates again frees the registers that their slopes would hold.
            tl.debug_barrier()
            _, by_gate, by_a_log = inputs.gates(gate, a_log, dt_bias, first, head, kinds, P)
            _store_vectors(d_gate, d_log.T * by_gate, first, head, is_in_span, P)
            if d_dt_bias is not None:
                channels = tl.arange(0, P.key_block)
                part = tl.sum(d_log.T * by_gate, 0)
                tl.store(d_dt_bias + number * P.key_dim + channels, part, channels < P.key_dim)
            if d_a_log is not None:
                tl.store(d_a_log + number, tl.sum(d_log.T * by_a_log))
        else:
            d_q, d_k, d_log = _through_heads(
                q, k, logarithms, d_q, d_k, d_late_k, d_scores, d_overlaps, d_across
            )
            _store_scalars(d_gate, d_log * by_gate, first, head, is_in_span, P)
            if d_dt_bias is not None:
                tl.store(d_dt_bias + number, tl.sum(d_log * by_gate))
            if d_a_log is not None:
                tl.store(d_a_log + number, tl.sum(d_log * by_a_log))
        _store_vectors(d_query, _through_norm(d_q, q, q_norm, P).T, first, head, is_in_span, P)
        _store_vectors(d_key, _through_norm(d_k, k, k_norm, P).T, first, head, is_in_span, P)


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
    d_across, d_beta = tl.zeros([P.key_block], tl.float32), tl.zeros([CHUNK], tl.float32)
    for start in tl.range(0, P.value_width, ROWS, num_stages=STAGES):
        values = start + tl.arange(0, ROWS)
        state = tl.load(inputs.block(states, number, values, P.value_width, P.key_block))
        d_state = tl.load(inputs.block(d_states, number, values, P.value_width, P.key_block))
        error = tl.load(inputs.block(errors, number, values, P.value_width, CHUNK))
        d_error = tl.load(inputs.block(d_errors, number, values, P.value_width, CHUNK))
        starts = inputs.rows(d_out, first, head, P.heads, P.value_dim, P)
        d_o = inputs.load(starts, is_live, values, P.value_dim)
        d_q = tl.dot(state.T, d_o.T, d_q)
        d_k = tl.dot(state.T, d_error, d_k)
        d_late_k = tl.dot(d_state.T, error, d_late_k)
        d_scores = tl.dot(d_o, error, d_scores)
        d_overlaps = tl.dot(d_error.T, error, d_overlaps)
        d_across += tl.sum(state.to(tl.float32) * d_state, 0)
        d_beta += tl.sum(error.to(tl.float32) * d_error, 0)
        if d_value is not None:
            starts = inputs.rows(d_value, first, head, P.heads, P.value_dim, P)
            d_v = (d_error * beta[None, :]).to(d_error.dtype)
            inputs.store(starts, d_v.T, is_in_span, values, P.value_dim)
    return d_q, d_k, d_late_k, d_scores, d_overlaps, d_across, d_beta


@triton.jit
def _through_channels(q, k, logarithms, d_q, d_k, d_late_k, d_scores, d_overlaps, d_across):
    dtype: tl.constexpr = k.dtype
    i, j = decays.grid()
    d_diagonal = tl.sum(tl.where(i == j, d_scores, 0.0), 1)[None, :]
    d_scores, d_overlaps = _mirrored(d_scores.to(dtype)), _mirrored(d_overlaps.to(dtype))
    narrow = logarithms.to(tl.float16).T

    from_start = tl.exp2(tl.dot(narrow, decays.ones(i <= j, tl.float16)))
    d_q *= from_start
    d_k *= from_start
    d_log = (d_across * tl.exp2(tl.sum(logarithms, 0)))[:, None] + tl.zeros_like(d_q)
    d_log = tl.dot((q * d_q + k * d_k).to(dtype), decays.ones(j <= i, dtype), d_log)
    d_late_k *= tl.exp2(tl.dot(narrow, decays.ones(i > j, tl.float16)))
    d_log = tl.dot((k * d_late_k).to(dtype), decays.ones(j > i, dtype), d_log)
    d_q += d_diagonal * k
    d_k += d_diagonal * q + d_late_k

    for level in tl.static_range(LEVELS):
        decay = tl.exp2(tl.dot(narrow, decays.ones(decays.to_middle(j, i, level), tl.float16)))
        is_later, meets = decays.is_later(j, level), decays.meets(level)
        # Later tokens get their query's gradient from this, and earlier ones their key's.
        x = tl.where(is_later, q, k)
        d_x = decay * tl.dot((x * decay).to(dtype), tl.where(meets, d_scores, 0.0).to(dtype))
        d_q += tl.where(is_later, d_x, 0.0)
        d_k += tl.where(is_later, 0.0, d_x)
        d_sums = x * d_x
        d_x = decay * tl.dot((k * decay).to(dtype), tl.where(meets, d_overlaps, 0.0).to(dtype))
        d_k += d_x
        d_sums += k * d_x
        d_log = tl.dot(d_sums.to(dtype), decays.ones(decays.to_middle(i, j, level), dtype), d_log)
    return d_q, d_k, d_log


@triton.jit
def _through_heads(q, k, logarithms, d_q, d_k, d_late_k, d_scores, d_overlaps, d_across):
    dtype: tl.constexpr = k.dtype
    i, j = decays.grid()
    between, from_start, to_end, across = decays.of_heads(logarithms)
    d_q *= from_start[None, :]
    d_k *= from_start[None, :]
    d_late_k *= to_end[None, :]
    d_scores = tl.where(j <= i, d_scores * between, 0.0)
    d_overlaps = tl.where(j < i, d_overlaps * between, 0.0)

    # Gate i lies between the tokens j before it and those from it on.
    d_between = d_scores * tl.dot(q.T, k) + d_overlaps * tl.dot(k.T, k)
    d_before = tl.dot(decays.ones(j >= i, dtype), d_between.to(dtype))
    d_before += tl.sum(k * d_late_k, 0)[None, :]
    d_log = tl.sum(tl.where(j < i, d_before, tl.sum(q * d_q + k * d_k, 0)[None, :]), 1)

    d_scores, d_overlaps = d_scores.to(dtype), d_overlaps.to(dtype)
    d_k = tl.dot(k, d_overlaps, tl.dot(k, d_overlaps.T, tl.dot(q, d_scores, d_k + d_late_k)))
    return tl.dot(k, d_scores.T, d_q), d_k, d_log + across * tl.sum(d_across)


@triton.jit
def _mirrored(x):
    i, j = decays.grid()
    return tl.where(j <= i, x, x.T)


@triton.jit
def _through_norm(d_x, x, inverse_norm, P: tl.constexpr):
    """`d_x` is the gradient of `x` with its norm held fixed."""
    if P.normalizes:
        return d_x - x * (tl.sum(x * d_x, 0) * inverse_norm * inverse_norm)[None, :]
    else:
        return d_x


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
