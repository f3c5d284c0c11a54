"""All that a chunk's step needs and that no state affects. Chunks are prepared in parallel."""

import triton
import triton.language as tl

from cudnn_jax.ops._delta_rule import problem
from cudnn_jax.ops._delta_rule.kernels import decays, inputs
from cudnn_jax.ops._delta_rule.kernels.inputs import CHUNK, LEVELS, PADDING

BETA, QUERY = tl.constexpr(problem.BETA), tl.constexpr(problem.QUERY)
KEY, LATE_KEY = tl.constexpr(problem.KEY), tl.constexpr(problem.LATE_KEY)


@triton.jit
def prepare(
    query, key, gate, beta, a_log, dt_bias, marks, chunks,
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
        q_factor, k_factor = P.scale * inputs.inverse_norm(q, 1, P), inputs.inverse_norm(k, 1, P)
        tokens, (i, j) = tl.arange(0, CHUNK), decays.grid()
        own_factors = factors + number * (P.factors * CHUNK) + tokens
        tl.store(own_factors + BETA * CHUNK, b)

        # Queries' products with keys lie on and below the diagonal, and those of keys above it.
        if P.is_per_channel:
            channels = tl.arange(0, P.key_block)
            tl.store(decay + number * P.key_block + channels, tl.exp2(tl.sum(logarithms, 0)))
            narrow = logarithms.to(tl.float16)
            from_start = tl.exp2(tl.dot(decays.ones(j <= i, tl.float16), narrow))
            _store(decayed_query, number, q * (from_start * q_factor[:, None]))
            _store(decayed_key, number, k * (from_start * -k_factor[:, None]))
            to_end = tl.exp2(tl.dot(decays.ones(j > i, tl.float16), narrow))
            _store(late_key, number, k * (to_end * k_factor[:, None]))
            products = _products_by_halving(q, k, narrow)
        else:
            between, from_start, to_end, across = decays.of_heads(logarithms)
            tl.store(decay + number, across)
            tl.store(own_factors + QUERY * CHUNK, q_factor * from_start)
            tl.store(own_factors + KEY * CHUNK, -k_factor * from_start)
            tl.store(own_factors + LATE_KEY * CHUNK, k_factor * to_end)
            products = between * tl.where(j <= i, tl.dot(q, k.T), tl.dot(k, k.T))
        products *= k_factor[None, :]
        _store(scores, number, tl.where(j <= i, products * q_factor[:, None], 0.0))
        overlaps = tl.where(j > i, products * k_factor[:, None], 0.0)
        _store(mixing, number, -tl.dot(overlaps, _inverse(overlaps * b[:, None]).to(tl.float32)))


@triton.jit
def _store(x, number, tile):
    if x is not None:
        pointers = inputs.block(x, number, tl.arange(0, CHUNK), CHUNK, tile.shape[1])
        tl.store(pointers, tile.to(x.dtype.element_ty))


@triton.jit
def _products_by_halving(q, k, logarithms):
    """One product serves both triangles, since a block's later tokens bring their queries."""
    i, j = decays.grid()
    products = tl.where(i == j, tl.dot(q, k.T), 0.0)
    for level in tl.static_range(LEVELS):
        decay = tl.exp2(tl.dot(decays.ones(decays.to_middle(i, j, level), tl.float16), logarithms))
        rows = (tl.where(decays.is_later(i, level), q, k) * decay).to(k.dtype)
        columns = (k * decay).to(k.dtype)
        products = tl.where(decays.meets(level), tl.dot(rows, columns.T), products)
    return products


@triton.jit
def _inverse(triangle):
    """Of the identity plus `triangle`, from the inverses of ever larger blocks on the diagonal.

    A sum of its powers would take as many products, and would cancel where keys are alike.
    """
    i, j = decays.grid()
    negated = (-triangle).to(tl.float16)
    inverse = tl.where(decays.meets(0), negated, decays.ones(i == j, tl.float16))
    for level in tl.static_range(1, LEVELS):
        corner = tl.dot(tl.dot(inverse, negated).to(tl.float16), inverse)
        inverse = tl.where(decays.meets(level), corner.to(tl.float16), inverse)
    return inverse
