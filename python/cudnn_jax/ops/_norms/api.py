"""The norms' public functions."""

import functools
from collections.abc import Hashable
from typing import Any, Unpack

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from cudnn_jax._primitive.config import Implementation
from cudnn_jax._primitive.declaration import Arrays
from cudnn_jax._primitive.results import result
from cudnn_jax.ops._bound import Bound, for_backward
from cudnn_jax.ops._norms.arguments import Axes, Shared, parse, spans_lanes, summands
from cudnn_jax.ops._norms.definition import as_given


@result
class NormOutput:
    """The result with `pre_add`, or with running statistics to update."""

    out: jax.Array
    sum: jax.Array | None = None
    """`x + pre_add`."""
    running_mean: jax.Array | None = None
    running_variance: jax.Array | None = None


@result
class NormGradients:
    """Each is like its input, and is None where that is absent."""

    x: jax.Array
    weight: jax.Array | None = None
    bias: jax.Array | None = None
    pre_add: jax.Array | None = None
    gate: jax.Array | None = None
    skip: jax.Array | None = None


def layer_norm_forward_jax(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    epsilon: float = 1e-6,
    axes: Axes = -1,
    zero_centered_weight: bool = False,
    pre_add: ArrayLike | None = None,
    gate: ArrayLike | None = None,
    gate_activation: str | None = "silu",
    skip: ArrayLike | None = None,
    activation: str | None = None,
    out_dtype: DTypeLike | None = None,
    return_residual: bool = False,
    checkpoint_name: str = "layer_norm",
    implementation: Implementation | None = None,
) -> Any:
    """Layer normalization, with the elementwise work around it. It computes in float32.

        s   = x + pre_add
        y   = (s - mean(s)) / sqrt(variance(s) + epsilon) * weight + bias
        out = activation(y * gate_activation(gate) + skip)

    >>> ops.layer_norm_forward_jax(jnp.array([[1, 5]], jnp.bfloat16), bias=2).tolist()
    [[1.0, 3.0]]

    Args:
      x: of any rank.
      weight: broadcasts to `x`, as does `bias`. So it may vary by sample, `[B, 1, D]`, or by token.
        It needs the rank of `x` if `axes` put the channels elsewhere than last.
      axes: over which the statistics are taken.
      zero_centered_weight: multiply by `1 + weight`.
      pre_add: of the shape of `x`, as are `gate` and `skip`. Their dtypes may differ from its.
      gate_activation: a name from `jax.nn` or "gelu_exact", as is `activation`; or None.
      out_dtype: by default that of `x`.
      return_residual: also return `saved`, for `layer_norm_backward_jax`.
      checkpoint_name: under which a remat policy may keep the results.
      implementation: "triton", "cudnn", "xla", or None for the fastest.

    Returns:
      `out`, or with `pre_add` an object with `out` and `sum`.
    """
    return _forward(
        "layer_norm",
        x,
        weight,
        bias,
        epsilon=epsilon,
        axes=axes,
        zero_centered_weight=zero_centered_weight,
        pre_add=pre_add,
        gate=gate,
        gate_activation=gate_activation,
        skip=skip,
        activation=activation,
        out_dtype=out_dtype,
        return_residual=return_residual,
        checkpoint_name=checkpoint_name,
        implementation=implementation,
    )


def rms_norm_forward_jax(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    epsilon: float = 1e-6,
    axes: Axes = -1,
    **options: Unpack[Shared],
) -> Any:
    """`layer_norm_forward_jax`, with all its options, that subtracts no mean.

        y = s / sqrt(mean(s ** 2) + epsilon) * weight + bias

    >>> ops.rms_norm_forward_jax(jnp.array([[3, -3]], jnp.bfloat16)).tolist()
    [[1.0, -1.0]]
    """
    return _forward("rms_norm", x, weight, bias, epsilon=epsilon, axes=axes, **options)


