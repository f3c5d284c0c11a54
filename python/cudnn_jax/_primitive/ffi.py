"""Steps as XLA custom calls."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from cudnn_jax._primitive import config
from cudnn_jax._primitive.declaration import Arrays
from cudnn_jax._runtime import native
from cudnn_jax._runtime.step import Step

# Exported programs hold these names and the three attributes below, so they never change.
CAPTURABLE_TARGET = "cudnn_jax_step"
SCRATCH_TARGET = "cudnn_jax_step_scratch"


def export_checks() -> list[jax.export.DisabledSafetyCheck]:
    """What `jax.export.export(..., disabled_checks=)` needs in order to accept our custom calls.

    They are safe to export: each holds its whole step, with a format version.
    """
    targets = (CAPTURABLE_TARGET, SCRATCH_TARGET)
    return [jax.export.DisabledSafetyCheck.custom_call(target) for target in targets]


def planning_gpu() -> jax.Device | None:
    """The GPU on which to plan, if this process has one."""
    try:
        devices = jax.local_devices(backend="cuda")
    except RuntimeError:
        return None
    default = jax.default_device.value
    return default if default in devices else devices[0]


def planning_device() -> int | None:
    """The CUDA ordinal of `planning_gpu()`, or of the call from outside JAX that is lowered."""
    if (settings := config.current()).device is not None:
        return None if settings.emulate else settings.device
    gpu = planning_gpu()
    return None if gpu is None else gpu.local_hardware_id


def launch(step: Step, plan: native.Plan | None, arrays: Mapping[str, jax.Array]) -> Arrays:
    """Emits the custom call. Without a plan, the handler makes one when the program runs."""
    return call(
        CAPTURABLE_TARGET if plan else SCRATCH_TARGET,
        step,
        arrays,
        *([jax.ShapeDtypeStruct((max(plan.workspace_bytes, 1),), np.uint8)] if plan else []),
        step=step.to_json(),
        engine=plan.engine if plan else "",
        workspace_bytes=np.int64(plan.workspace_bytes if plan else 0),
    )


def call(
    target: str, step: Step, arrays: Mapping[str, jax.Array], /, *scratch: Any, **attributes: Any
) -> Arrays:
    """A custom call on the step's buffers, with further results of the types `scratch`."""
    types = [jax.ShapeDtypeStruct(tensor.shape, tensor.dtype) for tensor in step.results]
    aliases = {operand: result for result, operand in step.alias_places.items()}
    function = jax.ffi.ffi_call(target, [*types, *scratch], input_output_aliases=aliases)
    results = function(*(arrays[tensor.name] for tensor in step.operands), **attributes)
    return {tensor.name: x for tensor, x in zip(step.results, results, strict=False)}


def register(platform: str) -> None:
    extension = native.extension
    jax.ffi.register_ffi_type("cudnn_jax_call_site", extension.state_type(), platform=platform)
    jax.ffi.register_ffi_target(CAPTURABLE_TARGET, extension.capturable_stages(), platform=platform)
    jax.ffi.register_ffi_target(SCRATCH_TARGET, extension.scratch_stages(), platform=platform)


# At import, since an exported program runs with no lowering. JAX holds these until CUDA starts.
if native.AVAILABLE:
    register("CUDA")
