"""Aggregation on our kernels."""

from typing import Any

import jax.numpy as jnp

from cudnn_jax._primitive.declaration import Arrays, Request
from cudnn_jax.ops._arrays import take
from cudnn_jax.ops.gnn._aggregation import definition
from cudnn_jax.ops.gnn._edges.triton import Edges


def forward(arrays: Arrays, reduction: str, request: Request) -> Arrays:
    edges = Edges(arrays, request)
    x, ends = definition.table(edges, arrays)
    reads: Any = {"table": x[:, None], "rows": ends.ids}
    results = {name: x.dtype if name == "out" else jnp.int32 for name in request.wanted}
    found = edges.walk(edges.destinations, reads, results, reduction=reduction)
    return {name: found[name][:, 0] for name in results}


def backward(arrays: Arrays, reduction: str, request: Request) -> Arrays:
    edges, d_out = Edges(arrays, request), arrays["d_out"]
    nodes = edges.destinations
    shares = 1 / jnp.maximum(nodes.degrees, 1).astype(jnp.float32)[:, None]
    if "edge_features" in arrays:
        d_x = edges.at_rows(d_out, nodes)
        if reduction == "mean":
            d_x *= edges.at_rows(shares, nodes)
        elif reduction != "sum":
            winners = take(arrays["places"], edges.by_row(nodes.ids), -1)
            d_x = jnp.where(winners == edges.by_row(edges.positions)[:, None], d_x, 0)
        return {"d_edge_features": d_x.astype(d_out.dtype)}

    reads: Any = {"table": d_out[:, None], "rows": edges.reverse_destinations}
    if reduction == "mean":
        reads |= {"weights": shares, "slots": edges.reverse_destinations}
    elif reduction != "sum":
        reads["winners"] = arrays["places"]
    return {"d_node_features": edges.walk(edges.sources, reads, {"out": d_out.dtype})["out"][:, 0]}
