"""The norms in plain JAX. All arrays have the rank of `x`, with sizes of 1 where they broadcast."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cudnn_jax._primitive.declaration import Arrays
from cudnn_jax._primitive.precision import wide
from cudnn_jax.graph._kinds import ACTIVATIONS
from cudnn_jax.ops._arrays import largest_magnitude

ROTATION_SIZE = 16


@dataclasses.dataclass(frozen=True)
class Options:
    axes: tuple[int, ...]
    """Over which the statistics are taken."""
    epsilon: float = 0.0
    out_dtype: str = ""
    is_centered: bool = True
    groups: int | None = None
    """The statistics also span each of this many runs of the last axis."""
    axis_names: tuple[Hashable, ...] = ()
    weight_offset: float = 0.0
    gating: str = "identity"
    activation: str = "identity"
    is_rotated: bool = False


def summed(arrays: Arrays) -> Arrays:
    if "pre_add" not in arrays:
        return {}
    x, other = arrays["x"], arrays["pre_add"]
    return {"sum": x + other if x.dtype == other.dtype else wide(x) + wide(other)}


def normalized_input(arrays: Arrays) -> jax.Array:
    """What a backward pass reads in place of `x` and `pre_add`."""
    return arrays.get("sum", arrays["x"])


def pooled(
    mean: jax.Array, variance: jax.Array, average: Callable[[jax.Array], jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """The moments of a whole, from those of its parts."""
    overall = average(mean)
    return overall, average(variance + jnp.square(mean - overall))


def pooled_over_devices(
    mean: jax.Array, variance: jax.Array, axes: tuple[Hashable, ...]
) -> tuple[jax.Array, jax.Array]:
    """In one all-reduce. Each device fills its own slot, since a sum of squares would cancel."""
    own = jnp.stack([mean, variance])[:, None]
    slots = jax.lax.broadcasted_iota(int, (2, jax.lax.axis_size(axes), *mean.shape), 1)
    means, variances = jax.lax.psum(jnp.where(slots == jax.lax.axis_index(axes), own, 0), axes)
    mean, variance = pooled(means, variances, functools.partial(jnp.mean, axis=0, keepdims=True))
    return mean[0], variance[0]


def over_peers(x: jax.Array, options: Options) -> jax.Array:
    """The average over a channel's group, and over the named axes."""
    if options.groups is not None:
        runs = x.reshape(*x.shape[:-1], options.groups, x.shape[-1] // options.groups)
        x = jnp.broadcast_to(runs.mean(-1, keepdims=True), runs.shape).reshape(x.shape)
    return jax.lax.pmean(x, options.axis_names) if options.axis_names else x


def moments(arrays: Arrays, options: Options) -> Arrays:
    """The mean and the variance, on a new last axis."""
    outputs = summed(arrays)
    x = wide(normalized_input(arrays | outputs))
    return outputs | {"moments": jnp.stack(_moments(x, options.axes), -1)}


def _moments(x: jax.Array, axes: tuple[int, ...]) -> tuple[jax.Array, jax.Array]:
    mean = x.mean(axes, keepdims=True)
    return mean, jnp.square(x - mean).mean(axes, keepdims=True)


def statistics(mean: jax.Array, variance: jax.Array, options: Options) -> Arrays:
    """From the moments of one channel on one device."""
    if options.axis_names:
        mean, variance = pooled_over_devices(mean, variance, options.axis_names)
    elif options.groups is not None:
        mean, variance = pooled(mean, variance, functools.partial(over_peers, options=options))
    inverse = jax.lax.rsqrt(variance + options.epsilon)
    return {"mean": mean, "inverse": inverse, "batch_mean": mean, "batch_variance": variance}


def as_given(summands: Arrays, options: Options) -> Arrays:
    """The statistics of `x + pre_add`, for a call that takes them as inputs."""
    x = wide(normalized_input(summands | summed(summands)))
    average = functools.partial(over_peers, options=options)
    mean, variance = pooled(*_moments(x[None], options.axes), average)
    return {"given_mean": mean[0], "given_variance": variance[0]}


def given_statistics(arrays: Arrays, options: Options) -> Arrays:
    inverse = jax.lax.rsqrt(arrays["given_variance"] + options.epsilon)
    return {"mean": arrays["given_mean"], "inverse": inverse}


def norm(arrays: Arrays, options: Options) -> Arrays:
    x = wide(normalized_input(arrays | summed(arrays)))
    if "given_mean" in arrays:
        found = given_statistics(arrays, options)
    elif options.is_centered:
        found = statistics(*_moments(x, options.axes), options)
    else:
        square = jnp.square(x).mean(options.axes, keepdims=True)
        found = {"inverse": jax.lax.rsqrt(square + options.epsilon)}
    return rescale(arrays | found, options) | found


def whole_norm(arrays: Arrays, options: Options) -> Arrays:
    """As one kernel computes it, whose backward pass takes no cotangents of statistics."""
    outputs = norm(arrays, options)
    return {
        name: x if name in ("out", "sum") else jax.lax.stop_gradient(x)
        for name, x in outputs.items()
        if not name.startswith("batch_")
    }


def rescale(arrays: Arrays, options: Options) -> Arrays:
    """The norm, given `inverse` and perhaps `mean`."""
    outputs = summed(arrays)
    y = finish(standardized(arrays | outputs), arrays, options)
    if options.is_rotated:
        y = _rotate(y)
        outputs["amax"] = largest_magnitude(y, -1)[..., None]
    return outputs | {"out": y.astype(options.out_dtype)}


def standardized(arrays: Arrays) -> jax.Array:
    return (wide(normalized_input(arrays)) - arrays.get("mean", 0)) * arrays["inverse"]


def finish(y: jax.Array, arrays: Arrays, options: Options) -> jax.Array:
    if "weight" in arrays:
        y *= wide(arrays["weight"]) + options.weight_offset
    if "bias" in arrays:
        y += wide(arrays["bias"])
    if "gate" in arrays:
        y *= ACTIVATIONS[options.gating](wide(arrays["gate"]))
    if "skip" in arrays:
        y += wide(arrays["skip"])
    return ACTIVATIONS[options.activation](y)


def rescale_backward(arrays: Arrays, options: Options) -> Arrays:
    """`offset` and `slope` carry what reaches `x` through its statistics."""
    x = wide(arrays["x"])
    names = ("weight", "bias", "gate", "skip", "mean", "inverse")
    inputs = {name: arrays[name] for name in names if name in arrays} | {"x": x}
    _, pull_back = jax.vjp(lambda inputs: rescale(inputs, options)["out"], inputs)
    gradients: Any = pull_back(arrays["d_out"])[0]
    d_x = gradients["x"] + (wide(arrays["d_sum"]) if "d_sum" in arrays else 0)
    if "offset" in arrays:
        d_x += arrays["offset"] + arrays["slope"] * (x - arrays["mean"])
    gradients["x"] = d_x.astype(arrays["x"].dtype)
    return {f"d_{name}": gradient for name, gradient in gradients.items()}


def _rotate(y: jax.Array) -> jax.Array:
    matrix = functools.reduce(np.kron, [np.array([[1, 1], [1, -1]])] * 4) / 4
    runs = y.reshape(*y.shape[:-1], y.shape[-1] // ROTATION_SIZE, ROTATION_SIZE)
    return jnp.dot(runs, matrix.astype(y.dtype), precision="highest").reshape(y.shape)
