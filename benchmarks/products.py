"""Convolutions and matmuls with their epilogues, against the same code in plain JAX."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.harness import OURS, Function, Row
from cudnn_jax import graph, ops

PEER = "plain JAX"
E4M3 = jnp.float8_e4m3fn

# Each distinct layer, as the size of its input, its window and stride, and its channels.
_RESNET_50 = [
    (224, 7, 2, 3, 64),
    *[(56, 1, 1, 64, 64), (56, 3, 1, 64, 64), (56, 1, 1, 64, 256), (56, 1, 1, 256, 64)],
    *(
        layer
        for size, width in ((56, 128), (28, 256), (14, 512))
        for layer in (
            (size, 1, 1, 2 * width, width),
            (size, 3, 2, width, width),
            (size, 1, 2, 2 * width, 4 * width),
            (size // 2, 1, 1, width, 4 * width),
            (size // 2, 1, 1, 4 * width, width),
            (size // 2, 3, 1, width, width),
        )
    ),
]


def _conv(
    name: str,
    layer: tuple[int, ...],
    activation: str = "relu",
    *,
    groups: int = 1,
    has_skip: bool = False,
) -> Row:
    size, window, stride, channels, features = layer
    x, weight = (128, size, size, channels), (window, window, channels // groups, features)
    out = (128, size // stride, size // stride, features)

    def ours(x: jax.Array, weight: jax.Array, bias: jax.Array, skip: Any = None) -> jax.Array:
        options: Any = {"strides": stride, "groups": groups, "activation": activation}
        return ops.conv_forward_jax(x, weight, bias, skip=skip, **options)

    def plain(x: jax.Array, weight: jax.Array, bias: jax.Array, skip: Any = None) -> jax.Array:
        options: Any = {
            "dimension_numbers": ("NHWC", "HWIO", "NHWC"),
            "feature_group_count": groups,
        }
        y = jax.lax.conv_general_dilated(x, weight, (stride, stride), "SAME", **options) + bias
        return getattr(jax.nn, activation)(y if skip is None else y + skip)

    words = [f"{list(x)} to {features}", f"{window}x{window}", *[f"stride {stride}"] * (stride > 1)]
    words += ["depthwise"] * (groups > 1) + ["skip"] * has_skip + ["bias", activation]
    flops = 2 * math.prod(out) * math.prod(weight[:-1])
    shapes = (x, weight, (features,), *[out] * has_skip)
    candidates = {OURS: ours, PEER: plain}
    return Row(
        name, ", ".join(words), shapes, candidates, flops, 2 * flops, out_shape=out, weights=(1,)
    )


def _matmul(
    name: str, words: str, sizes: tuple[int, int, int], ours: Function, plain: Function
) -> Row:
    m, k, n = sizes
    return Row(
        name,
        f"{m} x {k} x {n}, {words}",
        ((m, k), (k, n), (n,)),
        {OURS: ours, PEER: plain},
        2 * m * k * n,
        4 * m * k * n,
        out_shape=(m, n),
        weights=(1,),
    )


def _dense(name: str, sizes: tuple[int, int, int], activation: str) -> Row:
    def plain(a: jax.Array, b: jax.Array, bias: jax.Array) -> jax.Array:
        return getattr(jax.nn, activation)(a @ b + bias)

    ours = functools.partial(ops.matmul_forward_jax, activation=activation)
    return _matmul(name, f"bias, {activation}", sizes, ours, plain)


def _swiglu() -> Row:
    def plain(x: jax.Array, gate: jax.Array, up: jax.Array) -> jax.Array:
        return jax.nn.silu(x @ gate) * (x @ up)

    row = _matmul("matmul/swiglu", "twice", (8192, 4096, 14336), ops.gemm_glu_forward_jax, plain)
    shapes = (*row.shapes[:2], row.shapes[1])
    return dataclasses.replace(
        row, shapes=shapes, weights=(1, 2), flops=2 * row.flops, backward_flops=4 * row.flops
    )


def _fp8() -> Row:
    def ours(a: jax.Array, b: jax.Array, _: jax.Array, scale: jax.Array) -> Any:
        options: Any = {"a_scale": scale, "b_scale": scale, "activation": "gelu"}
        result = ops.matmul_forward_jax(a, b, **options, return_amax=True)
        return result.out, result.amax

    def plain(a: jax.Array, b: jax.Array, _: jax.Array, scale: jax.Array) -> Any:
        # With no algorithm named, XLA would widen the factors.
        options: Any = {"precision": "ANY_F8_ANY_F8_F32_FAST_ACCUM"}
        product = jnp.matmul(a, b, **options, preferred_element_type=jnp.bfloat16)
        out = jax.nn.gelu(product * (scale * scale).astype(jnp.bfloat16))
        return out, jnp.abs(out).max().astype(jnp.float32)

    def narrowed(a: jax.Array, b: jax.Array, bias: jax.Array) -> list[jax.Array]:
        return [(8 * a).astype(E4M3), (8 * b).astype(E4M3), bias]

    row = _matmul("matmul/fp8", "FP8, scales, gelu, amax", (16384, 4096, 4096), ours, plain)
    return dataclasses.replace(
        row,
        backward_flops=None,
        constants={"scale": np.float32(1 / 8)},
        prepare=dict.fromkeys(row.candidates, narrowed),
    )


def _int8() -> Row:
    def ours(a: jax.Array, b: jax.Array, scale: jax.Array) -> jax.Array:
        return ops.matmul_forward_jax(a, b, b_scale=scale)

    def plain(a: jax.Array, b: jax.Array, scale: jax.Array) -> jax.Array:
        return (a @ b.astype(a.dtype)) * scale

    def narrowed(a: jax.Array, b: jax.Array, scale: jax.Array) -> list[jax.Array]:
        return [a, (1024 * b).astype(jnp.int8), scale]

    row = _matmul("matmul/int8", "int8 weights, scales", (256, 8192, 28672), ours, plain)
    moved = 8192 * 28672 + 2 * 256 * (8192 + 28672)
    prepare = dict.fromkeys(row.candidates, narrowed)
    return dataclasses.replace(row, backward_flops=None, prepare=prepare, moved_bytes=moved)


def _mlp() -> Row:
    def plain(x: jax.Array, up: jax.Array, bias: jax.Array, down: jax.Array) -> jax.Array:
        return x + jax.nn.gelu(x @ up + bias) @ down

    m, k, n = 16384, 1024, 4096
    return Row(
        "fuse/mlp",
        f"{m} x {k} x {n} and back, bias, gelu, skip",
        ((m, k), (k, n), (n,), (n, k)),
        {OURS: graph.fuse(plain), PEER: plain},
        4 * m * k * n,
        8 * m * k * n,
        weights=(1, 3),
    )


def rows() -> list[Row]:
    listed = [
        _conv("conv/relu", (56, 3, 1, 128, 128)),
        _conv("conv/silu", (56, 3, 1, 128, 128), "silu"),
        _conv("conv/skip", (56, 1, 1, 64, 256), has_skip=True),
        _conv("conv/depthwise", (56, 7, 1, 96, 96), "gelu", groups=96),
        _conv("conv/patches", (224, 16, 16, 3, 768)),
        _dense("matmul/gelu", (16384, 1024, 4096), "gelu"),
        _dense("matmul/silu", (16384, 4096, 4096), "silu"),
        _swiglu(),
        _fp8(),
        _int8(),
        _mlp(),
        *(_conv(f"resnet50/{place}", layer) for place, layer in enumerate(_RESNET_50, 1)),
    ]
    return [dataclasses.replace(row, is_tuned=True, loops_if_short=True) for row in listed]
