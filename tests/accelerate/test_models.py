"""Stock models, with no edit."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cudnn_jax
from tests.support import machine
from tests.support.compare import assert_same, rms, wide

linen, nnx = (pytest.importorskip(f"flax.{name}") for name in ("linen", "nnx"))
optax = pytest.importorskip("optax")

BATCH, LENGTH, HEADS, WIDTH, VOCABULARY = 2, 88, 4, 64, 104
TOKENS = np.random.default_rng(0).integers(1, VOCABULARY, size=(BATCH, LENGTH + 1), dtype="i4")


def next_token_loss(logits, tokens):
    logits = logits.astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def linen_model(dtype):
    class Block(linen.Module):
        @linen.compact
        def __call__(self, x, mask):
            normed = linen.LayerNorm(dtype=dtype)(x)
            x += linen.MultiHeadAttention(HEADS, dtype=dtype)(normed, mask=mask)
            hidden = linen.gelu(
                linen.Dense(2 * WIDTH, dtype=dtype)(linen.LayerNorm(dtype=dtype)(x))
            )
            return x + linen.Dense(WIDTH, dtype=dtype)(hidden), None

    class Model(linen.Module):
        @linen.compact
        def __call__(self, tokens):
            stack = linen.scan(
                linen.remat(Block),
                variable_axes={"params": 0},
                split_rngs={"params": True},
                in_axes=linen.broadcast,
                length=2,
            )
            x = linen.Embed(VOCABULARY, WIDTH, dtype=dtype)(tokens)
            x, _ = stack()(x, linen.make_causal_mask(tokens))
            return linen.Dense(VOCABULARY, dtype=dtype)(x)

    weights = jax.jit(Model().init)(jax.random.key(0), TOKENS[:, :-1])
    return weights, lambda w, tokens: next_token_loss(Model().apply(w, tokens[:, :-1]), tokens)


def nnx_model(dtype):
    class Model(nnx.Module):
        def __init__(self, **shared):
            self.embed = nnx.Embed(VOCABULARY, WIDTH, **shared)
            self.norms = nnx.List([nnx.RMSNorm(WIDTH, **shared), nnx.LayerNorm(WIDTH, **shared)])
            self.attend = nnx.MultiHeadAttention(
                HEADS, WIDTH, num_kv_heads=2, decode=False, **shared
            )
            self.up = nnx.Linear(WIDTH, WIDTH, **shared)

        def __call__(self, tokens):
            x = self.embed(tokens)
            x += self.attend(self.norms[0](x), is_causal=True)
            return self.embed.attend(x + nnx.relu(self.up(self.norms[1](x))))

    model = nnx.jit(lambda: Model(dtype=dtype, rngs=nnx.Rngs(0)))()
    return model, lambda model, tokens: next_token_loss(model(tokens[:, :-1]), tokens)


def equinox_model(dtype):
    eqx = pytest.importorskip("equinox")

    class Model(eqx.Module):
        layers: list

        def __call__(self, tokens):
            embed, first, attend, second, mlp, head = self.layers
            x = jax.vmap(embed)(tokens)
            normed = jax.vmap(first)(x)
            x += attend(normed, normed, normed, mask=jnp.tril(jnp.ones((LENGTH, LENGTH), bool)))
            return jax.vmap(head)(x + jax.vmap(mlp)(jax.vmap(second)(x)))

    keys = ({"key": key, "dtype": dtype} for key in jax.random.split(jax.random.key(0), 4))
    layers = [
        eqx.nn.Embedding(VOCABULARY, WIDTH, **next(keys)),
        eqx.nn.RMSNorm(WIDTH, dtype=dtype),
        eqx.nn.MultiheadAttention(HEADS, WIDTH, **next(keys)),
        eqx.nn.LayerNorm(WIDTH, dtype=dtype),
        eqx.nn.MLP(WIDTH, WIDTH, WIDTH, 1, jax.nn.silu, **next(keys)),
        eqx.nn.Linear(WIDTH, VOCABULARY, **next(keys)),
    ]
    weights, rest = eqx.partition(Model(layers), eqx.is_array)

    def loss(weights, tokens):
        return next_token_loss(jax.vmap(eqx.combine(weights, rest))(tokens[:, :-1]), tokens)

    return weights, loss


def gemma_model(dtype):
    """Google's package has too many dependencies for CI."""
    gm = pytest.importorskip("gemma.gm")
    config = gm.nn.config.TransformerConfig(
        num_embed=VOCABULARY,
        embed_dim=WIDTH,
        hidden_dim=2 * WIDTH,
        num_heads=HEADS,
        head_dim=16,
        num_kv_heads=2,
        final_logit_softcap=30.0,
        attn_logits_soft_cap=50.0,
        use_post_attn_norm=True,
        use_post_ffw_norm=True,
        use_qk_norm=True,
        attention_types=(gm.nn.AttentionType.LOCAL_SLIDING, gm.nn.AttentionType.GLOBAL),
        sliding_window_size=16,
    )
    model = gm.nn.Transformer(config=config, dtype=dtype)
    weights = jax.jit(model.init)(jax.random.key(0), TOKENS[:, :-1])

    def loss(weights, tokens):
        padded = tokens[:, :-1].at[1, :5].set(0)
        return next_token_loss(model.apply(weights, padded).logits, tokens)

    return jax.tree.map(lambda x: x * 10, weights), loss


