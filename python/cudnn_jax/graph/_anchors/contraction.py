"""`lax.dot_general`, with the transposes around it, as cuDNN's matmul."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from cudnn_jax._primitive.precision import Frozen
from cudnn_jax._runtime.step import FP8, Unsupported
from cudnn_jax.graph._anchors import base
from cudnn_jax.graph._anchors.base import Dims, Frame, Head, Port


def read(equation: Any) -> "Contraction":
    (lhs_summed, rhs_summed), (lhs_batch, rhs_batch) = equation.params["dimension_numbers"]
    lhs_aval, rhs_aval = (x.aval for x in equation.invars)
    lhs = tuple(f"l{axis}" for axis in range(lhs_aval.ndim))
    shared = dict(zip((*rhs_summed, *rhs_batch), (*lhs_summed, *lhs_batch), strict=True))
    rhs = tuple(
        lhs[shared[axis]] if axis in shared else f"r{axis}" for axis in range(rhs_aval.ndim)
    )
    free = (dim for dim in lhs + rhs if (dim in lhs) != (dim in rhs))
    return Contraction(
        (lhs, rhs, (*(lhs[axis] for axis in lhs_batch), *free)),
        (lhs_aval.dtype.name, rhs_aval.dtype.name, equation.outvars[0].aval.dtype.name),
        base.frozen_precision(equation),
    )


@dataclasses.dataclass(frozen=True)
class Contraction:
    dims: tuple[Dims, ...]
    dtypes: tuple[str, str, str]
    precision: Frozen
    name = "matmul"

    @property
    def parallel(self) -> Dims:
        return self.dims[2] + self._summed

    @property
    def takes_epilogue(self) -> bool:
        return not all(set(dims[:1]) <= set(self._summed) for dims in self.dims[:2])

    @property
    def _summed(self) -> Dims:
        return tuple(dim for dim in self.dims[0] if dim not in self.dims[2])

    def transposed(self, place: int, axes: Sequence[int]) -> "Contraction":
        """With the array at `place` in `dims` given, or wanted, in another order."""
        dims = list(self.dims)
        dims[place] = tuple(dims[place][axis] for axis in axes)
        return dataclasses.replace(self, dims=tuple(dims))

    def define(self, *operands: jax.Array) -> jax.Array:
        lhs, rhs, out = self.dims
        batch = [dim for dim in out if dim in lhs and dim in rhs]
        numbers: Any = tuple((_axes(lhs, dims), _axes(rhs, dims)) for dims in (self._summed, batch))
        a, b = (x.astype(dtype) for x, dtype in zip(operands, self.dtypes, strict=False))
        y = jax.lax.dot_general(a, b, numbers, self.precision, self.dtypes[2])
        free = [dim for dim in lhs + rhs if (dim in lhs) != (dim in rhs)]
        return y.transpose(_axes(batch + free, out))

    def heads(self, operands: Sequence[jax.Array], others: Sequence[Any]) -> Iterator[Head]:
        (*dims, out), dtypes = self.dims, list(self.dtypes[:2])
        sizes = dict(zip(dims[0] + dims[1], operands[0].shape + operands[1].shape, strict=True))
        if out and out[-1] not in dims[1]:  # cuDNN writes b's columns side by side.
            dims, dtypes, operands = dims[::-1], dtypes[::-1], operands[::-1]
        batch, m, n = (
            [dim for dim in out if (dim in dims[0], dim in dims[1]) == where]
            for where in ((True, True), (True, False), (False, True))
        )

        def frame(dims: Dims, *groups: Sequence[str]) -> Frame:
            shape = tuple(sizes[dim] for dim in dims)
            return Frame(shape, tuple(_axes(dims, group) for group in groups))

        # What varies by sample but not by row stays small if the samples are cuDNN's batch.
        if not batch and any(frame(out, batch, m, n).widened(s) != tuple(s) for s in others):
            batch, m = m[:-1], m[-1:]

        for pair in base.operand_dtypes(operands, dtypes):
            ports = {}
            for port, x, own, free, dtype in zip("ab", operands, dims, (m, n), pair, strict=True):
                # FP8 tensor cores take both factors along the sum.
                is_along_sum = dtype in FP8 or not own or own[-1] not in free
                inner = (free, self._summed) if is_along_sum else (self._summed, free)
                buffer = frame(own, batch, *inner).enter(x)
                view = (0, 1, 2) if is_along_sum == (port == "a") else (0, 2, 1)
                ports[port] = Port(buffer, view, None if dtype == x.dtype.name else dtype)
            result = frame(out, batch, m, n)
            head = Head("matmul", ports, "y", {}, result)
            if not base.uses_tensor_cores(self.precision, pair[0]):
                # One of its engines uses TF32 and does not say so.
                raise Unsupported("its matmul rounds float32, so it is less precise than was asked")
            if any(p.converted and p.buffer.itemsize == 1 for p in ports.values()):
                yield head
            yield head._replace(
                inputs={
                    name: Port(p.buffer.astype(p.converted or p.buffer.dtype), p.view)
                    for name, p in ports.items()
                }
            )


def _axes(dims: Sequence[str], chosen: Sequence[str]) -> tuple[int, ...]:
    return tuple(dims.index(dim) for dim in chosen if dim in dims)
