"""Sparse attention on our kernels.

The backward pass is three ordinary products, since no processor holds all of its sums. The first
stores the weights and their cotangents for the other two, for a few queries at a time.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from cudnn_jax._primitive.declaration import Arrays, Request
from cudnn_jax._primitive.manual_axes import vary_together
from cudnn_jax._primitive.precision import wide
from cudnn_jax._runtime import kernels
from cudnn_jax._runtime.step import Unsupported
from cudnn_jax.ops._hardware import has_hopper, require_atomics, require_tensor_cores
from cudnn_jax.ops.dsa._sparse_attention import definition
from cudnn_jax.ops.dsa._sparse_attention.definition import Options

WIDEST_VALUE, WIDEST_REST = 512, 128
_WEIGHTS_AT_ONCE = 2**27
_CACHED_BYTES = 20 * 2**20
_SHORTEST_STRETCH, _MOST_STRETCHES = 256, 16


@dataclasses.dataclass(frozen=True)
class Tile:
    heads: int
    slots: int
    channels: int
    warps: int
    stages: int


_TILES = {
    "general:attend": Tile(32, 32, WIDEST_VALUE, warps=8, stages=3),
    "hopper:attend": Tile(64, 64, WIDEST_VALUE, warps=8, stages=2),
    "gradients:weigh": Tile(64, 128, 64, warps=4, stages=3),
    "gradients:query_gradient": Tile(128, 64, 128, warps=4, stages=5),
    "gradients:key_gradient": Tile(128, 64, 64, warps=4, stages=2),
}


@dataclasses.dataclass(frozen=True)
class Problem:
    rows: int
    length: int
    keys: int
    slots: int
    heads: int
    width: int
    value_width: int
    scale: float
    tile: Tile
    stretches: int
    """Lists mostly ascend, so the key gradients of one stretch of them all stay in the cache."""

    @property
    def head_tiles(self) -> int:
        return kernels.blocks(self.heads, self.tile.heads)

    @property
    def slot_tiles(self) -> int:
        return kernels.blocks(self.slots, self.tile.slots)

    @property
    def strips(self) -> int:
        return kernels.blocks(self.width, self.tile.channels)

    @property
    def rest(self) -> int:
        """The forward pass holds a key as its first `tile.channels`, and this many more."""
        more = self.width - self.tile.channels
        return max(kernels.power_of_two(more), 16) if more > 0 else 0


def forward(arrays: Arrays, options: Options, request: Request) -> Arrays:
    query, value_width = arrays["query"], options.value_dim
    suits_hopper = (
        query.dtype.itemsize == 2
        and value_width in (128, 256, 512)
        and query.shape[3] - value_width in (0, 64)
    )
    name = "hopper:attend" if suits_hopper and has_hopper(request.settings) else "general:attend"
    problem = _problem(name, arrays, options, value_width)
    if value_width > WIDEST_VALUE or problem.rest > WIDEST_REST:
        raise Unsupported(
            f"it takes values of at most {WIDEST_VALUE}, and keys at most {WIDEST_REST} wider"
        )
    writes = {
        "out": jax.ShapeDtypeStruct((*query.shape[:3], value_width), query.dtype),
        "lse": jax.ShapeDtypeStruct(query.shape[:3], jnp.float32),
    }
    reads = arrays | {"lengths": _lengths(arrays)}
    return _launch(name, reads, writes, [problem.rows * problem.head_tiles], problem, request)


def weights(arrays: Arrays, options: Options, request: Request) -> Arrays:
    problem = _problem("gradients:weigh", arrays, options)
    shape = *arrays["indices"].shape[:2], problem.head_tiles, problem.slots
    writes = {"sums": jax.ShapeDtypeStruct(shape, jnp.float32)}
    programs = problem.rows * problem.slot_tiles * problem.head_tiles
    found = _launch("gradients:weigh", arrays, writes, [programs], problem, request)
    return {"out": found["sums"].sum(2)}


def backward(arrays: Arrays, options: Options, request: Request) -> Arrays:
    lse = arrays["lse"]
    deltas = (wide(arrays["out"]) * wide(arrays["d_out"])).sum(3) - arrays.get("d_lse", 0)
    gradients = {}
    if "d_sinks" in request.wanted:
        shares = -jnp.exp(wide(arrays["sinks"])[None, None] - lse) * deltas
        d_sinks = jnp.where(lse == -jnp.inf, 0, shares).sum((0, 1))
        gradients["d_sinks"] = d_sinks.astype(arrays["sinks"].dtype)
    totals = {}
    if "d_query" in request.wanted:
        totals["d_query"] = jax.lax.empty(arrays["query"].shape, arrays["query"].dtype)
    if "d_key_value" in request.wanted:
        require_atomics(request)
        totals["d_key_value"] = jnp.zeros(arrays["key_value"].shape, jnp.float32)
    if not totals:
        return gradients

    batch, length, heads = lse.shape
    at_once = max(_WEIGHTS_AT_ONCE // (heads * arrays["indices"].shape[2]), 1)
    parts = kernels.blocks(batch * length, at_once)
    given = arrays | {"deltas": deltas, "lengths": _lengths(arrays)}
    add_part = functools.partial(
        _add_part, given, options, request, kernels.blocks(batch * length, parts)
    )
    totals = {name: vary_together([x, lse])[0] for name, x in totals.items()}
    totals = jax.lax.fori_loop(0, parts, add_part, totals)
    return gradients | {name: x.astype(arrays["query"].dtype) for name, x in totals.items()}


def _add_part(
    arrays: Arrays, options: Options, request: Request, rows: int, number: Any, totals: Arrays
) -> Arrays:
    """Adds the gradients of the `number`-th `rows` queries, in place."""

    def reads(*names: str) -> Arrays:
        first = jnp.asarray(number * rows, jnp.int32)[None]
        return {name: arrays[name] for name in (*names, "indices", "lengths")} | {"first": first}

    problem = _problem("gradients:weigh", arrays, options)
    stored = jax.ShapeDtypeStruct((rows, problem.heads, problem.slots), arrays["query"].dtype)
    writes = {"d_logits": stored} | ({"weights": stored} if "d_key_value" in totals else {})
    given = reads("query", "key_value", "lse", "d_out", "deltas")
    programs = rows * problem.slot_tiles * problem.head_tiles
    found = _launch("gradients:weigh", given, writes, [programs], problem, request)

    def add(kernel: str, given: Arrays, total: jax.Array) -> jax.Array:
        problem = _problem(kernel, arrays, options)
        stretches = problem.stretches if kernel.endswith("key_gradient") else 1
        grid = [rows * problem.strips * problem.head_tiles, stretches]
        given, aliases = given | {"earlier": total}, {"total": "earlier"}
        return _launch(kernel, given, {"total": total}, grid, problem, request, aliases)["total"]

    inputs = {
        "d_query": ("query_gradient", reads("key_value") | {"d_logits": found["d_logits"]}),
        "d_key_value": ("key_gradient", reads("query", "d_out") | found),
    }
    return {n: add(f"gradients:{inputs[n][0]}", inputs[n][1], x) for n, x in totals.items()}


def _lengths(arrays: Arrays) -> jax.Array:
    """Of each list, up to its last slot that is used."""
    slots = jax.lax.broadcasted_iota(jnp.int32, arrays["indices"].shape, 2)
    return jnp.where(definition.is_used(arrays), slots + 1, 0).max(2)


def _problem(kernel: str, arrays: Arrays, options: Options, channels: int = 0) -> Problem:
    """A tile has at most those `channels`, up to a power of two; by default the key's."""
    query, keys, slots = arrays["query"], arrays["key_value"].shape[1], arrays["indices"].shape[2]
    batch, length, heads, width = query.shape
    require_tensor_cores(query, options.precision)
    if batch * length > 2**30:
        raise Unsupported("it takes at most 2**30 queries")
    tile = _TILES[kernel]
    fitted = {"channels": min(tile.channels, max(kernels.power_of_two(channels or width), 16))}
    if not kernel.startswith("hopper"):
        most = tile.heads * 2 // query.dtype.itemsize
        fitted["heads"] = min(most, max(kernels.power_of_two(heads), 16))
    if query.dtype.itemsize > 2:
        fitted |= {"slots": tile.slots // 2, "stages": 2}
    sizes = batch * length, length, keys, slots, heads, width, options.value_dim
    needed = kernels.blocks(4 * keys * width, _CACHED_BYTES)
    stretches = min(needed, kernels.blocks(slots, _SHORTEST_STRETCH), _MOST_STRETCHES)
    return Problem(*sizes, options.scale, dataclasses.replace(tile, **fitted), stretches)


def _launch(
    kernel: str,
    reads: Arrays,
    writes: Any,
    grid: list[int],
    problem: Problem,
    request: Request,
    aliases: dict[str, str] | None = None,
) -> Arrays:
    name, warps = f"cudnn_jax.ops.dsa._sparse_attention.kernels.{kernel}", problem.tile.warps
    return request.run(name, reads, writes, grid, warps=warps, aliases=aliases, P=problem)
