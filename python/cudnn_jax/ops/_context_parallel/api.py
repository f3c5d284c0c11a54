"""Context-parallel attention's public functions."""

from types import ModuleType
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name as name_for_remat
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike

from cudnn_jax._primitive.config import Implementation
from cudnn_jax._primitive.declaration import Arrays
from cudnn_jax._primitive.sharding import as_gradient_of
from cudnn_jax.ops import _arguments as check
from cudnn_jax.ops._context_parallel import arguments
from cudnn_jax.ops._context_parallel.shards import DIFFERENTIABLE, Context
from cudnn_jax.ops._sdpa.calls import SdpaGradients


def context_parallel_sdpa_forward_jax(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    axis_name: str,
    method: Literal["ring", "all_gather", "all_to_all"] = "ring",
    scale: float | None = None,
    is_causal: bool = False,
    local_window_size: int | tuple[int, int] | None = None,
    query_segment_ids: ArrayLike | None = None,
    key_segment_ids: ArrayLike | None = None,
    padding_segment_id: int = -1,
    max_segments: int | None = None,
    softcap: float | None = None,
    precision: jax.lax.PrecisionLike = None,
    implementation: Implementation | None = None,
    return_residual: bool = False,
    checkpoint_name: str = "sdpa",
) -> Any:
    """`sdpa_forward_jax` on sequences whose length is sharded over a mesh axis.

    Inside `shard_map` or `pmap` it takes each device's run of tokens. Outside, it takes whole
    arrays on a mesh. Tokens are in their natural order; a causal mask is balanced internally.

    >>> q = k = v = jnp.ones((2, 128, 4, 64), jnp.bfloat16)
    >>> with jax.set_mesh(jax.make_mesh((1,), ("x",))):
    ...     ops.context_parallel_sdpa_forward_jax(q, k, v, axis_name="x", is_causal=True).shape
    (2, 128, 4, 64)

    Args:
      query, key, value: `[B, T, N, H]`, `[B, S, K, H]` and `[B, S, K, V]`. With `is_causal`, T is
        S, and "ring" and "all_gather" need an even number of tokens on each device.
      axis_name: the mesh axis.
      method: "ring" passes keys and values from device to device, in memory proportional to a
        shard. "all_gather" gives all of them to every device. "all_to_all" shards the heads
        instead, so the number of devices must divide N.
      local_window_size: needs "all_to_all", or "all_gather" with `is_causal`.
      key_segment_ids: those of the queries, by default. With `is_causal`, only "all_to_all"
        takes others.

    The other arguments and the results are those of `sdpa_forward_jax`; `scale` must be static.
    """
    call = arguments.parse(
        query,
        key,
        value,
        axis_name=axis_name,
        method=method,
        is_causal=is_causal,
        query_segment_ids=query_segment_ids,
        key_segment_ids=key_segment_ids,
        implementation=implementation,
        checkpoint_name=checkpoint_name,
        scale=scale,
        local_window_size=local_window_size,
        padding_segment_id=padding_segment_id,
        max_segments=max_segments,
        softcap=softcap,
        precision=precision,
    )
    is_plain = call.context.settings.implementation == "xla"
    run = _forward if is_plain else _differentiable
    outputs = call.on_shards(run, call.inputs, {"out": "query", "lse": "query"})
    wants_lse = check.flag("return_residual", return_residual)
    return (outputs["out"], outputs["lse"]) if wants_lse else outputs["out"]


def context_parallel_sdpa_backward_jax(
    d_out: ArrayLike,
    out: ArrayLike,
    saved: ArrayLike,
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    d_saved: ArrayLike | None = None,
    **options: Any,
) -> SdpaGradients:
    """The gradients of `context_parallel_sdpa_forward_jax`, equal to those from `jax.vjp`.

    >>> q = k = v = jnp.ones((2, 128, 4, 64), jnp.bfloat16)
    >>> with jax.set_mesh(jax.make_mesh((1,), ("x",))):
    ...     out, lse = ops.context_parallel_sdpa_forward_jax(
    ...         q, k, v, axis_name="x", return_residual=True
    ...     )
    ...     ops.context_parallel_sdpa_backward_jax(out, out, lse, q, k, v, axis_name="x").key.shape
    (2, 128, 4, 64)

    The first arguments are those of `sdpa_backward_jax`, and `options` those of the forward pass.
    """
    options.pop("return_residual", None)
    call = arguments.parse(query, key, value, **options)
    given = call.checked_outputs(d_out, out, saved, d_saved)
    gradients = call.on_shards(
        _backward, call.inputs | given, {name: name for name in DIFFERENTIABLE}
    )
    d_query, d_key, d_value = (as_gradient_of(call.inputs[n], gradients[n]) for n in DIFFERENTIABLE)
    return SdpaGradients(d_query, d_key, d_value)


def _forward(method: ModuleType, context: Context, inputs: Arrays) -> Arrays:
    return name_for_remat(method.forward(inputs, context), context.checkpoint_name)


def _backward(method: ModuleType, context: Context, arrays: Arrays) -> Arrays:
    return {
        name: x.astype(arrays[name].dtype) for name, x in method.backward(arrays, context).items()
    }


# Left to JAX, the gradient would keep every shard of keys that passes through a device.
_differentiable: Any = jax.custom_vjp(_forward, nondiff_argnums=(0, 1))


def _vjp_forward(method: ModuleType, context: Context, primals: Any) -> tuple[Arrays, Arrays]:
    inputs = {name: x.value for name, x in primals.items()}
    outputs = _forward(method, context, inputs)
    return outputs, inputs | {"out": outputs["out"], "saved": outputs["lse"]}


def _vjp_backward(method: ModuleType, context: Context, saved: Arrays, cotangents: Any) -> Any:
    given = {"d_out": cotangents["out"], "d_saved": cotangents["lse"]}
    given = {name: x for name, x in given.items() if not isinstance(x, SymbolicZero)}
    gradients = _backward(method, context, saved | {"d_out": jnp.zeros_like(saved["out"])} | given)
    return ({name: gradients.get(name) for name in saved.keys() - {"out", "saved"}},)


_differentiable.defvjp(_vjp_forward, _vjp_backward, symbolic_zeros=True)
