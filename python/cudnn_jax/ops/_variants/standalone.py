"""The `_standalone` variant of an op: device pointers, and memory that the caller owns."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from cudnn_jax.ops._variants import arguments, calls
from cudnn_jax.ops._variants.calls import Call, Signature
from cudnn_jax.ops._variants.pointers import (
    WANTED,
    describe,
    device_of,
    devices_of,
    has_a_type,
    is_array,
    stream_handle,
)

_DEFINITIONS: dict[Any, Callable[..., Any]] = {}


@dataclasses.dataclass(frozen=True)
class Needs:
    """What the caller has to allocate."""

    __module__ = "cudnn_jax.standalone"

    results: Any
    """What the `_jax` variant returns, with a `jax.ShapeDtypeStruct` for each array."""
    workspace_bytes: int


def query(
    op: Callable[..., None], /, *inputs: Any, device: int | None = None, **options: Any
) -> Needs:
    """The results and the workspace of `op(*inputs, **options)`. It also builds that call's plans.

    >>> x = jax.ShapeDtypeStruct((8, 32, 32, 64), jnp.bfloat16)
    >>> with cudnn_jax.testing.emulate():
    ...     cudnn_jax.standalone.query(ops.avg_pool_forward_standalone, x, 2).results.shape
    (8, 31, 31, 64)

    Args:
      op: a `_standalone` function.
      inputs, options: for an array, anything with a `shape` and a `dtype` will do.
      device: the CUDA ordinal. By default that of the first array that has an address, or 0.
    """
    if not callable(op) or op not in _DEFINITIONS:
        raise TypeError(f"op must be one of the functions ops.*_standalone, got {op!r}")
    function, arrays = _DEFINITIONS[op], list[Any]()
    outline = arguments.split((inputs, options), has_a_type, arrays)
    calls.check_values(function, outline, "an object with a shape and a dtype")
    described = [
        describe(x, name) if is_array(x) else (0, tuple(x.shape), arguments.dtype_name(x.dtype))
        for x, name in zip(arrays, calls.array_names(function, outline), strict=True)
    ]
    if device is None:
        device = max([0, *devices_of([address for address, *_ in described if address][:1])])
    types = tuple(each[1:3] for each in described)
    call, results = calls.traced(Signature.now(function, outline, types, operator.index(device)))
    call.prepare()
    return Needs(arguments.join(results, iter(call.results)), call.workspace_bytes)


def variant_of(function: Callable[..., Any]) -> Callable[..., None]:
    def variant(
        *inputs: Any, results: Any, stream: Any, workspace: Any = None, **options: Any
    ) -> None:
        arrays: list[Any] = []
        outline = arguments.split((inputs, options), is_array, arrays)
        written = arguments.split(results, is_array, arrays)
        if workspace is not None:
            if not is_array(workspace):
                raise TypeError(f"workspace must be {WANTED}, got {type(workspace).__name__}")
            arrays.append(workspace)
        try:
            described = tuple(map(describe, arrays))
        except ValueError:  # Only now are the names worth their time.
            described = tuple(map(describe, arrays, _names(function, outline, written)))
        unplaced = Signature.now(function, outline, (), 0)
        addresses = [each[0] for each in described]
        devices = devices_of(addresses)
        try:
            call = _checked_memory(unplaced, written, described, *devices)
        except TypeError:
            calls.check_values(function, outline, WANTED)
            _check_results(written)
            raise
        call.launch(addresses, 0 if workspace is None else addresses.pop(), stream_handle(stream))

    _DEFINITIONS[variant] = function
    return variant


def _names(function: Any, outline: Any, written: Any) -> list[str]:
    own = [name for name, leaf in arguments.leaves(written, "results") if leaf is None]
    return [*calls.array_names(function, outline), *own, "workspace"]


@functools.lru_cache(calls.CACHED_CALLS)
def _checked_memory(unplaced: Signature, written: Any, described: Any, *devices: int) -> Call:
    """A loop gives the same arrays again."""
    names = functools.partial(_names, unplaced.function, unplaced.outline, written)
    inputs, results = arguments.count(unplaced.outline), arguments.count(written)
    addresses, types = [each[0] for each in described], tuple([each[1:3] for each in described])
    for number, (*_, is_read_only) in enumerate(described[inputs:], inputs):
        if is_read_only:
            raise ValueError(f"{names()[number]} must not be read-only")
    signature = unplaced._replace(
        types=types[:inputs], device=device_of(addresses, types, devices, names)
    )
    has_workspace = len(described) > inputs + results
    call = _checked_call(signature, written, types[inputs:], has_workspace)
    call.check_apart(addresses, addresses.pop() if has_workspace else 0, names)
    return call


@functools.lru_cache(calls.CACHED_CALLS)
def _checked_call(signature: Signature, written: Any, types: Any, has_workspace: bool) -> Call:
    calls.check_values(signature.function, signature.outline, WANTED)
    names, (call, found) = _check_results(written), calls.traced(signature)
    arguments.check_order(written, found)
    if len(names) != len(call.results):
        raise ValueError(
            f"results must hold the {len(call.results)} arrays that standalone.query gives for "
            f"this call, got {len(names)}"
        )
    for name, (shape, dtype), t in zip(names, types, call.results, strict=False):
        if (shape, dtype) != (t.shape, t.dtype.name):
            raise ValueError(
                f"{name} must be {t.dtype.name}{list(t.shape)}, got {dtype}{list(shape)}"
            )
    size = math.prod(types[-1][0]) * jnp.dtype(types[-1][1]).itemsize if has_workspace else 0
    if size < call.workspace_bytes:
        raise ValueError(f"workspace must have {call.workspace_bytes} bytes, got {size}")
    return call


def _check_results(written: Any) -> list[str]:
    """Gives the arrays' names."""
    leaves = list(arguments.leaves(written, "results"))
    for name, leaf in leaves:
        if leaf and leaf[1] is not type(None):
            raise TypeError(f"{name} must be {WANTED}, got {leaf[1].__name__}")
    return [name for name, leaf in leaves if leaf is None]
