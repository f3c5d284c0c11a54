"""The sequences of a packed row, and their recurrent states."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from cudnn_jax.ops import _arguments as check
from cudnn_jax.ops._arrays import shifted


def parse(
    segment_ids: Any,
    num_segments: Any,
    shape: Sequence[int],
    initial_states: int | None,
    *,
    returns_state: bool,
) -> tuple[jax.Array | None, list[int]]:
    """The checked ids, and `[S]` if they have states."""
    if segment_ids is None:
        if num_segments is not None:
            raise ValueError("num_segments needs segment_ids")
        return None, []
    ids = check.segment_ids("segment_ids", segment_ids)
    check.shaped("segment_ids", ids, shape, "[B, T]")
    if num_segments is not None:
        return ids, [check.integer("num_segments", num_segments, 1)]
    if initial_states is None and returns_state:
        raise ValueError("num_segments must say how many final states each row has")
    return ids, [] if initial_states is None else [initial_states]


def state_indices(indices: Any, rows: int, slots: int) -> jax.Array | None:
    """Of a decoding step, checked. None if rows and slots are one to one."""
    if indices is not None:
        indices = check.indices("state_indices", indices)
        return check.shaped("state_indices", indices, [rows], "the rows")
    if slots < rows:
        raise ValueError(f"state must have a slot for each of {rows} rows, got {slots}")
    return None if slots == rows else jnp.arange(rows, dtype=jnp.int32)


@dataclasses.dataclass(frozen=True)
class Runs:
    """A sequence is a run of equal ids. State `s` belongs to the id `s`: it precedes the first run
    of that id, and is what the last run leaves."""

    ids: jax.Array
    is_padding: jax.Array
    states: int

    @functools.cached_property
    def tokens(self) -> jax.Array:
        return jax.lax.broadcasted_iota(jnp.int32, self.ids.shape, 1)

    @functools.cached_property
    def continues(self) -> jax.Array:
        return (self.ids == shifted(self.ids, 1)) & (self.tokens > 0)

    @functools.cached_property
    def state_ids(self) -> jax.Array:
        has_state = (self.ids >= 0) & (self.ids < self.states) & ~self.is_padding
        return jnp.where(has_state, self.ids, -1).astype(jnp.int32)

    @functools.cached_property
    def first(self) -> jax.Array:
        """The first token of each state, `[B, S]`. It is past the end if there is none."""
        return self._extreme("min", self.ids.shape[1])

    @functools.cached_property
    def last(self) -> jax.Array:
        """The last token of each state, or -1."""
        return self._extreme("max", -1)

    def _extreme(self, kind: str, none: int) -> jax.Array:
        def one_row(ids: jax.Array, tokens: jax.Array) -> jax.Array:
            scatter = getattr(jnp.full(self.states, none, jnp.int32).at[ids], kind)
            return scatter(tokens, mode="drop", wrap_negative_indices=False)

        return jax.vmap(one_row)(self.state_ids, self.tokens)
