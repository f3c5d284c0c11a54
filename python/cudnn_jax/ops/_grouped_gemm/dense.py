"""`gemm_glu` on the grouped kernels, as one group of all its rows."""

import math

import jax.numpy as jnp

from cudnn_jax._primitive.declaration import Arrays, Direction, Request, primal
from cudnn_jax._runtime.step import FP8, Unsupported
from cudnn_jax.ops._grouped_gemm import triton
from cudnn_jax.ops._products.op import Options


def run(direction: Direction, arrays: Arrays, options: Options, request: Request) -> Arrays:
    (*lead, depth), columns = arrays["x"].shape, arrays["gate_weight"].shape[-1]
    rows = math.prod(lead)
    if options.out_dtype in FP8:
        raise Unsupported("it gives no FP8 result")
    grouped = {
        "group_sizes": jnp.full((1, 1), rows, jnp.int32),
        "rows": jnp.arange(rows, dtype=jnp.int32)[None],
        "groups": jnp.zeros((1, 1), jnp.int32),
    }
    for name, x in arrays.items():
        if name.endswith(("weight", "bias")):
            shape = (depth, columns) if name.endswith("weight") else (columns,)
            if x.shape != shape:
                raise Unsupported(f"it takes one {name} of {list(shape)} for all rows")
            grouped[name] = x[None, None]
        else:
            grouped[_grouped_name(name)] = x.reshape(1, rows, x.shape[-1])

    wanting = request.wanting(*map(_grouped_name, request.wanted))
    results = getattr(triton, direction)(grouped, options, wanting)
    shapes = {name: x.shape for name, x in arrays.items()}
    return {
        name: results[_grouped_name(name)].reshape(shapes.get(primal(name), (*lead, columns)))
        for name in request.wanted
    }


def _grouped_name(name: str) -> str:
    return {"x": "a", "d_x": "d_a"}.get(name, name)
