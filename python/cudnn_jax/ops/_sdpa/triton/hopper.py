"""When Hopper's own kernels run, and their launches."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from cudnn_jax._primitive.config import Settings
from cudnn_jax._primitive.declaration import Arrays
from cudnn_jax._runtime import kernels
from cudnn_jax.ops._hardware import has_hopper
from cudnn_jax.ops._sdpa.options import Options
from cudnn_jax.ops._sdpa.positions import Side
from cudnn_jax.ops._sdpa.triton.launches import Launches, parts_of
from cudnn_jax.ops._sdpa.triton.problem import HOPPER_WIDTH, LARGEST_TILE, WARPGROUP_ROWS, Tiling

_KERNELS = "cudnn_jax.ops._sdpa.triton.kernels.hopper"
_FORWARD = Tiling(LARGEST_TILE, LARGEST_TILE, warps=4, stages=2)
_BACKWARD = Tiling(LARGEST_TILE, WARPGROUP_ROWS, warps=4, stages=2)
_SHORTEST = 1024  # Shorter jobs spend too long on beginning and ending.
_FEWEST_TOKENS = 2**15  # Over all heads: two jobs for nearly every processor.
# Where so many queries see a key, a job for each head saves more in L2 than their sum costs.
_LONG_REACH = 8192


def is_plain_and_large(arrays: Mapping[str, Any], options: Options) -> bool:
    """In 16 bits, with neither dropout nor a function of the scores."""
    query, key = arrays["query"], arrays["key"]
    return (
        query.dtype in (jnp.bfloat16, jnp.float16)
        and not (arrays.keys() & {"slopes", "seeds"} or options.softcap or options.score_mod)
        and math.prod(query.shape[::2]) * min(query.shape[1], key.shape[1]) >= _FEWEST_TOKENS
    )


def serves(arrays: Mapping[str, Any], options: Options, settings: Settings) -> bool:
    query, key, value = (arrays[name] for name in ("query", "key", "value"))
    return (
        is_plain_and_large(arrays, options)
        and "bias" not in arrays
        and all(kernels.power_of_two(x.shape[3]) == HOPPER_WIDTH for x in (key, value))
        and min(query.shape[1], key.shape[1]) >= _SHORTEST
        and (options.block_size or LARGEST_TILE) >= LARGEST_TILE
        and not ("d_out" in arrays and settings.reproducible)
        and has_hopper(settings)
    )


def forward(launches: Launches, writes: Mapping[str, Any]) -> Arrays:
    return _launch(launches, "forward:resident_forward", "query", launches.reads, writes, _FORWARD)


def backward(launches: Launches, reads: Arrays, lse: jax.Array) -> Arrays:
    problem, parts = launches.problem, _parts(launches)

    def in_parts(x: jax.Array) -> Any:
        return jax.ShapeDtypeStruct((*x.shape[:3], parts, x.shape[3]), x.dtype)

    tiles = problem.batch * problem.queries.heads * problem.warpgroup_tiles
    writes = {f"d_{name}": in_parts(reads[name]) for name in ("key", "value")}
    writes["sums"] = jax.ShapeDtypeStruct((tiles, WARPGROUP_ROWS * HOPPER_WIDTH), jnp.float32)
    tiling = dataclasses.replace(_BACKWARD, members=problem.group // parts)
    results = _launch(launches, "backward:resident_backward", "key", reads, writes, tiling)
    d_query = launches.request.run(
        f"{_KERNELS}.backward:round_query_gradient",
        {"sums": results.pop("sums"), "lse": lse},
        {"d_query": reads["query"]},
        [tiles],
        warps=8,
        P=problem,
    )
    return d_query | {n: x[:, :, :, 0] if parts == 1 else x.sum(3) for n, x in results.items()}


def _parts(launches: Launches) -> int:
    """The jobs among which the query heads of a tile of keys are shared out."""
    problem, kinds = launches.problem, launches.kinds
    if kinds is not None and kinds.shape[1] > problem.keys.heads:
        return problem.group  # The heads of a job follow one plan.
    reach = problem.queries.length
    if problem.keys_before is not None and problem.keys_after is not None:
        reach = min(reach, problem.keys_before + 1 + problem.keys_after)
    if kinds is None and reach >= _LONG_REACH:
        return problem.group
    blocks = kernels.blocks(problem.keys.length, _BACKWARD.held)
    return parts_of(problem.group, problem.batch * problem.keys.heads * blocks)


def _launch(
    launches: Launches,
    kernel: str,
    side: Side,
    reads: Arrays,
    writes: Mapping[str, Any],
    tiling: Tiling,
) -> Arrays:
    plan, route = launches.route(side)
    tiling = launches.scheduled(tiling, route)
    results = launches.request.run(
        f"{_KERNELS}.{kernel}",
        reads | plan,
        {**writes, "counter": jax.ShapeDtypeStruct((1,), jnp.int32)},
        [min(tiling.jobs, kernels.PROCESSORS)],
        zeroed={"counter", *writes.keys() & {"sums"}},
        P=launches.problem,
        T=tiling,
        R=route,
    )
    return {name: results[name] for name in writes}
