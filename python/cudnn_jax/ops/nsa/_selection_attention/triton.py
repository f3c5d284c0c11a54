"""Selection attention on our kernels.

Blocks are cut into pieces that fit a tile. The forward pass and the queries' gradient hold
neighbouring queries, and visit each piece that any of them lists once. The keys' gradients hold a
piece, and visit the queries that list it.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from cudnn_jax._primitive.declaration import Arrays, Request
from cudnn_jax._primitive.precision import wide
from cudnn_jax._runtime import kernels
from cudnn_jax._runtime.step import Unsupported
from cudnn_jax.ops._hardware import require_tensor_cores
from cudnn_jax.ops.nsa._groups import SMALLEST_SIDE, WIDEST_HEAD, Groups
from cudnn_jax.ops.nsa._selection_attention.definition import Options, first_keys

MOST_PIECES = 1024
_KERNELS = "cudnn_jax.ops.nsa._selection_attention.kernels"
_MOST_QUERIES = 16  # A visit has a bit for each.
_LONGEST_CHUNK, _SHORTEST_CHUNK = 1024, 32
_ENOUGH_PROGRAMS = 16 * kernels.PROCESSORS
# For heads of up to 256 bytes, and for wider ones: the rows of queries, the keys and the stages.
# Two programs then fit on an H100's processor.
_TILES = {
    "attend": ((64, 64, 3), (64, 64, 2)),
    "query_gradient": ((64, 64, 2), (64, 32, 3)),
    "key_gradients": ((32, 64, 7), (32, 64, 5)),
}


@dataclasses.dataclass(frozen=True)
class Problem(Groups):
    value_width: int
    piece: int
    """Its keys."""
    slots: int
    """The pieces that a query lists."""

    @property
    def tile_keys(self) -> int:
        return max(kernels.power_of_two(self.piece), SMALLEST_SIDE)

    @property
    def tile_width(self) -> int:
        """Of the values."""
        return max(kernels.power_of_two(self.value_width), SMALLEST_SIDE)

    @property
    def visits(self) -> int:
        """The most that a tile of queries makes."""
        return self.queries * kernels.power_of_two(self.slots)

    @property
    def pairs(self) -> int:
        return self.batch * self.length * self.key_heads * self.slots

    @property
    def chunk(self) -> int:
        """The pairs that one program adds to the keys' gradients."""
        even = kernels.power_of_two(kernels.blocks(self.pairs, _ENOUGH_PROGRAMS))
        return min(max(even, _SHORTEST_CHUNK), _LONGEST_CHUNK)


def forward(arrays: Arrays, options: Options, request: Request) -> Arrays:
    query = arrays["query"]
    writes = {
        "out": jax.ShapeDtypeStruct((*query.shape[:3], arrays["value"].shape[3]), query.dtype),
        "lse": jax.ShapeDtypeStruct(query.shape[:3], jnp.float32),
    }
    reads = {name: arrays[name] for name in ("query", "key", "value", "ends")}
    return _visit("attend", reads, writes, *_pieces("attend", arrays, options), request)


def backward(arrays: Arrays, options: Options, request: Request) -> Arrays:
    reads = {name: arrays[name] for name in ("query", "key", "value", "ends", "lse", "d_out")}
    reads["deltas"] = (wide(arrays["out"]) * wide(arrays["d_out"])).sum(3) - arrays.get("d_lse", 0)
    gradients: Arrays = {}
    if "d_query" in request.wanted:
        lists = _pieces("query_gradient", arrays, options)
        gradients |= _visit("query_gradient", reads, {"d_query": arrays["query"]}, *lists, request)
    if names := [name for name in ("key", "value") if f"d_{name}" in request.wanted]:
        lists = _pieces("key_gradients", arrays, options)
        gradients |= _key_gradients(names, reads, *lists, request)
    return gradients


