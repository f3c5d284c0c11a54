import copy
import functools
import json
import operator
import random
import shutil
import subprocess
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from cudnn_jax.graph import Graph, _formats, _kinds
from tests.support import machine, products
from tests.support.compare import assert_same, normal
from tests.support.fuzzing import changed, paths
from tests.support.products import assert_matches, kinds, with_gradients
from tests.support.transforms import emulated_devices, make_mesh

STORED = (machine.ROOT / "tests/data/graph_format_1.json").read_text()
IMAGES = {"x": (4, 8, 8, 16), "w": (3, 3, 16, 16), "c": (16,)}


@pytest.fixture(autouse=True)
def _as_users_write(h100):
    with jax.numpy_rank_promotion("allow"):
        yield


def declared(build, shapes, dtype="bfloat16"):
    """The graph that `build` makes, as a function of a dict, and inputs for it."""
    graph = Graph()
    graph.output(y=build(graph, **{n: graph.input(n, s, dtype) for n, s in shapes.items()}))
    function = Graph.from_json(graph.to_json()).function(implementation="cudnn")
    inputs = {
        n: normal(i, s, dtype) / (12 if n == "w" else 1) for i, (n, s) in enumerate(shapes.items())
    }
    return lambda inputs: function(**inputs)["y"], inputs


def normalized(x, c, axes, is_centred=True):
    x = x - x.mean(axes, keepdims=True) * is_centred
    return x / jnp.sqrt((x * x).mean(axes, keepdims=True) + 1e-6) * c + c * is_centred


def pooled(reduce, x):
    return reduce(x.reshape(4, 4, 2, 4, 2, 16), (2, 4))


def gradient(place, x, w, d_out):
    return jax.vjp(functools.partial(products.conv, strides=2), x, w)[1](d_out)[place]


# For each: the cuDNN node that must run, the graph, and the same in plain JAX.
NODES = {
    "conv": (
        lambda g, x, w, c: g.silu(g.conv(x, w, strides=2, padding=1) * c + 1),
        lambda x, w, c: jax.nn.silu(products.conv(x, w, strides=2, padding=1) * c + 1),
    ),
    "conv_data_gradient": (
        lambda g, x, w, c: g.conv_data_gradient(x[:, ::2, :4], w, (8, 7), strides=2) + c,
        lambda x, w, c: gradient(0, x[:, :, :7], w, x[:, ::2, :4]) + c,
    ),
    "conv_weight_gradient": (
        lambda g, x, w, c: g.conv_weight_gradient(x[:, ::2, :4], x, 3, strides=2) * w + c,
        lambda x, w, c: gradient(1, x, w, x[:, ::2, :4]) * w + c,
    ),
    "matmul": (
        lambda g, x, w, c: g.gelu_backward(
            x.reshape(-1, 16) @ w[0, 1].transpose(), x.reshape(-1, 16) - c
        ),
        lambda x, w, c: jax.vjp(jax.nn.gelu, x.reshape(-1, 16) - c)[1](
            x.reshape(-1, 16) @ w[0, 1].T
        )[0],
    ),
    "pool": (
        lambda g, x, w, c: g.upsample(g.avg_pool(x, 2) * c + w[0, 0, 0], 2),
        lambda x, w, c: (pooled(jnp.mean, x) * c + w[0, 0, 0]).repeat(2, 1).repeat(2, 2),
    ),
    "norm layer": (lambda g, x, w, c: g.layer_norm(x, c, c), lambda x, w, c: normalized(x, c, 3)),
    "norm rms": (lambda g, x, w, c: g.rms_norm(x, c), lambda x, w, c: normalized(x, c, 3, False)),
    "norm batch": (
        lambda g, x, w, c: g.batch_norm(x, c, c),
        lambda x, w, c: normalized(x, c, (0, 1, 2)),
    ),
    "norm instance": (
        lambda g, x, w, c: g.instance_norm(x, c, c),
        lambda x, w, c: normalized(x, c, (1, 2)),
    ),
    "sdpa": (
        lambda g, x, w, c: g.attention(x * c, x, x, is_causal=True, scale=0.1),
        lambda x, w, c: jax.nn.dot_product_attention(x * c, x, x, is_causal=True, scale=0.1),
    ),
    "reduce": (
        lambda g, x, w, c: g.amax(x @ w[0, 0] + c, axes=-1).astype("float32"),
        lambda x, w, c: jnp.abs(x @ w[0, 0] + c).max(-1).astype("float32"),
    ),
}


@pytest.mark.parametrize("name", NODES)
def test_node_runs_on_cudnn_and_matches(name):
    build, reference = NODES[name]
    function, inputs = declared(build, IMAGES)
    assert any(name.split()[0] in launch for launch in kinds(function, inputs))
    if name == "reduce":  # Which of two close values is the larger decides gradients.
        assert_same(function(inputs), reference(**inputs))
    else:
        assert_matches(function, lambda inputs: reference(**inputs), inputs)


