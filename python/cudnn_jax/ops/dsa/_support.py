"""What the family's kernels refuse."""

import jax

from cudnn_jax._primitive.declaration import Request
from cudnn_jax._primitive.precision import Frozen, allows_tensor_cores
from cudnn_jax._runtime.step import FLOATS, Unsupported


def require_tensor_cores(x: jax.Array, precision: Frozen) -> None:
    if x.dtype.name not in FLOATS or not allows_tensor_cores(precision, x.dtype.name):
        raise Unsupported(f"it multiplies on tensor cores, so not {x.dtype} at {precision}")


def require_atomics(request: Request) -> None:
    if request.settings.reproducible:
        raise Unsupported("it adds up the gradients of listed keys in no fixed order")
