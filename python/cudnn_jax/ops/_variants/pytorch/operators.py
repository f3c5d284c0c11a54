"""The operators in `torch.ops.cudnn_jax`, and their gradients."""

import functools
import threading
from collections.abc import Sequence
from typing import Any

import torch

from cudnn_jax.ops._variants.pytorch import keys, launches

_library = torch.library.Library("cudnn_jax", "FRAGMENT")
_defining = threading.Lock()
_PLAIN = frozenset({torch.Tensor, torch.nn.Parameter})


def is_plain(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether nothing wants to see the operator, whose dispatch would double the host's time."""
    return _PLAIN.issuperset(map(type, tensors)) and not (
        torch._C._len_torch_dispatch_stack()
        or torch._C._get_tracing_state()
        or torch.autograd._profiler_enabled()
    )


def _keep(ctx: Any, inputs: Any, output: Any) -> None:
    tensors, ctx.key = inputs
    ctx.count = len(tensors)
    ctx.set_materialize_grads(False)
    if keys.is_differentiated(ctx.key):
        both, every = keys.passes(ctx.key), [*tensors, *output]
        ctx.save_for_backward(*[every[place] for place in both.kept])
        if len(both.moving) < len(output):
            ctx.mark_non_differentiable(*[x for i, x in enumerate(output) if i not in both.moving])


def _pull_back(ctx: Any, cotangents: Any) -> tuple[list[Any], None]:
    name = keys.prepared(ctx.key).call.signature.name
    if not keys.is_differentiated(ctx.key):
        raise NotImplementedError(
            f"{name} has no second derivative in PyTorch. Its _jax variant has."
        )
    both = keys.passes(ctx.key)
    moved = {i: cotangents[i] for i in both.moving if cotangents[i] is not None}
    gradients = {}
    if moved:
        key, tensors = ":".join([ctx.key, *map(str, moved)]), [*ctx.saved_tensors, *moved.values()]
        is_direct = is_plain(tensors) and not torch.is_grad_enabled()
        run = launches.run if is_direct else getattr(torch.ops.cudnn_jax, f"{name}_vjp").default
        found = run(tensors, key)
        gradients = dict(zip(both.wanted, found, strict=True))
    return [gradients.get(place) for place in range(ctx.count)], None


class _Eager(torch.autograd.Function):
    """As the operator."""

    @staticmethod
    def forward(ctx: Any, key: str, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        results = launches.run_checked(tensors, key)
        _keep(ctx, (tensors, key), results)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        return None, *_pull_back(ctx, cotangents)[0]


record = super(torch.autograd.Function, _Eager).apply
"""Past the wrapper for torch.func."""


def define(name: str) -> None:
    with _defining:
        _define(name)


@functools.cache
def _define(name: str) -> None:
    for each in (name, f"{name}_vjp"):
        _library.define(f"{each}(Tensor[] tensors, str key) -> Tensor[]")
        _library.impl(each, launches.run, "CompositeExplicitAutograd")
        torch.library.register_fake(f"cudnn_jax::{each}", launches.allocate, lib=_library)
        torch.library.register_autograd(
            f"cudnn_jax::{each}", _pull_back, setup_context=_keep, lib=_library
        )
    _library.define(f"{name}.into(Tensor[] tensors, Tensor(a!)[] results, str key) -> ()")
    _library.impl(f"{name}.into", launches.run_into, "CompositeExplicitAutograd")
    torch.library.register_fake(f"cudnn_jax::{name}.into", lambda *_: None, lib=_library)
