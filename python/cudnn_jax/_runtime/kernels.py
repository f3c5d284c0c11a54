"""A step's Triton kernel: described, and compiled for a GPU."""

import contextlib
import dataclasses
import functools
import importlib
import inspect
import json
import os
import tempfile
import threading
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from cudnn_jax._runtime.step import Kernel, Step, Tensor, Unsupported

PROCESSORS = 132
"""An H100's. Grids that are sized by it work on any GPU."""

TRITON_TYPES = {
    "bool": "i8",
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
_TENSOR_MEMORY_COLUMNS = 512
_LARGEST_GRID = (2**31 - 1, 2**16 - 1, 2**16 - 1)
_PROPERTIES = property, functools.cached_property
# Triton's settings are global, and its interpreter patches its language while it runs.
lock = threading.Lock()


def step(
    function: str,
    reads: Mapping[str, Any],
    writes: Mapping[str, Any],
    grid: Sequence[int],
    *,
    warps: int = 4,
    aliases: Mapping[str, str] | None = None,
    zeroed: Collection[str] = (),
    **constants: Hashable,
) -> Step:
    """A launch of "module:name". `reads` and `writes` hold anything with a shape and a dtype."""
    operands, results = (
        tuple(Tensor.view(name, np.dtype(x.dtype).name, x.shape) for name, x in each.items())
        for each in (reads, writes)
    )
    for tensor in (*operands, *results):
        if tensor.dtype not in TRITON_TYPES:
            raise Unsupported(f"it has no kernel for {tensor.name} of {tensor.dtype}")
    x, y, z = (*grid, 1, 1)[:3]
    if any(size > largest for size, largest in zip(grid, _LARGEST_GRID, strict=False)):
        raise Unsupported(f"its grid of {x} x {y} x {z} is too large for one launch")
    kernel = Kernel(function, constants, (x, y, z), warps)
    return Step(operands, results, zeroed=frozenset(zeroed), kernel=kernel, aliases=aliases or {})


def one_of(steps: Iterable[Step]) -> Step:
    """The first configuration of a kernel, with the others as its alternatives."""
    first, *others = {each.kernel and each.kernel.configuration: each for each in steps}.values()
    return dataclasses.replace(first, alternatives=tuple(others))


def blocks(size: int, block: int) -> int:
    return -(-size // block)


def round_up(size: int, unit: int) -> int:
    return blocks(size, unit) * unit


def power_of_two(size: int) -> int:
    """The least one that holds `size`."""
    return 1 << (size - 1).bit_length()


def triton_version() -> str | None:
    try:
        return importlib.import_module("triton").__version__
    except ImportError:
        return None


def load(kernel: Kernel) -> Any:
    """The Triton function. Raises `Unsupported`."""
    if not triton_version():
        raise Unsupported("Triton is not installed: pip install 'cudnn-jax[triton]'")
    module, _, name = kernel.function.partition(":")
    return getattr(importlib.import_module(module), name)


def arguments(step: Step) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The function's tensors, in its order, and its constants."""
    assert step.kernel is not None
    function = load(step.kernel)
    given = {tensor.name: tensor for tensor in (*step.operands, *step.results)}
    declared = {each.name for each in function.params if each.is_constexpr}
    unknown = given.keys() - {*function.arg_names, *step.aliases.values()}
    if wrong := unknown | (declared ^ step.kernel.constants.keys()):
        raise AssertionError(f"{step.kernel.function} and its step differ in {sorted(wrong)}")
    tensors = {name: given[name] for name in function.arg_names if name in given}
    others = (name for name in function.arg_names if name not in given)
    return tensors, {name: step.kernel.constants.get(name) for name in others}


@dataclasses.dataclass(frozen=True)
class _Record:
    """A dataclass as a kernel's constant, with no field named "value".

    Triton passes a field on to a function only if that is marked as a constant too.
    """

    record: Any

    @classmethod
    def around(cls, value: Any) -> Any:
        return cls(value) if dataclasses.is_dataclass(value) else value

    def __repr__(self) -> str:
        return self._text

    @functools.cached_property
    def _text(self) -> str:
        """It keys Triton's cache, and a property may change while the fields do not."""
        names = [field.name for field in dataclasses.fields(self.record)]
        names += [n for n, x in inspect.getmembers(type(self.record)) if isinstance(x, _PROPERTIES)]
        return repr({name: self._wrapped(getattr(self.record, name)) for name in names})

    @classmethod
    def _wrapped(cls, value: Any) -> Any:
        return tuple(map(cls.around, value)) if isinstance(value, tuple) else cls.around(value)

    def __getattr__(self, name: str) -> Any:
        import triton.language as tl

        value = self._wrapped(getattr(self.record, name))
        is_tuple = isinstance(value, tuple)
        found = (
            tl.tuple([tl.constexpr(each) for each in value]) if is_tuple else tl.constexpr(value)
        )
        return vars(self).setdefault(name, found)  # Triton asks again for each unrolled line.


class _Compiling:
    """Holds Triton, with our settings, for as long as any thread compiles."""

    def __init__(self) -> None:
        self.threads, self.guard, self.held = 0, threading.Lock(), contextlib.ExitStack()

    def __enter__(self) -> None:
        with self.guard:
            if not self.threads:
                self.held.enter_context(_our_settings())
            self.threads += 1

    def __exit__(self, *_: object) -> None:
        with self.guard:
            self.threads -= 1
            if not self.threads:
                self.held.close()


@contextlib.contextmanager
def _our_settings() -> Iterator[None]:
    from triton import knobs

    with lock, knobs.compilation.scope(), knobs.cache.scope():
        # Line info would hold this host's paths, and the other stages take ten times the space.
        # An assignment would also set a variable, which can break another thread's start of ptxas.
        vars(knobs.compilation).update(disable_line_info=True, store_binary_only=True)
        with contextlib.suppress(OSError):
            os.makedirs(knobs.cache.dir, exist_ok=True)
        if not os.access(knobs.cache.dir, os.W_OK):
            _use_temporary_cache()
        yield


def _use_temporary_cache() -> None:
    from triton import knobs

    vars(knobs.cache)["dir"] = _temporary_cache().name


_temporary_cache = functools.cache(tempfile.TemporaryDirectory)
_compiling = _Compiling()


def _compile(source: Any, target: Any, warps: int) -> Any:
    import triton

    with _compiling:
        try:
            return triton.compile(source, target, {"num_warps": warps})
        except (OSError, json.JSONDecodeError):  # Its cache is full, or a crash has damaged it.
            _use_temporary_cache()
            return triton.compile(source, target, {"num_warps": warps})


def compiled(step: Step, capability: int) -> Step:
    """`step` with a binary for GPUs of this compute capability. Triton caches it on disk."""
    kernel = step.kernel
    assert kernel is not None
    function = load(kernel)
    if capability < _OLDEST_GPU:
        raise Unsupported(f"it needs compute capability {_OLDEST_GPU / 10} or later")
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.experimental.gluon._runtime import GluonASTSource

    tensors, constants = arguments(step)
    signature = dict.fromkeys(function.arg_names, "constexpr")
    signature |= {name: f"*{TRITON_TYPES[t.dtype]}" for name, t in tensors.items()}
    aligned = {(function.arg_names.index(name),): [["tt.divisibility", 16]] for name in tensors}
    constants = {name: _Record.around(value) for name, value in constants.items()}
    language = GluonASTSource if function.is_gluon() else triton.compiler.ASTSource
    source = language(function, signature, constants, aligned)
    try:
        binary = _compile(source, GPUTarget("cuda", capability, _WARP_SIZE), kernel.warps)
    except (RuntimeError, triton.TritonError) as error:
        raise Unsupported(f"Triton fails to compile {kernel.function}: {error}") from error
    if (binary.metadata.tmem_size or 0) > _TENSOR_MEMORY_COLUMNS:
        raise Unsupported(f"{kernel.function} needs more tensor memory than this GPU has")
    x, y, z = kernel.grid
    description = {
        "name": binary.metadata.name,
        "binary": binary.asm["cubin"].hex(),
        "arguments": tuple(tensors),
        "grid": kernel.grid,
        "threads": binary.metadata.num_warps * _WARP_SIZE,
        "shared_bytes": binary.metadata.shared,
        "scratch_bytes": binary.metadata.global_scratch_size * x * y * z,
    }
    return dataclasses.replace(step, kernel=dataclasses.replace(kernel, compiled=description))
