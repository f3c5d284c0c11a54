"""Ways to write attention, norms and losses, and functions that only resemble them."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen, nnx
from jax import lax
from jax.nn import log_softmax, logsumexp, softmax

from tests.support.compare import normal

B, T, S, N, K, H, D, V = 2, 24, 40, 6, 3, 16, 32, 56
QUERY, KEY, LONG, GROUPED = (B, T, N, H), (B, T, N, H), (B, S, N, H), (B, T, K, H)
QKV, CROSS, GQA = [QUERY, KEY, KEY], [QUERY, LONG, LONG], [QUERY, GROUPED, GROUPED]
X, IMAGES, HEAD = (B, T, D), (B, 5, 7, D), [(B, T, D), (D, V)]

IDS = np.array([[0] * 9 + [1] * 10 + [0] * 5, [-1] * 3 + [7] * 21], np.int32)
REAL = np.arange(T)[None] >= np.array([[0], [5]])  # Padded on the left.
LABELS = np.random.default_rng(0).integers(V, size=(B, T), dtype=np.int32)
DENSE = np.random.default_rng(1).random((B, 1, T, T)) < np.linspace(0, 1, T)[:, None]


@dataclasses.dataclass(frozen=True)
class Spelling:
    function: Any
    arguments: list[Any]
    """A tuple is the shape of a random array."""
    pattern: str
    text: str | None
    """What `explain` says. For a near miss a part of that, or None if it has nothing to say."""

    def inputs(self, dtype):
        def made(seed, x):
            return normal(seed, x, dtype) if isinstance(x, tuple) else jnp.asarray(x)

        return [made(seed, x) for seed, x in enumerate(self.arguments)]


FOUND, MISSES = {}, {}


def _adds_to(table, pattern):
    def decorator(arguments, text=""):
        return lambda f: (
            table.setdefault(f.__name__, Spelling(f, arguments, pattern, text)).function
        )

    return decorator


attention, norm, loss = (_adds_to(FOUND, name) for name in ("attention", "norm", "cross-entropy"))
no_attention, no_norm, no_loss = (
    _adds_to(MISSES, n) for n in ("attention", "norm", "cross-entropy")
)


def scores(q, k):
    return jnp.einsum("btnh,bsnh->bnts", q, k) / math.sqrt(H)


def mix(weights, v):
    return jnp.einsum("bnts,bsnh->btnh", weights.astype(v.dtype), v)


def causal(length=T):
    return jnp.tril(jnp.ones((length, length), bool))


def added(mask, penalty, like):
    return jnp.where(mask, 0, penalty).astype(like.dtype)


def wide(x):
    return x.astype(jnp.float32)


@attention(CROSS)
def plain_einsum(q, k, v):
    return mix(softmax(scores(q, k)), v)


@attention([(B, N, T, H)] * 3, "causal")
def heads_first_with_matmul(q, k, v):
    logits = q @ k.swapaxes(-1, -2) * (1 / jnp.sqrt(q.shape[-1]))
    return softmax(jnp.where(causal(), logits, -jnp.inf)) @ v


@attention([(T, B, N, H), (N, H, S, B), (H, S, B, N)])
def odd_layouts_with_keys_first(q, k, v):
    return jnp.einsum("hsbn,sbtn->nhtb", v, softmax(jnp.einsum("nhsb,tbnh->sbtn", k, q) / 4, 0))


@attention([(T, H)], "causal")
def one_array_as_all_three(x):
    return softmax(x @ x.T / 16 + jnp.triu(jnp.full((T, T), -1e4, x.dtype), 1)) @ x


@attention(QKV)
def heads_folded_into_the_batch(q, k, v):
    q, k, v = (x.swapaxes(1, 2).reshape(B * N, T, H) for x in (q, k, v))
    return softmax(q / 4 @ k.mT) @ v


@attention(GQA, "grouped heads")
def grouped_by_repeat(q, k, v):
    return plain_einsum(q, jnp.repeat(k, N // K, 2), jnp.repeat(v, N // K, 2))


@attention(GQA, "grouped heads")
def grouped_by_tile(q, k, v):
    return plain_einsum(q, jnp.tile(k, (1, 1, N // K, 1)), jnp.tile(v, (1, 1, N // K, 1)))


@attention(GQA, "causal, softcap, grouped heads")
def grouped_by_reshape_with_softcap(q, k, v):
    logits = jnp.einsum("btkgh,bskh->btkgs", q.reshape(B, T, K, -1, H), k).reshape(B, T, N, T)
    logits = jnp.where(causal()[None, :, None], jnp.tanh(logits / 20) * 5, -2.3819763e38)
    return jnp.einsum("btkgs,bskh->btkgh", softmax(logits).reshape(B, T, K, -1, T), v)


@attention([QUERY, (B, S, H), (B, S, 8)])
def one_key_head_and_narrow_values(q, k, v):
    return jnp.einsum("bnts,bsv->btnv", softmax(jnp.einsum("btnh,bsh->bnts", q, k) / 4), v)


@attention([*QKV, (1, N, T, T)], "causal, bias")
def bias_and_casts(q, k, v, bias):
    logits = scores(wide(q), wide(k)) + wide(bias)
    return mix(softmax(jnp.where(causal(), logits, jnp.finfo("f4").min)), v)


@attention(QKV, "causal, window of 4 before and 0 after")
def window_from_arange(q, k, v):
    i, j = jnp.arange(T)[:, None], jnp.arange(T)[None, :]
    return mix(softmax(jnp.where((j > i) | (i - j >= 5), -1e30, scores(q, k))), v)


@attention(QKV, "window of 3 before and 3 after")
def two_sided_window_from_numpy(q, k, v):
    mask = abs(np.subtract.outer(np.arange(T), np.arange(T))) <= 3
    return mix(softmax(scores(q, k) + added(mask, -1e9, q)[None, None]), v)


@attention(QKV, "causal")
def future_hidden_by_where(q, k, v):
    return mix(softmax(jnp.where(jnp.triu(jnp.ones((T, T)), 1) > 0, -1e9, scores(q, k))), v)


@attention([*QKV, REAL], "bias")
def two_penalties_that_leave_queries_no_key(q, k, v, real):
    logits = scores(q, k) + added(causal(), -1e9, q)[None, None]
    out = mix(softmax(logits + added(real, -1e9, q)[:, None, None]), v)
    return jnp.where(real[..., None, None], out, lax.stop_gradient(out))


@attention(CROSS, "window of 23 before and 16 after")
def causal_at_the_bottom_right_of_a_slice(q, k, v):
    return mix(softmax(jnp.where(causal(64)[S - T : S, :S], scores(q, k), -1e9)), v)


@attention([*QKV, IDS], "causal, window of 11 before and 0 after, segment ids")
def packed_sequences(q, k, v, ids):
    mask = (ids[:, None, :, None] == ids[:, None, None, :]) & jnp.triu(causal(), -11)[None, None]
    return mix(softmax(scores(q, k) + (1 - mask.astype(q.dtype)) * -1e4), v)


@attention([*QKV, IDS, IDS[::-1] + 1], "segment ids")
def segments_that_leave_queries_no_key(q, k, v, ids, key_ids):
    differ = ids[:, None, :, None] != key_ids[:, None, None, :]
    return mix(softmax(jnp.where(differ, -1e30, scores(q, k))), v)


@attention([*GQA, REAL], "causal, dense mask, grouped heads")
def flax_masks_with_padding(q, k, v, real):
    mask = linen.combine_masks(
        linen.make_causal_mask(real), linen.make_attention_mask(real, real, dtype=bool)
    )
    return linen.dot_product_attention(q, jnp.repeat(k, 2, 2), jnp.repeat(v, 2, 2), mask=mask)


@attention([*QKV, DENSE], "dense mask")
def mask_as_an_argument(q, k, v, mask):
    return nnx.dot_product_attention(q, k, v, mask=mask)


@attention([*QKV, DENSE], "dense mask")
def softmax_with_where(q, k, v, mask):
    return mix(softmax(scores(q, k), where=mask), v)


@attention([*QKV, REAL], "bias")
def mild_penalty_for_padding(q, k, v, real):
    logits = jnp.where(causal(), wide(scores(q, k)), -1e30)
    return mix(softmax(logits + added(real, -1e4, logits)[:, None, None]), v)


@attention([*QKV, REAL.astype("i4")], "bias")
def padding_as_a_bias_keeps_it_causal(q, k, v, real):
    bias = (1 - wide(real))[:, None, None] * -1e9
    out = mix(softmax(jnp.where(causal(), scores(q, k), -jnp.inf) + bias), v)
    return jnp.where(real[..., None, None], out, lax.stop_gradient(out))


@attention([*QKV, (1, N, T, T), REAL], "dense mask, bias")
def shared_bias_and_padding(q, k, v, bias, real):
    return mix(softmax(jnp.where(real[:, None, None], scores(q, k) + bias, -1e9)), v)


@attention([*QKV, (N,)], "causal, bias")
def alibi(q, k, v, slopes):
    bias = wide(slopes)[None, :, None, None] * row(jnp.arange(T, dtype="f4"), 4) / 8
    return mix(softmax(jnp.where(causal(), scores(q, k) + bias, -jnp.inf)), v)


@attention(QKV, "bias")
def constant_bias_and_a_second_shift(q, k, v):
    logits = scores(q, k) + jnp.zeros((1, 1, T, T), q.dtype)
    return mix(softmax(logits - lax.stop_gradient(logits.max(-1, keepdims=True))), v)


@attention(QKV, "causal")
def unsigned_positions(q, k, v):
    i = np.arange(T, dtype="uint32")
    return mix(
        softmax(
            jnp.where(
                jnp.asarray(i)[:, None] >= jnp.arange(T, dtype="uint32")[None], scores(q, k), -1e9
            )
        ),
        v,
    )


@attention(QKV, "dense mask")
def positions_that_wrap_around(q, k, v):
    i = jnp.arange(T, dtype="uint32")
    return mix(softmax(jnp.where(i[:, None] - i[None] < 5, scores(q, k), -1e9)), v)


@attention(GQA, "causal, window of 7 before and 0 after, grouped heads")
def jax_nn(q, k, v):
    return jax.nn.dot_product_attention(q, k, v, is_causal=True, local_window_size=(7, 0))


@attention(QKV)
def softmax_by_hand(q, k, v):
    logits = scores(q, k)
    return mix(jnp.exp(logits) * (1 / jnp.exp(logits).sum(-1, keepdims=True)), v)


@attention(QKV)
def softmax_from_logsumexp(q, k, v):
    logits = wide(scores(q, k))
    return mix(jnp.exp(logits - logsumexp(logits, -1, keepdims=True)), v)


@attention(QKV)
def softmax_with_its_custom_jvp(q, k, v):
    with jax.softmax_custom_jvp(True):
        return plain_einsum(q, k, v)


@attention(QKV, "causal")
def normalized_after_the_values(q, k, v):
    logits = jnp.where(causal(), scores(q, k), -1e30)
    powers = jnp.exp(logits - logits.max(-1, keepdims=True))
    return mix(powers, v) / powers.sum(-1).swapaxes(1, 2)[..., None]


@attention([*QKV, (N,)])
def learnt_temperature(q, k, v, temperature):
    return mix(softmax(scores(q, k) / (1 + temperature**2)[None, :, None, None]), v)


@attention([(B, 1, N, H), LONG, LONG, np.int32(17)], "dense mask")
def decoding(q, k, v, filled):
    return mix(softmax(jnp.where(jnp.arange(S) < filled, scores(q, k), -jnp.inf)), v)


def mean(x, axis=-1):
    return x.mean(axis, keepdims=True)


def row(x, rank=3):
    return lax.broadcast_to_rank(x, rank)


@norm([X, (D,)], "rms_norm")
def llama_rms(x, weight):
    return row(weight) * (wide(x) * lax.rsqrt(mean(wide(x) ** 2) + 1e-5)).astype(x.dtype)


@norm([QUERY, (H,)], "rms_norm")
def gemma_rms(x, weight):
    return x * lax.rsqrt(mean(jnp.square(x)) + 1e-6) * (1 + row(weight, 4))


@norm([X, X], "rms_norm")
def rms_of_a_product_by_division(a, b):
    return a * b / jnp.sqrt(1e-6 + mean(a * b * (a * b)))


@norm([X], "rms_norm")
def unit_length(x):
    return x * ((x**2.0).sum(-1, keepdims=True) + 1e-3) ** -0.5


@norm([X, (D,), (D,)], "layer_norm")
def layer_by_var(x, weight, bias):
    return row(weight) * (x - mean(x)) / jnp.sqrt(x.var(-1, keepdims=True) + 1e-5) + row(bias)


@norm([X], "layer_norm")
def layer_with_unbiased_variance(x):
    return (x - mean(x)) * lax.rsqrt(x.var(-1, ddof=1, keepdims=True) + 0.1)


@norm([X], "layer_norm")
def constant_weight_and_bias(x):
    return jax.nn.standardize(x) * 2 + 1


@norm([IMAGES], "layer_norm")
def standardize_over_two_axes(x):
    return jax.nn.standardize(x, (-2, -1))


@norm([X, (B, 1, D), (B, 1, D)], "layer_norm")
def adaptive_layer(x, scale, shift):
    y = x - mean(x)
    return y * lax.rsqrt(mean(y * y) + 1e-6) * (1 + scale) + shift


def flax_norm(layer, x, **params):
    with jax.numpy_rank_promotion("allow"):
        return layer.apply({"params": params}, x)


@norm([X, (D,), (D,)], "layer_norm")
def flax_layer(x, scale, bias):
    return flax_norm(linen.LayerNorm(), x, scale=scale, bias=bias)


@norm([X, (D,)], "rms_norm")
def flax_rms(x, scale):
    return flax_norm(linen.RMSNorm(), x, scale=scale)


@norm([IMAGES, (D,), (D,)], "group_norm")
def flax_group(x, scale, bias):
    return flax_norm(linen.GroupNorm(4), x, scale=scale, bias=bias)


@norm([IMAGES, (D,)], "group_norm")
def group_by_reshape(x, weight):
    y = x.reshape(B, -1, 8, D // 8)
    y = (y - mean(y, (1, 3))) / jnp.sqrt(y.var((1, 3), keepdims=True) + 1e-5)
    return y.reshape(x.shape) * row(weight, 4)


@norm([(B, D, 5, 7), (D, 1, 1)], "layer_norm")
def group_with_channels_first(x, weight):
    return jax.nn.standardize(x.reshape(B, 4, -1)).reshape(x.shape) * weight[None]


def pick(table, labels):
    return jnp.take_along_axis(table, labels[..., None], -1)[..., 0]


@loss([*HEAD, LABELS])
def optax_with_integers(x, weight, labels):
    return optax.softmax_cross_entropy_with_integer_labels(wide(x @ weight), labels)


@loss([X, (V, D), (V,), LABELS], "bias, softcap")
def optax_with_one_hot_and_a_tied_weight(x, table, bias, labels):
    logits = jnp.tanh(wide(x @ table.T + row(bias)) / 30) * 10
    return optax.softmax_cross_entropy(logits, jax.nn.one_hot(labels - 1, V))


@loss([*HEAD, LABELS])
def log_softmax_with_a_temperature(x, weight, labels):
    return -pick(log_softmax(wide(x @ weight) / 4), labels - 3).mean()


@loss([*HEAD, LABELS])
def z_loss(x, weight, labels):
    logits = wide(x @ weight)
    total = logsumexp(logits, -1)
    penalty = (total**2).mean()
    return total - pick(logits, labels[::-1]) + 1e-2 * penalty


@loss([*HEAD, LABELS])
def indexed_by_arange(x, weight, labels):
    return log_softmax(wide(x @ weight).reshape(-1, V))[
        jnp.arange(B * T), labels.ravel().at[3].set(-100)
    ]


@loss([*HEAD, LABELS])
def indexed_under_vmap(x, weight, labels):
    return jax.vmap(jax.vmap(lambda x, label: log_softmax(wide(weight.T @ x))[label]))(x, labels)


@loss([*HEAD, LABELS])
def one_sum_over_everything(x, weight, labels):
    return -(jax.nn.one_hot(labels, V) * log_softmax(wide(x @ weight))).sum() / T


@loss([*HEAD, LABELS])
def shifted_logits(x, weight, labels):
    return optax.softmax_cross_entropy_with_integer_labels(wide(x @ weight)[:, :-1], labels[:, 1:])


@loss([*HEAD, LABELS.astype("i1"), REAL])
def shifted_logits_and_a_masked_one_hot(x, weight, labels, real):
    logits = wide(x @ weight)[1:, 2:] * 3
    targets = jax.nn.one_hot(labels[1:, 2:], V) * wide(real[1:, 2:, None])
    return -(log_softmax(logits) * targets).sum()


@loss(HEAD)
def constant_labels(x, weight):
    return pick(log_softmax(wide(x @ weight)), jnp.zeros((B, T), int))


@_adds_to(FOUND, "ragged_dot")([(S, D), (3, D, V), np.array([11, 0, 25], np.int32)])
def ragged(x, weight, sizes):
    return lax.ragged_dot(x, weight, sizes)


@_adds_to(FOUND, "max pooling")([IMAGES])
def max_pool(x):
    return linen.max_pool(x.reshape(1, -1, 7, D), (3, 2), (2, 1), "SAME")


@_adds_to(FOUND, "epilogue")([*HEAD, (V,)], "matmul")
def matmul_and_gelu(x, weight, bias):
    return jax.nn.gelu(x @ weight / 4 + row(bias))


@_adds_to(FOUND, "epilogue")([IMAGES, (3, 3, D, D)], "convolution")
def convolution_skip_and_relu(x, weight):
    numbers = "NHWC", "HWIO", "NHWC"
    return jax.nn.relu(lax.conv_general_dilated(x, weight, (1, 1), "SAME", None, None, numbers) + x)


@no_attention(QKV, "used elsewhere")
def weights_returned(q, k, v):
    weights = softmax(scores(q, k))
    return mix(weights, v), weights


@no_attention(QKV, "used elsewhere")
def logits_in_a_penalty(q, k, v):
    logits = scores(q, k)
    return mix(softmax(logits), v), logits.max()


@no_attention(QKV, "not over the axis")
def softmax_over_queries(q, k, v):
    return mix(softmax(scores(q, k), -2), v)


@no_attention(QKV, "not over the axis")
def softmax_over_heads_and_keys(q, k, v):
    return mix(softmax(scores(q, k), (1, 3)), v)


@no_attention(QKV, "dropout")
def dropout(q, k, v):
    return linen.dot_product_attention(q, k, v, dropout_rate=0.2, dropout_rng=jax.random.key(0))


@no_attention([*QKV, DENSE], "after the softmax")
def mask_after_the_softmax(q, k, v, mask):
    return mix(jnp.where(mask, softmax(scores(q, k)), 0), v)


@no_attention(QKV, "still have a weight")
def mask_by_zeros(q, k, v):
    return mix(softmax(jnp.where(causal(), scores(q, k), 0)), v)


@no_attention(QKV, "key to key")
def mask_by_multiplying(q, k, v):
    return mix(softmax(scores(q, k) * causal().astype(q.dtype)[None, None]), v)


@no_attention(QKV, "inside its softcap")
def mask_inside_the_softcap(q, k, v):
    return mix(softmax(3 * jnp.tanh(jnp.where(causal(), scores(q, k), -1e9))), v)


@no_attention(QKV, "stop_gradient")
def frozen_logits(q, k, v):
    return mix(softmax(lax.stop_gradient(scores(q, k))), v + q + k)


@no_attention(QKV, "pass through")
def clipped_logits(q, k, v):
    return mix(softmax(scores(q, k).clip(-1, 1)), v)


@no_attention(QKV, "after the softmax")
def one_more_in_the_total(q, k, v):
    powers = jnp.exp(scores(q, k))
    return mix(powers / (1 + powers.sum(-1, keepdims=True)), v)


@no_attention(QKV, "after the softmax")
def frozen_total(q, k, v):
    powers = jnp.exp(scores(q, k))
    return mix(powers / lax.stop_gradient(powers.sum(-1, keepdims=True)), v)


@no_attention(QKV, "after the softmax")
def total_of_another_row(q, k, v):
    powers = jnp.exp(scores(q, k))
    return mix(powers / powers.sum(-1)[:, :, None], v)


@no_attention(QKV, "after the softmax")
def weights_rounded_to_fp8(q, k, v):
    return mix(softmax(scores(q, k)).astype(jnp.float8_e4m3fn), v)


@no_attention([*QKV, (N, N)], "")
def talking_heads(q, k, v, talk):
    return mix(jnp.einsum("bnts,nm->bmts", softmax(scores(q, k)), talk), v)


@no_attention(QKV, None)
def softmax_with_a_gradient_of_its_own(q, k, v):
    straight = jax.custom_jvp(lambda x: softmax(x))
    straight.defjvp(lambda x, t: (softmax(*x), *t))
    return mix(straight(scores(q, k)), v)


@no_attention([*QKV, DENSE], None)
def total_over_some_keys(q, k, v, mask):
    powers = jnp.exp(scores(q, k))
    return mix(powers / powers.sum(-1, keepdims=True, where=mask | causal()[None, None]), v)


@no_attention([*QKV, REAL], "mild mask")
def mild_mask_and_padding(q, k, v, real):
    logits = jnp.where(causal(), scores(q, k), -1e4)
    return mix(softmax(logits + added(real, -1e4, logits)[:, None, None]), v)


@no_attention(QKV, None)
def softcap_with_a_gradient_of_its_own(q, k, v):
    straight = jax.custom_jvp(jnp.tanh)
    straight.defjvps(lambda tangent, *_: tangent)
    return mix(softmax(straight(scores(q, k))), v)


@no_attention([X, (D, N), (B, T, N, H)], "mixture of experts")
def router(x, weight, outputs):
    return jnp.einsum("bte,bteh->bth", softmax(x @ weight), outputs)


@no_attention(QKV, None)
def sigmoid_weights(q, k, v):
    return mix(jax.nn.sigmoid(scores(q, k)), v)


@no_norm([X], "outside the square root")
def epsilon_outside(x):
    return (x - mean(x)) / (x.std(-1, keepdims=True) + 1e-3)


@no_norm([X], "no positive epsilon")
def no_epsilon(x):
    return x * lax.rsqrt(mean(x * x))


@no_norm([X, X], "not what it takes")
def statistics_of_another_array(x, y):
    return x * lax.rsqrt(mean(y * y) + 1e-6)


@no_norm([X], "not what it takes")
def variance_without_centering(x):
    return x * lax.rsqrt(x.var(-1, keepdims=True) + 1e-6)


@no_norm([(D, D)], "not what it takes")
def mean_over_the_other_axis(x):
    return (x - mean(x, 0)) * lax.rsqrt(x.var(-1, keepdims=True) + 1e-6)


@no_norm([(D, D)], "not what it takes")
def statistics_laid_along_the_other_axis(x):
    return x * lax.rsqrt((x * x).mean(1) + 1e-6)[None, :]


@no_norm([X], "used elsewhere")
def statistics_returned(x):
    power = mean(x * x)
    return x * lax.rsqrt(power + 1e-6), power


@no_norm([X], None)
def frozen_statistics(x):
    return x * lax.rsqrt(lax.stop_gradient(mean(x * x)) + 1e-6)


@no_loss([*HEAD, LABELS], "used elsewhere")
def loss_and_accuracy(x, weight, labels):
    logits = wide(x @ weight)
    return pick(log_softmax(logits), labels), wide(logits.argmax(-1) == labels).mean() + 1


@no_loss([*HEAD, LABELS], "not over the axis")
def softmax_over_tokens(x, weight, labels):
    return pick(log_softmax(wide(x @ weight), 1), labels)


@no_loss([*HEAD, LABELS], None)
def total_over_some_columns(x, weight, labels):
    logits = wide(x @ weight)
    return jnp.log(jnp.exp(logits / 8).sum(-1, where=row(jnp.arange(V) < 12))) - pick(
        logits / 8, labels
    )


@no_loss([*HEAD, LABELS], "waits for one of its results")
def labels_from_the_total(x, weight, labels):
    logits = wide(x @ weight)
    total = logsumexp(logits, -1)
    return total - pick(logits, jnp.where(total > 14, labels, 0))


@no_loss([*HEAD, LABELS], "smoothed")
def smoothed_labels(x, weight, labels):
    targets = optax.smooth_labels(jax.nn.one_hot(labels, V), 0.1)
    return optax.softmax_cross_entropy(wide(x @ weight), targets)


@no_loss([*HEAD, (B, T, V), LABELS], "more than a product")
def bias_for_each_token(x, weight, bias, labels):
    return pick(log_softmax(wide(x @ weight + bias)), labels)


@_adds_to(MISSES, "max pooling")([IMAGES], "the channels follow")
def pooling_with_channels_first(x):
    return lax.reduce_window(x, -jnp.inf, lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "VALID")


@_adds_to(MISSES, "epilogue")([*HEAD, (D, V)], "gates another array")
def swiglu(x, gate, up):
    return jax.nn.silu(x @ gate) * (x @ up)
