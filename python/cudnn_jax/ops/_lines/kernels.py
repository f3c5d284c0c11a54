"""Inside a kernel: lines, unrolled while compiling. A register is as small as it can be."""

import triton
import triton.language as tl

from cudnn_jax.ops._activation_kernels import activate, expm1, log1p


@triton.jit
def evaluate(registers, terms, FUNCTION: tl.constexpr):
    for number in tl.static_range(FUNCTION.line_count):
        # Given all the registers, each line would take a time that grows with their number.
        a, b = registers[FUNCTION.lines[number].a], registers[FUNCTION.lines[number].b]
        c = registers[FUNCTION.lines[number].c]
        registers += (_line(a, b, c, terms, FUNCTION.lines[number]),)
    return registers


@triton.jit
def _line(a, b, c, terms, LINE: tl.constexpr):
    KIND: tl.constexpr = LINE.kind
    DTYPE: tl.constexpr = getattr(tl, LINE.dtype)
    if KIND == "constant":
        return tl.cast(LINE.constant, DTYPE)  # Gluon has no `tl.full`.
    elif KIND == "read":
        return tl.load(terms + a).to(DTYPE, bitcast=True)
    elif KIND == "load":
        return tl.load(terms[LINE.constant].to(tl.pointer_type(DTYPE)) + a)
    elif KIND == "convert":
        return a.to(DTYPE)
    elif KIND == "bitcast":
        return a.to(DTYPE, bitcast=True)
    elif KIND == "select":
        return tl.where(c, b, a)
    elif KIND == "operator":
        return getattr(a, LINE.constant)(b)
    elif KIND == "function":
        return getattr(tl, LINE.constant)(a)
    elif KIND == "activation":
        return activate(a, LINE.constant)
    elif KIND == "divide":
        a, b = tl.broadcast(a, b)
        return tl.div_rn(a, b)
    elif KIND == "quotient":
        return (a.to(tl.int64) * LINE.constant[0] >> LINE.constant[1]).to(a.dtype)
    elif KIND == "max":
        return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)
    elif KIND == "min":
        return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)
    elif KIND == "expm1":
        return expm1(a)
    else:
        tl.static_assert(KIND == "log1p")
        return log1p(a)
