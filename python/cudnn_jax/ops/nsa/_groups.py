"""The sizes that the family's kernels share.

A group is the query heads of one key head. A tile holds the groups of a few neighbouring queries.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import jax

from cudnn_jax._runtime import kernels
from cudnn_jax._runtime.step import Step, Unsupported

LARGEST_GROUP, WIDEST_HEAD = 128, 256
SMALLEST_SIDE = 16
"""Of a product on tensor cores."""


@dataclasses.dataclass(frozen=True)
class Groups:
    batch: int
    length: int
    keys: int
    key_heads: int
    group: int
    width: int
    scale: float
    queries: int
    """Of a tile."""
    stages: int

    @classmethod
    def of(
        cls,
        query: jax.Array,
        key: jax.Array,
        scale: float,
        rows: int,
        most_queries: int = 64,
        **fields: Any,
    ) -> Self:
        """With tiles of about that many `rows`."""
        (batch, keys, key_heads, width), length = key.shape, query.shape[1]
        group = query.size // (batch * length * key_heads * width)
        if group > LARGEST_GROUP or width > WIDEST_HEAD:
            raise Unsupported(
                f"it takes heads of at most {WIDEST_HEAD}, and {LARGEST_GROUP} for each key head"
            )
        if batch * max(length, keys) * key_heads > 2**30 or key_heads * width > 2**20:
            raise Unsupported("it takes at most 2**30 keys and groups, and 2**20 numbers a token")
        fitting = max(rows // kernels.power_of_two(group), 1)
        queries = min(fitting, most_queries, kernels.power_of_two(length))
        return cls(batch, length, keys, key_heads, group, width, scale, queries, **fields)

    @property
    def heads(self) -> int:
        """The rows that a group takes of a tile."""
        return max(kernels.power_of_two(self.group), SMALLEST_SIDE // self.queries)

    @property
    def tiles(self) -> int:
        return kernels.blocks(self.length, self.queries)

    @property
    def programs(self) -> int:
        return self.batch * self.key_heads * self.tiles

    @property
    def parts(self) -> tuple[int, ...]:
        """The powers of two in which a key's channels are held, such as 128 and 64 for 192."""
        whole = max(kernels.power_of_two(self.width), SMALLEST_SIDE)
        return (whole // 2, whole // 4) if 64 < self.width <= whole * 3 // 4 else (whole,)

    def step(
        self,
        name: str,
        reads: Mapping[str, Any],
        writes: Mapping[str, Any],
        programs: int,
        zeroed: frozenset[str] = frozenset(),
    ) -> Step:
        """A GPU with less shared memory gets fewer stages."""
        problems = (dataclasses.replace(self, stages=n) for n in range(self.stages, 0, -1))
        steps = (
            kernels.step(name, reads, writes, [programs], zeroed=zeroed, P=each)
            for each in problems
        )
        return kernels.one_of(steps)
