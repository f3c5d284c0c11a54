"""Trains a Llama-style model of bytes with data, FSDP and tensor parallelism.

--style jit lets XLA place the collectives, shard_map writes them out, and pmap splits only the
batch. All three give the same losses. Without a GPU it runs on 8 CPU devices.
"""

import argparse
import dataclasses
import functools
import math
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from cudnn_jax.flax import nnx  # In place of `from flax import nnx`.

AXES = ("data", "fsdp", "tensor")
BATCH = jax.P(("data", "fsdp"))
VOCABULARY = 256
OPTIMIZER = optax.adamw(1e-3, b2=0.95)

Summed = Callable[[jax.Array], jax.Array]
"""Adds up the tensor-parallel parts of a product."""


@dataclasses.dataclass(frozen=True)
class Size:
    layers: int
    width: int
    head_dim: int
    context: int
    batch: int
    dtype: str


GPU_SIZE = Size(layers=8, width=1024, head_dim=64, context=2048, batch=8, dtype="bfloat16")
CPU_SIZE = Size(layers=1, width=64, head_dim=8, context=32, batch=8, dtype="float32")


def rotate(x: jax.Array) -> jax.Array:
    half = x.shape[-1] // 2
    angles = jnp.outer(jnp.arange(x.shape[1]), 10_000 ** (-jnp.arange(half) / half))[None, :, None]
    cos, sin, (a, b) = jnp.cos(angles), jnp.sin(angles), jnp.split(x, 2, -1)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1).astype(x.dtype)


def linear(size: Size, rngs: nnx.Rngs, spec: Any, *features: int, **options: Any) -> nnx.Linear:
    init = nnx.with_partitioning(nnx.initializers.lecun_normal(), spec)
    return nnx.Linear(
        *features, use_bias=False, kernel_init=init, dtype=size.dtype, rngs=rngs, **options
    )


