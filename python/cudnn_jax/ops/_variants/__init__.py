"""The other two variants of every op, which follow from the `_jax` one.

A call traces that for its shapes, compiles the glue between its steps, and launches them all.
"""

import inspect
from collections.abc import Callable
from typing import Any

from cudnn_jax.ops._variants import standalone

_NEED_A_MESH = ("context_parallel_sdpa",)


def add_to(namespace: dict[str, Any]) -> None:
    """Gives a module of ops the variants of its `_jax` functions."""
    for name in [name for name in namespace["__all__"] if name.endswith("_jax")]:
        function, base = namespace[name], name.removesuffix("_jax")
        if base.startswith(_NEED_A_MESH):
            continue
        on_pointers = (
            f"`{name}` on device pointers. It enqueues on `stream`, and writes `results`.\n\n"
            "`cudnn_jax.standalone.query` says what `results` and `workspace` must hold."
        )
        on_tensors = (
            f"`{name}` on PyTorch's tensors and its current stream.\n\n"
            "Given `results`, it writes those tensors, and has no gradient."
        )
        for own, variant, text in (
            (f"{base}_standalone", standalone.variant_of(function), on_pointers),
            (base, _for_pytorch(function), on_tensors),
        ):
            variant.__name__ = variant.__qualname__ = own
            variant.__module__, variant.__doc__ = namespace["__name__"], text
            vars(variant)["__signature__"] = _signature(function, variant)
            namespace[own] = variant
            namespace["__all__"].append(own)


def _for_pytorch(function: Callable[..., Any]) -> Callable[..., Any]:
    def variant(*inputs: Any, results: Any = None, **options: Any) -> Any:
        from cudnn_jax.ops._variants.pytorch import api

        return api.call(function, inputs, options, results)

    return variant


def _signature(function: Any, variant: Any) -> inspect.Signature:
    """The function's parameters, with the variant's own keywords."""
    own = [p for p in inspect.signature(variant).parameters.values() if p.kind == p.KEYWORD_ONLY]
    parameters = sorted(
        [*inspect.signature(function).parameters.values(), *own], key=lambda p: p.kind
    )
    return inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
