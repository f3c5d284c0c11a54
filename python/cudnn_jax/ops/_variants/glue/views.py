"""Primitives that only compute or pick elements, and so launch nothing."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from cudnn_jax._runtime.sequence import ALIGNMENT, Place
from cudnn_jax._runtime.step import FP8, Unsupported
from cudnn_jax.ops._lines.registers import Registers, carrier
from cudnn_jax.ops._variants.glue import values
from cudnn_jax.ops._variants.glue.values import Reader, Value, computed_as, derived, strides_of

_NEUTRAL = {"add": 0, "add_any": 0, "mul": 1}


def apply(name: str, params: Mapping[str, Any], xs: Sequence[Value], out: Any) -> Value:
    """`out` has the result's shape and dtype. Raises `Unsupported`."""
    shape, dtype = out.shape, out.dtype.name
    x: Any = xs[0] if xs else None
    own = strides_of(x.shape) if xs else []
    match name:
        case "stop_gradient" | "squeeze":
            return x.reshaped(shape)
        case "reshape":
            return transposed(x, params["dimensions"] or range(len(own))).reshaped(shape)
        case "transpose":
            return transposed(x, params["permutation"])
        case "broadcast_in_dim":
            return broadcast(x, shape, params["broadcast_dimensions"])
        case "slice":
            strides = np.multiply(own, params["strides"] or 1).tolist()
            return view(x, shape, strides, int(np.dot(params["start_indices"], own)))
        case "rev":
            axes = params["dimensions"]
            strides = [-stride if axis in axes else stride for axis, stride in enumerate(own)]
            return view(x, shape, strides, sum((shape[axis] - 1) * own[axis] for axis in axes))
        case "iota":
            return _iota(shape, dtype, params["dimension"])
        case "bitcast_convert_type":
            return derived(shape, dtype, lambda r, i: r.bitcast(r.element(x, i), dtype), same=xs)
        case "empty":
            return values.stored(shape, dtype)
        case "concatenate":
            return _concatenate(xs, shape, params["dimension"])
        case "pad":
            return _pad(x, xs[1], shape, params["padding_config"])
        case "dynamic_slice":
            return _dynamic_slice(x, xs[1:], shape)
        case "gather":
            return _gather(x, xs[1], shape, params)
    Registers(0).require(name)
    return elementwise(name, params, [broadcast(each, shape) for each in xs], shape, dtype)


