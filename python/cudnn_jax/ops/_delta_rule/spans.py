"""How a row is cut into spans, which share no state, and those into chunks.

The number of sequences is not known while tracing, so a span may hold several. The state is
forgotten between them.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from cudnn_jax._runtime.kernels import blocks
from cudnn_jax.ops._arrays import pick
from cudnn_jax.ops._runs import Runs

CHUNK = 64
CONTINUES, FORGETS, PADDING = 0, 1, 2
# Where no states dictate the cuts, they only give more processors work.
_SHORTEST_SPAN, _MOST_SPANS = 1024, 16


@dataclasses.dataclass(frozen=True)
class Spans(Runs):
    """A state enters only at the start of a span, and leaves only at the end of one."""

    is_packed: bool

    @functools.cached_property
    def cuts(self) -> jax.Array:
        batch, length = self.ids.shape
        if not (self.is_packed and length):
            inner = []
        elif self.states:
            inner = [self.first, self.last + 1]
        else:
            count = min(blocks(length, _SHORTEST_SPAN), _MOST_SPANS)
            starts = jnp.where(self.continues, length, self.tokens)
            starts = jnp.pad(starts, ((0, 0), (0, -length % count)), constant_values=length)
            inner = [starts.reshape(batch, count, blocks(length, count))[:, 1:].min(2)]
        start, end = (jnp.full((batch, 1), token, jnp.int32) for token in (0, length))
        return jnp.sort(jnp.concatenate([start, *inner, end], 1))

    @property
    def count(self) -> int:
        return self.cuts.shape[1] - 1

    @property
    def capacity(self) -> int:
        """The most chunks that any ids give."""
        length = self.ids.shape[1]
        return (length + min(self.count, length) * (CHUNK - 1)) // CHUNK

    @functools.cached_property
    def starts(self) -> jax.Array:
        return self.cuts[:, :-1]

    @functools.cached_property
    def lengths(self) -> jax.Array:
        return jnp.diff(self.cuts)

    @functools.cached_property
    def first_chunks(self) -> jax.Array:
        chunks = (self.lengths + (CHUNK - 1)) // CHUNK
        return jnp.cumsum(chunks, 1, jnp.int32) - chunks

    @property
    def initial_slots(self) -> jax.Array:
        """The state that enters each span, or -1."""
        return jnp.where(self.lengths > 0, self._slot_at(self.starts, self.first), -1)

    @property
    def final_slots(self) -> jax.Array:
        ends = self.starts + self.lengths - 1
        return jnp.where(self.lengths > 0, self._slot_at(ends, self.last), -1)

    @functools.cached_property
    def owners(self) -> jax.Array:
        """Each chunk's span."""
        return (self.first_chunks[:, None] <= self._chunks[..., None]).sum(2, jnp.int32) - 1

    @functools.cached_property
    def chunk_starts(self) -> jax.Array:
        before = self._chunks - pick(self.first_chunks, self.owners)
        return pick(self.starts, self.owners) + before * CHUNK

    @property
    def remaining(self) -> jax.Array:
        """The tokens from each chunk's start to the end of its span. A spare chunk has none."""
        return pick(self.starts + self.lengths, self.owners) - self.chunk_starts

    @property
    def marks(self) -> jax.Array:
        keeps = self.continues | (self._slot_at(self.tokens, self.first) >= 0)
        marks = jnp.where(self.is_padding, PADDING, jnp.where(keeps, CONTINUES, FORGETS))
        return marks.astype(jnp.int32)

    def to_chunks(self, x: jax.Array) -> jax.Array:
        """`[B, T, ...]` as `[B, chunks, CHUNK, ...]`, filled up with zeros."""
        offsets = jnp.arange(CHUNK, dtype=jnp.int32)[None, None]
        tokens = self.chunk_starts[..., None] + offsets
        return pick(x, jnp.where(offsets < self.remaining[..., None], tokens, -1))

    def to_tokens(self, x: jax.Array) -> jax.Array:
        owners = (self.starts[:, None] <= self.tokens[..., None]).sum(2, jnp.int32) - 1
        shifts = pick(self.first_chunks * CHUNK - self.starts, owners)
        return pick(jax.lax.collapse(x, 1, 3), self.tokens + shifts)

    @property
    def _chunks(self) -> jax.Array:
        return jnp.arange(self.capacity, dtype=jnp.int32)[None]

    def _slot_at(self, tokens: jax.Array, extremes: jax.Array) -> jax.Array:
        slots = pick(self.state_ids, tokens)
        return jnp.where(pick(extremes, slots) == tokens, slots, -1)
