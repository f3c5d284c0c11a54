"""Allocating a call's tensors, and enqueuing it on the current stream."""

from collections.abc import Sequence
from typing import Any

import torch

from cudnn_jax._runtime.sequence import ALIGNMENT
from cudnn_jax.ops._variants import calls
from cudnn_jax.ops._variants.pytorch import keys


def allocate(tensors: Sequence[torch.Tensor], key: str) -> list[torch.Tensor]:
    """For fake tensors."""
    _check_types(tensors, keys.prepared(key).inputs)
    return [tensors[0].new_empty(shape, dtype=dtype) for shape, dtype in keys.prepared(key).results]


def _check_types(tensors: Sequence[torch.Tensor], types: Any) -> None:
    if [(x.shape, x.dtype) for x in tensors] != types:
        raise ValueError(f"this call was traced for {types}, and is given other tensors")


def _check_devices(tensors: Sequence[torch.Tensor], device: torch.device) -> None:
    if others := [x.device for x in tensors if x.device != device]:
        raise ValueError(f"all tensors must be on {device}, and one is on {others[0]}")


def run(tensors: Sequence[torch.Tensor], key: str) -> list[torch.Tensor]:
    _check_types(tensors, keys.prepared(key).inputs)
    _check_devices(tensors, keys.prepared(key).device)
    return run_checked(tensors, key)


def run_checked(tensors: Sequence[torch.Tensor], key: str) -> list[torch.Tensor]:
    prepared, empty = keys.prepared(key), tensors[0].new_empty
    results = [empty(shape, dtype=dtype) for shape, dtype in prepared.results]
    _launch(prepared, [*map(_dense, tensors), *results])
    return results


def run_into(tensors: Sequence[torch.Tensor], results: Sequence[torch.Tensor], key: str) -> None:
    found, inputs, types, _, device = prepared = keys.prepared(key)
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


def _launch(prepared: keys.Prepared, every: list[torch.Tensor], names: Any = None) -> None:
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
