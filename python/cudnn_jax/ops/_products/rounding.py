"""Rounding an array to FP8 in both layouts: tensor cores sum FP8 only along the last axis."""

import functools
import math

import jax
import jax.numpy as jnp

from cudnn_jax._primitive import apply
from cudnn_jax._primitive.declaration import Arrays, Op, Pass, Request
from cudnn_jax._runtime import kernels
from cudnn_jax.ops._products import op

_TILE = (64, 64)


def to_fp8(x: jax.Array, scale: jax.Array, dtype: str, request: Request | None) -> Arrays:
    """`x / scale` as "rounded", the same with its last axis first as "transposed", and the "amax"
    of `x`. None of them has a gradient. With no `request` it is plain JAX."""
    arrays = jax.lax.stop_gradient({"x": x, "scale": scale})
    if request is None:
        return _define(arrays, dtype)
    stage = _declare(x.ndim)
    return apply.stage(stage, "forward", arrays, dtype, request.wanting(*stage.outputs))


@functools.cache
def _declare(rank: int) -> Op:
    *rows, last = dims = [f"axis{axis}" for axis in range(rank)]
    return Op(
        name="round_to_fp8",
        inputs={"x": " ".join(dims), "scale": ""},
        outputs={"rounded": " ".join(dims), "transposed": " ".join([last, *rows]), "amax": ""},
        maxima=frozenset({"amax"}),
        parallel=tuple(dims),
        forward=Pass(_define, {"triton": _launch}),
        backward=None,
    )


def _define(arrays: Arrays, dtype: str) -> Arrays:
    rounded = op.saturated(arrays["x"].astype(jnp.float32) * (1 / arrays["scale"]), dtype)
    # XLA's kernel that both rounds and transposes is slower than one for each.
    rounded = jax.lax.optimization_barrier(rounded)
    transposed = jnp.moveaxis(rounded, -1, 0)
    return {"rounded": rounded, "transposed": transposed, "amax": op.amax(arrays["x"])}


def _launch(arrays: Arrays, dtype: str, request: Request) -> Arrays:
    x = arrays["x"]
    sizes = math.prod(x.shape[:-1]), x.shape[-1]
    programs = math.prod(map(kernels.blocks, sizes, _TILE))
    types = jax.eval_shape(functools.partial(_define, dtype=dtype), arrays)
    types["amax"] = jax.ShapeDtypeStruct((programs,), jnp.float32)
    reads = {"x": x, "scale": arrays["scale"].reshape(1)}
    found = request.run(
        "cudnn_jax.ops._products.kernels:round_to_fp8",
        reads,
        {name: types[name] for name in request.wanted},
        [programs],
        ROWS=sizes[0],
        COLUMNS=sizes[1],
        TILE=_TILE,
        LARGEST=float(jnp.finfo(dtype).max),
    )
    return {name: y.max() if name == "amax" else y for name, y in found.items()}
