"""What the linen and NNX norms share. Their attributes have the same names."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax.linen.dtypes import canonicalize_dtype

from cudnn_jax import ops
from cudnn_jax.flax._hooks import State, activated, needs_flax
from cudnn_jax.ops._norms.api import NormOutput

Parameters = Callable[[list[int]], Sequence[jax.Array | None]]
"""From their shape to the scale and the bias."""


class Norm(NamedTuple):
    """A layer as a call of an op, on an input of some rank."""

    op: Callable[..., Any]
    feature_axes: list[int]
    options: dict[str, Any]
    has_odd_axes: bool = False


def layer_norm(layer: Any, x: jax.Array) -> Norm:
    reduced, features = _axes(layer.reduction_axes, x), _axes(layer.feature_axes, x)
    return Norm(ops.layer_norm_forward_jax, features, {"axes": reduced}, not reduced)


def rms_norm(layer: Any, x: jax.Array) -> Norm:
    return layer_norm(layer, x)._replace(op=ops.rms_norm_forward_jax)


def batch_norm(layer: Any, x: jax.Array) -> Norm:
    features = _axes(layer.axis, x)
    reduced = [axis for axis in range(x.ndim) if axis not in features]
    options = {"axes": reduced, "momentum": layer.momentum, "axis_name": layer.axis_name}
    return Norm(ops.batch_norm_forward_jax, features, options, not reduced)


def instance_norm(layer: Any, x: jax.Array) -> Norm:
    features = _axes(layer.feature_axes, x)
    reduced = [axis for axis in range(1, x.ndim) if axis not in features]
    is_odd = not reduced or 0 in features
    return Norm(ops.instance_norm_forward_jax, features, {"axes": reduced}, is_odd)


def group_norm(layer: Any, x: jax.Array) -> Norm:
    last = x.ndim - 1
    given = [*range(1, last), last] if layer.reduction_axes is None else layer.reduction_axes
    if not (layer.num_groups or layer.group_size):
        raise ValueError("num_groups or group_size must be given, and be positive")
    reduced, groups = _axes(given, x), layer.num_groups or x.shape[-1] // layer.group_size
    options = {"axes": reduced[:-1], "num_groups": groups}
    return Norm(ops.group_norm_forward_jax, [last], options, last not in reduced)


def normalize(
    layer: Any,
    describe: Callable[[Any, jax.Array], Norm],
    flax: Callable[..., jax.Array],
    parameters: Parameters | None,
    x: Any,
    *,
    mask: Any,
    pre_add: Any,
    skip: Any,
    running: Sequence[State] = (),
    is_training: bool = True,
    least_dtype: Any = None,
    **unserved: bool,
) -> Any:
    """With no `parameters`, or with an argument that the op lacks, it calls `flax`."""
    x = jnp.asarray(x)
    norm = describe(layer, x)
    widest = jnp.result_type(x, layer.param_dtype, layer.dtype or float)
    if parameters is None or needs_flax(
        type(layer).__name__,
        jax.ShapeDtypeStruct(x.shape, widest),
        layer.implementation,
        mask=mask is not None,
        axis_name=layer.axis_name is not None and not running,
        axis_index_groups=layer.axis_index_groups is not None,
        these_axes=norm.has_odd_axes,
        this_epsilon=isinstance(layer.epsilon, jax.core.Tracer) or layer.epsilon <= 0,
        traced_momentum=isinstance(norm.options.get("momentum"), jax.core.Tracer),
        **unserved,
    ):
        total = x if pre_add is None else x + pre_add
        y = flax(total, mask=mask)
        y = activated(layer, y if skip is None else (y + skip).astype(y.dtype))
        return y if pre_add is None else NormOutput(y, total)

    scale, bias = parameters([x.shape[axis] for axis in norm.feature_axes])
    options = norm.options
    if running:
        mean, variance = (state.get() for state in running)
        options |= {"running_mean": mean, "running_variance": variance}
        options["use_running_average"] = not is_training
    least = None if least_dtype is None else np.zeros((), least_dtype)
    shape = [size if axis in norm.feature_axes else 1 for axis, size in enumerate(x.shape)]
    result = norm.op(
        x.astype(canonicalize_dtype(x)),
        *(None if each is None else each.reshape(shape) for each in (scale, bias)),
        epsilon=layer.epsilon,
        pre_add=pre_add,
        skip=skip,
        activation=layer.fused_activation,
        out_dtype=canonicalize_dtype(x, pre_add, scale, bias, least, dtype=layer.dtype),
        implementation=layer.implementation,
        **options,
    )
    if not (running and is_training):
        return result
    for state, updated in zip(running, (result.running_mean, result.running_variance), strict=True):
        state.set(updated)
    return result.out if pre_add is None else NormOutput(result.out, result.sum)


def _axes(axes: Any, x: jax.Array) -> list[int]:
    return sorted({int(axis) + x.ndim * (axis < 0) for axis in np.ravel(axes).tolist()})
