"""The tiles of each kernel: the best on an H100, then some that need less shared memory."""

import dataclasses

from cudnn_jax.ops._sdpa.triton.problem import SMALLEST_TILE, Problem, Tiling

WIDEST_HEAD = 512
_WIDEST_TRANSPOSED = 128  # Wider tiles leave no shared memory for their copies.

T = Tiling
Table = dict[int, list[Tiling]]
# For heads up to each width. Of two, the first is for blocks of 128 and has no room for options.
_HALF: dict[str, Table] = {
    "forward": {
        64: [T(64, 64, 4, 3)],
        128: [T(128, 64, 4, 2), T(64, 64, 4, 3)],
        256: [T(128, 64, 8, 2)],
        512: [T(32, 32, 8, 2)],
    },
    "query_gradient": {
        64: [T(64, 64, 4, 3)],
        128: [T(128, 64, 8, 3), T(64, 64, 4, 2)],
        256: [T(64, 32, 4, 2)],
        512: [T(32, 32, 8, 2)],
    },
    "key_gradients": {
        64: [T(64, 64, 4, 3), T(64, 32, 4, 3)],
        128: [T(64, 64, 4, 2, True), T(64, 32, 4, 3, True)],
        256: [T(32, 32, 8, 2)],
        512: [T(16, 32, 8, 2)],
    },
    "bias_gradient": {128: [T(64, 64, 4, 2)], 512: [T(32, 32, 4, 1)]},
}
_FLOAT32: dict[str, Table] = {
    "forward": {
        64: [T(128, 64, 8, 2, True)],
        128: [T(128, 32, 8, 3, True)],
        256: [T(32, 32, 8, 2)],
        512: [T(16, 16, 8, 2)],
    },
    "query_gradient": {
        64: [T(128, 32, 8, 3, True)],
        128: [T(128, 32, 8, 2, True), T(64, 32, 4, 2, True)],
        256: [T(32, 16, 8, 2)],
        512: [T(16, 16, 8, 1)],
    },
    "key_gradients": {
        64: [T(128, 32, 8, 3, True)],
        128: [T(128, 16, 8, 3, True), T(64, 32, 4, 2, True)],
        256: [T(32, 16, 8, 2)],
        512: [T(16, 16, 8, 1)],
    },
    "bias_gradient": {64: [T(64, 64, 4, 2)], 256: [T(32, 32, 4, 1)], 512: [T(16, 16, 4, 1)]},
}
# Without tensor cores, Triton unrolls each product whole.
_EXACT: Table = {64: [T(32, 32, 4, 2)], 128: [T(32, 32, 8, 2)], 512: [T(16, 16, 8, 1)]}


def reads_transposes(problem: Problem, itemsize: int) -> bool:
    """An H100 multiplies TF32 only along rows, and transposing a tile in the loop stalls it."""
    return itemsize == 4 and problem.precision == "tf32" and problem.width <= _WIDEST_TRANSPOSED


def choices(kernel: str, problem: Problem, itemsize: int, held: int, streamed: int) -> list[Tiling]:
    """With tiles of at most `held` by `streamed`."""
    table = (
        _EXACT if problem.precision == "ieee" else (_HALF if itemsize == 2 else _FLOAT32)[kernel]
    )
    listed = next(each for widest, each in table.items() if problem.width <= widest)
    is_plain = not (problem.bias or problem.score or problem.dropout_rate)
    if kernel == "forward" and problem.reads_rows_to_hide:
        is_plain = False  # With a row for each thread, Triton would compute the softmax twice.
    best = listed[0] if is_plain and listed[0].held <= held else listed[-1]
    warps = 4 if held < best.held and problem.width <= 128 else best.warps
    held, streamed = min(held, best.held), min(streamed, best.streamed)
    best = dataclasses.replace(best, held=held, streamed=streamed, warps=warps)
    return [
        best,
        Tiling(held, max(streamed // 2, SMALLEST_TILE), warps, min(best.stages, 2)),
        Tiling(max(held // 4, SMALLEST_TILE), SMALLEST_TILE, 4, 1),
    ]
