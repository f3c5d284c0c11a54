"""Tiles of gathered rows."""

import triton
import triton.language as tl

from cudnn_jax.ops._rounding_kernels import as_factor


@triton.jit
def places(rows, exists, first, SIZE: tl.constexpr, WIDTH: tl.constexpr):
    """Of `SIZE` columns from `first`, in a matrix of `WIDTH`: the offsets, and which are inside."""
    column = first + tl.arange(0, SIZE)[None, :]
    return rows[:, None] * WIDTH + column, exists[:, None] & (column < WIDTH)


@triton.jit
def factor(x, rows, exists, first, SIZE: tl.constexpr, WIDTH: tl.constexpr):
    at, is_inside = places(rows, exists, first, SIZE, WIDTH)
    return as_factor(tl.load(x + at, is_inside, 0.0), x.dtype.element_ty)


@triton.jit
def store(x, rows, exists, first, tile, WIDTH: tl.constexpr):
    at, is_inside = places(rows, exists, first, tile.shape[1], WIDTH)
    tl.store(x + at, tile.to(x.dtype.element_ty), is_inside)


@triton.jit
def add(x, rows, exists, first, tile, WIDTH: tl.constexpr):
    at, is_inside = places(rows, exists, first, tile.shape[1], WIDTH)
    tl.atomic_add(x + at, tile, is_inside, sem="relaxed")
