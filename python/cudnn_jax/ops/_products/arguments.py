"""The checks that these ops share, and the way from checked arguments to the primitive."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from cudnn_jax._primitive import apply
from cudnn_jax._primitive import precision as precisions
from cudnn_jax._primitive.config import Implementation
from cudnn_jax._primitive.declaration import Arrays, Op
from cudnn_jax.graph._anchors.base import FLOATS, FP8
from cudnn_jax.graph._kinds import ACTIVATIONS
from cudnn_jax.ops import _arguments as check
from cudnn_jax.ops._products.op import Activation, Options

_WIDE = (*FLOATS, "float64")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ScaledOutput:
    """The result with `return_amax`."""

    out: jax.Array
    amax: jax.Array
    """The largest magnitude before `out_scale`, in float32. It has no gradient."""


def factor(name: str, x: Any) -> jax.Array:
    x = check.array(name, x)
    if x.dtype.name not in (dtypes := (*_WIDE, *FP8, "int8")):
        raise TypeError(f"{name} must have one of the dtypes {', '.join(dtypes)}, got {x.dtype}")
    return x


def term(name: str, x: Any, shape: Sequence[Any], layout: str) -> jax.Array | None:
    """A bias, skip or scale, which keeps its rank."""
    if x is None:
        return None
    x = check.array(name, x)
    if not jnp.issubdtype(x.dtype, jnp.floating) and not jnp.issubdtype(x.dtype, jnp.integer):
        raise TypeError(f"{name} must hold real numbers, got {x.dtype}")
    check.broadcastable(name, x, shape, layout)
    return x if x.dtype.name in _WIDE else x.astype(jnp.float32)


def dtype(name: str, value: Any, choices: Sequence[str]) -> str:
    try:
        if jnp.dtype(value).name in choices:
            return jax.dtypes.canonicalize_dtype(value).name
    except TypeError:
        pass
    raise ValueError(f"{name} must be one of {', '.join(choices)}, got {value!r}")


def named_activation(activation: Any) -> Activation | None:
    if activation is None:
        return None
    return Activation(
        ACTIVATIONS[check.one_of("activation", activation, [*ACTIVATIONS])], activation
    )


def options(
    factors: Sequence[Any],
    inputs: Mapping[str, Any],
    activation: Activation | None,
    out_dtype: Any,
    precision: Any,
    own: Hashable = None,
) -> Options:
    """`factors` are the dtypes that are multiplied."""
    wide = [each for each in map(jnp.dtype, factors) if each.name in _WIDE]
    common = jnp.result_type(*wide).name if wide else "bfloat16"
    out = common if out_dtype is None else dtype("out_dtype", out_dtype, (*_WIDE, *FP8))
    # Before its scales, a product may be beyond float16.
    is_scaled = any(name.endswith("scale") and x is not None for name, x in inputs.items())
    needs = ["float32"] * (is_scaled and common == "float16") + [out] * (out not in FP8)
    product = functools.reduce(jnp.promote_types, needs, jnp.dtype(common)).name
    return Options(activation, common, product, out, precisions.freeze(precision), own)


def dims(inputs: Mapping[str, Any], full: Mapping[str, Sequence[str]]) -> tuple[Any, ...]:
    """Each present input has the last of its `full` dimensions, as many as its rank."""
    return tuple(
        (name, " ".join(full[name][len(full[name]) - x.ndim :]))
        for name, x in inputs.items()
        if x is not None
    )


class Arguments(NamedTuple):
    op: Op
    inputs: Mapping[str, jax.Array | None]
    options: Options

    def forward(
        self,
        implementation: Implementation | None,
        checkpoint_name: str,
        return_residual: bool,
        return_amax: bool = False,
    ) -> Any:
        extras = [*self.op.residuals] * check.flag("return_residual", return_residual)
        extras += ["amax"] * check.flag("return_amax", return_amax)
        outputs = apply.forward(
            self.op,
            self.inputs,
            self.options,
            implementation=implementation,
            checkpoint_name=check.string("checkpoint_name", checkpoint_name),
            extras=extras,
        )
        out = ScaledOutput(outputs["out"], outputs["amax"]) if return_amax else outputs["out"]
        saved = {name: x for name, x in outputs.items() if name in self.op.residuals}
        return (out, saved) if return_residual else out

    def backward(
        self, d_out: Any, out: Any, saved: Any, implementation: Implementation | None
    ) -> Arrays:
        inputs = {name: x for name, x in self.inputs.items() if x is not None}
        types = apply.output_types(self.op, inputs, self.options)
        residuals = self.op.residuals & types.keys()
        if not isinstance(saved, Mapping) or saved.keys() != residuals:
            raise ValueError(
                "saved must be what the forward pass gave with return_residual=True "
                "and the same options"
            )
        given = {"d_out": d_out, "out": out}
        given = {n: x.out if isinstance(x, ScaledOutput) else x for n, x in given.items()}
        operands = {
            name: check.exactly(
                label, x, types[like].shape, types[like].dtype, "the forward pass's"
            )
            for name, label, like, x in (
                *((name, name, "out", x) for name, x in given.items()),
                *((name, "saved", name, x) for name, x in saved.items()),
            )
        }
        wanted = [name for name, x in inputs.items() if jnp.issubdtype(x.dtype, jnp.floating)]
        return apply.backward(
            self.op, inputs | operands, self.options, implementation=implementation, wanted=wanted
        )


def for_backward(parse: Callable[..., Arguments], *inputs: Any, **options: Any) -> Arguments:
    """The backward function takes all the forward's options, and has no use for some."""
    for name in ("checkpoint_name", "return_amax", "return_residual"):
        options.pop(name, None)
    return parse(*inputs, **options)
