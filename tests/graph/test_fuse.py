import functools
import math
import random
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import cudnn_jax
from cudnn_jax.graph import fuse
from tests.support import machine, products
from tests.support.compare import assert_same, normal, wide
from tests.support.products import assert_matches, kinds, with_gradients
from tests.support.transforms import (
    assert_choices_do_not_mix,
    collectives,
    emulated_devices,
    make_mesh,
)

on_cudnn = functools.partial(fuse, implementation="cudnn")


@pytest.fixture(autouse=True)
def _as_users_write(h100):
    with jax.numpy_rank_promotion("allow"):
        yield


def arrays(dtype="bfloat16", **shapes):
    """Those whose names begin with w are scaled as weights."""
    return {
        name: normal(seed, shape, dtype) / math.prod(shape[:-1] * (name[0] == "w")) ** 0.5
        for seed, (name, shape) in enumerate(shapes.items())
    }


def mlp(p):
    return jax.nn.gelu(p["x"] @ p["w1"] + p["b"]) @ p["w2"] + p["x"]


MLP = {"x": (4, 8, 16), "w1": (16, 32), "b": (32,), "w2": (32, 16)}
NHWC = ("NHWC", "HWIO", "NHWC")


def block(p):
    y = jax.lax.conv_general_dilated(p["x"], p["w"], (2, 2), "SAME", dimension_numbers=NHWC)
    y = jax.nn.silu(y + p["b"])
    return jax.lax.reduce_window(y, 0.0, jax.lax.add, (1, 2, 2, 1), (1, 2, 2, 1), "VALID") / 4


def channels_first(p):
    options = {"dimension_numbers": ("CNHW", "HWIO", "NCHW"), "feature_group_count": 2}
    y = jax.lax.conv_general_dilated(p["x"], p["w"], (1, 2), "SAME", **options)
    return jnp.tanh(y + p["b"][:, None, None])


def attention(p):
    logits = jnp.einsum("bthd,bshd->bhts", p["q"], p["k"]) / 4
    logits = jnp.where(jnp.tri(16, dtype=bool), logits, -1e4)
    return jnp.einsum("bhts,bshd->bthd", jax.nn.softmax(logits), p["k"])


def crossed(p):
    a, b = p["x"] @ p["w1"], p["x"] @ p["w2"]
    return (a * jnp.tanh(b)) @ (b * jnp.tanh(a)).T / 8


def scanned(p):
    def layer(x, w):
        return jax.lax.cond(w[0, 0] > 0, jnp.tanh, lambda y: y @ w, x @ w), None

    return jax.lax.scan(jax.checkpoint(layer), p["x"], p["w"] * 2)[0]


FUNCTIONS = {
    mlp: MLP,
    block: {"x": (2, 12, 12, 8), "w": (3, 3, 8, 16), "b": (16,)},
    channels_first: {"x": (16, 2, 6, 6), "w": (3, 3, 8, 16), "b": (16,)},
    attention: {"q": (2, 16, 2, 16), "k": (2, 16, 2, 16)},
    crossed: {"x": (24, 16), "w1": (16, 8), "w2": (16, 8)},
    scanned: {"x": (8, 16), "w": (3, 16, 16)},
}


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__name__)
def test_matches(function):
    inputs = arrays(**FUNCTIONS[function])
    assert_matches(on_cudnn(function), function, inputs)
    lowered = jax.jit(functools.partial(with_gradients, on_cudnn(function))).trace(inputs)
    assert not re.search("dot_general|conv_general", str(lowered.jaxpr))


UNARY = [
    *(jnp.tanh, jax.nn.gelu, jax.nn.silu, jax.nn.softplus, jax.nn.elu, jnp.sin, jnp.negative),
    lambda x: 1 / (2 + x * x),
    lambda x: jnp.where(x > 0, x * x, 0) / 2,
    lambda x: jnp.log1p(x**2),
    lambda x: x - x.mean(-1, keepdims=True),
    lambda x: x * jax.lax.rsqrt(jnp.square(x).mean(0) + 1),
    lambda x: x.astype("float32").cumsum(-1).astype(x.dtype) / 4,
    lambda x: x.T,
    lambda x: x[::-1],
]
BINARY = [jnp.add, jnp.subtract, jnp.multiply, lambda a, b: a @ b / 5, lambda a, b: a.T @ b / 5]
BINARY += [lambda a, b: a @ b.T / 5, lambda a, b: b[0] - a, lambda a, b: a / (2 + b[:, :1] ** 2)]


