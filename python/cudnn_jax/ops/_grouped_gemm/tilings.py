"""The tile of each kernel, from measurements on an H100.

Off Hopper, a tile's stages take under 100 KB of shared memory, which every supported GPU has.
"""

from cudnn_jax._runtime import kernels
from cudnn_jax.ops._hardware import Tile

HOPPER = Tile(rows=128, columns=256, depth=64, stages=4, warps=4)
HOPPER_GATED = Tile(rows=128, columns=128, depth=64, stages=4, warps=4)
BIAS_GRADIENT = Tile(rows=16, columns=64, depth=64, stages=4, warps=4)
FEW_ROWS = 32
"""Up to this many in the mean group, reading the weights is all the work."""
MANY_ROWS = 512
"""From this many, widening a narrow weight once is faster than doing so in each tile."""
_DEPTH_BYTES = 128


def product(
    mean_rows: int, itemsize: int, *, is_gated: bool, is_plain: bool, has_hopper: bool
) -> Tile:
    """A product `is_plain` if the tensor cores do all the work of its loop."""
    depth = _DEPTH_BYTES // itemsize
    if mean_rows <= FEW_ROWS:
        return Tile(max(kernels.power_of_two(2 * mean_rows), 16), 64, depth, stages=4, warps=4)
    if is_plain and has_hopper:
        return Tile(128, 128 if is_gated else 256, depth, stages=3, warps=8)
    if is_gated:
        return Tile(128, 64, depth, stages=3, warps=4)
    return Tile(128 if is_plain else 64, 128, depth, stages=3, warps=4)


def weight_gradient(itemsize: int, *, has_hopper: bool) -> Tile:
    columns = 256 if has_hopper and itemsize == 2 else 128
    return Tile(128, columns, _DEPTH_BYTES // itemsize, stages=3, warps=8)
