"""Scoring and picking for a few queries at a time."""

from collections.abc import Callable

import jax

from cudnn_jax._primitive.declaration import Arrays
from cudnn_jax._primitive.manual_axes import vary_together
from cudnn_jax._runtime.kernels import PROCESSORS, blocks

SCORES_AT_ONCE = 2**25
ROWS_TO_FILL_A_GPU = 4 * PROCESSORS


def in_parts(
    pick: Callable[[Arrays], Arrays], arrays: Arrays, blank: Arrays, scores: int, least_rows: int
) -> Arrays:
    """Fills `blank` with `pick` of runs of the queries, for each of which it holds `scores`.

    All arrays but "key" begin with `[B, T]`.
    """
    batch, length = arrays["query"].shape[:2]
    if not all(isinstance(size, int) and size for size in (batch, length, scores)):
        return pick(arrays)  # Empty, or symbolic.
    parts = blocks(length, max(max(SCORES_AT_ONCE // scores, least_rows) // batch, 1))
    size = blocks(length, parts)

    def add_part(number: jax.Array, found: Arrays) -> Arrays:
        first = jax.lax.min(number * size, length - size)
        part = {
            name: x if name == "key" else jax.lax.dynamic_slice_in_dim(x, first, size, 1)
            for name, x in arrays.items()
        }
        return {
            name: jax.lax.dynamic_update_slice_in_dim(found[name], x, first, 1)
            for name, x in pick(part).items()
        }

    if parts == 1:
        return pick(arrays)
    blank = {name: vary_together([x, *arrays.values()])[0] for name, x in blank.items()}
    return jax.lax.fori_loop(0, parts, add_part, blank)
