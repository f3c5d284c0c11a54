"""A step: a cuDNN graph or a kernel, and its buffers, as plain data. `cc/step.cc` reads it."""

import hashlib
import json
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

FORMAT = 3
FLOATS = ("bfloat16", "float16", "float32")
FP8 = ("float8_e4m3fn", "float8_e5m2")

_ELEMENT_BYTES = {
    "bool": 1,
    "int8": 1,
    "float8_e4m3fn": 1,
    "float8_e5m2": 1,
    "bfloat16": 2,
    "float16": 2,
    "float32": 4,
    "int32": 4,
    "int64": 8,
}


Attribute = bool | int | float | str | tuple[int, ...]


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
            "dtype": "int8" if self.dtype == "bool" else self.dtype,
            "dims": self.dims,
            "strides": self.strides,
        }
        return described | {name: value for name, value in optional.items() if value}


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
class Kernel:
    """A launch of a Triton function, which is named so that only its users import Triton."""

    function: str
    """As "module:name". It gets the step's tensors by their names, and None for absent ones."""
    constants: Mapping[str, Hashable]
    """Each has a `repr` that tells it from any other, in every process."""
    grid: tuple[int, int, int]
    warps: int = 4
    compiled: Mapping[str, Any] | None = field(default=None, repr=False)
    """The binary for one GPU, and what it needs at launch."""

    @property
    def configuration(self) -> str:
        """Names it among a step's alternatives."""
        return digest(repr((sorted(self.constants.items()), self.grid, self.warps)))


@dataclass(frozen=True)
class Step:
    operands: tuple[Tensor, ...]
    results: tuple[Tensor, ...]
    nodes: tuple[Node, ...] = ()
    constants: tuple[tuple[Tensor, int], ...] = ()
    """int32 tensors that the plan owns, each filled with one value."""
    zeroed: frozenset[str] = frozenset()
    """Results that are cleared before each launch, since the graph writes only part of them."""
    virtuals: tuple[Tensor, ...] = ()
    """Values that pass between nodes. Those of pointwise nodes need not be listed."""
    excluded: tuple[str, ...] = ()
    """Engines that may not run it: "tensor_cores", "nondeterministic" or "low_precision" ones."""
    family: str = ""
    kernel: Kernel | None = None
    """Runs in place of nodes."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """Results that are written in place, and the operand whose buffer each takes."""
    alternatives: tuple["Step", ...] = field(default=(), repr=False)
    """Other configurations of the kernel, for a timing to choose from. They read the same."""

    @property
    def alias_places(self) -> dict[int, int]:
        """`aliases`, by the places of the results and the operands."""
        operands, results = ([t.name for t in each] for each in (self.operands, self.results))
        return {results.index(new): operands.index(old) for new, old in self.aliases.items()}

    def for_any_shape(self) -> "Step":
        """A step whose compiled kernel also serves those that differ from it only in size."""

        def outline(t: Tensor) -> Any:
            order = sorted(
                range(len(t.dims)), key=lambda axis: (t.strides[axis], t.dims[axis] == 1)
            )
            alignment = math.gcd(t.dims[order[0]], 16)
            return t.name, t.dtype, order, [size == 1 for size in t.dims], alignment

        tensors = [outline(t) for t in (*self.operands, *self.results)]
        return replace(self, family=digest(repr((tensors, self.nodes, self.excluded))))

    @property
    def identity(self) -> str:
        """Names the step in tuning files, so it outlasts changes of the format."""
        if self.kernel:
            tensors = [(t.name, t.dtype, t.shape) for t in self.operands]
            name = self.kernel.function.rpartition(":")[2]
            return digest(repr((name, tensors, [t.name for t in self.results])))
        return digest(self.to_json(version=0))

    def to_json(self, version: int = FORMAT) -> str:
        """The description that a compiled program carries. Equal steps give equal text."""
        tensors = (*self.operands, *self.results, *(tensor for tensor, _ in self.constants))
        description = {
            "format": version,
            "operands": [{"name": t.name, "bytes": t.nbytes} for t in self.operands],
            "results": [
                {"name": t.name, "bytes": t.nbytes, "zeroed": t.name in self.zeroed}
                | ({"alias": self.alias_places[place]} if place in self.alias_places else {})
                for place, t in enumerate(self.results)
            ],
            "constants": [
                {"name": t.name, "count": math.prod(t.shape), "value": value}
                for t, value in self.constants
            ],
            "tensors": [tensor.describe() for tensor in tensors],
            "nodes": self.nodes,
        }
        optional = {
            "virtuals": [tensor.describe() for tensor in self.virtuals],
            "excluded": self.excluded,
            "family": self.family,
            "kernel": self.kernel and self.kernel.compiled,
        }
        description |= {name: value for name, value in optional.items() if value}
        return json.dumps(
            description, separators=(",", ":"), sort_keys=True, allow_nan=False, default=vars
        )


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]
