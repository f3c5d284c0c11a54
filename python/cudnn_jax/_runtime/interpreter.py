"""A step's kernel in Triton's interpreter, beside a compiler in the same process."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any
from unittest import mock

import ml_dtypes
import numpy as np
import triton
import triton.language as tl
from triton.runtime import interpreter

from cudnn_jax._runtime import kernels
from cudnn_jax._runtime.step import Step

_interpreted = functools.cache(interpreter.InterpretedFunction)
_binary_op = interpreter.InterpreterBuilder.binary_op
_cast_impl = interpreter.InterpreterBuilder.cast_impl
_convert_float = interpreter._convert_float
_create_dot = interpreter.InterpreterBuilder.create_dot
_patch_lang_tensor = interpreter._patch_lang_tensor
_unchecked = interpreter._interpreter
_scalar_dtype = functools.cache(interpreter._get_np_dtype)
# It would work out whether each sum overflows, at a third of its time, and then assert nothing.
_OPTIONS = interpreter.InterpreterOptions(sanitize_overflow=False)
_NARROW = {
    tl.bfloat16: ml_dtypes.bfloat16,
    tl.float8e4nv: ml_dtypes.float8_e4m3fn,
    tl.float8e5: ml_dtypes.float8_e5m2,
}


def run(step: Step, arrays: Mapping[str, np.ndarray]) -> None:
    """Runs the kernel on contiguous arrays, which it writes in place."""
    assert step.kernel is not None
    tensors, constants = kernels.arguments(step)
    memory = _Memory(step.kernel.function, arrays)
    with kernels.lock, _patched(memory), np.errstate(all="ignore"):
        pointers = {name: _pointer(arrays[name]) for name in tensors}
        _interpreted(kernels.load(step.kernel).fn)[step.kernel.grid](**pointers, **constants)


class _Memory:
    """Stands between a kernel and the host's heap, which a stray access would corrupt."""

    def __init__(self, kernel: str, arrays: Mapping[str, np.ndarray]) -> None:
        self.kernel = kernel
        self.spans = [(x.ctypes.data, x.ctypes.data + x.nbytes) for x in arrays.values()]

    def load(self, at: np.ndarray, mask: np.ndarray, other: np.ndarray, dtype: np.dtype) -> Any:
        self._check("reads", at, mask, dtype)
        return _unchecked.load(at, mask, other, dtype)

    def store(self, at: np.ndarray, x: np.ndarray, mask: np.ndarray) -> None:
        self._check("writes", at, mask, x.dtype)
        _unchecked.store(at, x, mask)

    def atomic_rmw(self, op: Any, at: np.ndarray, x: np.ndarray, mask: Any, order: Any) -> Any:
        self._check("updates", at, mask, x.dtype)
        return _unchecked.atomic_rmw(op, at, x, mask, order)

    def __getattr__(self, name: str) -> Any:
        return getattr(_unchecked, name)

    def _check(self, verb: str, at: np.ndarray, mask: Any, dtype: np.dtype) -> None:
        reached = np.ravel(at)[np.asarray(mask, bool).ravel()]
        if reached.size:
            first, end = int(reached.min()), int(reached.max()) + dtype.itemsize
            if not any(low <= first and end <= high for low, high in self.spans):
                raise IndexError(f"{self.kernel} {verb} outside its arrays")


def _pointer(x: np.ndarray) -> Any:
    kind = tl.str_to_ty(f"*{kernels.TRITON_TYPES[x.dtype.name]}", None)
    return tl.tensor(interpreter.TensorHandle(np.array([x.ctypes.data], np.uint64), kind), kind)


