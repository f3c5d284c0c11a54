"""Trains a mixture of experts that predicts the next byte, with the experts split over devices.

Each device has its own tokens and its own experts. Without a GPU it runs on 4 CPU devices.
"""

import argparse
import functools
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from cudnn_jax.flax import nnx

AXIS = "experts"
CONTEXT, VOCABULARY, WIDTH, EXPERTS, TOP_K = 4, 256, 128, 8, 2
OPTIMIZER = optax.adam(3e-3)


class Model(nnx.Module):
    def __init__(self, dtype: Any, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(VOCABULARY, WIDTH // CONTEXT, dtype=dtype, rngs=rngs)
        self.experts = nnx.MixtureOfExperts(
            WIDTH, 2 * WIDTH, EXPERTS, TOP_K, axis_name=AXIS, dtype=dtype, rngs=rngs
        )
        self.head = nnx.Linear(WIDTH, VOCABULARY, dtype=dtype, rngs=rngs)

    def __call__(self, windows: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The loss on each window's last byte, and a penalty on experts that are used unevenly."""
        x = self.embed(windows[:, :-1]).reshape(-1, WIDTH)
        routing = self.experts.route(x)
        logits = self.head(x + self.experts(x, routing)).astype(jnp.float32)
        loss = optax.softmax_cross_entropy_with_integer_labels(logits, windows[:, -1]).mean()
        used = jax.nn.one_hot(routing.experts, EXPERTS).mean((0, 1))
        wanted = jax.nn.softmax(routing.logits).mean(0)
        loss, used, wanted = jax.lax.pmean((loss, used, wanted), AXIS)
        return loss, EXPERTS * used @ wanted


def train(text: bytes, devices: int, steps: int, batch: int, dtype: Any) -> list[float]:
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:devices]), (AXIS,))
    graph, weights = nnx.split(Model(dtype, nnx.Rngs(0)))
    specs = jax.tree.map(lambda x: jax.P(AXIS) if x.ndim == 3 else jax.P(), weights)
    weights = jax.device_put(weights, jax.tree.map(lambda s: jax.NamedSharding(mesh, s), specs))

    @functools.partial(jax.shard_map, mesh=mesh, in_specs=(specs, jax.P(AXIS)), out_specs=jax.P())
    def objective(weights: Any, windows: jax.Array) -> tuple[jax.Array, jax.Array]:
        loss, imbalance = nnx.merge(graph, weights)(windows)
        return loss + 0.01 * imbalance, loss

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(weights: Any, state: Any, windows: jax.Array) -> tuple[Any, Any, jax.Array]:
        gradients, loss = jax.grad(objective, has_aux=True)(weights, windows)
        updates, state = OPTIMIZER.update(gradients, state)
        return optax.apply_updates(weights, updates), state, loss

    windows = np.lib.stride_tricks.sliding_window_view(np.frombuffer(text, np.uint8), CONTEXT + 1)
    state, draw, losses = OPTIMIZER.init(weights), np.random.default_rng(0), []
    for _ in range(steps):
        weights, state, loss = step(weights, state, draw.choice(windows, batch).astype(np.int32))
        losses.append(float(loss))
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    steps = parser.parse_args().steps
    jax.config.update("jax_num_cpu_devices", 4)
    devices = int(np.gcd(jax.device_count(), EXPERTS))
    dtype = jnp.bfloat16 if jax.default_backend() == "gpu" else jnp.float32
    losses = train(Path(argparse.__file__).read_bytes(), devices, steps, 1024, dtype)
    print(f"{EXPERTS // devices} experts on each of {devices} devices")
    for number in range(0, steps, 20):
        print(f"step {number}: loss {losses[number]:.3f}")


if __name__ == "__main__":
    main()