@pytest.mark.parametrize("seed", machine.sampled(range(24), 8))
def test_random_functions(seed):
    def function(inputs):
        rng, values = random.Random(seed), list(inputs.values())
        values.append(values[0] @ values[1] / 5)
        for _ in range(8):
            a, b = values[-rng.choice([1, 1, 2])], rng.choice(values)
            values.append(rng.choice(UNARY)(a) if rng.random() < 0.5 else rng.choice(BINARY)(a, b))
        return jnp.stack([values[-1], values[-2], rng.choice(values[3:])])

    assert_matches(on_cudnn(function), function, arrays(a=(24, 24), b=(24, 24), c=(24, 24)))


@pytest.mark.parametrize("name", ["conv", "matmul"])
def test_an_epilogue_that_forks_at_the_product(name):
    x, w, product = ANCHORS[name]
    inputs = arrays(x=x, w=w)

    def function(p):
        y = product(p["x"], p["w"])
        return y * y + y * 0.5

    assert_same(on_cudnn(function)(inputs), function(inputs))


def test_a_training_step_writes_only_what_it_must():
    inputs = arrays(**MLP)
    choices = cudnn_jax.explain(functools.partial(with_gradients, on_cudnn(mlp)), inputs)
    assert len(choices) == 6 and {choice.op for choice in choices} == {"fused_matmul_forward"}
    assert len(choices[0].results) == 2, "GELU's argument, and its value"
    (through_gelu,) = (choice for choice in choices[2:] if "tanh" in choice.work)
    assert list(through_gelu.operands) == ["a", "b", "side0"] and "work: matmul" in str(
        through_gelu
    )
    assert kinds(on_cudnn(mlp), inputs) == [["matmul", "add", "gelu"], ["matmul", "add"]]


ELEMENTWISE = {
    "max": lambda x: jnp.maximum(x, 1),
    "min": lambda x: jnp.minimum(x, -x),
    "clip": lambda x: jax.lax.clamp(-1.0, x, 2.0),
    "sign": jnp.sign,
    "reciprocal": lambda x: 1 / x + 3 / x,
    "where": lambda x: jnp.where((x > 1) | ~(x >= -2), 5, jnp.log(x)),
    "unequal": lambda x: (x != x) * 2.0 + (x == 1),
    "floor": lambda x: jnp.floor(x) - jnp.ceil(x / 3),
    "power": lambda x: x**3 + 2.0**x + jnp.abs(x) ** 0.5,
    "negative power": lambda x: jax.lax.pow(x, 3.0),
    "remainder": lambda x: jax.lax.rem(x, 2.0),
    "small": lambda x: jnp.expm1(x) + jnp.log1p(x),
    "trigonometry": lambda x: jnp.sin(x) + jnp.cos(x) * jnp.tan(x),
    "roots": lambda x: jnp.sqrt(x) + jax.lax.rsqrt(x) + jax.lax.erf(x),
}


@pytest.mark.parametrize("name", machine.sampled(ELEMENTWISE, 3))
def test_special_values_in_an_epilogue(name):
    values = [0, 1e-6, 0.3, 1, 2.5, 7, np.inf, np.nan]
    bias, zeros = jnp.array(values + [-x for x in values]), jnp.zeros((16, 16))
    function = on_cudnn(lambda bias: ELEMENTWISE[name](zeros @ zeros + bias))
    np.testing.assert_allclose(function(bias)[0], ELEMENTWISE[name](0 + bias), 1e-4, 5e-7)
    assert len(kinds(function, bias)[0]) > 2


@pytest.mark.parametrize("axis", [0, 1, None])
@pytest.mark.parametrize("mode", ["sum", "prod", "max", "min"])
def test_reductions(mode, axis):
    x, w = (each.astype("float32") for each in arrays(x=(200, 16), w=(16, 136)).values())
    # The rest of a last tile must not count, and a product must stay in range.
    offset = {"sum": 0, "prod": 0.99, "max": -9, "min": 9}[mode]
    scale = 0.01 if mode == "prod" else 1

    def function(x):
        return getattr(jnp, mode)(jnp.exp(x @ w / 4) * scale + offset, axis)

    machine.fill_free_memory_with_nan()
    with cudnn_jax.config(allow_nondeterministic=True):
        fused = jax.jit(on_cudnn(function))
        assert_same([fused(x), fused(-x)], [function(x), function(-x)], 2**-7)
        spoilt = x.at[3, 3].set(jnp.nan)
        np.testing.assert_array_equal(
            jnp.isnan(fused(spoilt)), np.isnan(wide(spoilt @ w).sum(axis))
        )
        assert "reduce" in kinds(fused, x)[0]
    assert ("reduce" in kinds(on_cudnn(function), x)[0]) == (mode in ("max", "min"))