def batch_norm_forward_jax(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    epsilon: float = 1e-6,
    axes: Axes | None = None,
    running_mean: ArrayLike | None = None,
    running_variance: ArrayLike | None = None,
    use_running_average: bool = False,
    momentum: float = 0.99,
    axis_name: Hashable | None = None,
    **options: Unpack[Shared],
) -> Any:
    """`layer_norm_forward_jax`, with all its options, by each channel's statistics over the batch.

        running = momentum * running + (1 - momentum) * statistic    # the variance is biased

    >>> x, zero = jnp.array([[1.0], [5.0]]), jnp.zeros(1)
    >>> result = ops.batch_norm_forward_jax(x, running_mean=zero, running_variance=zero, momentum=0)
    >>> result.running_mean.tolist(), result.running_variance.tolist()
    ([3.0], [4.0])

    Args:
      x: `[N, *space, C]`. Under `jax.jit` the batch may be sharded.
      axes: by default all but the last.
      running_mean: `[C]`, as is `running_variance`. No gradient passes to or from them.
      use_running_average: normalize by these two, and leave them as they are: inference.
      axis_name: one or more axes of `shard_map`, `pmap` or `vmap` that the batch also spans.

    Returns:
      `out`, or an object with `out`, `sum`, `running_mean` and `running_variance` if there is a
      `pre_add` or there are running statistics to update.
    """
    return _forward(
        "batch_norm",
        x,
        weight,
        bias,
        epsilon=epsilon,
        axes=axes,
        running_mean=running_mean,
        running_variance=running_variance,
        use_running_average=use_running_average,
        momentum=momentum,
        axis_name=axis_name,
        **options,
    )


def instance_norm_forward_jax(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    epsilon: float = 1e-6,
    axes: Axes | None = None,
    **options: Unpack[Shared],
) -> Any:
    """`layer_norm_forward_jax`, with all its options, over the space of each sample and channel.

    >>> ops.instance_norm_forward_jax(jnp.array([[[1], [5]]], jnp.bfloat16)).tolist()
    [[[-1.0], [1.0]]]

    Args:
      x: `[N, *space, C]`.
      axes: by default those of space.
    """
    return _forward("instance_norm", x, weight, bias, epsilon=epsilon, axes=axes, **options)


def group_norm_forward_jax(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    num_groups: int = 32,
    epsilon: float = 1e-6,
    axes: Axes | None = None,
    **options: Unpack[Shared],
) -> Any:
    """`instance_norm_forward_jax` whose statistics also span a run of neighbouring channels.

    >>> ops.group_norm_forward_jax(jnp.array([[1, 5, 9, 7]], jnp.bfloat16), num_groups=2).tolist()
    [[-1.0, 1.0, 1.0, -1.0]]

    Args:
      x: `[N, *space, C]`.
      num_groups: the number of runs, which divides `C`.
    """
    own: Any = {"num_groups": num_groups, "epsilon": epsilon, "axes": axes}
    return _forward("group_norm", x, weight, bias, **own, **options)


def layer_norm_backward_jax(
    d_out: Any,
    out: Any,
    saved: Any,
    x: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    **options: Any,
) -> NormGradients:
    """The gradients of `layer_norm_forward_jax`, equal to those of `jax.vjp`. It takes its options.

        d_x = (t - mean(t) - n * mean(t * n)) / deviation    # n: normalized x; t = d_y * weight

    >>> x, weight = jnp.ones((4, 8)), jnp.ones(8)
    >>> out, saved = ops.layer_norm_forward_jax(x, weight, return_residual=True)
    >>> ops.layer_norm_backward_jax(out, out, saved, x, weight).weight.shape
    (8,)

    Args:
      d_out: like `out`. Its `sum` may be None, for zeros.
    """
    return backward("layer_norm", d_out, out, saved, x, weight, bias, **options)


def rms_norm_backward_jax(
    d_out: Any,
    out: Any,
    saved: Any,
    x: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    **options: Any,
) -> NormGradients:
    """As `layer_norm_backward_jax`, for `rms_norm_forward_jax`.

    >>> out, saved = ops.rms_norm_forward_jax(x := jnp.ones((4, 8)), return_residual=True)
    >>> ops.rms_norm_backward_jax(out, out, saved, x).x.shape
    (4, 8)
    """
    return backward("rms_norm", d_out, out, saved, x, weight, bias, **options)