@contextlib.contextmanager
def _patched(memory: _Memory) -> Iterator[None]:
    """Also interprets the functions that a kernel calls, such as `tl.sum`."""

    def call(function: Any, *arguments: Any, **keywords: Any) -> Any:
        return _interpreted(function.fn).rewrite()(*arguments, **keywords)

    with (
        mock.patch.object(interpreter, "_interpreter", memory),
        mock.patch.object(interpreter, "_convert_float", _convert),
        mock.patch.object(interpreter, "_get_np_dtype", _numpy_dtype),
        mock.patch.object(interpreter.interpreter_builder, "options", _OPTIONS),
        mock.patch.object(triton.JITFunction, "__call__", call),
        mock.patch.object(interpreter.InterpreterBuilder, "binary_op", _binary),
        mock.patch.object(interpreter.InterpreterBuilder, "cast_impl", _cast),
        mock.patch.object(interpreter.InterpreterBuilder, "create_dot", _dot),
        mock.patch.object(interpreter.InterpreterBuilder, "get_bf16", _bfloat16, create=True),
        mock.patch.object(
            interpreter.InterpreterBuilder, "create_descriptor_reduce", _add_to, create=True
        ),
        mock.patch.object(interpreter, "_patch_lang_tensor", _patch_tensor),
        contextlib.ExitStack() as stack,
    ):
        stack.callback(interpreter._patch_lang(tl.sum.fn).restore)
        yield


def _numpy_dtype(kind: Any) -> np.dtype:
    """It would build its table anew for every operation."""
    return np.dtype(np.uint64) if kind.scalar.is_ptr() else _scalar_dtype(kind.scalar)


def _convert(x: np.ndarray, source: Any, target: Any, rounding: Any) -> np.ndarray:
    """Its own conversions to fewer bits do not round to the nearest even, as a GPU's do."""
    if source.is_fp32() and target in _NARROW:
        return x.astype(_NARROW[target])
    if source.is_bf16() and target.is_fp32():
        return x.view(ml_dtypes.bfloat16).astype(np.float32)
    return _convert_float(x, source, target, rounding)


def _widened(x: Any) -> Any:
    """It would compute with the bits of bfloat16 as integers."""
    if not x.dtype.is_bf16():
        return x
    return interpreter.TensorHandle(_convert(x.data, x.dtype, tl.float32, None), tl.float32)


def _bfloat16(_: Any, value: Any) -> Any:
    rounded = np.atleast_1d(value).astype(ml_dtypes.bfloat16)
    return interpreter.TensorHandle(rounded.view(np.uint16), tl.bfloat16)


def _cast(builder: Any, x: Any, target: Any) -> Any:
    """Between integers and bfloat16 it would only copy the bits."""
    if target.scalar.is_bf16():
        return _bfloat16(builder, _widened(x).data)
    return _cast_impl(builder, _widened(x), target)


def _binary(builder: Any, a: Any, b: Any, function: Any) -> Any:
    """It would give a comparison the type of its operands."""
    result = _binary_op(builder, _widened(a), _widened(b), function)
    if a.dtype.is_bf16() and result.data.dtype != bool:
        return _bfloat16(builder, result.data)
    return interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result


def _dot(builder: Any, a: Any, b: Any, total: Any, precision: Any, *others: Any) -> Any:
    """It would keep the bits that TF32 drops."""

    def as_read(x: Any) -> Any:
        if x.dtype.is_fp32() and precision.name == "TF32":
            truncated = (x.data.view(np.int32) & ~0x1FFF).view(np.float32)
            return interpreter.TensorHandle(truncated, tl.float32)
        return _widened(x)

    return _create_dot(builder, as_read(a), as_read(b), total, precision, *others)


def _add_to(builder: Any, kind: Any, descriptor: Any, x: Any, at: Any) -> None:
    """It has no atomics on descriptors."""
    assert kind.name == "ADD"
    earlier = builder.create_descriptor_load(descriptor, at, None, None)
    builder.create_descriptor_store(descriptor, builder.create_fadd(earlier, x), at)


def _patch_tensor(tensor: Any, scope: Any) -> None:
    """A loop's bound is an array of one element, which NumPy 2.4 no longer takes for a number."""
    _patch_lang_tensor(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())
