"""Inside a kernel: the gradients of a `Score`."""

import triton
import triton.language as tl


@triton.jit
def pull_back(d_logits, derivative):
    """Where a key is hidden the derivative may be anything, and 0 * inf is NaN."""
    return tl.where(d_logits == 0, 0.0, d_logits * derivative)


@triton.jit
def add_term_gradients(d_terms, d_logits, registers, SCORE: tl.constexpr):
    for number in tl.static_range(len(SCORE.addresses)):
        _add(
            d_terms + registers[SCORE.addresses[number]],
            pull_back(d_logits, registers[SCORE.derivatives[number]]),
        )


@triton.jit
def _add(at, values):
    if len(at.shape) == 0:
        values = tl.sum(values)
    elif at.shape[0] == 1:
        values = tl.sum(values, 0, keep_dims=True)
    elif at.shape[1] == 1:
        values = tl.sum(values, 1, keep_dims=True)
    tl.atomic_add(at, values, values != 0, sem="relaxed")