ANCHORS = {
    "conv": ((3, 10, 12, 32), (3, 3, 32, 32), products.conv),
    "transpose": (
        (3, 5, 6, 32),
        (3, 3, 32, 32),
        functools.partial(products.conv_transpose, strides=2),
    ),
    "matmul": ((3, 40, 32), (3, 32, 48), jnp.matmul),
    "pool": (
        (3, 10, 12, 32),
        (1,),
        lambda x, _: jax.lax.reduce_window(x, 0.0, jax.lax.add, (1, 2, 2, 1), (1, 1, 1, 1), "SAME"),
    ),
}
PATTERNS = [
    *(
        (name, pattern)
        for name in ("conv", "transpose", "pool")
        for pattern in ("n..k", "nhw.", ".h.k", "...k")
    ),
    *(("matmul", pattern) for pattern in ("b..", ".m.", "bm.", ".mn", "b.n")),
]


@pytest.mark.parametrize(("name", "pattern"), machine.sampled(PATTERNS, 8))
def test_every_way_to_broadcast_and_to_reduce(name, pattern):
    *shapes, product = ANCHORS[name]
    x, w = arrays(x=shapes[0], w=shapes[1]).values()
    shape, axes = (
        jax.eval_shape(product, x, w).shape,
        [i for i, c in enumerate(pattern) if c == "."],
    )
    side = normal(5, [1 if axis in axes else size for axis, size in enumerate(shape)])

    def function(x, w, side):
        y = jnp.tanh(product(x, w) / 4 + side)
        return y, y.max(axes)

    with cudnn_jax.config(reproducible=True):
        assert_same(jax.jit(on_cudnn(function))(x, w, side), jax.jit(function)(x, w, side))
        (choice,) = cudnn_jax.explain(on_cudnn(function), x, w, side)
    if name != "matmul":  # cuDNN reads no other shapes rightly.
        rows = {t.dims[:1] + t.dims[2:] for t in choice.steps[0].operands if t.name == "side0"}
        assert rows <= {(1, 1, 1), shape[:3]}


def test_pytrees_static_arguments_and_closures():
    p = arrays(**MLP)

    def loss(transform, w1):
        @transform
        def layer(inputs, mode, *, repeats):
            y = getattr(jnp, mode)(inputs["x"] @ w1 + p["b"]) * repeats
            return {"y": y, "best": y.argmax(), "unused": jnp.sqrt(y * 0)}

        return layer({"x": p["x"]}, "tanh", repeats=2)["y"].astype("float32").sum()

    actual, expected = (
        jax.grad(functools.partial(loss, t))(p["w1"]) for t in (on_cudnn, lambda f: f)
    )
    assert_same(actual, expected)


def test_custom_rules_hold_in_first_and_second_derivatives():
    @jax.custom_jvp
    def rounded(x):
        return jnp.floor(x / 64)

    rounded.defjvps(lambda tangent, *_: tangent)
    x, w = arrays("float32", x=(8, 16), w=(16, 16)).values()

    def derivatives(transform):
        first = jax.grad(transform(lambda x: jnp.sin(rounded(x @ w + 32) + 1).sum()))
        return first(x), jax.grad(lambda x: jnp.square(first(x)).sum())(x)

    assert_same(derivatives(on_cudnn), derivatives(lambda f: f))


def test_ops_keys_and_effects_inside():
    heard, p = [], arrays(x=(2, 16, 16), w=(16, 32))

    def function(key, p):
        q = (p["x"] @ p["w"]).reshape(2, 16, 2, 16)
        jax.debug.callback(lambda: heard.append(1))
        out = cudnn_jax.ops.sdpa_forward_jax(q, q, q).reshape(2, 16, 32) @ p["w"].T
        return jnp.where(jax.random.bernoulli(key, 0.5, out.shape), out, 0)

    actual, expected = (
        jax.jit(lambda key, p, f=f: with_gradients(functools.partial(f, key), p))(
            jax.random.key(0), p
        )
        for f in (on_cudnn(function), function)
    )
    assert_same(actual, expected)
    assert len(heard) == 2