@pytest.mark.parametrize("kind", ["max_pool", "avg_pool"])
@pytest.mark.parametrize(
    "shape", machine.sampled([[2, 9, 7, 8], [3, 11, 5], [1, 5, 6, 7, 8]], 3), ids=str
)
def test_pooling_with_padding_and_nan(kind, shape):
    flax = pytest.importorskip("flax.linen")
    window, strides = ((n,) * (len(shape) - 2) for n in (3, 2))
    function, inputs = declared(
        lambda g, x: getattr(g, kind)(x, window, strides=strides, padding="SAME"), {"x": shape}
    )
    x = (inputs["x"] - 3).at[(0, *[2] * len(window), 1)].set(jnp.nan)
    expected = getattr(flax, kind)(
        jnp.nan_to_num(x.astype("float32"), nan=1e30), window, strides, "SAME"
    )
    np.testing.assert_allclose(
        function({"x": x}).astype("float32"), jnp.where(expected > 1e20, jnp.nan, expected), 2**-7
    )


@pytest.mark.parametrize(
    ("shape", "factor", "dtype"),
    machine.sampled(
        [
            ([2, 5, 3, 8], (3, 4), "float32"),
            ([3, 7, 9, 24], (2, 2), "float16"),
            ([1, 1, 1, 8], (2, 2), "bfloat16"),
            ([2, 37, 1, 136], (2, 2), "float32"),
            ([2, 6, 5, 3], (2, 2), "bfloat16"),
            ([2, 1, 4], (5,), "int32"),
            ([1, 2, 3, 4, 2], (1, 2, 3), "float32"),
        ],
        3,
    ),
    ids=str,
)
def test_upsampling_is_jax_image_resize(shape, factor, dtype):
    graph, x = Graph(), (4 * normal(0, shape)).astype(dtype)
    tensor = graph.input("x", shape, dtype)
    graph.output(**{m: graph.upsample(tensor, factor, method=m) for m in ("nearest", "linear")})
    larger = (shape[0], *map(operator.mul, shape[1:], factor), shape[-1])
    for method, y in graph.function()(x).items():
        assert y.dtype == jax.image.resize(x, larger, method).dtype
        expected = jax.image.resize(x.astype("float32"), larger, method)
        unit = 1e-6 if x.itemsize == 4 else float(jnp.finfo(dtype).eps)
        np.testing.assert_allclose(y.astype("float32"), expected, unit, 1e-5)


def test_upsampling_keeps_nan_among_its_neighbours():
    function, inputs = declared(lambda g, x: g.upsample(x, 2, method="linear"), {"x": (1, 6, 6, 8)})
    spoilt = {"x": inputs["x"].at[0, 2, 3, 1].set(jnp.nan)}
    expected = np.zeros((1, 12, 12, 8), bool)
    expected[0, 3:7, 5:9, 1] = True
    np.testing.assert_array_equal(jnp.isnan(function(spoilt)), expected)


@pytest.mark.parametrize("kind", ["layer_norm", "rms_norm", "batch_norm", "instance_norm"])
@pytest.mark.parametrize(
    ("shape", "dtype"),
    machine.sampled([([3, 7, 24], "float32"), ([2, 5, 40], "float16")], 2),
    ids=str,
)
def test_norms_at_odd_sizes(kind, shape, dtype):
    function, inputs = declared(lambda g, x: getattr(g, kind)(x), {"x": shape}, dtype)
    axes = {"batch_norm": (0, 1), "instance_norm": 1}.get(kind, 2)
    is_centred = kind != "rms_norm"
    assert_matches(function, lambda p: normalized(p["x"], 1, axes, is_centred) - is_centred, inputs)


SMOOTH = {"tanh": jnp.tanh, "gelu": jax.nn.gelu, "sigmoid": jax.nn.sigmoid, "erf": jax.lax.erf}
SMOOTH |= {"cos": jnp.cos, "softplus": jax.nn.softplus, "negative": jnp.negative}


