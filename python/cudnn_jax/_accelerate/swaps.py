"""What a rule proposes, and how that runs on the arrays as they lie."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cudnn_jax._accelerate.axes import Axes, Axis, flat
from cudnn_jax._accelerate.terms import Term

Numbered = tuple[tuple[int, ...], ...]
"""An index whose axes are places in a list of sizes."""
Example = Callable[[np.random.Generator, tuple[int, ...], bool], np.ndarray]
"""Draws an operand of a shape for the check. Unless the draw is harsh, it hides nothing."""


class NearMiss(Exception):
    """It resembles what the rule looks for, and has to stay. The message says why."""


class Swap(NamedTuple):
    """It stands among equations like one of them."""

    run: Callable[..., Sequence[jax.Array]]
    invars: list[Any]
    outvars: list[Any]
    origin: Any
    """The equation at which the rule began."""
    description: str
    spared: Mapping[Any, str]
    """Values that it is meant to do without, and what to say if one is needed after all."""
    effects: frozenset[Any] = frozenset()


@dataclasses.dataclass(frozen=True, eq=False)
class Slot:
    """A term, with the axes of each dimension in which an op takes it or gives it.

    Along a dimension in which an operand does not vary, it has size 1, unless it `is_full`.
    """

    term: Term
    layout: Sequence[Axes]
    example: Example | None = None
    dtype: Any = None
    is_full: bool = False


class Move(NamedTuple):
    """The way of an array to an op, or from it."""

    source: Numbered
    target: Numbered
    dtypes: tuple[Any, ...]
    is_full: bool

    def __call__(self, x: Any, sizes: Sequence[int]) -> jax.Array:
        x = functools.reduce(lambda x, dtype: x.astype(dtype), self.dtypes, jnp.asarray(x))
        x = rearranged(x, self.source, self.target, sizes)
        return jnp.broadcast_to(x, shape_of(self.target, sizes)) if self.is_full else x


@dataclasses.dataclass(frozen=True, eq=False)
class Match:
    """`function(options, out_dtype, **operands)` gives the `results`, for axes of any sizes."""

    function: Callable[..., Sequence[jax.Array]]
    options: Hashable
    operands: Mapping[str, Any]
    """A pytree of slots."""
    results: Sequence[Slot]
    description: str = ""
    spared: Mapping[Any, str] = dataclasses.field(default_factory=dict)
    facts: Sequence[Slot] = ()
    """What the piece reads, and the options stand for."""
    whole: Axes = ()
    """Axes whose sizes the options or the piece's parameters depend on."""
    has_means: bool = False
    """Whether the piece divides its sums by their lengths, which are constants in it."""

    def recipe(self) -> tuple["Recipe", list[Axis]]:
        slots, structure = jax.tree.flatten(self.operands)
        runs = [run for slot in (*slots, *self.results) for run in slot.layout]
        stored = [run for slot in slots for run in slot.term.stored.index]
        given = [run for slot in self.results for run in slot.term.index]
        axes = list(dict.fromkeys(flat(*runs, *stored, *given)))
        operands = tuple(
            Move(
                numbered(s.term.stored.index, axes),
                numbered(s.layout, axes),
                (s.term.stored.dtype, s.term.stored.dtype if s.dtype is None else s.dtype),
                s.is_full,
            )
            for s in slots
        )
        results = tuple(
            Move(
                numbered(s.layout, axes),
                numbered(s.term.index, axes),
                (s.term.atom.aval.dtype,),
                True,
            )
            for s in self.results
        )
        sizes = tuple(axis.size for axis in axes)
        return Recipe(self.function, self.options, structure, operands, results, sizes), axes


@dataclasses.dataclass(frozen=True)
class Recipe:
    """A match as a value that the layers of a model share."""

    function: Callable[..., Sequence[jax.Array]]
    options: Hashable
    structure: Any
    operands: tuple[Move, ...]
    results: tuple[Move, ...]
    sizes: tuple[int, ...]

    def __call__(self, *arrays: Any) -> list[jax.Array]:
        operands = [move(x, self.sizes) for move, x in zip(self.operands, arrays, strict=True)]
        (out_dtype,) = self.results[0].dtypes
        results = self.function(self.options, out_dtype, **self.structure.unflatten(operands))
        return [move(x, self.sizes) for move, x in zip(self.results, results, strict=True)]


def numbered(index: Sequence[Axes], axes: list[Axis]) -> Numbered:
    return tuple(tuple(map(axes.index, flat(run))) for run in index)


def shape_of(index: Numbered, sizes: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(sizes[axis] for axis in run) for run in index)


def rearranged(x: Any, source: Numbered, target: Numbered, sizes: Sequence[int]) -> Any:
    """A dimension that has none of the source's axes gets size 1."""
    if source == target:
        return x
    present = [axis for run in source for axis in run]
    kept = tuple(run if set(run) & set(present) else () for run in target)
    order = [axis for run in kept for axis in run]
    x = x.reshape([sizes[axis] for axis in present])
    x = x.transpose([present.index(axis) for axis in order if axis in present])
    if len(order) > len(present):
        x = x.reshape([sizes[axis] if axis in present else 1 for axis in order])
        x = x.__array_namespace__().broadcast_to(x, [sizes[axis] for axis in order])
    return x.reshape(shape_of(kept, sizes))
