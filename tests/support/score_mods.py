"""Score functions that broadcast, so that an oracle can call them on all logits at once."""

import jax
import jax.numpy as jnp
import numpy as np

PER_HEAD = np.linspace(0.3, 1.5, 16, dtype=np.float32)


@jax.custom_jvp
def _straight_through(x):
    return jnp.tanh(x)


_straight_through.defjvp(lambda primals, tangents: (_straight_through(*primals), tangents[0]))


def _leaky(s):
    return s * jax.nn.sigmoid(s) + 0.1 * s


SCORE_MODS = {
    "identity": lambda s, b, h, i, j: s,
    "relative": lambda s, b, h, i, j: s + (j - i) * 2.0 ** (-h - 3),
    "per_head": lambda s, b, h, i, j: s * jnp.asarray(PER_HEAD)[h],
    "per_sequence": lambda s, b, h, i, j: s / (1 + b + h / 4) + jnp.sin((j + b).astype("float32")),
    "soft_causal": lambda s, b, h, i, j: jnp.where(i >= j, s, -1.0),
    "causal": lambda s, b, h, i, j: jnp.where(i >= j, s, -jnp.inf),
    "anti_causal": lambda s, b, h, i, j: jnp.where(i < j, s, -jnp.inf),
    "large_and_negative": lambda s, b, h, i, j: jnp.where(i > j, s, -1e9),
    "huge_window": lambda s, b, h, i, j: jnp.where(
        i - j < jnp.array([9, 2**31 - 1])[h % 2], s, -jnp.inf
    ),
    "tiny_terms": lambda s, b, h, i, j: 1e6 * jnp.expm1(s * 1e-6) + 1e8 * jnp.log1p(s * 1e-8),
    "softplus": lambda s, b, h, i, j: jax.nn.softplus(s),
    "tanh": lambda s, b, h, i, j: jnp.tanh(s),
    "prefix": lambda s, b, h, i, j: jnp.where((j <= i) | (j < 20 + 30 * b), s, -jnp.inf),
    "chunks": lambda s, b, h, i, j: jnp.where(i // 48 == j // 48, s, -jnp.inf),
    "dilated": lambda s, b, h, i, j: jnp.where(((i - j) % (h + 2) == 0) & ~(j > 200), s, -jnp.inf),
    "decay": lambda s, b, h, i, j: s * jax.lax.rsqrt(1.0 + abs(i - j)) - jnp.log1p(abs(i - j)),
    "smooth": lambda s, b, h, i, j: _leaky(s) + jax.nn.softplus(s) - jax.nn.gelu(s / 2),
    "polynomial": lambda s, b, h, i, j: 1 - s + s**2 / 8 - s**3 / 64 + 2 / (4 + s * s),
    "elementary": lambda s, b, h, i, j: (
        jnp.cos(s) + jax.lax.erf(s) + jnp.expm1(-s * s) + jnp.exp2(jnp.sin(s))
    ),
    "roots": lambda s, b, h, i, j: (
        jnp.sqrt(1 + s * s) + (2 + jnp.tanh(s)) ** 1.5 + 1.5 ** jnp.tanh(s)
    ),
    "integers": lambda s, b, h, i, j: (
        s + jnp.clip(jnp.sign(i - j) * (i * j % 5), -2, 3) / 2 + (i > j).astype("int32") * (j % 2)
    ),
    "rounding": lambda s, b, h, i, j: (
        s + ((j - i) / 8).astype("int32") % 3 - jnp.floor(j / 64) + jnp.ceil(j / 128)
    ),
    "positions_only": lambda s, b, h, i, j: (j % 4).astype("float32"),
    "custom_rule": lambda s, b, h, i, j: 3 * _straight_through(s),
}


TABLE = np.random.default_rng(0).normal(size=(4, 32)).astype(np.float32)
LABELS = np.random.default_rng(1).integers(0, 3, (2, 300)).astype(np.int8)
POINTS = np.random.default_rng(2).normal(size=(300, 3)).astype(np.float32)


def bucket(distance):
    """T5's: one for each short distance, and wider ones further away."""
    far = 8 + jnp.log(jnp.maximum(abs(distance), 8) / 7.99) * 2.5
    return jnp.where(
        abs(distance) < 8, abs(distance), jnp.minimum(far.astype("int32"), 15)
    ) + 16 * (distance < 0)


def _read(x, *indices):
    return jnp.asarray(x)[indices]


# What cuDNN refuses. They take up to 2 sequences of 300 tokens, and 4 heads.
BEYOND_CUDNN = {
    "buckets": lambda s, b, h, i, j: s + _read(TABLE, h, bucket(i - j)),
    "labels": lambda s, b, h, i, j: jnp.where(
        _read(LABELS, b, i) == _read(LABELS, b, j), s, -jnp.inf
    ),
    "twice_indexed": lambda s, b, h, i, j: (
        s * _read(TABLE, _read(LABELS, b, i), _read(LABELS, b, j))
    ),
    "distances": lambda s, b, h, i, j: (
        s - jnp.square(_read(POINTS, i) - _read(POINTS, j)).sum(-1) / 4
    ),
    "out_of_range": lambda s, b, h, i, j: s + _read(TABLE[0], (i - j) * 3) + _read(TABLE[1], -j),
    "filled": lambda s, b, h, i, j: s + jnp.take(TABLE[2], i - j, mode="fill", fill_value=-1.0),
    "halves": lambda s, b, h, i, j: (
        s + _read(TABLE.astype(jnp.bfloat16), h, j % 32) * _read(LABELS > 0, b, i)
    ),
    "powers": lambda s, b, h, i, j: (1 + s * s) ** jnp.tanh(s / 4) + (j % 3 - 1.0) ** (i % 3.0),
    "exact_powers": lambda s, b, h, i, j: jnp.where(
        ((i - j) ** 2.0 <= 49) | (j % 3.0 ** (i % 5) == 0), s, -jnp.inf
    ),
    "shifts": lambda s, b, h, i, j: (
        s
        + (2 ** (i % 4) + ((i << j % 40) >> 29) + ((i - j) >> j % 40) % 3) / 4
        + (jax.lax.shift_right_logical(-1 - i, j % 40 - 2) % 5) / 4
    ),
    "nearest": lambda s, b, h, i, j: (
        s + jnp.round((i - j) / 4) % 3 + jax.lax.round((i - j) / 2) % 2 + j * 1.0 // 3 % 2
    ),
}
