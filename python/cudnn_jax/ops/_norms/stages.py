"""A norm whose statistics span many rows: first its moments, then a rescaling.

The stages are ops, so that the moments of a sharded batch are merged between them.
"""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp

from cudnn_jax._primitive import apply
from cudnn_jax._primitive.declaration import Arrays, Op, Pass, Request, primal
from cudnn_jax.ops._norms import definition, triton
from cudnn_jax.ops._norms.definition import Options

OPERANDS = ("x", "weight", "bias", "pre_add", "gate", "skip")


def forward(arrays: Arrays, options: Options, request: Request) -> Arrays:
    moments, rescale = _declare(request.op)
    operands = {name: arrays[name] for name in OPERANDS if name in arrays}
    sums = ["sum"] * ("pre_add" in arrays)
    if "given_mean" in arrays:
        results = definition.given_statistics(arrays, options)
    else:
        summands = {"x": operands["x"], "pre_add": operands.pop("pre_add", None)}
        only_axes = Options(options.axes)
        results = apply.stage(
            moments, "forward", summands, only_axes, request.wanting("moments", *sums)
        )
        mean, variance = jnp.unstack(results["moments"], axis=-1)
        # If XLA rescales, it would otherwise compute these again for every element.
        results |= jax.lax.optimization_barrier(definition.statistics(mean, variance, options))
        rescale = _after_moments(rescale)
        operands["x"], sums = results.get("sum", operands["x"]), []
    operands |= {"mean": results["mean"], "inverse": results["inverse"]}
    request = request.wanting("out", *sums)
    return results | apply.stage(rescale, "forward", operands, _local(options), request)


def backward(arrays: Arrays, options: Options, request: Request) -> Arrays:
    _, rescale = _declare(request.op)
    names = ("weight", "bias", "gate", "skip", "mean", "inverse", "d_out")
    operands = {name: arrays[name] for name in names if name in arrays}
    operands["x"] = definition.normalized_input(arrays)
    d_sum = {"d_sum": arrays["d_sum"]} if "d_sum" in arrays else {}

    def run(operands: Arrays, options: Options, *wanted: str) -> Arrays:
        return apply.stage(rescale, "backward", operands, _local(options), request.wanting(*wanted))

    summands = [name for name in request.wanted if name in ("d_x", "d_pre_add")]
    given = [name for name in request.wanted if name.startswith("d_given")]
    others = [name for name in request.wanted if name not in summands + given]
    if "given_mean" in arrays:
        wanted = ["d_x"] * bool(summands) + ["d_mean", "d_inverse"] * bool(given)
        gradients = run(operands | d_sum, options, *wanted, *others)
        if given:
            gradients["d_given_mean"], gradients["d_given_variance"] = _d_moments(arrays, gradients)
    elif not summands:
        return run(operands, options, *others)
    else:
        gradients = run(operands, options, "d_mean", "d_inverse", *others)
        operands |= _through_statistics(arrays, gradients, options)
        if "d_skip" in gradients and gradients["d_skip"].dtype == arrays["d_out"].dtype:
            # It is the cotangent before the activation, so one array less is read.
            operands["d_out"] = gradients["d_skip"]
            del operands["skip"]
            options = dataclasses.replace(options, activation="identity")
        gradients |= run(operands | d_sum, options, "d_x")
    return gradients | {n: gradients["d_x"].astype(arrays[primal(n)].dtype) for n in summands}


def _through_statistics(arrays: Arrays, gradients: Arrays, options: Options) -> Arrays:
    """The cotangent that `x` gets from its statistics, as `offset + slope * (x - mean)`."""
    count = math.prod(arrays["x"].shape[axis] for axis in options.axes)
    d_mean, d_variance = (
        definition.over_peers(each, options) / count for each in _d_moments(arrays, gradients)
    )
    return {"offset": d_mean, "slope": 2 * d_variance}


def _d_moments(arrays: Arrays, gradients: Arrays) -> tuple[jax.Array, jax.Array]:
    """`saved` has cotangents too if the backward function is differentiated."""
    d_mean, d_inverse = (gradients[n] + arrays.get(n, 0) for n in ("d_mean", "d_inverse"))
    return d_mean, -0.5 * d_inverse * arrays["inverse"] ** 3


def _local(options: Options) -> Options:
    """Without what only the statistics depend on, so that more calls share a tuning."""
    return dataclasses.replace(options, epsilon=0.0, groups=None, axis_names=())


def _merge(moments: jax.Array, axes: tuple[str, ...]) -> jax.Array:
    return jnp.stack(definition.pooled_over_devices(moments[..., 0], moments[..., 1], axes), -1)


@functools.cache
def _after_moments(rescale: Op) -> Op:
    """Our kernel begins with what the moments left in L2, which a timing of it alone cannot see."""
    return dataclasses.replace(rescale, margin=-0.08)


@functools.cache
def _declare(whole: Op) -> tuple[Op, Op]:
    dims, kept = whole.inputs["x"], whole.outputs["mean"]
    statistics = ("mean", "inverse", "offset", "slope")
    stage = functools.partial(Op, parallel=tuple(dims.split()), is_tuned=True, prefers_kernels=True)
    moments = stage(
        name=f"{whole.name}_moments",
        inputs={"x": dims, "pre_add": dims},
        outputs={"sum": dims, "moments": f"{kept} pair"},
        merges={"moments": _merge},
        forward=Pass(definition.moments, {"triton": triton.moments}),
        backward=None,
    )
    rescale = stage(
        name=whole.name,
        inputs=dict.fromkeys(OPERANDS, dims) | dict.fromkeys(statistics, kept),
        outputs={"out": dims, "sum": dims},
        broadcasts=frozenset({"weight", "bias"}),
        forward=Pass(definition.rescale, {"triton": triton.forward}),
        backward=Pass(definition.rescale_backward, {"triton": triton.backward}),
    )
    return moments, rescale
