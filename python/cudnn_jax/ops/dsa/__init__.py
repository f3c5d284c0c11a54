"""The steps of DeepSeek sparse attention."""

import typing as _typing

from cudnn_jax.ops import _variants
from cudnn_jax.ops.dsa._compressor.api import compressor_backward_jax, compressor_forward_jax
from cudnn_jax.ops.dsa._indexer.api import (
    indexer_backward_jax,
    indexer_forward_jax,
    indexer_top_k_forward_jax,
)
from cudnn_jax.ops.dsa._indexer.loss import indexer_loss_backward_jax, indexer_loss_forward_jax
from cudnn_jax.ops.dsa._sparse_attention.api import (
    sparse_attention_backward_jax,
    sparse_attention_forward_jax,
    sparse_attention_weights_forward_jax,
)
from cudnn_jax.ops.dsa._top_k.api import top_k_forward_jax

__all__ = [
    "compressor_backward_jax",
    "compressor_forward_jax",
    "indexer_backward_jax",
    "indexer_forward_jax",
    "indexer_loss_backward_jax",
    "indexer_loss_forward_jax",
    "indexer_top_k_forward_jax",
    "sparse_attention_backward_jax",
    "sparse_attention_forward_jax",
    "sparse_attention_weights_forward_jax",
    "top_k_forward_jax",
]

_variants.add_to(globals())
if _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> _typing.Callable[..., _typing.Any]: ...
