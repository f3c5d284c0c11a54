"""The grouped products' public functions."""

from collections.abc import Callable
from typing import Any

import jax
from jax.typing import ArrayLike, DTypeLike

from cudnn_jax._primitive.config import Implementation
from cudnn_jax._primitive.results import result
from cudnn_jax.ops import _arguments as check
from cudnn_jax.ops._bound import Bound, for_backward
from cudnn_jax.ops._grouped_gemm import arguments
from cudnn_jax.ops._products import gating


@result
class GroupedGemmGradients:
    """Each is like its input, and is None where that is absent or holds integers."""

    a: jax.Array | None = None
    b: jax.Array | None = None
    bias: jax.Array | None = None
    a_scale: jax.Array | None = None
    b_scale: jax.Array | None = None


@result
class GroupedGemmGluGradients:
    """Each is like its input, and is None where that is absent or holds integers."""

    a: jax.Array | None = None
    gate_weight: jax.Array | None = None
    up_weight: jax.Array | None = None
    gate_bias: jax.Array | None = None
    up_bias: jax.Array | None = None
    router_weight: jax.Array | None = None
    a_scale: jax.Array | None = None
    gate_scale: jax.Array | None = None
    up_scale: jax.Array | None = None


def grouped_gemm_forward_jax(
    a: ArrayLike,
    b: ArrayLike,
    group_sizes: ArrayLike,
    precision: jax.lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    group_offset: ArrayLike | None = None,
    out_sharding: jax.sharding.NamedSharding | jax.sharding.PartitionSpec | None = None,
    *,
    bias: ArrayLike | None = None,
    a_scale: ArrayLike | None = None,
    b_scale: ArrayLike | None = None,
    out_dtype: DTypeLike | None = None,
    return_residual: bool = False,
    checkpoint_name: str = "grouped_gemm",
    implementation: Implementation | None = None,
) -> Any:
    """Multiplies each group of rows by its own expert's matrix, as `jax.lax.ragged_dot` does.

        out[m] = a[m] @ b[e] + bias[e]    # For each row m of group e. Other rows are zeros.

    >>> a, b = jnp.ones((4, 1)), jnp.array([[[1.0]], [[10.0]]])
    >>> ops.grouped_gemm_forward_jax(a, b, jnp.array([1, 2])).ravel().tolist()
    [1.0, 10.0, 10.0, 0.0]

    Args:
      a: `[M, K]`, with its rows sorted by group.
      b: `[E, K, N]`.
      group_sizes: `[E]`, integers that may be traced. A negative size counts as 0, and groups are
        cut off at row `M`.
      precision: as in `jax.lax.dot`. With a higher one, FP8 products are summed in blocks of
        128, and those in float32.
      preferred_element_type: `ragged_dot`'s name for `out_dtype`.
      group_offset: the group of `b[0]`, where `b` holds only some of the experts, and
        `group_sizes` has the sizes of all. It may be traced.
      out_sharding: of the result, on an Explicit mesh.
      bias: `[E, N]`.
      a_scale: an 8-bit array stands for `stored * scale`. This is a number, or `[M, 1]`, or
        `[M, ceil(K / 128)]` for blocks.
      b_scale: a number, or `[E, 1, 1]`, or `[E, 1, N]`, or `[E, ceil(K / 128), N / 128]` for
        blocks. Each axis may have any of these sizes, or 1.
      out_dtype: by default that of the factors, or bfloat16 if both have 8 bits.
      return_residual: also return `saved`, for `grouped_gemm_backward_jax`.
      checkpoint_name: under which a remat policy may keep the results.
      implementation: "triton", "cudnn", "xla", or None for the fastest.

    Returns:
      `[M, N]`.
    """
    call = _parse(
        a,
        b,
        group_sizes,
        bias=bias,
        group_offset=group_offset,
        a_scale=a_scale,
        b_scale=b_scale,
        out_dtype=out_dtype,
        precision=precision,
        preferred_element_type=preferred_element_type,
    )
    outputs, saved = call.forward(implementation, checkpoint_name, return_residual)
    out = outputs["out"]
    if out_sharding is not None:
        out = jax.sharding.reshard(out, out_sharding)
    return (out, saved) if return_residual else out


def grouped_gemm_backward_jax(
    d_out: ArrayLike,
    out: ArrayLike,
    saved: Any,
    a: ArrayLike,
    b: ArrayLike,
    group_sizes: ArrayLike,
    *,
    implementation: Implementation | None = None,
    **options: Any,
) -> GroupedGemmGradients:
    """The gradients of `grouped_gemm_forward_jax`, equal to `jax.vjp`'s. It takes its options.

        d_a[m] = d_out[m] @ b[e].T
        d_b[e] = a[rows of e].T @ d_out[rows of e]

    >>> a, b, sizes = jnp.ones((4, 1)), jnp.ones((2, 1, 1)), jnp.array([1, 2])
    >>> out, saved = ops.grouped_gemm_forward_jax(a, b, sizes, return_residual=True)
    >>> ops.grouped_gemm_backward_jax(a, out, saved, a, b, sizes).b.ravel().tolist()
    [1.0, 2.0]
    """
    options.pop("out_sharding", None)
    call = for_backward(_parse, a, b, group_sizes, **options)
    return GroupedGemmGradients(**call.backward(d_out, out, saved, implementation))


