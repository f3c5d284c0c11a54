"""The loss's public functions."""

import dataclasses
import functools
from collections.abc import Hashable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from cudnn_jax._primitive import apply, config
from cudnn_jax._primitive import precision as precisions
from cudnn_jax._primitive.config import Implementation
from cudnn_jax._primitive.declaration import Arrays, Op
from cudnn_jax._primitive.sharding import explicit_sharding, varying
from cudnn_jax.ops import _arguments as check
from cudnn_jax.ops._bound import Bound, for_backward
from cudnn_jax.ops._cross_entropy.definition import IGNORED, Options, counted, merge
from cudnn_jax.ops._cross_entropy.op import NAME, declare, declare_sum


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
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
    call = _parse(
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
    call = for_backward(_parse, x, weight, labels, bias, **options)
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
    if untracked := _untracked(call.axes):  # There, a sum over devices transposes to another.
        d_loss, d_lse = jax.lax.psum((d_loss, d_lse), untracked)
    gradients = apply.backward(
        call.op,
        call.operands | {"lse": lse, "d_lse": d_lse, "d_picked": -d_loss},
        call.options,
        implementation=implementation,
        wanted=("x", "weight", "bias"),
    )
    return LinearCrossEntropyGradients(**gradients)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Arguments:
    inputs: Arrays
    options: Options = dataclasses.field(metadata={"static": True})
    reduction: str | None = dataclasses.field(default=None, metadata={"static": True})
    axes: tuple[Hashable, ...] = dataclasses.field(default=(), metadata={"static": True})

    @property
    def op(self) -> Op:
        return declare(self.inputs["labels"].ndim, self.options.is_transposed)

    @property
    def operands(self) -> Arrays:
        sharding = explicit_sharding(self.inputs["weight"])
        sharding = sharding and sharding.update(spec=jax.P(sharding.spec[self._column_axis]))
        columns = jnp.arange(self._columns, dtype=jnp.int32, out_sharding=sharding)
        first = jax.lax.axis_index(self.axes) * self._columns if self.axes else 0
        return self.inputs | {"columns": first + columns}

    def statistics(
        self, implementation: Implementation | None = None, checkpoint_name: str = NAME
    ) -> tuple[jax.Array, jax.Array]:
        """The label's logit, which is 0 if there is none, and the log-sum-exp."""
        found = apply.forward(
            self.op,
            self.operands,
            self.options,
            implementation=implementation,
            checkpoint_name=checkpoint_name,
        )
        if not self.axes:
            return found["picked"], found["lse"]
        return jax.lax.psum(found["picked"], self.axes), merge(found["lse"], self.axes)

    def counted(self, x: jax.Array) -> jax.Array:
        return counted(x, self.inputs["labels"], self._columns * jax.lax.axis_size(self.axes))

    @property
    def summed(self) -> Bound:
        op = declare_sum(self.inputs["labels"].ndim, self.options.is_transposed)
        return Bound(op, self.operands, self.options)

    def reduced(self, total: jax.Array) -> jax.Array:
        count = (self.inputs["labels"] != IGNORED).sum().clip(1).astype(total.dtype)
        return total / count if self.reduction == "mean" else total

    @property
    def _column_axis(self) -> int:
        return 0 if self.options.is_transposed else 1

    @property
    def _columns(self) -> int:
        return self.inputs["weight"].shape[self._column_axis]


@functools.partial(jax.jit, static_argnums=(1, 2, 3), inline=True)
def _forward(
    call: Arguments, implementation: Implementation | None, checkpoint_name: str, saves: bool
) -> tuple[jax.Array, Any]:
    if call.reduction:
        outputs, saved = call.summed.forward(implementation, checkpoint_name, saves)
        return call.reduced(outputs["out"]), saved
    picked, lse = call.statistics(implementation, checkpoint_name)
    return call.counted(lse - picked), lse


def _parse(
    x: Any,
    weight: Any,
    labels: Any,
    bias: Any,
    *,
    reduction: Any = None,
    scale: Any = 1.0,
    softcap: Any = None,
    ignore_label: Any = None,
    transpose_weight: Any = False,
    axis_name: Any = None,
    precision: Any = None,
    **unknown: Any,
) -> Arguments:
    if unknown:
        raise TypeError(f"{next(iter(unknown))} is not an argument of this function")
    x, weight = check.real("x", x), check.real("weight", weight)
    if not x.ndim:
        raise ValueError("x must be [*tokens, D], got a single number")
    is_transposed = check.flag("transpose_weight", transpose_weight)
    shape = weight.shape[:: -1 if is_transposed else 1]
    if len(shape) != 2 or shape[0] != x.shape[-1] or shape[1] == 0:
        raise ValueError(
            f"weight must be {'[V, D]' if is_transposed else '[D, V]'} with D = {x.shape[-1]} and "
            f"V > 0, since transpose_weight={is_transposed}; got shape {weight.shape}"
        )
    check.has_type("weight", weight, weight.shape, x.dtype, "x")
    inputs = {"x": x, "weight": weight, "labels": _labels(labels, ignore_label, x.shape[:-1])}
    if bias is not None:
        bias = check.real("bias", bias)
        inputs["bias"] = check.exactly("bias", bias, shape[1:], bias.dtype, "the vocabulary")
    cap = None if softcap is None else check.positive("softcap", softcap)
    if reduction is not None:
        check.one_of("reduction", reduction, ("sum", "mean"))
        if axis_name is not None:
            raise ValueError("reduction must be None with axis_name. Sum the losses instead.")
    options = Options(
        precisions.freeze(precision), cap, is_transposed, check.number("scale", scale)
    )
    return Arguments(inputs, options, reduction, _axes(axis_name, inputs))


def _labels(given: Any, ignored: Any, shape: tuple[int, ...]) -> jax.Array:
    """A negative one that is not ignored goes beyond every vocabulary."""
    labels = check.exactly("labels", check.indices("labels", given), shape, jnp.int32, "x[..., 0]")
    if ignored is not None:  # Labels beyond int32 saturate at its ends.
        ignored = check.integer("ignore_label", ignored, 1 - 2**31, 2**31 - 2)
    is_ignored = ignored is not None and labels == ignored
    return jnp.where(is_ignored, IGNORED, jnp.where(labels < 0, 2**31 - 1, labels))


def _axes(axis_name: Any, inputs: Arrays) -> tuple[Hashable, ...]:
    axes = () if axis_name is None else axis_name if type(axis_name) is tuple else (axis_name,)
    try:
        jax.lax.axis_size(axes)
    except (NameError, TypeError):
        raise ValueError(
            f"axis_name must name axes of shard_map, pmap or vmap, got {axis_name!r}"
        ) from None
    tracked = set(axes).difference(_untracked(axes))
    if not tracked <= varying(inputs["weight"]) or tracked & varying(inputs["labels"]):
        raise ValueError(f"axis_name must split the weight, and not the labels; got {axis_name!r}")
    return axes


def _untracked(axes: tuple[Hashable, ...]) -> tuple[Hashable, ...]:
    """Those of pmap, vmap or `check_vma=False`, along which types do not say what varies."""
    return tuple(axis for axis in axes if axis not in varying(jax.lax.axis_index(axis)))
