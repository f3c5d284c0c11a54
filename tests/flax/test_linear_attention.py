import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from cudnn_jax.flax import nnx
from tests.support.compare import assert_same, normal
from tests.support.delta_rule import AS_IN_MODELS, GATED, KIMI, Case
from tests.support.transforms import make_mesh

LAYERS = {KIMI: nnx.KimiDeltaAttention, GATED: nnx.GatedDeltaNet}
X = normal(0, (2, 9, 16), "float32")


def make(name, **options):
    sizes = {"num_key_heads": 1, "value_head_dim": 12}
    return LAYERS[name](2, 16, **sizes | options, rngs=nnx.Rngs(0))


def written_out(name, weights, x):
    """From the parameters, by the names that checkpoints have."""

    def projected(w):
        factors = [w["layers"][i] for i in (0, 1)] if "layers" in w else [w]
        return x @ jnp.linalg.multi_dot([jnp.eye(16), *(each["kernel"] for each in factors)])

    def convolved(w, heads):
        y = jnp.pad(projected(w["projection"]), ((0, 0), (3, 0), (0, 0)))
        y = sum(y[:, i : i + 9] * w["kernel"][i][None, None] for i in range(4))
        return jax.nn.silu(y).reshape(2, 9, heads, -1)

    inputs = {n: convolved(weights[n], 2 if n == "value" else 1) for n in ("query", "key", "value")}
    inputs |= {n: weights[n] for n in ("a_log", "dt_bias")} | {"beta": projected(weights["beta"])}
    inputs["gate"] = projected(weights["gate"]).reshape(2, 9, *weights["dt_bias"].shape)
    out = Case(name, 9, 2, (1, 1, 2), (8, 12), options=AS_IN_MODELS).expected(inputs)
    out *= jax.lax.rsqrt((out * out).mean(-1, keepdims=True) + 1e-6)
    activation = jax.nn.sigmoid if name == KIMI else jax.nn.silu
    out = (out * weights["norm_scale"][None, None, None]).reshape(2, 9, 24)
    return out * activation(projected(weights["out_gate"])) @ weights["out"]["kernel"]


@pytest.mark.parametrize("name", LAYERS)
def test_the_layer_and_its_gradients_are_as_written_out(name):
    graph, state = nnx.split(make(name, implementation="triton"))
    weights = nnx.to_pure_dict(state)

    def both(function):
        out, pull_back = jax.vjp(function, weights)
        return out, pull_back(X)

    def ours(weights):
        return nnx.merge(graph, weights)(X)

    expected = jax.jit(lambda: both(lambda w: written_out(name, w, X)))()
    assert_same(jax.jit(lambda: both(ours))(), expected)


@pytest.mark.parametrize(("name", "dtype"), [(KIMI, "float16"), (GATED, None)])
def test_decoding_gives_what_the_whole_sequence_does(name, dtype):
    layer = make(name, dtype=dtype, implementation="triton")
    expected, call = nnx.jit(lambda layer: layer(X))(layer), nnx.jit(lambda layer, x: layer(x))
    decoder = nnx.view(layer, decode=True, batch_size=2)
    parts = [call(decoder, X[:, a:b]) for a, b in ((0, 3), (3, 4), (4, 5), (5, 8), (8, 9))]
    assert_same(jnp.concatenate(parts, 1), expected, 2**-8)
    assert layer.state is None and decoder.state.dtype == jnp.float32


def test_stacked_layers_decode_in_a_loop_on_an_explicit_mesh():
    @nnx.scan(in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
    def through(x, layer):
        return x + layer(x)

    @nnx.scan(in_axes=(nnx.Carry, 1), out_axes=(nnx.Carry, 1))
    def generate(layers, token):
        return layers, through(token[:, None], layers)[:, 0]

    @nnx.vmap
    def stacked(key):
        options = {"param_dtype": jnp.bfloat16, "implementation": "xla"}
        return nnx.GatedDeltaNet(2, 16, **options, rngs=nnx.Rngs(key))

    with jax.default_device(jax.devices("cpu")[0]):
        graph, weights = nnx.split(nnx.jit(stacked)(jax.random.split(jax.random.key(0), 3)))
        expected = through(np.asarray(X), nnx.merge(graph, weights))
        with jax.set_mesh(make_mesh(jax.devices("cpu"), (2, 1), AxisType.Explicit)):
            layers = nnx.merge(graph, jax.device_put(weights, P()))
            decoder = nnx.view(layers, decode=True, batch_size=2, batch_axes="x")
            _, out = generate(decoder, jax.device_put(np.asarray(X), P("x")))
            assert_same(out, expected, 1e-4)


def test_packed_and_padded_sequences_do_not_meet():
    layer = make(GATED)
    call = nnx.jit(
        lambda layer, x, ids=None, decode=False: layer(x, segment_ids=ids, decode=decode),
        static_argnums=3,
    )
    whole = call(layer, X)
    packed = call(layer, jnp.tile(X, (1, 2, 1)), np.repeat([[4, 2]] * 2, 9, 1))
    assert_same(packed, jnp.tile(whole, (1, 2, 1)), 2**-7)

    layer.init_cache(X.shape)
    call(layer, X, np.where(np.arange(9) < np.array([[3], [8]]), 0, -1), True)
    following = np.arange(2)[:, None], np.array([[3], [8]])
    assert_same(call(layer, X[following], None, True), whole[following], 2**-7)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_the_batch_may_be_sharded_on_emulated_devices(axis_type):
    with jax.default_device(jax.devices("cpu")[0]):
        graph, weights = nnx.split(make(GATED))
        gradient = jax.jit(jax.grad(lambda w, x: jnp.sin(nnx.merge(graph, w)(x)).sum()))
        expected = gradient(weights, np.asarray(X))
        with jax.set_mesh(make_mesh(jax.devices("cpu"), (2, 1), axis_type)):
            placed = jax.device_put(weights, P()), jax.device_put(np.asarray(X), P("x"))
            assert_same(gradient(*placed), expected, 1e-4)


def test_errors_name_the_argument():
    for options, words in (
        ({"num_key_heads": 3}, "num_key_heads must divide"),
        ({"conv_width": 0}, "conv_width must be"),
        ({"decode": None}, "decode must be"),
    ):
        with pytest.raises((ValueError, TypeError), match=words):
            make(GATED, **options)
    with pytest.raises(ValueError, match="head_dim must be given"):
        nnx.GatedDeltaNet(3, 16, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=r"inputs must be \[batch, length, 16\]"):
        make(GATED)(X[0])
    with pytest.raises(ValueError, match="decode needs init_cache"):
        make(GATED)(X, decode=True)
