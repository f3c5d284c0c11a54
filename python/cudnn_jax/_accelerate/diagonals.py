"""Working out a value that no argument affects, such as a causal mask, in linear time.

It succeeds for those that are `slope * i + table[j - i]`, at query `i` and key `j`.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from cudnn_jax._accelerate import swaps
from cudnn_jax._accelerate.axes import Axes, flat, size_of, without
from cudnn_jax._accelerate.folding import folded
from cudnn_jax._accelerate.scope import POINTWISE
from cudnn_jax._accelerate.terms import Term
from cudnn_jax._runtime.pointwise import COMPARISONS

_SIGNS = {"add": (1, 1), "sub": (1, -1), "neg": (-1,), "convert_element_type": (1,)}
_DEEPEST = 32


class Diagonals(NamedTuple):
    slope: int
    table: np.ndarray
    """From the last query's first key to the first query's last."""


class _Plane(NamedTuple):
    axes: tuple[Axes, Axes]
    starts: tuple[int, ...]
    """Of the part that is read, where that is a slice."""
    lengths: tuple[int, ...]


def read(term: Term, queries: Axes, keys: Axes) -> np.ndarray | None:
    """The table of a term whose slope is 0."""
    if not term.scope.is_static(term.core.atom):
        return None
    found = _read(term, _Plane((queries, keys), (0, 0), (size_of(queries), size_of(keys))), 0)
    return found.table if found and not found.slope else None


def _read(term: Term, plane: _Plane, depth: int) -> Diagonals | None:
    """`Term` looks past casts, so it makes them. It refuses a value that would wrap around."""
    found = _of_core(term.core, plane, depth + 1) if depth < _DEEPEST else None
    if found is None:
        return None
    dtype = term.core.dtype
    if not found.slope and dtype.kind not in "iu":
        with np.errstate(over="ignore"):
            return Diagonals(0, found.table.astype(dtype).astype(term.atom.aval.dtype))
    queries, keys = plane.lengths
    offsets = np.arange(1 - queries, keys)
    rows = np.maximum(-offsets, 0), np.minimum(keys - offsets, queries) - 1
    ends = found.table.astype(np.float64) + found.slope * np.stack(rows)
    if dtype.kind in "iu":
        least, most = max(np.iinfo(dtype).min, -(2**31)), min(np.iinfo(dtype).max, 2**31)
    else:
        least, most = -(2 ** (digits := jnp.finfo(dtype).nmant + 1)), 2**digits
    is_exact = least <= ends.min() and ends.max() <= most and not (ends % 1).any()
    return Diagonals(found.slope, found.table.astype(np.int64)) if is_exact else None


def _of_core(term: Term, plane: _Plane, depth: int) -> Diagonals | None:
    scope, (queries, keys) = term.scope, plane.lengths
    if (value := scope.constant(term.atom)) is not None:
        return Diagonals(0, np.full(queries + keys - 1, value))
    if term.atom in scope.consts:
        return _of_array(np.asarray(scope.consts[term.atom]), term, plane)
    if term.atom in scope.given:
        return _read(Term(scope.outer, scope.given[term.atom], term.index), plane, depth)
    if term.op == "iota":
        run = flat(term.index[term.equation.params["dimension"]])
        if not run:
            return Diagonals(0, np.zeros(queries + keys - 1, int))
        if run == flat(plane.axes[1]):
            return Diagonals(int(queries > 1), np.arange(1 - queries, keys) + plane.starts[1])
        is_a_query = run == flat(plane.axes[0])
        return Diagonals(1, np.full(queries + keys - 1, plane.starts[0])) if is_a_query else None
    if term.op == "slice":
        return _of_slice(term, plane, depth)
    if term.op not in POINTWISE:
        return None
    operands = []
    for operand in term.operands:
        if (found := _read(operand, plane, depth)) is None:
            return None
        operands.append(found)
    slopes, tables = zip(*operands, strict=True)
    if (table := folded(term.equation, tables, is_exact=True)) is None:
        return None
    if not any(slopes) or (term.op in COMPARISONS and slopes[0] == slopes[1]):
        return Diagonals(0, table)
    if term.op not in _SIGNS or table.dtype == bool:
        return None
    signs = np.array(_SIGNS[term.op])  # An entry off the plane may be too large for the dtype.
    return Diagonals(int(signs @ slopes), signs @ np.array(tables, np.float64))


def _of_slice(term: Term, plane: _Plane, depth: int) -> Diagonals | None:
    params, whole = term.equation.params, Term.of(term.scope, term.equation.invars[0])
    if {*(params["strides"] or ())} - {1}:
        return None
    axes: list[Axes] = [(), ()]
    starts = list(plane.starts)
    for run, own, start in zip(term.index, whole.index, params["start_indices"], strict=True):
        for side in (0, 1):
            if run and flat(run) == flat(plane.axes[side]):
                axes[side], starts[side] = own, starts[side] + start
    return _read(whole, _Plane((axes[0], axes[1]), tuple(starts), plane.lengths), depth)


def _of_array(x: np.ndarray, term: Term, plane: _Plane) -> Diagonals | None:
    layout = without(term.axes, *plane.axes), *plane.axes
    axes = flat(*layout)
    source, target = (swaps.numbered(index, axes) for index in (term.index, layout))
    x = np.asarray(swaps.rearranged(x, source, target, [axis.size for axis in axes]))
    for dim, start, length in zip((1, 2), plane.starts, plane.lengths, strict=True):
        x = x if x.shape[dim] == 1 else x[(slice(None),) * dim + (slice(start, start + length),)]
    queries, keys = plane.lengths
    whole = np.broadcast_to(x[0], plane.lengths)
    slope = 0
    if 1 in x.shape[1:] and min(queries, keys) > 1:  # Only a range is such a row or column.
        steps = np.diff(x[0].ravel().astype(np.float64))
        slope = int(len(steps) > 0)
        is_regular = (steps == 1).all() and jnp.issubdtype(x.dtype, jnp.integer)
    else:
        is_regular = np.array_equal(x[0, 1:, 1:], x[0, :-1, :-1])
    if not (is_regular and (x == x[:1]).all()):
        return None
    below = (
        whole[:0:-1, 0].astype(np.int64) - np.arange(queries - 1, 0, -1)
        if slope
        else whole[:0:-1, 0]
    )
    return Diagonals(slope, np.concatenate([below, whole[0].astype(below.dtype)]))
