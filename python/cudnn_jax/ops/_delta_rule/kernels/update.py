"""One token's step, on a state that stays where it is."""

import triton
import triton.language as tl

from cudnn_jax.ops._delta_rule.kernels import inputs


@triton.jit
def update(
    query, key, value, gate, beta, a_log, dt_bias, state_indices, out, new_state,
    P: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    strips: tl.constexpr = (P.value_dim + ROWS - 1) // ROWS
    number = (tl.program_id(0) // strips).to(tl.int64)
    row, head = number // P.heads, number % P.heads
    values = tl.program_id(0) % strips * ROWS + tl.arange(0, ROWS)[:, None]
    channels = tl.arange(0, P.key_block)[None, :]
    slot = row if state_indices is None else tl.load(state_indices + row).to(tl.int64)
    is_live = (slot >= 0) & (slot < P.states)

    pointers = new_state + ((slot * P.heads + head) * P.value_dim + values) * P.key_dim + channels
    is_inside = is_live & (values < P.value_dim) & (channels < P.key_dim)
    state = tl.load(pointers, is_inside, 0.0).to(tl.float32)
    q = _vector(query, row, head, channels, P.query_heads, P.key_dim, P)
    k = _vector(key, row, head, channels, P.key_heads, P.key_dim, P)
    v = _vector(value, row, head, values, P.value_heads, P.value_dim, P)
    if P.is_per_channel:
        g = _vector(gate, row, head, channels, P.heads, P.key_dim, P)
    else:
        g = tl.load(gate + number).to(tl.float32)
    b, _ = inputs.activate_beta(tl.load(beta + number).to(tl.float32), P)

    q *= P.scale * inputs.inverse_norms(q, P)[:, None]
    k *= inputs.inverse_norms(k, P)[:, None]
    state *= tl.exp(inputs.activate_gate(g, a_log, dt_bias, head, channels, P)[0])
    state += b * (v - tl.sum(state * k, 1, keep_dims=True)) * k
    tl.store(pointers, state.to(new_state.dtype.element_ty), is_inside)
    read = tl.where(is_live, tl.sum(state * q, 1, keep_dims=True), 0.0)
    tl.store(
        out + number * P.value_dim + values, read.to(out.dtype.element_ty), values < P.value_dim
    )


@triton.jit
def _vector(x, row, head, places, HEADS: tl.constexpr, DIM: tl.constexpr, P: tl.constexpr):
    start = x + (row * HEADS + head // (P.heads // HEADS)) * DIM
    return tl.load(start + places, places < DIM, 0.0).to(tl.float32)
