"""Steps as XLA custom calls."""

from collections.abc import Mapping

import jax
import numpy as np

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


def planning_device() -> int | None:
    """The CUDA ordinal of the GPU on which to plan, if this process has one."""
    try:
        devices = jax.local_devices(backend="cuda")
    except RuntimeError:
        return None
    default = jax.default_device.value
    return (default if default in devices else devices[0]).local_hardware_id


def launch(step: Step, plan: native.Plan | None, arrays: Mapping[str, jax.Array]) -> Arrays:
    """Emits the custom call. Without a plan, the handler makes one when the program runs."""
    types = [jax.ShapeDtypeStruct(tensor.shape, tensor.dtype) for tensor in step.results]
    if plan:
        types.append(jax.ShapeDtypeStruct((max(plan.workspace_bytes, 1),), np.uint8))
    results = jax.ffi.ffi_call(CAPTURABLE_TARGET if plan else SCRATCH_TARGET, types)(
        *(arrays[tensor.name] for tensor in step.operands),
        step=step.to_json(),
        engine=plan.engine if plan else "",
        workspace_bytes=np.int64(plan.workspace_bytes if plan else 0),
    )
    return {tensor.name: x for tensor, x in zip(step.results, results, strict=False)}


def register(platform: str) -> None:
    extension = native.extension
    jax.ffi.register_ffi_type("cudnn_jax_call_site", extension.state_type(), platform=platform)
    jax.ffi.register_ffi_target(CAPTURABLE_TARGET, extension.capturable_stages(), platform=platform)
    jax.ffi.register_ffi_target(SCRATCH_TARGET, extension.scratch_stages(), platform=platform)


# At import, since an exported program runs with no lowering. JAX holds these until CUDA starts.
if native.AVAILABLE:
    register("CUDA")
