"""Small graphs with every oddity, as edge lists whose padding is -1."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cudnn_jax.ops import gnn
from tests.support.compare import normal
from tests.support.transforms import TransformSuite, collectives


@dataclasses.dataclass(frozen=True)
class EdgeList:
    senders: np.ndarray
    receivers: np.ndarray
    sources: int
    destinations: int

    @classmethod
    def random(cls, sources, destinations, edges, padding=3):
        """With a hub on each side, a node with no edge, a self-loop and a repeated edge."""
        draw = np.random.default_rng(edges)
        ends = [
            np.where(draw.random(edges) < 0.4, count // 2, draw.integers(1, count, edges))
            for count in (sources, destinations)
        ]
        for nodes in ends:
            nodes[:2] = 1
            nodes[2 : 2 + 2 * padding : 2] = -1
        return cls(*ends, sources, destinations)

    @functools.cached_property
    def graph(self):
        return gnn.CscGraph.from_edges(*dataclasses.astuple(self))

    def sorted(self):
        """The same with its edges in the graph's order, and a graph that has no map."""
        order = np.asarray(self.graph.map_csc_to_coo)
        found = EdgeList(
            self.senders[order], self.receivers[order], self.sources, self.destinations
        )
        vars(found)["graph"] = gnn.CscGraph(self.graph.offsets, found.senders, self.sources)
        return found

    def inputs(self, dtype, **shapes):
        """A shape's first entry may be "s", "n" or "e"."""
        sizes = {"s": self.sources, "n": self.destinations, "e": len(self.senders)}
        return {
            name: normal(seed, [sizes.get(size, size) for size in shape], dtype)
            for seed, (name, shape) in enumerate(shapes.items())
        }

    def spoilt(self, x):
        return jnp.where(self.is_real(x), x, jnp.nan)

    def is_real(self, x):
        return np.expand_dims(self.senders >= 0, tuple(range(1, x.ndim)))

    @property
    def incidence(self):
        """`[destinations, edges]`."""
        return np.arange(self.destinations)[:, None] == self.receivers

    def attend(self, logits, values, dropout_mask=1):
        """With a dense softmax: the output, and the weights before dropout."""
        mask = self.incidence[..., None]
        weights = jnp.where(mask, jax.nn.softmax(jnp.where(mask, logits, -1e9), 1), 0)
        out = jnp.einsum("neh,ehd->nhd", weights * dropout_mask, values, precision="highest")
        return out, weights.sum(0)


@pytest.mark.filterwarnings("ignore:.* cannot split")
class GraphSuite(TransformSuite):
    """A subclass gives the public `functions`, and as pairs the inputs' `shapes` and `options`."""

    implementation, options = "triton", ()
    edges = EdgeList.random(4, 4, 10, padding=1)

    def inputs(self, seed):
        return {
            name: normal([seed, place], shape, "float32") / 2
            for place, (name, shape) in enumerate(self.shapes)
        }

    def assert_only_sums(self, forward, placed):
        """The mesh's second axis is idle, and an unchecked shard_map sums over that."""
        assert collectives(forward, placed) == set()
        assert collectives(self.gradient(forward), placed) <= {"all-reduce"}

    def arguments(self, inputs, implementation):
        graph = jax.device_get(self.edges.graph)
        return inputs | dict(self.options) | {"graph": graph, "implementation": implementation}

    def forward(self, inputs, implementation):
        return self.functions[0](**self.arguments(inputs, implementation))

    def backward(self, d_out, inputs, implementation):
        arguments = self.arguments(inputs, implementation)
        out, saved = self.functions[0](**arguments, return_residual=True)
        gradients = self.functions[1](d_out, out, saved, **arguments)
        return {name: getattr(gradients, name) for name in inputs}
