"""From softcap, ALiBi and `score_mod` to a `Score`, and their arrays to one buffer of words.

A small array in a program is a NumPy array of register numbers. A term is a `_View` of the buffer
until its elements are needed.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cudnn_jax._primitive.declaration import Arrays
from cudnn_jax._runtime.step import Unsupported
from cudnn_jax.graph._program import Constant, Instruction, Program
from cudnn_jax.ops._sdpa import scores
from cudnn_jax.ops._sdpa.options import Options
from cudnn_jax.ops._sdpa.triton.problem import Score
from cudnn_jax.ops._sdpa.triton.registers import INT, Registers, carrier

_LARGEST_ARRAY = 64
_SCORE, _QUERY, _KEY, _BATCH, _HEAD = range(len(Score.INPUTS))
_REDUCTIONS = {"sum": "add", "prod": "mul", "max": "max", "min": "min", "and": "and", "or": "or"}


def pack(terms: Arrays) -> jax.Array:
    words = (
        x.astype(jnp.float32).view(jnp.int32) if _is_float(x) else x.astype(jnp.int32)
        for x in terms.values()
    )
    return jnp.concatenate([x.ravel() for x in words])


def unpack(words: jax.Array, terms: Arrays) -> Arrays:
    parts = jnp.split(words, _offsets(terms)[1:-1])
    return {
        name: part.reshape(x.shape) for (name, x), part in zip(terms.items(), parts, strict=True)
    }


def translate(
    arrays: Arrays, options: Options, learnt: Sequence[str], is_backward: bool
) -> Score | None:
    """`learnt` names the terms that need a gradient. Raises `Unsupported`."""
    if options.softcap is None and not scores.uses_positions(arrays, options):
        return None
    try:
        return _translate(arrays, options, learnt, is_backward)
    except Unsupported as reason:
        raise Unsupported(f"score_mod is beyond its kernel: {reason}") from None


def _translate(arrays: Arrays, options: Options, learnt: Sequence[str], is_backward: bool) -> Score:
    terms = scores.operands(arrays, options)

    def modify(score: Any, query: Any, key: Any, *values: Any) -> jax.Array:
        return scores.modify(score, query, key, dict(zip(terms, values, strict=True)), options)

    def change(*arguments: Any) -> jax.Array:
        given = dict(zip(terms, arguments[3:], strict=False))

        def of_learnt(*moving: Any) -> jax.Array:
            values = given | dict(zip(learnt, moving, strict=True))
            return modify(*arguments[:3], *values.values())

        return jax.jvp(of_learnt, tuple(given[n] for n in learnt), arguments[3 + len(terms) :])[1]

    registers = Registers()
    batch, _, heads, _ = arrays["query"].shape
    views = _views(registers, terms, batch, heads)
    types = {name: jax.ShapeDtypeStruct(x.shape[2:], x.dtype) for name, x in terms.items()}
    examples = [jax.ShapeDtypeStruct((), dtype) for dtype in ("float32", "int32", "int32")]
    examples += types.values()
    inputs = [*map(np.array, (_SCORE, _QUERY, _KEY)), *views.values()]

    def run(program: Program, *tangents: _View) -> int:
        return _Translator(registers).run(program, [*inputs, *tangents])

    value = run(Program.trace(modify, *examples))
    slope = run(Program.trace(jax.grad(modify), *examples)) if is_backward else value

    # The change is linear in the tangents, so a 1 at one address and 0 elsewhere is a derivative.
    addresses: dict[int, None] = {}

    def derivative(by: int | None) -> int:
        def unit(address: int) -> int:
            addresses[address] = None
            return registers.constant(float(address == by), "float32")

        return run(linear, *(dataclasses.replace(views[name], read=unit) for name in learnt))

    if learnt:
        linear = Program.trace(change, *examples, *(types[name] for name in learnt))
        derivative(None)
    derivatives = tuple(map(derivative, list(addresses)))
    return registers.finish(
        value, slope, tuple(addresses), derivatives, _offsets(terms)[-1], bool(options.score_mod)
    )


def _is_float(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def _offsets(terms: Arrays) -> list[int]:
    return list(itertools.accumulate((x.size for x in terms.values()), initial=0))


@dataclasses.dataclass(frozen=True)
class _View:
    address: int
    """The register that says where it begins."""
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    read: Callable[[int], int]

    def without(self, axes: Sequence[int]) -> "_View":
        shape, strides = (tuple(np.delete(x, axes).tolist()) for x in (self.shape, self.strides))
        return dataclasses.replace(self, shape=shape, strides=strides)


def _views(registers: Registers, terms: Arrays, batch: int, heads: int) -> dict[str, _View]:
    offsets, views = _offsets(terms), {}
    if offsets[-1] >= 2**31:
        raise Unsupported("it reads arrays of fewer than 2**31 numbers in all")
    for (name, x), offset in zip(terms.items(), offsets, strict=False):
        if carrier(x.dtype.name) and x.dtype.itemsize > 4:
            raise Unsupported(f"it reads no arrays of {x.dtype}")
        strides = [math.prod(x.shape[axis + 1 :]) for axis in range(x.ndim)]
        address = registers.constant(offset, INT)
        axes = zip((_BATCH, _HEAD), (batch, heads), x.shape, strides, strict=False)
        for index, full, size, stride in axes:
            if size > 1:
                index = registers.apply("div", INT, index, registers.constant(full // size, INT))
                address = registers.offset(address, index, stride)
        read = functools.partial(registers.read, dtype=x.dtype.name)
        views[name] = _View(address, x.shape[2:], tuple(strides[2:]), read)
    return views


class _Translator:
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
            case "squeeze" if isinstance(x, _View):
                return x.without(params["dimensions"])
            case "broadcast_in_dim" if not types[0].shape and math.prod(shape) > _LARGEST_ARRAY:
                # Such as the tangent of a term that is not learnt.
                number, origin = int(self._elements(x)), self.registers.constant(0, INT)
                return _View(origin, shape, (0,) * len(shape), lambda _: number)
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
        if not isinstance(x, _View):
            return np.asarray(x)
        _require_small(x.shape)
        found = np.empty(x.shape, int)
        for index in np.ndindex(x.shape):
            offset = self.registers.constant(int(np.dot(index, x.strides)), INT)
            found[index] = x.read(self.registers.offset(x.address, offset, 1))
        return found

    def _slice(self, x: Any, starts: Mapping[int, int], dtype: str, sizes: Sequence[int]) -> _View:
        """Starts are clamped, as in XLA, so nothing is read outside the array."""
        if not isinstance(x, _View):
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
            f"for each score it computes with arrays of 1 to {_LARGEST_ARRAY} numbers, "
            f"not of shape {tuple(shape)}"
        )
