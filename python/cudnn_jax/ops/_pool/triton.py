"""Pooling on our kernels. cuDNN's max pooling drops NaN."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from cudnn_jax._primitive.declaration import Arrays, Request
from cudnn_jax._runtime import kernels
from cudnn_jax._runtime.step import Step, Unsupported
from cudnn_jax.ops._pool.definition import Options

# A tile's elements, and its warps.
_CONFIGURATIONS = [(1024, 4), (1024, 2), (2048, 8)]
_WIDEST_BLOCK = 256
_MOST_UNROLLED = 27
_MOST_PIXELS = 2**31 - 2**16


def forward(arrays: Arrays, options: Options, request: Request) -> Arrays:
    types = jax.eval_shape(lambda arrays: request.op.define("forward", arrays, options), arrays)
    writes = {name: types[name] for name in request.wanted}
    shapes = arrays["x"].shape, types["out"].shape
    return _launch("forward", arrays, writes, *shapes, options, request)


def backward(arrays: Arrays, options: Options, request: Request) -> Arrays:
    reads: Arrays = {name: arrays[name] for name in ("d_out", "taps") if name in arrays}
    shapes = arrays["x"].shape, arrays["out"].shape
    return _launch("backward", reads, {"d_x": arrays["x"]}, *shapes, options, request)


def _launch(
    function: str,
    reads: Arrays,
    writes: Mapping[str, Any],
    shape: tuple[int, ...],
    pooled: tuple[int, ...],
    options: Options,
    request: Request,
) -> Arrays:
    windows, channels = options.windows, shape[-1]
    axes, pads = len(windows.window), windows.pads(shape)
    padded = [size + sum(pair) for size, pair in zip(shape, pads, strict=True)]
    if max(math.prod(padded[:-1]), math.prod(shape[:-1])) > _MOST_PIXELS:
        raise Unsupported("it takes fewer than 2**31 pixels")
    pixels = math.prod((pooled if function == "forward" else shape)[:-1])
    reaches = windows.window
    if function == "backward":
        reaches = tuple(map(kernels.blocks, windows.window, windows.strides))
    width = min(kernels.power_of_two(channels), _WIDEST_BLOCK)

    def triple(sizes: Sequence[int], fill: int = 1) -> tuple[int, ...]:
        return (fill,) * (3 - axes) + tuple(map(int, sizes))

    def step(elements: int, warps: int) -> Step:
        height = min(elements // width, kernels.power_of_two(pixels))
        return kernels.step(
            f"cudnn_jax.ops._pool.kernels:{function}",
            reads,
            writes,
            [kernels.blocks(pixels, height) * kernels.blocks(channels, width)],
            warps=warps,
            IS_MAX=request.op.name == "max_pool",
            COUNTS_PADDING=options.counts_padding,
            BATCH=math.prod(shape[: -1 - axes]),
            CHANNELS=channels,
            SPACE=triple(windows.space(shape)),
            POOLED=triple(windows.space(pooled)),
            WINDOW=triple(windows.window),
            STRIDES=triple(windows.strides),
            PADDING=triple([before for before, _ in pads[-1 - axes : -1]], 0),
            TILE=(height, width),
            UNROLL=math.prod(reaches) if math.prod(reaches) <= _MOST_UNROLLED else 8,
        )

    return request.launch(kernels.one_of(step(*each) for each in _CONFIGURATIONS), reads)
