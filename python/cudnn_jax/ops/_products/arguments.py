"""The checks that these ops share, and the way from checked arguments to the primitive."""

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from cudnn_jax._primitive import precision as precisions
from cudnn_jax._primitive.config import Implementation
from cudnn_jax._primitive.declaration import Arrays, Op
from cudnn_jax._primitive.results import result
from cudnn_jax._runtime.step import FP8
from cudnn_jax.graph._kinds import ACTIVATIONS
from cudnn_jax.ops import _arguments as check
from cudnn_jax.ops._bound import Bound
from cudnn_jax.ops._products.op import Activation, Options


@result
class ScaledOutput:
    """The result with `return_amax`."""

    out: jax.Array
    amax: jax.Array
    """The largest magnitude before `out_scale`, in float32. It has no gradient."""
    a_amax: jax.Array | None = None
    """With `quantize_gradient`, that of `a`, from which a later call can take its scale."""
    b_amax: jax.Array | None = None


def factor(name: str, x: Any) -> jax.Array:
    x = check.array(name, x)
    if x.dtype.name not in (dtypes := (*check.REALS, *FP8, "int8")):
        raise TypeError(f"{name} must have one of the dtypes {', '.join(dtypes)}, got {x.dtype}")
    return x


def named_activation(activation: Any) -> Activation | None:
    if activation is None:
        return None
    return Activation(ACTIVATIONS[check.activation("activation", activation)], activation)


def options(
    factors: Sequence[Any],
    inputs: Mapping[str, Any],
    activation: Activation | None,
    out_dtype: Any,
    precision: Any,
    own: Hashable = None,
) -> Options:
    """`factors` are the dtypes that are multiplied."""
    wide = [each for each in map(jnp.dtype, factors) if each.name in check.REALS]
    common = jnp.result_type(*wide).name if wide else "bfloat16"
    out = common if out_dtype is None else check.dtype("out_dtype", out_dtype, (*check.REALS, *FP8))
    # Before its scales, a product may be beyond float16.
    is_scaled = any(name.endswith("scale") and x is not None for name, x in inputs.items())
    needs = ["float32"] * (is_scaled and common == "float16") + [out] * (out not in FP8)
    with jax.numpy_dtype_promotion("standard"):  # The caller has asked for these dtypes.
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
        statistics = sorted(self.op.statistics) * check.flag("return_amax", return_amax)
        outputs, saved = Bound(*self).forward(
            implementation, checkpoint_name, return_residual, statistics
        )
        out = ScaledOutput(**outputs) if return_amax else outputs["out"]
        return (out, saved) if return_residual else out

    def backward(
        self, d_out: Any, out: Any, saved: Any, implementation: Implementation | None
    ) -> Arrays:
        return Bound(*self).backward(d_out, out, saved, implementation)
