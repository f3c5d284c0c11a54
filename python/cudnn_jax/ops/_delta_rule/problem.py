"""All that the kernels know while they are compiled."""

import dataclasses

from cudnn_jax._runtime import kernels
from cudnn_jax.ops._delta_rule.spans import CHUNK

SPAN_WORDS = 5
"""Its start, length and first chunk, and the slots of its initial and final states."""
CHUNK_WORDS = 2
"""Its start, and the tokens from there to the end of its span."""
FACTORS = BETA, QUERY_NORM, KEY_NORM, SUM, QUERY, KEY, LATE_KEY = range(7)
"""A chunk's numbers for each token. The norms are inverse, and the sum is of the log-decays.
The scans multiply their products by the last three. With a gate for each channel there are only
the first three, and the scans read decayed copies of the queries and keys."""
NARROWEST = 64
"""Narrower heads are filled up, to the rows of one instruction of an H100's tensor cores."""


@dataclasses.dataclass(frozen=True)
class Problem:
    heads: int
    query_heads: int
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    is_per_channel: bool
    scale: float
    normalizes: bool
    gate_activation: str | None
    gate_lower_bound: float
    beta_range: float | None
    length: int = 1
    chunks: int = 1
    spans: int = 1
    states: int = 1
    """These four count within a row."""

    @property
    def has_whole_chunks(self) -> bool:
        return self.length % CHUNK == 0

    @property
    def key_block(self) -> int:
        return max(kernels.power_of_two(self.key_dim), NARROWEST)

    @property
    def value_width(self) -> int:
        return kernels.blocks(self.value_dim, NARROWEST) * NARROWEST

    @property
    def gate_dim(self) -> int:
        return self.key_dim if self.is_per_channel else 1

    @property
    def factors(self) -> int:
        return SUM if self.is_per_channel else len(FACTORS)
