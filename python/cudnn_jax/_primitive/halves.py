"""Serving a call that is too large for one launch as two smaller calls."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from cudnn_jax._primitive.declaration import Arrays, Request, primal


def in_halves(
    dim: str, run: Callable[[Arrays], Arrays], arrays: Arrays, request: Request
) -> Arrays:
    """Calls `run` on each half of the parallel dimension `dim`, and joins the results."""
    axes = {name: dims.index(dim) for name, dims in request.op.dims.items() if dim in dims}
    sizes = {n: x.shape[axes[n]] if n in axes else 1 for n, x in arrays.items()}
    # An entry of the shortest array, such as a key head, stays with all that it serves.
    units = min(size for size in sizes.values() if size > 1)

    def part(name: str, start: int, stop: int) -> jax.Array:
        if sizes[name] == 1:
            return arrays[name]
        run_length = sizes[name] // units
        return jax.lax.slice_in_dim(
            arrays[name], start * run_length, stop * run_length, 1, axes[name]
        )

    def join(name: str, first: jax.Array, second: jax.Array) -> jax.Array:
        if name in axes and sizes.get(primal(name)) != 1:
            return jnp.concatenate([first, second], axes[name])
        return jnp.maximum(first, second) if name in request.op.maxima else first + second

    first, second = (
        run({name: part(name, *bounds) for name in arrays})
        for bounds in ((0, units // 2), (units // 2, units))
    )
    return {name: join(name, first[name], second[name]) for name in request.wanted}
