"""What an op's public functions call, once they have checked their arguments."""

import dataclasses
import functools
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name as name_for_remat
from jax.custom_derivatives import SymbolicZero

from cudnn_jax._primitive import config, flags, sharding
from cudnn_jax._primitive.declaration import Arrays, Call, Direction, Op, Request, cotangent, primal
from cudnn_jax._primitive.explain import record
from cudnn_jax._primitive.lanes import defined_results
from cudnn_jax._primitive.primitives import bind


def forward(
    op: Op,
    inputs: Mapping[str, jax.Array | None],
    options: Hashable,
    *,
    implementation: config.Implementation | None,
    checkpoint_name: str,
    extras: Collection[str] = (),
) -> Arrays:
    """The op's outputs, differentiable, with those residuals and statistics that are in `extras`.

    Inputs that are None are absent, and so are outputs that the definition does not give.
    """
    arrays = _present(inputs)
    settings = _settings(op, implementation)
    unasked = (op.residuals | op.statistics).difference(extras)
    results = op.in_order(output_types(op, arrays, options).keys() - unasked)
    call = Call(op, "forward", options, settings, op.in_order(arrays), results)
    return _forward(call, checkpoint_name, arrays)


def output_types(op: Op, inputs: Arrays, options: Hashable) -> dict[str, jax.ShapeDtypeStruct]:
    """Of all that the forward pass can give."""
    call = Call(op, "forward", options, config.Settings(), op.in_order(inputs), ())
    return defined_results(call, [inputs[name] for name in call.operands])


def backward(
    op: Op,
    operands: Mapping[str, jax.Array | None],
    options: Hashable,
    *,
    implementation: config.Implementation | None,
    wanted: Collection[str],
) -> Arrays:
    """The gradient of each input that is `wanted` and present, under the input's name."""
    arrays = _present(operands)
    results = tuple(cotangent(name) for name in op.inputs if name in arrays and name in wanted)
    settings = _settings(op, implementation)
    return _backward(Call(op, "backward", options, settings, op.in_order(arrays), results), arrays)


def stage(
    op: Op,
    direction: Direction,
    operands: Mapping[str, jax.Array | None],
    options: Hashable,
    request: Request,
) -> Arrays:
    """One pass of `op`, as a part of a staged op. It gives what `request` wants."""
    arrays = _present(operands)
    names = op.in_order(arrays), op.in_order(request.wanted)
    return _run(Call(op, direction, options, request.settings, *names), arrays)


def _settings(op: Op, implementation: config.Implementation | None) -> config.Settings:
    settings, offered = config.current(implementation), list(op.forward.implementations)
    if implementation or settings.implementation in (None, "xla", *offered):
        return settings
    own: Any = offered[0]
    return dataclasses.replace(settings, implementation=own)


def _launch_nothing(*_: Any) -> Arrays:
    raise AssertionError("a staged op launches only through its stages")


def _present(arrays: Mapping[str, jax.Array | None]) -> Arrays:
    return {name: x for name, x in arrays.items() if x is not None}


def _run(call: Call, arrays: Arrays) -> Arrays:
    operands = [arrays[name] for name in call.operands]
    if call.settings.implementation == "xla":
        record(call, operands, "xla", {})
        results = sharding.define_on_any_mesh(call, *sharding.align(call, operands))
    elif call.op.is_staged:
        results = _run_stages(call, sharding.align(call, operands))
    else:
        results = bind(call, operands)
    return dict(zip(call.results, results, strict=True))


def _run_stages(call: Call, operands: Sequence[jax.Array]) -> list[jax.Array]:
    (stages,) = call.passes.implementations.values()
    request = Request(_launch_nothing, call.results, call.settings, call.op)
    results = stages(call.named(operands), call.options, request)
    if call.direction == "forward":
        # As a primitive's, each output has to vary over all the lanes and shards that any input
        # does. Otherwise each of them would add the whole of its cotangent. XLA drops this zero.
        empty = (jax.lax.stop_gradient(x[None][:0]) for x in operands)
        zero: Any = sum(x.astype(jnp.float32).sum() for x in empty)
        # FP8 copies have no cotangent, and that of a weight must not be repeated for each lane.
        rounded = {
            name for name in call.op.residuals & results.keys() if results[name].itemsize == 1
        }
        outputs = [name for name in call.results if name not in call.op.statistics | rounded]
        results |= {name: results[name] + zero.astype(results[name].dtype) for name in outputs}
    return [results[name] for name in call.results]


@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
def _forward(call: Call, checkpoint_name: str, arrays: Arrays) -> Arrays:
    if call.settings.implementation == "xla":
        return name_for_remat(_run(call, arrays), checkpoint_name)
    aligned = sharding.align(call, [arrays[name] for name in call.operands])
    return _differentiable(call, checkpoint_name, call.named(aligned))


@functools.partial(jax.jit, static_argnums=0, inline=True)
def _backward(call: Call, arrays: Arrays) -> Arrays:
    return {
        primal(name): sharding.as_gradient_of(
            arrays[primal(name)], gradient, is_maximum=name in call.op.maxima
        )
        for name, gradient in _run(call, arrays).items()
    }


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _differentiable(call: Call, checkpoint_name: str, inputs: Arrays) -> Arrays:
    return name_for_remat(_run(call, inputs), checkpoint_name)


def _vjp_forward(call: Call, checkpoint_name: str, primals: dict[str, Any]) -> tuple[Arrays, Any]:
    inputs = {name: x.value for name, x in primals.items()}
    defined = defined_results(call, [inputs[name] for name in call.operands])
    results = call.op.in_order({*call.results, *call.op.residuals.intersection(defined)})
    outputs = name_for_remat(_run(call.replace(results=results), inputs), checkpoint_name)
    saved = {name: x for name, x in outputs.items() if name not in call.op.statistics}
    wanted = {name: flags.as_residual(x.perturbed) for name, x in primals.items()}
    return {name: outputs[name] for name in call.results}, (inputs | saved, wanted)


def _vjp_backward(call: Call, _: str, saved: Any, cotangents: dict[str, Any]) -> tuple[Any]:
    op = call.op
    arrays, wanted = dict(saved[0]), saved[1]
    for name, x in cotangents.items():
        if name in op.statistics:
            continue
        if not isinstance(x, SymbolicZero):
            arrays[cotangent(name)] = x
        elif name not in op.residuals:
            arrays[cotangent(name)] = jnp.zeros_like(arrays[name])
    floating = (name for name in call.operands if jnp.issubdtype(arrays[name].dtype, jnp.floating))
    results = tuple(cotangent(name) for name in floating if flags.is_set(wanted[name]))
    reverse = call.replace(direction="backward", operands=op.in_order(arrays), results=results)
    gradients = _run(reverse, arrays) if results else {}
    return ({name: gradients.get(cotangent(name)) for name in call.operands},)


_differentiable.defvjp(_vjp_forward, _vjp_backward, symbolic_zeros=True)
