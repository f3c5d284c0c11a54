"""Trains a byte model on DeepSeek's compressed sparse attention, and its indexer beside it.

Each query sees its latest tokens, and the compressed blocks that the indexer picks for it.
"""

import argparse
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from cudnn_jax.ops import dsa

VOCABULARY, WIDTH, HEADS, HEAD_DIM = 256, 128, 8, 128
INDEX_HEADS, INDEX_DIM = 4, 32
RATIO, PICKED, WINDOW = 4, 12, 4


class Compressor(nnx.Module):
    def __init__(self, width: int, dtype: Any, rngs: nnx.Rngs) -> None:
        self.values = nnx.Linear(WIDTH, 2 * width, dtype=dtype, rngs=rngs)
        self.logits = nnx.Linear(WIDTH, 2 * width, dtype=dtype, rngs=rngs)
        self.position_bias = nnx.Param(jnp.zeros((RATIO, 2 * width)))

    def __call__(self, x: jax.Array) -> jax.Array:
        inputs = self.values(x), self.logits(x), self.position_bias[...]
        return dsa.compressor_forward_jax(*inputs, overlap=True)


class SparseAttention(nnx.Module):
    def __init__(self, dtype: Any, rngs: nnx.Rngs) -> None:
        shared: Any = {"dtype": dtype, "rngs": rngs}
        self.query = nnx.LinearGeneral(WIDTH, (HEADS, HEAD_DIM), **shared)
        self.blocks = Compressor(HEAD_DIM, **shared)
        self.tokens = nnx.Linear(WIDTH, HEAD_DIM, **shared)
        self.sinks = nnx.Param(jnp.zeros(HEADS))
        self.out = nnx.LinearGeneral((HEADS, HEAD_DIM), WIDTH, axis=(-2, -1), **shared)
        self.index_query = nnx.LinearGeneral(WIDTH, (INDEX_HEADS, INDEX_DIM), **shared)
        self.index_key = Compressor(INDEX_DIM, **shared)
        self.index_weights = nnx.Linear(WIDTH, INDEX_HEADS, **shared)

    def __call__(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The output, and the indexer's loss, which trains nothing else."""
        fixed = jax.lax.stop_gradient(x)
        indexer = self.index_query(fixed), self.index_key(fixed), self.index_weights(fixed)
        scoring: Any = {"ratio": RATIO, "scale": (INDEX_HEADS * INDEX_DIM) ** -0.5}
        picked = dsa.indexer_top_k_forward_jax(*indexer, PICKED, **scoring)

        # The tokens follow the blocks as further keys.
        blocks, (batch, length, _) = self.blocks(x), x.shape
        latest = np.arange(length)[:, None] - np.arange(WINDOW)
        window = np.tile(np.where(latest < 0, -1, blocks.shape[1] + latest), (batch, 1, 1))
        keys, query = jnp.concatenate([blocks, self.tokens(x)], 1), self.query(x)
        out, lse = dsa.sparse_attention_forward_jax(
            query,
            keys,
            jnp.concatenate([picked, window], 2),
            sinks=self.sinks[...],
            return_residual=True,
        )
        target = dsa.sparse_attention_weights_forward_jax(query, keys, picked, lse=lse)
        return self.out(out), dsa.indexer_loss_forward_jax(
            *indexer, target, picked, **scoring
        ).mean()


class Model(nnx.Module):
    def __init__(self, length: int, dtype: Any, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(VOCABULARY, WIDTH, dtype=dtype, rngs=rngs)
        self.place = nnx.Embed(length, WIDTH, dtype=dtype, rngs=rngs)
        self.norm = nnx.RMSNorm(WIDTH, dtype=dtype, rngs=rngs)
        self.attention = SparseAttention(dtype, rngs)
        self.head = nnx.Linear(WIDTH, VOCABULARY, dtype=dtype, rngs=rngs)

    def __call__(self, text: jax.Array) -> tuple[jax.Array, jax.Array]:
        x = self.norm(self.embed(text[:, :-1]) + self.place(jnp.arange(text.shape[1] - 1)[None]))
        mixed, indexer_loss = self.attention(x)
        logits = self.head(x + jax.nn.gelu(mixed)).astype(jnp.float32)
        loss = optax.softmax_cross_entropy_with_integer_labels(logits, text[:, 1:]).mean()
        return loss, indexer_loss


@nnx.jit
def step(model: Model, optimizer: nnx.Optimizer, text: jax.Array) -> jax.Array:
    def objective(model: Model) -> tuple[jax.Array, jax.Array]:
        losses = jnp.stack(model(text))
        return losses.sum(), losses

    gradients, losses = nnx.grad(objective, has_aux=True)(model)
    optimizer.update(model, gradients)
    return losses


def train(text: bytes, steps: int, batch: int, length: int, dtype: Any) -> np.ndarray:
    """The model's loss and the indexer's, for each step."""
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
        print(f"step {number}: loss {losses[number, 0]:.3f}, the indexer's {losses[number, 1]:.3f}")


if __name__ == "__main__":
    main()
