import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cudnn_jax._runtime import kernels
from cudnn_jax.ops import gnn
from cudnn_jax.ops.gnn._attention import op
from tests.support import machine, own_kernels
from tests.support.compare import assert_same
from tests.support.graphs import EdgeList, GraphSuite
from tests.support.own_kernels import assert_matches, with_gradients
from tests.support.transforms import emulated_devices, sampled_suite

pytestmark = pytest.mark.usefixtures("kernels", "short_chunks")
FORWARD = {
    "gat": gnn.mha_gat_forward_jax,
    "v2": gnn.mha_gat_v2_forward_jax,
    "simple": gnn.mha_simple_forward_jax,
}
ACTIVATIONS = {
    "linear": lambda z: z,
    "relu": jax.nn.relu,
    "sigmoid": lambda z: 1 / (1 + jnp.exp(-z)),
    "tanh": jnp.tanh,
    "elu": lambda z: jnp.where(z > 0, z, jnp.expm1(z)),
    "scalar": lambda z: 0.3 * z,
    "leaky_relu": lambda z: jnp.where(z >= 0, z, 0.3 * z),
}


def make_inputs(kind, edges, heads, width, dtype="float32", is_full=True):
    row, each = (heads, width), ("e", heads)
    if kind == "simple":
        shapes = {"query": ("n", *row), "key": ("s", *row)}
        shapes["value"] = ("s", *row) if is_full else ("s", heads, 3)
        more = {"edge_features": ("e", *row), "score_weight": each, "score_bias": each}
    else:
        weights = ("src_weight", "dst_weight") if kind == "gat" else ("weight",)
        shapes = {"src_features": ("s", *row)} | dict.fromkeys(weights, row)
        more = {"dst_features": ("n", *row), "edge_features": ("e", *row)}
        more |= {"edge_features": (*each, 3), "edge_weight": (heads, 3)} if kind == "gat" else {}
    inputs = edges.inputs(dtype, **shapes, **more if is_full else {})
    return {n: x / width**0.5 if n.endswith("weight") else x for n, x in inputs.items()}


@jax.numpy_rank_promotion("allow")
def dense(kind, edges, dropout_mask, activation, x):
    u, i, features = edges.senders, edges.receivers, x.get("edge_features", 0)
    if kind == "simple":
        logits = (x["query"][i] * (x["key"][u] + features)).sum(2) * x["key"].shape[2] ** -0.5
        logits = logits * x.get("score_weight", 1) + x.get("score_bias", 0)
        return edges.attend(logits, x["value"][u] + features, dropout_mask)
    src, dst = x["src_features"][u], x.get("dst_features", x["src_features"])[i]
    if kind == "v2":
        logits = (activation(src + dst + features) * x["weight"]).sum(2)
    else:
        z = (src * x["src_weight"] + dst * x["dst_weight"]).sum(2)
        logits = activation(z + (features * x["edge_weight"]).sum(2) if "edge_weight" in x else z)
    out, weights = edges.attend(logits, src, dropout_mask)
    return out, weights * dropout_mask


CASES = [
    ((5, 4, 30), 3, 5, "float32", True, "leaky_relu"),
    ((60, 40, 900), 8, 32, "float32", False, "relu"),
    ((20, 30, 200), 4, 64, "bfloat16", True, "tanh"),
    ((9, 9, 60), 2, 300, "float16", False, "elu"),
    ((9, 9, 60), 1, 1, "float32", True, "sigmoid"),
    ((9, 5, 8), 40, 8, "float32", True, "scalar"),
    ((9, 5, 8), 2, 8, "bfloat16", False, "linear"),
]


