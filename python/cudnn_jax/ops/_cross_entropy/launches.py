"""A call as the kernels see it: matrices with aligned rows, and constants."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from cudnn_jax._primitive.declaration import Arrays, Request
from cudnn_jax._runtime import kernels
from cudnn_jax._runtime.step import Unsupported
from cudnn_jax.ops._arrays import pad
from cudnn_jax.ops._cross_entropy.definition import Options
from cudnn_jax.ops._hardware import Tile, dot_precision, has_hopper

_ALIGNMENT = 8  # In elements, of the rows that a descriptor steps over.


@dataclasses.dataclass(frozen=True)
class Problem:
    tokens: int
    width: int
    vocabulary: int
    is_transposed: bool
    scale: float
    softcap: float | None
    precision: str
    tile: Tile
    programs: int
    strip: int
    """The columns of the logits that are held at once."""
    summed: str | None = None
    """The gradient to which a launch adds its share, in float32."""

    @property
    def padded_vocabulary(self) -> int:
        return kernels.round_up(self.vocabulary, _ALIGNMENT)

    @property
    def tiles_across(self) -> int:
        return kernels.blocks(self.vocabulary, self.tile.columns)


def prepare(arrays: Arrays, options: Options, request: Request) -> tuple[Problem, Arrays]:
    """Its labels count from the shard's first column, and are -1 if they are not among them."""
    x, vocabulary = arrays["x"], len(arrays["columns"])
    tokens, width = math.prod(x.shape[:-1]), kernels.round_up(x.shape[-1], _ALIGNMENT)
    precision = dot_precision(x.dtype.name, options.precision)
    if max(tokens, vocabulary) > 2**30 or tokens * vocabulary > 2**42:
        raise Unsupported("it takes at most 2**30 tokens or columns, and 2**42 logits")
    tile = _tile(x.dtype.itemsize, min(tokens, width), has_hopper(request.settings))
    problem = Problem(
        tokens,
        width,
        vocabulary,
        options.is_transposed,
        options.scale,
        options.softcap,
        precision,
        tile,
        kernels.PROCESSORS,
        kernels.round_up(vocabulary, tile.columns),
    )
    labels = arrays["labels"].ravel() - arrays["columns"][0]
    stored = (vocabulary, width) if options.is_transposed else (width, problem.padded_vocabulary)
    reads = {
        "x": pad(x.reshape(tokens, -1), (tokens, width)),
        "weight": pad(arrays["weight"], stored),
        "labels": jnp.where((labels >= 0) & (labels < vocabulary), labels, -1),
    }
    return problem, reads | {name: arrays[name] for name in ("bias",) if name in arrays}


def _tile(itemsize: int, shortest_sum: int, on_hopper: bool) -> Tile:
    if itemsize > 2:
        return Tile(64, 128, 32, stages=2, warps=4)
    # A sum of one step has no loop, so Triton would pipeline whole tiles, which do not fit.
    if on_hopper and shortest_sum > 64:
        return Tile(128, 256, 64, stages=3, warps=8)
    return Tile(128, 128, 32, stages=3, warps=4)


def launch(
    function: str,
    reads: Arrays,
    writes: Mapping[str, Any],
    problem: Problem,
    request: Request,
    programs: int | None = None,
    **constants: int,
) -> Arrays:
    """A result takes the buffer of the operand `earlier`, if there is one."""
    return request.run(
        f"cudnn_jax.ops._cross_entropy.kernels:{function}",
        reads,
        writes,
        [programs or problem.programs],
        warps=problem.tile.warps,
        aliases=dict.fromkeys(writes, "earlier") if "earlier" in reads else {},
        P=problem,
        **constants,
    )


def like(x: jax.Array, padded: jax.Array) -> jax.Array:
    shape = (math.prod(x.shape[:-1]), x.shape[-1])[-padded.ndim :]
    return padded[tuple(map(slice, shape))].reshape(x.shape)
