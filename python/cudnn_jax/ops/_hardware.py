"""What our kernels ask of the GPU, and of a call's settings."""

import jax

from cudnn_jax._primitive import ffi
from cudnn_jax._primitive.config import Settings
from cudnn_jax._primitive.declaration import Request
from cudnn_jax._primitive.precision import Frozen, allows_tensor_cores
from cudnn_jax._runtime import native
from cudnn_jax._runtime.step import FLOATS, Unsupported

_HOPPER = 90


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
