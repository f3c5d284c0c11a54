"""The tile of each kernel, from measurements on an H100."""

from cudnn_jax._runtime import kernels
from cudnn_jax.ops._grouped_gemm.problem import Tile

HOPPER = Tile(rows=128, columns=256, depth=64, stages=4, warps=4)
HOPPER_GATED = Tile(rows=128, columns=128, depth=64, stages=4, warps=4)
BIAS_GRADIENT = Tile(rows=16, columns=64, depth=128, stages=3, warps=4)
FEW_ROWS = 32
"""Up to this many in the mean group, reading the weights is all the work."""


def product(mean_rows: int, itemsize: int, accumulators: int) -> Tile:
    """Its shared memory is under 100 KB, which every supported GPU has."""
    depth = 128 // itemsize
    if mean_rows <= FEW_ROWS:
        rows = max(kernels.power_of_two(2 * mean_rows), 16)
        return Tile(rows, 64, depth, stages=4, warps=4)
    return Tile(
        128, 128 if accumulators < 2 else 64, depth, stages=3, warps=8 if accumulators > 2 else 4
    )


def weight_gradient(itemsize: int) -> Tile:
    return Tile(128, 128, 128 // itemsize, stages=3, warps=8)
