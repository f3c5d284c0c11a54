"""Masks as a few intervals of keys for each query."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from cudnn_jax._primitive.results import result
from cudnn_jax.ops import _arguments as check
from cudnn_jax.ops._sdpa.checks import window
from cudnn_jax.ops._sdpa.positions import POSITION_LIMIT


@result
class KeyIntervals:
    """A query sees key `j` if `start <= j < stop` for any of its intervals.

    `starts` and `stops` are integers that broadcast to `[batch, heads, queries, intervals]`.
    Intervals may be empty, overlap, come in any order and reach beyond the keys. `a | b` is the
    union of two masks, and `a & b` their intersection.

    >>> recent, first = ops.KeyIntervals.window(6, (1, 0)), ops.KeyIntervals(0, 1)
    >>> print((recent | first).to_mask(6)[0, 0, -1])
    [ True False False False  True  True]
    """

    starts: Any
    stops: Any

    @classmethod
    def causal(cls, queries: int, *, offset: ArrayLike = 0) -> "KeyIntervals":
        """Query `i` sees the keys up to `i + offset`, which is one integer or `[batch]`."""
        stops = _positions(queries, offset) + 1
        return cls(jnp.zeros_like(stops), stops)

    @classmethod
    def window(
        cls, queries: int, local_window_size: int | tuple[int, int], *, offset: ArrayLike = 0
    ) -> "KeyIntervals":
        """With a size of `(before, after)`, or one int for both: query `i` sees the keys from
        `i + offset - before` to `i + offset + after`."""
        before, after = window(local_window_size, False)
        if before is None or after is None:
            raise TypeError("local_window_size must be an int or a pair of ints, got None")
        positions, longest = _positions(queries, offset), POSITION_LIMIT - 1
        return cls(positions - min(before, longest), positions + min(after, longest) + 1)

    @classmethod
    def documents(cls, segment_ids: ArrayLike, *, padding_segment_id: int = -1) -> "KeyIntervals":
        """A token sees its run of equal `segment_ids`, which are `[length]` or `[batch, length]`.

        An id that returns after others begins a new document. Padding sees nothing.
        """
        ids = check.segment_ids("segment_ids", segment_ids)
        if ids.ndim not in (1, 2):
            raise ValueError(f"segment_ids must be [length] or [batch, length], got {ids.shape}")
        padding = check.padding_segment_id(padding_segment_id)
        ids = jnp.atleast_2d(ids)
        length = ids.shape[1]
        index = jnp.arange(length, dtype=jnp.int32)[None]
        starts = jax.lax.cummax(jnp.where(ids != jnp.roll(ids, 1, 1), index, 0), 1)
        ends = jnp.where(ids != jnp.roll(ids, -1, 1), index + 1, length)
        stops = jnp.where(ids == padding, 0, jax.lax.cummin(ends, 1, reverse=True))
        return cls(starts[:, None, :, None], stops[:, None, :, None])

    @classmethod
    def prefix_lm(cls, queries: int, prefix_lengths: ArrayLike) -> "KeyIntervals":
        """Causal, but every query sees the prefix, whose length is one integer or `[batch]`."""
        prefix = _per_sequence("prefix_lengths", prefix_lengths)
        stops = jnp.maximum(cls.causal(queries).stops, prefix)
        return cls(jnp.zeros_like(stops), stops)

    def __or__(self, other: "KeyIntervals") -> "KeyIntervals":
        if not isinstance(other, KeyIntervals):
            return NotImplemented
        return KeyIntervals(*(jnp.concatenate(ends, 3) for ends in _aligned(self, other)))

    def __and__(self, other: "KeyIntervals") -> "KeyIntervals":
        """It has an interval for each pair of theirs."""
        if not isinstance(other, KeyIntervals):
            return NotImplemented
        return KeyIntervals(
            *(
                jax.lax.collapse(inner(a[..., None], b[..., None, :]), 3)
                for inner, (a, b) in zip(
                    (jnp.maximum, jnp.minimum), _aligned(self, other), strict=True
                )
            )
        )

    def to_mask(self, keys: int) -> jax.Array:
        """Booleans that broadcast to `[batch, heads, queries, keys]`."""
        starts, stops = (x[..., None] for x in ends(self))
        index = jnp.arange(check.integer("keys", keys, 0))[None, None, None, None]
        return ((starts <= index) & (index < stops)).any(3)


def ends(intervals: KeyIntervals) -> list[jax.Array]:
    """The starts and the stops, as int32 of one shape with four dimensions."""
    found = [_end(f"intervals.{name}", getattr(intervals, name)) for name in ("starts", "stops")]
    shape = _joint("intervals.starts and intervals.stops", *(x.shape for x in found))
    if len(shape) > 4:
        raise ValueError(f"intervals must broadcast to {LAYOUT}, got {shape}")
    return [jnp.broadcast_to(x, (1,) * (4 - len(shape)) + shape) for x in found]


LAYOUT = "[batch, heads, queries, intervals]"


def _end(name: str, x: Any) -> jax.Array:
    x = check.indices(name, x)
    if x.ndim == 1 and x.size > 1:
        raise ValueError(
            f"{name} must broadcast to {LAYOUT}, and one axis is ambiguous. Pass x[:, None] for "
            "one interval for each query, or x[None] for intervals that all queries share."
        )
    return x


def _aligned(a: KeyIntervals, b: KeyIntervals) -> list[list[jax.Array]]:
    """Both starts and both stops, for the same queries and sharded alike."""
    pairs = list(zip(ends(a), ends(b), strict=True))
    _joint("the batch, heads and queries of both intervals", *(x.shape[:3] for x in pairs[0]))
    zeros = sum(x[..., :0].sum(3, jnp.int32, keepdims=True) for pair in pairs for x in pair)
    return [[x + zeros for x in pair] for pair in pairs]


def _joint(label: str, *shapes: tuple[int, ...]) -> tuple[int, ...]:
    try:
        return jnp.broadcast_shapes(*shapes)
    except (TypeError, ValueError):
        raise ValueError(f"{label} must broadcast together, got {list(shapes)}") from None


def _positions(queries: int, offset: ArrayLike) -> jax.Array:
    index = jnp.arange(check.integer("queries", queries, 0), dtype=jnp.int32)[None, None, :, None]
    offset = jnp.clip(_per_sequence("offset", offset), -POSITION_LIMIT, POSITION_LIMIT)
    return jnp.minimum(index + offset, POSITION_LIMIT - 1)


def _per_sequence(name: str, x: ArrayLike) -> jax.Array:
    x = check.indices(name, x)
    if x.ndim > 1:
        raise ValueError(f"{name} must be one integer or [batch], got shape {x.shape}")
    return x.reshape(-1, 1, 1, 1)
