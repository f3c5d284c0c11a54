"""`lax.conv_general_dilated` as one of cuDNN's three convolutions.

JAX writes both gradients as further convolutions. The data gradient of a strided one dilates its
input, and the weight gradient sums over the first axis of both operands.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cudnn_jax._primitive.precision import Frozen
from cudnn_jax._runtime.step import Unsupported
from cudnn_jax.graph._anchors import base
from cudnn_jax.graph._anchors.base import Dims, Frame, Head, Port

Ints = tuple[int, ...]
_DATA, _WEIGHT = "conv_data_gradient", "conv_weight_gradient"


def read(equation: Any) -> "Convolution":
    params = equation.params
    return Convolution(
        params["dimension_numbers"],
        tuple(params["window_strides"]),
        tuple(map(tuple, params["padding"])),
        tuple(params["lhs_dilation"]),
        tuple(params["rhs_dilation"]),
        params["feature_group_count"],
        params["batch_group_count"],
        tuple(x.aval.dtype.name for x in (*equation.invars, *equation.outvars)),
        base.frozen_precision(equation),
    )


class _Problem(NamedTuple):
    """In cuDNN's terms: y[o] = sum over r of x[o * strides + r * dilation - before] * w[r]."""

    kind: str
    output: str
    arrays: dict[str, jax.Array]
    """Two of x, w and y, channels last."""
    before: np.ndarray
    after: np.ndarray
    strides: np.ndarray
    dilation: np.ndarray
    is_reversed: bool = False

    def padded(self, before: np.ndarray, after: np.ndarray) -> "_Problem":
        """With so much of the padding written into x, or cut from it."""
        x = _pad(self.arrays["x"], before, after, np.ones_like(before))
        return self._replace(
            arrays=self.arrays | {"x": x}, before=self.before - before, after=self.after - after
        )


