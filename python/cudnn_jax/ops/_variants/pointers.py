"""The memory and the streams of other libraries, read and checked."""

import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from cudnn_jax._primitive import config
from cudnn_jax._runtime import native
from cudnn_jax._runtime.sequence import ALIGNMENT
from cudnn_jax.ops._variants import arguments

_INTERFACE = "__cuda_array_interface__"
WANTED = f"a standalone.Pointer or an object with {_INTERFACE}"
_NAMES = {np.dtype(x).str: np.dtype(x).name for x in "?bBhHiIlLefd"}


@dataclasses.dataclass(frozen=True)
class Pointer:
    """A row-major array in a GPU's memory, at an address that is a multiple of 16.

    >>> cudnn_jax.standalone.Pointer(0x7F0000000000, [2, 8], jnp.bfloat16)
    Pointer(address=139637976727552, shape=(2, 8), dtype='bfloat16')
    """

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


def _natural(x: Any) -> int:
    if isinstance(x, bool) or not 0 <= operator.index(x) < 2**64:
        raise TypeError
    return operator.index(x)


def is_array(x: Any) -> bool:
    return type(x) is Pointer or hasattr(type(x), _INTERFACE) or hasattr(x, _INTERFACE)


def has_a_type(x: Any) -> bool:
    is_typed = (
        hasattr(x, "shape")
        and hasattr(x, "dtype")
        and not isinstance(x, np.generic | type | np.dtype)
    )
    return is_typed or is_array(x)


def describe(x: Any, name: str = "") -> tuple[int, tuple[int, ...], str, bool]:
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


def devices_of(addresses: list[int]) -> list[int]:
    """Emulation takes the host's memory for that of GPU 0."""
    return [0] * len(addresses) if config.current().emulate else native.devices_of(addresses)


def device_of(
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


def stream_handle(stream: Any) -> int:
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
