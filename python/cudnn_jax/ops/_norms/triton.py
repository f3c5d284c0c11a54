"""The norms on our kernels: each pass is one launch, and a small sum where it has parts."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from cudnn_jax._primitive.declaration import Arrays, Request, primal
from cudnn_jax._runtime import kernels
from cudnn_jax._runtime.step import Step, Unsupported
from cudnn_jax.ops._norms import definition
from cudnn_jax.ops._norms.definition import Options
from cudnn_jax.ops._norms.tiling import Tiling

WIDEST_ROW = 2**15
_MODULE = "cudnn_jax.ops._norms.kernels"
_WIDEST_BLOCK = 256
_MERGED_AT_ONCE = 2**12
_PARAMETERS = ("weight", "bias")
_STATISTICS = ("mean", "inverse")
_SUMS = ("d_weight", "d_bias", "d_mean", "d_inverse")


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
    2048: [C(4096, 32), C(2048, 32), C(4096, 32, holds=False)],
    4096: [C(4096, 16, holds=False), C(4096, 32, holds=False)],
    8192: [C(8192, 32, holds=False), C(8192, 64, holds=False)],
    WIDEST_ROW: [C(16384, 64, holds=False), C(16384, 32, holds=False), C(16384, 32, 1, 3)],
}
_ROWS_BACKWARD: Table = {
    2048: [C(2048, 16, 4, 3), C(2048, 16, 4), C(4096, 16, 1, 4)],
    4096: [C(4096, 16, 1, 4), C(4096, 8, 1, 4), C(4096, 16, 2)],
    8192: [C(8192, 16, 1, 3), C(8192, 32, 1, 3), C(8192, 16, 1)],
    WIDEST_ROW: [C(16384, 32, 1, holds=False), C(16384, 64, 1, holds=False)],
}
_COLUMNS_MAP: Table = {_WIDEST_BLOCK: [C(2048, 16), C(4096, 16)]}
_COLUMNS_SUM: Table = {_WIDEST_BLOCK: [C(2048, 16, 4, 3), C(4096, 16, 2, 3), C(1024, 8, 4, 4)]}


def forward(arrays: Arrays, options: Options, request: Request) -> Arrays:
    kind, tiling = _layout(arrays, options, request)
    types = jax.eval_shape(functools.partial(request.op.define, "forward", options=options), arrays)
    statistic = (*tiling.sizes[:2], 1)
    statistics = {*_STATISTICS, "amax"}
    writes = {
        name: jax.ShapeDtypeStruct(statistic if name in statistics else tiling.sizes, t.dtype)
        for name, t in types.items()
        if name in request.wanted
    }
    written = _launch(
        "forward",
        request,
        tiling,
        {name: tiling.pack(x) for name, x in arrays.items()},
        lambda _: writes,
        _ROWS_FORWARD if kind == "row" else _COLUMNS_MAP,
        EPSILON=options.epsilon,
        **_constants(arrays, options, tiling, kind),
    )
    return {
        name: x.reshape(types[name].shape) if name in statistics else tiling.unpack(x, tiling.shape)
        for name, x in written.items()
    }


def backward(arrays: Arrays, options: Options, request: Request) -> Arrays:
    kind, tiling = _layout(arrays, options, request)
    groups, rows, columns = tiling.sizes
    unread = {"out", "sum", "pre_add", "d_mean", "d_inverse"}
    if options.activation == "identity":  # What a launch does not read need not be kept.
        unread.add("skip")
    reads = {
        name: x.reshape(groups, rows, 1)
        if name in _STATISTICS and kind == "row"
        else tiling.pack(x)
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
    sums = [n for n in _SUMS if n in wanted and tiling.span(wanted[n].shape) != "row"]

    def writes(parts: int) -> dict[str, Any]:
        written = {
            name: jax.ShapeDtypeStruct(
                tiling.sizes, like.dtype if like.shape == tiling.shape else jnp.float32
            )
            for name, like in wanted.items()
            if name not in (*same, *sums)
        }
        if sums:
            written["sums"] = jax.ShapeDtypeStruct((groups, parts, len(sums), columns), jnp.float32)
        return written

    table = _ROWS_BACKWARD if kind == "row" else _COLUMNS_SUM if sums else _COLUMNS_MAP
    constants = _constants(arrays, options, tiling, kind) | {"SUMS": tuple(map(_SUMS.index, sums))}
    written = _launch("backward", request, tiling, reads, writes, table, **constants)
    if sums:
        written |= zip(sums, jnp.split(written.pop("sums").sum(1), len(sums), 1), strict=True)
    gradients = {name: tiling.unpack(x, wanted[name].shape) for name, x in written.items()}
    gradients |= {name: (arrays | gradients)[source] for name, source in same.items()}
    return {name: gradients[name].astype(like.dtype) for name, like in wanted.items()}


def moments(arrays: Arrays, options: Options, request: Request) -> Arrays:
    tiling = Tiling.of_columns(arrays["x"].shape, options.axes)
    groups, rows, columns = tiling.sizes
    types = jax.eval_shape(functools.partial(definition.moments, options=options), arrays)

    def writes(parts: int) -> dict[str, Any]:
        written = {"parts": jax.ShapeDtypeStruct((groups, parts, 3, columns), jnp.float32)}
        if "sum" in request.wanted:
            written["sum"] = jax.ShapeDtypeStruct(tiling.sizes, types["sum"].dtype)
        return written

    reads = {name: tiling.pack(x) for name, x in arrays.items()}
    written = _launch("moments", request, tiling, reads, writes, _COLUMNS_SUM)
    results = {"sum": tiling.unpack(written.pop("sum"), tiling.shape)} if "sum" in written else {}

    parts = written["parts"].shape[1]
    height = kernels.power_of_two(parts)
    width = min(_MERGED_AT_ONCE // height, kernels.power_of_two(columns), _WIDEST_BLOCK)
    return results | request.run(
        f"{_MODULE}:merge",
        written,
        {"moments": types["moments"]},
        [groups * kernels.blocks(columns, width)],
        warps=8,
        GROUPS=groups,
        ROWS=rows,
        COLUMNS=columns,
        TILE=(height, width),
        PARTS=parts,
    )


def _layout(arrays: Arrays, options: Options, request: Request) -> tuple[str, Tiling]:
    """The kernels' `STATISTICS`, and how they see the arrays."""
    shape, operands = arrays["x"].shape, [arrays[n].shape for n in _PARAMETERS if n in arrays]
    if "inverse" in request.op.inputs:
        tiling = Tiling.of_columns(shape, options.axes, operands)
        return tiling.span(arrays["inverse"].shape), tiling
    tiling = Tiling.of_rows(shape, options.axes, operands)
    if tiling.sizes[2] > WIDEST_ROW:
        raise Unsupported(f"it normalizes at most {WIDEST_ROW} elements together")
    return "row", tiling


def _constants(arrays: Arrays, options: Options, tiling: Tiling, kind: str) -> dict[str, Any]:
    spans = {name: tiling.span(x.shape) for name, x in arrays.items()}
    return {
        "WEIGHT": spans.get("weight"),
        "BIAS": spans.get("bias"),
        "STATISTICS": kind,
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

    def step(configuration: Configuration) -> Step:
        elements, per_thread, residents, stages, holds = configuration
        height = min(max(elements // width, 1), kernels.power_of_two(rows))
        tiles = kernels.blocks(rows, height)
        programs = max(residents * kernels.PROCESSORS // strips, 1) if residents else tiles
        steps = kernels.blocks(tiles, programs)
        parts = kernels.blocks(tiles, steps)
        return kernels.step(
            f"{_MODULE}:{function}",
            reads,
            writes(parts),
            [strips * parts],
            warps=min(max(height * width // (32 * per_thread), 1), 16),
            GROUPS=groups,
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
