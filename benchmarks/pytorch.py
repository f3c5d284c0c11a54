"""PyTorch peers, on the same GPU memory as the JAX candidates. PyTorch is imported only if used."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

_SHORTEST_COMPILED_MASK = 2**16


@dataclasses.dataclass(frozen=True)
class _Pending:
    """Results that `jax.block_until_ready` can wait for."""

    tensors: Any

    def block_until_ready(self) -> "_Pending":
        import torch

        torch.cuda.synchronize()
        return self


def as_call(
    peer: Callable[..., Any],
    inputs: Sequence[jax.Array],
    d_out: jax.Array | None,
    constants: Mapping[str, jax.Array],
    heads_first: bool,
) -> Callable[[], Any]:
    """The forward pass, and with `d_out` the backward pass too."""
    import torch

    def tensor(x: jax.Array) -> Any:
        shared = torch.from_dlpack(x)
        return shared.transpose(1, 2).contiguous().transpose(1, 2) if heads_first else shared

    jax.block_until_ready((inputs, d_out, constants))
    function = peer(**{name: torch.from_dlpack(x) for name, x in constants.items()})
    tensors = [tensor(x).requires_grad_(d_out is not None) for x in inputs]
    cotangent = None if d_out is None else tensor(d_out)

    def call() -> _Pending:
        out = function(*tensors)
        return _Pending(
            out if cotangent is None else (out, torch.autograd.grad(out, tensors, cotangent))
        )

    return call


def as_jax(result: Any) -> Any:
    if not isinstance(result, _Pending):
        return result
    return jax.tree.map(lambda x: jnp.from_dlpack(x.detach().contiguous()), result.tensors)


def flex_attention(is_visible: Callable[..., Any], segment_ids: Any) -> Callable[..., Any]:
    """Compiled, and with its block mask made beforehand, as a model does for all its layers."""
    import torch
    from torch.nn.attention import flex_attention as flex

    def mask(batch: Any, _: Any, query: Any, key: Any) -> Any:
        return is_visible(segment_ids, batch, query, key)

    torch.compiler.reset()  # After a few compilations of one function it would run eagerly.
    batch, length = segment_ids.shape
    make_blocks = flex.create_block_mask
    # Run eagerly it holds every logit, but compiling it for middling lengths takes minutes.
    if length >= _SHORTEST_COMPILED_MASK:
        make_blocks = torch.compile(make_blocks, dynamic=False)
    block_mask = make_blocks(mask, batch, None, length, length, device="cuda")
    compiled = torch.compile(flex.flex_attention, dynamic=False)
    return lambda *inputs: compiled(
        *(x.transpose(1, 2) for x in inputs), block_mask=block_mask
    ).transpose(1, 2)
