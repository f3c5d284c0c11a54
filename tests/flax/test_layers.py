"""Products, norms and pooling against Flax's own: variables, outputs, gradients and state."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import cudnn_jax
from tests.support import machine
from tests.support.compare import assert_same, normal
from tests.support.layers import OURS, assert_like_flaxs, both_apis, build, step, trained

BF16 = {"dtype": "bfloat16"}
IMAGE, TOKENS = (2, 6, 5, 8), (2, 5, 16)
TRAINING = {"use_running_average": False}


def in_both_apis(cases, every):
    """With no GPU, a sample in which the two take turns."""
    listed = [(api, *case) for case in cases for api in (nn, nnx)]
    return pytest.mark.parametrize(
        ("api", "name", "shape", "arguments", "options"),
        machine.sampled(listed, 2 * every - 1),
        ids=lambda x: getattr(x, "__name__", None) or ",".join(x) if isinstance(x, dict) else None,
    )


PRODUCTS = [
    ("Dense", TOKENS, [24], BF16),
    ("Dense", (16,), [8], {"use_bias": False, "param_dtype": "bfloat16"}),
    ("Dense", (2, 3, 4, 16), [8], {"dtype": "float16", "precision": "highest"}),
    ("Conv", IMAGE, [16, (3, 3)], BF16 | {"strides": 2}),
    ("Conv", IMAGE, [8, (3, 2)], BF16 | {"padding": "CIRCULAR", "kernel_dilation": (2, 1)}),
    ("Conv", (2, *IMAGE), [8, (3, 3)], BF16 | {"padding": [(2, 0), 1], "use_bias": False}),
    ("Conv", (9, 16), [16, 3], BF16 | {"padding": "CAUSAL", "feature_group_count": 2}),
    ("Conv", IMAGE, [8, (2, 2)], {"padding": "REFLECT", "mask": np.tri(32, 8).reshape(2, 2, 8, 8)}),
    ("Conv", (1, *IMAGE), [8, (2, 3, 1)], BF16 | {"padding": "valid", "strides": None}),
    ("ConvTranspose", IMAGE, [16, (3, 3)], BF16 | {"strides": (2, 2)}),
    ("ConvTranspose", IMAGE[1:], [16, (3, 2)], BF16 | {"transpose_kernel": True, "padding": 1}),
    ("ConvTranspose", IMAGE, [8, 2], BF16 | {"padding": "VALID", "strides": 3}),
    ("ConvTranspose", TOKENS, [8, 3], {"kernel_dilation": 2, "strides": 2, "use_bias": False}),
]


@in_both_apis(PRODUCTS, 2)
def test_products(api, name, shape, arguments, options):
    op = {"Dense": "matmul", "Conv": "conv", "ConvTranspose": "conv_transpose"}[name]
    with cudnn_jax.config(implementation="cudnn"):
        assert_like_flaxs(api, op, name, normal(0, shape), *arguments, **options)


NORMS = [
    ("LayerNorm", TOKENS, [], BF16),
    ("LayerNorm", TOKENS, [], {"use_bias": False, "epsilon": 0.5, "reduction_axes": (1, 2)}),
    ("LayerNorm", IMAGE, [], {"use_scale": False, "reduction_axes": 1, "feature_axes": 1}),
    ("RMSNorm", TOKENS, [], {"param_dtype": "bfloat16", "use_fast_variance": False}),
    ("RMSNorm", (16,), [], BF16 | {"use_scale": False}),
    ("BatchNorm", IMAGE, [], BF16 | TRAINING | {"momentum": 0.5}),
    ("BatchNorm", IMAGE, [], {"use_running_average": True, "param_dtype": "bfloat16"}),
    ("BatchNorm", IMAGE, [], {"axis": 1, "use_bias": False, "call": TRAINING}),
    ("GroupNorm", IMAGE, [2], BF16),
    ("GroupNorm", (4, 16), [None, 8], {"use_scale": False}),
    ("InstanceNorm", IMAGE, [], BF16 | {"epsilon": 0.1}),
    ("InstanceNorm", IMAGE, [], {"feature_axes": 1}),
]


@in_both_apis(NORMS, 2)
def test_norms(api, name, shape, arguments, options):
    op = name.lower().replace("norm", "_norm")
    with cudnn_jax.config(implementation="triton"):
        assert_like_flaxs(api, op, name, normal(0, shape) + 1, *arguments, **options)


def doubled(x, *others, **options):
    return jax.lax.dot_general(2 * x, *others, **options)


UNSERVED = [
    ("Dense", TOKENS, [8], {"dot_general": doubled}),
    ("Conv", IMAGE, [8, (3, 3)], {"input_dilation": 2, "padding": 1}),
    ("ConvTranspose", IMAGE, [8, (3, 3)], {"padding": "CIRCULAR", "strides": (2, 2)}),
    ("LayerNorm", TOKENS, [], {"call": {"mask": np.arange(16) < 11}}),
    ("BatchNorm", IMAGE, [], {"call": TRAINING | {"mask": np.tri(5, 8, 4, bool).T[:5, :1]}}),
    ("GroupNorm", IMAGE, [2], {"call": {"mask": np.tri(5, 8, 5, bool)}}),
    ("RMSNorm", TOKENS, [], {"epsilon": 0}),
]


@in_both_apis(UNSERVED, 2)
def test_what_no_kernel_takes_runs_as_in_flax(api, name, shape, arguments, options):
    x = normal(0, shape, "float32")
    with cudnn_jax.config(implementation="xla"):
        assert_like_flaxs(api, None, name, x, *arguments, **options)
    layer = build(OURS[api], name, x, *arguments, **options, activation="tanh")
    with pytest.warns(cudnn_jax.FallbackWarning, match=name.replace("Dense", "")):
        out, _ = layer.apply(*layer[:2], x)
    flaxs = build(api, name, x, *arguments, **options)
    assert_same(out, jnp.tanh(flaxs.apply(*layer[:2], x)[0]), 1e-5)
    with cudnn_jax.config(fallback="error"), pytest.raises(cudnn_jax.UnsupportedError):
        layer.apply(*layer[:2], x)


def test_complex_numbers_run_as_in_flax():
    x = normal(0, TOKENS, "float32") * (1 + 2j)
    ours, flaxs = (build(module, "LayerNorm", x) for module in (OURS[nn], nn))
    with pytest.warns(cudnn_jax.FallbackWarning, match="complex64"):
        np.testing.assert_array_equal(ours.apply(*ours[:2], x)[0], flaxs.apply(*ours[:2], x)[0])


FUSED = [
    ("Dense", TOKENS, [16], {}),
    ("BatchNorm", IMAGE, [], TRAINING),
    ("Conv", IMAGE, [8, (3, 3)], {}),
    ("RMSNorm", TOKENS, [], {}),
    ("ConvTranspose", IMAGE, [8, (3, 3)], {}),
    ("GroupNorm", IMAGE, [4], {}),
]


@in_both_apis(FUSED, 2)
def test_fused_work_equals_flaxs_layer_with_that_work_around_it(
    api, name, shape, arguments, options
):
    x, is_norm = normal(0, shape), name.endswith("Norm")
    fused = {"activation": "silu", "implementation": "triton" if is_norm else "cudnn"}
    ours = build(OURS[api], name, x, *arguments, **options, **fused, **BF16)
    flaxs = build(api, name, x, *arguments, **options, dtype="float32")

    def actual(params, state, x):
        if not is_norm:
            return ours.apply(params, state, x)
        result, state = ours.apply(params, state, x, pre_add=x[::-1] / 2, skip=x)
        return (result.out, result.sum), state

    def expected(params, state, x):
        total = x + x[::-1] / 2 if is_norm else x
        y, state = flaxs.apply(params, state, total)
        return (jax.nn.silu(y + x), total) if is_norm else jax.nn.silu(y), state

    operands = (*trained(ours[:2]), x)
    assert_same(*(jax.jit(functools.partial(step, f))(*operands) for f in (actual, expected)))


@pytest.mark.parametrize(
    ("name", "shape", "arguments"),
    machine.sampled(
        [
            ("avg_pool", IMAGE, [(3, 2), (2, 1), "SAME", False]),
            ("max_pool", IMAGE, [(3, 3), (2, 2), "SAME"]),
            ("min_pool", IMAGE[1:], [(2, 2), None, ((1, 0), (0, 1))]),
            ("avg_pool", IMAGE, [(2,)]),
        ],
        2,
    ),
    ids=str,
)
def test_pooling(name, shape, arguments):
    def run(pool, x):
        return step(lambda _, state, x: (pool(x, *arguments), state), (), (), x)

    x, ours = normal(0, shape), functools.partial(getattr(OURS[nnx], name), implementation="triton")
    actual, expected = (jax.jit(functools.partial(run, f))(x) for f in (ours, getattr(nnx, name)))
    assert actual[0].dtype == expected[0].dtype
    assert_same(actual, expected)


def test_pooling_that_crops_runs_as_in_flax():
    arguments = normal(0, IMAGE), (2, 2), None, ((-1, 0), (0, 0))
    with pytest.warns(cudnn_jax.FallbackWarning, match="negative_padding"):
        np.testing.assert_array_equal(OURS[nn].max_pool(*arguments), nn.max_pool(*arguments))


def test_preferred_element_type():
    options = BF16 | {"preferred_element_type": "float32"}
    with cudnn_jax.config(implementation="cudnn"):
        assert_like_flaxs(nnx, "matmul", "Dense", normal(0, TOKENS), 8, **options)


@both_apis
def test_plain_dense_is_left_to_xla_so_it_has_forward_mode(api):
    layer = build(OURS[api], "Dense", x := normal(0, TOKENS), 8)
    out, tangent = jax.jvp(lambda x: layer.apply(*layer[:2], x)[0], [x], [x])
    assert_same(tangent, out)


def test_a_subclass_keeps_an_activation_of_its_own():
    class Linen(OURS[nn].Dense):
        activation: str = "tanh"

    class Nnx(OURS[nnx].Linear):
        def __init__(self):
            super().__init__(16, 8, rngs=nnx.Rngs(0))
            self.activation = jnp.tanh

    x = 9 * normal(0, TOKENS)
    assert Nnx()(x).max() > 1 < Linen(8).init_with_output(jax.random.key(0), x)[0].max()


def test_intermediates_are_captured_once():
    layer, x = OURS[nn].Conv(8, (3, 3), activation="relu"), normal(0, IMAGE)
    out, state = layer.apply(layer.init(jax.random.key(0), x), x, capture_intermediates=True)
    (captured,) = state["intermediates"]["__call__"]
    assert captured is out


@both_apis
def test_bad_arguments_are_named(api):
    x = normal(0, TOKENS)
    with pytest.raises(ValueError, match=r"^activation must be one of"):
        build(OURS[api], "Dense", x, 8, activation=jax.nn.relu)
    with pytest.raises(ValueError, match=r"^amax_history_length must"):
        build(OURS[api], "Dense", x, 8, fp8=True, amax_history_length=-1)
    layer = build(OURS[api], "Dense", x, 8, fp8=True, dot_general=doubled)
    with pytest.raises(ValueError, match=r"^fp8 cannot"):
        layer.apply(*layer[:2], x)
    with pytest.raises(AttributeError, match="no attribute 'Lineal'"):
        _ = OURS[api].Lineal


@both_apis
def test_completion_offers_flaxs_names_and_ours(api):
    assert {"Dropout", "Module", "Mask"} <= {*dir(OURS[api])}
