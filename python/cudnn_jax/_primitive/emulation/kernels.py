"""A kernel step on a CPU, carried out by Triton's interpreter."""

import atexit
import ctypes
import functools
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from cudnn_jax._primitive import ffi
from cudnn_jax._primitive.declaration import Arrays
from cudnn_jax._runtime import kernels, native
from cudnn_jax._runtime.step import Step, Tensor, Unsupported, digest

_TARGET = "cudnn_jax_interpret"
_steps: dict[str, Step] = {}


def launch(step: Step, arrays: Mapping[str, jax.Array]) -> Arrays:
    assert step.kernel is not None
    kernels.load(step.kernel)  # A refusal has to come while tracing.
    _register()
    _steps[request := digest(repr(step))] = step
    return ffi.call(_TARGET, step, arrays, request=request)


@functools.cache
def _register() -> None:
    if not native.AVAILABLE:
        raise Unsupported(native.MISSING)
    jax.ffi.register_ffi_target(_TARGET, native.extension.handler_calling(_run), platform="cpu")
    atexit.register(native.extension.stop_calling)


def _run(request: str, addresses: Sequence[int]) -> None:
    run(_steps[request], addresses)


def run(step: Step, addresses: Sequence[int]) -> None:
    """On the host's memory."""
    from cudnn_jax._runtime import interpreter  # It imports Triton.

    tensors = (*step.operands, *step.results)
    memory = {t.name: memory_at(address, t) for t, address in zip(tensors, addresses, strict=True)}
    for t in step.results:
        if t.name not in step.aliases:
            unwritten = np.nan if jnp.issubdtype(t.dtype, jnp.floating) else -1
            memory[t.name][...] = 0 if t.name in step.zeroed else unwritten
    interpreter.run(step, memory)


def memory_at(address: int, tensor: Tensor) -> np.ndarray:
    memory = (ctypes.c_char * tensor.nbytes).from_address(address)
    return np.frombuffer(memoryview(memory), tensor.dtype)