@pytest.mark.parametrize("kind", FORWARD)
@pytest.mark.parametrize(
    ("sizes", "heads", "width", "dtype", "is_full", "activation"), machine.first(CASES, 1)
)
def test_values_and_gradients(kind, sizes, heads, width, dtype, is_full, activation):
    edges = EdgeList.random(*sizes) if is_full else EdgeList.random(*sizes).sorted()
    inputs, mask = make_inputs(kind, edges, heads, width, dtype, is_full), 1
    options = {} if kind == "simple" else {"activation": activation, "activation_alpha": 0.3}
    if is_full:
        mask = 2 * np.random.default_rng(0).integers(0, 2, (sizes[2], heads)).astype("float32")
        options["dropout_mask"] = edges.spoilt(mask)

    def run(inputs, implementation):
        given = {
            n: x + edges.spoilt(0 * x) if n.startswith(("edge_f", "score")) else x
            for n, x in inputs.items()
        }
        found = FORWARD[kind](
            edges.graph,
            **given,
            **options,
            return_attention_weights=True,
            implementation=implementation,
        )
        return found.out, found.attention_weights

    reference = functools.partial(dense, kind, edges, mask, ACTIVATIONS[activation])
    for implementation in ("triton", "xla"):
        assert_matches(functools.partial(run, implementation=implementation), reference, inputs, 3)


FUSED = [
    ((13, 4, 45), 3, 3, "float32", {"dropout_mask", "map", "parts"}, "leaky_relu"),
    ((4, 6, 30), 2, 8, "bfloat16", {"dst_features"}, "elu"),
    ((60, 40, 900), 8, 32, "float32", {"parts"}, "relu"),
    ((300, 300, 3000), 5, 24, "float32", {"dropout_mask", "dst_features", "parts"}, "tanh"),
    ((20, 30, 200), 4, 64, "float16", {"dst_features", "dropout_mask", "map"}, "sigmoid"),
    ((50, 50, 2000), 4, 32, "float32", set(), "leaky_relu"),
    ((9, 9, 60), 2, 256, "bfloat16", set(), "linear"),
    ((9, 9, 60), 1, 1, "float32", {"map"}, "scalar"),
    ((9, 5, 8), 40, 8, "float32", {"dst_features", "map"}, "leaky_relu"),
]


@pytest.mark.parametrize(
    ("sizes", "heads", "width", "dtype", "extras", "activation"), machine.first(FUSED, 2)
)
def test_gat_on_its_own_kernels(narrow_tiles, sizes, heads, width, dtype, extras, activation):
    if "parts" in extras:
        narrow_tiles(2 * kernels.power_of_two(width))
    edges = EdgeList.random(*sizes) if "map" in extras else EdgeList.random(*sizes).sorted()
    inputs, mask = make_inputs("gat", edges, heads, width, dtype), 1
    inputs = {n: x for n, x in inputs.items() if n in extras or n.startswith(("src", "dst_w"))}
    options = {"activation": activation, "activation_alpha": 0.3, "implementation": "triton"}
    if "dropout_mask" in extras:
        mask = 2 * np.random.default_rng(0).integers(0, 2, (sizes[2], heads)).astype("float32")
        options["dropout_mask"] = edges.spoilt(mask)

    def run(inputs):
        return FORWARD["gat"](edges.graph, **inputs, **options)

    assert_matches(
        run, lambda x: dense("gat", edges, mask, ACTIVATIONS[activation], x)[0], inputs, 3
    )


def test_gat_with_large_logits_in_a_long_list():
    graph = gnn.CscGraph.from_edges(np.arange(30), np.zeros(30, int), 30, 1)
    x = (1000.0 * (7 * np.arange(30) % 30)).reshape(30, 1, 1)
    inputs = jnp.asarray(x), jnp.ones((1, 1)), jnp.zeros((1, 1))
    out, pull_back = jax.vjp(lambda *x: FORWARD["gat"](graph, *x, implementation="triton"), *inputs)
    assert out == x.max()
    np.testing.assert_array_equal(pull_back(jnp.ones_like(out))[0], x == x.max())