def test_roundings_and_types_are_those_of_the_plain_function():
    def function(x, w):
        wide, narrow = x.astype("float32") @ w.astype("float32"), x @ w
        z = jnp.tanh(narrow)
        is_largest = (x @ w.T) * (z == z.max(1, keepdims=True))
        weak = jnp.where(x @ w > 0, 1.0, 0.0)
        return (
            (wide * 1e6).astype("float16") / 1e4,
            narrow,
            narrow.astype("float32").max(1),
            is_largest,
            weak,
        )

    x, w = arrays(x=(16, 16), w=(16, 16)).values()
    overflown, narrow, largest, is_largest, weak = on_cudnn(function)(x, w)
    assert jnp.isinf(overflown).any() and (narrow.max(1) == largest).all()
    assert is_largest.any(1).all() and (weak * x).dtype == jnp.bfloat16


def test_state_is_never_lost():
    nnx = pytest.importorskip("flax.nnx")
    model = nnx.Sequential(
        nnx.Linear(8, 8, rngs=(rngs := nnx.Rngs(0))), nnx.Dropout(0.5, rngs=rngs)
    )
    x, run = normal(0, (4, 8), "float32"), on_cudnn(lambda model, x: model(x))
    with pytest.raises(ValueError, match="may not change its arguments"):
        run(model, x)
    model.eval()
    assert_same(run(model, x), model(x))

    def with_a_ref(x):
        total = jax.new_ref(x @ x.T)
        total[...] += 1
        return jnp.sin(total[...]).sum()

    assert_same(jax.grad(fuse(with_a_ref))(x), jax.grad(with_a_ref)(x))


def test_vmap():
    p = arrays(**MLP)
    for name in ("x", "w1"):
        lanes, axes = p | {name: jnp.stack([p[name], -p[name]])}, dict.fromkeys(p) | {name: 0}
        actual, expected = (
            jax.jit(functools.partial(with_gradients, jax.vmap(f, (axes,))))(lanes)
            for f in (on_cudnn(mlp), mlp)
        )
        assert_same(actual, expected)


