"""A step: one cuDNN graph and the buffers it works on, as plain data. `cc/step.cc` reads it."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

FORMAT = 1

_ELEMENT_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4, "int32": 4}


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


@dataclass(frozen=True)
class Node:
    """One cuDNN operation. `inputs` and `outputs` map its ports to the names of tensors."""

    kind: str
    inputs: Mapping[str, str]
    outputs: Mapping[str, str]
    attributes: Mapping[str, bool | int | float]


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
            "tensors": [
                {"name": t.name, "dtype": t.dtype, "dims": t.dims, "strides": t.strides}
                for t in tensors
            ],
            "nodes": [vars(node) for node in self.nodes],
        }
        return json.dumps(description, separators=(",", ":"), sort_keys=True, allow_nan=False)
