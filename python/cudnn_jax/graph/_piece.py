"""A piece: an anchor and the elementwise work after it, which one kernel can do."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp

from cudnn_jax.graph._anchors.base import Anchor
from cudnn_jax.graph._program import Program


class Reduction(NamedTuple):
    mode: str
    """One of "sum", "prod", "max" and "min"."""
    axes: tuple[int, ...]

    @property
    def is_exact(self) -> bool:
        """cuDNN reduces atomically, in any order, which changes the bits of the others."""
        return self.mode in ("max", "min")

    def __call__(self, x: jax.Array) -> jax.Array:
        return getattr(jnp, self.mode)(x, self.axes)


@dataclasses.dataclass(frozen=True)
class Piece:
    """Its operands are the anchor's, and then its sides: further arrays that the epilogue reads."""

    anchor: Anchor
    sides: tuple[tuple[int, ...], ...]
    """For each, the axes of the anchor's result that its own stand for. It may be 1 along any."""
    epilogue: Program
    """From one element of the anchor's result and of each side, to one of each result."""
    reductions: tuple[Reduction | None, ...]
    """What then becomes of each result."""

    @classmethod
    def bare(cls, anchor: Anchor, dtype: Any) -> "Piece":
        """An anchor alone, whose result has `dtype`."""
        return cls(anchor, (), Program((jax.ShapeDtypeStruct((), dtype),), (), (0,)), (None,))

    @property
    def is_bare(self) -> bool:
        return not self.epilogue.instructions and not any(self.reductions)

    @property
    def work(self) -> str:
        names = [each.primitive.name for each in self.epilogue.instructions]
        names = [name for name in names if name != "convert_element_type"]
        return ", ".join([self.anchor.name, *names, *(r.mode for r in self.reductions if r)])

    def result_types(self, shape: tuple[int, ...]) -> list[jax.ShapeDtypeStruct]:
        """Given the anchor's shape. Axes that are reduced stay, with size 1."""
        types = []
        for atom, reduction in zip(self.epilogue.outputs, self.reductions, strict=True):
            axes = reduction.axes if reduction else ()
            sizes = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
            types.append(jax.ShapeDtypeStruct(sizes, self.epilogue.types[cast(int, atom)].dtype))
        return types

    def split(self, operands: Sequence[jax.Array]) -> tuple[list[jax.Array], list[jax.Array]]:
        """The anchor's operands, and the sides with the rank of its result."""
        count, axes = len(self.anchor.dims) - 1, range(len(self.anchor.dims[-1]))
        sides = [
            jnp.expand_dims(x, [axis for axis in axes if axis not in own])
            for x, own in zip(operands[count:], self.sides, strict=True)
        ]
        return list(operands[:count]), sides

    def define(self, operands: Sequence[jax.Array]) -> list[jax.Array]:
        factors, sides = self.split(operands)
        return self.reduce(self.finish(self.anchor.define(*factors), sides))

    def finish(self, product: jax.Array, sides: Sequence[jax.Array]) -> list[jax.Array]:
        return self.epilogue(*jnp.broadcast_arrays(product, *sides), shape=product.shape)

    def reduce(self, results: Sequence[jax.Array]) -> list[jax.Array]:
        return [r(x) if r else x for r, x in zip(self.reductions, results, strict=True)]
