"""The norms on our kernels: each pass is one launch, and a small sum where it has parts."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cudnn_jax._primitive.declaration import Arrays, Request, primal
from cudnn_jax._runtime import kernels
from cudnn_jax._runtime.step import Unsupported
from cudnn_jax.ops._norms import definition
from cudnn_jax.ops._norms.definition import Options
from cudnn_jax.ops._norms.tiling import Tiling

WIDEST_ROW = 2**15
_WIDEST_BLOCK = 256
_PARAMETERS = ("weight", "bias")
_STATISTICS = ("mean", "inverse")


class Configuration(NamedTuple):
    elements: int
    """Of a tile, unless a row has more."""
    per_thread: int
    residents: int = 0
    """Programs on each processor, which share the tiles. With 0, each tile has a program."""
    stages: int = 1
    holds: bool = True
    """Whether the weight and the bias are read once, before anything else."""


C = Configuration
Table = Mapping[int, Sequence[Configuration]]
# For tiles up to each width. The first is an H100's best, and one needs little shared memory.
_ROWS_FORWARD: Table = {
    2048: [C(4096, 32), C(2048, 32), C(4096, 16)],
    4096: [C(4096, 16), C(4096, 32, 4, 2), C(4096, 32, holds=False)],
    8192: [C(8192, 32), C(8192, 32, 2, 3), C(8192, 32, holds=False)],
    16384: [C(16384, 32, 1, 3), C(16384, 32, holds=False)],
    WIDEST_ROW: [C(WIDEST_ROW, 32, holds=False)],
}
_ROWS_BACKWARD: Table = {
    2048: [C(2048, 16, 4, 3), C(2048, 16, 4), C(4096, 16, 1, 4)],
    4096: [C(4096, 16, 1, 4), C(4096, 8, 1, 4), C(4096, 16, 2)],
    8192: [C(8192, 16, 1, 3), C(8192, 32, 1, 3), C(8192, 16, 1, holds=False)],
    WIDEST_ROW: [C(16384, 32, 1, holds=False), C(16384, 32, 1), C(16384, 32, 1, 2)],
}
_COLUMNS_MAP: Table = {_WIDEST_BLOCK: [C(2048, 16), C(4096, 16)]}
_COLUMNS_SUM: Table = {_WIDEST_BLOCK: [C(2048, 16, 4, 3), C(4096, 16, 2, 3), C(1024, 8, 4, 4)]}


def forward(arrays: Arrays, options: Options, request: Request) -> Arrays:
    tiling = _tiling(arrays, options, is_given := "inverse" in arrays)
    define = definition.rescale if is_given else definition.whole_norm
    types = jax.eval_shape(functools.partial(define, options=options), arrays)
    per_row = {*_STATISTICS, "amax"}
    groups, rows, columns = tiling.sizes
    writes = {
        name: jax.ShapeDtypeStruct((groups, rows, 1 if name in per_row else columns), t.dtype)
        for name, t in types.items()
        if name in request.wanted
    }
    written = _launch(
        "forward",
        request,
        tiling,
        {name: tiling.pack(x) for name, x in arrays.items()},
        lambda _: writes,
        _COLUMNS_MAP if is_given else _ROWS_FORWARD,
        EPSILON=options.epsilon,
        **_constants(arrays, options, tiling, is_given),
    )
    return {
        name: x.reshape(types[name].shape) if name in per_row else tiling.unpack(x, tiling.shape)
        for name, x in written.items()
    }


def backward(arrays: Arrays, options: Options, request: Request, *, is_given: bool) -> Arrays:
    tiling = _tiling(arrays, options, is_given)
    groups, rows, columns = tiling.sizes
    unread = {"out", "sum", "pre_add", "d_mean", "d_inverse"}
    if options.activation == "identity":  # What a launch does not read need not be kept.
        unread.add("skip")
    reads = {
        name: x.reshape(groups, rows, 1) if name in _STATISTICS and not is_given else tiling.pack(x)
        for name, x in (arrays | {"x": definition.normalized_input(arrays)}).items()
        if name not in unread
    }
    wanted = {name: arrays[primal(name)] for name in request.wanted}
    # Gradients that equal another array are not written again.
    same = {}
    if {"d_x", "d_pre_add"} <= wanted.keys() and arrays["x"].dtype == arrays["pre_add"].dtype:
        same["d_pre_add"] = "d_x"
    if "d_skip" in wanted and options.activation == "identity" and len(wanted) > 1:
        same["d_skip"] = "d_out"
    sums = {
        name
        for name, like in wanted.items()
        if primal(name) in (*_PARAMETERS, *_STATISTICS) and tiling.span(like.shape) != "row"
    }

    def writes(parts: int) -> dict[str, Any]:
        return {
            name: jax.ShapeDtypeStruct(
                (groups, parts if name in sums else rows, columns),
                like.dtype if like.shape == tiling.shape and name not in sums else jnp.float32,
            )
            for name, like in wanted.items()
            if name not in same
        }

    table = _ROWS_BACKWARD if not is_given else _COLUMNS_SUM if sums else _COLUMNS_MAP
    constants = _constants(arrays, options, tiling, is_given)
    written = _launch("backward", request, tiling, reads, writes, table, **constants)
    gradients = {
        name: tiling.unpack(x.sum(1, keepdims=True) if name in sums else x, wanted[name].shape)
        for name, x in written.items()
    }
    gradients |= {name: (arrays | gradients)[source] for name, source in same.items()}
    return {name: gradients[name].astype(like.dtype) for name, like in wanted.items()}


def moments(arrays: Arrays, options: Options, request: Request) -> Arrays:
    tiling = Tiling.of_columns(arrays["x"].shape, options.axes)
    groups, rows, columns = tiling.sizes
    types = jax.eval_shape(functools.partial(definition.moments, options=options), arrays)

    def writes(parts: int) -> dict[str, Any]:
        part = jax.ShapeDtypeStruct((groups, parts, columns), jnp.float32)
        written = dict.fromkeys(("count", "mean", "variance"), part)
        if "sum" in request.wanted:
            written["sum"] = jax.ShapeDtypeStruct(tiling.sizes, types["sum"].dtype)
        return written

    reads = {name: tiling.pack(x) for name, x in arrays.items()}
    written = _launch("moments", request, tiling, reads, writes, _COLUMNS_SUM)
    results = {"sum": tiling.unpack(written["sum"], tiling.shape)} if "sum" in written else {}
    shares = written["count"] / rows
    merged = definition.pooled(
        written["mean"], written["variance"], lambda x: (x * shares).sum(1, keepdims=True)
    )
    shape = types["moments"].shape[:-1]
    return results | {"moments": jnp.stack([tiling.unpack(x, shape) for x in merged], -1)}


def _tiling(arrays: Arrays, options: Options, is_given: bool) -> Tiling:
    operands = [arrays[name].shape for name in _PARAMETERS if name in arrays]
    if is_given:
        return Tiling.of_columns(arrays["x"].shape, options.axes, operands)
    tiling = Tiling.of_rows(arrays["x"].shape, options.axes, operands)
    if tiling.sizes[2] > WIDEST_ROW:
        raise Unsupported(f"it normalizes at most {WIDEST_ROW} elements together")
    return tiling


def _constants(arrays: Arrays, options: Options, tiling: Tiling, is_given: bool) -> dict[str, Any]:
    spans = {name: tiling.span(x.shape) for name, x in arrays.items()}
    return {
        "WEIGHT": spans.get("weight"),
        "BIAS": spans.get("bias"),
        "GIVEN": spans["inverse"] if is_given else None,
        "IS_CENTERED": options.is_centered,
        "WEIGHT_OFFSET": options.weight_offset,
        "GATING": options.gating,
        "ACTIVATION": options.activation,
        "IS_ROTATED": options.is_rotated,
    }


def _launch(
    function: str,
    request: Request,
    tiling: Tiling,
    reads: Arrays,
    writes: Callable[[int], Mapping[str, Any]],
    table: Table,
    **constants: Any,
) -> Arrays:
    """`writes` gives the results' types for a number of parts."""
    groups, rows, columns = tiling.sizes
    width = min(kernels.power_of_two(columns), max(table))
    strips = groups * kernels.blocks(columns, width)

    def step(configuration: Configuration) -> Any:
        elements, per_thread, residents, stages, holds = configuration
        height = min(max(elements // width, 1), kernels.power_of_two(rows))
        tiles = kernels.blocks(rows, height)
        programs = max(residents * kernels.PROCESSORS // strips, 1) if residents else tiles
        steps = kernels.blocks(tiles, programs)
        parts = kernels.blocks(tiles, steps)
        return kernels.step(
            f"cudnn_jax.ops._norms.kernels:{function}",
            reads,
            writes(parts),
            [strips * parts],
            warps=int(np.clip(height * width // (32 * per_thread), 1, 16 if steps > 1 else 32)),
            ROWS=rows,
            COLUMNS=columns,
            TILE=(height, width),
            PARTS=parts,
            STEPS=steps,
            STAGES=min(stages, steps),
            HOLDS=holds,
            **constants,
        )

    configurations = next(each for widest, each in table.items() if width <= widest)
    return request.launch(kernels.one_of(map(step, configurations)), reads)
