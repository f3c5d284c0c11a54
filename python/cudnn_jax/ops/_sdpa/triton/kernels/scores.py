"""Inside a kernel: a `Score`, unrolled while compiling. A register is as small as it can be."""

import triton
import triton.language as tl

from cudnn_jax.ops._activation_kernels import activate, expm1, log1p


@triton.jit
def evaluate(registers, terms, SCORE: tl.constexpr):
    for number in tl.static_range(SCORE.line_count):
        registers += (_line(registers, terms, SCORE.lines[number]),)
    return registers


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


@triton.jit
def _line(registers, terms, LINE: tl.constexpr):
    a, b = registers[LINE.a], registers[LINE.b]
    KIND: tl.constexpr = LINE.kind
    DTYPE: tl.constexpr = getattr(tl, LINE.dtype)
    if KIND == "constant":
        return tl.full((), LINE.constant, DTYPE)
    elif KIND == "read":
        return tl.load(terms + a).to(DTYPE, bitcast=True)
    elif KIND == "convert":
        return a.to(DTYPE)
    elif KIND == "select":
        return tl.where(registers[LINE.c], b, a)
    elif KIND == "operator":
        return getattr(a, LINE.constant)(b)
    elif KIND == "function":
        return getattr(tl, LINE.constant)(a)
    elif KIND == "activation":
        return activate(a, LINE.constant)
    elif KIND == "divide":
        a, b = tl.broadcast(a, b)
        return tl.div_rn(a, b)
    elif KIND == "max":
        return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)
    elif KIND == "min":
        return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)
    elif KIND == "expm1":
        return expm1(a)
    else:
        tl.static_assert(KIND == "log1p")
        return log1p(a)
