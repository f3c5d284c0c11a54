"""The per-shard primitive. Its lowering sees local shapes, and chooses the implementation."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from cudnn_jax._primitive import ffi, tuning
from cudnn_jax._primitive.declaration import Call, cotangent
from cudnn_jax._primitive.errors import fall_back, is_a_fallback
from cudnn_jax._primitive.explain import record
from cudnn_jax._primitive.lanes import define, defined_results, result_types
from cudnn_jax._primitive.launcher import Launcher
from cudnn_jax._primitive.sharding import result_avals
from cudnn_jax._runtime import native
from cudnn_jax._runtime.step import Unsupported

shard_p = Primitive("cudnn_jax_shard")
shard_p.multiple_results = True
shard_p.def_abstract_eval(lambda *avals, call: result_avals(call, avals))


def candidates(
    call: Call, operands: Sequence[Any], decision: tuning.Decision = tuning.UNDECIDED
) -> Sequence[str]:
    if named := call.settings.implementation:
        return [named]
    prefers = call.op.prefers
    preferred = prefers(call.named(operands), call.options, call.settings) if prefers else ""
    return sorted(call.passes.implementations, key=(decision.implementation or preferred).__ne__)


def has_nothing_to_launch(call: Call, operands: Sequence[Any]) -> bool:
    exists = set(candidates(call, operands)) <= call.passes.implementations.keys()
    gives_nothing = all(t.size == 0 for t in result_types(call, operands))
    return exists and (gives_nothing or any(math.prod(x.shape) == 0 for x in operands))


def _require_both_passes(
    call: Call, on_gpu: bool, name: str, operands: Sequence[jax.Array]
) -> None:
    """Asks the same question in either pass, so that the two cannot choose differently."""
    op = call.op
    inputs = {operand: x for operand, x in call.named(operands).items() if operand in op.inputs}
    forward = call.replace(direction="forward", operands=tuple(inputs))
    defined = defined_results(forward, list(inputs.values()))
    forward = forward.replace(results=op.in_order(defined.keys() - op.statistics))
    results = Launcher(forward, on_gpu).trace(name, list(inputs.values()))
    outputs = dict(zip(forward.results, results, strict=True))
    given = (
        inputs | outputs | {cotangent(n): x for n, x in outputs.items() if n not in op.residuals}
    )
    backward = call.replace(
        direction="backward", operands=tuple(given), results=(cotangent(call.operands[0]),)
    )
    Launcher(backward, on_gpu).trace(name, list(given.values()))


def _choose(call: Call, on_gpu: bool, *operands: jax.Array) -> Sequence[jax.Array]:
    """Runs the first candidate that serves the call, or else the definition."""
    has_kernels = on_gpu or call.settings.emulate
    is_trivial = has_kernels and has_nothing_to_launch(call, operands)
    decision = tuning.decide(call, operands) if on_gpu and not is_trivial else tuning.UNDECIDED
    is_outrun = decision.implementation == "xla" and call.settings.implementation is None
    refusals: dict[str, str] = {}
    for name in candidates(call, operands, decision):
        if not has_kernels:
            refusals[name] = "it needs an NVIDIA GPU, or cudnn_jax.testing.emulate()"
        elif is_trivial:
            refusals[name] = "an array is empty, so there is nothing to launch"
        elif name in decision.wrong:
            refusals[name] = "its results differ from the definition's"
        elif is_outrun:
            refusals[name] = decision.reason
        else:
            launcher = Launcher(call, on_gpu, decision.engines)
            try:
                results = trace(launcher, name, operands)
            except Unsupported as reason:
                refusals[name] = str(reason)
                continue
            found = launcher.steps, launcher.workspace_bytes, decision.microseconds
            record(call, operands, name, refusals, *found)
            return results
    if is_a_fallback(call.settings, on_gpu=on_gpu) and not (is_trivial or is_outrun):
        _fall_back(call, on_gpu, operands, refusals)
    record(call, operands, "xla", refusals, microseconds=decision.microseconds)
    return define(call, *operands)


def trace(launcher: Launcher, name: str, operands: Sequence[jax.Array]) -> Sequence[jax.Array]:
    call, on_gpu = launcher.call, launcher.on_gpu
    if call.is_random:
        jax.eval_shape(functools.partial(_require_both_passes, call, on_gpu, name), operands)
    try:
        return launcher.trace(name, operands)
    except Unsupported as reason:
        if call.is_random:  # The other pass runs on this implementation, and draws as it does.
            strict = dataclasses.replace(call.settings, fallback="error")
            _fall_back(call.replace(settings=strict), on_gpu, operands, {name: str(reason)})
        raise


def raise_if_refused(call: Call, on_gpu: bool, *operands: jax.Array) -> None:
    """Raises ahead of XLA's partitioner, which would turn our error into an internal one."""
    if call.settings.implementation is not None or call.settings.fallback == "error":
        # These are not the shapes that will run, so they are neither timed nor reported.
        quiet = dataclasses.replace(call.settings, autotune=False, observer=None)
        _choose(call.replace(settings=quiet), on_gpu, *operands)


def _fall_back(call: Call, on_gpu: bool, operands: Sequence[Any], refusals: dict[str, str]) -> None:
    lines = [f"No kernel supports {call.describe(operands)} on {describe_platform(call, on_gpu)}."]
    lines += [f"  {name}: {reason}" for name, reason in refusals.items()]
    fall_back(call.settings, "\n".join(lines), warn=not call.op.is_optional)


def describe_platform(call: Call, on_gpu: bool) -> str:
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
