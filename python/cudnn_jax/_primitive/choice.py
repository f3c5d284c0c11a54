"""The per-shard primitive. Its lowering sees local shapes, and chooses the implementation."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from cudnn_jax._primitive import emulation, ffi
from cudnn_jax._primitive.declaration import Arrays, Call, Launch, Request, cotangent
from cudnn_jax._primitive.errors import fall_back, is_a_fallback
from cudnn_jax._primitive.explain import describe_operands, record
from cudnn_jax._primitive.lanes import define, defined_results
from cudnn_jax._primitive.sharding import result_avals
from cudnn_jax._runtime import native
from cudnn_jax._runtime.step import Step, Unsupported

shard_p = Primitive("cudnn_jax_shard")
shard_p.multiple_results = True
shard_p.def_abstract_eval(lambda *avals, call: result_avals(call, avals))


class _Launcher:
    """Launches the steps of one candidate, on the GPU or in emulation, and remembers them."""

    def __init__(self, emulate: bool) -> None:
        self.emulate = emulate
        self.steps: list[Step] = []
        self.workspace_bytes: int | None = None

    def __call__(self, step: Step, arrays: Mapping[str, jax.Array]) -> Arrays:
        for tensor in step.operands:
            x = arrays[tensor.name]
            if (x.shape, x.dtype.name) != tensor.array_type:
                raise AssertionError(f"a step expects {tensor}, and was given {jax.typeof(x)}")
        device = None if self.emulate else ffi.planning_device()
        plan = None if device is None else native.plan(step, device)
        if plan:
            self.workspace_bytes = max(plan.workspace_bytes, self.workspace_bytes or 0)
        self.steps.append(step)
        return emulation.launch(step, arrays) if self.emulate else ffi.launch(step, plan, arrays)


def _trace(call: Call, name: str, launch: Launch, operands: Sequence[Any]) -> list[jax.Array]:
    implementation = call.passes.implementations.get(name)
    if implementation is None:
        raise Unsupported(f"{call.name} has no such implementation")
    if not all(isinstance(size, int) for x in operands for size in x.shape):
        raise Unsupported("its shapes are symbolic; export it for fixed sizes")
    request = Request(launch, call.results, call.settings, call.op)

    def run(*operands: jax.Array) -> list[jax.Array]:
        results = implementation(call.named(operands), call.options, request)
        return [results[name] for name in call.results]

    run.__name__ = f"{call.name}_{name}"
    # In a trace of its own, so that a refusal halfway leaves nothing behind.
    return jax.jit(run)(*operands)


def _candidates(call: Call) -> Sequence[str]:
    named = call.settings.implementation
    return [named] if named else list(call.passes.implementations)


def _has_nothing_to_launch(call: Call, operands: Sequence[Any]) -> bool:
    exists = set(_candidates(call)) <= call.passes.implementations.keys()
    return exists and any(math.prod(x.shape) == 0 for x in operands)


def _require_both_passes(call: Call, name: str, operands: Sequence[jax.Array]) -> None:
    """Asks the same question in either pass, so that the two cannot choose differently."""
    op = call.op
    inputs = {operand: x for operand, x in call.named(operands).items() if operand in op.inputs}
    forward = call.replace(direction="forward", operands=tuple(inputs))
    defined = defined_results(forward, list(inputs.values()))
    forward = forward.replace(results=op.in_order(defined.keys() - op.statistics))
    results = _trace(forward, name, _Launcher(call.settings.emulate), list(inputs.values()))
    outputs = dict(zip(forward.results, results, strict=True))
    given = (
        inputs | outputs | {cotangent(n): x for n, x in outputs.items() if n not in op.residuals}
    )
    backward = call.replace(
        direction="backward", operands=tuple(given), results=(cotangent(call.operands[0]),)
    )
    _trace(backward, name, _Launcher(call.settings.emulate), list(given.values()))


def _first_kernel(
    call: Call, on_gpu: bool, operands: Sequence[jax.Array]
) -> tuple[str, Sequence[jax.Array] | None, dict[str, str], _Launcher]:
    """The name and results of the first candidate that serves the call, and why others do not."""
    refusals: dict[str, str] = {}
    has_kernels = on_gpu or call.settings.emulate
    for name in _candidates(call):
        if not has_kernels:
            refusals[name] = "it needs an NVIDIA GPU, or cudnn_jax.testing.emulate()"
        elif _has_nothing_to_launch(call, operands):
            refusals[name] = "an array is empty, so there is nothing to launch"
        else:
            launcher, is_bound = _Launcher(call.settings.emulate), False
            try:
                if call.is_random:
                    jax.eval_shape(functools.partial(_require_both_passes, call, name), operands)
                    is_bound = True
                return name, _trace(call, name, launcher, operands), refusals, launcher
            except Unsupported as reason:
                refusals[name] = str(reason)
            if is_bound:  # The other pass runs on this implementation, and draws as it does.
                strict = dataclasses.replace(call.settings, fallback="error")
                _fall_back(call.replace(settings=strict), on_gpu, operands, refusals)
    is_trivial = has_kernels and _has_nothing_to_launch(call, operands)
    if is_a_fallback(call.settings, on_gpu=on_gpu) and not is_trivial:
        _fall_back(call, on_gpu, operands, refusals)
    return "xla", None, refusals, _Launcher(call.settings.emulate)


def _choose(call: Call, on_gpu: bool, *operands: jax.Array) -> Sequence[jax.Array]:
    name, results, refusals, launcher = _first_kernel(call, on_gpu, operands)
    record(call, operands, name, refusals, launcher.steps, launcher.workspace_bytes)
    return define(call, *operands) if results is None else results


def raise_if_refused(call: Call, on_gpu: bool, *operands: jax.Array) -> None:
    """Raises ahead of XLA's partitioner, which would turn our error into an internal one."""
    if call.settings.implementation is not None or call.settings.fallback == "error":
        _first_kernel(call, on_gpu, operands)


def _fall_back(call: Call, on_gpu: bool, operands: Sequence[Any], refusals: dict[str, str]) -> None:
    lines = [
        f"No kernel supports {call.name}({describe_operands(call, operands)}) "
        f"on {_describe_platform(call, on_gpu)}."
    ]
    lines += [f"  {name}: {reason}" for name, reason in refusals.items()]
    fall_back(call.settings, "\n".join(lines))


def _describe_platform(call: Call, on_gpu: bool) -> str:
    if call.settings.emulate:
        return "an emulated GPU"
    if not on_gpu:
        return "this platform"
    device = ffi.planning_device()
    try:
        return "an unknown GPU" if device is None else native.platform(device)
    except Unsupported:
        return f"GPU {device}"


def _lower(ctx: mlir.LoweringRuleContext, *operands: Any, call: Call, on_gpu: bool) -> Any:
    choose = functools.partial(_choose, call, on_gpu)
    return mlir.lower_fun(choose, multiple_results=True)(ctx, *operands)


mlir.register_lowering(shard_p, functools.partial(_lower, on_gpu=False))
mlir.register_lowering(shard_p, functools.partial(_lower, on_gpu=True), platform="cuda")
