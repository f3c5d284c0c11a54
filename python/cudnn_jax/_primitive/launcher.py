"""Tracing one implementation of a call, and planning the steps that it launches."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive

from cudnn_jax._primitive import emulation, ffi
from cudnn_jax._primitive.declaration import Arrays, Call, Request
from cudnn_jax._primitive.manual_axes import vary_together
from cudnn_jax._runtime import kernels, native
from cudnn_jax._runtime.step import Step, Unsupported

step_p = Primitive("cudnn_jax_step")
"""A launch in a call from outside JAX. It is never lowered. `planned()` is its step and plan."""
step_p.multiple_results = True
step_p.def_abstract_eval(
    lambda *_, planned: [jax.core.ShapedArray(t.shape, t.dtype) for t in planned()[0].results]
)


class Launcher:
    """Launches steps on the GPU or in emulation, and remembers them.

    `engines` gives the engine or the kernel's configuration that a timing chose for a step, by its
    `identity`.
    """

    def __init__(self, call: Call, on_gpu: bool, engines: Mapping[str, str] | None = None) -> None:
        self.call, self.on_gpu, self.engines = call, on_gpu, engines or {}
        self.steps: list[Step] = []
        self.workspace_bytes: int | None = None

    def trace(self, name: str, operands: Sequence[Any]) -> list[jax.Array]:
        """The call's results from the implementation `name`. Raises `Unsupported`."""
        call = self.call
        implementation = call.passes.implementations.get(name)
        if implementation is None:
            raise Unsupported(f"{call.name} has no such implementation")
        if is_symbolic(operands):
            raise Unsupported("its shapes are symbolic; export it for fixed sizes")
        request = Request(self._launch, call.results, call.settings, call.op)

        def run(*operands: jax.Array) -> list[jax.Array]:
            results = implementation(call.named(operands), call.options, request)
            return [results[name] for name in call.results]

        run.__name__ = f"{call.name}_{name}"
        # In a trace of its own, so that a refusal halfway leaves nothing behind.
        return jax.jit(run)(*operands)

    def _launch(self, step: Step, arrays: Mapping[str, jax.Array]) -> Arrays:
        for tensor in step.operands:
            x = arrays[tensor.name]
            if (x.shape, x.dtype.name) != tensor.array_type:
                raise AssertionError(f"a step expects {tensor}, and was given {jax.typeof(x)}")
        # The interpreter cannot reach a GPU's memory, and there the kernel itself will do.
        is_emulated = self.call.settings.emulate and not (step.kernel and self.on_gpu)
        plan = None
        if not is_emulated and (device := ffi.planning_device()) is not None:
            step, plan = self.plan(step, device)
            self.workspace_bytes = max(plan.workspace_bytes, self.workspace_bytes or 0)
        elif step.kernel and not is_emulated:
            raise Unsupported("its kernel is compiled for the GPU at hand, and there is none")
        self.steps.append(step)
        operands = [arrays[tensor.name] for tensor in step.operands]
        if self.call.settings.device is not None:
            found = step_p.bind(*operands, planned=lambda: (step, plan))
            return {tensor.name: x for tensor, x in zip(step.results, found, strict=True)}
        results = emulation.launch(step, arrays) if is_emulated else ffi.launch(step, plan, arrays)
        # A custom call's results vary over no mesh axis, which would lead gradients astray.
        return {name: vary_together([x, *operands])[0] for name, x in results.items()}

    def plan(self, step: Step, device: int) -> tuple[Step, native.Plan]:
        settings = self.call.settings
        if step.kernel:
            return self._plan_kernel(step, device)
        if not self.call.op.is_tuned:
            return step, native.plan(step, device)
        if engine := self.engines.get(step.identity):
            # An engine from a file that does not build only costs its advantage.
            with contextlib.suppress(Unsupported, native.extension.BadStep):
                plan = native.build(step, engine, device)
                if plan.workspace_bytes <= settings.workspace_limit:
                    return step, plan
        # Such a kernel is slower, so it is for those who have said that planning time counts more.
        if len(step.nodes) > 1 and not settings.autotune and not settings.reproducible:
            with contextlib.suppress(Unsupported):
                shared = step.for_any_shape()
                return shared, native.plan(shared, device, settings.workspace_limit)
        return step, native.plan(step, device, settings.workspace_limit)

    def _plan_kernel(self, step: Step, device: int) -> tuple[Step, native.Plan]:
        """Another GPU may lack the shared memory for the first configuration."""
        chosen = self.engines.get(step.identity)
        *preferred, last = sorted(
            (step, *step.alternatives),
            key=lambda each: not each.kernel or each.kernel.configuration != chosen,
        )
        for each in preferred:
            with contextlib.suppress(Unsupported):
                return plan_kernel(each, device)
        return plan_kernel(last, device)


def plan_kernel(step: Step, device: int) -> tuple[Step, native.Plan]:
    step = kernels.compiled(step, native.compute_capability(device))
    return step, native.plan(step, device)


def is_symbolic(arrays: Sequence[Any]) -> bool:
    return any(jax.export.is_symbolic_dim(size) for x in arrays for size in x.shape)
