"""What the family's public functions share."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from cudnn_jax._primitive.manual_axes import vary_together
from cudnn_jax._primitive.sharding import explicit_sharding
from cudnn_jax.ops import _arguments as check


def features(
    name: str, x: Any, layout: str, sizes: Sequence[int | None], dtype: Any = None
) -> jax.Array:
    """A size of None may be any."""
    x = check.real(name, x)
    if x.ndim != len(sizes) or any(a not in (None, b) for a, b in zip(sizes, x.shape, strict=True)):
        wanted = ", ".join("any" if size is None else str(size) for size in sizes)
        raise ValueError(f"{name} must be {layout} = [{wanted}], got shape {x.shape}")
    if dtype is not None and x.dtype != dtype:
        raise TypeError(f"{name} must have the other features' dtype, {dtype}, got {x.dtype}")
    return x


def require_first_rows(x: jax.Array, destinations: int, remedy: str) -> None:
    """For a call that takes the destinations to be the first of the sources."""
    if len(x) < destinations:
        raise ValueError(f"{remedy}, since graph has more destinations than sources")


def unsharded_rows(x: jax.Array) -> jax.Array:
    if not (sharding := explicit_sharding(x)):
        return x
    return jax.sharding.reshard(x, sharding.update(spec=jax.P(None, *sharding.spec[1:])))


def side_by_side(parts: Sequence[jax.Array]) -> jax.Array:
    if len(parts) == 1:
        return parts[0]
    if sharding := next(filter(None, map(explicit_sharding, parts)), None):
        parts = [jax.sharding.reshard(x, sharding.update(spec=jax.P())) for x in parts]
    return jnp.concatenate(parts, 1)


def with_residual(out: Any, return_residual: Any) -> Any:
    return (out, {}) if check.flag("return_residual", return_residual) else out


def backward(
    forward: Callable[..., Any],
    gradients: Any,
    outputs: tuple[Any, Any, Any],
    arguments: Mapping[str, Any],
) -> Any:
    """`jax.vjp` by the fields of the class `gradients`. jit drops its unused forward work.

    `outputs` are `d_out`, `out` and `saved`.
    """
    d_out, out, saved = outputs
    if not isinstance(saved, Mapping) or saved:
        raise ValueError("saved must be what the forward pass gave with return_residual=True")
    inputs = {field.name: arguments.get(field.name) for field in dataclasses.fields(gradients)}
    present = {name: check.real(name, x) for name, x in inputs.items() if x is not None}
    fixed = {**arguments, "return_residual": False}
    result, pull_back = jax.vjp(lambda x: forward(**fixed | x), present)
    _like(result, out, "out")
    return gradients(**inputs | pull_back(_like(result, d_out, "d_out"))[0])


def _like(result: Any, given: Any, name: str) -> Any:
    """A field that is None stands for zeros."""
    if not isinstance(result, jax.Array):
        if type(given) is not type(result):
            raise TypeError(f"{name} must have the fields of the forward pass's result")
        fields = {
            field: jnp.zeros_like(x) if (y := getattr(given, field)) is None else _like(x, y, name)
            for field, x in vars(result).items()
        }
        return dataclasses.replace(given, **fields)
    x = check.exactly(name, given, result.shape, result.dtype, "the forward pass's")
    if sharding := explicit_sharding(result):
        x = jax.sharding.reshard(x, sharding)
    return vary_together([x, result])[0]
