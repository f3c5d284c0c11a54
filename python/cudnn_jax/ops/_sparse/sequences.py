"""Where each query stands in its sequence, and which keys lie before it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from cudnn_jax._primitive.sharding import explicit_sharding
from cudnn_jax.ops import _arguments as check
from cudnn_jax.ops import _runs


class Sequences(NamedTuple):
    """The queries `[B, T]` of packed rows, or of rows that each begin at an offset."""

    shape: tuple[int, ...]
    positions: jax.Array | None
    """In packed rows, each token's place in its run of equal ids, or -1 for padding."""
    offsets: jax.Array | None

    @property
    def tokens(self) -> jax.Array:
        return jax.lax.broadcasted_iota(jnp.int32, self.shape, 1)

    def earlier_keys(self, keys: int, ratio: int = 1) -> tuple[jax.Array, jax.Array]:
        """The start and the end of the keys that each query sees. One stands for `ratio` tokens.

        A packed sequence that begins at token `t` has its keys from `t // ratio` on.
        """
        if self.positions is None:
            offsets = jnp.zeros((1, 1), jnp.int32) if self.offsets is None else self.offsets
            # Divided first, so that no offset overflows.
            whole, rest = jnp.minimum(offsets // ratio, keys), offsets % ratio + self.tokens + 1
            return jnp.zeros_like(self.tokens), jnp.clip(whole + rest // ratio, 0, keys)
        if keys != self.shape[1] // ratio:
            rows = f"T{' // ratio' * (ratio > 1)} = {self.shape[1] // ratio}"
            raise ValueError(f"with segment_ids, key must have {rows} rows, got {keys}")
        starts = jnp.minimum((self.tokens - self.positions) // ratio, keys)
        return starts, starts + (self.positions + 1) // ratio

    def last_keys(self, keys: int) -> jax.Array:
        """The end of each query's whole sequence. Padding has none."""
        if self.positions is None:
            return jnp.full(self.shape, keys, jnp.int32)
        is_last = jnp.roll(self.positions, -1, 1) <= 0
        ends = jax.lax.cummin(jnp.where(is_last, self.tokens + 1, keys), 1, reverse=True)
        return jnp.where(self.positions < 0, 0, ends)


def tokens(name: str, given: Any) -> int:
    """A number of them, to which a position can be added in int32."""
    return check.integer(name, given, 1, 2**30)


def parse(
    shape: tuple[int, ...], query_offset: Any, segment_ids: Any, padding_segment_id: Any
) -> Sequences:
    found = Sequences(shape, positions(segment_ids, padding_segment_id, shape), None)
    if query_offset is None:
        return found
    if segment_ids is not None:
        raise ValueError("query_offset does not go with segment_ids")
    offsets = check.indices("query_offset", query_offset)
    offsets = check.broadcastable("query_offset", offsets, shape[:1], "[B]")
    return found._replace(offsets=offsets[:, None])


def positions(
    segment_ids: Any, padding_segment_id: Any, shape: tuple[int, ...]
) -> jax.Array | None:
    """Each token's position in its run of equal ids, or -1 for padding. None with no ids."""
    padding_id = check.padding_segment_id(padding_segment_id)
    ids, _ = _runs.parse(segment_ids, None, shape, None, returns_state=False)
    if ids is None:
        return None
    if sharding := explicit_sharding(ids):
        ids = jax.sharding.reshard(ids, sharding.update(spec=jax.P(*sharding.spec[:1])))
    runs = _runs.Runs(ids, ids == padding_id, states=0)
    firsts = jax.lax.cummax(jnp.where(runs.continues, 0, runs.tokens), axis=1)
    return jnp.where(runs.is_padding, -1, runs.tokens - firsts)
