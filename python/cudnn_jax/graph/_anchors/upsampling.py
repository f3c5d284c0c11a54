"""Linear upsampling of a channels-last array. JAX has no primitive for it, so only graphs do."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from cudnn_jax._primitive.precision import wide
from cudnn_jax._runtime.step import Unsupported
from cudnn_jax.graph._anchors.base import Dims, Frame, Head, Port, resampled_dims


@dataclasses.dataclass(frozen=True)
class Upsampling:
    factors: tuple[int, ...]
    name = "upsample"
    parallel = ("n", "c")
    takes_epilogue = False

    @property
    def dims(self) -> tuple[Dims, ...]:
        return resampled_dims(len(self.factors))

    def define(self, *operands: jax.Array) -> jax.Array:
        """`jax.image.resize` would multiply by a dense matrix, which is slow and spreads NaN."""
        y = wide(operands[0])
        for axis, factor in enumerate(self.factors, 1):
            y = _interpolated(y, axis, factor) if y.size else jnp.repeat(y, factor, axis)
        return y.astype(operands[0].dtype)

    def heads(self, operands: Sequence[jax.Array], _: Sequence[Any]) -> Iterator[Head]:
        if self.factors != (2, 2):
            raise Unsupported("it upsamples only images, and only by 2")
        frame = Frame.channels_last(jax.eval_shape(self.define, *operands).shape, (0, 3, 1, 2))
        yield Head("upsample", {"x": Port(operands[0], frame.view)}, "y", {}, frame, factor=1.0)


def _interpolated(x: jax.Array, axis: int, factor: int) -> jax.Array:
    padded = jnp.pad(x, [(1, 1) if each == axis else (0, 0) for each in range(x.ndim)], "edge")
    before, own, after = (
        jnp.expand_dims(jax.lax.slice_in_dim(padded, i, i + x.shape[axis], 1, axis), axis + 1)
        for i in range(3)
    )
    phases = [factor if each == axis + 1 else 1 for each in range(own.ndim)]
    offset = (jax.lax.broadcasted_iota(x.dtype, phases, axis + 1) + 0.5) / factor - 0.5
    neighbour = jnp.where(offset < 0, before, after)
    mixed = jnp.where(offset == 0, own, (1 - abs(offset)) * own + abs(offset) * neighbour)
    return jax.lax.collapse(mixed, axis, axis + 2)
