"""Carries out a program on values, which collects its launches."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from cudnn_jax._runtime.step import FP8, Unsupported
from cudnn_jax.graph import _jaxprs
from cudnn_jax.graph._program import Constant, Program
from cudnn_jax.ops._variants.glue import values, views
from cudnn_jax.ops._variants.glue.launches import MOST_BUFFERS, Launches, fits
from cudnn_jax.ops._variants.glue.rewrites import REWRITES, rounded_to_fp8
from cudnn_jax.ops._variants.glue.values import Reader, Value

_REDUCTIONS = {"sum": "add", "max": "max", "min": "min", "or": "max", "and": "min"}
_WORDS = {"float32", "int32", "uint32"}
_MOST_TURNS = 4096
_CHEAP_TERMS, _REPEATS, _SMALL = 8, 16, 2**16


def program_of(traced: Any) -> Program:
    """Of a jaxpr. Its custom derivatives have been applied, or are not needed."""
    closed = _jaxprs.Closed.of(traced)
    flat = _jaxprs.retrace(closed, _jaxprs.flatten(closed))
    if any(each.primitive.name == "cond" for each in flat.jaxpr.eqns):  # All branches would run.
        raise Unsupported("it branches on data")
    return Program.from_jaxpr(flat)


def types_of(xs: Sequence[Value]) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in xs]


class Evaluator(Launches):
    """Its methods raise `Unsupported`."""

    def trace(self, function: Callable[..., Any], xs: Sequence[Value]) -> list[Value]:
        return self.run(program_of(jax.make_jaxpr(function)(*types_of(xs))), xs)

    def run(self, program: Program, inputs: Sequence[Value]) -> list[Value]:
        known, needed = dict(enumerate(inputs)), program.needed()

        def read(atom: Any) -> Value:
            is_constant = isinstance(atom, Constant)
            return values.constant(atom.value) if is_constant else self.latest(known[atom])

        for each in program.instructions:
            if not needed.isdisjoint(each.outputs):
                types = [program.types[x] for x in each.outputs]
                params = dict(each.params) | {"are_read": [x in needed for x in each.outputs]}
                found = self.apply(each.primitive.name, params, list(map(read, each.inputs)), types)
                known |= zip(each.outputs, found, strict=True)
        return list(map(read, program.outputs))

    def apply(
        self, name: str, params: Mapping[str, Any], xs: Sequence[Value], types: Sequence[Any]
    ) -> Sequence[Any]:
        """`params` also say which of the results `are_read`. Any other may be None."""
        out = types[0]
        if not any(t.size for t in types):
            return [values.filled(t.shape, t.dtype.name, 0) for t in types]
        if name in REWRITES:
            own = {key: value for key, value in params.items() if key != "are_read"}
            return self.trace(functools.partial(REWRITES[name], **own), xs)
        match name:
            case "scan":
                return self._scan(params, xs, types)
            case "sort":
                return self.sort(xs, params)
            case "bitcast_convert_type" if not {xs[0].dtype, out.dtype.name} <= _WORDS:
                return [values.stored(out.shape, out.dtype.name, self.in_memory(xs)[0].place)]
            case "convert_element_type" if out.dtype.name in FP8 and out.dtype != xs[0].dtype:
                (rounded,) = self.trace(functools.partial(rounded_to_fp8, dtype=out.dtype), xs)
                return [dataclasses.replace(rounded, dtype=out.dtype.name)]
            case "scatter" | "scatter-add" | "scatter-max" | "scatter-min":
                return [self._scatter(params, self._fitted(xs), name.partition("-")[2] or "set")]
            case "dynamic_update_slice":
                x, update, *starts = self._fitted(xs)
                at = views.window_at(x, starts, update.shape)
                return [self.scatter(x, update, starts, lambda r, i: (at(r, i), r.both([])))]
            case "concatenate" if len(xs) > MOST_BUFFERS:
                return self.trace(functools.partial(_in_halves, params["dimension"]), xs)
            case "dot_general" | "conv_general_dilated" | "gather" if not xs[0].size * xs[1].size:
                return [values.filled(out.shape, out.dtype.name, params.get("fill_value") or 0)]
            case "broadcast_in_dim" if out.size >= max(_REPEATS * xs[0].size, _SMALL):
                xs = self.in_memory(xs) if len(xs[0].terms) > _CHEAP_TERMS else xs
        kind = name.removeprefix("reduce_")
        if kind in _REDUCTIONS and "axes" in params:
            if kind in ("and", "or") and out.dtype != bool:
                raise Unsupported(f"it has no {name} of integers")
            return [self.reduce(_REDUCTIONS[kind], xs[0], params["axes"], out.dtype.name)]
        if len(types) > 1:
            raise Unsupported(f"it has no instruction for {name}")
        found = views.apply(name, params, xs, out)
        return [found if fits(found) else views.apply(name, params, self._stored(xs), out)]

    def _stored(self, xs: Sequence[Value]) -> list[Value]:
        """But for those that cost no more than a load."""
        self.in_memory([x for x in xs if len(x.terms) > 2 or len(x.buffers) > 1])
        return list(map(self.latest, xs))

    def _fitted(self, xs: Sequence[Value]) -> Sequence[Value]:
        return xs if fits(*xs) else self._stored(xs)

    def _scatter(self, params: Mapping[str, Any], xs: Sequence[Value], kind: str) -> Value:
        (x, indices, updates), dims = xs, params["dimension_numbers"]
        windows = views.Windows(
            *(x, indices, updates.shape, dims.update_window_dims, dims.inserted_window_dims),
            dims.scatter_dims_to_operand_dims,
            dict(zip(dims.operand_batching_dims, dims.scatter_indices_batching_dims, strict=True)),
        )

        def locate(reader: Reader, index: int) -> tuple[int, int]:
            address, is_inside = windows.locate(reader, index)
            clips = params["mode"] == jax.lax.GatherScatterMode.CLIP
            return address, reader.both([]) if clips else is_inside

        return self.scatter(x, updates, [indices], locate, kind, params["unique_indices"])

    def _scan(self, params: Mapping[str, Any], xs: Sequence[Value], types: Any) -> list[Value]:
        """Unrolled. What it carries is stored, so that every turn has the same kernels."""
        body, length = program_of(params["jaxpr"]), params["length"]
        if length > _MOST_TURNS:
            raise Unsupported(f"it has a loop of over {_MOST_TURNS} turns")
        first, count = _jaxprs.scan_arity(_jaxprs.Closed.of(params["jaxpr"]), xs, types)
        fixed, carried = xs[:first], xs[first : first + count]
        stacks, rows = self.in_memory(xs[first + count :]), []
        for turn in range(length)[:: -1 if params["reverse"] else 1]:
            slices = [
                views.view(
                    x, x.shape[1:], values.strides_of(x.shape)[1:], turn * math.prod(x.shape[1:])
                )
                for x in stacks
            ]
            found = self.run(body, [*fixed, *self.in_memory([*carried, *slices])])
            carried = found[:count]
            rows.append(found[count:])
        columns = zip(*rows[:: -1 if params["reverse"] else 1], strict=True)
        stacked = (
            self.apply("stack", {"axis": 0}, column, [t])[0]
            for column, t in zip(columns, types[count:], strict=True)
        )
        return [*carried, *stacked]


def _in_halves(axis: int, *xs: jax.Array) -> jax.Array:
    halves = xs[: len(xs) // 2], xs[len(xs) // 2 :]
    return jnp.concatenate([jax.lax.concatenate(half, axis) for half in halves], axis)
