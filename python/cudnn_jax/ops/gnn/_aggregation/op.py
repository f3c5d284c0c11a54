"""The declaration. A call has the features of either the nodes or the edges."""

from cudnn_jax._primitive.declaration import Op, Pass
from cudnn_jax.ops.gnn._aggregation import definition, triton
from cudnn_jax.ops.gnn._edges.lists import DIMS

AGGREGATION = Op(
    name="agg_simple",
    inputs={"node_features": "s f", "edge_features": "e f"} | DIMS,
    outputs={"out": "n f", "places": "n f"},
    residuals=frozenset({"places"}),
    parallel=("f",),
    forward=Pass(definition.forward, {"triton": triton.forward}),
    backward=Pass(None, {"triton": triton.backward}),
)
