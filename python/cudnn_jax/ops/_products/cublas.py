"""Products of FP8 factors, in the form that XLA hands to cuBLAS.

Unless a dot names an FP8 algorithm, XLA's own kernels take it, and widen its factors.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import DotAlgorithmPreset

from cudnn_jax._primitive import config, ffi
from cudnn_jax._runtime import native
from cudnn_jax._runtime.step import Unsupported

_OLDEST_GPU = 89


def in_fp8(
    plain: jax.Array,
    multiply: Callable[[DotAlgorithmPreset], jax.Array],
    dtypes: Sequence[Any],
    sizes: Sequence[Any],
    *,
    is_precise: bool,
) -> jax.Array:
    """`plain`, with its derivatives, but computed by `multiply` where tensor cores can.

    `sizes` are M, K and N. Unless it `is_precise`, a sum has less than float32's precision.
    """
    if config.current().device is not None:  # The call is from outside JAX, and has no XLA.
        return plain
    # XLA refuses the algorithm for a vector, which is what a shard may be left with.
    is_matrix = all(isinstance(size, int) and size > jax.device_count() for size in sizes)
    if not (is_matrix and jnp.float8_e4m3fn in dtypes and _has_tensor_cores()):
        return plain
    algorithm = DotAlgorithmPreset["ANY_F8_ANY_F8_F32" + ("" if is_precise else "_FAST_ACCUM")]
    value = jax.lax.platform_dependent(
        jax.lax.stop_gradient(plain), cuda=lambda _: multiply(algorithm), default=lambda y: y
    )
    return standing_for(plain, value)


def _has_tensor_cores() -> bool:
    device = ffi.planning_device()
    with contextlib.suppress(Unsupported):
        return device is not None and native.compute_capability(device) >= _OLDEST_GPU
    return False


@jax.custom_jvp
def standing_for(exact: jax.Array, rounded: jax.Array) -> jax.Array:
    """`rounded`, with the derivatives of `exact`."""
    return rounded


standing_for.defjvp(lambda primals, tangents: (standing_for(*primals), tangents[0]))