@pytest.mark.parametrize("seed", machine.sampled(range(16), 8))
def test_random_graphs(seed):
    def program(unary, convolve, mean, x, w, c):
        rng = random.Random(seed)
        values = [x, convolve(x, w)]
        for _ in range(7):
            a, b = values[-1], rng.choice([*values, c, 0.5])
            steps = [
                lambda a=a: unary(rng.choice(list(SMOOTH)), a),
                lambda a=a, b=b: rng.choice([operator.add, operator.sub, operator.mul])(b, a),
                lambda a=a: convolve(a, w),
                lambda a=a: a @ w[1, 1] * 3,
                lambda a=a: a - mean(a, rng.choice([0, (1, 2), 3])),
                lambda a=a: a[:, ::-1].transpose(0, 2, 1, 3),
            ]
            values.append(rng.choices(steps, [3, 3, 1, 1, 1, 1])[0]())
        return values[-1] + rng.choice(values[1:])

    def build(g, **inputs):
        return program(g.node, g.conv, functools.partial(g.mean, keepdims=True), **inputs)

    def reference(inputs):
        mean = functools.partial(jnp.mean, keepdims=True)
        return program(lambda name, x: SMOOTH[name](x), products.conv, mean, **inputs)

    function, inputs = declared(build, IMAGES)
    assert_matches(function, reference, inputs)


def test_operators_and_reductions_mean_what_they_do_in_numpy():
    def expressions(m, x):
        y = m.where(~(x > 0) | (x <= 1) & (x < 2), 2 - x / 3, 1 / (1 + abs(-x)) ** 2 + 2**x)
        return {"y": y[None, 1:, ..., ::-2], "clip": m.clip(x, -np.inf, np.float32(0.5) * x)}

    graph, x = Graph(), np.asarray(normal(0, (3, 5), "float32"))
    tensor = graph.input("x", x.shape, x.dtype)
    expected = {kind: getattr(np, kind)(x, 1) for kind in ("sum", "mean", "max", "min", "prod")}
    expected |= {"amax": abs(x).max(1), "norm1": abs(x).sum(1), "norm2": np.linalg.norm(x, axis=1)}
    assert expected.keys() == _kinds.REDUCTIONS.keys()
    graph.output(**{kind: getattr(graph, kind)(tensor, 1) for kind in expected})
    graph.output(**expressions(graph, tensor), index=graph.index(tensor, -1))
    expected |= expressions(np, x) | {"index": np.indices(x.shape)[1]}
    assert_same(Graph.from_json(graph.to_json()).function()(x), expected, 1e-6)


def layer():
    graph = Graph()
    x, w = graph.input("x", ("batch", 16), "bfloat16"), graph.input("w", (16, 8), "bfloat16")
    graph.output(y=graph.tanh(x @ w / 4, name="hidden"))
    return graph


def test_a_named_size_may_be_any_under_every_transform():
    function, inputs = (
        layer().function(implementation="cudnn"),
        {"x": normal(0, (8, 16)), "w": normal(1, (16, 8))},
    )
    expected = jax.device_get(with_gradients(lambda p: jnp.tanh(p["x"] @ p["w"] / 4), inputs))
    lanes = jax.vmap(lambda x: function(x, w=inputs["w"])["y"])(inputs["x"].reshape(2, 4, 16))
    assert_same(lanes.reshape(8, 8), expected["out"])
    specs = {"x": P("x"), "w": P()}
    with emulated_devices() as devices, jax.set_mesh(make_mesh(devices, (2, 1), AxisType.Auto)):
        placed = jax.device_put(jax.device_get(inputs), specs)
        whole = lambda p: function(**p)["y"]  # noqa: E731
        for run in (whole, jax.shard_map(whole, in_specs=(specs,), out_specs=P("x"))):
            assert_same(jax.jit(functools.partial(with_gradients, run))(placed), expected)


@pytest.mark.parametrize(
    ("act", "error", "words"),
    [
        (lambda g, x, w: w @ w, TypeError, r"node matmul_5 = matmul\(w: bfloat16\[16,8\], w: "),
        (lambda g, x, w: g.conv(x, w, name="c"), ValueError, r"node c = conv.*x must be \[N"),
        (lambda g, x, w: x + np.ones(16), TypeError, "declare an array with graph.input"),
        (lambda g, x, w: x + layer().tensors["x"], ValueError, "x belongs to another graph"),
        (lambda g, x, w: g.relu(x, slope=1), TypeError, "node relu_5.*slope"),
        (lambda g, x, w: g.relu(x, name="w"), ValueError, "named 'w' already"),
        (lambda g, x, w: g.node("sort", x), ValueError, "unknown kind of node 'sort'"),
        (lambda g, x, w: g.input("z", (-1,), "float32"), ValueError, "shape of input 'z'"),
        (lambda g, x, w: g.input("z", (1,), str), ValueError, "dtype of input 'z'"),
        (lambda g, x, w: g.input("z", (1,), ">f4"), ValueError, "dtype of input 'z'"),
        (lambda g, x, w: g.input("z", list("abcdefgh"), "int8"), ValueError, "may name 8 sizes"),
        (lambda g, x, w: x & x, TypeError, "must be booleans"),
        (lambda g, x, w: g.output(y=x), ValueError, "output named 'y' already"),
        (lambda g, x, w: w[16], ValueError, "node slice_5"),
        (lambda g, x, w: bool(x > 0), TypeError, "has no value"),
        (lambda g, x, w: Graph().function(), ValueError, "no output"),
        (lambda g, x, w: g.function()(np.ones((2, 8)), 1), ValueError, r"takes x: .*\(2, 8\)"),
        (lambda g, x, w: g.function()(np.ones((2, 16)), 1), TypeError, "got dtype float32"),
        (lambda g, x, w: g.function()(x=1), TypeError, "missing a required argument: 'w'"),
    ],
)
def test_errors_point_at_their_cause(act, error, words):
    graph = layer()
    with pytest.raises(error, match=words):
        act(graph, graph.tensors["x"], graph.tensors["w"])
    assert graph.outputs.keys() == {"y"}


