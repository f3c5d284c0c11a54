"""The strings that stand for all of a call but its tensors."""

import functools
import itertools
from typing import Any, NamedTuple

import torch

from cudnn_jax._runtime.step import digest
from cudnn_jax.ops._variants import calls
from cudnn_jax.ops._variants.calls import Call, Signature
from cudnn_jax.ops._variants.gradients import Differentiated

_signatures: dict[str, tuple[Signature, tuple[int, ...]]] = {}
"""By key, with the places of the inputs that need gradients. Compiled programs hold the keys."""


def enter(signature: Signature, wanted: tuple[int, ...]) -> tuple[str, Any]:
    """The call's key, and the outline of its results."""
    entry = signature, wanted
    if wanted:
        both = _differentiated(*entry)
        outline, made = both.outline, (wanted, both.forward.results, both.kept, both.moving)
    else:
        traced, outline = calls.traced(signature)
        made = (), traced.results, [], ()
    # PyTorch's caches on disk hold the key, so it must mean the same in any process.
    text = repr((signature.name, *signature[1:], made))
    keys = (digest(f"{text}{number}") for number in itertools.count())
    return next(key for key in keys if _signatures.setdefault(key, entry) == entry), outline


def is_differentiated(key: str) -> bool:
    return ":" not in key and bool(_signatures[key][1])


_differentiated = functools.lru_cache(calls.CACHED_CALLS)(Differentiated)


@functools.lru_cache(calls.CACHED_CALLS)
def passes(key: str) -> Differentiated:
    return _differentiated(*_signatures[key])


class Prepared(NamedTuple):
    call: Call
    inputs: list[tuple[tuple[int, ...], torch.dtype]]
    results: list[tuple[tuple[int, ...], torch.dtype]]
    absent: list[int]
    """The places of the call's inputs that no launch reads, and that are not given."""
    device: torch.device


@functools.lru_cache(calls.CACHED_CALLS)
def prepared(key: str) -> Prepared:
    """The key of a backward pass is its forward pass's, and the results that have cotangents."""
    forward, *moved = key.split(":")
    if forward not in _signatures:
        raise RuntimeError(
            "this call of cudnn-jax was traced in another process, and cannot be stored. "
            "Run or compile the model's Python here."
        )
    signature, wanted = _signatures[forward]
    if moved:
        both = passes(forward)
        found = both.backward(tuple(map(int, moved)))
        absent = [n for n, place in enumerate(both.residuals) if place not in both.kept]
        if absent and not found.schedule.touched.isdisjoint(absent):
            raise AssertionError(f"the gradient of {signature.name} reads what was not kept")
    else:
        found = passes(forward).forward if wanted else calls.traced(signature)[0]
        absent = []
    inputs, results = (
        [(t.shape, getattr(torch, t.dtype.name)) for t in each]
        for each in ([t for n, t in enumerate(found.inputs) if n not in absent], found.results)
    )
    device = torch.device("cpu" if signature.settings.emulate else f"cuda:{signature.device}")
    return Prepared(found, inputs, results, absent, device)
