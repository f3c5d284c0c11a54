import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cudnn_jax.ops import gnn
from cudnn_jax.ops.gnn import _relations
from cudnn_jax.ops.gnn._aggregation import op
from tests.support import machine, own_kernels
from tests.support.compare import normal
from tests.support.graphs import EdgeList, GraphSuite
from tests.support.own_kernels import assert_matches, with_gradients

pytestmark = pytest.mark.usefixtures("kernels", "short_chunks")
IMPLEMENTATIONS = ("triton", "xla")
aggregate = functools.partial(gnn.agg_simple_forward_jax, implementation="triton")
by_type = functools.partial(gnn.agg_hg_basis_post_forward_jax, implementation="triton")


def dense(edges, aggr, inputs):
    def reduce(x):
        mask = edges.incidence[..., None]
        if aggr in ("sum", "mean"):
            return jnp.where(mask, x, 0).sum(1) / (mask.sum(1).clip(1) if aggr == "mean" else 1)
        first = jnp.where(mask, x if aggr == "max" else -x, -jnp.inf).argmax(1)
        return jnp.where(mask.any(1), jnp.take_along_axis(x, first, 0), 0)

    terms = inputs["node_features"][edges.senders], inputs["edge_features"]
    return jnp.concatenate([*map(reduce, terms), inputs["concat_features"]], 1)


@pytest.mark.parametrize("aggr", gnn.Aggregation)
@pytest.mark.parametrize(
    ("sizes", "widths", "dtype", "is_sorted"),
    machine.sampled(
        [
            ((7, 5, 50), (5, 3), "bfloat16", False),
            ((40, 70, 900), (128, 1), "float32", True),
            ((30, 20, 300), (300, 64), "float16", False),
            ((4, 4, 8), (16, 100), "float32", False),
        ],
        4,
    ),
)
def test_values_and_gradients(aggr, sizes, widths, dtype, is_sorted):
    edges = EdgeList.random(*sizes).sorted() if is_sorted else EdgeList.random(*sizes)
    shapes = {"node_features": ("s", widths[0]), "edge_features": ("e", widths[1])}
    inputs = edges.inputs(dtype, **shapes, concat_features=("n", 2))
    inputs["edge_features"] = edges.spoilt(jnp.round(inputs["edge_features"]))  # With many ties.
    for implementation in IMPLEMENTATIONS:
        run = functools.partial(aggregate, edges.graph, aggr=aggr, implementation=implementation)
        assert_matches(lambda x, run=run: run(**x), functools.partial(dense, edges, aggr), inputs)


@pytest.mark.parametrize("aggr", machine.first(["max", "sum", "mean"], 1))
def test_rows_that_are_walked_in_parts(narrow_tiles, aggr):
    edges = EdgeList.random(13, 13, 45)
    narrow_tiles(4)
    inputs = edges.inputs(
        "float32", node_features=("s", 7), edge_features=("e", 1), concat_features=("n", 1)
    )
    run = functools.partial(aggregate, edges.graph, aggr=aggr)
    assert_matches(lambda x: run(**x), functools.partial(dense, edges, aggr), inputs)


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize(("aggr", "sign"), [("max", 1), ("min", -1)])
def test_extremes_keep_nan_and_infinities(aggr, sign, implementation):
    graph = gnn.CscGraph.from_edges([0, 1], [0, 0], 2, 1)
    x = sign * jnp.array([[1, -np.inf, -0.0, np.inf], [np.nan, -np.inf, 0, 1]])
    out, pull_back = jax.vjp(
        lambda x: aggregate(graph, x, aggr=aggr, implementation=implementation), x
    )
    np.testing.assert_array_equal(sign * out, [[np.nan, -np.inf, 0, np.inf]])
    np.testing.assert_array_equal(*pull_back(jnp.ones_like(out)), [[0, 1, 1, 1], [1, 0, 0, 0]])


