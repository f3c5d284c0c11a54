"""The PyTorch variant of an op. Only its first call imports this.

Each op is an operator that takes the call's tensors, and a key to the rest. So torch.compile sees
one node, and gives each shape a program of its own, as it has plans of its own.
"""

import functools
import itertools
import threading
from collections.abc import Callable, Sequence
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

from cudnn_jax._primitive import config
from cudnn_jax._runtime.sequence import ALIGNMENT
from cudnn_jax._runtime.step import digest
from cudnn_jax.ops._variants import arguments, calls
from cudnn_jax.ops._variants.calls import Call, Signature
from cudnn_jax.ops._variants.gradients import Differentiated

_library = torch.library.Library("cudnn_jax", "FRAGMENT")
_defining = threading.Lock()
_signatures: dict[str, tuple[Signature, tuple[int, ...]]] = {}
"""By key, with the places of the inputs that need gradients. Compiled programs hold the keys."""
_compiled = SimpleNamespace()
"""By key, what is no constant to torch.compile. It would not see a dict grow while it traces."""
_PLAIN = frozenset({torch.Tensor, torch.nn.Parameter})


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
        if is_compiling or not _is_plain(tensors):
            made = getattr(torch.ops.cudnn_jax, name).default(tensors, key)
        else:
            made = _record(key, *tensors) if _signatures[key][1] else _run_checked(tensors, key)
        return arguments.join(found, iter(made))
    written: list[torch.Tensor] = []
    if arguments.split(results, torch.is_tensor, written) and not written:
        raise TypeError(f"results must hold tensors, got {type(results).__name__}")
    if learns and any(x.requires_grad for x in (*tensors, *written)):
        raise ValueError("results must be None in a call that needs gradients")
    if is_compiling or not _is_plain(tensors + written):
        getattr(torch.ops.cudnn_jax, name).into(tensors, written, key)
    else:
        _run_into(tensors, written, key)
    return arguments.join(found, iter(written))


_outside_the_graph = torch.compiler.disable(
    call, reason="an option of a cudnn-jax op is a closure, a method or another callable with state"
)


def _has_state(option: Any) -> bool:
    """torch.compile tells functions apart by their code alone."""
    if isinstance(option, FunctionType):
        return bool(option.__code__.co_freevars or option.__defaults__ or option.__kwdefaults__)
    return callable(option) and not isinstance(option, type)


