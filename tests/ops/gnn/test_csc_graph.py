import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax.sharding import AxisType

from cudnn_jax.ops import gnn
from cudnn_jax.ops.gnn import CscGraph
from tests.support import own_kernels
from tests.support.graphs import EdgeList
from tests.support.own_kernels import with_gradients
from tests.support.transforms import emulated_devices, make_mesh

pytestmark = pytest.mark.usefixtures("kernels")
X = jnp.array([[1.0], [2.0], [4.0]])


def sums(graph, x=X, implementation="triton"):
    return gnn.agg_simple_forward_jax(graph, x, implementation=implementation).ravel()


@pytest.mark.parametrize("seed", range(4))
def test_traced_and_concrete_edge_lists_give_one_graph(seed):
    edges = EdgeList.random(7, 5, 20 + seed)
    traced = jax.jit(CscGraph.from_edges, static_argnums=(2, 3))(
        edges.senders, edges.receivers, 7, 5
    )
    assert jax.tree.all(jax.tree.map(np.array_equal, traced, edges.graph))
    assert (traced.num_src_nodes, traced.num_dst_nodes, traced.num_edges) == (7, 5, 20 + seed)
    for node, (begin, end) in enumerate(zip(traced.offsets, traced.offsets[1:], strict=False)):
        (rows,) = np.nonzero(edges.receivers == node)
        np.testing.assert_array_equal(traced.map_csc_to_coo[begin:end], rows)
        np.testing.assert_array_equal(traced.indices[begin:end], edges.senders[rows])


@pytest.mark.parametrize("edges", [0, 1, 40])
def test_sorting_on_the_host_gives_the_same_graph(edges):
    draw = np.random.default_rng(edges)
    lists, mask = draw.integers(-1, [[7], [5]], (2, edges)), draw.random(edges) < 0.8
    graphs = (CscGraph.from_edges(*lists, 7, 5, mask=mask, to_device=x) for x in (None, np.array))
    assert jax.tree.all(jax.tree.map(np.array_equal, *graphs))


@pytest.mark.parametrize("form", ["coo", "csr", "csc", "lil"])
def test_a_scipy_matrix_multiplies_as_its_transpose(form):
    matrix = scipy.sparse.random_array((3, 5), density=0.5, format=form, rng=0)
    graph, data = CscGraph.from_scipy(matrix), matrix.tocoo().data[:, None].astype("float32")
    out = gnn.agg_simple_forward_jax(graph, X, data, implementation="triton")
    np.testing.assert_allclose(out.T, [(matrix != 0).T @ np.ravel(X), matrix.sum(0)], 1e-6)


def test_a_constant_graph_is_sorted_and_checked_while_tracing():
    program = jax.jit(lambda x: sums(CscGraph.from_edges([0, 2], [1, 1], 3), x, "xla"))
    assert program(X).tolist() == [0, 5, 0] and "stablehlo.sort" not in program.lower(X).as_text()
    with pytest.raises(ValueError, match=re.escape("senders[1] is 3")):
        jax.jit(lambda: CscGraph.from_edges([0, 3], [1, 1], 3))()


@pytest.mark.parametrize("implementation", ["triton", "xla"])
def test_bad_traced_graphs(implementation):
    @jax.jit
    def run(senders, receivers, mask, offsets, indices):
        graphs = (
            CscGraph.from_edges(senders, receivers, 3, mask=mask),
            CscGraph(offsets, indices, 3),
        )
        return [sums(graph, X, implementation) for graph in graphs]

    lists = [0, 9, 1, -7, 2], [0, 0, 3, 1, 1], [True] * 4 + [False], [5, 2, -1, 3, 9], [0, 1, 7, 2]
    np.testing.assert_array_equal(
        np.concatenate(run(*map(np.array, lists))), [1, 0, 0, 3, 0, np.nan, 4]
    )


