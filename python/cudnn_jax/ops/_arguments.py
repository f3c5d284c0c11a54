"""Checks of public arguments. Every error names the argument and what was expected."""

import math
import operator
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cudnn_jax._runtime.step import FLOATS
from cudnn_jax.graph._kinds import ACTIVATIONS

REALS = (*FLOATS, "float64")


def array(name: str, x: Any) -> jax.Array:
    if isinstance(x, jax.Array):
        return x
    try:
        return jnp.asarray(x)
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be an array, got {type(x).__name__}") from None
    except OverflowError:
        raise ValueError(f"{name} holds an integer that is too large for JAX") from None


def real(name: str, x: Any) -> jax.Array:
    x = array(name, x)
    if x.dtype.name not in REALS:
        raise TypeError(f"{name} must have one of the dtypes {', '.join(REALS)}, got {x.dtype}")
    return x.astype(x.dtype) if x.weak_type else x


def term(name: str, x: Any, shape: Sequence[Any], layout: str) -> jax.Array | None:
    """A weight, bias, skip or scale, which keeps its rank."""
    if x is None:
        return None
    x = array(name, x)
    if not jnp.issubdtype(x.dtype, jnp.floating) and not jnp.issubdtype(x.dtype, jnp.integer):
        raise TypeError(f"{name} must hold real numbers, got {x.dtype}")
    broadcastable(name, x, shape, layout)
    return x if x.dtype.name in REALS else x.astype(jnp.float32)


def dtype(name: str, value: Any, choices: Sequence[str]) -> str:
    try:
        if jnp.dtype(value).name in choices:
            return jax.dtypes.canonicalize_dtype(value).name
    except TypeError:
        pass
    raise ValueError(f"{name} must be one of {', '.join(choices)}, got {value!r}")


def activation(name: str, value: Any) -> str:
    return "identity" if value is None else one_of(name, value, [*ACTIVATIONS])


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be a Python bool, known while tracing, got {value!r}")
    return bool(value)


def string(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, got {value!r}")
    return value


def one_of(name: str, value: Any, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {tuple(choices)}, got {value!r}")
    return value


def number(name: str, value: Any) -> float:
    problem = TypeError(f"{name} must be a number, known while tracing, got {value!r}")
    if isinstance(value, str | bytes) or getattr(value, "shape", ()) != ():
        raise problem
    try:
        converted = float(value)
    except TypeError:
        raise problem from None
    if not math.isfinite(converted):
        raise ValueError(f"{name} must be finite, got {value!r}")
    return converted


def positive(name: str, value: Any) -> float:
    if (converted := number(name, value)) <= 0:
        raise ValueError(f"{name} must be positive, got {value!r}")
    return converted


def integer(name: str, value: Any, lowest: int, highest: int = 2**31 - 1) -> int:
    try:
        converted = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an int, known while tracing, got {value!r}") from None
    if not lowest <= converted <= highest:
        raise ValueError(f"{name} must be from {lowest} to {highest}, got {value!r}")
    return converted


def scalar(name: str, x: Any) -> jax.Array:
    """One float32, which may be traced."""
    x = array(name, x)
    if x.shape != ():
        raise ValueError(f"{name} must be a single number, got shape {x.shape}")
    return x.astype(jnp.float32)


def integers(name: str, x: Any) -> jax.Array:
    if (given := host_integers(x)) is not None:
        held = jax.dtypes.canonicalize_dtype(given.dtype)
        if (given.astype(held) != given).any():
            raise ValueError(f"{name} must fit in {held}, unless jax_enable_x64 is set")
    x = array(name, x)
    if not jnp.issubdtype(x.dtype, jnp.integer):
        raise TypeError(f"{name} must hold integers, got {x.dtype}")
    return x


def indices(name: str, x: Any) -> jax.Array:
    """As int32. Wider values are clipped, so that none wraps around into range."""
    if (x_on_host := host_integers(x)) is not None:
        return jnp.asarray(_saturated(x_on_host))
    return _saturated(integers(name, x))


def segment_ids(name: str, x: Any) -> jax.Array:
    """As int32, unless they are wider."""
    ids = integers(name, x)
    return ids.astype(jnp.int32 if ids.dtype.itemsize <= 4 else jnp.int64)


def padding_segment_id(value: Any) -> int:
    return integer("padding_segment_id", value, -(2**31))


def axis_size(axis_name: Any) -> int:
    try:
        return jax.lax.axis_size(axis_name)
    except (NameError, TypeError):
        raise ValueError(
            f"axis_name must name an axis of shard_map, pmap or vmap, got {axis_name!r}"
        ) from None


def no_others(names: Collection[str]) -> None:
    if names:
        raise TypeError(f"{min(names)} is not an argument of this function")


def host_integers(x: Any) -> np.ndarray | None:
    """Before JAX drops their upper halves."""
    if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(x)):
        return None
    try:
        given = np.asarray(x)
    except (TypeError, ValueError):
        return None
    return given if np.issubdtype(given.dtype, np.integer) else None


def _saturated(x: Any) -> Any:
    if not jnp.can_cast(x.dtype, jnp.int32):
        x = x.clip(max(jnp.iinfo(x.dtype).min, -(2**31)), 2**31 - 1)
    return x.astype(jnp.int32)


def prng_key(name: str, key: Any) -> jax.Array:
    is_array = isinstance(key, jax.Array | np.ndarray)
    if is_array and key.dtype == np.uint32 and key.ndim == 1:
        return jax.random.wrap_key_data(key)
    if not (is_array and jnp.issubdtype(key.dtype, jax.dtypes.prng_key) and key.shape == ()):
        raise TypeError(f"{name} must be one key from jax.random.key, got {key!r}")
    return key


def exactly(name: str, x: Any, shape: Sequence[int], dtype: Any, like: str) -> jax.Array:
    has_type(name, x := array(name, x), shape, dtype, like)
    return x


def shaped(name: str, x: jax.Array, shape: Sequence[int], like: str) -> jax.Array:
    if x.shape != tuple(shape):
        raise ValueError(f"{name} must have the shape of {like}, {tuple(shape)}, got {x.shape}")
    return x


def has_type(name: str, x: Any, shape: Sequence[int], dtype: Any, like: str) -> None:
    shaped(name, x, shape, like)
    if x.dtype != dtype:
        raise TypeError(f"{name} must have the dtype of {like}, {dtype}, got {x.dtype}")


def require_broadcast(name: str, given: Sequence[int], shape: Sequence[int], layout: str) -> None:
    pairs = zip(reversed(given), reversed(shape), strict=False)
    if len(given) > len(shape) or any(size not in (1, full) for size, full in pairs):
        raise ValueError(f"{name} must broadcast to {layout} = {tuple(shape)}, got {given}")


def broadcastable(name: str, x: jax.Array, shape: Sequence[int], layout: str) -> jax.Array:
    """`x` with dimensions of size 1 put in front, up to the rank of `shape`."""
    require_broadcast(name, x.shape, shape, layout)
    return x if x.ndim == len(shape) else jnp.expand_dims(x, range(len(shape) - x.ndim))
