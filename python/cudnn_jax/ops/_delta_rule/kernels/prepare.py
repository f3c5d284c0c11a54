"""All that a chunk's step needs and that no state affects. Chunks are prepared in parallel."""

import triton
import triton.language as tl

from cudnn_jax.ops._delta_rule.kernels import decays, inputs
from cudnn_jax.ops._delta_rule.kernels.inputs import CHUNK, LEVELS, PADDING
from cudnn_jax.ops._rounding_kernels import as_factor


@triton.jit
def prepare(
    query, key, gate, beta, a_log, dt_bias, marks, chunks, halvings,
    scores, mixing, factors, decay, decayed_query, decayed_key, late_key,
    P: tl.constexpr,
):  # fmt: skip
    """Keys that have decayed from the chunk's start are negated. Late ones decay to its end."""
    number, head, first, remaining = inputs.place(chunks, P)
    if remaining > 0:
        kinds = inputs.marks_of(marks, first, inputs.in_span(marks, remaining, P))
        k = inputs.keys(key, first, head, kinds != PADDING, P.key_heads, P)
        q = (
            k
            if query is None
            else inputs.keys(query, first, head, kinds != PADDING, P.query_heads, P)
        )
        b, _ = inputs.betas(beta, first, head, kinds != PADDING, P)
        logarithms = inputs.gates(gate, a_log, dt_bias, first, head, kinds, P)[0]
        q_norm, k_norm = inputs.inverse_norms(q, P), inputs.inverse_norms(k, P)
        tl.store(inputs.factor(factors, number, inputs.BETA, P), b)
        tl.store(inputs.factor(factors, number, inputs.QUERY_NORM, P), q_norm)
        tl.store(inputs.factor(factors, number, inputs.KEY_NORM, P), k_norm)
        q_norm *= P.scale
        i, j = decays.grid()

        # Queries' products with keys lie on and below the diagonal, and those of keys above it.
        if P.is_per_channel:
            channels = tl.arange(0, P.key_block)
            tl.store(decay + number * P.key_block + channels, tl.exp2(tl.sum(logarithms, 0)))
            narrow = logarithms.to(tl.float16)  # It has the digits of TF32, and range enough.
            from_start = tl.exp2(tl.dot(decays.summed(halvings, decays.FROM_START), narrow))
            _store(decayed_query, number, q * (from_start * q_norm[:, None]).to(k.dtype))
            _store(decayed_key, number, k * (from_start * -k_norm[:, None]).to(k.dtype))
            to_end = tl.exp2(tl.dot(decays.summed(halvings, decays.TO_END), narrow))
            _store(late_key, number, k * (to_end * k_norm[:, None]).to(k.dtype))
            products = _products_by_halving(q, k, narrow, halvings)
        else:
            sums = tl.cumsum(logarithms, 0)
            total = tl.sum(tl.where(tl.arange(0, CHUNK) == CHUNK - 1, sums, 0.0))
            from_start, to_end = tl.exp2(sums), tl.exp2(total - sums)
            tl.store(decay + number, tl.exp2(total))
            tl.store(inputs.factor(factors, number, inputs.SUM, P), sums)
            tl.store(inputs.factor(factors, number, inputs.QUERY, P), q_norm * from_start)
            tl.store(inputs.factor(factors, number, inputs.KEY, P), -k_norm * from_start)
            tl.store(inputs.factor(factors, number, inputs.LATE_KEY, P), k_norm * to_end)
            products = decays.between(sums) * tl.where(j <= i, tl.dot(q, k.T), tl.dot(k, k.T))
        products *= k_norm[None, :]
        _store(scores, number, tl.where(j <= i, products * q_norm[:, None], 0.0))
        overlaps = tl.where(j > i, products * k_norm[:, None], 0.0)
        precise: tl.constexpr = tl.float32 if k.dtype == tl.float32 else tl.float16
        _store(mixing, number, -tl.dot(overlaps, _inverse(overlaps * b[:, None], precise)))


@triton.jit
def _store(x, number, tile):
    if x is not None:
        pointers = inputs.block(x, number, tl.arange(0, CHUNK), CHUNK, tile.shape[1])
        tl.store(pointers, as_factor(tile, x.dtype.element_ty))


@triton.jit
def _products_by_halving(q, k, logarithms, halvings):
    """One product serves both triangles, since a block's later tokens bring their queries."""
    products = tl.dot(q, k.T)
    for level in tl.range(LEVELS, num_stages=3):
        decay = tl.exp2(tl.dot(decays.summed(halvings, level), logarithms)).to(k.dtype)
        columns = k * decay
        rows = tl.where(decays.is_later(tl.arange(0, CHUNK), level)[:, None], q * decay, columns)
        products = tl.where(decays.meets(level), tl.dot(rows, columns.T), products)
    return products


@triton.jit
def _inverse(triangle, dtype: tl.constexpr):
    """As in the definition. A sum of powers takes as many products, and cancels if keys agree."""
    i, j = decays.grid()
    negated = as_factor(-triangle, dtype)
    inverse = tl.where(decays.meets(0), -triangle, decays.ones(i == j, tl.float32))
    for level in tl.static_range(1, LEVELS):
        narrow = as_factor(inverse, dtype)
        corner = tl.dot(as_factor(tl.dot(narrow, negated), dtype), narrow)
        inverse = tl.where(decays.meets(level), corner, inverse)
    return inverse