def test_results_have_the_declared_dtypes_and_full_precision():
    graph = Graph()
    x, factor = graph.input("x", (1, 32, 32, 1), "bfloat16"), graph.input("factor", (), "float32")
    graph.output(y=graph.avg_pool(x, 32) * factor)
    function = copy.deepcopy(graph).function(implementation="xla")
    y = function(jnp.ones(x.shape, x.dtype), 2.001)["y"]
    assert y.dtype == graph.outputs["y"].dtype and y.item() == np.float32(2.001)


def test_drawing():
    dot = layer().to_dot()
    assert dot.count(" -> ") == 5 and '"hidden" -> "output y"' in dot and r'"tanh\nhidden: ' in dot
    if shutil.which("dot"):
        subprocess.run(["dot", "-Tsvg"], input=dot, text=True, check=True, capture_output=True)


def test_format_1_is_read(tmp_path):
    """Never regenerate the stored graph; add a new one."""
    Graph.from_json(STORED).save(tmp_path / "graph.json")
    graph = Graph.load(tmp_path / "graph.json")
    assert json.loads(graph.to_json())["tensors"] == json.loads(STORED)["tensors"]
    x, w, c = (normal(i, shape, "float32") / 4 for i, shape in enumerate(IMAGES.values()))
    y = jnp.maximum(jax.nn.gelu(products.conv(x, w, strides=2) + c), -np.inf)
    y = normalized(pooled(jnp.max, y.repeat(2, 1).repeat(2, 2)), c, 3)[:, 1:].reshape(-1, 16)
    assert_same(graph.function()(x, w, c), {"y": y, "size": jnp.abs(y @ w[0, 0]).max()}, 2**-8)


DAMAGED = {
    "Upgrade cudnn-jax": changed(STORED, "format", to=2),
    "Expecting": STORED[:-20],
    "recursion": "[" * 100_000,
    "can't decode": b'{"\xff\xfe": 1}',
    "larger than 1048576 bytes": STORED + " " * 2**20,
    "more than 2048": changed(STORED, "tensors", to=[{}] * 2049),
    "field twice": STORED.replace('"format": 1', '"format": 1, "format": 1'),
    "must be an object of": changed(STORED, "extra", to=1),
    "the graph has a cycle": changed(STORED, "tensors", 3, "inputs", 0, to="gelu_5"),
    "tensor 4 is neither": changed(STORED, "tensors", 4, "dtype", to="int8"),
    "unknown kind": changed(STORED, "tensors", 4, "kind", to="__import__"),
    "node conv_3.*strides must be": changed(STORED, "tensors", 3, "attributes", "strides", to=0),
    "output y is the unknown": changed(STORED, "outputs", "y", to="z"),
}


@pytest.mark.parametrize("words", DAMAGED)
def test_damage_is_refused_quickly(words):
    start = time.process_time()
    with pytest.raises(ValueError, match=f"(?s)^the graph cannot be loaded: .*{words}"):
        Graph.from_json(DAMAGED[words])
    assert time.process_time() - start < 1


def test_no_single_change_gives_another_error():
    values = [None, True, -1, 0, 3, 2**31, 2**70, 0.5, "", "x", "relu", [], [1], [[0, 2**40]], {}]
    changes = [(path, value) for path in paths(json.loads(STORED)) for value in values]
    accepted = 0
    for path, value in random.Random(0).sample(changes, 250):
        try:
            graph = Graph.from_json(changed(STORED, *path, to=value))
        except ValueError as error:
            assert str(error).startswith("the graph cannot be loaded: ")
        else:
            accepted += Graph.from_json(graph.to_json()).to_json() == graph.to_json()
    assert 0 < accepted < 100


def test_what_can_be_declared_can_be_loaded(monkeypatch):
    monkeypatch.setattr(_formats, "MAX_TENSORS", 6)
    graph = layer()
    graph.relu(graph.tensors["x"])
    assert len(Graph.from_json(graph.to_json()).tensors) == 6
    with pytest.raises(ValueError, match="at most 6"):
        graph.relu(graph.tensors["x"])