def _visit(
    kernel: str, reads: Arrays, writes: Any, firsts: jax.Array, problem: Problem, request: Request
) -> Arrays:
    lists, programs = {"firsts": firsts, "ends": reads["ends"]}, problem.programs
    plan = {
        "visits": jax.ShapeDtypeStruct((programs, problem.visits, 2), jnp.int32),
        "counts": jax.ShapeDtypeStruct((programs,), jnp.int32),
    }
    warps = kernels.blocks(problem.visits, 256)
    reads = reads | request.run(
        f"{_KERNELS}.queries:plan", lists, plan, [programs], warps=warps, P=problem
    )
    step = problem.step(f"{_KERNELS}.queries:{kernel}", reads, writes, programs)
    return request.launch(step, reads)


def _key_gradients(
    names: list[str], reads: Arrays, firsts: jax.Array, problem: Problem, request: Request
) -> Arrays:
    """Pairs of a piece and a query are sorted, and cut evenly, since all may list one block."""
    batch, _, head = (jax.lax.broadcasted_iota(jnp.int32, firsts.shape, axis) for axis in range(3))
    none = problem.batch * problem.keys * problem.key_heads
    pieces = jnp.where(firsts < 0, none, (batch * problem.keys + firsts) * problem.key_heads + head)
    pieces, pairs = jax.lax.sort_key_val(pieces.ravel(), jnp.arange(pieces.size, dtype=jnp.int32))
    sizes = jnp.minimum(reads["ends"][..., None, None] - firsts, problem.piece).ravel()[pairs]
    reads = {name: x for name, x in reads.items() if name != "ends"}
    reads |= {"pieces": pieces, "listers": pairs // problem.slots, "sizes": sizes}

    chunks = kernels.blocks(problem.pairs, problem.chunk)
    totals = {f"d_{n}": jax.ShapeDtypeStruct(reads[n].shape, jnp.float32) for n in names}
    spills = {
        f"{n}_spills": jax.ShapeDtypeStruct((chunks, problem.piece, reads[n].shape[3]), jnp.float32)
        for n in names
    }
    kernel = f"{_KERNELS}.keys:key_gradients"
    step = problem.step(kernel, reads, totals | spills, chunks, frozenset(totals))
    found = request.launch(step, reads)

    def with_spills(name: str) -> jax.Array:
        given = {"pieces": pieces, "spills": found[f"{name}_spills"], "earlier": found[f"d_{name}"]}
        added = request.run(
            f"{_KERNELS}.keys:add_spills",
            given,
            {"total": given["earlier"]},
            [chunks, kernels.blocks(reads[name].shape[3], 32)],
            aliases={"total": "earlier"},
            P=problem,
            WIDTH=reads[name].shape[3],
            STRIP=32,
        )
        return added["total"].astype(reads[name].dtype)

    return {f"d_{name}": with_spills(name) for name in names}


def _pieces(kernel: str, arrays: Arrays, options: Options) -> tuple[jax.Array, Problem]:
    """The first key of each listed piece, and the constants."""
    query, key, value_width = arrays["query"], arrays["key"], arrays["value"].shape[3]
    require_tensor_cores(query, options.precision)
    is_wide = max(key.shape[3], value_width) * query.dtype.itemsize > 256
    rows, longest, stages = _TILES[kernel][is_wide]
    longest = min(longest, 128 // query.dtype.itemsize)
    piece = next(size for size in range(longest, 0, -1) if options.block_size % size == 0)
    slots = arrays["indices"].shape[3] * (options.block_size // piece)
    if value_width > WIDEST_HEAD:
        raise Unsupported(f"it takes heads of at most {WIDEST_HEAD}")
    if slots > MOST_PIECES or slots * arrays["ends"].size * key.shape[2] > 2**30:
        raise Unsupported(f"it takes {MOST_PIECES} pieces of {piece} keys a list, and 2**30 in all")
    most = min(_MOST_QUERIES, MOST_PIECES // kernels.power_of_two(slots))
    sizes = {"value_width": value_width, "piece": piece, "slots": slots, "stages": stages}
    problem = Problem.of(query, key, options.scale, rows, most, **sizes)
    return first_keys(arrays, options.block_size, piece), problem
