"""Aggregation and attention over the edges of a graph."""

import typing as _typing

from cudnn_jax.ops import _variants
from cudnn_jax.ops.gnn._aggregation.api import (
    Aggregation,
    agg_simple_backward_jax,
    agg_simple_forward_jax,
)
from cudnn_jax.ops.gnn._attention.api import (
    Activation,
    mha_gat_backward_jax,
    mha_gat_forward_jax,
    mha_gat_v2_backward_jax,
    mha_gat_v2_forward_jax,
    mha_simple_backward_jax,
    mha_simple_forward_jax,
)
from cudnn_jax.ops.gnn._graph import CscGraph
from cudnn_jax.ops.gnn._relations import (
    agg_hg_basis_post_backward_jax,
    agg_hg_basis_post_forward_jax,
)

__all__ = [
    "Activation",
    "Aggregation",
    "CscGraph",
    "agg_hg_basis_post_backward_jax",
    "agg_hg_basis_post_forward_jax",
    "agg_simple_backward_jax",
    "agg_simple_forward_jax",
    "mha_gat_backward_jax",
    "mha_gat_forward_jax",
    "mha_gat_v2_backward_jax",
    "mha_gat_v2_forward_jax",
    "mha_simple_backward_jax",
    "mha_simple_forward_jax",
]

_variants.add_to(globals())
if _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> _typing.Callable[..., _typing.Any]: ...
