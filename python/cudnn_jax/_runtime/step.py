"""A step: one cuDNN graph and the buffers it works on, as plain data. `cc/step.cc` reads it."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

FORMAT = 2

_ELEMENT_BYTES = {
    "float8_e4m3fn": 1,
    "float8_e5m2": 1,
    "bfloat16": 2,
    "float16": 2,
    "float32": 4,
    "int32": 4,
    "int64": 8,
}


Attribute = bool | int | float | str


class Unsupported(Exception):
    """An implementation cannot serve a call. The message says why, and what to change."""


@dataclass(frozen=True)
class Tensor:
    """A row-major array of `shape`, which cuDNN sees as `dims` and `strides`."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    dims: tuple[int, ...]
    strides: tuple[int, ...]
    start: int = 0
    """The element of the array at which the view begins."""
    ragged: str | None = None
    """An int64 operand that says, in elements, where each entry of the first dimension begins."""

    @classmethod
    def view(
        cls, name: str, dtype: str, shape: Sequence[int], axes: Sequence[int] | None = None
    ) -> "Tensor":
        """Shows the array's axes to cuDNN in the order `axes`, with no copy."""
        order = range(len(shape)) if axes is None else axes
        dims = tuple(shape[axis] for axis in order)
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in order)
        return cls(name, dtype, tuple(shape), dims, strides)

    def repeated(self, axis: int, size: int) -> "Tensor":
        """Stretches a dimension of 1 to `size` by a stride of 0, with no copy."""
        if self.dims[axis] == size:
            return self
        dims, strides = list(self.dims), list(self.strides)
        dims[axis], strides[axis] = size, 0
        return replace(self, dims=tuple(dims), strides=tuple(strides))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * _ELEMENT_BYTES[self.dtype]

    @property
    def array_type(self) -> tuple[tuple[int, ...], str]:
        """The shape and dtype of the buffer. JAX has no int64 by default, so that is two words."""
        return ((*self.shape, 2), "uint32") if self.dtype == "int64" else (self.shape, self.dtype)

    def describe(self) -> dict[str, Any]:
        optional = {"start": self.start, "ragged": self.ragged}
        described = {
            "name": self.name,
            "dtype": self.dtype,
            "dims": self.dims,
            "strides": self.strides,
        }
        return described | {field: value for field, value in optional.items() if value}


@dataclass(frozen=True)
class Node:
    """One cuDNN operation. `inputs` and `outputs` map its ports to the names of tensors."""

    kind: str
    inputs: Mapping[str, str]
    outputs: Mapping[str, str]
    attributes: Mapping[str, Attribute]
    bodies: tuple["Body", ...] = ()


@dataclass(frozen=True)
class Body:
    """A function that a node applies to one of its inner values. Its tensors have no memory.

    It may read the step's operands, and the tensors of the node's earlier bodies.
    """

    name: str
    input: str
    nodes: tuple[Node, ...]
    output: str


@dataclass(frozen=True)
class Step:
    operands: tuple[Tensor, ...]
    results: tuple[Tensor, ...]
    nodes: tuple[Node, ...]
    constants: tuple[tuple[Tensor, int], ...] = ()
    """int32 tensors that the plan owns, each filled with one value."""
    zeroed: frozenset[str] = frozenset()
    """Results that are cleared before each launch, since the graph writes only part of them."""

    def to_json(self) -> str:
        """The description that a compiled program carries. Equal steps give equal text."""
        tensors = (*self.operands, *self.results, *(tensor for tensor, _ in self.constants))
        description = {
            "format": FORMAT,
            "operands": [{"name": t.name, "bytes": t.nbytes} for t in self.operands],
            "results": [
                {"name": t.name, "bytes": t.nbytes, "zeroed": t.name in self.zeroed}
                for t in self.results
            ],
            "constants": [
                {"name": t.name, "count": math.prod(t.shape), "value": value}
                for t, value in self.constants
            ],
            "tensors": [tensor.describe() for tensor in tensors],
            "nodes": self.nodes,
        }
        return json.dumps(
            description, separators=(",", ":"), sort_keys=True, allow_nan=False, default=vars
        )
