"""A walk over each node's edges, as two launches: the walk, and the merging of long lists."""

import dataclasses
from collections.abc import Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from cudnn_jax._primitive.declaration import Arrays, Request
from cudnn_jax._runtime import kernels
from cudnn_jax.ops.gnn._edges.ends import Ends
from cudnn_jax.ops.gnn._edges.plain import Activation
from cudnn_jax.ops.gnn._edges.tiles import Tiling

_KERNELS = "cudnn_jax.ops.gnn._edges.kernels.walk"
_MERGED_COLUMNS, _MERGED_CHUNKS = 32, 128


@dataclasses.dataclass(frozen=True)
class Problem(Tiling):
    reduction: str
    """One of "sum", "mean", "max" and "min"."""
    table_heads: int
    held_heads: int
    weight_rows: int
    weight_heads: int
    activation: str
    alpha: float
    takes_slope: bool
    """Whether a term is the activation's slope, rather than its value."""

    @property
    def picks(self) -> bool:
        return self.reduction in ("max", "min")

    @property
    def state_words(self) -> int:
        return 1 + self.picks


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
    arrays = {name: x for name, x in ({"slots": ends.order} | reads).items() if x is not None}
    table = arrays["table"]
    held, weights = arrays.get("held", table), arrays.get("weights", table)
    heads = max(x.shape[1] for x in (table, held, weights))
    activation = activation or Activation("", 0.0)
    problem = Problem(
        nodes=ends.size,
        edges=len(ends.ids),
        heads=heads,
        width=table.shape[2],
        table_rows=len(table),
        reduction=reduction,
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
    merged = [name for name in writes if name != "dots"]
    if problem.chunks and merged:
        words = problem.chunks, heads, problem.width, problem.state_words
        writes["spills"] = jax.ShapeDtypeStruct(words, jnp.float32)
    found = visit(request, f"{_KERNELS}:walk", ends, arrays, writes, problem)
    if "spills" in found:
        found |= merge(request, ends, found["spills"], {n: found[n] for n in merged}, problem)
    if "dots" in found:
        found["dots"] = found["dots"].sum(0) if problem.strips > 1 else found["dots"][0]
    return found


def visit(
    request: Request,
    function: str,
    ends: Ends,
    reads: Mapping[str, jax.Array | None],
    writes: Mapping[str, Any],
    problem: Tiling,
) -> Arrays:
    """Launches a kernel that takes its tiles from `lists.jobs`."""
    arrays, grid = _with_lists(ends, reads), [problem.programs * problem.parts]
    return request.run(function, arrays, writes, grid, warps=1, P=problem)


def merge(
    request: Request, ends: Ends, spills: jax.Array, found: Arrays, problem: Tiling
) -> Arrays:
    columns = problem.heads * problem.width
    strip = min(kernels.power_of_two(columns), _MERGED_COLUMNS)
    parts, sizes = kernels.blocks(columns, strip), {"STRIP": strip, "ROWS": _MERGED_CHUNKS}
    reads = {"spills": spills}
    return finish(request, f"{_KERNELS}:merge", ends, reads, found, problem, parts, **sizes)


def finish(
    request: Request,
    function: str,
    ends: Ends,
    reads: Arrays,
    found: Arrays,
    problem: Tiling,
    parts: int,
    **constants: Hashable,
) -> Arrays:
    """Launches a kernel that writes the long nodes' rows into what a visit has `found`."""
    aliases = {name: f"earlier_{name}" for name in found}
    arrays = _with_lists(ends, reads) | {aliases[name]: x for name, x in found.items()}
    grid = [problem.runs * parts]
    return request.run(function, arrays, found, grid, aliases=aliases, P=problem, **constants)


def _with_lists(ends: Ends, reads: Mapping[str, jax.Array | None]) -> Arrays:
    given = {"offsets": ends.offsets, "ids": ends.ids, "order": ends.order, **reads}
    return {name: x for name, x in given.items() if x is not None}
