"""Which implementation comes first. The sizes are from timings on an H100, with cuDNN 9.19."""

import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp

from cudnn_jax._primitive.config import Settings
from cudnn_jax._primitive.launcher import is_symbolic
from cudnn_jax.ops._hardware import has_hopper
from cudnn_jax.ops._sdpa.options import Options
from cudnn_jax.ops._sdpa.triton import hopper, sight

_SHORTEST_SKIPPED = 512  # Below it a mask has too few blocks to pay for their plan.
_SHORTEST_FLOAT32 = 512  # cuDNN's float32 kernel is slow, but ours is tuned for long rows only.
_SHORTEST_BIASED, _SHORTEST_BAND, _SHORTEST_BAND_FORWARD = 32, 256, 1024
_NARROW = 64


def prefers(arrays: Mapping[str, Any], options: Options, settings: Settings) -> str:
    query = arrays["query"]
    if is_symbolic(list(arrays.values())):
        return "cudnn"
    is_long_float32 = query.dtype == jnp.float32 and query.shape[1] >= _SHORTEST_FLOAT32
    if is_long_float32 or _has_a_costly_mask(arrays):
        return "triton"
    if settings.device is not None:  # Outside JAX lengths vary freely, and each would compile.
        return "cudnn"
    tests = _wins_with_wide_heads, _wins_with_narrow_heads
    return "triton" if any(wins(arrays, options, settings) for wins in tests) else "cudnn"


def _has_a_costly_mask(arrays: Mapping[str, Any]) -> bool:
    """cuDNN takes one bias, and computes every tile under it."""
    (batch, queries, _, _), keys = arrays["query"].shape, arrays["key"].shape[1]
    shapes = [arrays[name].shape for name in ("mask", "bias") if name in arrays]
    if shapes and "query_segments" in arrays:
        shapes.append((batch, 1, queries, keys))
    elif "mask" not in arrays:
        return False
    joint = list(map(max, *shapes, (1,) * 4))
    return math.prod(joint) > max(map(math.prod, shapes)) or min(joint[2:]) >= _SHORTEST_SKIPPED


def _wins_with_wide_heads(arrays: Mapping[str, Any], options: Options, settings: Settings) -> bool:
    """With lengths or segments, ours would first zero the padding in copies."""
    return sight.band(arrays, options) is not None and hopper.serves(arrays, options, settings)


def _wins_with_narrow_heads(
    arrays: Mapping[str, Any], options: Options, settings: Settings
) -> bool:
    """A small call would not repay the compiling of our kernels for its shape."""
    query, key, value = (arrays[name] for name in ("query", "key", "value"))
    band, width = sight.band(arrays, options), max(key.shape[3], value.shape[3])
    if band is None or width > _NARROW or not hopper.is_plain_and_large(arrays, options):
        return False
    length = min(query.shape[1], key.shape[1])
    shortest = _SHORTEST_BAND if "d_out" in arrays else _SHORTEST_BAND_FORWARD
    is_banded = band != (None, None) and width > _NARROW // 2 and length >= shortest
    return (is_banded or ("bias" in arrays and length >= _SHORTEST_BIASED)) and has_hopper(settings)