def test_gat_shares_gradients_evenly_among_equal_large_logits():
    graph = gnn.CscGraph.from_edges(np.arange(18), np.arange(18) // 11, 18, 2)
    scores, x = np.array([[1e4], [1e8], [1.3e9], [-1e9]]), jnp.zeros((18, 4, 1))
    options = {"dst_features": np.stack([scores] * 2), "implementation": "triton"}
    d_x = jax.grad(lambda x: FORWARD["gat"](graph, x, 0 * scores, scores**0, **options).sum())(x)
    np.testing.assert_allclose(d_x.T, np.tile([1 / 11] * 11 + [1 / 7] * 7, (1, 4, 1)), 1e-6)


@pytest.mark.parametrize("implementation", ["triton", "xla"])
def test_hidden_edges_large_logits_and_nan(implementation):
    graph = gnn.CscGraph.from_edges([0, 1] * 3, [0, 0, 1, 1, 2, 2], 2, 3)
    bias = np.array([[-np.inf, -np.inf, 1e30, 1e30, 0, np.nan]]).T
    inputs = jnp.zeros((3, 1, 1)), jnp.ones((2, 1, 1)), jnp.array([2.0, 4.0]).reshape(2, 1, 1)
    options = {"score_bias": bias, "concat_heads": False, "implementation": implementation}
    out, gradients = with_gradients(lambda x: FORWARD["simple"](graph, *x, **options), inputs)
    np.testing.assert_array_equal(out, [[0], [3], [np.nan]])
    assert gradients[0][0] == 0


@pytest.mark.parametrize("kind", FORWARD)
@pytest.mark.parametrize("ends", machine.sampled([[], [-1]], 2))
def test_graphs_with_no_edge(kind, ends):
    edges = EdgeList(np.array(ends, int), np.array(ends, int), 3, 2)
    run = functools.partial(FORWARD[kind], edges.graph, implementation="triton")
    out, gradients = with_gradients(lambda x: run(**x), make_inputs(kind, edges, 2, 4))
    assert out.shape == (2, 2, 4) and not any(x.any() for x in (out, *gradients.values()))


@pytest.mark.parametrize("implementation", ["triton", "xla"])
def test_a_graph_with_no_edge_under_shard_map(implementation):
    edges = EdgeList(np.array([], int), np.array([], int), 3, 2)
    run = functools.partial(FORWARD["simple"], edges.graph, implementation=implementation)
    with emulated_devices() as devices:
        heads, mesh = jax.P(None, "x"), jax.sharding.Mesh(devices[:2], "x")
        mapped = jax.shard_map(lambda x: run(**x), mesh=mesh, in_specs=heads, out_specs=heads)
        out, gradients = with_gradients(mapped, make_inputs("simple", edges, 2, 4))
    assert out.shape == (2, 2, 4) and not any(x.any() for x in (out, *gradients.values()))


@pytest.mark.parametrize("kind", FORWARD)
def test_a_node_with_no_edge_may_hold_nan(kind):
    edges = EdgeList.random(4, 4, 12)
    inputs = make_inputs(kind, edges, 1, 2, is_full=False)
    inputs = {name: x.at[0].set(jnp.nan) if x.ndim == 3 else x for name, x in inputs.items()}
    found = with_gradients(
        lambda x: FORWARD[kind](edges.graph, **x, implementation="triton"), inputs
    )
    assert all(jnp.isfinite(x).all() for x in jax.tree.leaves(found))


def test_a_traced_source_out_of_range_shows_in_the_gradient():
    @jax.jit
    def gradient(indices, x):
        graph = gnn.CscGraph([0, 1], indices, 1)
        run = functools.partial(FORWARD["gat"], graph, x, dst_weight=x[0], implementation="triton")
        return jax.grad(lambda x: run(x[0], dst_features=x).sum())(x)

    assert jnp.isnan(gradient(np.array([7]), jnp.ones((1, 1, 2)))).all()


def test_backward_function_takes_the_cotangent_of_the_weights():
    edges = EdgeList.random(4, 4, 12)
    inputs, options = make_inputs("gat", edges, 2, 3), {"return_attention_weights": True}
    options |= {"graph": edges.graph, "implementation": "xla"}
    out, pull_back = jax.vjp(lambda x: FORWARD["gat"](**x, **options), inputs)
    gradients = gnn.mha_gat_backward_jax(out, out, {}, **inputs, **options)
    assert_same(vars(gradients), *pull_back(out))


@pytest.mark.parametrize(
    ("kind", "changes", "words"),
    [
        ("gat", {"src_features": np.ones((4, 6))}, "src_features must be [sources, H, D]"),
        ("gat", {"dst_features": None}, "dst_features must be given"),
        ("gat", {"edge_weight": None}, "edge_features and edge_weight must be given together"),
        ("gat", {"dropout_mask": np.ones((2, 12))}, "dropout_mask must be [edges, H] = [12, 2]"),
        ("v2", {"weight": np.ones(6)}, "weight must be [H, D] = [2, 3]"),
        ("v2", {"activation": "gelu"}, "activation must"),
        ("simple", {"value": np.ones((4, 2, 5))}, "value must be [sources, H, D] = [4, 2, 3]"),
    ],
)
def test_bad_arguments(kind, changes, words):
    edges = EdgeList.random(4, 5, 12)
    with pytest.raises(ValueError, match=re.escape(words)):
        FORWARD[kind](edges.graph, **make_inputs(kind, edges, 2, 3) | changes)


@pytest.mark.parametrize("kind", ["gat", "v2"])
def test_kernels_compile(kind):
    edges = EdgeList.random(3, 3, 20)
    run = functools.partial(FORWARD[kind], edges.graph, implementation="triton")
    inputs = make_inputs(kind, edges, 2, 8, "bfloat16", is_full=kind == "v2")
    own_kernels.assert_compiles(functools.partial(with_gradients, lambda x: run(**x)), inputs)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", FORWARD)
def test_a_node_with_a_million_edges_gives_the_same_bits_in_little_memory(kind):
    edges = EdgeList.random(5000, 5000, 2_500_000)
    inputs = make_inputs(kind, edges, 2, 64, is_full=False)

    def both(graph, inputs, implementation="triton"):
        return with_gradients(
            lambda x: FORWARD[kind](graph, **x, implementation=implementation), inputs
        )

    program = jax.jit(both).lower(edges.graph, inputs).compile()
    assert program.memory_analysis().temp_size_in_bytes < 2_500_000 * 128 * 4 / 5
    first = program(edges.graph, inputs)
    with jax.enable_x64():  # In float32, plain JAX loses digits in so long a sum.
        exact = both(edges.graph, {name: x.astype("float64") for name, x in inputs.items()}, "xla")
        assert_same(first, exact, 2**-10)
    for _ in range(5):
        assert jax.tree.all(jax.tree.map(jnp.array_equal, program(edges.graph, inputs), first))


NODES = ("src_features", (4, 2, 4)), ("dst_features", (4, 2, 4))


@sampled_suite
class TestGat(GraphSuite):
    op, functions = op.GAT, (gnn.mha_gat_forward_jax, gnn.mha_gat_backward_jax)
    shapes = (*NODES, ("src_weight", (2, 4)), ("dst_weight", (2, 4)))


@pytest.mark.thorough
class TestGatV2(GraphSuite):
    op, functions = op.GAT_V2, (gnn.mha_gat_v2_forward_jax, gnn.mha_gat_v2_backward_jax)
    shapes = (*NODES, ("weight", (2, 4)))


@pytest.mark.thorough
class TestSimple(GraphSuite):
    op, functions = op.SIMPLE, (gnn.mha_simple_forward_jax, gnn.mha_simple_backward_jax)
    shapes = tuple((name, (4, 2, 4)) for name in ("query", "key", "value"))
