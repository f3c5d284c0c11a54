"""A gated linear unit."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.typing import ArrayLike, DTypeLike

from cudnn_jax._primitive.config import Implementation
from cudnn_jax._primitive.declaration import Arrays, Direction, Op, Pass
from cudnn_jax._primitive.results import result
from cudnn_jax.ops import _arguments as check
from cudnn_jax.ops._bound import for_backward
from cudnn_jax.ops._grouped_gemm import dense
from cudnn_jax.ops._matmul import product_dims
from cudnn_jax.ops._products import arguments, gating, op

_SIDES = ("gate", "up")


@result
class GemmGluGradients:
    """Each is like its input, and is None where that is absent or holds integers."""

    x: jax.Array | None = None
    gate_weight: jax.Array | None = None
    up_weight: jax.Array | None = None
    gate_bias: jax.Array | None = None
    up_bias: jax.Array | None = None


def gemm_glu_forward_jax(
    x: ArrayLike,
    gate_weight: ArrayLike,
    up_weight: ArrayLike,
    gate_bias: ArrayLike | None = None,
    up_bias: ArrayLike | None = None,
    *,
    activation: str | Callable[[jax.Array, jax.Array], jax.Array] = "silu",
    out_dtype: DTypeLike | None = None,
    precision: jax.lax.PrecisionLike = None,
    return_residual: bool = False,
    checkpoint_name: str = "gemm_glu",
    implementation: Implementation | None = None,
) -> Any:
    """Two matrix products, of which one gates the other. It is SwiGLU by default.

        out = activation(x @ gate_weight + gate_bias) * (x @ up_weight + up_bias)

    >>> x, weight = jnp.ones((8, 16), jnp.bfloat16), jnp.ones((16, 4), jnp.bfloat16)
    >>> ops.gemm_glu_forward_jax(x, weight, weight, activation="relu")[0].tolist()
    [256.0, 256.0, 256.0, 256.0]

    Args:
      x: `[..., M, K]`.
      gate_weight: `[..., K, N]`, as is `up_weight`. The leading dimensions broadcast.
      gate_bias: broadcasts to `[..., M, N]`, as does `up_bias`.
      activation: a name from `jax.nn` for the gate, or gpt-oss's "clamped_swiglu". Or an
        elementwise function `f(gate, up)` that gives the whole result, and closes over no traced
        array.

    The other arguments are as in `matmul_forward_jax`.
    """
    call = _parse(
        x,
        gate_weight,
        up_weight,
        gate_bias,
        up_bias,
        activation=activation,
        out_dtype=out_dtype,
        precision=precision,
    )
    return call.forward(implementation, checkpoint_name, return_residual)


def gemm_glu_backward_jax(
    d_out: ArrayLike,
    out: ArrayLike,
    saved: Any,
    x: ArrayLike,
    gate_weight: ArrayLike,
    up_weight: ArrayLike,
    gate_bias: ArrayLike | None = None,
    up_bias: ArrayLike | None = None,
    *,
    implementation: Implementation | None = None,
    **options: Any,
) -> GemmGluGradients:
    """The gradients of `gemm_glu_forward_jax`, equal to those from `jax.vjp`. It takes its options.

        d_x = d_gate @ gate_weight.T + d_up @ up_weight.T

    >>> x, weight = jnp.ones((8, 16)), jnp.ones((16, 4))
    >>> out, saved = ops.gemm_glu_forward_jax(x, weight, weight, return_residual=True)
    >>> ops.gemm_glu_backward_jax(out, out, saved, x, weight, weight).up_weight.shape
    (16, 4)
    """
    call = for_backward(_parse, x, gate_weight, up_weight, gate_bias, up_bias, **options)
    return GemmGluGradients(**call.backward(d_out, out, saved, implementation))


def _parse(
    x: Any,
    gate_weight: Any,
    up_weight: Any,
    gate_bias: Any,
    up_bias: Any,
    *,
    activation: Any = "silu",
    out_dtype: Any = None,
    precision: Any = None,
) -> arguments.Arguments:
    given = {"x": x, "gate_weight": gate_weight, "up_weight": up_weight}
    factors = {name: arguments.factor(name, each) for name, each in given.items()}
    x, gate, up = factors.values()
    shape, batch = product_dims(x, gate, ("x", "gate_weight"))
    if up.shape != gate.shape:
        raise ValueError(f"up_weight must have gate_weight's shape, {gate.shape}, got {up.shape}")
    biases = {"gate_bias": gate_bias, "up_bias": up_bias}
    inputs = factors | {n: check.term(n, b, shape, "[..., M, N]") for n, b in biases.items()}
    out = [*batch, "m", "n"]
    full = dict.fromkeys(factors, (*batch, "k", "n")) | {"x": (*batch, "m", "k")}
    dims = arguments.dims(inputs, full | dict.fromkeys(biases, tuple(out)))
    declared = _declare(dims, tuple(out))
    dtypes = [each.dtype for each in factors.values()]
    options = arguments.options(dtypes, inputs, gating.parse(activation), out_dtype, precision)
    return arguments.Arguments(declared, inputs, options)


@functools.cache
def _declare(dims: tuple[Any, ...], out: tuple[str, ...]) -> Op:
    declared = op.declare("gemm_glu", _linear, dims, " ".join(out), _SIDES, out)

    def with_ours(direction: Direction) -> Pass:
        passes, ours = declared.passes(direction), functools.partial(dense.run, direction)
        return Pass(passes.definition, {**passes.implementations, "triton": ours})

    return dataclasses.replace(
        declared, forward=with_ours("forward"), backward=with_ours("backward")
    )


def _linear(arrays: Arrays, options: op.Options) -> Arrays:
    return {
        side: op.affine(
            op.multiply(arrays["x"], arrays[f"{side}_weight"], options),
            {"bias": arrays.get(f"{side}_bias")},
        )
        for side in _SIDES
    }
