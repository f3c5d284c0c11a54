"""Trains a byte model on native sparse attention.

Three branches see the whole text coarsely, the best blocks of it, and the latest tokens. Learnt
gates mix them.
"""

import argparse
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from cudnn_jax.ops import nsa

VOCABULARY, WIDTH, HEADS, KEY_HEADS, HEAD_DIM = 256, 128, 8, 2, 32
RATIO, BLOCK, PICKED, WINDOW = 4, 8, 5, 4


class KeysAndValues(nnx.Module):
    """Each is made of `ratio` tokens."""

    def __init__(self, ratio: int, dtype: Any, rngs: nnx.Rngs) -> None:
        outputs = 2, KEY_HEADS, HEAD_DIM
        self.project = nnx.LinearGeneral(ratio * WIDTH, outputs, dtype=dtype, rngs=rngs)
        self.ratio = ratio

    def __call__(self, x: jax.Array) -> tuple[jax.Array, ...]:
        blocks = x.reshape(len(x), -1, self.ratio * WIDTH)
        return jnp.unstack(self.project(blocks), axis=2)


class NativeSparseAttention(nnx.Module):
    def __init__(self, dtype: Any, rngs: nnx.Rngs) -> None:
        shared: Any = {"dtype": dtype, "rngs": rngs}
        self.query = nnx.LinearGeneral(WIDTH, (HEADS, HEAD_DIM), **shared)
        self.compressed = KeysAndValues(RATIO, **shared)
        self.selected = KeysAndValues(1, **shared)
        self.recent = KeysAndValues(1, **shared)
        self.gates = nnx.LinearGeneral(WIDTH, (HEADS, 3), **shared)
        self.out = nnx.LinearGeneral((HEADS, HEAD_DIM), WIDTH, axis=(-2, -1), **shared)

    def __call__(self, x: jax.Array) -> jax.Array:
        query, (key, value) = self.query(x), self.compressed(x)
        coarse, lse = nsa.compression_attention_forward_jax(
            query, key, value, ratio=RATIO, return_residual=True
        )
        blocks = nsa.top_k_reduction_forward_jax(
            query, key, lse, PICKED, ratio=RATIO, block_size=BLOCK, last_blocks=1
        )
        key, value = self.selected(x)
        fine = nsa.selection_attention_forward_jax(query, key, value, blocks, block_size=BLOCK)
        near = nsa.sliding_window_attention_forward_jax(
            query, *self.recent(x), local_window_size=WINDOW - 1
        )
        gates = jax.nn.sigmoid(self.gates(x))
        return self.out(jnp.einsum("btng,gbtnv->btnv", gates, jnp.stack([coarse, fine, near])))


class Model(nnx.Module):
    def __init__(self, length: int, dtype: Any, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(VOCABULARY, WIDTH, dtype=dtype, rngs=rngs)
        self.place = nnx.Embed(length, WIDTH, dtype=dtype, rngs=rngs)
        self.norm = nnx.RMSNorm(WIDTH, dtype=dtype, rngs=rngs)
        self.attention = NativeSparseAttention(dtype, rngs)
        self.head = nnx.Linear(WIDTH, VOCABULARY, dtype=dtype, rngs=rngs)

    def __call__(self, text: jax.Array) -> jax.Array:
        x = self.norm(self.embed(text[:, :-1]) + self.place(jnp.arange(text.shape[1] - 1)[None]))
        logits = self.head(x + jax.nn.gelu(self.attention(x))).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, text[:, 1:]).mean()


@nnx.jit
def step(model: Model, optimizer: nnx.Optimizer, text: jax.Array) -> jax.Array:
    loss, gradients = nnx.value_and_grad(lambda model: model(text))(model)
    optimizer.update(model, gradients)
    return loss


def train(text: bytes, steps: int, batch: int, length: int, dtype: Any) -> np.ndarray:
    """The loss of each step."""
    model, draw = Model(length, dtype, nnx.Rngs(0)), np.random.default_rng(0)
    optimizer = nnx.Optimizer(model, optax.adam(3e-3), wrt=nnx.Param)
    windows = np.lib.stride_tricks.sliding_window_view(np.frombuffer(text, np.uint8), length + 1)
    batches = (jnp.asarray(draw.choice(windows, batch), jnp.int32) for _ in range(steps))
    return np.stack([step(model, optimizer, each) for each in batches])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    steps = parser.parse_args().steps
    dtype = jnp.bfloat16 if jax.default_backend() == "gpu" else jnp.float32
    losses = train(Path(argparse.__file__).read_bytes(), steps, 8, 128, dtype)
    for number in range(0, steps, 20):
        print(f"step {number}: loss {losses[number]:.3f}")


if __name__ == "__main__":
    main()
