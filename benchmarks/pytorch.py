"""PyTorch peers, on the same GPU memory as the JAX candidates. PyTorch is imported only if used."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp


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
) -> Callable[[], Any]:
    """The forward pass, and with `d_out` the backward pass too."""
    import torch

    jax.block_until_ready((inputs, d_out, constants))
    function = peer(**{name: torch.from_dlpack(x) for name, x in constants.items()})
    tensors = [torch.from_dlpack(x).requires_grad_(d_out is not None) for x in inputs]
    cotangent = None if d_out is None else torch.from_dlpack(d_out)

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


def flex_attention_over_documents(segment_ids: Any) -> Callable[..., Any]:
    """Compiled, and with its block mask made beforehand, as a model does for all its layers."""
    import torch
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    def is_visible(batch: Any, _: Any, query: Any, key: Any) -> Any:
        return (segment_ids[batch, query] == segment_ids[batch, key]) & (key <= query)

    batch, length = segment_ids.shape
    block_mask = create_block_mask(is_visible, batch, None, length, length, device="cuda")
    compiled = torch.compile(flex_attention, dynamic=False)
    return lambda *inputs: compiled(
        *(x.transpose(1, 2) for x in inputs), block_mask=block_mask
    ).transpose(1, 2)
