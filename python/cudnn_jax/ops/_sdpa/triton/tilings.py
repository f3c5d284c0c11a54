"""The tiles of each kernel: the best on an H100, then some that need less shared memory."""

from cudnn_jax.ops._sdpa.triton.problem import Tiling

SMALLEST = 16
LARGEST = 128
WIDEST_HEAD = 512

# By the bytes of the widest head.
_TABLES: dict[str, dict[int, Tiling]] = {
    "forward": {
        128: Tiling(128, 128, 4, 3),
        256: Tiling(128, 128, 8, 3),
        512: Tiling(128, 64, 8, 2),
        1024: Tiling(32, 32, 8, 2),
        2048: Tiling(16, 16, 8, 2),
    },
    "query_gradient": {
        128: Tiling(128, 64, 4, 3),
        256: Tiling(128, 64, 8, 3),
        512: Tiling(64, 32, 4, 2),
        1024: Tiling(32, 32, 8, 2),
        2048: Tiling(16, 16, 8, 1),
    },
    "key_gradients": {
        128: Tiling(64, 64, 4, 3),
        256: Tiling(128, 64, 8, 3),
        512: Tiling(64, 32, 8, 2),
        1024: Tiling(32, 16, 8, 2),
        2048: Tiling(16, 16, 8, 1),
    },
    "bias_gradient": {
        256: Tiling(64, 64, 4, 2),
        1024: Tiling(32, 32, 4, 1),
        2048: Tiling(16, 16, 4, 1),
    },
}


def choices(kernel: str, head_bytes: int, is_exact: bool, held: int, streamed: int) -> list[Tiling]:
    """With tiles of at most `held` by `streamed`. `is_exact` products use no tensor cores."""
    best = next(each for widest, each in _TABLES[kernel].items() if head_bytes <= widest)
    if is_exact:
        held, streamed = min(held, 64 if head_bytes <= 256 else 32), min(streamed, 32)
    held, streamed = min(held, best.held), min(streamed, best.streamed)
    warps = 4 if held < best.held and head_bytes <= 512 else best.warps
    return [
        Tiling(held, streamed, warps, best.stages),
        Tiling(held, max(streamed // 2, SMALLEST), warps, min(best.stages, 2)),
        Tiling(max(held // 2, SMALLEST), max(streamed // 4, SMALLEST), 4, 1),
    ]
