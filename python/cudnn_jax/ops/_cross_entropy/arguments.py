"""The loss's checked arguments, and the ops that they call."""

import dataclasses
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp

from cudnn_jax._primitive import apply
from cudnn_jax._primitive import precision as precisions
from cudnn_jax._primitive.config import Implementation
from cudnn_jax._primitive.declaration import Arrays, Op
from cudnn_jax._primitive.manual_axes import varying
from cudnn_jax._primitive.sharding import explicit_sharding
from cudnn_jax.ops import _arguments as check
from cudnn_jax.ops._bound import Bound
from cudnn_jax.ops._cross_entropy.definition import IGNORED, Options, counted, merge
from cudnn_jax.ops._cross_entropy.op import NAME, declare, declare_sum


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


def parse(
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
    check.no_others(unknown)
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
        inputs["bias"] = check.shaped("bias", bias, shape[1:], "the vocabulary")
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
    check.axis_size(axes)
    tracked = set(axes).difference(untracked_axes(axes))
    if not tracked <= varying(inputs["weight"]) or tracked & varying(inputs["labels"]):
        raise ValueError(f"axis_name must split the weight, and not the labels; got {axis_name!r}")
    return axes


def untracked_axes(axes: tuple[Hashable, ...]) -> tuple[Hashable, ...]:
    """Those of pmap, vmap or `check_vma=False`, along which types do not say what varies."""
    return tuple(axis for axis in axes if axis not in varying(jax.lax.axis_index(axis)))
