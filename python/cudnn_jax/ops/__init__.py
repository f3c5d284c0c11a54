"""The ops, named `<op>_<forward|backward>_jax`."""

import typing as _typing

from cudnn_jax.ops import _graph_nodes, _variants, dsa, gnn, nsa
from cudnn_jax.ops._block_sparse_attention import (
    block_sparse_attention_backward_jax,
    block_sparse_attention_forward_jax,
)
from cudnn_jax.ops._causal_conv1d.api import (
    causal_conv1d_backward_jax,
    causal_conv1d_forward_jax,
    causal_conv1d_update_forward_jax,
)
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
from cudnn_jax.ops._cross_entropy.api import (
    linear_cross_entropy_backward_jax,
    linear_cross_entropy_forward_jax,
)
from cudnn_jax.ops._delta_rule.api import (
    gated_delta_net_backward_jax,
    gated_delta_net_forward_jax,
    kimi_delta_attention_backward_jax,
    kimi_delta_attention_forward_jax,
)
from cudnn_jax.ops._delta_rule.parts import (
    gated_delta_net_summary_backward_jax,
    gated_delta_net_summary_forward_jax,
    gated_delta_net_update_forward_jax,
    kimi_delta_attention_summary_backward_jax,
    kimi_delta_attention_summary_forward_jax,
    kimi_delta_attention_update_forward_jax,
)
from cudnn_jax.ops._flex_attention.api import (
    flex_attention_backward_jax,
    flex_attention_forward_jax,
)
from cudnn_jax.ops._flex_attention.intervals import KeyIntervals
from cudnn_jax.ops._gemm_glu import gemm_glu_backward_jax, gemm_glu_forward_jax
from cudnn_jax.ops._grouped_gemm.api import (
    grouped_gemm_backward_jax,
    grouped_gemm_forward_jax,
    grouped_gemm_glu_backward_jax,
    grouped_gemm_glu_forward_jax,
)
from cudnn_jax.ops._matmul import matmul_backward_jax, matmul_forward_jax
from cudnn_jax.ops._norms.api import (
    batch_norm_backward_jax,
    batch_norm_forward_jax,
    group_norm_backward_jax,
    group_norm_forward_jax,
    instance_norm_backward_jax,
    instance_norm_forward_jax,
    layer_norm_backward_jax,
    layer_norm_forward_jax,
    rms_norm_backward_jax,
    rms_norm_forward_jax,
)
from cudnn_jax.ops._norms.rotated import rmsnorm_rht_amax_backward_jax, rmsnorm_rht_amax_forward_jax
from cudnn_jax.ops._paged_attention.api import (
    kv_cache_update_forward_jax,
    paged_attention_forward_jax,
)
from cudnn_jax.ops._pool.api import (
    avg_pool_backward_jax,
    avg_pool_forward_jax,
    max_pool_backward_jax,
    max_pool_forward_jax,
)
from cudnn_jax.ops._sdpa.api import sdpa_backward_jax, sdpa_forward_jax

_graph_nodes.register()

__all__ = [
    "KeyIntervals",
    "avg_pool_backward_jax",
    "avg_pool_forward_jax",
    "batch_norm_backward_jax",
    "batch_norm_forward_jax",
    "block_sparse_attention_backward_jax",
    "block_sparse_attention_forward_jax",
    "causal_conv1d_backward_jax",
    "causal_conv1d_forward_jax",
    "causal_conv1d_update_forward_jax",
    "context_parallel_sdpa_backward_jax",
    "context_parallel_sdpa_forward_jax",
    "conv_backward_jax",
    "conv_forward_jax",
    "conv_transpose_backward_jax",
    "conv_transpose_forward_jax",
    "dsa",
    "flex_attention_backward_jax",
    "flex_attention_forward_jax",
    "gated_delta_net_backward_jax",
    "gated_delta_net_forward_jax",
    "gated_delta_net_summary_backward_jax",
    "gated_delta_net_summary_forward_jax",
    "gated_delta_net_update_forward_jax",
    "gemm_glu_backward_jax",
    "gemm_glu_forward_jax",
    "gnn",
    "group_norm_backward_jax",
    "group_norm_forward_jax",
    "grouped_gemm_backward_jax",
    "grouped_gemm_forward_jax",
    "grouped_gemm_glu_backward_jax",
    "grouped_gemm_glu_forward_jax",
    "instance_norm_backward_jax",
    "instance_norm_forward_jax",
    "kimi_delta_attention_backward_jax",
    "kimi_delta_attention_forward_jax",
    "kimi_delta_attention_summary_backward_jax",
    "kimi_delta_attention_summary_forward_jax",
    "kimi_delta_attention_update_forward_jax",
    "kv_cache_update_forward_jax",
    "layer_norm_backward_jax",
    "layer_norm_forward_jax",
    "linear_cross_entropy_backward_jax",
    "linear_cross_entropy_forward_jax",
    "matmul_backward_jax",
    "matmul_forward_jax",
    "max_pool_backward_jax",
    "max_pool_forward_jax",
    "nsa",
    "paged_attention_forward_jax",
    "rms_norm_backward_jax",
    "rms_norm_forward_jax",
    "rmsnorm_rht_amax_backward_jax",
    "rmsnorm_rht_amax_forward_jax",
    "sdpa_backward_jax",
    "sdpa_forward_jax",
]

_variants.add_to(globals())
if _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> _typing.Callable[..., _typing.Any]: ...
