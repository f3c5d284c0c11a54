"""All that attention's kernels know while they are compiled."""

import dataclasses
import math
from collections.abc import Sequence

from cudnn_jax._runtime import kernels
from cudnn_jax.ops._lines.registers import Line

SMALLEST_TILE, LARGEST_TILE = 16, 128
WARPGROUP_ROWS, HOPPER_WIDTH = 64, 128
MASK_BITS = 32
"""A mask reaches the kernels as words, each with a bit for this many keys."""
EMPTY, PARTIAL, FULL = range(3)
"""How much of a block of logits is visible. The least of two kinds is that of both masks."""


def aligned(length: int) -> int:
    """Of rows of tokens, which a tensor descriptor has to step over."""
    return kernels.round_up(length, SMALLEST_TILE)


@dataclasses.dataclass(frozen=True)
class Layout:
    """Of an array `[batch, heads, ...]`, whose entries may each serve a run of neighbours."""

    batch_run: int
    batch_stride: int
    head_run: int
    head_stride: int
    row_stride: int
    column_stride: int

    @classmethod
    def of(cls, shape: Sequence[int], batch: int, heads: int) -> "Layout":
        strides = [math.prod(shape[axis + 1 :]) * (size > 1) for axis, size in enumerate(shape)]
        rows, columns = (*strides[2:], 0, 0)[:2]
        return cls(batch // shape[0], strides[0], heads // shape[1], strides[1], rows, columns)


@dataclasses.dataclass(frozen=True)
class Tokens:
    """An array `[batch, length, heads, size]`."""

    length: int
    heads: int
    size: int
    width: int
    """The size in registers: a power of two."""

    @property
    def aligned_length(self) -> int:
        return aligned(self.length)

    @property
    def fills_its_tiles(self) -> bool:
        return self.length % LARGEST_TILE == 0 and self.size == self.width


@dataclasses.dataclass(frozen=True)
class Score:
    """A score function. Its first registers hold `INPUTS`, and each line adds one."""

    INPUTS = ("score", "query position", "key position", "batch", "head")

    lines: tuple[Line, ...]
    result: int
    slope: int
    addresses: tuple[int, ...]
    """Where it reads terms that need a gradient."""
    derivatives: tuple[int, ...]
    """By each of those."""
    words: int
    """Of all its terms."""
    hides: bool
    """Whether a very low result stands for a mask."""

    @property
    def line_count(self) -> int:
        return len(self.lines)


@dataclasses.dataclass(frozen=True)
class Problem:
    batch: int
    queries: Tokens
    keys: Tokens
    values: Tokens
    outs: Tokens
    scale: float
    precision: str
    dropout_rate: float
    query_block: int
    key_block: int
    """The blocks of logits that a plan lists. A kernel's tiles divide them."""
    interval_count: int
    intervals: Layout | None
    has_segments: bool
    mask: Layout | None
    bias: Layout | None
    hiding_bias: float
    hiding_score: float
    score: Score | None
    keys_before: int | None
    keys_after: int | None
    """Of a band that is all that hides keys. It needs neither intervals nor a plan."""

    @property
    def warpgroup_tiles(self) -> int:
        """That the queries' blocks hold."""
        return kernels.round_up(self.queries.length, LARGEST_TILE) // WARPGROUP_ROWS

    @property
    def group(self) -> int:
        return self.queries.heads // self.keys.heads

    @property
    def width(self) -> int:
        return max(self.keys.width, self.values.width)

    @property
    def reads_rows_to_hide(self) -> bool:
        """Whether a partly hidden tile takes a load for each of its queries."""
        return bool(
            self.has_segments or self.interval_count > 1 or (self.mask and self.mask.row_stride)
        )

    @property
    def is_scaled_late(self) -> bool:
        """Whether the scale can wait for the exponent's own multiplication."""
        return self.scale > 0 and self.bias is None and self.score is None

    @property
    def inner(self) -> float:
        """A weight is `exp2((x * inner - shift) * outer)`.

        With `outer` 1 that is one instruction, but it is not 0 at a peak that a huge bias made.
        """
        return self.scale * math.log2(math.e) if self.is_scaled_late else 1.0

    @property
    def outer(self) -> float:
        return 1.0 if self.is_scaled_late else math.log2(math.e)

    @property
    def shift_unit(self) -> float:
        """The natural logit that a shift of 1 stands for."""
        return math.log(2) if self.is_scaled_late else 1.0


@dataclasses.dataclass(frozen=True)
class Route:
    """Which tiles of one side's tokens pass a program that holds a tile of the other's."""

    holds_queries: bool
    held: Tokens
    streamed: Tokens
    held_block: int
    streamed_block: int
    plan: Layout | None
    behind: int | None
    ahead: int | None
    """With no plan, a held token meets those that are this far from its own index."""


@dataclasses.dataclass(frozen=True)
class Tiling:
    """A program holds a tile of one side's tokens, and streams the other side's past it."""

    held: int
    streamed: int
    warps: int
    stages: int
    has_descriptors: bool = False
    """Whether it streams by tensor descriptors. They save registers, and cost time to set up."""
    section: int = 1
    """Heads that start together, so that their longest programs come before their shortest."""
    members: int = 1
    """Heads or sequences whose gradients one program adds up."""
    jobs: int = 0
    """The held tiles of all heads."""
