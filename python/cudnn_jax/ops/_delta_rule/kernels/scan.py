"""The state's way through a span, and its cotangent's way back.

A program holds some rows of one head's state. Tiles have the values' axis first, so that each
product's result is the next one's left factor, and stays in registers.
"""

import triton
import triton.language as tl

from cudnn_jax.ops._delta_rule import problem
from cudnn_jax.ops._delta_rule.kernels import inputs
from cudnn_jax.ops._delta_rule.kernels.inputs import BETA, CHUNK, KEY, LATE_KEY, PADDING, QUERY
from cudnn_jax.ops._rounding_kernels import as_factor

_SPAN_WORDS = tl.constexpr(problem.SPAN_WORDS)


@triton.jit
def scan(
    query, key, late_key, scores, mixing, factors, decay, marks, spans,
    value, initial_state, out, final_state, states, errors,
    d_out, d_final_state, d_initial_state, d_states, d_errors,
    P: tl.constexpr, ROWS: tl.constexpr, STAGES: tl.constexpr, WAYS: tl.constexpr,
):  # fmt: skip
    """`WAYS` is "forward", "backward" or "both". Neither needs the other, so they can overlap.

    `states` gets the state before each chunk, and `d_states` the cotangent of that after it.
    `d_errors` are still to be multiplied by beta.
    """
    program, is_forward = tl.program_id(0), tl.program_id(0) % 2 == 0
    if WAYS == "both":
        program //= 2
    if is_forward if WAYS == "both" else WAYS == "forward":
        _walk(
            program, query, key, late_key, scores, mixing, factors, decay, marks, spans,
            value, initial_state, out, final_state, states, errors, P, ROWS, STAGES, False,
        )  # fmt: skip
    else:
        _walk(
            program, query, key, late_key, scores, mixing, factors, decay, marks, spans,
            d_out, d_final_state, None, d_initial_state, d_states, d_errors, P, ROWS, STAGES, True,
        )  # fmt: skip


