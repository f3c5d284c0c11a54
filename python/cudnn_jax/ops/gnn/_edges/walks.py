"""A walk over each node's edges, as two launches: the walk, and the merging of long lists."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from cudnn_jax._primitive.declaration import Arrays, Request
from cudnn_jax._runtime import kernels
from cudnn_jax.ops.gnn._edges.ends import Ends, take
from cudnn_jax.ops.gnn._edges.plain import Activation

_KERNELS = "cudnn_jax.ops.gnn._edges.kernels"
# Of a warp's tile: its elements, its channels, its edges, and those of one node.
_TILE, _WIDEST_TILE, _MOST_EDGES, _LONGEST_TILE = 512, 256, 128, 16
_SHORTEST_CHUNK, _LONGEST_CHUNK, _CHUNKS = 64, 1024, 8192


@dataclasses.dataclass(frozen=True)
class Problem:
    nodes: int
    edges: int
    heads: int
    width: int
    reduction: str
    """One of "sum", "mean", "max" and "min"."""
    table_rows: int
    table_heads: int
    held_heads: int
    weight_rows: int
    weight_heads: int
    activation: str
    alpha: float
    takes_slope: bool
    """Whether a term is the activation's slope, rather than its value."""

    @property
    def tile_width(self) -> int:
        return min(kernels.power_of_two(self.width), _WIDEST_TILE)

    @property
    def tile_heads(self) -> int:
        return min(kernels.power_of_two(self.heads), _WIDEST_TILE // self.tile_width)

    @property
    def tile_pairs(self) -> int:
        """Its nodes times its edges."""
        words = 2 if self.picks else 1
        return min(_TILE // (self.tile_heads * self.tile_width * words), _MOST_EDGES)

    @property
    def tile_edges(self) -> int:
        degree = kernels.power_of_two(kernels.blocks(self.edges, self.nodes))
        return min(max(degree, 8), self.tile_pairs, _LONGEST_TILE)

    @property
    def tile_nodes(self) -> int:
        return self.tile_pairs // self.tile_edges

    @property
    def strips(self) -> int:
        return kernels.blocks(self.width, self.tile_width)

    @property
    def parts(self) -> int:
        """Of a row."""
        return self.strips * kernels.blocks(self.heads, self.tile_heads)

    @property
    def chunk(self) -> int:
        """A node with more edges is shared out among programs."""
        even = kernels.power_of_two(kernels.blocks(self.edges, _CHUNKS))
        return min(max(even, _SHORTEST_CHUNK), _LONGEST_CHUNK)

    @property
    def chunks(self) -> int:
        return kernels.blocks(self.edges, self.chunk) if self.edges > self.chunk else 0

    @property
    def chunk_programs(self) -> int:
        return kernels.blocks(self.chunks, self.tile_nodes)

    @property
    def picks(self) -> bool:
        return self.reduction in ("max", "min")


def walk(
    request: Request,
    ends: Ends,
    reads: dict[str, jax.Array | None],
    results: dict[str, Any],
    *,
    reduction: str = "sum",
    activation: Activation | None = None,
    takes_slope: bool = False,
) -> Arrays:
    """Over the groups of `ends`. `kernels/walk.py` explains the `reads`, and the `results`, of
    which this takes the dtypes. The positions are the default `slots`."""
    given = {"offsets": ends.offsets, "slots": ends.order} | reads
    arrays = {name: x for name, x in given.items() if x is not None}
    table = arrays["table"]
    held, weights = arrays.get("held", table), arrays.get("weights", table)
    heads = max(x.shape[1] for x in (table, held, weights))
    activation = activation or Activation("", 0.0)
    problem = Problem(
        nodes=ends.size,
        edges=len(ends.ids),
        heads=heads,
        width=table.shape[2],
        reduction=reduction,
        table_rows=len(table),
        table_heads=table.shape[1],
        held_heads=held.shape[1],
        weight_rows=len(weights),
        weight_heads=weights.shape[1],
        activation=activation.name,
        alpha=activation.alpha,
        takes_slope=takes_slope,
    )
    for_nodes = problem.nodes, heads, problem.width
    shapes = {"out": for_nodes, "places": for_nodes, "dots": (problem.strips, problem.edges, heads)}
    writes = {name: jax.ShapeDtypeStruct(shapes[name], dtype) for name, dtype in results.items()}
    merged = {name: x for name, x in writes.items() if name != "dots"}
    if problem.chunks:
        order = ends.order
        firsts = (
            ends.ids[:: problem.chunk] if order is None else take(ends.ids, order[:: problem.chunk])
        )
        arrays["owners"] = firsts
    if problem.chunks and merged:
        words = problem.chunks, heads, problem.width, 1 + problem.picks
        writes["spills"] = jax.ShapeDtypeStruct(words, jnp.float32)
    programs = (
        problem.chunk_programs + kernels.blocks(ends.size, problem.tile_nodes)
    ) * problem.parts
    step = kernels.step(f"{_KERNELS}.walk:walk", arrays, writes, [programs], warps=1, P=problem)
    found = request.launch(step, arrays)
    if "spills" in found:
        found |= _merge(request, arrays | found, merged, problem)
    if "dots" in found:
        found["dots"] = found["dots"].sum(0)
    return found


def _merge(request: Request, arrays: Arrays, writes: dict[str, Any], problem: Problem) -> Arrays:
    aliases = {name: f"earlier_{name}" for name in writes}
    reads = {name: arrays[name] for name in ("offsets", "owners", "spills")}
    reads |= {earlier: arrays[name] for name, earlier in aliases.items()}
    columns = problem.heads * problem.width
    strip, run = min(kernels.power_of_two(columns), 128), 8
    programs = kernels.blocks(problem.chunks, run) * kernels.blocks(columns, strip)
    step = kernels.step(
        f"{_KERNELS}.walk:merge",
        reads,
        writes,
        [programs],
        aliases=aliases,
        P=problem,
        RUN=run,
        STRIP=strip,
        ROWS=min(4096 // strip, 256),
    )
    return request.launch(step, reads)
