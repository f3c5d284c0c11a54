"""The compressor on our kernels."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from cudnn_jax._primitive.declaration import Arrays, Request
from cudnn_jax._runtime import kernels
from cudnn_jax._runtime.step import Unsupported
from cudnn_jax.ops.dsa._compressor import definition
from cudnn_jax.ops.dsa._compressor.definition import Options

LARGEST_WINDOW = 256
# For each pass: the elements that a warp holds, and the entries that a program takes at most.
_SHARES = {"forward": (2048, 1), "backward": (1024, 32)}
_LEAST_STRIP, _STAGES = 32, 3
_ENOUGH_WARPS = 4 * kernels.PROCESSORS


@dataclasses.dataclass(frozen=True)
class Problem:
    length: int
    width: int
    ratio: int
    halves: int
    entries: int
    window: int
    """The tokens that an entry pools, up to a power of two."""
    strip: int
    """The channels of a program."""
    strips: int
    run: int
    """The entries of a program."""
    runs: int
    """In a row. They cover the tokens that no entry takes, too."""
    warps: int
    stages: int


def forward(arrays: Arrays, options: Options, request: Request) -> Arrays:
    problem = _problem("forward", arrays, options)
    shape = len(arrays["x"]), problem.entries, problem.width
    writes = {"out": jax.ShapeDtypeStruct(shape, arrays["x"].dtype)}
    return _launch("forward", _reads(arrays, problem), writes, problem, request)


def backward(arrays: Arrays, options: Options, request: Request) -> Arrays:
    problem, bias = _problem("backward", arrays, options), arrays["position_bias"]
    reads = _reads(arrays, problem) | {"d_out": arrays["d_out"]}
    if "positions" in arrays and {"d_x", "d_logits"} & {*request.wanted}:
        reads["uses"] = _uses(arrays["positions"], problem.ratio)
    writes: dict[str, Any] = {
        f"d_{name}": arrays[name] for name in ("x", "logits") if f"d_{name}" in request.wanted
    }
    if "d_position_bias" in request.wanted:
        parts = len(arrays["x"]) * problem.runs
        writes["bias_parts"] = jax.ShapeDtypeStruct((parts, *bias.shape), jnp.float32)
    gradients = _launch("backward", reads, writes, problem, request)
    if "bias_parts" in gradients:
        gradients["d_position_bias"] = gradients.pop("bias_parts").sum(0).astype(bias.dtype)
    return gradients


def _uses(positions: jax.Array, ratio: int) -> jax.Array:
    """For each token, how many of its own block and the next are full."""
    tokens = jax.lax.broadcasted_iota(jnp.int32, positions.shape, 1)
    own, following = (definition.has_full_blocks(positions, tokens, ratio, n) for n in (1, 2))
    return own.astype(jnp.int32) + following.astype(jnp.int32)


def _reads(arrays: Arrays, problem: Problem) -> Arrays:
    reads = {name: arrays[name] for name in ("x", "logits", "position_bias")}
    if "positions" in arrays:
        first, follows = definition.blocks(arrays["positions"], problem.ratio)
        reads["blocks"] = 2 * first + follows.astype(jnp.int32)
    return reads


def _problem(function: str, arrays: Arrays, options: Options) -> Problem:
    (batch, length, channels), ratio = arrays["x"].shape, len(arrays["position_bias"])
    width, window = channels // options.halves, kernels.power_of_two(ratio * options.halves)
    if window > LARGEST_WINDOW or length >= 2**30:
        raise Unsupported(f"it pools at most {LARGEST_WINDOW} tokens, in rows under 2**30")
    held, run = _SHARES[function]
    strip = min(max(held // window, _LEAST_STRIP), kernels.power_of_two(width))
    warps, strips = kernels.blocks(window * strip, held), kernels.blocks(width, strip)
    blocks = kernels.blocks(length, ratio)
    while run > 1 and batch * strips * warps * kernels.blocks(blocks, run) < _ENOUGH_WARPS:
        run //= 2
    sizes = length, width, ratio, options.halves, length // ratio
    return Problem(*sizes, window, strip, strips, run, kernels.blocks(blocks, run), warps, _STAGES)


def _launch(
    function: str, reads: Arrays, writes: Any, problem: Problem, request: Request
) -> Arrays:
    grid = [len(reads["x"]) * problem.runs * problem.strips]
    name = f"cudnn_jax.ops.dsa._compressor.kernels:{function}"
    return request.run(name, reads, writes, grid, warps=problem.warps, P=problem)
