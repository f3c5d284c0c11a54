"""What every anchor offers, and how arrays of its result's shape reach cuDNN."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from cudnn_jax._primitive import precision as precisions
from cudnn_jax._runtime.step import FLOATS, FP8, Attribute, Tensor, Unsupported

Dims = tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Frame:
    """Each dimension of a buffer merges a group of an array's axes."""

    shape: tuple[int, ...]
    """Of the array."""
    groups: tuple[tuple[int, ...], ...]
    """In the buffer's order."""
    is_an_image: bool = False
    """cuDNN then sees the last dimension second. Its epilogues take all the others for the rows of
    a matrix, and misread an array that varies along only some of them, even out of bounds."""

    @classmethod
    def channels_last(cls, shape: Sequence[int], spec: Sequence[int]) -> "Frame":
        """`spec` has the batch's axis, the channels' and then space. cuDNN wants two of space."""
        first, channels, *space = spec
        groups = ((first,), *[()] * (2 - len(space)), *((axis,) for axis in space), (channels,))
        return cls(tuple(shape), groups, is_an_image=True)

    @property
    def view(self) -> tuple[int, ...] | None:
        last = len(self.groups) - 1
        return (0, last, *range(1, last)) if self.is_an_image else None

    @property
    def _order(self) -> list[int]:
        return [axis for group in self.groups for axis in group]

    def merged(self, shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(math.prod(shape[axis] for axis in group) for group in self.groups)

    def widened(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The least that cuDNN can read or write of an array that broadcasts from `shape`."""
        groups = (self._order[:-1], self._order[-1:]) if self.is_an_image else self.groups
        whole = {axis for group in groups if any(shape[a] > 1 for a in group) for axis in group}
        return tuple(size if axis in whole else 1 for axis, size in enumerate(self.shape))

    def enter(self, x: jax.Array) -> jax.Array:
        x = jnp.broadcast_to(x, self.widened(x.shape))
        return x.transpose(self._order).reshape(self.merged(x.shape))

    def leave(self, buffer: jax.Array, shape: Sequence[int]) -> jax.Array:
        x = buffer.reshape([shape[axis] for axis in self._order])
        return x.transpose(np.argsort(self._order))

    def tensor(self, name: str, dtype: Any, shape: Sequence[int]) -> Tensor:
        return Tensor.view(name, np.dtype(dtype).name, self.merged(shape), self.view)


class Port(NamedTuple):
    """An operand of a node."""

    buffer: jax.Array
    view: tuple[int, ...] | None
    converted: str | None = None
    """The dtype that the kernel converts it to."""


class Head(NamedTuple):
    """One way to give an anchor to cuDNN."""

    kind: str
    inputs: Mapping[str, Port]
    output: str
    attributes: Mapping[str, Attribute]
    frame: Frame
    uses_tensor_cores: bool = True
    factor: float | None = None
    """The anchor's result is the node's times this."""
    reversed_axes: tuple[int, ...] = ()
    """Of the result. Only an anchor that takes no epilogue has any."""


class Anchor(Protocol):
    """Hashable, and free of sizes, so that it serves any shard."""

    @property
    def name(self) -> str: ...

    @property
    def dims(self) -> tuple[Dims, ...]:
        """Of each operand, and then of the result."""

    @property
    def parallel(self) -> Dims:
        """With any that are summed over, which are parallel only if there is no epilogue."""

    @property
    def takes_epilogue(self) -> bool:
        """A weight's gradient takes none: it sums over the batch, which is often sharded."""

    def define(self, *operands: jax.Array) -> jax.Array: ...

    def heads(self, operands: Sequence[jax.Array], others: Sequence[Any]) -> Iterator[Head]:
        """Best first. `others` are the shapes that an epilogue reads or writes."""


def frozen_precision(equation: Any) -> precisions.Frozen:
    precision = equation.params["precision"]
    return precisions.freeze(jax.lax.Precision.DEFAULT if precision is None else precision)


def operand_dtypes(operands: Sequence[jax.Array], asked: Sequence[str]) -> list[tuple[str, str]]:
    """Pairs of dtypes that hold two factors exactly, and that cuDNN may multiply. Narrow first."""
    stored = [x.dtype.name for x in operands]
    if foreign := set(asked) - {*FLOATS, *FP8}:
        raise Unsupported(f"it multiplies {', '.join(FLOATS)} and FP8, not {min(foreign)}")
    wide = [dtype for dtype in stored if dtype in FLOATS] or ["bfloat16"]
    common = jnp.result_type(*wide).name
    narrow = [(stored[0], stored[1])] if set(stored) <= set(FP8) else []
    return [*narrow, (common, common)]


def uses_tensor_cores(precision: precisions.Frozen, dtype: str) -> bool:
    if precisions.allows_tensor_cores(precision, dtype if dtype in FLOATS else "bfloat16"):
        return True
    if precision not in (jax.lax.Precision.HIGHEST, jax.lax.DotAlgorithmPreset.F32_F32_F32):
        raise Unsupported(f"it cannot compute {dtype} by the algorithm {precision}")
    return False
