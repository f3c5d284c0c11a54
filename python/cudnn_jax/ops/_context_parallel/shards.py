"""What every method works with. Arrays are one device's part, `[batch, length, ...]`."""

import dataclasses
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp

from cudnn_jax._primitive import config
from cudnn_jax._primitive.declaration import Arrays
from cudnn_jax.ops._sdpa.api import sdpa_backward_jax, sdpa_forward_jax

KEY_SIDE = ("key", "value", "key_segment_ids")
DIFFERENTIABLE = ("query", "key", "value")


@dataclasses.dataclass(frozen=True)
class Context:
    """Everything static about a call. The backward pass is traced after any config has ended."""

    axis: Hashable
    is_causal: bool
    options: tuple[tuple[str, Any], ...]
    settings: config.Settings
    checkpoint_name: str

    @property
    def devices(self) -> int:
        return jax.lax.axis_size(self.axis)

    @property
    def index(self) -> jax.Array:
        return jax.lax.axis_index(self.axis)

    def attend(self, arrays: Arrays, **options: Any) -> Arrays:
        """`out` and `lse` of the arguments in `arrays`."""
        options = {**arrays, **dict(self.options), **options}
        with config.override(**vars(self.settings)):
            out, lse = sdpa_forward_jax(
                **options, return_residual=True, checkpoint_name="partial attention"
            )
        return {"out": out, "lse": lse}

    def attend_backward(self, arrays: Arrays, **options: Any) -> Arrays:
        """`arrays` also has `d_out`, `out`, `saved` and perhaps `d_saved`."""
        options = {**arrays, **dict(self.options), **options}
        with config.override(**vars(self.settings)):
            gradients = sdpa_backward_jax(**options)
        return {name: getattr(gradients, name) for name in DIFFERENTIABLE}


def split_sides(arrays: Arrays) -> tuple[Arrays, Arrays]:
    """What has a row for each query, and what has one for each key."""
    keys = {name: x for name, x in arrays.items() if name in KEY_SIDE}
    return {name: x for name, x in arrays.items() if name not in keys}, keys


def halves(arrays: Arrays) -> tuple[Arrays, Arrays]:
    first, second = ({name: jnp.split(x, 2, 1)[i] for name, x in arrays.items()} for i in (0, 1))
    return first, second


def joined(first: Arrays, second: Arrays) -> Arrays:
    return {name: jnp.concatenate([first[name], second[name]], 1) for name in first}


def either(condition: jax.Array, yes: Arrays, no: Arrays) -> Arrays:
    return {name: jnp.where(condition, yes[name], no[name]) for name in yes}


def widened(arrays: Arrays) -> Arrays:
    return {name: x.astype(jnp.promote_types(x.dtype, jnp.float32)) for name, x in arrays.items()}