def grouped_gemm_glu_forward_jax(
    a: ArrayLike,
    gate_weight: ArrayLike,
    up_weight: ArrayLike,
    group_sizes: ArrayLike,
    *,
    gate_bias: ArrayLike | None = None,
    up_bias: ArrayLike | None = None,
    router_weight: ArrayLike | None = None,
    activation: str | Callable[[jax.Array, jax.Array], jax.Array] = "silu",
    group_offset: ArrayLike | None = None,
    a_scale: ArrayLike | None = None,
    gate_scale: ArrayLike | None = None,
    up_scale: ArrayLike | None = None,
    out_dtype: DTypeLike | None = None,
    precision: jax.lax.PrecisionLike = None,
    return_residual: bool = False,
    checkpoint_name: str = "grouped_gemm_glu",
    implementation: Implementation | None = None,
) -> Any:
    """The first half of a mixture of experts, in one kernel. It is SwiGLU by default.

        gate   = a[m] @ gate_weight[e] + gate_bias[e]    # For each row m of group e; up alike.
        out[m] = router_weight[m] * activation(gate) * up

    >>> a, weight = jnp.ones((3, 1)), jnp.array([[[1.0]], [[10.0]]])
    >>> ops.grouped_gemm_glu_forward_jax(a, weight, weight, [1, 1], activation="relu").tolist()
    [[1.0], [100.0], [0.0]]

    Args:
      gate_weight: `[E, K, N]`, as is `up_weight`.
      gate_bias: `[E, N]`, as is `up_bias`.
      router_weight: `[M]`.
      activation: a name from `jax.nn` for the gate, such as Gemma's "gelu". Or "clamped_swiglu",
        which is gpt-oss's. Or an elementwise function `f(gate, up)` that gives the whole result,
        and closes over no traced array.
      gate_scale: as `b_scale` is, and so is `up_scale`.
      implementation: "triton", "xla", or None for the faster.

    The other arguments are as in `grouped_gemm_forward_jax`.
    """
    call = _parse_glu(
        a,
        gate_weight,
        up_weight,
        group_sizes,
        gate_bias=gate_bias,
        up_bias=up_bias,
        router_weight=router_weight,
        activation=activation,
        group_offset=group_offset,
        a_scale=a_scale,
        gate_scale=gate_scale,
        up_scale=up_scale,
        out_dtype=out_dtype,
        precision=precision,
    )
    outputs, saved = call.forward(implementation, checkpoint_name, return_residual)
    return (outputs["out"], saved) if return_residual else outputs["out"]


def grouped_gemm_glu_backward_jax(
    d_out: ArrayLike,
    out: ArrayLike,
    saved: Any,
    a: ArrayLike,
    gate_weight: ArrayLike,
    up_weight: ArrayLike,
    group_sizes: ArrayLike,
    *,
    implementation: Implementation | None = None,
    **options: Any,
) -> GroupedGemmGluGradients:
    """The gradients of `grouped_gemm_glu_forward_jax`, equal to `jax.vjp`'s. It takes its options.

        d_router_weight[m] = sum of d_out[m] * activation(gate[m]) * up[m]

    >>> a, weight = jnp.ones((2, 1)), jnp.full((1, 1, 1), 3.0)
    >>> inputs, options = (a, weight, weight, [1]), dict(activation="relu", router_weight=a[:, 0])
    >>> out, saved = ops.grouped_gemm_glu_forward_jax(*inputs, **options, return_residual=True)
    >>> ops.grouped_gemm_glu_backward_jax(a, out, saved, *inputs, **options).router_weight.tolist()
    [9.0, 0.0]
    """
    call = for_backward(_parse_glu, a, gate_weight, up_weight, group_sizes, **options)
    return GroupedGemmGluGradients(**call.backward(d_out, out, saved, implementation))


def _parse(
    a: Any,
    b: Any,
    group_sizes: Any,
    *,
    bias: Any = None,
    group_offset: Any = None,
    a_scale: Any = None,
    b_scale: Any = None,
    out_dtype: Any = None,
    precision: Any = None,
    preferred_element_type: Any = None,
) -> Bound:
    if preferred_element_type is not None:
        if out_dtype is not None:
            raise ValueError("preferred_element_type must not come with out_dtype, its other name")
        out_dtype = check.dtype("preferred_element_type", preferred_element_type, check.REALS)
    given = {"a": a, "b": b, "group_sizes": group_sizes, "bias": bias}
    given |= {"a_scale": a_scale, "b_scale": b_scale}
    return arguments.parse(given, group_offset, None, out_dtype, precision)


def _parse_glu(
    a: Any,
    gate_weight: Any,
    up_weight: Any,
    group_sizes: Any,
    *,
    gate_bias: Any = None,
    up_bias: Any = None,
    router_weight: Any = None,
    activation: Any = "silu",
    group_offset: Any = None,
    a_scale: Any = None,
    gate_scale: Any = None,
    up_scale: Any = None,
    out_dtype: Any = None,
    precision: Any = None,
) -> Bound:
    given = {"a": a, "gate_weight": gate_weight, "up_weight": up_weight, "group_sizes": group_sizes}
    given |= {"gate_bias": gate_bias, "up_bias": up_bias, "router_weight": router_weight}
    given |= {"a_scale": a_scale, "gate_scale": gate_scale, "up_scale": up_scale}
    return arguments.parse(given, group_offset, gating.parse(activation), out_dtype, precision)
