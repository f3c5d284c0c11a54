"""The `_standalone` variant of an op: device pointers, and memory that the caller owns."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from cudnn_jax._primitive import config
from cudnn_jax._runtime import native
from cudnn_jax._runtime.sequence import ALIGNMENT
from cudnn_jax.ops._variants import arguments, calls
from cudnn_jax.ops._variants.calls import Call, Signature

_INTERFACE = "__cuda_array_interface__"
_WANTED = f"a standalone.Pointer or an object with {_INTERFACE}"
_NAMES = {np.dtype(x).str: np.dtype(x).name for x in "?bBhHiIlLefd"}
_DEFINITIONS: dict[Any, Callable[..., Any]] = {}


@dataclasses.dataclass(frozen=True)
class Pointer:
    """A row-major array in a GPU's memory, at an address that is a multiple of 16.

    >>> cudnn_jax.standalone.Pointer(0x7F0000000000, [2, 8], jnp.bfloat16)
    Pointer(address=139637976727552, shape=(2, 8), dtype='bfloat16')
    """

    __module__ = "cudnn_jax.standalone"

    address: int
    shape: tuple[int, ...]
    dtype: Any

    def __post_init__(self) -> None:
        for field, convert, kind in (
            ("address", _natural, "an int that is not negative"),
            ("shape", lambda sizes: tuple(map(_natural, sizes)), "a sequence of sizes"),
            ("dtype", arguments.dtype_name, "a dtype"),
        ):
            try:
                object.__setattr__(self, field, convert(getattr(self, field)))
            except TypeError:
                raise TypeError(f"{field} must be {kind}, got {getattr(self, field)!r}") from None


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
    outline = arguments.split((inputs, options), _has_a_type, arrays)
    calls.check_values(function, outline, "an object with a shape and a dtype")
    described = [
        _describe(x, name) if _is_array(x) else (0, tuple(x.shape), arguments.dtype_name(x.dtype))
        for x, name in zip(arrays, calls.array_names(function, outline), strict=True)
    ]
    if device is None:
        device = max([0, *_devices_of([address for address, *_ in described if address][:1])])
    types = tuple(each[1:3] for each in described)
    call, results = calls.traced(Signature.now(function, outline, types, operator.index(device)))
    call.prepare()
    return Needs(arguments.join(results, iter(call.results)), call.workspace_bytes)


def variant_of(function: Callable[..., Any]) -> Callable[..., None]:
    def variant(
        *inputs: Any, results: Any, stream: Any, workspace: Any = None, **options: Any
    ) -> None:
        arrays: list[Any] = []
        outline = arguments.split((inputs, options), _is_array, arrays)
        written = arguments.split(results, _is_array, arrays)
        if workspace is not None:
            if not _is_array(workspace):
                raise TypeError(f"workspace must be {_WANTED}, got {type(workspace).__name__}")
            arrays.append(workspace)
        try:
            described = tuple(map(_describe, arrays))
        except ValueError:  # Only now are the names worth their time.
            described = tuple(map(_describe, arrays, _names(function, outline, written)))
        unplaced = Signature.now(function, outline, (), 0)
        addresses = [each[0] for each in described]
        devices = _devices_of(addresses)
        try:
            call = _checked_memory(unplaced, written, described, *devices)
        except TypeError:
            calls.check_values(function, outline, _WANTED)
            _check_results(written)
            raise
        call.launch(addresses, 0 if workspace is None else addresses.pop(), _handle(stream))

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
        types=types[:inputs], device=_device(addresses, types, devices, names)
    )
    has_workspace = len(described) > inputs + results
    call = _checked_call(signature, written, types[inputs:], has_workspace)
    call.check_apart(addresses, addresses.pop() if has_workspace else 0, names)
    return call


@functools.lru_cache(calls.CACHED_CALLS)
def _checked_call(signature: Signature, written: Any, types: Any, has_workspace: bool) -> Call:
    calls.check_values(signature.function, signature.outline, _WANTED)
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
            raise TypeError(f"{name} must be {_WANTED}, got {leaf[1].__name__}")
    return [name for name, leaf in leaves if leaf is None]


def _natural(x: Any) -> int:
    if not 0 <= operator.index(x) < 2**64:
        raise TypeError
    return operator.index(x)


def _is_array(x: Any) -> bool:
    return type(x) is Pointer or hasattr(type(x), _INTERFACE) or hasattr(x, _INTERFACE)


def _has_a_type(x: Any) -> bool:
    is_typed = (
        hasattr(x, "shape")
        and hasattr(x, "dtype")
        and not isinstance(x, np.generic | type | np.dtype)
    )
    return is_typed or _is_array(x)


def _describe(x: Any, name: str = "") -> tuple[int, tuple[int, ...], str, bool]:
    """Its address, shape and dtype, and whether it is read-only."""
    if type(x) is Pointer:
        return x.address, x.shape, x.dtype, False
    try:
        interface = x.__cuda_array_interface__
    except (AttributeError, RuntimeError, TypeError) as error:
        raise ValueError(
            f"{name} must be in a GPU's memory, and give its address: {error}"
        ) from None
    (address, is_read_only), shape = interface["data"], tuple(interface["shape"])
    # The interface has no name for bfloat16 or FP8.
    dtype = _NAMES.get(interface["typestr"]) or _name_of(getattr(x, "dtype", None), name)
    if strides := interface.get("strides"):
        step = jnp.dtype(dtype).itemsize
        for size, stride in zip(shape[::-1], strides[::-1], strict=True):
            if size > 1 and stride != step and all(shape):
                raise ValueError(f"{name} must be contiguous and row-major, got strides {strides}")
            step *= size
    if interface.get("mask") is not None:
        raise ValueError(f"{name} must not be masked")
    return address or 0, shape, dtype, is_read_only


def _name_of(dtype: Any, name: str) -> str:
    try:
        return arguments.dtype_name(dtype)
    except TypeError:
        raise ValueError(f"{name} must have a known dtype, got {dtype}. Pass a Pointer.") from None


def _devices_of(addresses: list[int]) -> list[int]:
    """Emulation takes the host's memory for that of GPU 0."""
    return [0] * len(addresses) if config.current().emulate else native.devices_of(addresses)


def _device(
    addresses: list[int], types: Any, devices: Sequence[int], names: Callable[[], list[str]]
) -> int:
    first = None
    for number, (address, device) in enumerate(zip(addresses, devices, strict=True)):
        if 0 in types[number][0]:
            continue
        first = number if first is None else first
        if not address:
            raise ValueError(f"{names()[number]} is a null pointer")
        if device < 0:
            raise ValueError(
                f"{names()[number]} must be in a GPU's memory, and {address:#x} is not"
            )
        if address % ALIGNMENT:
            raise ValueError(
                f"{names()[number]} must be aligned to {ALIGNMENT} bytes, got {address:#x}"
            )
        if device != devices[first]:
            other = f"{names()[first]} on GPU {devices[first]}"
            raise ValueError(f"{names()[number]} is on GPU {device}, and {other}")
    return 0 if first is None else devices[first]


def _handle(stream: Any) -> int:
    if type(stream) is int and 0 <= stream < 2**64:
        return stream
    for attribute in ("ptr", "cuda_stream"):
        stream = getattr(stream, attribute, stream)
    if hasattr(stream, "__cuda_stream__"):
        stream = stream.__cuda_stream__()[1]
    try:
        return _natural(stream)
    except TypeError:
        raise TypeError(f"stream must be a CUDA stream or its handle, got {stream!r}") from None