@pytest.mark.usefixtures("short_chunks")
@pytest.mark.parametrize("largest", [40, 2**31 - 1])
def test_emulated_kernels_stay_in_their_buffers_on_a_graph_of_any_numbers(largest):
    edges, draw = EdgeList.random(3, 3, 30), np.random.default_rng(0)
    graph = jax.tree.map(lambda x: draw.integers(-largest, largest, x.shape, np.int32), edges.graph)

    def run(x):
        attended = gnn.mha_gat_v2_forward_jax(graph, **x, implementation="triton")
        return gnn.agg_simple_forward_jax(
            graph, attended[:, 0], aggr="max", implementation="triton"
        )

    shapes = {"src_features": ("s", 1, 2), "weight": (1, 2), "edge_features": ("e", 1, 2)}
    with emulated_devices(), own_kernels.accesses_outside() as strays:
        jax.block_until_ready(with_gradients(run, edges.inputs("float32", **shapes)))
    assert strays and not any(strays)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_a_constant_graph_with_sharded_arrays_on_emulated_devices(axis_type):
    def run(x):
        graph = CscGraph.from_edges([0, 3, 9], [1, 1, 0], 4, 3, mask=np.arange(3) < 2)
        options = {"num_edge_types": 2, "concat_own": True, "implementation": "xla"}
        return gnn.agg_hg_basis_post_forward_jax(graph, x, np.array([0, 1, 2]), **options)

    with emulated_devices() as devices:
        x = np.arange(8.0, dtype="float32").reshape(4, 2)
        expected = run(x)
        with jax.set_mesh(make_mesh(devices, (2, 2), axis_type)):
            mapped = jax.shard_map(run, in_specs=jax.P(None, "x"), out_specs=jax.P(None, None, "x"))
            np.testing.assert_array_equal(
                jax.jit(mapped)(jax.device_put(x, jax.P(None, "x"))), expected
            )
            with warnings.catch_warnings(action="ignore"):
                np.testing.assert_array_equal(jax.jit(run)(jax.device_put(x, jax.P("x"))), expected)


@pytest.mark.parametrize("manual", ["xy", "x"])
def test_vmap_and_shard_map_over_graphs(manual):
    senders, receivers = np.array([[0, 1, 2], [2, 2, -1]]), np.array([[1, 1, 0], [0, 2, -1]])
    graphs = jax.vmap(lambda *ends: CscGraph.from_edges(*ends, 3))(senders, receivers)
    assert jax.vmap(sums)(graphs).tolist() == [[4, 3, 0], [4, 0, 4]]
    with pytest.raises(ValueError, match="graph must be a single graph"):
        sums(graphs)

    def loss(x, senders, receivers):
        return jax.lax.psum(sums(CscGraph.from_edges(senders[0], receivers[0], 3), x).sum(), "x")

    with emulated_devices() as devices:
        mesh, specs = make_mesh(devices, (2, 2), AxisType.Auto), (jax.P(), jax.P("x"), jax.P("x"))
        mapped = jax.shard_map(
            loss, mesh=mesh, in_specs=specs, out_specs=jax.P(), axis_names=set(manual)
        )
        assert jax.jit(jax.grad(mapped))(np.array(X), senders, receivers).tolist() == [
            [1],
            [1],
            [3],
        ]


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: CscGraph([0, 2, 1, 0], [0, 0], 1), ValueError, "offsets[2] is 1, but they must"),
        (lambda: CscGraph([1, 2], [0, 0], 1), ValueError, "offsets[0] is 1"),
        (lambda: CscGraph([0, 3], [0, 0], 1), ValueError, "offsets[1] is 3"),
        (lambda: CscGraph([], [], 1), ValueError, "offsets must have one more entry"),
        (lambda: CscGraph([0, 3], [0, 2, -1], 2), ValueError, "indices[1] is 2, but there are 2"),
        (lambda: CscGraph([0, 1], np.array([2**32]), 2), ValueError, "indices[0] is 4294967296"),
        (lambda: CscGraph([0, 3], [0, 0, 0], 1, [1, 0, 1]), ValueError, "map_csc_to_coo[2] is 1"),
        (lambda: CscGraph([0, 1], [0.0], 1), TypeError, "indices must hold integers"),
        (lambda: CscGraph.from_edges([0, 1], [0, 2], 3, 2), ValueError, "receivers[1] is 2"),
        (lambda: CscGraph.from_edges([0, 9], [9, 0], 3), ValueError, "receivers[0] is 9"),
        (lambda: CscGraph.from_edges([0, -2], [0, 0], 3), ValueError, "senders[1] is -2"),
        (lambda: CscGraph.from_edges([0], [0, 0], 3), ValueError, "receivers must be a vector"),
        (lambda: CscGraph.from_edges([0], [0], 3, mask=np.ones(1)), TypeError, "mask must"),
        (lambda: CscGraph.from_scipy(np.eye(2)), TypeError, "matrix must be a SciPy sparse"),
        (lambda: sums(([0], [0])), TypeError, "graph must be an ops.gnn.CscGraph"),
    ],
)
def test_bad_graphs_are_refused(make, error, words):
    with pytest.raises(error, match=re.escape(words)):
        make()
