"""Top-k on our kernel."""

import math

import jax
import jax.numpy as jnp

from cudnn_jax._primitive.declaration import Arrays, Request
from cudnn_jax._runtime import kernels
from cudnn_jax._runtime.step import Unsupported
from cudnn_jax.ops._sparse.top_k.definition import Options

LARGEST_K = 4096
_ROOMY_LIST, _SLOTS_FOR_EACH_PICK = 2048, 16
_SLOTS_OF_A_WARP = 1024
_TILE_OF_A_WARP = _SLOTS_OF_A_WARP // 8  # A list that was just cut has room for as many.
_WARPS_AT_ONCE = 32 * kernels.PROCESSORS


def forward(arrays: Arrays, options: Options, request: Request) -> Arrays:
    *lead, columns = arrays["scores"].shape
    rows, k = math.prod(lead), min(options.k, columns)
    if k > LARGEST_K or max(rows, columns) > 2**30:
        raise Unsupported(f"it picks at most {LARGEST_K}, in up to 2**30 rows and columns")
    roomy = min(_SLOTS_FOR_EACH_PICK * max(kernels.power_of_two(k), 16), _ROOMY_LIST)
    capacity = max(2 * kernels.power_of_two(k), roomy)
    kept = k + capacity // 16
    capacity = min(capacity, kernels.power_of_two(columns))
    warps = kernels.blocks(capacity, _SLOTS_OF_A_WARP)
    programs = min(rows, _WARPS_AT_ONCE // warps)
    found = request.run(
        "cudnn_jax.ops._sparse.top_k.kernels:pick",
        arrays,
        {
            "indices": jax.ShapeDtypeStruct((*lead, options.k), jnp.int32),
            "lists": jax.ShapeDtypeStruct((programs, capacity, 2), jnp.int32),
        },
        [programs],
        warps=warps,
        ROWS=rows,
        COLUMNS=columns,
        K=options.k,
        KEPT=kept,
        CAPACITY=capacity,
        TILE=min(capacity, warps * _TILE_OF_A_WARP),
        MIRRORED=options.last_wins,
    )
    return {"indices": found["indices"]}
