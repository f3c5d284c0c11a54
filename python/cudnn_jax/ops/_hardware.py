"""What our kernels ask of the GPU, and of a call's settings."""

import dataclasses

import jax

from cudnn_jax._primitive import ffi
from cudnn_jax._primitive.config import Settings
from cudnn_jax._primitive.declaration import Request
from cudnn_jax._primitive.precision import Frozen, allows_tensor_cores
from cudnn_jax._runtime import native
from cudnn_jax._runtime.step import FLOATS, Unsupported

_HOPPER = 90
_EXACT = (jax.lax.Precision.HIGHEST, jax.lax.DotAlgorithmPreset.F32_F32_F32)


def has_hopper(settings: Settings) -> bool:
    """Emulation runs the general kernels, since Gluon has no interpreter."""
    device = None if settings.emulate else ffi.planning_device()
    try:
        return device is not None and native.compute_capability(device) == _HOPPER
    except Unsupported:  # A library is missing, which the first launch will say.
        return False


def require_tensor_cores(x: jax.Array, precision: Frozen) -> None:
    if x.dtype.name not in FLOATS:
        raise Unsupported(f"it has no kernel for {x.dtype}")
    if not allows_tensor_cores(precision, x.dtype.name):
        raise Unsupported("its products are on tensor cores, which this precision excludes")


def require_atomics(request: Request) -> None:
    if request.settings.reproducible:
        raise Unsupported("it adds up the gradients of listed keys in no fixed order")


@dataclasses.dataclass(frozen=True)
class Tile:
    """Of a product."""

    rows: int
    columns: int
    depth: int
    stages: int
    warps: int


def dot_precision(dtype: str, precision: Frozen) -> str:
    """As Triton names it. Exact float32 runs without tensor cores."""
    if dtype not in FLOATS:
        raise Unsupported(f"it has no {dtype} kernel; use float32, bfloat16 or float16")
    if allows_tensor_cores(precision, dtype):
        return "tf32"
    if dtype != "float32" or precision not in _EXACT:
        raise Unsupported(f"it has no {dtype} kernel for precision={precision}")
    return "ieee"
