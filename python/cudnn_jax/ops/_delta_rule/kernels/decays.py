"""The decay between two tokens of a chunk.

With a gate for each channel it has to be split into a factor for each token, so that tensor cores
can sum over the channels. `definition.halvings` says how. A matrix of zeros and ones sums the
logarithms, so nothing cancels, and its transpose gives their gradients.
"""

import triton
import triton.language as tl

from cudnn_jax.ops._delta_rule.kernels.inputs import CHUNK, LEVELS, block

FROM_START, TO_END = LEVELS, LEVELS + 1


@triton.jit
def grid():
    tokens = tl.arange(0, CHUNK)
    return tokens[:, None], tokens[None, :]


@triton.jit
def meets(level):
    """It is symmetric."""
    i, j = grid()
    return (i ^ j) >> level == 1


@triton.jit
def is_later(tokens, level):
    """Whether they lie in the second half of their block."""
    return (tokens >> level) & 1 == 1


@triton.jit
def summed(table, level):
    """The gates that each token sums at a level, or `FROM_START`, or `TO_END`."""
    return tl.load(block(table, level, tl.arange(0, CHUNK), CHUNK, CHUNK))


@triton.jit
def ones(where, dtype: tl.constexpr):
    return tl.where(where, tl.full([], 1, dtype), tl.zeros([], dtype))


@triton.jit
def between(sums):
    """With one gate for all channels, from the running sums of its logarithms. It is symmetric."""
    i, j = grid()
    difference = sums[:, None] - sums[None, :]
    return tl.exp2(tl.where(j <= i, difference, -difference))
