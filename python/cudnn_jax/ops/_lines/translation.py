"""From a `Program` to lines.

A small array in a program is a NumPy array of register numbers. One in memory is a `View` until its
elements are needed.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from cudnn_jax._runtime.step import Unsupported
from cudnn_jax.graph._program import Constant, Instruction, Program
from cudnn_jax.ops._lines.registers import INT, Registers

_LARGEST_ARRAY = 64
_REDUCTIONS = {"sum": "add", "prod": "mul", "max": "max", "min": "min", "and": "and", "or": "or"}


@dataclasses.dataclass(frozen=True)
class View:
    address: int
    """The register that says where it begins."""
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    read: Callable[[int], int]

    def without(self, axes: Sequence[int]) -> "View":
        shape, strides = (tuple(np.delete(x, axes).tolist()) for x in (self.shape, self.strides))
        return dataclasses.replace(self, shape=shape, strides=strides)


class Translator:
    def __init__(self, registers: Registers) -> None:
        self.registers = registers

    def run(self, program: Program, inputs: Sequence[Any]) -> int:
        """The register of the program's one result."""
        values = dict(enumerate(inputs))

        def read(atom: Any) -> Any:
            if not isinstance(atom, Constant):
                return values[atom]
            _require_small(atom.shape)
            constant = functools.partial(self.registers.constant, dtype=atom.dtype.name)
            return np.vectorize(constant, [int])(atom.value.astype(object))

        needed = program.needed()
        for each in program.instructions:
            if not needed.isdisjoint(each.outputs):
                operands, types = list(map(read, each.inputs)), program.types_of(each)
                values[each.outputs[0]] = self._instruction(each, operands, types)
        return int(self._elements(read(program.outputs[0])))

    def _instruction(self, instruction: Instruction, xs: list[Any], types: Sequence[Any]) -> Any:
        name, params = instruction.primitive.name, dict(instruction.params)
        dtypes, shape, x = [t.dtype.name for t in types], types[-1].shape, xs[0] if xs else None
        match name:
            case "stop_gradient":
                return x
            case "squeeze" if isinstance(x, View):
                return x.without(params["dimensions"])
            case "broadcast_in_dim" if not types[0].shape and math.prod(shape) > _LARGEST_ARRAY:
                # Such as the tangent of a term that is not learnt.
                number, origin = int(self._elements(x)), self.registers.constant(0, INT)
                return View(origin, shape, (0,) * len(shape), lambda _: number)
            case "dynamic_slice":
                starts = dict(enumerate(int(self._elements(start)) for start in xs[1:]))
                return self._slice(x, starts, dtypes[-2], shape)
            case "gather":
                return self._gather(x, self._elements(xs[1]), dtypes, shape, params)
        _require_small(shape)
        xs = [self._elements(each) for each in xs]
        match name:
            case "squeeze" | "reshape" if name == "squeeze" or params["dimensions"] is None:
                return xs[0].reshape(shape)
            case "broadcast_in_dim":
                added = sorted({*range(len(shape))} - {*params["broadcast_dimensions"]})
                return np.broadcast_to(np.expand_dims(xs[0], tuple(added)), shape)
            case "concatenate":
                return np.concatenate(xs, params["dimension"])
            case "stack":
                return np.stack(xs, params["axis"])
            case "slice":
                steps = params["strides"] or [1] * len(shape)
                return xs[0][*map(slice, params["start_indices"], params["limit_indices"], steps)]
            case "iota":
                constant = functools.partial(self.registers.constant, dtype=dtypes[0])
                return np.vectorize(constant, [int])(np.indices(shape)[params["dimension"]])
            case _ if name.removeprefix("reduce_") in _REDUCTIONS and "axes" in params:
                combine = functools.partial(self.registers.apply, _REDUCTIONS[name[7:]], dtypes[0])
                rows = np.moveaxis(xs[0], params["axes"], range(len(params["axes"])))
                return functools.reduce(np.vectorize(combine, [int]), rows.reshape(-1, *shape))
        if len(instruction.outputs) > 1 or not xs:
            raise Unsupported(f"it has no instruction for {name}")
        self.registers.require(name)
        apply = functools.partial(self.registers.instruction, name, params, dtypes)
        return np.vectorize(apply, [int])(*xs)

    def _elements(self, x: Any) -> np.ndarray:
        if not isinstance(x, View):
            return np.asarray(x)
        _require_small(x.shape)
        found = np.empty(x.shape, int)
        for index in np.ndindex(x.shape):
            offset = self.registers.constant(int(np.dot(index, x.strides)), INT)
            found[index] = x.read(self.registers.offset(x.address, offset, 1))
        return found

    def _slice(self, x: Any, starts: Mapping[int, int], dtype: str, sizes: Sequence[int]) -> View:
        """Starts are clamped, as in XLA, so nothing is read outside the array."""
        if not isinstance(x, View):
            raise Unsupported("it indexes only arrays that the function closes over")
        address = x.address
        for axis, start in starts.items():
            start = self.registers.clamped(start, dtype, x.shape[axis] - sizes[axis])
            address = self.registers.offset(address, start, x.strides[axis])
        return dataclasses.replace(x, address=address, shape=tuple(sizes))

    def _gather(
        self, x: Any, indices: np.ndarray, dtypes: Sequence[str], shape: Any, params: Any
    ) -> Any:
        numbers, sizes, registers = (
            params["dimension_numbers"],
            params["slice_sizes"],
            self.registers,
        )
        if numbers.operand_batching_dims:
            raise Unsupported("it has no instruction for a batched gather")

        def one(index: np.ndarray) -> Any:
            starts = dict(zip(numbers.start_index_map, index.tolist(), strict=True))
            view = self._slice(x, starts, dtypes[1], sizes).without(numbers.collapsed_slice_dims)
            if params["mode"] != jax.lax.GatherScatterMode.FILL_OR_DROP:
                return view
            found, fill = self._elements(view), registers.constant(params["fill_value"], dtypes[0])
            for axis, start in starts.items():
                is_inside = registers.is_within(start, dtypes[1], x.shape[axis] - sizes[axis])
                found = np.vectorize(registers.select, [int])(is_inside, fill, found)
            return found

        if indices.ndim == 1:
            return one(indices)
        _require_small(shape)
        rows = np.stack([self._elements(one(i)) for i in indices.reshape(-1, indices.shape[-1])])
        rows = rows.reshape(indices.shape[:-1] + rows.shape[1:])
        return np.moveaxis(rows, range(indices.ndim - 1, rows.ndim), numbers.offset_dims)


def _require_small(shape: Sequence[int]) -> None:
    if not 0 < math.prod(shape) <= _LARGEST_ARRAY:
        raise Unsupported(
            f"for each number it computes with arrays of 1 to {_LARGEST_ARRAY} numbers, "
            f"not of shape {tuple(shape)}"
        )
