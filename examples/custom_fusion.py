"""Writes a fusion that no library has, and times it against plain JAX."""

import argparse
import functools
import timeit

import jax
import jax.numpy as jnp

import cudnn_jax


def layer(x: jax.Array, weight: jax.Array, bias: jax.Array, cap: jax.Array) -> jax.Array:
    """A squared ReLU that levels off at a learned height."""
    y = jnp.square(jax.nn.relu(x @ weight + bias))
    return cap * jnp.tanh(y / cap)


fused_layer = cudnn_jax.graph.fuse(layer)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=16384 if jax.default_backend() == "gpu" else 16)
    shapes = (parser.parse_args().rows, 1024), (1024, 4096), (1, 4096), (1, 4096)
    keys = jax.random.split(jax.random.key(0), len(shapes))
    x, weight, bias, cap = map(jax.random.normal, keys, shapes)
    arrays = [each.astype(jnp.bfloat16) for each in (x, weight / 32, bias, 4 + jnp.abs(cap))]
    print(cudnn_jax.explain(fused_layer, *arrays))

    results = []
    for name, function in (("plain JAX", layer), ("fused", fused_layer)):
        run = functools.partial(jax.jit(function), *arrays)
        results.append(run().astype(jnp.float32))
        rounds = timeit.repeat(lambda: jax.block_until_ready([run() for _ in range(10)]), number=1)  # noqa: B023
        print(f"{name}: {min(rounds) / 10 * 1e6:,.0f} us")
    plain, fused = results
    print(f"relative difference: {jnp.linalg.norm(fused - plain) / jnp.linalg.norm(plain):.1e}")


if __name__ == "__main__":
    main()