def batch_norm_backward_jax(
    d_out: Any,
    out: Any,
    saved: Any,
    x: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    **options: Any,
) -> NormGradients:
    """As `layer_norm_backward_jax`, for `batch_norm_forward_jax`.

    >>> out, saved = ops.batch_norm_forward_jax(x := jnp.ones((4, 8)), return_residual=True)
    >>> ops.batch_norm_backward_jax(out, out, saved, x).x.shape
    (4, 8)
    """
    return backward("batch_norm", d_out, out, saved, x, weight, bias, **options)


def instance_norm_backward_jax(
    d_out: Any,
    out: Any,
    saved: Any,
    x: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    **options: Any,
) -> NormGradients:
    """As `layer_norm_backward_jax`, for `instance_norm_forward_jax`.

    >>> out, saved = ops.instance_norm_forward_jax(x := jnp.ones((2, 4, 8)), return_residual=True)
    >>> ops.instance_norm_backward_jax(out, out, saved, x).x.shape
    (2, 4, 8)
    """
    return backward("instance_norm", d_out, out, saved, x, weight, bias, **options)


def group_norm_backward_jax(
    d_out: Any,
    out: Any,
    saved: Any,
    x: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    **options: Any,
) -> NormGradients:
    """As `layer_norm_backward_jax`, for `group_norm_forward_jax`.

    >>> out, saved = ops.group_norm_forward_jax(x := jnp.ones((2, 4, 64)), return_residual=True)
    >>> ops.group_norm_backward_jax(out, out, saved, x).x.shape
    (2, 4, 64)
    """
    return backward("group_norm", d_out, out, saved, x, weight, bias, **options)


def _forward(
    name: str,
    /,
    *inputs: Any,
    return_residual: bool = False,
    checkpoint_name: str | None = None,
    implementation: Implementation | None = None,
    **options: Any,
) -> Any:
    call = parse(name, *inputs, implementation=implementation, **options)
    updates = options.get("running_mean") is not None and not options["use_running_average"]
    statistics = call.op.statistics if call.op.is_staged else ("mean", "inverse")
    outputs, saved = call.forward(
        implementation,
        name if checkpoint_name is None else checkpoint_name,
        return_residual,
        sorted(statistics) if updates else (),
    )
    results: Arrays = {name: outputs[name] for name in ("out", "sum") if name in outputs}
    results |= _updated(call, outputs, options) if updates else {}
    out = NormOutput(**results) if len(results) > 1 else results["out"]
    return (out, saved) if return_residual else out


def _updated(call: Bound, outputs: Arrays, options: dict[str, Any]) -> Arrays:
    batch: Any
    if spans_lanes(call.options):
        batch = call.inputs["given_mean"], call.inputs["given_variance"]
    elif call.op.is_staged:
        batch = outputs["batch_mean"], outputs["batch_variance"]
    else:
        batch = outputs["mean"], jnp.maximum(outputs["inverse"] ** -2 - options["epsilon"], 0)
    momentum, updated = float(options["momentum"]), {}
    for name, new in zip(("running_mean", "running_variance"), batch, strict=True):
        old = jnp.asarray(options[name])
        mixed = momentum * old.astype(new.dtype) + (1 - momentum) * new.reshape(old.shape)
        is_empty = outputs["out"].size == 0  # Its NaN would stay for ever.
        updated[name] = jax.lax.stop_gradient(old if is_empty else mixed.astype(old.dtype))
    return updated


def backward(
    name: str,
    d_out: Any,
    out: Any,
    saved: Any,
    /,
    *inputs: Any,
    implementation: Implementation | None = None,
    **options: Any,
) -> NormGradients:
    call = for_backward(parse, name, *inputs, implementation=implementation, **options)
    gradients = call.backward(d_out, out, saved, implementation)
    d_given = {n: gradients.pop(n) for n in ("given_mean", "given_variance") if n in gradients}
    if spans_lanes(call.options):
        found = functools.partial(as_given, options=call.options)
        for summand, gradient in jax.vjp(found, summands(call.inputs))[1](d_given)[0].items():
            gradients[summand] += gradient
    return NormGradients(**gradients)
