"""An array of any rank as the `[groups, rows, columns]` that the kernels see."""

import dataclasses
import math
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Tiling:
    """Each part merges some axes of `shape`. Where they are out of order, arrays are copied."""

    shape: Shape
    group_axes: Shape
    row_axes: Shape
    column_axes: Shape

    @classmethod
    def of_rows(cls, shape: Shape, axes: Shape, operands: Iterable[Shape] = ()) -> "Tiling":
        """Each row has statistics of its own."""
        kept = [axis for axis in range(len(shape)) if axis not in axes]
        return cls._grouped(shape, kept, axes, operands, 0)

    @classmethod
    def of_columns(cls, shape: Shape, axes: Shape, operands: Iterable[Shape] = ()) -> "Tiling":
        """Each column of a group has statistics of its own."""
        *kept, last = (axis for axis in range(len(shape)) if axis not in axes)
        return cls._grouped(shape, [*kept, *axes], (last,), operands, len(kept))

    @classmethod
    def _grouped(
        cls, shape: Shape, outer: Sequence[int], inner: Shape, operands: Iterable[Shape], least: int
    ) -> "Tiling":
        """An operand that varies only along the first axes, such as the batch, makes groups."""

        def reach(sizes: Shape) -> int:
            return max((i + 1 for i, axis in enumerate(outer) if sizes[axis] > 1), default=0)

        split = max([least, *(reach(each) for each in operands if reach(each) < reach(shape))])
        return cls(shape, tuple(outer[:split]), tuple(outer[split:]), inner)

    @property
    def sizes(self) -> tuple[int, int, int]:
        groups, rows, columns = (
            math.prod(self.shape[axis] for axis in axes)
            for axes in (self.group_axes, self.row_axes, self.column_axes)
        )
        return groups, rows, columns

    def span(self, shape: Shape) -> str:
        if any(shape[axis] > 1 for axis in self.row_axes):
            return "row"
        return "group" if any(shape[axis] > 1 for axis in self.group_axes) else "shared"

    def pack(self, x: jax.Array) -> jax.Array:
        span, (_, rows, columns) = self.span(x.shape), self.sizes
        ones = {"row": (), "group": self.row_axes, "shared": self.group_axes + self.row_axes}[span]
        x = jnp.broadcast_to(x, self._with_ones(ones)).transpose(self._order)
        return x.reshape(-1, rows if span == "row" else 1, columns)

    def unpack(self, x: jax.Array, shape: Shape) -> jax.Array:
        """From all the rows of each group or from one, and summed down to `shape`."""
        full = self._with_ones(self.row_axes if x.shape[1] == 1 else ())
        x = x.reshape([full[axis] for axis in self._order]).transpose(np.argsort(self._order))
        summed = [axis for axis, size in enumerate(full) if size != shape[axis]]
        return x.sum(summed, keepdims=True) if summed else x

    @property
    def _order(self) -> Shape:
        return self.group_axes + self.row_axes + self.column_axes

    def _with_ones(self, axes: Shape) -> Shape:
        return tuple(1 if axis in axes else size for axis, size in enumerate(self.shape))
