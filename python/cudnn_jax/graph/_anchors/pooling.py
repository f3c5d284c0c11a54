"""Sums of windows over the space of a channels-last array.

Max pooling stays with XLA, since cuDNN's drops NaN.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from cudnn_jax._runtime.step import FLOATS
from cudnn_jax.graph._anchors.base import Dims, Frame, Head, Port


def read(equation: Any) -> "Pooling | None":
    params, x = equation.params, equation.invars[0].aval
    window, strides, padding = (
        tuple(params[name]) for name in ("window_dimensions", "window_strides", "padding")
    )
    fits = (
        3 <= x.ndim <= 5
        and x.dtype.name in FLOATS
        and all((window[axis], strides[axis], padding[axis]) == (1, 1, (0, 0)) for axis in (0, -1))
        and all(
            0 <= side < size for size, pair in zip(window, padding, strict=True) for side in pair
        )
        and {*params["base_dilation"], *params["window_dilation"]} == {1}
    )
    return Pooling(window, strides, padding, x.dtype.name) if fits else None


@dataclasses.dataclass(frozen=True)
class Pooling:
    window: tuple[int, ...]
    strides: tuple[int, ...]
    padding: tuple[Any, ...]
    dtype: str
    name = "pool"
    parallel = ("n", "c")
    takes_epilogue = True

    @property
    def dims(self) -> tuple[Dims, ...]:
        space = range(len(self.window) - 2)
        return tuple(("n", *(f"{name}{axis}" for axis in space), "c") for name in "xy")

    def define(self, *operands: jax.Array) -> jax.Array:
        x = operands[0].astype(self.dtype)
        zero = np.zeros((), x.dtype)
        return jax.lax.reduce_window(x, zero, jax.lax.add, self.window, self.strides, self.padding)

    def heads(self, operands: Sequence[jax.Array], _: Sequence[Any]) -> Iterator[Head]:
        (x,) = operands
        x = x if x.dtype.name in FLOATS else x.astype(self.dtype)
        spec = (0, x.ndim - 1, *range(1, x.ndim - 1))
        frame = Frame.channels_last(jax.eval_shape(self.define, x).shape, spec)
        # Where the frame adds an axis of space, the batch's entries serve for it.
        space = slice(1 if x.ndim > 3 else 0, -1)
        before, after = zip(*self.padding[space], strict=True)
        attributes: Any = {
            "mode": "mean",
            "window": self.window[space],
            "strides": self.strides[space],
            "before": before,
            "after": after,
        }
        port = Port(Frame.channels_last(x.shape, spec).enter(x), frame.view)
        yield Head(
            "pool", {"x": port}, "y", attributes, frame, factor=float(math.prod(self.window))
        )