@pytest.mark.parametrize(
    ("width", "dtype", "bases", "normalizes"),
    machine.sampled(
        [
            (5, "float32", 2, True),
            (128, "float16", 4, False),
            (6, "bfloat16", 0, True),
            (300, "float32", 0, False),
        ],
        2,
    ),
)
def test_edge_types(width, dtype, bases, normalizes):
    edges, types = EdgeList.random(6, 4, 40), np.random.default_rng(0).integers(-1, 3, 40)
    inputs = edges.inputs(dtype, node_features=("s", width))
    inputs |= {"weights_comb": normal(5, (3, bases), "float32")} if bases else {}

    def reference(inputs):
        x = inputs["node_features"]
        mask = edges.incidence[:, None] & (types == np.arange(3)[:, None])
        mask = mask / (mask.sum(2, keepdims=True).clip(1) if normalizes else 1)
        out = jnp.einsum(
            "nre,ef,rb->nbf", mask, x[edges.senders], inputs.get("weights_comb", np.eye(3))
        )
        return jnp.concatenate([out, x[:4, None]], 1)

    options = {"num_edge_types": 3, "norm_by_edge_type": normalizes, "concat_own": True}
    for implementation in IMPLEMENTATIONS:
        run = functools.partial(
            by_type, edges.graph, edge_types=types, implementation=implementation
        )
        assert_matches(lambda x, run=run: run(**x, **options), reference, inputs, roundings=2)


@pytest.mark.parametrize("aggr", ["mean", "max"])
@pytest.mark.parametrize(
    ("nodes", "ends"), [((3, 2), []), ((0, 0), []), ((3, 0), [-1]), ((3, 2), [-1])]
)
def test_graphs_with_no_edge(nodes, ends, aggr):
    graph = gnn.CscGraph.from_edges(ends, ends, *nodes)
    inputs = jnp.ones((nodes[0], 2)), jnp.ones((len(ends), 1))
    out, gradients = with_gradients(lambda x: aggregate(graph, *x, aggr=aggr), inputs)
    assert out.shape == (nodes[1], 3) and not any(x.any() for x in (out, *gradients))


GRAPH, X = gnn.CscGraph.from_edges([0, 1], [2, 2], 2, 3), np.ones((2, 4), np.float32)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: aggregate(GRAPH), ValueError, "node_features or edge_features must be given"),
        (lambda: aggregate(GRAPH, X[:1]), ValueError, "must be [sources, F] = [2, any], got"),
        (lambda: aggregate(GRAPH, X, X.astype("float16")), TypeError, "edge_features must have"),
        (lambda: aggregate(GRAPH, X, aggr="prod"), ValueError, "aggr must"),
        (lambda: by_type(GRAPH, X, [0, 1]), ValueError, "num_edge_types must be given"),
        (lambda: by_type(GRAPH, X, [0, 2], X), ValueError, "edge_types[1] is 2"),
        (lambda: by_type(GRAPH, X, [0, 1], X, concat_own=True), ValueError, "concat_own must"),
        (lambda: gnn.agg_simple_backward_jax(X, X, {}, GRAPH, X), ValueError, "out must have"),
    ],
)
def test_bad_arguments(call, error, words):
    with pytest.raises(error, match=re.escape(words)):
        call()


@pytest.mark.parametrize("aggr", ["mean", "min"])
def test_kernels_compile(aggr):
    edges = EdgeList.random(3, 3, 20)
    run = functools.partial(with_gradients, lambda x: aggregate(edges.graph, x, aggr=aggr))
    own_kernels.assert_compiles(run, normal(0, (3, 40)))


class TestAggregation(GraphSuite):
    op, functions = op.AGGREGATION, (gnn.agg_simple_forward_jax, gnn.agg_simple_backward_jax)
    shapes, options = (("node_features", (4, 4)),), (("aggr", "max"),)


@pytest.mark.thorough(but=("test_partly_manual_mesh",))
class TestEdgeTypes(GraphSuite):
    op = _relations.BASIS
    functions = gnn.agg_hg_basis_post_forward_jax, gnn.agg_hg_basis_post_backward_jax
    shapes = ("node_features", (4, 4)), ("weights_comb", (2, 2))
    options = (("edge_types", np.arange(10) % 2),)