@triton.jit
def _walk(
    program, query, key, late_key, scores, mixing, factors, decay, marks, spans,
    given, entering, out, leaving, states, errors,
    P: tl.constexpr, ROWS: tl.constexpr, STAGES: tl.constexpr, IS_BACKWARD: tl.constexpr,
):  # fmt: skip
    """`given` holds the values, or the output's cotangent. None stands for zeros."""
    dtype: tl.constexpr = key.dtype.element_ty
    strips: tl.constexpr = P.value_width // ROWS
    values = program % strips * ROWS + tl.arange(0, ROWS)
    head, span = program // strips % P.heads, program // (strips * P.heads)
    row, tokens = (span // P.spans).to(tl.int64), tl.arange(0, CHUNK)
    start, length, first_chunk, initial_slot, final_slot = _span(spans, span, P)

    state = tl.zeros([ROWS, P.key_block], tl.float32)
    if entering is not None:
        slot = final_slot if IS_BACKWARD else initial_slot
        pointers, is_inside = _state(entering, row, slot, head, values, P)
        state = tl.load(pointers, is_inside, 0.0).to(tl.float32)

    identity = (tokens[:, None] == tokens[None, :]).to(dtype)
    count = (length + CHUNK - 1) // CHUNK
    for step in tl.range(0, count, num_stages=STAGES):
        chunk = count - 1 - step if IS_BACKWARD else step
        number = (row * P.chunks + first_chunk + chunk) * P.heads + head
        first = row * P.length + start + chunk * CHUNK
        is_in_span = inputs.in_span(marks, length - chunk * CHUNK, P)
        is_live = inputs.marks_of(marks, first, is_in_span) != PADDING

        k = _keys(key, number, first, head, is_live, P.key_heads, P)
        late_k = k if late_key is None else _keys(late_key, number, first, head, is_live, 0, P)
        if IS_BACKWARD or out is not None:
            q = _keys(query, number, first, head, is_live, P.query_heads, P)
            score = tl.load(inputs.block(scores, number, tokens, CHUNK, CHUNK))
        mix = tl.load(inputs.block(mixing, number, tokens, CHUNK, CHUNK))
        own = inputs.factor(factors, number, 0, P)
        beta = tl.load(own + BETA * CHUNK)[None, :]
        if given is None:
            x = tl.zeros([ROWS, CHUNK], dtype)
        else:
            heads: tl.constexpr = P.heads if IS_BACKWARD else P.value_heads
            starts = inputs.rows(given, first, head, heads, P.value_dim, P)
            x = inputs.load(starts, is_live, values, P.value_dim).T

        narrow = as_factor(state, dtype)
        if states is not None:
            tl.store(inputs.state_rows(states, number, values, P), narrow.T)
        if IS_BACKWARD:
            error = tl.dot(x, score, _scaled(tl.dot(narrow, late_k.T), own, LATE_KEY, P))
            error = tl.dot(as_factor(error * beta, dtype), mix.T, error)
            d_read = as_factor(_scaled(x, own, QUERY, P), dtype)
            state = tl.dot(d_read, q, _decayed(state, decay, number, P))
            state = tl.dot(as_factor(_scaled(error * beta, own, KEY, P), dtype), k, state)
        else:
            error = _scaled(tl.dot(narrow, k.T), own, KEY, P)
            # Only what a product reads is prefetched into shared memory, if that has room.
            error = x + error if P.is_per_channel else tl.dot(x, identity, error)
            if out is not None:
                read = _scaled(tl.dot(narrow, q.T), own, QUERY, P)
            error = tl.dot(as_factor(error * beta, dtype), mix, error)
            written = error * beta
            late = as_factor(_scaled(written, own, LATE_KEY, P), dtype)
            state = tl.dot(late, late_k, _decayed(state, decay, number, P))
            if out is not None:
                read = tl.dot(as_factor(written, dtype), score.T, read)
                starts = inputs.rows(out, first, head, P.heads, P.value_dim, P)
                inputs.store(starts, read.to(dtype).T, is_in_span, values, P.value_dim)
        if errors is not None:
            tl.store(inputs.block(errors, number, values, P.value_width, CHUNK), error.to(dtype))

    if leaving is not None:
        slot = initial_slot if IS_BACKWARD else final_slot
        pointers, is_inside = _state(leaving, row, slot, head, values, P)
        tl.store(pointers, state.to(leaving.dtype.element_ty), is_inside)


@triton.jit
def _span(spans, span, P: tl.constexpr):
    if spans is None:
        return 0, P.length, 0, 0, 0
    else:
        words = spans + span * _SPAN_WORDS
        slots = tl.load(words + 3), tl.load(words + 4)
        return tl.load(words), tl.load(words + 1), tl.load(words + 2), slots[0], slots[1]


@triton.jit
def _state(x, row, slot, head, values, P: tl.constexpr):
    channels = tl.arange(0, P.key_block)[None, :]
    start = x + ((row * P.states + slot) * P.heads + head) * (P.value_dim * P.key_dim)
    is_inside = (values < P.value_dim)[:, None] & (channels < P.key_dim) & (slot >= 0)
    return start + (values[:, None] * P.key_dim + channels), is_inside


@triton.jit
def _keys(x, number, first, head, is_live, HEADS: tl.constexpr, P: tl.constexpr):
    if P.is_per_channel:
        return tl.load(inputs.block(x, number, tl.arange(0, CHUNK), CHUNK, P.key_block))
    else:
        return inputs.keys(x, first, head, is_live, HEADS, P)


@triton.jit
def _scaled(x, factors, WHICH: tl.constexpr, P: tl.constexpr):
    if P.is_per_channel:
        return x
    else:
        return x * tl.load(factors + WHICH * CHUNK)[None, :]


@triton.jit
def _decayed(state, decay, number, P: tl.constexpr):
    if P.is_per_channel:
        return state * tl.load(decay + number * P.key_block + tl.arange(0, P.key_block))[None, :]
    else:
        return state * tl.load(decay + number)
