"""The public functions of simple aggregation."""

import enum
from typing import Any

import jax
from jax.typing import ArrayLike

from cudnn_jax._primitive.config import Implementation
from cudnn_jax._primitive.results import result
from cudnn_jax.ops import _arguments as check
from cudnn_jax.ops._bound import Bound
from cudnn_jax.ops.gnn import _calls
from cudnn_jax.ops.gnn._aggregation.op import AGGREGATION
from cudnn_jax.ops.gnn._graph import CscGraph, operands


class Aggregation(enum.StrEnum):
    """Its strings do as well."""

    SUM = "sum"
    MEAN = "mean"
    MAX = "max"
    MIN = "min"


@result
class AggregationGradients:
    node_features: jax.Array | None
    edge_features: jax.Array | None
    concat_features: jax.Array | None


def agg_simple_forward_jax(
    graph: CscGraph,
    node_features: ArrayLike | None = None,
    edge_features: ArrayLike | None = None,
    concat_features: ArrayLike | None = None,
    *,
    aggr: Aggregation | str = Aggregation.SUM,
    return_residual: bool = False,
    checkpoint_name: str = AGGREGATION.name,
    implementation: Implementation | None = None,
) -> Any:
    """Reduces over the edges into each node, as in GraphSAGE and GIN.

        out[i] = [aggr(node_features[u]), aggr(edge_features[e]), concat_features[i]]

    Here `e` runs over the edges into `i`, and `u` over their sources. Absent parts are left out.
    A node with no edge gets zeros. Of equal extremes, the first edge's gets the gradient.

    >>> graph = ops.gnn.CscGraph.from_edges([2, 0, 1], [1, 1, 0], 3)
    >>> x = jnp.array([[1.0], [2.0], [4.0]])
    >>> ops.gnn.agg_simple_forward_jax(graph, x, aggr="mean").ravel().tolist()
    [2.0, 2.5, 0.0]

    Args:
      node_features: `[sources, F]`.
      edge_features: `[edges, Fe]`. Those of padding may be NaN.
      concat_features: `[destinations, Fc]`. All features have one dtype, and sums at least float32.
      aggr: "sum", "mean", "max" or "min".
      return_residual: also return `saved`, for `agg_simple_backward_jax`.
      checkpoint_name: under which a remat policy may keep the results.
      implementation: "triton" or "xla" gives that one or raises `UnsupportedError`.

    Returns:
      `[destinations, F + Fe + Fc]`.
    """
    arrays, parts = operands(graph), list[jax.Array]()
    reduction = str(check.one_of("aggr", aggr, list(map(str, Aggregation))))
    if node_features is None and edge_features is None:
        raise ValueError("node_features or edge_features must be given")
    for name, x, layout, rows in (
        ("node_features", node_features, "[sources, F]", graph.num_src_nodes),
        ("edge_features", edge_features, "[edges, Fe]", graph.num_edges),
        ("concat_features", concat_features, "[destinations, Fc]", graph.num_dst_nodes),
    ):
        if x is None:
            continue
        x = _calls.features(name, x, layout, (rows, None), parts[0].dtype if parts else None)
        if name in AGGREGATION.inputs:
            call = Bound(AGGREGATION, {name: x} | arrays, reduction)
            x = call.outputs(implementation, checkpoint_name)["out"]
        parts.append(x)
    return _calls.with_residual(_calls.side_by_side(parts), return_residual)


def agg_simple_backward_jax(
    d_out: ArrayLike,
    out: ArrayLike,
    saved: Any,
    graph: CscGraph,
    node_features: ArrayLike | None = None,
    edge_features: ArrayLike | None = None,
    concat_features: ArrayLike | None = None,
    **options: Any,
) -> AggregationGradients:
    """The gradients of `agg_simple_forward_jax`, equal to `jax.vjp`'s. It takes its options.

    >>> inputs = ops.gnn.CscGraph.from_edges([0, 0], [0, 1], 2), jnp.ones((2, 1))
    >>> out, saved = ops.gnn.agg_simple_forward_jax(*inputs, return_residual=True)
    >>> ops.gnn.agg_simple_backward_jax(out, out, saved, *inputs).node_features.ravel().tolist()
    [2.0, 0.0]
    """
    inputs = {
        "node_features": node_features,
        "edge_features": edge_features,
        "concat_features": concat_features,
    }
    given = options | inputs | {"graph": graph}
    return _calls.backward(agg_simple_forward_jax, AggregationGradients, (d_out, out, saved), given)
