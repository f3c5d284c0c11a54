"""The calls that cuDNN's FP8 kernels take. Each function raises `Unsupported` for the others."""

import jax
import jax.numpy as jnp

from cudnn_jax._primitive.declaration import Arrays, Request
from cudnn_jax._runtime.step import Unsupported
from cudnn_jax.ops._sdpa import fp8, steps
from cudnn_jax.ops._sdpa.cudnn import launches, layouts, modifier, parts
from cudnn_jax.ops._sdpa.options import Options
from cudnn_jax.ops._sdpa.positions import PADDING

_TOO_WIDE_FOR_FP8 = PADDING | {"bias", "mask", "sinks", "seeds", "d_lse"}
_MAX_HEAD_DIM, _BACKWARD_HEAD_DIM = 256, 128


def forward(arrays: Arrays, options: Options, request: Request) -> Arrays:
    _require(max(_head_dims(arrays)) <= _MAX_HEAD_DIM and "max_logit" not in request.wanted)
    _require(arrays["query"].shape[1] > 1)
    layout = _layout(arrays, options, request, is_backward=False)
    with_stats, with_amax = "lse" in request.wanted, "amax" in request.wanted
    step = steps.forward(layout.problem, with_stats=with_stats, with_amax=with_amax)
    factors = _input_factors(arrays) | {"scale_o": 1 / arrays["out_scale"]}
    results = request.launch(step, layout.buffers | _as_buffers(factors))
    outputs = launches.outputs(layout, arrays, results)
    return outputs | {"amax": results["amax_o"].reshape(())} if with_amax else outputs


def backward(arrays: Arrays, options: Options, request: Request) -> Arrays:
    # The kernel stores the logits' gradient as it does d_out. Only e5m2 has the range for that.
    _require(
        arrays["d_out"].dtype == jnp.float8_e5m2 and _head_dims(arrays) == {_BACKWARD_HEAD_DIM}
    )
    _require(
        not request.settings.reproducible and not any(n.endswith("_scale") for n in request.wanted)
    )
    # It accepts a last tile that is not full, and then the query's gradient is wrong.
    _require(all(arrays[name].shape[1] % layouts.TILE == 0 for name in fp8.INPUTS))
    layout = _layout(arrays, options, request, is_backward=True)
    step = steps.backward(
        layout.problem, with_bias_gradient=False, reproducible=False, gradient_dtype="float8_e5m2"
    )
    scales = fp8.gradient_scales(arrays)
    # By Cauchy and Schwarz, no weights * (d_out . value - d_out . out) is larger.
    bound = 2 * _longest_row(arrays["d_out"]) * _longest_row(arrays["value"])
    bound = jnp.maximum(bound, 2.0**-40) * abs(
        scales["out"] * arrays["value_scale"] * options.scale
    )
    unit = jnp.maximum(bound / float(jnp.finfo(jnp.float8_e5m2).max), 2.0**-126)
    factors = _input_factors(arrays) | {f"scale_d{n[0]}": 1 / scales[n] for n in fp8.INPUTS}
    factors |= {"descale_o": arrays["out_scale"], "descale_do": scales["out"]}
    factors |= {"descale_dp": unit, "scale_dp": 1 / unit}
    buffers = launches.backward_buffers(
        layout, layout.real_queries, arrays["out"], arrays["d_out"], arrays["lse"]
    )
    results = request.launch(step, buffers | _as_buffers(factors))
    amaxes = fp8.with_room_for_d_out([results[f"amax_d{name}"].reshape(()) for name in "qkv"])
    return launches.gradients(layout, arrays, results) | {"d_gradient_scales": amaxes}


def _require(condition: bool) -> None:
    if not condition:
        raise Unsupported("it has no FP8 kernel for this call")


def _head_dims(arrays: Arrays) -> set[int]:
    return {arrays[name].shape[3] for name in fp8.INPUTS}


def _layout(
    arrays: Arrays, options: Options, request: Request, *, is_backward: bool
) -> layouts.Layout:
    _require(
        _TOO_WIDE_FOR_FP8.isdisjoint(arrays) and not parts.dims_to_split(arrays, options, request)
    )
    _require(not modifier.is_needed(arrays, options))  # cuDNN accepts one, and gets it wrong.
    return layouts.dense(arrays, options, is_backward=is_backward)


def _input_factors(arrays: Arrays) -> Arrays:
    # Weights are at most 1, and are stored in the query's dtype.
    weight_unit = jnp.float32(2.0 ** (1 - jnp.finfo(arrays["query"].dtype).maxexp))
    factors = {f"descale_{name[0]}": arrays[f"{name}_scale"] for name in fp8.INPUTS}
    # The kernel finds the largest logit before it scales them.
    is_positive = (factors["descale_q"] > 0) & (factors["descale_k"] > 0)
    factors["descale_q"] = jnp.where(is_positive, factors["descale_q"], jnp.nan)
    return factors | {"descale_s": weight_unit, "scale_s": 1 / weight_unit}


def _as_buffers(factors: Arrays) -> Arrays:
    return {name: x.reshape(1, 1, 1, 1) for name, x in factors.items()}


def _longest_row(x: jax.Array) -> jax.Array:
    return jnp.sqrt(jnp.square(x.astype(jnp.float32)).sum(-1).max())
