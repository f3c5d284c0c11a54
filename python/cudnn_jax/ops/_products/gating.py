"""The activation of a gated unit: a name, or a function `f(gate, up)`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from cudnn_jax.graph._kinds import ACTIVATIONS
from cudnn_jax.graph._program import Program
from cudnn_jax.ops import _arguments as check
from cudnn_jax.ops._products.op import Activation

_LIMIT, _SLOPE = 7.0, 1.702


def _clamped_swiglu(gate: jax.Array, up: jax.Array) -> jax.Array:
    """gpt-oss's. At a bound the whole gradient passes, which `jnp.clip` would halve."""
    gate = jnp.where(gate > _LIMIT, _LIMIT, gate)
    up = jnp.where(up > _LIMIT, _LIMIT, jnp.where(up < -_LIMIT, -_LIMIT, up))
    return (up + 1) * gate * jax.nn.sigmoid(_SLOPE * gate)


_OF_BOTH = {"clamped_swiglu": _clamped_swiglu}


def parse(activation: Any) -> Activation:
    if not callable(activation):
        name = "identity" if activation is None else activation
        if check.one_of("activation", name, [*ACTIVATIONS, *_OF_BOTH]) in _OF_BOTH:
            return Activation(_OF_BOTH[name], name)
        return Activation(_gated(ACTIVATIONS[name]), f"{name}(gate) * up", name)
    if activation in ACTIVATIONS.values():  # Some would take the up value for their slope.
        raise TypeError("activation must be a name, such as 'silu', or a function f(gate, up)")
    try:
        program = trace(activation)
    except jax.errors.TracerArrayConversionError:
        raise TypeError("activation may not close over traced arrays") from None
    except (TypeError, ValueError, IndexError) as error:
        raise TypeError(f"activation must take one gate and one up value: {error}") from error
    if len(program.outputs) != 1 or any(each.shape for each in program.types):
        raise ValueError("activation must give one number for one gate and one up value")
    return Activation(_elementwise(activation), repr(program))


def trace(function: Callable[..., jax.Array]) -> Program:
    element = jax.ShapeDtypeStruct((), "float32")
    return Program.trace(lambda gate, up: function(gate, up), element, element)


@functools.cache
def _gated(function: Callable[[jax.Array], jax.Array]) -> Callable[..., jax.Array]:
    return lambda gate, up: function(gate) * up


@functools.lru_cache(maxsize=256)
def _elementwise(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """It sees one element, so that a reduction in it cannot mix those of a shard."""
    return lambda gate, up: jnp.vectorize(function)(gate, up)