def view(x: Value, shape: Sequence[int], strides: Sequence[int], start: int = 0) -> Value:
    if x.number is not None:
        return x.reshaped(shape)
    if [stride for _, stride in values.merged(shape, strides)] in ([], [1]):
        if math.prod(shape) == x.size:
            return x.reshaped(shape)
        offset = start * (x.nbytes // x.size)
        if x.place and not offset % ALIGNMENT:
            return values.stored(shape, x.dtype, Place(x.place.buffer, x.place.offset + offset))

    def at(reader: Reader, index: int) -> int:
        return reader.element(x, reader.in_view(index, shape, strides, start))

    return derived(shape, x.dtype, at, moved=[x])


def transposed(x: Value, order: Sequence[int]) -> Value:
    strides = strides_of(x.shape)
    return view(x, [x.shape[axis] for axis in order], [strides[axis] for axis in order])


def broadcast(x: Value, shape: Sequence[int], axes: Sequence[int] | None = None) -> Value:
    strides = [0] * len(shape)
    for own, (size, stride) in enumerate(zip(x.shape, strides_of(x.shape), strict=True)):
        strides[own if axes is None else axes[own]] = 0 if size == 1 else stride
    return view(x, shape, strides)


def elementwise(
    name: str, params: Mapping[str, Any], xs: Sequence[Value], shape: Sequence[int], dtype: str
) -> Value:
    if name == "convert_element_type" and xs[0].dtype == dtype:
        return xs[0]
    if name == "convert_element_type" and xs[0].number in (0, 1):
        return values.filled(shape, dtype, xs[0].number)
    for x, other in itertools.permutations(xs, 2) if name in _NEUTRAL else ():
        if other.number == _NEUTRAL[name]:
            return x
    if dtype in FP8 and name != "select_n":
        raise Unsupported(f"it does not compute in {dtype}")
    dtypes = [computed_as(each) for each in (*(x.dtype for x in xs), dtype)]
    for each in dtypes:
        carrier(each)

    def at(reader: Reader, index: int) -> int:
        return reader.instruction(name, params, dtypes, *(reader.element(x, index) for x in xs))

    return derived(shape, dtype, at, same=xs)


@dataclasses.dataclass(frozen=True)
class Windows:
    """How a gather or a scatter pairs the elements of an array with those of its `operand`."""

    operand: Value
    indices: Value
    shape: Sequence[int]
    window_axes: Sequence[int]
    """Of that array. The others are those of `indices`, but for its last."""
    dropped_axes: Sequence[int]
    """Of `operand`, along which a window has one element."""
    indexed_axes: Sequence[int]
    batch_axes: Mapping[int, int]
    """From those of `operand` to those of `indices`."""

    def locate(self, reader: Reader, index: int) -> tuple[int, int]:
        """The index in `operand`, with the window moved inside it, and whether it was inside."""
        digits, strides = reader.digits(index, self.shape), strides_of(self.operand.shape)
        outer = [digit for axis, digit in enumerate(digits) if axis not in self.window_axes]
        spanned = [
            a for a in range(len(strides)) if a not in (*self.dropped_axes, *self.batch_axes)
        ]
        windows = dict(zip(spanned, self.window_axes, strict=True))
        terms = [(digits[own], strides[axis]) for axis, own in windows.items()]
        terms += [(outer[own], strides[axis]) for axis, own in self.batch_axes.items()]
        row, conditions = list(zip(outer, strides_of(self.indices.shape), strict=False)), []
        for column, axis in enumerate(self.indexed_axes):
            room = self.operand.shape[axis] - (self.shape[windows[axis]] if axis in windows else 1)
            start = reader.element(self.indices, reader.total(column, row))
            start, was_inside = reader.clipped(start, room, self.indices.dtype)
            terms.append((start, strides[axis]))
            conditions.append(was_inside)
        return reader.total(0, terms), reader.both(conditions)


def window_at(x: Value, starts: Sequence[Value], shape: Sequence[int]) -> Callable[..., int]:
    """From an index in a dynamic slice to that in `x`."""

    def locate(reader: Reader, index: int) -> int:
        strides = strides_of(x.shape)
        terms = [(reader.in_view(index, shape, strides), 1)]
        for start, full, size, stride in zip(starts, x.shape, shape, strides, strict=True):
            first = reader.element(start, reader.index(0))
            terms += [(reader.clipped(first, full - size, start.dtype)[0], stride)] * (full > size)
        return reader.total(0, terms)

    return locate


def in_order(x: Value, places: Value) -> Value:
    """Each row of `x`, as its row of `places` orders it."""

    def at(reader: Reader, index: int) -> int:
        row, _ = reader.digits(index, [x.size // x.shape[-1], x.shape[-1]])
        place = reader.convert(reader.element(places, index), places.dtype, reader.index_type)
        return reader.element(x, reader.total(0, [(row, x.shape[-1]), (place, 1)]))

    return derived(x.shape, x.dtype, at, same=[places], moved=[x])


def _dynamic_slice(x: Value, starts: Sequence[Value], shape: Sequence[int]) -> Value:
    locate = window_at(x, starts, shape)
    return derived(
        shape, x.dtype, lambda reader, i: reader.element(x, locate(reader, i)), moved=[x, *starts]
    )


def _gather(x: Value, indices: Value, shape: Sequence[int], params: Mapping[str, Any]) -> Value:
    dims = params["dimension_numbers"]
    batch = dict(zip(dims.operand_batching_dims, dims.start_indices_batching_dims, strict=True))
    windows = Windows(
        x, indices, shape, dims.offset_dims, dims.collapsed_slice_dims, dims.start_index_map, batch
    )

    def at(reader: Reader, index: int) -> int:
        address, is_inside = windows.locate(reader, index)
        found = reader.element(x, address)
        if params["mode"] != jax.lax.GatherScatterMode.FILL_OR_DROP:
            return found
        fill = reader.constant(params["fill_value"], computed_as(x.dtype))
        return reader.select(is_inside, fill, found)

    return derived(shape, x.dtype, at, moved=[x, *[indices] * indices.shape[-1]])


def _iota(shape: Sequence[int], dtype: str, axis: int) -> Value:
    def at(reader: Reader, index: int) -> int:
        return reader.convert(reader.digits(index, shape)[axis], reader.index_type, dtype)

    return derived(shape, dtype, at)


def _concatenate(xs: Sequence[Value], shape: Sequence[int], axis: int) -> Value:
    parts, rows = [x for x in xs if x.size], math.prod(shape[:axis])
    if len(parts) == 1:
        return parts[0]

    def at(reader: Reader, index: int) -> int:
        (row, column), start, found = reader.digits(index, [rows, math.prod(shape[axis:])]), 0, 0
        for x in parts:
            width = x.size // rows
            own, is_own = reader.clipped(reader.plus(column, -start), width - 1)
            element = reader.element(x, reader.total(0, [(row, width), (own, 1)]))
            found, start = (
                reader.select(is_own, found, element) if start else element,
                start + width,
            )
        return found

    return derived(shape, xs[0].dtype, at, moved=parts)


def _pad(x: Value, fill: Value, shape: Sequence[int], widths: Sequence[Any]) -> Value:
    if not x.size:
        return broadcast(fill, shape)
    if not np.any(widths):
        return x

    def at(reader: Reader, index: int) -> int:
        terms, conditions = [], []
        axes = zip(reader.digits(index, shape), x.shape, strides_of(x.shape), widths, strict=True)
        for digit, size, stride, (low, high, between) in axes:
            if low or high or between:
                digit, is_inside = reader.clipped(
                    reader.plus(digit, -low), (size - 1) * (between + 1)
                )
                digit, rest = reader.digits(digit, [size, between + 1])
                conditions += [is_inside, reader.on_indices("eq", rest, reader.index(0))]
            terms.append((digit, stride))
        inner = reader.element(x, reader.total(0, terms))
        return reader.select(reader.both(conditions), reader.element(fill, reader.index(0)), inner)

    return derived(shape, x.dtype, at, moved=[x, fill])