@dataclasses.dataclass(frozen=True)
class Convolution:
    numbers: jax.lax.ConvDimensionNumbers
    strides: Ints
    padding: tuple[Any, ...]
    lhs_dilation: Ints
    rhs_dilation: Ints
    groups: int
    batch_groups: int
    dtypes: tuple[str, ...]
    precision: Frozen
    name = "conv"

    @property
    def dims(self) -> tuple[Dims, ...]:
        names = (
            ("n" if self.batch_groups == 1 else "all_n", "c" if self.groups == 1 else "all_c", "x"),
            ("k", "c", "w"),
            ("n", "k", "y"),
        )
        return tuple(
            tuple(
                (first, second)[role] if role < 2 else f"{space}{role}" for role in np.argsort(spec)
            )
            for spec, (first, second, space) in zip(self.numbers, names, strict=True)
        )

    @property
    def parallel(self) -> Dims:
        is_whole = {"n": self.batch_groups == 1, "c": self.groups == 1}
        is_whole["k"] = all(is_whole.values())
        return tuple(dim for dim in "nkc" if is_whole[dim])

    @property
    def takes_epilogue(self) -> bool:
        sums_first_axes = self.numbers.lhs_spec[1] == self.numbers.rhs_spec[1] == 0
        return self.batch_groups == 1 and not (sums_first_axes and self.groups == 1)

    def define(self, *operands: jax.Array) -> jax.Array:
        lhs, rhs = (x.astype(dtype) for x, dtype in zip(operands, self.dtypes, strict=False))
        return jax.lax.conv_general_dilated(
            lhs,
            rhs,
            self.strides,
            self.padding,
            self.lhs_dilation,
            self.rhs_dilation,
            self.numbers,
            self.groups,
            self.batch_groups,
            self.precision,
            self.dtypes[2],
        )

    def heads(self, operands: Sequence[jax.Array], _: Sequence[Any]) -> Iterator[Head]:
        if len(self.strides) > 3:
            raise Unsupported("it convolves along at most 3 dimensions")
        shape = jax.eval_shape(self.define, *operands).shape
        out_spec = self.numbers.out_spec
        for dtypes in base.operand_dtypes(operands, self.dtypes[:2]):
            lhs, rhs = (x.astype(dtype) for x, dtype in zip(operands, dtypes, strict=True))
            for problem in self._problems(lhs, rhs, shape):
                is_swapped = problem.output == "w" and not problem.is_reversed
                frame = Frame.channels_last(shape, _swapped(out_spec) if is_swapped else out_spec)
                names = "before", "after", "strides", "dilation"
                yield Head(
                    problem.kind,
                    {port: Port(x, frame.view) for port, x in problem.arrays.items()},
                    problem.output,
                    {name: tuple(map(int, getattr(problem, name))) for name in names},
                    frame,
                    base.uses_tensor_cores(self.precision, dtypes[0]),
                    reversed_axes=tuple(out_spec[2:]) if problem.is_reversed else (),
                )

    def _problems(self, lhs: jax.Array, rhs: jax.Array, shape: Ints) -> Iterator[_Problem]:
        def per_axis(values: Sequence[int], fill: int = 1) -> np.ndarray:
            return np.array([fill] * (2 - len(values)) + list(values))

        low, high = (per_axis([pair[side] for pair in self.padding], 0) for side in (0, 1))
        strides, gaps, dilation = map(
            per_axis, (self.strides, self.lhs_dilation, self.rhs_dilation)
        )
        arrange = (lambda spec: spec) if self.takes_epilogue else _swapped
        lhs, rhs = (
            Frame.channels_last(x.shape, arrange(spec)).enter(x)
            for x, spec in zip((lhs, rhs), self.numbers, strict=False)
        )
        outputs = per_axis([shape[axis] for axis in self.numbers.out_spec[2:]])
        reach = (np.array(rhs.shape[1:-1]) - 1) * dilation
        span = (outputs - 1) * strides + reach + 1

        def reading(kind: str, arrays: Any, before: Any, *steps: Any, span: Any = span) -> Any:
            after = span - before - np.array(arrays["x"].shape[1:-1])
            problem = _Problem(kind, "y" if kind == "conv" else "w", arrays, before, after, *steps)
            return _paddings(problem)

        if not self.takes_epilogue:
            if gaps.max() > 1 and dilation.max() == 1 and self.batch_groups == 1:
                last = (outputs - 1) * strides
                whole = last + (np.array(lhs.shape[1:-1]) - 1) * gaps + 1
                arrays = {"x": rhs, "y": lhs}
                for each in reading(_WEIGHT, arrays, last - low, gaps, strides, span=whole):
                    yield each._replace(is_reversed=True)
            arrays = {"x": _pad(lhs, 0 * low, 0 * low, gaps), "y": rhs}
            yield from reading(_WEIGHT, arrays, low, dilation, strides)
            return
        before, after = reach - low, reach - high
        if gaps.max() > 1 and strides.max() == 1 and (before >= 0).all() and (after > -gaps).all():
            grouped = jnp.flip(rhs, range(1, rhs.ndim - 1)).reshape(self.groups, -1, *rhs.shape[1:])
            w = jax.lax.collapse(grouped.swapaxes(1, -1), 0, 2)
            problem = _Problem(_DATA, "x", {"y": lhs, "w": w}, before, after, gaps, dilation)
            yield from _paddings(problem)
        arrays = {"x": _pad(lhs, 0 * low, 0 * low, gaps), "w": rhs}
        yield from reading("conv", arrays, low, strides, dilation)


def _paddings(problem: _Problem) -> Iterator[_Problem]:
    """Equal problems. `problem` has the least padding at the end that gives the result its size."""
    if "x" in problem.arrays:
        before = np.minimum(problem.before, 0)
        after = problem.after * (problem.after <= -problem.strides)
        is_left = before + after + np.array(problem.arrays["x"].shape[1:-1]) > 0
        problem = problem.padded(
            *np.where(is_left, (before, after), (problem.before, problem.after))
        )
    # Less than a stride of further padding adds no result, and most engines want it even.
    spare = problem.before - problem.after
    after = np.where((spare >= 0) & (spare < problem.strides), problem.before, problem.after)
    problem = problem._replace(after=np.maximum(after, 0))
    yield problem
    if "x" in problem.arrays and (problem.before != problem.after).any():
        even = np.minimum(problem.before, problem.after)
        yield problem.padded(problem.before - even, problem.after - even)


def _pad(x: jax.Array, before: np.ndarray, after: np.ndarray, gaps: np.ndarray) -> jax.Array:
    space = [(int(b), int(a), int(g) - 1) for b, a, g in zip(before, after, gaps, strict=True)]
    if not np.any(space):
        return x
    return jax.lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *space, (0, 0, 0)])


def _swapped(spec: Sequence[int]) -> Ints:
    return (spec[1], spec[0], *spec[2:])