def _is_plain(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether nothing wants to see the operator, whose dispatch would double the host's time."""
    return _PLAIN.issuperset(map(type, tensors)) and not (
        torch._C._len_torch_dispatch_stack()
        or torch._C._get_tracing_state()
        or torch.autograd._profiler_enabled()
    )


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
    entry = signature, tuple(place for place, t in enumerate(described) if t[3] and is_forward)
    if entry[1]:
        both = _differentiated(*entry)
        outline, made = both.outline, (entry[1], both.forward.results, both.kept, both.moving)
    else:
        traced, outline = calls.traced(signature)
        made = (), traced.results, [], ()
    with _defining:
        _define(signature.name)
        # PyTorch's caches on disk hold the key, so it must mean the same in any process.
        text = repr((signature.name, *signature[1:], made))
        keys = (digest(f"{text}{number}") for number in itertools.count())
        key = next(key for key in keys if _signatures.setdefault(key, entry) == entry)
    return signature.name, key, outline


_differentiated = functools.lru_cache(calls.CACHED_CALLS)(Differentiated)


@functools.lru_cache(calls.CACHED_CALLS)
def _passes(key: str) -> Differentiated:
    return _differentiated(*_signatures[key])


class _Prepared(NamedTuple):
    call: Call
    inputs: list[tuple[tuple[int, ...], torch.dtype]]
    results: list[tuple[tuple[int, ...], torch.dtype]]
    absent: list[int]
    """The places of the call's inputs that no launch reads, and that are not given."""
    device: torch.device


@functools.lru_cache(calls.CACHED_CALLS)
def _prepared(key: str) -> _Prepared:
    """The key of a backward pass is its forward pass's, and the results that have cotangents."""
    forward, *moved = key.split(":")
    if forward not in _signatures:
        raise RuntimeError(
            "this call of cudnn-jax was traced in another process, and cannot be stored. "
            "Run or compile the model's Python here."
        )
    signature, wanted = _signatures[forward]
    if moved:
        both = _passes(forward)
        found = both.backward(tuple(map(int, moved)))
        absent = [n for n, place in enumerate(both.residuals) if place not in both.kept]
        if absent and not found.schedule.touched.isdisjoint(absent):
            raise AssertionError(f"the gradient of {signature.name} reads what was not kept")
    else:
        found = _passes(forward).forward if wanted else calls.traced(signature)[0]
        absent = []
    inputs, results = (
        [(t.shape, getattr(torch, t.dtype.name)) for t in each]
        for each in ([t for n, t in enumerate(found.inputs) if n not in absent], found.results)
    )
    device = torch.device("cpu" if signature.settings.emulate else f"cuda:{signature.device}")
    return _Prepared(found, inputs, results, absent, device)


def _allocate(tensors: Sequence[torch.Tensor], key: str) -> list[torch.Tensor]:
    """For fake tensors."""
    _check_types(tensors, _prepared(key).inputs)
    return [tensors[0].new_empty(shape, dtype=dtype) for shape, dtype in _prepared(key).results]


def _check_types(tensors: Sequence[torch.Tensor], types: Any) -> None:
    if [(x.shape, x.dtype) for x in tensors] != types:
        raise ValueError(f"this call was traced for {types}, and is given other tensors")


def _check_devices(tensors: Sequence[torch.Tensor], device: torch.device) -> None:
    if others := [x.device for x in tensors if x.device != device]:
        raise ValueError(f"all tensors must be on {device}, and one is on {others[0]}")


def _run(tensors: Sequence[torch.Tensor], key: str) -> list[torch.Tensor]:
    _check_types(tensors, _prepared(key).inputs)
    _check_devices(tensors, _prepared(key).device)
    return _run_checked(tensors, key)


def _run_checked(tensors: Sequence[torch.Tensor], key: str) -> list[torch.Tensor]:
    prepared, empty = _prepared(key), tensors[0].new_empty
    results = [empty(shape, dtype=dtype) for shape, dtype in prepared.results]
    _launch(prepared, [*map(_dense, tensors), *results])
    return results


def _run_into(tensors: Sequence[torch.Tensor], results: Sequence[torch.Tensor], key: str) -> None:
    found, inputs, types, _, device = prepared = _prepared(key)
    _check_types(tensors, inputs)
    _check_devices([*tensors, *results], device)
    if [(x.shape, x.dtype) for x in results] != types:
        given = [(tuple(x.shape), x.dtype) for x in results]
        raise ValueError(f"results must hold tensors of {types}, got {given}")

    def names() -> list[str]:
        own = (f"results[{place}]" for place in range(len(results)))
        return [*calls.array_names(*found.signature[:2]), *own]

    written = [_dense(x) for x in results]
    _launch(prepared, [*map(_dense, tensors), *written], names)
    for result, dense in zip(results, written, strict=True):
        if dense is not result:
            result.copy_(dense)
    torch.autograd.graph.increment_version(results)


def _dense(x: torch.Tensor) -> torch.Tensor:
    address = x.data_ptr()
    if address and not address % ALIGNMENT and x.is_contiguous() and not x.is_neg():
        return x
    if x._is_zerotensor():
        return torch.zeros(x.shape, dtype=x.dtype, device=x.device)
    if x.numel() and not x.untyped_storage().nbytes():
        raise ValueError(f"a tensor of shape {tuple(x.shape)} has lost its storage")
    return x.clone(memory_format=torch.contiguous_format)


def _launch(prepared: _Prepared, every: list[torch.Tensor], names: Any = None) -> None:
    """With `names`, it checks for overlaps."""
    found, device = prepared.call, prepared.device.index
    addresses, size = [x.data_ptr() for x in every], found.workspace_bytes
    for place in prepared.absent:
        addresses.insert(place, 0)
    # Freed on return, which is safe since the allocator reuses it only on this stream.
    workspace = every[0].new_empty(size, dtype=torch.uint8) if size else None
    scratch = 0 if workspace is None else workspace.data_ptr()
    if names:
        found.check_apart(addresses, scratch, names)
    found.launch(
        addresses, scratch, 0 if device is None else torch._C._cuda_getCurrentRawStream(device)
    )


def _keep(ctx: Any, inputs: Any, output: Any) -> None:
    tensors, ctx.key = inputs
    ctx.count = len(tensors)
    ctx.set_materialize_grads(False)
    if ":" not in ctx.key and _signatures[ctx.key][1]:
        both, every = _passes(ctx.key), [*tensors, *output]
        ctx.save_for_backward(*[every[place] for place in both.kept])
        if len(both.moving) < len(output):
            ctx.mark_non_differentiable(*[x for i, x in enumerate(output) if i not in both.moving])


def _pull_back(ctx: Any, cotangents: Any) -> tuple[list[Any], None]:
    name = _signatures[ctx.key.partition(":")[0]][0].name
    if ":" in ctx.key or not _signatures[ctx.key][1]:
        raise NotImplementedError(
            f"{name} has no second derivative in PyTorch. Its _jax variant has."
        )
    both = _passes(ctx.key)
    moved = {i: cotangents[i] for i in both.moving if cotangents[i] is not None}
    gradients = {}
    if moved:
        key, tensors = ":".join([ctx.key, *map(str, moved)]), [*ctx.saved_tensors, *moved.values()]
        is_direct = _is_plain(tensors) and not torch.is_grad_enabled()
        run = _run if is_direct else getattr(torch.ops.cudnn_jax, f"{name}_vjp").default
        found = run(tensors, key)
        gradients = dict(zip(both.wanted, found, strict=True))
    return [gradients.get(place) for place in range(ctx.count)], None


class _Eager(torch.autograd.Function):
    """As the operator."""

    @staticmethod
    def forward(ctx: Any, key: str, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        results = _run_checked(tensors, key)
        _keep(ctx, (tensors, key), results)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        return None, *_pull_back(ctx, cotangents)[0]


_record = super(torch.autograd.Function, _Eager).apply
"""Past the wrapper for torch.func."""


@functools.cache
def _define(name: str) -> None:
    for each in (name, f"{name}_vjp"):
        _library.define(f"{each}(Tensor[] tensors, str key) -> Tensor[]")
        _library.impl(each, _run, "CompositeExplicitAutograd")
        torch.library.register_fake(f"cudnn_jax::{each}", _allocate, lib=_library)
        torch.library.register_autograd(
            f"cudnn_jax::{each}", _pull_back, setup_context=_keep, lib=_library
        )
    _library.define(f"{name}.into(Tensor[] tensors, Tensor(a!)[] results, str key) -> ()")
    _library.impl(f"{name}.into", _run_into, "CompositeExplicitAutograd")
    torch.library.register_fake(f"cudnn_jax::{name}.into", lambda *_: None, lib=_library)
