"""From attention's checked arguments to its results. Its sparse forms come this way too."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from cudnn_jax._primitive import apply
from cudnn_jax._primitive.config import Implementation
from cudnn_jax._primitive.declaration import Arrays
from cudnn_jax._primitive.results import result
from cudnn_jax._primitive.sharding import as_gradient_of
from cudnn_jax.ops import _arguments as check
from cudnn_jax.ops._sdpa import arguments, fp8
from cudnn_jax.ops._sdpa.checks import scaled


@result
class SdpaOutput:
    """The result where statistics are asked for. They have no gradient, and are None otherwise."""

    out: jax.Array
    max_logit: jax.Array | None = None
    amax: jax.Array | None = None


@result
class SdpaGradients:
    """Each has the shape of its input, and is None where that input is absent."""

    query: jax.Array
    key: jax.Array
    value: jax.Array
    bias: jax.Array | None = None
    sinks: jax.Array | None = None
    amax: "SdpaGradients | None" = None
    """With `return_amax`, the largest magnitude of each FP8 gradient, before its scale."""


def forward(
    call: arguments.Arguments,
    implementation: Implementation | None,
    checkpoint_name: str,
    return_residual: bool,
    return_max_logit: bool,
    return_amax: bool = False,
) -> Any:
    extras = {
        "lse": check.flag("return_residual", return_residual),
        "max_logit": check.flag("return_max_logit", return_max_logit),
        "amax": check.flag("return_amax", return_amax),
    }
    arguments.require_fp8("return_amax", return_amax, call.inputs["query"])
    outputs = apply.forward(
        call.op,
        call.inputs,
        call.options,
        implementation=implementation,
        checkpoint_name=check.string("checkpoint_name", checkpoint_name),
        extras=[name for name, is_wanted in extras.items() if is_wanted],
    )
    out: Any = call.as_given(outputs["out"])
    if return_max_logit:
        largest = jax.lax.stop_gradient(outputs["max_logit"]).max(0, initial=-jnp.inf)
        out = SdpaOutput(out, largest, outputs.get("amax"))
    elif return_amax:
        out = SdpaOutput(out, amax=outputs["amax"])
    return (out, call.as_given(outputs["lse"])) if return_residual else out


def backward(
    call: arguments.Arguments,
    outputs: tuple[Any, Any, Any, Any],
    originals: Mapping[str, Any],
    implementation: Implementation | None,
    scales: Mapping[str, Any] | None = None,
    return_amax: bool = False,
) -> SdpaGradients:
    """`outputs` are `d_out`, `out`, `saved` and `d_saved`. `originals` holds the query, the bias
    and the sinks as the user gave them."""
    given = call.checked_outputs(*(x.out if isinstance(x, SdpaOutput) else x for x in outputs))
    query, bias, sinks = map(originals.get, ("query", "bias", "sinks"))
    operands = call.inputs | given | _gradient_scales(call, scales or {})
    arguments.require_fp8("return_amax", check.flag("return_amax", return_amax), operands["query"])
    wanted = {*fp8.INPUTS, "bias", "sinks", *(["gradient_scales"] if return_amax else [])}
    gradients = apply.backward(
        call.op, operands, call.options, implementation=implementation, wanted=wanted
    )

    d_query = call.as_given(gradients["query"])
    if call.query_factor is not None and not fp8.is_fp8(d_query):
        d_query = as_gradient_of(jnp.asarray(query), scaled(d_query, call.query_factor))
    return SdpaGradients(
        query=d_query,
        key=call.as_given(gradients["key"]),
        value=call.as_given(gradients["value"]),
        bias=None if bias is None else gradients["bias"].reshape(jnp.shape(bias)),
        sinks=None if sinks is None else _like(jnp.asarray(sinks), gradients["sinks"]),
        amax=_amaxes(call, gradients["gradient_scales"]) if return_amax else None,
    )


def _amaxes(call: arguments.Arguments, found: jax.Array) -> SdpaGradients:
    factor = 1 if call.query_factor is None else abs(call.query_factor)
    return SdpaGradients(found[0] * factor, found[1], found[2])


def _like(x: jax.Array, gradient: jax.Array) -> jax.Array:
    return gradient.reshape(x.shape).astype(x.dtype)


def _gradient_scales(call: arguments.Arguments, scales: Mapping[str, Any]) -> Arrays:
    query = call.inputs["query"]
    for name, x in scales.items():
        arguments.require_fp8(f"d_{name}_scale", x is not None, query)
    if not fp8.is_fp8(query):
        return {}
    chosen = fp8.gradient_scales(call.inputs)
    for name, x in scales.items():
        if x is not None:
            chosen[name] = check.scalar(f"d_{name}_scale", x)
    if call.query_factor is not None and scales.get("query") is not None:
        chosen["query"] /= call.query_factor  # It is part of the query's scale by now.
    return {"gradient_scales": jnp.stack(list(chosen.values()))}