@pytest.mark.parametrize("kind", ["shard_map", AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize("function", [mlp, block], ids=lambda function: function.__name__)
def test_a_sharded_batch_is_never_gathered(function, kind):
    with emulated_devices() as devices:
        p = arrays(**FUNCTIONS[function])

        def step(function, p):
            return jax.grad(lambda p: jnp.sin(function(p).astype("float32")).sum())(p)

        expected, fused = step(function, p), on_cudnn(function)
        specs = {name: P("x") if name == "x" else P() for name in p}
        with jax.set_mesh(
            make_mesh(devices, (2, 1), AxisType.Auto if kind == "shard_map" else kind)
        ):
            if kind == "shard_map":
                fused = jax.shard_map(fused, in_specs=(specs,), out_specs=P("x"))
            placed, run = jax.device_put(p, specs), functools.partial(step, fused)
            assert_same(jax.jit(run)(placed), expected)
            assert collectives(run, placed) == {"all-reduce"}
            for choice in cudnn_jax.explain(run, placed):
                assert choice.implementation == "cudnn"
                assert choice.operands["a"].shape[0] == len(p["x"]) // 2


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_a_sharded_sum_comes_before_the_epilogue(axis_type):
    with emulated_devices() as devices:
        x, w = arrays(x=(8, 32), w=(32, 16)).values()
        expected = jnp.tanh(x @ w + 1)
        with jax.set_mesh(make_mesh(devices, (2, 1), axis_type)):
            placed = jax.device_put((x, w), (P(None, "x"), P("x")))
            spec = P() if axis_type == AxisType.Explicit else None
            fused = on_cudnn(lambda x, w: jnp.tanh(jnp.dot(x, w, out_sharding=spec) + 1))
            assert_same(jax.jit(fused)(*placed), expected)


def test_what_cudnn_cannot_take_stays_with_xla_unless_it_is_named():
    x = jnp.arange(12).reshape(3, 4)
    np.testing.assert_array_equal(fuse(lambda x: x @ x.T)(x), x @ x.T)
    with pytest.raises(cudnn_jax.UnsupportedError, match="int32"):
        on_cudnn(lambda x: x @ x.T)(x)


def test_on_a_cpu_it_is_the_function_itself():
    with (
        jax.default_device(jax.devices("cpu")[0]),
        cudnn_jax._primitive.config.override(emulate=False),
    ):
        p = arrays("float32", **MLP)
        assert_same(with_gradients(fuse(mlp), p), with_gradients(mlp, p), 1e-6)
        assert jax.jvp(fuse(mlp, implementation="xla"), (p,), (p,))[1].any()


def test_export_with_a_symbolic_batch():
    p = arrays(**MLP)
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 8, 16"), jnp.bfloat16)
    exported = jax.export.export(jax.jit(lambda x: fuse(mlp)(p | {"x": x})))(x)
    assert_same(wide(exported.call(p["x"][:3])), wide(mlp(p)[:3]))


def test_gradients_of_different_inputs_in_turn():
    def plain(x):
        return jnp.tanh(x["a"] @ x["w"]) * x["z"]

    inputs = arrays(a=(16, 16), w=(16, 16), z=(16, 16))
    expected = jax.grad(lambda x: jnp.sin(plain(x).astype(jnp.float32)).sum())(inputs)
    assert_choices_do_not_mix(on_cudnn(plain), expected, inputs)


@pytest.mark.parametrize("axes", [(0, 0), (0, 1), (0, None), (None, 1)])
def test_one_mapped_function_is_differentiated_by_each_argument(axes):
    def plain(x, w):
        return jnp.tanh(x @ w / 4)

    def gradient(function):
        mapped = jax.vmap(function, axes)

        def loss(x):
            moving = [x[0] if axis is None else x for axis in axes]
            fixed = jax.lax.stop_gradient(moving)
            return jnp.sin(mapped(moving[0], fixed[1]) - 2 * mapped(fixed[0], moving[1])).sum()

        return jax.grad(loss)(normal(0, (8, 8, 8), "float32"))

    assert_same(gradient(on_cudnn(plain)), gradient(plain))


def on_the_host(z):
    return jax.pure_callback(np.sin, jax.ShapeDtypeStruct(z.shape, z.dtype), z)


def halved(z):
    return jax.lax.while_loop(lambda z: jnp.abs(z).max() > 0.5, lambda z: z / 2, z)


def scanned(z):
    return jax.lax.scan(lambda total, row: (total + row, total * row), z[0], z)[1]


@pytest.mark.parametrize(
    "other",
    [
        lambda y, z: y * halved(z),
        lambda y, z: y * on_the_host(z),
        lambda y, z: y + jnp.sqrt(z - z),
        lambda y, z: scanned(jnp.concatenate([y, z])),
        lambda y, z: jax.lax.cond(z[0, 0] > 0, jnp.multiply, jnp.subtract, y, z),
        lambda y, z: cudnn_jax.ops.rms_norm_forward_jax(y, z[0]),
    ],
    ids=["no transpose", "no derivative", "an infinite one", "scan", "cond", "custom_vjp"],
)
def test_an_operand_that_is_not_differentiated_may_feed_anything(other):
    def plain(a, w, z):
        return other(a @ w, z)

    a, *fixed = arrays("float32", a=(16, 16), w=(16, 16), z=(16, 16)).values()
    actual, expected = (
        jax.value_and_grad(lambda a, f=f: jnp.square(f(a, *fixed)).sum())
        for f in (on_cudnn(plain), plain)
    )
    assert_same([actual(a), jax.jit(actual)(a)], [expected(a)] * 2)


def test_a_derivative_that_is_needed_and_missing_is_an_error():
    fused = on_cudnn(lambda a: on_the_host(a @ a).sum())
    with pytest.raises(ValueError, match="callbacks do not support JVP"):
        jax.grad(fused)(jnp.ones((8, 8)))


def test_nothing_is_stored_or_computed_for_a_gradient_that_nobody_wants():
    a, w, z = arrays(a=(16, 16), w=(16, 16), z=(16, 16)).values()
    fused = on_cudnn(lambda a, w, z: (a @ w) * z)
    choices = cudnn_jax.explain(jax.value_and_grad(lambda a: fused(a, w, z)[0, 0]), a)
    assert [len(choice.results) for choice in choices] == [1, 1]
