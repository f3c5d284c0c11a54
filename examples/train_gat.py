"""Trains a GAT to tell which side each member of Zachary's karate club took, given only a few.

The graph is from W. W. Zachary (1977), "An information flow model for conflict and fission in small
groups", as NetworkX ships it.
"""

import argparse

import jax
import jax.numpy as jnp
import networkx as nx
import numpy as np
import optax
from flax import nnx

from cudnn_jax.ops import gnn

WIDTH, HEADS = 16, 4
KNOWN = np.array([0, 1, 32, 33])


class GraphAttention(nnx.Module):
    def __init__(self, inputs: int, width: int, rngs: nnx.Rngs) -> None:
        self.project = nnx.LinearGeneral(inputs, (HEADS, width), use_bias=False, rngs=rngs)
        self.weights = nnx.Param(0.1 * jax.random.normal(rngs.params(), (2, HEADS, width)))

    def __call__(self, graph: gnn.CscGraph, x: jax.Array) -> jax.Array:
        src_weight, dst_weight = self.weights[...]
        return gnn.mha_gat_forward_jax(graph, self.project(x), src_weight, dst_weight)


class Model(nnx.Module):
    def __init__(self, inputs: int, classes: int, rngs: nnx.Rngs) -> None:
        self.first = GraphAttention(inputs, WIDTH, rngs)
        self.second = GraphAttention(HEADS * WIDTH, classes, rngs)

    def __call__(self, graph: gnn.CscGraph, x: jax.Array) -> jax.Array:
        hidden = jax.nn.elu(self.first(graph, x)).reshape(len(x), -1)
        return self.second(graph, hidden).mean(1)


@nnx.jit
def step(
    model: Model, optimizer: nnx.Optimizer, graph: gnn.CscGraph, x: jax.Array, known: jax.Array
) -> None:
    def loss(model: Model) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(model(graph, x)[KNOWN], known).mean()

    optimizer.update(model, nnx.grad(loss)(model))


def train(steps: int) -> float:
    """The accuracy on the members whose side the model was not told."""
    club = nx.karate_club_graph()
    sides = np.array([club.nodes[member]["club"] == "Officer" for member in club], np.int32)
    club.add_edges_from((member, member) for member in club)
    graph, x = gnn.CscGraph.from_scipy(nx.to_scipy_sparse_array(club)), jnp.eye(len(club))

    model = Model(len(club), 2, nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(5e-3), wrt=nnx.Param)
    for _ in range(steps):
        step(model, optimizer, graph, x, jnp.asarray(sides[KNOWN]))
    return float(np.delete(model(graph, x).argmax(1) == sides, KNOWN).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=50)
    print(f"accuracy on the other 30 members: {train(parser.parse_args().steps):.0%}")


if __name__ == "__main__":
    main()
