"""The indexer on our kernels."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from cudnn_jax._primitive.declaration import Arrays, Request, primal
from cudnn_jax._primitive.precision import wide
from cudnn_jax._runtime import kernels
from cudnn_jax._runtime.step import Unsupported
from cudnn_jax.ops import _hardware
from cudnn_jax.ops._sparse.top_k import definition as selection
from cudnn_jax.ops._sparse.top_k import triton as selection_kernel
from cudnn_jax.ops._sparse.top_k.parts import ROWS_TO_FILL_A_GPU, in_parts
from cudnn_jax.ops.dsa._indexer import definition
from cudnn_jax.ops.dsa._indexer.definition import Options

WIDEST, MOST_HEADS = 256, 128
# For 16-bit heads of 128: the rows of queries and heads in a tile, its keys, warps and stages.
_TILES = {
    "score": (256, 64, 4, 3),
    "score_listed": (16, 64, 4, 3),
    "query_gradient": (64, 64, 4, 3),
    "query_gradient_listed": (16, 64, 4, 2),
    "key_gradient": (64, 64, 4, 3),
}
_LONGEST_SPAN, _SHORTEST_SPAN = 8192, 256
_ENOUGH_PROGRAMS = 8 * kernels.PROCESSORS


@dataclasses.dataclass(frozen=True)
class Problem:
    length: int
    keys: int
    columns: int
    """Of the scores: the keys, or the slots of a list."""
    heads: int
    width: int
    scale: float
    group: int
    """The queries of a tile."""
    tile_heads: int
    tile_width: int
    tile_keys: int
    warps: int
    stages: int

    @property
    def groups(self) -> int:
        return kernels.blocks(self.length, self.group)

    @property
    def key_tiles(self) -> int:
        return kernels.blocks(self.keys, self.tile_keys)


def forward(arrays: Arrays, options: Options, request: Request, *, fills: bool = True) -> Arrays:
    """Unless it `fills`, the scores of hidden keys are left unwritten."""
    problem, batch = _problem("score", arrays, options), len(arrays["query"])
    tiles, span = batch * problem.groups, _LONGEST_SPAN
    while (
        span > _SHORTEST_SPAN and tiles * kernels.blocks(problem.columns, span) < _ENOUGH_PROGRAMS
    ):
        span //= 2
    out = jax.ShapeDtypeStruct((batch, problem.length, problem.columns), jnp.float32)
    programs = tiles * kernels.blocks(problem.columns, span)
    return _run(request, "score", arrays, {"out": out}, programs, problem, SPAN=span, FILLS=fills)


def top_k(arrays: Arrays, options: tuple[Options, selection.Options], request: Request) -> Arrays:
    scoring, picking = options

    def pick(part: Arrays) -> Arrays:
        scores = forward(part, scoring, request, fills=False)["out"]
        given = {"scores": scores, "starts": part["starts"], "ends": part["ends"]}
        return selection_kernel.forward(given, picking, request)

    blank = definition.blank(arrays, picking)
    return in_parts(pick, arrays, blank, arrays["key"].shape[1], ROWS_TO_FILL_A_GPU)


def backward(arrays: Arrays, options: Options, request: Request) -> Arrays:
    if arrays["key"].dtype == jnp.float16:  # It lacks the range of the float32 cotangents.
        widened = arrays | {name: wide(arrays[name]) for name in ("query", "key")}
        found = backward(widened, options._replace(precision=jax.lax.Precision.DEFAULT), request)
        return {name: x.astype(arrays[primal(name)].dtype) for name, x in found.items()}
    reads, key = {name: x for name, x in arrays.items() if name != "out"}, arrays["key"]
    writes: dict[str, Any] = {
        f"d_{name}": arrays[name] for name in ("query", "weights") if f"d_{name}" in request.wanted
    }
    gradients = {}
    if "d_key" in request.wanted and "indices" not in arrays:
        gradients["d_key"] = _key_gradient(reads, options, request)
    elif "d_key" in request.wanted:
        _hardware.require_atomics(request)
        writes["d_key"] = jax.ShapeDtypeStruct(key.shape, jnp.float32)
    if writes:
        problem = _problem("query_gradient", arrays, options)
        programs, zeroed = len(key) * problem.groups, {"d_key"} & writes.keys()
        gradients |= _run(
            request, "query_gradient", reads, writes, programs, problem, zeroed=zeroed
        )
    return {name: x.astype(key.dtype) if name == "d_key" else x for name, x in gradients.items()}


def _key_gradient(reads: Arrays, options: Options, request: Request) -> jax.Array:
    problem, key = _problem("key_gradient", reads, options), reads["key"]
    tiles = len(key) * problem.key_tiles
    parts = min(kernels.blocks(_ENOUGH_PROGRAMS, tiles), kernels.blocks(problem.groups, 16))

    first_keys = problem.tile_keys * jnp.arange(problem.key_tiles, dtype=jnp.int32)[None, :, None]
    starts, ends = reads["starts"][:, None], reads["ends"][:, None]
    sees = (starts < first_keys + problem.tile_keys) & (ends > jnp.maximum(starts, first_keys))
    groups = jax.lax.broadcasted_iota(jnp.int32, sees.shape, 2) // problem.group
    reads = reads | {
        "first_groups": jnp.where(sees, groups, problem.groups).min(2),
        "end_groups": jnp.where(sees, groups + 1, 0).max(2),
    }
    writes = {"parts": jax.ShapeDtypeStruct((parts, *key.shape), jnp.float32)}
    found = _run(request, "key_gradient", reads, writes, tiles * parts, problem, PARTS=parts)
    return found["parts"].sum(0)


def _problem(function: str, arrays: Arrays, options: Options) -> Problem:
    query, keys = arrays["query"], arrays["key"].shape[1]
    _, length, heads, width = query.shape
    _hardware.require_tensor_cores(query, options.precision)
    if width > WIDEST or heads > MOST_HEADS or max(length, keys) > 2**30:
        raise Unsupported(f"it takes at most {MOST_HEADS} heads of {WIDEST}, and 2**30 tokens")
    is_listed = "indices" in arrays
    rows, tile_keys, warps, stages = _TILES[function + "_listed" * is_listed]
    tile_width, tile_heads = max(kernels.power_of_two(width), 16), kernels.power_of_two(heads)
    bulk = max(tile_width * query.dtype.itemsize // 256, 1)
    if bulk > 1:
        rows, tile_keys, stages = max(rows // bulk, 16), tile_keys // bulk, 2
    group = 1 if is_listed else min(max(rows // tile_heads, 1), kernels.power_of_two(length))
    columns = arrays["indices"].shape[2] if is_listed else keys
    tile = group, max(tile_heads, 16 // group), tile_width, tile_keys, warps, stages
    return Problem(length, keys, columns, heads, width, options.scale, *tile)


def _run(
    request: Request,
    function: str,
    reads: Arrays,
    writes: Any,
    programs: int,
    problem: Problem,
    **others: Any,
) -> Arrays:
    name = f"cudnn_jax.ops.dsa._indexer.kernels:{function}"
    return request.run(name, reads, writes, [programs], warps=problem.warps, P=problem, **others)
