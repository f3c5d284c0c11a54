"""Over 2**31 elements: the first nodes and the last are two copies of one small graph."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cudnn_jax.ops import gnn
from tests.support.compare import assert_same, normal
from tests.support.graphs import EdgeList

pytestmark = pytest.mark.large
SMALL, NODES = 64, 2**21 + 64


def extreme(graph, x):
    return gnn.agg_simple_forward_jax(
        graph, x.reshape(len(x), -1), aggr="max", implementation="triton"
    )


def gat(graph, x):
    weight = normal(1, x.shape[1:]) / 16
    return gnn.mha_gat_forward_jax(graph, x, weight, weight, implementation="triton")


@pytest.mark.parametrize("function", [extreme, gat])
def test_beyond_32_bit_offsets(function):
    edges, shift = EdgeList.random(SMALL, SMALL, 1000, padding=0), NODES - SMALL
    ends = (np.concatenate([x, x + shift]) for x in (edges.senders, edges.receivers))

    @jax.jit
    def both_copies(graph, x):
        out, pull_back = jax.vjp(lambda x: function(graph, x), jnp.tile(x, (NODES // SMALL, 1, 1)))
        return [
            [y[part] for y in (out, *pull_back(out))] for part in (np.s_[:SMALL], np.s_[shift:])
        ]

    assert_same(*both_copies(gnn.CscGraph.from_edges(*ends, NODES), normal(0, (SMALL, 8, 128))))
