"""All that the kernels know while they are compiled.

A job is one tile of a result. The first launch lists them, so the second knows no groups.
"""

import dataclasses

from cudnn_jax._runtime import kernels
from cudnn_jax.ops._hardware import Tile
from cudnn_jax.ops._lines.registers import Line

SCALE_BLOCK = 128
JOB_WORDS = 8
"""The first five are its expert, that one's first and end row, and the tile's row and column.
Experts and rows are numbered through all lanes."""


@dataclasses.dataclass(frozen=True)
class Schedule:
    """Sizes are those of one lane."""

    rows: int
    groups: int
    experts: int
    columns: int
    tile: Tile
    weight_rows: int = 0
    """Of an expert's matrix, if the result is the weights' gradient."""
    programs: int = 0
    """How many share the jobs in turn. With 0, each job has its own."""

    @property
    def group_slots(self) -> int:
        return kernels.power_of_two(self.groups)

    @property
    def expert_slots(self) -> int:
        return kernels.power_of_two(self.experts)

    @property
    def across(self) -> int:
        return kernels.blocks(self.columns, self.tile.columns)

    @property
    def down(self) -> int:
        return kernels.blocks(self.weight_rows, self.tile.rows)

    @property
    def capacity(self) -> int:
        """The most jobs that any sizes give."""
        if self.weight_rows:
            return self.experts * self.down * self.across
        padding = min(self.experts, self.rows) * (self.tile.rows - 1)
        return (self.rows + padding) // self.tile.rows * self.across


@dataclasses.dataclass(frozen=True)
class Scale:
    """Of a factor. Each entry serves a `run` of rows or experts, and a `width` of columns."""

    run: int
    blocks: int
    columns: int
    width: int


def changes_along_sum(*scales: Scale | None) -> bool:
    return any(each.blocks > 1 for each in scales if each)


@dataclasses.dataclass(frozen=True)
class Gating:
    """`name(gate) * up`, or else lines whose first registers are the gate and the up value."""

    name: str | None
    lines: tuple[Line, ...] = ()
    result: int = 0

    @property
    def line_count(self) -> int:
        return len(self.lines)


@dataclasses.dataclass(frozen=True)
class Problem:
    schedule: Schedule
    lanes: int
    depth: int
    """The width of `a`."""
    factor_dtype: str | None
    """To which the factors are converted. FP8 ones stay as they are."""
    product_dtype: str
    precision: str
    """Triton's word for it."""
    is_precise: bool = False
    """Whether each step's sum of FP8 products is added in float32."""
    matrices: tuple[int, ...] = ()
    """In each weight. Lanes that share one wrap around."""
    is_transposed: bool = False
    """Whether a matrix lies as `[columns, depth]`."""
    a_scale: Scale | None = None
    scales: tuple[Scale | None, ...] = (None, None)
    gating: Gating | None = None

    @property
    def has_blocks(self) -> bool:
        return changes_along_sum(self.a_scale, *self.scales)
