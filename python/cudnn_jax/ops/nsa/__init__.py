"""The steps of native sparse attention."""

import typing as _typing

from cudnn_jax.ops import _variants
from cudnn_jax.ops.nsa._compression_attention.api import (
    compression_attention_backward_jax,
    compression_attention_forward_jax,
)
from cudnn_jax.ops.nsa._selection_attention.api import (
    selection_attention_backward_jax,
    selection_attention_forward_jax,
)
from cudnn_jax.ops.nsa._sliding_window_attention import (
    sliding_window_attention_backward_jax,
    sliding_window_attention_forward_jax,
)
from cudnn_jax.ops.nsa._top_k_reduction.api import top_k_reduction_forward_jax

__all__ = [
    "compression_attention_backward_jax",
    "compression_attention_forward_jax",
    "selection_attention_backward_jax",
    "selection_attention_forward_jax",
    "sliding_window_attention_backward_jax",
    "sliding_window_attention_forward_jax",
    "top_k_reduction_forward_jax",
]

_variants.add_to(globals())
if _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> _typing.Callable[..., _typing.Any]: ...
