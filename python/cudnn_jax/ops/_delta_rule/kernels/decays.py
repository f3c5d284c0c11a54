"""The decay between two tokens of a chunk.

With a gate for each channel it has to be split into a factor for each token, so that tensor cores
can sum over the channels. `definition._halvings` says how. A matrix of zeros and ones sums the
logarithms, so nothing cancels, and its transpose gives their gradients.
"""

import triton
import triton.language as tl

from cudnn_jax.ops._delta_rule.kernels.inputs import CHUNK


@triton.jit
def grid():
    tokens = tl.arange(0, CHUNK)
    return tokens[:, None], tokens[None, :]


@triton.jit
def meets(LEVEL: tl.constexpr):
    """It is symmetric."""
    i, j = grid()
    return (i ^ j) >> LEVEL == 1


@triton.jit
def is_later(tokens, LEVEL: tl.constexpr):
    """Whether they lie in the second half of their block."""
    return (tokens >> LEVEL) & 1 == 1


@triton.jit
def to_middle(tokens, gates, LEVEL: tl.constexpr):
    """Whether a gate lies between a token and the middle of its block."""
    return ((tokens ^ gates) >> LEVEL == 0) & (is_later(tokens, LEVEL) == (gates <= tokens))


@triton.jit
def ones(where, dtype: tl.constexpr):
    return tl.where(where, 1.0, 0.0).to(dtype)


@triton.jit
def of_heads(logarithms):
    """For one gate in all channels: the decays between tokens, as a symmetric matrix, from the
    chunk's start, to its end, and across it."""
    i, j = grid()
    sums = tl.cumsum(logarithms, 0)
    total = tl.sum(tl.where(tl.arange(0, CHUNK) == CHUNK - 1, sums, 0.0), 0)
    between = sums[:, None] - sums[None, :]
    between = tl.exp2(tl.where(j <= i, between, -between))
    return between, tl.exp2(sums), tl.exp2(total - sums), tl.exp2(total)
