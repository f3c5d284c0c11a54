"""Whole layers against PyTorch Geometric's, with the same weights."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cudnn_jax.ops import gnn
from tests.support.compare import normal
from tests.support.graphs import EdgeList
from tests.support.own_kernels import assert_rounded

torch = pytest.importorskip("torch")
layers = pytest.importorskip("torch_geometric.nn")
pytestmark = pytest.mark.usefixtures("kernels")
NODES, WIDTH, HEADS, SIZE = 30, 12, 4, 8
ATTENTION = {"heads": HEADS, "edge_dim": 3, "add_self_loops": False, "bias": False}


def linear(x, weight):
    return jnp.matmul(x, weight.T, precision="highest")


def in_heads(x, weight):
    return linear(x, weight).reshape(len(x), HEADS, SIZE)


def gat(graph, p):
    return gnn.mha_gat_forward_jax(
        graph,
        in_heads(p["x"], p["lin.weight"]),
        p["att_src"][0],
        p["att_dst"][0],
        edge_features=in_heads(p["edge_attr"], p["lin_edge.weight"]),
        edge_weight=p["att_edge"][0],
        implementation="triton",
    ).reshape(NODES, -1)


def gat_v2(graph, p):
    return gnn.mha_gat_v2_forward_jax(
        graph,
        in_heads(p["x"], p["lin_l.weight"]),
        p["att"][0],
        dst_features=in_heads(p["x"], p["lin_r.weight"]),
        edge_features=in_heads(p["edge_attr"], p["lin_edge.weight"]),
        concat_heads=False,
        implementation="triton",
    )


def transformer(graph, p):
    inputs = (in_heads(p["x"], p[f"lin_{name}.weight"]) for name in ("query", "key", "value"))
    features = in_heads(p["edge_attr"], p["lin_edge.weight"])
    out = gnn.mha_simple_forward_jax(
        graph, *inputs, edge_features=features, implementation="triton"
    )
    return out.reshape(NODES, -1)


def sage(aggr, graph, p):
    both = gnn.agg_simple_forward_jax(
        graph, p["x"], None, p["x"], aggr=aggr, implementation="triton"
    )
    return linear(both, jnp.concatenate([p["lin_l.weight"], p["lin_r.weight"]], 1))


@pytest.mark.parametrize(
    ("ours", "name", "options"),
    [
        (gat, "GATConv", ATTENTION),
        (gat_v2, "GATv2Conv", ATTENTION | {"concat": False}),
        (
            transformer,
            "TransformerConv",
            {"heads": HEADS, "edge_dim": 3, "bias": False, "root_weight": False},
        ),
        *(
            (functools.partial(sage, a), "SAGEConv", {"aggr": a, "bias": False})
            for a in ("mean", "max")
        ),
    ],
)
def test_outputs_and_gradients(ours, name, options):
    torch.manual_seed(0)
    edges, layer = (
        EdgeList.random(NODES, NODES, 400, padding=0),
        getattr(layers, name)(WIDTH, SIZE, **options),
    )
    inputs = {"x": torch.randn(NODES, WIDTH, requires_grad=True)}
    if "edge_dim" in options:
        inputs["edge_attr"] = torch.randn(400, 3, requires_grad=True)
    out = layer(edge_index=torch.tensor(np.stack([edges.senders, edges.receivers])), **inputs)
    d_out = normal(0, tuple(out.shape), "float32")
    out.backward(torch.tensor(np.array(d_out)))
    theirs = {
        n: x for n, x in (inputs | dict(layer.named_parameters())).items() if x.grad is not None
    }

    given = {name: x.detach().numpy() for name, x in theirs.items()}
    found, pull_back = jax.vjp(functools.partial(ours, edges.graph), given)
    expected = out.detach().numpy(), {name: x.grad.numpy() for name, x in theirs.items()}
    assert_rounded((found, *pull_back(d_out)), expected)
