"""The strides, padding and dilation of a sliding window, as users give them."""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any

import jax

from cudnn_jax._primitive.precision import Frozen

PerAxis = int | Sequence[int]
Padding = str | int | Sequence[int | Sequence[int]]
Pairs = tuple[tuple[int, int], ...]

_NAMED = ("SAME", "SAME_LOWER", "VALID", "CAUSAL")


def per_axis(name: str, value: Any, axes: int) -> tuple[int, ...]:
    entries = _entries(name, value, axes)
    if not all(_is_an_int(each) and each > 0 for each in entries):
        raise ValueError(f"{name} must be a positive int or {axes} of them, got {value!r}")
    return tuple(map(operator.index, entries))


def explicit_padding(padding: Any, axes: int, names: Sequence[str] = _NAMED) -> Pairs:
    pairs = [
        (each, each) if _is_an_int(each) else each for each in _entries("padding", padding, axes)
    ]
    if not all(isinstance(p, Sequence) and len(p) == 2 and all(map(_is_an_int, p)) for p in pairs):
        raise ValueError(
            f"padding must be one of {names}, an int, or for each of {axes} axes an int or a "
            f"pair of ints, got {padding!r}"
        )
    return tuple((operator.index(before), operator.index(after)) for before, after in pairs)


def _entries(name: str, value: Any, axes: int) -> Sequence[Any]:
    if not isinstance(value, tuple | list):
        return [value] * axes
    if len(value) != axes:
        raise ValueError(f"{name} must have one entry for each of {axes} axes, got {value!r}")
    return value


def _is_an_int(value: Any) -> bool:
    is_integral = hasattr(value, "__index__") and getattr(value, "shape", ()) == ()
    return is_integral and not isinstance(value, bool | jax.core.Tracer) and abs(value) < 2**31


@dataclasses.dataclass(frozen=True)
class Pooling:
    """The windows over an array of `[*batch, *space, C]`."""

    window: tuple[int, ...]
    strides: tuple[int, ...]
    padding: str | Pairs

    @classmethod
    def parse(cls, axes: int, window: PerAxis, strides: PerAxis, padding: Padding) -> "Pooling":
        names = ("SAME", "SAME_LOWER", "VALID")
        pads: Any = padding.upper() if isinstance(padding, str) else padding
        if not isinstance(pads, str) or pads not in names:
            pads = explicit_padding(padding, axes, names)
        return cls(per_axis("window", window, axes), per_axis("strides", strides, axes), pads)

    def space(self, shape: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(shape[-1 - len(self.window) : -1])

    def pads(self, shape: Sequence[Any]) -> list[tuple[Any, Any]]:
        """For every axis of an array of `shape`."""
        pads: Any = self.padding
        if isinstance(pads, str):
            pads = jax.lax.padtype_to_pads(self.space(shape), self.window, self.strides, pads)
        return [(0, 0)] * (len(shape) - len(pads) - 1) + [*pads, (0, 0)]

    def reduce(self, x: Any, initial: Any, function: Any) -> Any:
        shape = jax.tree.leaves(x)[0].shape
        batch = (1,) * (len(shape) - len(self.window) - 1)
        window, strides = ((*batch, *each, 1) for each in (self.window, self.strides))
        return jax.lax.reduce_window(x, initial, function, window, strides, self.pads(shape))


@dataclasses.dataclass(frozen=True)
class Geometry:
    """Of a convolution of `[N, *space, C]` with `[*window, C / groups, K]`."""

    strides: tuple[int, ...]
    padding: str | Pairs
    dilation: tuple[int, ...]
    groups: int
    is_transposed: bool

    @classmethod
    def parse(
        cls,
        x: Sequence[Any],
        weight: Sequence[int],
        strides: PerAxis,
        padding: Padding,
        dilation: PerAxis,
        groups: int,
        *,
        is_transposed: bool = False,
    ) -> "Geometry":
        """Given the shapes of the input and the weight."""
        if not 3 <= len(x) <= 5:
            raise ValueError(f"x must be [N, *space, C] with 1 to 3 axes of space, got shape {x}")
        if not _is_an_int(groups) or groups < 1:
            raise ValueError(f"groups must be a positive int, got {groups!r}")
        if len(weight) != len(x) or weight[-2] * groups != x[-1] or weight[-1] % groups:
            raise ValueError(
                f"weight must be [*window, C / groups, K], with K a multiple of groups={groups}, "
                f"for x of shape {x}; got shape {weight}"
            )
        if 0 in weight[:-2]:
            raise ValueError(f"weight must have a window that is not empty, got shape {weight}")
        axes = len(x) - 2
        steps, gaps = per_axis("strides", strides, axes), per_axis("dilation", dilation, axes)
        reaches = [(size - 1) * gap for size, gap in zip(weight, gaps, strict=False)]
        pads: Any = padding.upper() if isinstance(padding, str) else padding
        if not isinstance(pads, str) or pads not in _NAMED:
            pads = explicit_padding(padding, axes)
        elif is_transposed:
            pads = tuple(
                _transposed_padding(pads, *each) for each in zip(reaches, steps, strict=True)
            )
        elif pads == "CAUSAL":
            pads = tuple((reach, 0) for reach in reaches)
        return cls(steps, pads, gaps, int(groups), is_transposed)

    def pads(self, x: Sequence[Any], weight: Sequence[int]) -> Pairs:
        """Given the shapes of the input and the weight."""
        if not isinstance(self.padding, str):
            return self.padding
        spans = [(size - 1) * gap + 1 for size, gap in zip(weight, self.dilation, strict=False)]
        return tuple(jax.lax.padtype_to_pads(x[1:-1], spans, self.strides, self.padding))

    def convolve(
        self, x: jax.Array, weight: jax.Array, precision: Frozen | None = None
    ) -> jax.Array:
        space = "DHW"[: len(self.strides)]
        return jax.lax.conv_general_dilated(
            x,
            weight,
            (1,) * len(space) if self.is_transposed else self.strides,
            self.padding,
            self.strides if self.is_transposed else None,
            self.dilation,
            (f"N{space}C", f"{space}IO", f"N{space}C"),
            self.groups,
            precision=precision,
        )


def _transposed_padding(name: str, reach: int, stride: int) -> tuple[int, int]:
    """As `jax.lax.conv_transpose`: "SAME" multiplies the size by the stride."""
    if name == "VALID":
        return reach, max(reach, stride - 1)
    if name == "SAME_LOWER":
        raise ValueError('padding "SAME_LOWER" has no meaning for a transposed convolution')
    total = reach + stride - 1
    before = reach if name == "CAUSAL" or stride > reach else (total + 1) // 2
    return before, total - before
