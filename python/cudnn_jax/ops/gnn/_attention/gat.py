"""GAT on kernels of its own, for calls that read and give nothing for an edge but dropout."""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp

from cudnn_jax._primitive.declaration import Arrays, Request
from cudnn_jax._runtime import kernels
from cudnn_jax.ops.gnn._edges import walks
from cudnn_jax.ops.gnn._edges.ends import both_ends
from cudnn_jax.ops.gnn._edges.tiles import WIDEST_TILE, Tiling

_KERNELS = "cudnn_jax.ops.gnn._attention.kernels.gat"
_NOTES, _MERGED_ELEMENTS = 4, 4096


@dataclasses.dataclass(frozen=True)
class Problem(Tiling):
    activation: str
    alpha: float
    gives: Literal["out", "notes", "d_src"]
    reduction, picks = "sum", False

    @property
    def sums(self) -> int:
        """How many a destination's head takes over its edges."""
        return _NOTES if self.gives == "notes" else self.width

    @property
    def tile_elements(self) -> int:
        return super().tile_elements * (2 if self.gives == "d_src" else 1)

    @property
    def most_edges(self) -> int:
        """With one node in a tile of `notes`, ptxas waits for each row before it loads the next."""
        is_halved = self.gives == "notes" and 4 <= self.tile_pairs == super().most_edges
        return super().most_edges // (2 if is_halved else 1)


def serves(arrays: Arrays, options: Any) -> bool:
    is_narrow = arrays["src_features"].shape[2] <= WIDEST_TILE
    return is_narrow and not options.returns_weights and "edge_features" not in arrays


def forward(arrays: Arrays, options: Any, request: Request) -> Arrays:
    problem = _problem(arrays, options, "out")
    shape, dtype = (problem.nodes, problem.heads, problem.width), arrays["src_features"].dtype
    return _into_destinations(request, arrays, problem, out=jax.ShapeDtypeStruct(shape, dtype))


def backward(arrays: Arrays, options: Any, request: Request) -> Arrays:
    _, sources = both_ends(arrays)
    noting, problem = _problem(arrays, options, "notes"), _problem(arrays, options, "d_src")
    slots = noting.nodes, noting.heads
    noted = _into_destinations(
        request, arrays, noting, notes=_floats(*slots, _NOTES), d_scores=_floats(*slots)
    )

    src, dst = arrays["src_features"], arrays.get("dst_features")
    shares = _floats(problem.programs, *src.shape[1:])
    writes = {"d_src": src, "d_src_weights": shares}
    writes |= {"d_dst_weights": shares} if dst is None else {}
    writes |= {"spills": _floats(problem.chunks, *src.shape[1:])} if problem.chunks else {}
    reads = _reads(arrays) | noted | {"rows": arrays["reverse_destinations"]}
    found = walks.visit(request, f"{_KERNELS}:out_of_sources", sources, reads, writes, problem)
    merged = {"out": found["d_src"]}
    if problem.chunks:
        merged = walks.merge(request, sources, found["spills"], merged, problem)
    gradients = {"src_features": merged["out"], "src_weight": found["d_src_weights"].sum(0)}
    if dst is None:
        gradients["dst_weight"] = found["d_dst_weights"].sum(0)
    else:
        d_scores = noted["d_scores"][..., None]
        gradients["dst_features"] = d_scores * arrays["dst_weight"].astype(jnp.float32)[None]
        terms = d_scores * dst.astype(jnp.float32)
        gradients["dst_weight"] = jnp.where(d_scores == 0, 0, terms).sum(0)
    return {f"d_{name}": x.astype(arrays[name].dtype) for name, x in gradients.items()}


def _into_destinations(request: Request, arrays: Arrays, problem: Problem, **result: Any) -> Arrays:
    destinations, sources = both_ends(arrays)
    spills = {
        "spills": _floats(problem.chunks, problem.heads, problem.sums),
        "spilled_totals": _floats(problem.chunks, problem.heads, 2),
    }
    dst = arrays.get("dst_features", arrays["src_features"])
    reads = _reads(arrays) | {"rows": sources.ids, "dst": dst}
    writes = result | spills if problem.chunks else result
    found = walks.visit(
        request, f"{_KERNELS}:into_destinations", destinations, reads, writes, problem
    )
    if not problem.chunks:
        return found
    spilled = {name: found.pop(name) for name in spills}
    rows = min(_MERGED_ELEMENTS // kernels.power_of_two(problem.sums), 256)
    merge = f"{_KERNELS}:merge_destinations"
    return walks.finish(
        request, merge, destinations, spilled, found, problem, problem.heads, ROWS=rows
    )


def _problem(arrays: Arrays, options: Any, gives: Any) -> Problem:
    own, other = both_ends(arrays)[:: -1 if gives == "d_src" else 1]
    (_, heads, width), (name, alpha) = arrays["src_features"].shape, options.activation
    return Problem(own.size, len(own.ids), heads, width, other.size, name, alpha, gives)


def _reads(arrays: Arrays) -> dict[str, jax.Array | None]:
    names = ["src_weight", "dst_weight", "d_out"]
    names += ["dropout_mask", "edge_rows"] if "dropout_mask" in arrays else []
    return {"src": arrays["src_features"]} | {name: arrays.get(name) for name in names}


def _floats(*shape: int) -> Any:
    return jax.ShapeDtypeStruct(shape, jnp.float32)