class Block(nnx.Module):
    def __init__(self, size: Size, rngs: nnx.Rngs) -> None:
        width, self.head_dim = size.width, size.head_dim
        by_columns = functools.partial(linear, size, rngs, ("fsdp", "tensor"))
        by_rows = functools.partial(linear, size, rngs, ("tensor", "fsdp"))
        self.norms = nnx.List(nnx.RMSNorm(width, dtype=size.dtype, rngs=rngs) for _ in range(2))
        self.qkv = nnx.List(by_columns(width, width // sharing) for sharing in (1, 2, 2))
        self.out = by_rows(width, width)
        self.gate = by_columns(width, 3 * width, activation="silu")
        self.up, self.down = by_columns(width, 3 * width), by_rows(3 * width, width)

    def __call__(self, x: jax.Array, summed: Summed) -> jax.Array:
        hidden = self.norms[0](x)
        q, k, v = (layer(hidden).reshape(*x.shape[:2], -1, self.head_dim) for layer in self.qkv)
        mixed = nnx.dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
        normed = self.norms[1](x, pre_add=summed(self.out(jax.lax.collapse(mixed, 2))))
        return normed.sum + summed(self.down(self.gate(normed.out) * self.up(normed.out)))


class Llama(nnx.Module):
    def __init__(self, size: Size, rngs: nnx.Rngs) -> None:
        self.embed = linear(size, rngs, ("fsdp", None), VOCABULARY, size.width)
        self.blocks = nnx.List(Block(size, rngs) for _ in range(size.layers))
        self.norm = nnx.RMSNorm(size.width, dtype=size.dtype, rngs=rngs)
        self.head = linear(size, rngs, ("fsdp", None), size.width, VOCABULARY)

    def loss(self, windows: jax.Array, summed: Summed = lambda x: x) -> jax.Array:
        x = self.embed(jax.nn.one_hot(windows[:, :-1], VOCABULARY))
        for block in self.blocks:
            x = block(x, summed)
        logits = self.head(self.norm(x)).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, windows[:, 1:]).mean()


def sharded_loss(graph: Any, weights: Any, windows: jax.Array) -> jax.Array:
    return nnx.merge(graph, weights).loss(jax.lax.with_sharding_constraint(windows, BATCH))


def shard_mapped_loss(graph: Any, specs: Any, weights: Any, windows: jax.Array) -> jax.Array:
    def gathered(x: jax.Array, spec: jax.P) -> jax.Array:
        if "fsdp" not in spec:
            return x
        return jax.lax.all_gather(x, "fsdp", axis=spec.index("fsdp"), tiled=True)

    @jax.shard_map(in_specs=(specs, BATCH), out_specs=jax.P())
    def loss(weights: Any, windows: jax.Array) -> jax.Array:
        model = nnx.merge(graph, jax.tree.map(gathered, weights, specs))
        return jax.lax.pmean(model.loss(windows, lambda x: jax.lax.psum(x, "tensor")), BATCH[0])

    return loss(weights, windows)


def step(loss_of: Any, mean: Any, state: Any, windows: jax.Array) -> tuple[Any, jax.Array]:
    weights, moments = state
    loss, gradients = mean(jax.value_and_grad(loss_of)(weights, windows))
    updates, moments = OPTIMIZER.update(gradients, moments, weights)
    return (optax.apply_updates(weights, updates), moments), loss


def train(style: str, shape: tuple[int, ...], size: Size, batches: np.ndarray) -> list[float]:
    mesh = jax.make_mesh(shape, AXES, (jax.sharding.AxisType.Auto,) * 3)
    with jax.set_mesh(mesh):
        graph, weights = nnx.split(Llama(size, nnx.Rngs(0)))
        state = weights, OPTIMIZER.init(weights)

    if style == "pmap":
        mean = functools.partial(jax.lax.pmean, axis_name="data")
        whole = functools.partial(step, lambda w, windows: nnx.merge(graph, w).loss(windows), mean)
        run = jax.pmap(whole, "data", devices=list(mesh.devices.flat))
        state = jax.tree.map(lambda x: np.broadcast_to(x, (mesh.size, *x.shape)), state)
        batches = batches.reshape(len(batches), mesh.size, -1, size.context + 1)
    else:
        specs = jax.tree.map(lambda x: x.sharding.spec, weights)
        loss_of = {
            "jit": functools.partial(sharded_loss, graph),
            "shard_map": functools.partial(shard_mapped_loss, graph, specs),
        }[style]
        run = jax.jit(functools.partial(step, loss_of, lambda x: x), donate_argnums=0)

    losses = []
    with jax.set_mesh(None if style == "pmap" else mesh):
        for windows in batches:
            state, loss = run(state, windows)
            losses.append(float(np.mean(loss)))
            if len(losses) % 10 == 0:
                print(f"step {len(losses):>4}  loss {np.mean(losses[-10:]):.3f}", flush=True)
    return losses


def draw(size: Size, steps: int) -> np.ndarray:
    """Windows on the source of Python's standard library."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = np.frombuffer(b"".join(each.read_bytes() for each in files), np.uint8)
    starts = np.random.default_rng(0).integers(len(text) - size.context, size=(steps, size.batch))
    return text[starts[..., None] + np.arange(size.context + 1)].astype(np.int32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--style", choices=["jit", "shard_map", "pmap"], default="jit")
    parser.add_argument("--mesh", type=int, nargs=3, metavar=tuple(map(str.upper, AXES)))
    parser.add_argument("--steps", type=int, default=100)
    arguments = parser.parse_args()

    jax.config.update("jax_num_cpu_devices", 8)
    size, count = CPU_SIZE if jax.default_backend() == "cpu" else GPU_SIZE, jax.device_count()
    shape = tuple(arguments.mesh or ((count // 4, 2, 2) if count % 4 == 0 else (count, 1, 1)))
    if min(shape) < 1 or math.prod(shape) > count or 4 % shape[2] or size.width % shape[1]:
        parser.error(
            f"--mesh must fit {count} devices, with TENSOR 1, 2 or 4, and FSDP a power of 2"
        )
    size = dataclasses.replace(size, batch=math.lcm(size.batch, math.prod(shape)))
    print(f"{dict(zip(AXES, shape, strict=True))} on {jax.devices()[0].device_kind}")
    train(arguments.style, shape, size, draw(size, max(arguments.steps, 1)))


if __name__ == "__main__":
    main()
