"""Aggregation over a graph whose edges have types."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from cudnn_jax._primitive.config import Implementation
from cudnn_jax._primitive.declaration import Arrays, Op
from cudnn_jax._primitive.precision import wide_dtype
from cudnn_jax._primitive.results import result
from cudnn_jax.ops import _arguments as check
from cudnn_jax.ops._arrays import take
from cudnn_jax.ops._bound import Bound
from cudnn_jax.ops.gnn import _calls
from cudnn_jax.ops.gnn._edges.ends import Ends
from cudnn_jax.ops.gnn._edges.lists import DIMS
from cudnn_jax.ops.gnn._edges.passes import passes
from cudnn_jax.ops.gnn._edges.plain import Edges
from cudnn_jax.ops.gnn._graph import CscGraph, operands, types_of_edges


@result
class BasisGradients:
    node_features: jax.Array
    weights_comb: jax.Array | None


class Options(NamedTuple):
    types: int
    normalizes: bool


def _formula(edges: Edges, arrays: Arrays, options: Options) -> Arrays:
    x, nodes = arrays["node_features"], edges.destinations
    dtype = wide_dtype(x)
    types = jnp.where(edges.is_real, edges.by_position(arrays["edge_types"]), -1)
    is_known = (types >= 0) & (types < options.types)
    pairs = jnp.where(is_known, nodes.ids * options.types + types, -1)
    weights = is_known.astype(dtype)[:, None]
    if options.normalizes:
        counts = jax.ops.segment_sum(jnp.ones_like(pairs), pairs, nodes.size * options.types)
        weights /= take(counts, pairs, 1).astype(dtype)[:, None]
    if "weights_comb" in arrays:
        weights *= edges.spread(arrays["weights_comb"].astype(dtype), Ends.of(types, options.types))
        return {"out": edges.mix(x[:, None], edges.sources, weights, x.dtype)}
    by_pair = edges.redirected(pairs, nodes.size * options.types)
    out = by_pair.mix(x[:, None], by_pair.sources, by_pair.by_position(weights), x.dtype)
    return {"out": out.reshape(nodes.size, options.types, x.shape[1])}


BASIS = Op(
    name="agg_hg_basis_post",
    inputs={"node_features": "s f", "weights_comb": "r b", "edge_types": "e"} | DIMS,
    outputs={"out": "n b f"},
    parallel=("f",),
    **passes(_formula),
)


def agg_hg_basis_post_forward_jax(
    graph: CscGraph,
    node_features: ArrayLike,
    edge_types: ArrayLike,
    weights_comb: ArrayLike | None = None,
    *,
    num_edge_types: int | None = None,
    norm_by_edge_type: bool = False,
    concat_own: bool = False,
    return_residual: bool = False,
    checkpoint_name: str = BASIS.name,
    implementation: Implementation | None = None,
) -> Any:
    """The aggregation of R-GCN with basis weights, which are applied after it.

        sums[i, r] = sum of node_features[u] over the edges of type r from u into i
        out[i, b]  = sum over r of weights_comb[r, b] * sums[i, r]

    >>> graph = ops.gnn.CscGraph.from_edges([0, 1, 1], [0, 0, 0], 2, 1)
    >>> x, types = jnp.array([[1.0], [2.0]]), jnp.array([0, 1, 1])
    >>> ops.gnn.agg_hg_basis_post_forward_jax(graph, x, types, num_edge_types=2).tolist()
    [[[1.0], [4.0]]]

    Args:
      node_features: `[sources, F]`.
      edge_types: `[edges]` integers below R. An edge of type -1 has the weight 0. Another type out
        of range raises `ValueError`, or if it or the graph is traced, counts as -1.
      weights_comb: `[R, B]`. Without it, `out` is `sums`.
      num_edge_types: R, if there is no `weights_comb`.
      norm_by_edge_type: makes `sums` means. It holds a count for each destination and type.
      concat_own: appends `node_features[i]` to `out[i]`.
      return_residual: also return `saved`, for `agg_hg_basis_post_backward_jax`.
      checkpoint_name: under which a remat policy may keep the result.
      implementation: "triton" or "xla" gives that one or raises `UnsupportedError`.

    Returns:
      `[destinations, B, F]`, or with `concat_own` `[destinations, B + 1, F]`.
    """
    inputs, nodes = operands(graph), graph.num_dst_nodes
    sizes = graph.num_src_nodes, None
    x = inputs["node_features"] = _calls.features(
        "node_features", node_features, "[sources, F]", sizes
    )
    types = None if num_edge_types is None else check.integer("num_edge_types", num_edge_types, 1)
    if weights_comb is not None:
        weights = _calls.features("weights_comb", weights_comb, "[R, B]", (types, None))
        inputs["weights_comb"], types = weights, len(weights)
    elif types is None:
        raise ValueError("num_edge_types must be given, unless weights_comb is")
    if nodes * types > 2**30 and (norm_by_edge_type or weights_comb is None):
        raise ValueError(f"graph's {nodes} destinations times {types} edge types exceed 2**30")
    inputs["edge_types"] = types_of_edges(edge_types, graph, types)
    options = Options(types, check.flag("norm_by_edge_type", norm_by_edge_type))
    out = Bound(BASIS, inputs, options).outputs(implementation, checkpoint_name)["out"]
    if check.flag("concat_own", concat_own):
        _calls.require_first_rows(x, nodes, "concat_own must be False")
        own = x if len(x) == nodes else _calls.unsharded_rows(x)[:nodes]
        out = _calls.side_by_side([out, own[:, None]])
    return _calls.with_residual(out, return_residual)


def agg_hg_basis_post_backward_jax(
    d_out: ArrayLike,
    out: ArrayLike,
    saved: Any,
    graph: CscGraph,
    node_features: ArrayLike,
    edge_types: ArrayLike,
    weights_comb: ArrayLike | None = None,
    **options: Any,
) -> BasisGradients:
    """The gradients of `agg_hg_basis_post_forward_jax`, equal to `jax.vjp`'s. It takes its options.

    >>> graph = ops.gnn.CscGraph.from_edges([0, 0], [0, 0], 1)
    >>> inputs = graph, jnp.ones((1, 1)), jnp.array([1, 1]), jnp.ones((2, 1))
    >>> out, saved = ops.gnn.agg_hg_basis_post_forward_jax(*inputs, return_residual=True)
    >>> ops.gnn.agg_hg_basis_post_backward_jax(out, out, saved, *inputs).weights_comb.tolist()
    [[0.0], [4.0]]
    """
    inputs = {"node_features": node_features, "weights_comb": weights_comb}
    given = options | inputs | {"graph": graph, "edge_types": edge_types}
    return _calls.backward(
        agg_hg_basis_post_forward_jax, BasisGradients, (d_out, out, saved), given
    )
