"""How long it takes to lower a fused function: tuned, from the disk cache, and at new shapes."""

import gc
import json
import os
import subprocess
import sys
import tempfile
import time
from typing import Any

import jax
import jax.numpy as jnp

import cudnn_jax

NEW_SHAPES = 20


def _dense(x: jax.Array, weight: jax.Array, bias: jax.Array) -> jax.Array:
    return jax.nn.gelu(x @ weight + bias)


def _conv(x: jax.Array, weight: jax.Array, bias: jax.Array) -> jax.Array:
    numbers = ("NHWC", "HWIO", "NHWC")
    y = jax.lax.conv_general_dilated(x, weight, (1, 1), "SAME", dimension_numbers=numbers)
    return jax.nn.silu(y + bias)


_GRAPHS: dict[str, Any] = {
    "matmul/gelu": (_dense, (16384, 1024), (1024, 4096)),
    "conv/silu": (_conv, (128, 56, 56, 128), (3, 3, 128, 128)),
}


def measure() -> dict[str, dict[str, float]]:
    """Milliseconds. It has to run before this process takes the GPU's memory."""
    times: dict[str, dict[str, float]] = {name: {} for name in _GRAPHS}
    with tempfile.TemporaryDirectory() as folder:
        # The second variable keeps the driver from remembering compiled code.
        variables = os.environ | {"CUDNN_JAX_CACHE_DIR": folder, "CUDA_CACHE_DISABLE": "1"}
        for stage in ("cold", "cached"):
            command = [sys.executable, "-m", __spec__.name, stage]
            output = subprocess.run(command, env=variables, check=True, stdout=subprocess.PIPE)
            for name, found in json.loads(output.stdout).items():
                times[name] |= found
    return times


def _lower(function: Any, x: tuple[int, ...], weight: tuple[int, ...]) -> float:
    types = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in (x, weight, weight[-1:]))
    traced = jax.jit(cudnn_jax.graph.fuse(function, implementation="cudnn")).trace(*types)
    gc.collect()  # A full collection could otherwise fall into any one of the timings.
    start = time.perf_counter()
    traced.lower()
    return round((time.perf_counter() - start) * 1e3, 1)


def _stage(stage: str, function: Any, x: tuple[int, ...], weight: tuple[int, ...]) -> Any:
    with cudnn_jax.config(reproducible=True):  # Loads cuDNN's libraries.
        _lower(lambda *xs: jnp.tanh(function(*xs)), (2, *x[1:]), weight)
    times = {stage: _lower(function, x, weight)}
    if stage == "cached":
        with cudnn_jax.config(autotune=False):
            batches = [x[0], *(2 + x[0] * step // 13 for step in range(NEW_SHAPES))]
            first, *others = (_lower(function, (batch, *x[1:]), weight) for batch in batches)
        times |= {"first shape": first, "new shape": max(others)}
    return times


if __name__ == "__main__":
    print(json.dumps({name: _stage(sys.argv[1], *graph) for name, graph in _GRAPHS.items()}))
