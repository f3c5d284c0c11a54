"""The classes of what ops and reports return, for annotations. Read them by attribute."""

from cudnn_jax._primitive.explain import Choice, Explanation, Finding
from cudnn_jax._runtime.native import CacheInfo
from cudnn_jax.ops._causal_conv1d.api import CausalConvGradients, CausalConvOutput, CausalConvUpdate
from cudnn_jax.ops._conv import ConvGradients
from cudnn_jax.ops._cross_entropy.api import LinearCrossEntropyGradients
from cudnn_jax.ops._delta_rule.api import DeltaRuleGradients, DeltaRuleOutput
from cudnn_jax.ops._delta_rule.parts import (
    DeltaRuleReverseSummary,
    DeltaRuleSummary,
    DeltaRuleUpdate,
)
from cudnn_jax.ops._gemm_glu import GemmGluGradients
from cudnn_jax.ops._grouped_gemm.api import GroupedGemmGluGradients, GroupedGemmGradients
from cudnn_jax.ops._matmul import MatmulGradients
from cudnn_jax.ops._norms.api import NormGradients, NormOutput
from cudnn_jax.ops._norms.rotated import RotatedOutput
from cudnn_jax.ops._paged_attention.api import KvCache
from cudnn_jax.ops._pool.api import PoolGradients
from cudnn_jax.ops._products.arguments import ScaledOutput
from cudnn_jax.ops._sdpa.calls import SdpaGradients, SdpaOutput
from cudnn_jax.ops._sparse.top_k.definition import TopK
from cudnn_jax.ops.dsa._compressor.api import CompressorGradients
from cudnn_jax.ops.dsa._indexer.api import IndexerGradients
from cudnn_jax.ops.dsa._sparse_attention.api import SparseAttentionGradients
from cudnn_jax.ops.gnn._aggregation.api import AggregationGradients
from cudnn_jax.ops.gnn._attention.api import (
    AttentionOutput,
    GatGradients,
    GatV2Gradients,
    SimpleGradients,
)
from cudnn_jax.ops.gnn._relations import BasisGradients

__all__ = [
    "AggregationGradients",
    "AttentionOutput",
    "BasisGradients",
    "CacheInfo",
    "CausalConvGradients",
    "CausalConvOutput",
    "CausalConvUpdate",
    "Choice",
    "CompressorGradients",
    "ConvGradients",
    "DeltaRuleGradients",
    "DeltaRuleOutput",
    "DeltaRuleReverseSummary",
    "DeltaRuleSummary",
    "DeltaRuleUpdate",
    "Explanation",
    "Finding",
    "GatGradients",
    "GatV2Gradients",
    "GemmGluGradients",
    "GroupedGemmGluGradients",
    "GroupedGemmGradients",
    "IndexerGradients",
    "KvCache",
    "LinearCrossEntropyGradients",
    "MatmulGradients",
    "NormGradients",
    "NormOutput",
    "PoolGradients",
    "RotatedOutput",
    "ScaledOutput",
    "SdpaGradients",
    "SdpaOutput",
    "SimpleGradients",
    "SparseAttentionGradients",
    "TopK",
]
