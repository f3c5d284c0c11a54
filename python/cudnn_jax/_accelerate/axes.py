"""Named axes, which stay the same through transposes, reshapes and broadcasts.

A dimension of an array is a run of axes, the slowest first. One of size 1 has none.
"""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any

REDUCTIONS = {"reduce_sum", "reduce_max"}
VIEWS = {"transpose", "broadcast_in_dim", "reshape", "squeeze", "tile"}


@dataclasses.dataclass(eq=False)
class Axis:
    size: int
    is_loose: bool = False
    """Whether it may yet prove to be another axis, as the one that a sum runs over does."""
    parts: tuple["Axis", ...] = ()
    """What it has proved to be."""

    def split(self, first: int) -> None:
        self.parts = Axis(first, self.is_loose), Axis(self.size // first, self.is_loose)


Axes = Sequence[Axis]
Index = tuple[Axes, ...]
"""The axes of each dimension."""


def fresh(shape: Iterable[int], *, is_loose: bool = False) -> Index:
    return tuple((Axis(size, is_loose),) if size > 1 else () for size in shape)


def flat(*runs: Iterable[Axis]) -> list[Axis]:
    """With those that were split or bound replaced by their parts."""
    return [y for run in runs for x in run for y in (flat(x.parts) if x.parts else (x,))]


def size_of(axes: Axes) -> int:
    return math.prod(axis.size for axis in axes)


def among(axes: Axes, *others: Axes) -> list[Axis]:
    return [axis for axis in flat(axes) if axis in flat(*others)]


def without(axes: Axes, *others: Axes) -> list[Axis]:
    return [axis for axis in flat(axes) if axis not in flat(*others)]


def are_the_same(axes: Axes, others: Axes) -> bool:
    return set(flat(axes)) == set(flat(others))


def regrouped(index: Index, shape: Sequence[int]) -> Index | None:
    """The same axes in the dimensions of `shape`, split where need be. None if they cannot be."""
    left, runs = flat(*index), []
    for size in shape:
        run = []
        while size > 1:
            if left[0].size > size and left[0].size % size == 0:
                left[0].split(size)
                left = flat(left)
            if size % left[0].size:
                return None
            size //= left[0].size
            run.append(left.pop(0))
        runs.append(tuple(run))
    return tuple(runs)


def unify(first: Index, second: Index) -> bool:
    """Binds loose axes so that the two are equal. If they cannot be, it binds none."""
    bound: list[Axis] = []
    for a, b in zip(first, second, strict=True):
        while (a := flat(a)) and (b := flat(b)):
            short, long = sorted((a[0], b[0]), key=lambda axis: axis.size)
            if short.size < long.size and long.size % short.size == 0:
                long.split(short.size)
            elif short is long:
                a, b = a[1:], b[1:]
            elif short.size == long.size and (short.is_loose or long.is_loose):
                loose, other = (b[0], a[0]) if b[0].is_loose else (a[0], b[0])
                loose.parts = (other,)
                bound.append(loose)
            else:
                for axis in bound:
                    axis.parts = ()
                return False
    return True


def of_operands(equation: Any, index: Index, *, is_pointwise: bool) -> list[Index]:
    """Given that of its result. Where an operand's axes do not reach the result, they are new."""
    name, params = equation.primitive.name, equation.params
    shapes = [x.aval.shape for x in equation.invars]
    known: list[dict[int, Axes]] = [{} for _ in shapes]
    if is_pointwise or name in ("slice", "reduce_window_max"):
        known = [dict(enumerate(index))] * len(shapes)
    elif name == "transpose":
        known[0] = dict(zip(params["permutation"], index, strict=True))
    elif name == "broadcast_in_dim":
        known[0] = dict(enumerate(index[dim] for dim in params["broadcast_dimensions"]))
    elif name in ("reshape", "squeeze"):
        is_plain = name == "squeeze" or params["dimensions"] is None
        known[0] = dict(enumerate((is_plain and regrouped(index, shapes[0])) or ()))
    elif name == "tile":
        pairs = zip(index, params["reps"], shapes[0], strict=True)
        known[0] = {
            d: (regrouped((run,), sizes) or [()])[-1] for d, (run, *sizes) in enumerate(pairs)
        }
    elif name in REDUCTIONS:
        known[0] = dict(zip(_other_dims(shapes[0], params["axes"]), index, strict=True))
    elif name == "concatenate":
        known = [{d: run for d, run in enumerate(index) if d != params["dimension"]}] * len(shapes)
    elif name == "dot_general":
        known = _of_factors(params["dimension_numbers"], shapes, index)
    elif name == "gather":
        known = _of_gather(params["dimension_numbers"], shapes, index)
    return [
        tuple(
            run if size_of(run := runs.get(dim, ())) == size else fresh([size], is_loose=True)[0]
            for dim, size in enumerate(shape)
        )
        for shape, runs in zip(shapes, known, strict=True)
    ]


def _of_factors(numbers: Any, shapes: Sequence[Any], index: Index) -> list[dict[int, Axes]]:
    contracted, batch = numbers
    summed, free = fresh(shapes[0][dim] for dim in contracted[0]), iter(index[len(batch[0]) :])
    return [
        dict(zip((*own, *shared), (*summed, *index), strict=False))
        | {dim: next(free) for dim in _other_dims(shape, (*own, *shared))}
        for shape, own, shared in zip(shapes, contracted, batch, strict=True)
    ]


def _of_gather(numbers: Any, shapes: Sequence[Any], index: Index) -> list[dict[int, Axes]]:
    starts = dict(enumerate(index[dim] for dim in _other_dims(index, numbers.offset_dims)))
    sliced = _other_dims(shapes[0], (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims))
    table = {dim: index[own] for dim, own in zip(sliced, numbers.offset_dims, strict=True)}
    pairs = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    return [table | {dim: starts[own] for dim, own in pairs}, starts]


def _other_dims(shape: Sequence[Any], dims: Sequence[int]) -> list[int]:
    return [dim for dim in range(len(shape)) if dim not in dims]