MODELS = [linen_model, nnx_model, equinox_model, gemma_model]


@pytest.fixture(autouse=True)
def _as_their_authors_run_them():
    with jax.numpy_rank_promotion("allow"):
        yield


def step(loss):
    return jax.jit(jax.value_and_grad(loss))


def as_one(gradients):
    """Some are only noise, such as that of the keys' bias."""
    return np.concatenate([wide(x).ravel() for x in jax.tree.leaves(jax.device_get(gradients))])


def holds_logits(program):
    """Whether a float array has two axes of the length, and room for every head and sequence."""
    shapes = (
        list(map(int, text.split(",")))
        for text in re.findall(r"\b(?:b?f16|f32)\[([\d,]+)\]", program.as_text())
    )
    return any(s.count(LENGTH) > 1 and math.prod(s) >= BATCH * HEADS * LENGTH**2 for s in shapes)


@pytest.mark.parametrize("make", MODELS)
def test_in_float32_it_has_the_same_loss_and_gradients(make):
    with jax.default_device(jax.devices("cpu")[0]):
        weights, loss = make(jnp.float32)
        found, expected = (step(f)(weights, TOKENS) for f in (cudnn_jax.accelerate(loss), loss))
    assert_same(found[0], expected[0], 1e-5)
    assert_same(as_one(found[1]), as_one(expected[1]), 1e-4)


@pytest.mark.parametrize("make", machine.first(MODELS, 1))
def test_its_step_runs_on_kernels_and_holds_no_logits(make):
    weights, loss = make(jnp.bfloat16)
    # Emulation evaluates cuDNN's attention in JAX, logits and all.
    with machine.kernels(), cudnn_jax.config(implementation=None if machine.HAS_GPU else "triton"):
        report = cudnn_jax.explain(step(cudnn_jax.accelerate(loss)), weights, TOKENS)
        ours, stock = (
            step(f).lower(weights, TOKENS).compile() for f in (cudnn_jax.accelerate(loss), loss)
        )
    kernels = {each.op for each in report if each.implementation != "xla"}
    assert kernels >= {f"{op}_backward" for op in ("sdpa", "linear_cross_entropy")}
    assert any("norm_backward" in op for op in kernels)
    assert holds_logits(stock)
    assert not holds_logits(ours)
    found, plain = ours(weights, TOKENS), stock(weights, TOKENS)
    with jax.default_device(jax.devices("cpu")[0]):
        like, wide_loss = make(jnp.float32)
        leaves = [np.asarray(x, np.float32) for x in jax.tree.leaves(weights)]
        exact = step(wide_loss)(jax.tree.unflatten(jax.tree.structure(like), leaves), TOKENS)
    assert_same(found[0], exact[0], 2**-7)
    errors = [rms(as_one(each[1]) - as_one(exact[1])) for each in (found, plain)]
    assert errors[0] <= 2 * errors[1]


@pytest.mark.parametrize("make", MODELS[:3])
def test_everything_is_found(make):
    weights, loss = make(jnp.bfloat16)
    report = cudnn_jax.explain(cudnn_jax.accelerate(loss), weights, TOKENS)
    assert not report.left
    texts = {each.pattern: each.text for each in report.swapped}
    assert texts.keys() == {"attention", "norm", "epilogue", "cross-entropy"}
    assert texts["attention"].removesuffix(", grouped heads") == "causal"
