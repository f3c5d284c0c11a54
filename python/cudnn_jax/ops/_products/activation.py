"""The way back through a named activation, with the bias's gradient, in one pass of our kernel."""

import math

import jax
import jax.numpy as jnp

from cudnn_jax._primitive.declaration import Arrays, Request
from cudnn_jax._runtime import kernels

_TILE = (64, 64)


def pull_back(name: str, arrays: Arrays, request: Request) -> Arrays:
    """The gradients "d_linear", and "d_bias" if that is wanted and has an entry for each column."""
    linear = arrays["linear"]
    sizes = math.prod(linear.shape[:-1]), linear.shape[-1]
    tiles = list(map(kernels.blocks, sizes, _TILE))
    reads, writes = {"d_out": arrays["d_out"], "linear": linear}, {}
    if "d_bias" in request.wanted and arrays["bias"].shape == sizes[1:]:
        writes["d_bias"] = jax.ShapeDtypeStruct((tiles[0], sizes[1]), jnp.float32)
    results = request.run(
        "cudnn_jax.ops._products.kernels:through_activation",
        reads,
        {"d_linear": linear, **writes},
        [math.prod(tiles)],
        ROWS=sizes[0],
        COLUMNS=sizes[1],
        TILE=_TILE,
        ACTIVATION=name,
    )
    return results | {each: results[each].sum(0).astype(arrays["bias"].dtype) for each in writes}
