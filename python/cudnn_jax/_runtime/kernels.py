"""A step's Triton kernel: compiled for a GPU, or interpreted on NumPy arrays."""

import dataclasses
import importlib
import threading
from collections.abc import Mapping
from typing import Any

import numpy as np

from cudnn_jax._runtime.step import Kernel, Step, Unsupported

_TRITON_TYPES = {
    "bfloat16": "bf16",
    "float16": "fp16",
    "float32": "fp32",
    "float8_e4m3fn": "fp8e4nv",
    "float8_e5m2": "fp8e5",
    "int8": "i8",
    "int32": "i32",
    "int64": "i64",
}
_WARP_SIZE = 32
_OLDEST_GPU = 80
# Triton's settings are global, and its interpreter patches its language while it runs.
_lock = threading.Lock()


def load(kernel: Kernel) -> Any:
    """The Triton function. Raises `Unsupported`."""
    try:
        importlib.import_module("triton")
    except ImportError:
        raise Unsupported("Triton is not installed: pip install 'cudnn-jax[cuda13]'") from None
    return getattr(importlib.import_module(kernel.module), kernel.function)


def compiled(step: Step, capability: int) -> Step:
    """`step` with a binary for GPUs of this compute capability. Triton caches it on disk."""
    kernel = step.kernel
    assert kernel is not None
    function = load(kernel)
    if capability < _OLDEST_GPU:
        raise Unsupported(f"it needs compute capability {_OLDEST_GPU / 10} or later")
    import triton
    from triton.backends.compiler import GPUTarget

    dtypes = {tensor.name: tensor.dtype for tensor in (*step.operands, *step.results)}
    types = [f"*{_TRITON_TYPES[dtypes[name]]}" for name in kernel.tensors]
    types += ["constexpr"] * len(kernel.constants)
    aligned = {(place,): [["tt.divisibility", 16]] for place in range(len(kernel.tensors))}
    signature = dict(zip(function.arg_names, types, strict=True))
    source = triton.compiler.ASTSource(function, signature, dict(kernel.constants), aligned)
    with _lock, triton.knobs.compilation.scope():
        triton.knobs.compilation.disable_line_info = True  # It would hold this host's paths.
        target = GPUTarget("cuda", capability, _WARP_SIZE)
        binary = triton.compile(source, target, {"num_warps": kernel.warps})
    x, y, z = kernel.grid
    description = {
        "name": binary.metadata.name,
        "binary": binary.asm["cubin"].hex(),
        "arguments": kernel.tensors,
        "grid": kernel.grid,
        "threads": binary.metadata.num_warps * _WARP_SIZE,
        "shared_bytes": binary.metadata.shared,
        "scratch_bytes": binary.metadata.global_scratch_size * x * y * z,
    }
    return dataclasses.replace(step, kernel=dataclasses.replace(kernel, compiled=description))


def interpret(kernel: Kernel, arrays: Mapping[str, Any]) -> None:
    """Runs the kernel on contiguous NumPy arrays, which it writes in place."""
    function = load(kernel).fn
    import triton.language as tl
    from triton.runtime import interpreter

    def pointer(x: Any) -> Any:
        kind = tl.str_to_ty(f"*{_TRITON_TYPES[x.dtype.name]}", None)
        return tl.tensor(interpreter.TensorHandle(np.array([x.ctypes.data], np.uint64), kind), kind)

    with _lock:
        pointers = [pointer(arrays[name]) for name in kernel.tensors]
        interpreter.InterpretedFunction(function)[kernel.grid](*pointers, **kernel.constants)
