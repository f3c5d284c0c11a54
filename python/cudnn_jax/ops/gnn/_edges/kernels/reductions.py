"""The state of a sum, or of a maximum or minimum.

That of an extreme is an int64: the value's rank, above the complement of its position. So one
integer maximum finds both, gives ties to the first edge, and keeps NaN.
"""

import triton
import triton.language as tl

from cudnn_jax.ops.gnn._edges.kernels import lists

_TOP, _NOTHING = tl.constexpr(2**31 - 1), tl.constexpr(-(2**63))


@triton.jit
def empty(SHAPE: tl.constexpr, P: tl.constexpr):
    if P.picks:
        return tl.full(SHAPE, _NOTHING, tl.int64)
    else:
        return tl.zeros(SHAPE, tl.float32)


@triton.jit
def state(terms, position, P: tl.constexpr):
    if P.picks:
        x = tl.where(terms == 0, 0.0, -terms if P.reduction == "min" else terms)
        rank = tl.where(x == x, _flip(x.to(tl.int32, bitcast=True)), _TOP)
        return rank.to(tl.int64) << 32 | (_TOP - position)
    else:
        return terms


@triton.jit
def add(total, states, exist, AXIS: tl.constexpr, P: tl.constexpr):
    if P.picks:
        return tl.maximum(total, tl.max(tl.where(exist, states, _NOTHING), AXIS, keep_dims=True))
    else:
        return total + tl.sum(tl.where(exist, states, 0.0), AXIS, keep_dims=True)


@triton.jit
def spilled(spills, P: tl.constexpr):
    if P.picks:
        return spills.to(tl.pointer_type(tl.int64))
    else:
        return spills


@triton.jit
def finish(out, places, at, is_inside, total, degree, P: tl.constexpr):
    """A node with no edge gets 0, and the place -1."""
    if P.picks:
        value = _flip((total >> 32).to(tl.int32)).to(tl.float32, bitcast=True)
        value = tl.where(degree > 0, -value if P.reduction == "min" else value, 0.0)
        if places is not None:
            tl.store(places + at, tl.where(degree > 0, _TOP - total.to(tl.int32), -1), is_inside)
    elif P.reduction == "mean":
        value = total / tl.maximum(degree, 1).to(tl.float32)
    else:
        value = total
    if out is not None:
        tl.store(out + at, value.to(out.dtype.element_ty), is_inside, eviction_policy=lists.ONCE)


@triton.jit
def _flip(bits):
    """Between a float's bits and an integer of the same order."""
    return bits ^ ((bits >> 31) & _TOP)
