"""A call on tensors: at once, or as an operator for whatever traces it."""

import functools
from collections.abc import Callable
from types import FunctionType, SimpleNamespace
from typing import Any

import torch
from torch.autograd import forward_ad

from cudnn_jax._primitive import config
from cudnn_jax.ops._variants import arguments, calls
from cudnn_jax.ops._variants.calls import Signature
from cudnn_jax.ops._variants.pytorch import keys, launches, operators

_compiled = SimpleNamespace()
"""By key, what is no constant to torch.compile. It would not see a dict grow while it traces."""


def call(function: Callable[..., Any], inputs: Any, options: Any, results: Any) -> Any:
    learns, is_compiling = torch.is_grad_enabled(), torch.compiler.is_compiling()
    if torch.compiler.is_dynamo_compiling() and any([_has_state(x) for x in options.values()]):  # noqa: C419
        return _outside_the_graph(function, inputs, options, results)
    tensors: list[torch.Tensor] = []
    outline = arguments.split((inputs, options), torch.is_tensor, tensors)
    types = tuple([(x.shape, x.dtype, x.device, learns and x.requires_grad) for x in tensors])
    if is_compiling:
        key = _constant_key(function, *_specialized((outline, types)))
        name, found = getattr(_compiled, key)
    else:
        name, key, found = _register(function, outline, types)
        if forward_ad._current_level >= 0:  # PyTorch would drop the tangents.
            raise NotImplementedError(f"{name} has no forward mode in PyTorch")
        if torch._C._are_functorch_transforms_active():
            raise NotImplementedError(f"{name} does not work under the transforms of torch.func")
    if results is None:
        if is_compiling or not operators.is_plain(tensors):
            made = getattr(torch.ops.cudnn_jax, name).default(tensors, key)
        else:
            made = (
                operators.record(key, *tensors)
                if keys.is_differentiated(key)
                else launches.run_checked(tensors, key)
            )
        return arguments.join(found, iter(made))
    written: list[torch.Tensor] = []
    given = arguments.split(results, torch.is_tensor, written)
    if not written:
        raise TypeError(f"results must hold tensors, got {type(results).__name__}")
    (_constant_check if is_compiling else arguments.check_order)(given, found)
    if learns and any(x.requires_grad for x in (*tensors, *written)):
        raise ValueError("results must be None in a call that needs gradients")
    if is_compiling or not operators.is_plain(tensors + written):
        getattr(torch.ops.cudnn_jax, name).into(tensors, written, key)
    else:
        launches.run_into(tensors, written, key)
    return arguments.join(found, iter(written))


_outside_the_graph = torch.compiler.disable(
    call, reason="an option of a cudnn-jax op is a closure, a method or another callable with state"
)


def _has_state(option: Any) -> bool:
    """torch.compile tells functions apart by their code alone."""
    if isinstance(option, FunctionType):
        return bool(option.__code__.co_freevars or option.__defaults__ or option.__kwdefaults__)
    return callable(option) and not isinstance(option, type)


def _specialized(x: Any) -> Any:
    """With the present value for each number that torch.compile has made symbolic."""
    if isinstance(x, tuple):
        return tuple([_specialized(each) for each in x])
    is_number = type(x) in (int, float, torch.SymInt, torch.SymFloat)
    return torch.fx.experimental.symbolic_shapes.guard_scalar(x) if is_number else x


@torch.compiler.assume_constant_result
def _constant_key(function: Any, outline: Any, types: Any) -> str:
    name, key, found = _register(function, outline, types)
    setattr(_compiled, key, (name, found))
    return key


@torch.compiler.assume_constant_result
def _constant_check(written: Any, found: Any) -> None:
    arguments.check_order(written, found)


def _register(function: Any, outline: Any, types: Any) -> tuple[str, str, Any]:
    """The operator's name, the call's key, and the outline of its results."""
    try:
        return _registered(Signature.now(function, outline, types, 0))
    except TypeError:
        calls.check_values(function, outline, "a torch.Tensor")
        raise


@functools.lru_cache(calls.CACHED_CALLS)
def _registered(given: Signature) -> tuple[str, str, Any]:
    calls.check_values(given.function, given.outline, "a torch.Tensor")
    described: Any = given.types
    names, devices = calls.array_names(given.function, given.outline), [t[2] for t in described]
    for name, device in zip(names, devices, strict=True):
        if device.type != ("cpu" if config.current().emulate else "cuda"):
            raise ValueError(
                f"{name} must be on a CUDA device, or in emulation on the CPU, got {device}"
            )
        if device != devices[0]:
            raise ValueError(f"{name} is on {device}, and {names[0]} on {devices[0]}")
    signature = given._replace(
        types=tuple((tuple(shape), arguments.dtype_name(dtype)) for shape, dtype, *_ in described),
        device=(devices[0].index or 0) if devices else 0,
    )
    is_forward = signature.name.endswith("_forward")
    wanted = tuple(place for place, t in enumerate(described) if t[3] and is_forward)
    operators.define(signature.name)
    return signature.name, *keys.enter(signature, wanted)
