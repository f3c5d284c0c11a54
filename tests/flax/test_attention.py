"""Our functions as `attention_fn`, and our layers, against Flax's own in float32."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import cudnn_jax
import cudnn_jax.flax
from tests.support import machine
from tests.support.compare import assert_same, normal, wide
from tests.support.layers import OURS, assert_like_flaxs, both_apis, build, step, trained
from tests.support.transforms import emulated_devices, make_mesh


def on_cudnn(api, **options):
    return functools.partial(OURS[api].dot_product_attention, implementation="cudnn", **options)


def with_gradients(function, *inputs):
    out, pull_back = jax.vjp(function, *inputs)
    return out, pull_back(normal(9, out.shape).astype(out.dtype))


@both_apis
@pytest.mark.parametrize("batch", machine.sampled([[3, 2], [], [2]], 3), ids=str)
def test_float_mask_and_bias_with_any_batch(api, batch):
    shapes = [(*batch, 4, 6, 7), (*batch, 5, 6, 7), (*batch, 5, 6, 7), (6, 4, 5)]
    inputs = [normal(seed, shape) for seed, shape in enumerate(shapes)]
    mask = nn.make_attention_mask(
        np.ones((*batch, 4)), np.broadcast_to([1, 0, 1, 1, 0], (*batch, 5))
    )
    assert mask.dtype == jnp.float32

    def flax(q, k, v, bias):
        return nn.dot_product_attention(q, k, v, bias[(None,) * len(batch)], mask, dtype="float32")

    actual = jax.jit(functools.partial(with_gradients, on_cudnn(api, mask=mask)))(*inputs)
    assert_same(actual, with_gradients(flax, *inputs))


@both_apis
@pytest.mark.parametrize("sharded", ["query", "mask"])
def test_two_batch_dimensions_on_an_explicit_mesh(api, sharded):
    with emulated_devices() as devices:
        arrays = {n: normal(i, (2, 4, 8, 4, 8)) for i, n in enumerate(("query", "key", "value"))}
        arrays["mask"] = nn.make_causal_mask(jnp.ones((2, 4, 8)))
        expected = nn.dot_product_attention(**arrays, dtype="float32")
        with jax.set_mesh(make_mesh(devices, (2, 2), jax.sharding.AxisType.Explicit)):
            arrays[sharded] = jax.device_put(arrays[sharded], jax.P("x"))
            assert_same(jax.jit(on_cudnn(api))(**arrays), expected)


def test_grouped_heads():
    inputs = normal(0, (2, 4, 6, 7)), normal(1, (2, 5, 3, 7)), normal(2, (2, 5, 3, 7))
    flax = functools.partial(nnx.dot_product_attention, dtype="float32")
    assert_same(with_gradients(on_cudnn(nnx), *inputs), with_gradients(flax, *inputs))


def linen_layer(attention_fn, dtype, **options):
    return nn.MultiHeadDotProductAttention(2, attention_fn=attention_fn, dtype=dtype, **options)


def nnx_layer(attention_fn, dtype, **options):
    options = {"num_kv_heads": 2, "rngs": nnx.Rngs(0)} | options
    return nnx.MultiHeadAttention(4, 32, attention_fn=attention_fn, dtype=dtype, **options)


@pytest.fixture
def tokens():
    return normal(0, (2, 6, 32))


def test_linen_layer_with_a_mask_and_with_its_decode_cache(tokens):
    mask = nn.make_causal_mask(tokens[..., 0])
    flax = linen_layer(nn.dot_product_attention, "float32")
    weights = flax.init(jax.random.key(0), tokens)
    expected = flax.apply(weights, tokens, mask=mask)
    assert_same(linen_layer(on_cudnn(nn), "bfloat16").apply(weights, tokens, mask=mask), expected)
    causal = linen_layer(on_cudnn(nn, is_causal=True), "bfloat16")
    assert_same(causal.apply(weights, tokens), expected)

    decoder = linen_layer(on_cudnn(nn), "bfloat16", decode=True)
    cache = {"cache": decoder.init(jax.random.key(0), tokens)["cache"]}
    for i in range(6):
        out, cache = decoder.apply(weights | cache, tokens[:, i : i + 1], mutable=["cache"])
        assert_same(out[:, 0], expected[:, i])


def test_nnx_layer_with_a_mask_and_with_its_decode_cache(tokens):
    mask = nnx.make_causal_mask(tokens[..., 0])
    expected = nnx_layer(nnx.dot_product_attention, "float32")(tokens, mask=mask, decode=False)
    layer = nnx_layer(on_cudnn(nnx), "bfloat16")
    assert_same(layer(tokens, mask=mask, decode=False), expected)

    layer.init_cache(tokens.shape, jnp.bfloat16)
    for i in range(6):
        assert_same(layer(tokens[:, i : i + 1], decode=True)[:, 0], expected[:, i])


@both_apis
@pytest.mark.parametrize("batch", [pytest.param((), marks=pytest.mark.thorough), (3, 2)], ids=str)
def test_dropout_that_heads_share_has_flaxs_own_bits(api, batch):
    inputs = [normal(seed, (*batch, 8, 2, 8)) for seed in range(3)]
    options = {"dropout_rate": 0.25, "dropout_rng": jax.random.key(0)}
    mask = np.tri(8).reshape(*[1] * len(batch), 1, 8, 8)
    expected = with_gradients(
        functools.partial(api.dot_product_attention, mask=mask, dtype="float32", **options), *inputs
    )
    for hiding in ({"mask": mask}, {"is_causal": True}):
        actual = jax.jit(functools.partial(with_gradients, on_cudnn(api, **options, **hiding)))(
            *inputs
        )
        assert_same(actual, expected, 2**-5)


@both_apis
def test_dropout_for_each_head_equals_flaxs_in_distribution(api):
    shapes = [(4, 6, 7), (5, 6, 7), (5, 6, 7)]
    inputs = [
        jnp.broadcast_to(normal(i, shape), (2, 2000, *shape)) for i, shape in enumerate(shapes)
    ]
    options = {"dropout_rate": 0.25, "dropout_rng": jax.random.key(0), "broadcast_dropout": False}
    actual, expected = (
        wide(f(*inputs, **options)) for f in (on_cudnn(api), api.dot_product_attention)
    )
    assert (actual[0] != actual[1]).any()
    for moment in (np.mean, np.std):
        assert_same(moment(actual, (0, 1)), moment(expected, (0, 1)), 0.03)
    assert_same(
        on_cudnn(api)(*inputs, **options, deterministic=True), api.dot_product_attention(*inputs)
    )
    with pytest.raises(TypeError, match=r"^dropout_rng must"):
        on_cudnn(api)(*inputs, dropout_rate=0.25)


def test_sown_weights_are_not_lost(tokens):
    layer = linen_layer(cudnn_jax.flax.linen.dot_product_attention, "bfloat16")
    weights = layer.init(jax.random.key(0), tokens)
    with pytest.warns(cudnn_jax.FallbackWarning, match="sow_weights"):
        _, state = layer.apply(weights, tokens, sow_weights=True, mutable=["intermediates"])
    assert state["intermediates"]["attention_weights"][0].shape == (2, 2, 6, 6)
    sow = functools.partial(layer.apply, weights, sow_weights=True, mutable=["intermediates"])
    with pytest.warns(cudnn_jax.FallbackWarning):
        assert "not cudnn: it does not support sow_weights" in str(cudnn_jax.explain(sow, tokens))
    with cudnn_jax.config(implementation="cudnn"), pytest.raises(cudnn_jax.UnsupportedError):
        sow(tokens)


@pytest.mark.parametrize(
    ("api", "options"),
    machine.sampled(
        [
            (nn, {"qkv_features": 16, "out_features": 8}),
            (nnx, {"normalize_qk": True}),
            (nnx, {"num_kv_heads": 1, "in_kv_features": 32}),
            (nn, {"dropout_rate": 0.25, "deterministic": True}),
        ],
        2,
    ),
    ids=lambda x: getattr(x, "__name__", None) or ",".join(x),
)
def test_our_layer(api, options, tokens):
    # A key's bias has no gradient but rounding.
    options |= {"use_bias": False, "dtype": "bfloat16", "call": {"mask": np.tri(6)[None, None]}}
    with cudnn_jax.config(implementation="cudnn"):
        assert_like_flaxs(api, "sdpa", "MultiHeadAttention", tokens, 2, **options)


@both_apis
def test_projections_keep_their_biases_and_the_users_hooks(api, tokens):
    def run(module, **options):
        options |= {"attention_fn": api.dot_product_attention}
        layer = build(module, "MultiHeadAttention", tokens, 2, **options)
        with jax.default_matmul_precision("highest"):
            traced = jax.jit(functools.partial(step, layer.apply))
            operands = trained(layer.params), layer.state, tokens
            text = str(traced.trace(*operands).jaxpr)
            flat = np.concatenate([*map(np.ravel, jax.tree.leaves(traced(*operands)))])
        return flat, text.count("optimization_barrier")

    def doubled(*arguments, **options):
        return 2 * jax.lax.dot_general(*arguments, **options)

    for options, barriers in (({}, 3), ({"qkv_dot_general": doubled}, 0)):
        actual, found = run(OURS[api], **options)
        assert found == barriers
        assert_same(actual, run(api, **options)[0], 1e-4)
    with cudnn_jax.config(implementation="xla"):
        assert run(OURS[api])[1] == 0


REDUCED = pytest.param(
    jax.P(reduced={"x"}),
    marks=pytest.mark.xfail(
        jax.__version_info__ < (0, 11),
        reason="JAX 0.10 cannot reshape a reduced array",
        raises=ValueError,
    ),
)


@pytest.mark.parametrize("spec", [REDUCED, jax.P(None, None, "y")], ids=str)
def test_projections_keep_flaxs_types_on_an_explicit_mesh(spec, tokens):
    def types(module):
        queries = []

        def attention_fn(query, key, value, mask):
            queries.append(jax.typeof(query))
            return value

        options = {"use_bias": False, "attention_fn": attention_fn}
        layer = build(module, "MultiHeadAttention", tokens, 2, **options)
        with jax.set_mesh(make_mesh(devices, (2, 2), jax.sharding.AxisType.Explicit)):
            layer.params["query"] = jax.device_put(layer.params["query"], spec)
            jax.eval_shape(layer.apply, *layer[:2], jax.device_put(tokens, jax.P("x")))
        return queries[-1]

    with emulated_devices() as devices:
        assert types(OURS[nn]) == types(nn)


def test_a_projection_may_be_replaced_or_intercepted(tokens):
    options = {"decode": False, "dtype": "bfloat16", "use_bias": False}
    layer = OURS[nnx].MultiHeadAttention(2, 32, **options, rngs=nnx.Rngs(0))
    layer.value = lambda x, **_: jnp.zeros((*x.shape[:-1], 2, 16))
    assert not layer(tokens).any()
    layer = OURS[nn].MultiHeadAttention(2, **options)
    weights = layer.init(jax.random.key(0), tokens)
    _, found = layer.apply(weights, tokens, capture_intermediates=True)
    assert found["intermediates"]["value"]["__call__"][0].shape == (2, 6, 2, 16)


def test_fp8_operands_go_to_flax_with_a_warning():
    x = normal(0, (1, 4, 2, 8)).astype("float8_e4m3fn")
    with pytest.warns(cudnn_jax.FallbackWarning, match="float8_e4m3fn"):
        out = jax.eval_shape(OURS[nn].dot_product_attention, x, x, x)
    assert out == jax.eval_shape(nn.dot_product_attention, x, x, x)


@pytest.mark.parametrize(
    ("api", "has_mask"),
    machine.sampled([(nn, False), (nn, True), (nnx, False), (nnx, True)], 3),
    ids=lambda x: getattr(x, "__name__", x),
)
def test_our_layer_decodes_each_token_at_its_position(api, has_mask, tokens):
    options = {"is_causal": True, "local_window_size": 2, "alibi_slopes": np.array([1, 0.5])}
    if has_mask:
        options["mask"] = OURS[api].make_attention_mask(np.ones((2, 1)), 1 - np.eye(2, 6, 1))
    layer = functools.partial(build, OURS[api], "MultiHeadAttention", tokens, 2)
    whole = layer(dtype="float32", implementation="xla")
    expected, _ = whole.apply(params := trained(whole.params), whole.state, tokens, **options)
    decoder = layer(dtype="bfloat16", implementation="cudnn", decode=True)

    def decode(cache, token):
        return decoder.apply(params, cache, token[:, None], **options)[::-1]

    _, out = jax.lax.scan(decode, decoder.state, tokens.swapaxes(0, 1))
    assert_same(out[:, :, 0].swapaxes(0, 1), expected)


def test_our_nnx_layer_keeps_sown_weights_and_drops_no_option(tokens):
    layer = OURS[nnx].MultiHeadAttention(
        2, 32, decode=False, implementation="xla", rngs=nnx.Rngs(0)
    )
    layer(tokens, mask=OURS[nnx].make_causal_mask(tokens[..., 0]), sow_weights=True)
    (weights,) = jax.tree.leaves(nnx.state(layer, nnx.Intermediate))
    np.testing.assert_array_equal(weights[0, 0] > 0, np.tri(6))
    with pytest.raises(cudnn_jax.UnsupportedError, match=r"^softcap"):
        layer(tokens, softcap=5, sow_weights=True)
    with pytest.raises(TypeError, match=r"^return_residual"):
        layer(tokens, return_residual=True)


def test_our_linen_layer_refuses_a_function_that_would_not_get_the_mask(tokens):
    layer = functools.partial(OURS[nn].MultiHeadAttention, 2, attention_fn=lambda q, k, v, **_: q)
    for options, mask in (({}, np.ones((1, 1, 6, 6))), ({"decode": True}, None)):
        with pytest.raises(TypeError, match=r"^attention_fn must name `mask`"):
            layer(**options).init(jax.random.key(0), tokens, mask=mask)
