"""Arrays, as rules that give the element at a row-major index."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from cudnn_jax._runtime.sequence import Buffer, Place
from cudnn_jax._runtime.step import FP8
from cudnn_jax.ops._lines.registers import FLOAT, Registers


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    shape: tuple[int, ...]
    dtype: str
    at: Callable[["Reader", int], int]
    """From the register of an index, which is in range, to that of the element."""
    place: Place | None = None
    """Where it lies, if it is in memory."""
    number: Any = None
    """What every element is, if that is known."""
    terms: frozenset[Any] = frozenset()
    """One for each operation that an element takes."""
    buffers: frozenset[Buffer] = frozenset()
    longest: int = 0
    """The size of the largest array that it reads."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * jnp.dtype(self.dtype).itemsize

    def reshaped(self, shape: Sequence[int]) -> "Value":
        return dataclasses.replace(self, shape=tuple(shape))


def computed_as(dtype: str) -> str:
    return FLOAT if dtype in FP8 else dtype


def stored(shape: Sequence[int], dtype: str, place: Place | None = None) -> Value:
    """By default in a new buffer."""
    itemsize = jnp.dtype(dtype).itemsize
    buffer, offset = place = place or Place(Buffer(math.prod(shape) * itemsize))

    def at(reader: Reader, index: int) -> int:
        return reader.load(buffer, reader.plus(index, offset // itemsize), dtype)

    reach: Any = {"buffers": frozenset([buffer]), "longest": buffer.nbytes // itemsize}
    return Value(tuple(shape), dtype, at, place, terms=frozenset([at]), **reach)


def filled(shape: Sequence[int], dtype: str, number: Any) -> Value:
    def at(reader: Reader, _: int) -> int:
        return reader.constant(number, computed_as(dtype))

    return Value(tuple(shape), dtype, at, number=number)


def constant(x: np.ndarray) -> Value:
    if x.tobytes() == x.ravel()[:1].tobytes() * x.size:
        return filled(x.shape, x.dtype.name, x.ravel()[0].item() if x.size else 0)
    return stored(x.shape, x.dtype.name, Place(Buffer(x.nbytes, x.tobytes())))


def derived(
    shape: Sequence[int],
    dtype: str,
    at: Callable[["Reader", int], int],
    *,
    same: Sequence[Value] = (),
    moved: Sequence[Value] = (),
) -> Value:
    """It reads the `same` operands at its own index, and the `moved` ones at others."""
    terms: set[Any] = {at, *(term for x in same for term in x.terms)}
    terms |= {object() for x in moved for _ in x.terms}
    return Value(
        tuple(shape),
        dtype,
        at,
        terms=frozenset(terms),
        buffers=frozenset(buffer for x in (*same, *moved) for buffer in x.buffers),
        longest=max((max(x.size, x.longest) for x in (*same, *moved)), default=0),
    )


def strides_of(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def merged(shape: Sequence[int], strides: Sequence[int]) -> list[tuple[int, int]]:
    """The sizes and strides of a view, in as few axes as will do."""
    axes: list[tuple[int, int]] = []
    for size, stride in zip(shape, strides, strict=True):
        if axes and axes[-1][1] == size * stride:
            axes[-1] = axes[-1][0] * size, stride
        elif size != 1:
            axes.append((size, stride))
    return axes


class Reader(Registers):
    """Writes the lines of one kernel. Its methods on indices take registers, and Python ints."""

    def __init__(self, inputs: int, values: Sequence[Value]) -> None:
        super().__init__(inputs)
        longest = max(max(x.size, x.longest) for x in values)
        self.index_type = "int32" if longest < 2**30 else "int64"
        self.buffers: list[Buffer] = []
        self._found: dict[Any, int] = {}

    def element(self, x: Value, index: int) -> int:
        if (x.at, index) not in self._found:
            self._found[x.at, index] = x.at(self, index)
        return self._found[x.at, index]

    def load(self, buffer: Buffer, index: int, dtype: str) -> int:
        if buffer not in self.buffers:
            self.buffers.append(buffer)
        return self.load_from(self.buffers.index(buffer), index, dtype)

    def index(self, number: int) -> int:
        return self.constant(number, self.index_type)

    def on_indices(self, name: str, *xs: int) -> int:
        return self.apply(name, self.index_type, *xs)

    def plus(self, index: int, number: int) -> int:
        return self.on_indices("add", index, self.index(number)) if number else index

    def total(self, start: int, terms: Sequence[tuple[int, int]]) -> int:
        """`start` plus each index times its stride."""
        found = None
        for index, stride in terms:
            if stride and index != self.index(0):
                term = index if stride == 1 else self.on_indices("mul", index, self.index(stride))
                found = term if found is None else self.on_indices("add", found, term)
        return self.index(start) if found is None else self.plus(found, start)

    def digits(self, index: int, shape: Sequence[int]) -> list[int]:
        def digit(size: int, stride: int) -> int:
            if size == 1:
                return self.index(0)
            own = above(stride)
            if size * stride == math.prod(shape):
                return own
            whole = self.on_indices("mul", above(size * stride), self.index(size))
            return self.on_indices("sub", own, whole)

        def above(stride: int) -> int:
            """Only the odd factor is a product, so that Triton still sees runs of equal results."""
            even, unsigned = stride & -stride, f"u{self.index_type}"
            if stride == 1:
                return index
            is_product = even < stride and math.prod(shape) // even <= 2**31
            found = self.convert(index, self.index_type, unsigned)
            if (divisor := even if is_product else stride) > 1:
                found = self.operator("floordiv", found, self.constant(divisor, unsigned))
            found = self.quotient(found, stride // even) if is_product else found
            return self.convert(found, unsigned, self.index_type)

        return list(map(digit, shape, strides_of(shape)))

    def in_view(
        self, index: int, shape: Sequence[int], strides: Sequence[int], start: int = 0
    ) -> int:
        axes = merged(shape, strides)
        digits = self.digits(index, [size for size, _ in axes])
        return self.total(
            start, [(digit, axis[1]) for digit, axis in zip(digits, axes, strict=True)]
        )

    def clipped(self, index: int, highest: int, dtype: str | None = None) -> tuple[int, int]:
        """An index from 0 to `highest`, and whether it was so already."""
        dtype = dtype or self.index_type
        wide = dtype if dtype.endswith("64") or dtype == self.index_type else "int64"
        index = self.convert(index, dtype, wide)
        low, high = (self.constant(end, wide) for end in (0, highest))
        inside = self.apply("clamp", wide, low, index, high)
        return self.convert(inside, wide, self.index_type), self.apply("eq", wide, inside, index)

    def both(self, conditions: Sequence[int]) -> int:
        found = self.constant(True, "bool")
        for condition in conditions:
            found = self.apply("and", "bool", found, condition)
        return found
