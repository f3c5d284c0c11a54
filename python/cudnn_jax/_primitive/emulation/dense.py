"""cuDNN's convolutions, matmul, pooling, reductions and norms. Tensors are `[n, c, *space]`."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from cudnn_jax._primitive.declaration import Arrays
from cudnn_jax._runtime.step import Node

Dims = Mapping[str, tuple[int, ...]]


def evaluate(node: Node, values: Arrays, dims: Dims) -> Arrays:
    inputs = {port: values[name].astype(jnp.float32) for port, name in node.inputs.items()}
    shapes = {port: dims[name] for port, name in node.outputs.items()}
    outputs = NODES[node.kind](inputs, shapes, **node.attributes)
    if any(outputs[port].shape != shape for port, shape in shapes.items()):
        raise AssertionError(f"{node} does not give {shapes}")
    return {name: outputs[port] for port, name in node.outputs.items()}


def _conv(inputs: Arrays, _: Dims, before: Any, after: Any, strides: Any, dilation: Any) -> Arrays:
    x, w = inputs["x"], inputs["w"]
    assert min(*before, *after) >= 0
    y = jax.lax.conv_general_dilated(
        x,
        w,
        strides,
        list(zip(before, after, strict=True)),
        rhs_dilation=dilation,
        feature_group_count=x.shape[1] // w.shape[1],
        precision="highest",
    )
    return {"y": y}


def _conv_gradient(port: str, inputs: Arrays, shapes: Dims, **attributes: Any) -> Arrays:
    def forward(unknown: jax.Array) -> jax.Array:
        return _conv(inputs | {port: unknown}, shapes, **attributes)["y"]

    _, pull_back = jax.vjp(forward, jnp.zeros_like(inputs["y"], shape=shapes[port]))
    return {port: pull_back(inputs["y"])[0]}


def _matmul(inputs: Arrays, _: Dims) -> Arrays:
    return {"y": jnp.matmul(inputs["a"], inputs["b"], precision="highest")}


def _grouped_matmul(inputs: Arrays, _: Dims) -> Arrays:
    y: Any = jnp.nan
    rows = jnp.arange(inputs["a"].shape[1], dtype=jnp.float32)[None, :, None]
    for b, start in zip(inputs["b"], inputs["starts"].ravel(), strict=True):
        y = jnp.where(rows >= start, jnp.matmul(inputs["a"], b[None], precision="highest"), y)
    return {"y": y}


def _pool(
    inputs: Arrays, _: Dims, mode: str, window: Any, strides: Any, before: Any, after: Any
) -> Arrays:
    assert mode == "mean"
    padding = [(0, 0), (0, 0), *zip(before, after, strict=True)]
    y = jax.lax.reduce_window(
        inputs["x"], 0.0, jax.lax.add, (1, 1, *window), (1, 1, *strides), padding
    )
    return {"y": y / math.prod(window)}


def _axes_of_one(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(axis for axis, size in enumerate(shape) if size == 1)


def _reduce(inputs: Arrays, shapes: Dims, mode: str) -> Arrays:
    reduce: Any = {"sum": jnp.sum, "prod": jnp.prod, "min": jnp.nanmin, "max": jnp.nanmax}[mode]
    return {"y": reduce(inputs["x"], _axes_of_one(shapes["y"]), keepdims=True)}


def _norm(inputs: Arrays, shapes: Dims, mode: str, epsilon: float) -> Arrays:
    x, axes = inputs["x"], _axes_of_one(shapes["inverse"])
    mean = x.mean(axes, keepdims=True) * (mode != "rms")
    inverse = jax.lax.rsqrt(jnp.square(x - mean).mean(axes, keepdims=True) + epsilon)
    y = (x - mean) * inverse * inputs["weight"] + inputs.get("bias", 0)
    return {"y": y, "mean": mean, "inverse": inverse}


def _norm_backward(inputs: Arrays, _: Dims, mode: str) -> Arrays:
    dy, weight, inverse = inputs["dy"], inputs["weight"], inputs["inverse"]
    normal = (inputs["x"] - inputs.get("mean", 0)) * inverse
    mean = functools.partial(jnp.mean, axis=_axes_of_one(inverse.shape), keepdims=True)
    total = functools.partial(jnp.sum, axis=(0, 2, 3), keepdims=True)
    dx = dy * weight - normal * mean(dy * weight * normal) - mean(dy * weight) * (mode != "rms")
    return {"dx": dx * inverse, "dweight": total(dy * normal), "dbias": total(dy)}


NODES: dict[str, Callable[..., Arrays]] = {
    "conv": _conv,
    "conv_data_gradient": functools.partial(_conv_gradient, "x"),
    "conv_weight_gradient": functools.partial(_conv_gradient, "w"),
    "grouped_matmul": _grouped_matmul,
    "matmul": _matmul,
    "norm": _norm,
    "norm_backward": _norm_backward,
    "pool": _pool,
    "reduce": _reduce,
}
