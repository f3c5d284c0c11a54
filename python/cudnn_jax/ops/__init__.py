"""The ops, named `<op>_<forward|backward>_jax`."""

from cudnn_jax.graph import _kinds
from cudnn_jax.ops._context_parallel.api import (
    context_parallel_sdpa_backward_jax,
    context_parallel_sdpa_forward_jax,
)
from cudnn_jax.ops._conv import (
    conv_backward_jax,
    conv_forward_jax,
    conv_transpose_backward_jax,
    conv_transpose_forward_jax,
)
from cudnn_jax.ops._gemm_glu import gemm_glu_backward_jax, gemm_glu_forward_jax
from cudnn_jax.ops._matmul import matmul_backward_jax, matmul_forward_jax
from cudnn_jax.ops._paged_attention.api import (
    kv_cache_update_forward_jax,
    paged_attention_forward_jax,
)
from cudnn_jax.ops._sdpa.api import sdpa_backward_jax, sdpa_forward_jax

_kinds.KINDS["attention"] = sdpa_forward_jax

__all__ = [
    "context_parallel_sdpa_backward_jax",
    "context_parallel_sdpa_forward_jax",
    "conv_backward_jax",
    "conv_forward_jax",
    "conv_transpose_backward_jax",
    "conv_transpose_forward_jax",
    "gemm_glu_backward_jax",
    "gemm_glu_forward_jax",
    "kv_cache_update_forward_jax",
    "matmul_backward_jax",
    "matmul_forward_jax",
    "paged_attention_forward_jax",
    "sdpa_backward_jax",
    "sdpa_forward_jax",
]
