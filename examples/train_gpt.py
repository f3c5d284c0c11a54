"""Trains a byte-level transformer, with attention from cudnn-jax, and prints a sample.

--block puts linear attention in its place. With no file it learns from the source of Python's
standard library.
"""

import argparse
import dataclasses
import functools
import json
import statistics
import sysconfig
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import cudnn_jax
from cudnn_jax.flax.nnx import GatedDeltaNet, KimiDeltaAttention, dot_product_attention

VOCABULARY = 256
REPORTS = 20
SAMPLE_BYTES = 300
LINEAR_BLOCKS = {"kda": KimiDeltaAttention, "gdn": GatedDeltaNet}


@dataclasses.dataclass(frozen=True)
class Size:
    layers: int
    width: int
    heads: int
    context: int
    batch: int
    steps: int
    learning_rate: float
    dtype: str
    block: str = "softmax"


GPU_SIZE = Size(6, 512, 8, context=2048, batch=16, steps=400, learning_rate=1e-3, dtype="bfloat16")
CPU_SIZE = Size(2, 96, 3, context=96, batch=16, steps=400, learning_rate=4e-3, dtype="float32")


def rotate(x: jax.Array) -> jax.Array:
    """Rotary position embedding of `[batch, length, heads, head_dim]`."""
    half = x.shape[-1] // 2
    angles = jnp.outer(jnp.arange(x.shape[1]), 10_000 ** (-jnp.arange(half) / half))[None, :, None]
    cos, sin, (a, b) = jnp.cos(angles), jnp.sin(angles), jnp.split(x, 2, -1)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1).astype(x.dtype)


def rotary_attention(query: jax.Array, key: jax.Array, value: jax.Array, **options: Any) -> Any:
    options["is_causal"] = True
    return dot_product_attention(rotate(query), rotate(key), value, **options)


class Block(nnx.Module):
    def __init__(self, size: Size, rngs: nnx.Rngs) -> None:
        common: dict[str, Any] = {"dtype": size.dtype, "rngs": rngs}
        self.attention_norm = nnx.RMSNorm(size.width, **common)
        layer: Any = LINEAR_BLOCKS.get(size.block) or functools.partial(
            nnx.MultiHeadAttention, attention_fn=rotary_attention
        )
        self.attention = layer(size.heads, size.width, decode=False, **common)
        self.mlp_norm = nnx.RMSNorm(size.width, **common)
        self.up = nnx.Linear(size.width, 4 * size.width, **common)
        self.down = nnx.Linear(4 * size.width, size.width, **common)

    def __call__(self, x: jax.Array) -> jax.Array:
        x += self.attention(self.attention_norm(x))
        return x + self.down(jax.nn.gelu(self.up(self.mlp_norm(x))))


class Transformer(nnx.Module):
    def __init__(self, size: Size, rngs: nnx.Rngs) -> None:
        common: dict[str, Any] = {"dtype": size.dtype, "rngs": rngs}
        # Not nnx.Embed: its gradient is a scatter, which crawls when all tokens share a few rows.
        self.embed = nnx.Linear(VOCABULARY, size.width, use_bias=False, **common)
        self.blocks = nnx.Sequential(*(Block(size, rngs) for _ in range(size.layers)))
        self.norm = nnx.RMSNorm(size.width, **common)
        self.head = nnx.Linear(size.width, VOCABULARY, **common)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = self.embed(jax.nn.one_hot(tokens, VOCABULARY))
        return self.head(self.norm(self.blocks(x))).astype(jnp.float32)


