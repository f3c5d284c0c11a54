"""Aggregation in plain JAX. `places` holds the position of each extreme, or -1."""

import jax
import jax.numpy as jnp

from cudnn_jax._primitive.declaration import Arrays
from cudnn_jax.ops._arrays import ranks, take
from cudnn_jax.ops.gnn._edges.ends import Ends
from cudnn_jax.ops.gnn._edges.plain import Edges


def table(edges: Edges, arrays: Arrays) -> tuple[jax.Array, Ends]:
    if "node_features" in arrays:
        return arrays["node_features"], edges.sources
    return arrays["edge_features"], edges.rows


def forward(arrays: Arrays, reduction: str) -> Arrays:
    edges = Edges(arrays)
    (x, ends), nodes = table(edges, arrays), edges.destinations
    terms = edges.gathered(x, ends)
    if reduction in ("sum", "mean"):
        divisor = jnp.maximum(nodes.degrees, 1)[:, None] if reduction == "mean" else 1
        return {
            "out": (edges.total(terms, nodes) / jnp.asarray(divisor, terms.dtype)).astype(x.dtype)
        }
    signed = jax.lax.stop_gradient(terms if reduction == "max" else -terms)
    rank = ranks(jnp.where(signed == 0, 0, signed))
    is_best = rank == take(edges.peak(rank), nodes.ids)
    places = -edges.peak(jnp.where(is_best, -edges.positions[:, None], -edges.count))
    places = jnp.where(nodes.degrees[:, None] > 0, places, -1)
    out = jax.vmap(take, 1, 1)(terms, places)
    return {"out": out.astype(x.dtype), "places": places}
