"""The factory: a primitive for each direction of an op, with all its rules."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax._src.dispatch import prim_requires_devices_during_lowering
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir, partial_eval

from cudnn_jax._primitive import sharding
from cudnn_jax._primitive.choice import raise_if_refused, shard_p
from cudnn_jax._primitive.declaration import Call
from cudnn_jax._primitive.errors import UnsupportedError
from cudnn_jax._primitive.lanes import run_lanes


def bind(call: Call, operands: Sequence[jax.Array]) -> list[jax.Array]:
    return _primitive(call.name).bind(*sharding.align(call, operands), call=call)


@functools.cache
def _primitive(name: str) -> Primitive:
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(_run_eagerly)
    primitive.def_abstract_eval(lambda *avals, call: sharding.result_avals(call, avals))
    ad.primitive_jvps[primitive] = _jvp
    batching.primitive_batchers[primitive] = _batch
    partial_eval.dce_rules[primitive] = _drop_unused_results
    mlir.register_lowering(primitive, functools.partial(_lower, on_gpu=False))
    mlir.register_lowering(primitive, functools.partial(_lower, on_gpu=True), platform="cuda")
    # custom_partitioning needs the devices, and JAX cannot see that a lowering rule will use it.
    prim_requires_devices_during_lowering.add(primitive)
    return primitive


_jitted_bind = jax.jit(bind, static_argnums=0)


def _run_eagerly(*operands: jax.Array, call: Call) -> list[jax.Array]:
    # On finding NaN, jit reruns its function eagerly, which would come back here without end.
    with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
        results = _jitted_bind(call, operands)
    for kind, is_on, find in (
        ("nan", jax.debug_nans, jnp.isnan),
        ("inf", jax.debug_infs, jnp.isinf),
    ):
        if is_on.value and any(find(x).any() for x in results):
            raise FloatingPointError(f"invalid value ({kind}) encountered in {call.name}")
    return results


def _jvp(operands: Sequence[jax.Array], tangents: Sequence[Any], *, call: Call) -> tuple[Any, Any]:
    """Reached only by second derivatives, which come from the definition."""
    if call.is_random:
        raise UnsupportedError(
            f"{call.op.name} has no second derivative where a kernel draws random numbers. "
            'Pass implementation="xla" to run it as plain JAX.'
        )
    moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, ad.Zero)}

    def definition(changed: dict[int, jax.Array]) -> Sequence[jax.Array]:
        return sharding.define_on_any_mesh(call, *(dict(enumerate(operands)) | changed).values())

    _, result_tangents = jax.jvp(definition, ({i: operands[i] for i in moving},), (moving,))
    return bind(call, operands), result_tangents


def _batch(
    operands: Sequence[jax.Array], axes: Sequence[int | None], *, call: Call
) -> tuple[list[jax.Array], list[int]]:
    in_front = [
        x[None] if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(operands, axes, strict=True)
    ]
    return bind(call.replace(lead=call.lead + 1), in_front), [0] * len(call.results)


def _drop_unused_results(used: list[bool], *others: Any) -> tuple[list[bool], JaxprEqn | None]:
    eqn: JaxprEqn = others[-1]  # From JAX 0.12.2, a list of the live inputs precedes it.
    if not any(used):
        return [False] * len(eqn.invars), None
    call = eqn.params["call"]
    kept = [i for i, is_used in enumerate(used) if is_used]
    narrowed = call.replace(results=tuple(call.results[i] for i in kept))
    outvars = [eqn.outvars[i] for i in kept]
    return [True] * len(eqn.invars), eqn.replace(params={"call": narrowed}, outvars=outvars)


def _lower(ctx: mlir.LoweringRuleContext, *operands: Any, call: Call, on_gpu: bool) -> Any:
    avals: Sequence[Any] = ctx.avals_in
    one_lane = call.replace(lead=0)
    run: Any = functools.partial(run_lanes, call, functools.partial(shard_p.bind, call=one_lane))
    if layout := sharding.explicit_layout(call, avals):
        run = sharding.over_explicit_mesh(layout, run)
    elif (on_gpu or call.settings.emulate) and _is_on_auto_mesh(ctx):
        lane = [jax.ShapeDtypeStruct(a.shape[call.lead :], a.dtype) for a in avals]
        jax.eval_shape(functools.partial(raise_if_refused, one_lane, on_gpu), *lane)
        run = sharding.over_auto_mesh(call, run, avals)
    return mlir.lower_fun(run, multiple_results=True)(ctx, *operands)


def _is_on_auto_mesh(ctx: mlir.LoweringRuleContext) -> bool:
    # Inside shard_map the context is of another class, which has neither attribute.
    context = ctx.module_context.axis_context
    devices = getattr(context, "device_assignment", None) or ()
    return len(devices) > 1 and getattr(context, "abstract_mesh", None) is not None