def train(model: Transformer, text: np.ndarray, size: Size, seed: int) -> dict[str, Any]:
    """Updates `model`, and returns every step's loss and the median time of a step."""
    graph, weights = nnx.split(model)
    schedule = optax.warmup_cosine_decay_schedule(
        0, size.learning_rate, size.steps // 10, size.steps, size.learning_rate / 10
    )
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule, b2=0.95))
    state = weights, optimizer.init(weights)

    def loss_of(weights: Any, windows: jax.Array) -> jax.Array:
        logits = nnx.merge(graph, weights)(windows[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, windows[:, 1:]).mean()

    @jax.jit
    def step(state: Any, windows: jax.Array) -> tuple[Any, jax.Array]:
        weights, moments = state
        loss, gradients = jax.value_and_grad(loss_of)(weights, windows)
        updates, moments = optimizer.update(gradients, moments, weights)
        return (optax.apply_updates(weights, updates), moments), loss

    rng = np.random.default_rng(seed)

    def draw() -> np.ndarray:
        starts = rng.integers(len(text) - size.context, size=(size.batch, 1))
        return text[starts + np.arange(size.context + 1)].astype(np.int32)

    ran = {choice.op: choice.implementation for choice in cudnn_jax.explain(step, state, draw())}
    print("attention:", ", ".join(f"{op} on {name}" for op, name in ran.items()))
    print("compiling...", flush=True)
    jax.block_until_ready(step(state, draw()))

    losses, seconds = [], []
    for part in np.array_split(np.arange(size.steps), min(REPORTS, size.steps)):
        start, pending = time.perf_counter(), []
        for _ in part:
            state, loss = step(state, draw())
            pending.append(loss)
        losses += [float(loss) for loss in pending]
        seconds.append((time.perf_counter() - start) / len(part))
        print(
            f"step {len(losses):>5}/{size.steps}  loss {np.mean(losses[-len(part) :]):.3f}  "
            f"{size.batch * size.context / seconds[-1]:>11,.0f} tokens/s",
            flush=True,
        )
    nnx.update(model, state[0])
    return {"implementations": ran, "losses": losses, "step_seconds": statistics.median(seconds)}


def sample(model: Transformer, prompt: np.ndarray, seed: int) -> bytes:
    """Continues `prompt`, which fills the model's context."""

    @jax.jit
    def generate(model: Transformer, window: jax.Array, keys: jax.Array) -> jax.Array:
        def extend(window: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
            token = jax.random.categorical(key, model(window[None])[0, -1] / 0.7)
            return jnp.append(window[1:], token), token

        return jax.lax.scan(extend, window, keys)[1]

    keys = jax.random.split(jax.random.key(seed), SAMPLE_BYTES)
    return bytes(generate(model, prompt.astype(np.int32), keys).tolist())


def read_text(file: Path | None) -> np.ndarray:
    files = [file] if file else sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return np.frombuffer(b"".join(each.read_bytes() for each in files), np.uint8)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, help="the text to learn")
    parser.add_argument("--implementation", choices=["cudnn", "xla"], help="default: the best")
    parser.add_argument("--block", choices=["softmax", *LINEAR_BLOCKS], help="default: softmax")
    for name in ("steps", "batch", "context", "layers"):
        parser.add_argument(f"--{name}", type=positive)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", type=Path, help="write the losses and the step time here")
    arguments = parser.parse_args()

    size = CPU_SIZE if jax.default_backend() == "cpu" else GPU_SIZE
    chosen = {name: x for name, x in vars(arguments).items() if x and hasattr(size, name)}
    size = dataclasses.replace(size, **chosen)
    try:
        text = read_text(arguments.file)
    except OSError as error:
        parser.error(f"cannot read {error.filename}: {error.strerror}")
    if len(text) <= size.context:
        parser.error(f"the text has {len(text)} bytes; it needs more than --context {size.context}")

    model = Transformer(size, nnx.Rngs(arguments.seed))
    parameters = sum(x.size for x in jax.tree.leaves(nnx.state(model)))
    print(f"{parameters:,} parameters, {len(text):,} bytes of text, {jax.devices()[0].device_kind}")
    settings = {"implementation": arguments.implementation} if arguments.implementation else {}
    with cudnn_jax.config(**settings):
        try:
            record = train(model, text, size, arguments.seed)
        except cudnn_jax.UnsupportedError as error:
            parser.exit(1, f"{error}\n")
        if arguments.json:
            arguments.json.write_text(json.dumps(record))
        written = sample(model, text[-size.context :], arguments.seed)
    printable = (
        c if c.isprintable() or c == "\n" else " " for c in written.decode(errors="replace")
    )
    print(f"\nsample:\n{''.join(printable)}")


if __name__ == "__main__":
    main()
