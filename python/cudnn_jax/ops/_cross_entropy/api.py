"""The loss's public functions."""

import functools
from collections.abc import Hashable
from typing import Any, Literal

import jax
from jax.typing import ArrayLike

from cudnn_jax._primitive import apply, config
from cudnn_jax._primitive import precision as precisions
from cudnn_jax._primitive.config import Implementation
from cudnn_jax._primitive.results import result
from cudnn_jax.ops import _arguments as check
from cudnn_jax.ops._bound import for_backward
from cudnn_jax.ops._cross_entropy.arguments import Arguments, parse, untracked_axes
from cudnn_jax.ops._cross_entropy.op import NAME


@result
class LinearCrossEntropyGradients:
    """Each is like its input, and is None where that is absent."""

    x: jax.Array
    weight: jax.Array
    bias: jax.Array | None = None


def linear_cross_entropy_forward_jax(
    x: ArrayLike,
    weight: ArrayLike,
    labels: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    reduction: Literal["sum", "mean"] | None = None,
    scale: float = 1.0,
    softcap: float | None = None,
    ignore_label: int | None = None,
    transpose_weight: bool = False,
    axis_name: Hashable | None = None,
    precision: jax.lax.PrecisionLike = None,
    return_residual: bool = False,
    checkpoint_name: str = NAME,
    implementation: Implementation | None = None,
) -> Any:
    """A model's output projection and each token's loss, without the array of logits.

        logits = softcap * tanh((scale * x @ weight + bias) / softcap)
        lse    = log(sum(exp(logits)))
        out    = lse - logits[label]

    >>> x, weight, labels = jnp.ones((2, 8)), jnp.ones((8, 1)), jnp.array([0, -100])
    >>> ops.linear_cross_entropy_forward_jax(x, weight, labels, ignore_label=-100).tolist()
    [0.0, 0.0]

    Args:
      x: `[*tokens, D]`.
      weight: `[D, V]`, with the dtype of `x`.
      labels: `[*tokens]`, integers. One that is outside the vocabulary, and not ignored, gives a
        loss and gradients of NaN.
      bias: `[V]`.
      reduction: gives one number, over the tokens that are not ignored; 0 if there are none. Its
        gradient takes three matrix products in place of four, but gathers a sharded vocabulary.
      softcap: bounds the logits to `(-softcap, softcap)`.
      ignore_label: tokens with this label have a loss of 0. Their `lse` is as any other's.
      transpose_weight: whether `weight` is `[V, D]`, as a tied embedding is.
      axis_name: the axis of `shard_map` or `pmap`, or a tuple of them, over which `weight` and
        `bias` hold equal runs of the vocabulary. Under `jit`, shard the weight instead.
      precision: of the matrix products, as in `jax.lax.dot_general`.
      return_residual: also return `lse`, which is differentiable. With a `reduction`, it is an
        opaque `saved` for `linear_cross_entropy_backward_jax`.
      checkpoint_name: under which a remat policy may keep the results.
      implementation: "triton", "xla", or None for the first of them that supports the call.

    Returns:
      `out` `[*tokens]`, and with `return_residual` also `lse`. Both are at least float32.
    """
    call = parse(
        x,
        weight,
        labels,
        bias,
        reduction=reduction,
        scale=scale,
        softcap=softcap,
        ignore_label=ignore_label,
        transpose_weight=transpose_weight,
        axis_name=axis_name,
        precision=precision,
    )
    config.current(implementation)  # Checks it, before jit needs its hash.
    name = check.string("checkpoint_name", checkpoint_name)
    out, saved = _forward(
        call, implementation, name, check.flag("return_residual", return_residual)
    )
    return (out, saved) if return_residual else out


def linear_cross_entropy_backward_jax(
    d_out: ArrayLike,
    out: ArrayLike,
    saved: Any,
    x: ArrayLike,
    weight: ArrayLike,
    labels: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    d_saved: ArrayLike | None = None,
    implementation: Implementation | None = None,
    **options: Any,
) -> LinearCrossEntropyGradients:
    """The gradients of `linear_cross_entropy_forward_jax`, equal to those of `jax.vjp`.

        d_logits = (d_out + d_saved) * exp(logits - saved) - d_out * one_hot(label)

    `saved` is the forward pass's `lse`, and `d_saved` its cotangent. It takes that pass's options.

    >>> inputs = jnp.ones((1, 1)), jnp.zeros((1, 2)), jnp.array([0])
    >>> out, lse = ops.linear_cross_entropy_forward_jax(*inputs, return_residual=True)
    >>> ops.linear_cross_entropy_backward_jax(jnp.ones(1), out, lse, *inputs).weight.tolist()
    [[-0.5, 0.5]]
    """
    call = for_backward(parse, x, weight, labels, bias, **options)
    shape = () if call.reduction else call.inputs["labels"].shape
    like = shape, precisions.wide_dtype(call.inputs["x"]), "the loss"
    d_out, out = check.exactly("d_out", d_out, *like), check.exactly("out", out, *like)
    if call.reduction:
        if d_saved is not None:
            raise ValueError("d_saved must be None with a reduction, which gives no lse")
        gradients = call.summed.backward(call.reduced(d_out), out, saved, implementation)
        return LinearCrossEntropyGradients(**gradients)
    lse = check.exactly("saved", saved, *like)
    d_loss = call.counted(d_out)
    d_lse = d_loss if d_saved is None else d_loss + check.exactly("d_saved", d_saved, *like)
    if untracked := untracked_axes(call.axes):  # There, a sum over devices transposes to another.
        d_loss, d_lse = jax.lax.psum((d_loss, d_lse), untracked)
    gradients = apply.backward(
        call.op,
        call.operands | {"lse": lse, "d_lse": d_lse, "d_picked": -d_loss},
        call.options,
        implementation=implementation,
        wanted=("x", "weight", "bias"),
    )
    return LinearCrossEntropyGradients(**gradients)


@functools.partial(jax.jit, static_argnums=(1, 2, 3), inline=True)
def _forward(
    call: Arguments, implementation: Implementation | None, checkpoint_name: str, saves: bool
) -> tuple[jax.Array, Any]:
    if call.reduction:
        outputs, saved = call.summed.forward(implementation, checkpoint_name, saves)
        return call.reduced(outputs["out"]), saved
    picked, lse = call.statistics(implementation, checkpoint_name)
    return call.counted(lse - picked), lse
