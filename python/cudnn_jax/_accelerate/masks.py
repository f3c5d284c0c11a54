"""Reading a mask: an array of two values, of which it has one where all its conditions hold."""

import dataclasses
import itertools
from typing import Any, NamedTuple

import numpy as np

from cudnn_jax._accelerate import diagonals
from cudnn_jax._accelerate.axes import Axes, size_of
from cudnn_jax._accelerate.folding import folded
from cudnn_jax._accelerate.scope import POINTWISE
from cudnn_jax._accelerate.terms import Term

_DEEPEST = 12


class Band(NamedTuple):
    """Query `i` sees the keys from `i - before` to `i + after`."""

    before: int
    after: int

    def as_array(self, queries: int, keys: int) -> np.ndarray:
        ahead = np.arange(keys)[None, :] - np.arange(queries)[:, None]
        return (ahead >= -self.before) & (ahead <= self.after)


class Condition(NamedTuple):
    """`term == holds`. Its one other value is `fails`."""

    term: Term
    holds: Any = True
    fails: Any = False
    band: Band | None = None
    """Where it holds, if that is known."""
    other_band: Band | None = None


@dataclasses.dataclass(frozen=True)
class Mask:
    conditions: tuple[Condition, ...]
    inside: Any
    """Its value where they all hold."""
    outside: Any

    def readings(self) -> list["Mask"]:
        """A single condition may be read either way round."""
        if len(self.conditions) != 1:
            return [self]
        term, holds, fails, *bands = self.conditions[0]
        return [
            self,
            Mask((Condition(term, fails, holds, *bands[::-1]),), self.outside, self.inside),
        ]


def read(term: Term, plane: tuple[Axes, Axes] | None = None, depth: int = 0) -> Mask | None:
    """`plane` has the axes of the queries and of the keys, in which it looks for bands."""
    if (value := term.scope.constant(term.atom)) is not None:
        return Mask((), value, value)
    mask = _as_a_band(term, plane) if plane else None
    if mask is None and term.op in POINTWISE and depth < _DEEPEST:
        mask = _from_operands(term, plane, depth + 1)
    if mask is None and term.dtype == bool:
        mask = Mask((Condition(term),), np.True_, np.False_)
    if mask is None:
        return None
    with np.errstate(over="ignore"):  # A cast may round its values, or make one infinite.
        values = (
            np.asarray(x).astype(term.core.dtype).astype(term.atom.aval.dtype)
            for x in (mask.inside, mask.outside)
        )
        return Mask(mask.conditions, *values)


def _from_operands(term: Term, plane: Any, depth: int) -> Mask | None:
    parts = []
    for operand in term.operands:
        if (part := read(operand, plane, depth)) is None:
            return None
        parts.append(part.readings())
    for masks in itertools.product(*parts):
        cases = itertools.product(*((m.inside, m.outside)[: 1 + bool(m.conditions)] for m in masks))
        inside, *others = (folded(term.equation, values) for values in cases)
        if (
            inside is not None
            and others
            and all(x == others[0] for x in others)
            and inside != others[0]
        ):
            return Mask(tuple(each for m in masks for each in m.conditions), inside, others[0])
    return None


def _as_a_band(term: Term, plane: tuple[Axes, Axes]) -> Mask | None:
    table = diagonals.read(term, *plane)
    if table is None or len(values := np.unique(table)) > 2 or np.isnan(values).any():
        return None
    if len(values) == 1 and term.dtype != bool:
        return None
    high, low = values[::-1] if len(values) == 2 else (values[0], ~values[0])
    bands = [_band(np.flatnonzero(table == x) + 1 - size_of(plane[0])) for x in (high, low)]
    return Mask((Condition(term, high, low, *bands),), high, low) if any(bands) else None


def _band(offsets: np.ndarray) -> Band | None:
    is_one = len(offsets) and offsets[-1] - offsets[0] == len(offsets) - 1
    return Band(-int(offsets[0]), int(offsets[-1])) if is_one else None
