"""FP8 attention as wider attention between two conversions. A number is `stored * scale`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from cudnn_jax._primitive.declaration import Arrays
from cudnn_jax._runtime.step import FP8
from cudnn_jax.ops._arrays import largest_magnitude

INPUTS = ("query", "key", "value")


def is_fp8(x: Any) -> bool:
    return x.dtype.name in FP8


def gradient_scales(arrays: Arrays) -> Arrays:
    """Unless they are given, those that make each the gradient of the stored numbers."""
    if "gradient_scales" in arrays:
        return dict(zip((*INPUTS, "out"), arrays["gradient_scales"], strict=True))
    return {name: 1 / arrays[f"{name}_scale"] for name in (*INPUTS, "out")}


def forward(attend: Callable[[Arrays], Arrays], arrays: Arrays, wide: Any) -> Arrays:
    if not is_fp8(arrays["query"]):
        return attend(arrays)
    results = attend(arrays | _widened(arrays, INPUTS, wide))
    out = _stored(results["out"], arrays["out_scale"], arrays["query"].dtype)
    return results | {"out": out, "amax": largest_magnitude(results["out"])}


def backward(attend: Callable[[Arrays], Arrays], arrays: Arrays, wide: Any) -> Arrays:
    if not is_fp8(arrays["query"]):
        return attend(arrays)
    scales, dtype = gradient_scales(arrays), arrays["d_out"].dtype
    d_out = arrays["d_out"].astype(jnp.float32) * scales["out"]
    real = attend(arrays | _widened(arrays, (*INPUTS, "out"), wide) | {"d_out": d_out.astype(wide)})
    gradients = {f"d_{name}": _stored(real[f"d_{name}"], scales[name], dtype) for name in INPUTS}
    for name, d_real in {**{name: real[f"d_{name}"] for name in INPUTS}, "out": -d_out}.items():
        terms = d_real * arrays[name].astype(jnp.float32)
        is_unused = (d_real == 0) | (arrays[name] == 0)  # The other may be NaN, in padding.
        gradients[f"d_{name}_scale"] = jnp.where(is_unused, 0, terms).sum()
    amaxes = [largest_magnitude(real[f"d_{name}"]) for name in INPUTS]
    return real | gradients | {"d_gradient_scales": with_room_for_d_out(amaxes)}


def with_room_for_d_out(amaxes: list[jax.Array]) -> jax.Array:
    """The gradients' largest magnitudes travel as the cotangent of their scales."""
    return jnp.pad(jnp.stack(amaxes), (0, 1))


def _widened(arrays: Arrays, names: tuple[str, ...], wide: Any) -> Arrays:
    return {n: (arrays[n].astype(jnp.float32) * arrays[f"{n}_scale"]).astype(wide) for n in names}


def _stored(x: jax.Array, scale: jax.Array, dtype: Any) -> jax.Array:
    """Saturates, as cuDNN does. Like rounding, that is not differentiated."""
    x, largest = x.astype(jnp.float32) / scale, float(jnp.finfo(dtype).max)
    fixed = jax.lax.stop_gradient(x)
    return (jnp.clip(fixed, -largest, largest) + jnp.where(jnp.isinf(fixed), 0, x - fixed)).astype(
        dtype
    )
