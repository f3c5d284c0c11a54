"""Lengths and segment ids as the sequences of a ragged launch."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from cudnn_jax._primitive.declaration import Arrays, Request
from cudnn_jax.ops._sdpa import positions
from cudnn_jax.ops._sdpa.options import Options

# cuDNN visits every tile of an empty slot, and a further round is a pass over all the arrays.
_FEWEST_SLOTS, _MOST_SLOTS, _TOKENS_PER_SLOT = 16, 64, 256
# What a round gives for the tokens of other rounds, where that is not zero.
_LOWEST = ("lse", "max_logit")


class Spans(NamedTuple):
    """Runs of tokens within the rows of a batch, `[batch, slots]`."""

    starts: jax.Array
    lengths: jax.Array

    def cover(self, size: int) -> jax.Array:
        """`[batch, size]`"""
        index = jnp.arange(size)[None, None] - self.starts[:, :, None]
        return ((index >= 0) & (index < self.lengths[:, :, None])).any(1)


class Sequences(NamedTuple):
    queries: Spans
    keys: Spans
    is_broken: jax.Array | None = None
    """`[batch]`: rows that break the promise of `max_segments`. Each of their tokens gets a NaN."""


Run = Callable[[Arrays, Sequences], Arrays]


def slots_per_row(arrays: Arrays, options: Options) -> int:
    if "query_segments" not in arrays:
        return 1
    length = arrays["query"].shape[1]
    usual = min(max(length // _TOKENS_PER_SLOT, _FEWEST_SLOTS), _MOST_SLOTS)
    return min(length, options.max_segments or usual)


def run_all(run: Run, arrays: Arrays, options: Options, request: Request) -> Arrays:
    """The wanted results of `run` over every sequence."""

    def run_some(arrays: Arrays, sequences: Sequences) -> Arrays:
        results = run(arrays, _without_blind_queries(sequences, options))
        return {name: results[name] for name in request.wanted}

    if "query_segments" not in arrays:
        lengths = (positions.length(side, arrays)[:, None] for side in ("query", "key"))
        queries, keys = (Spans(jnp.zeros_like(x), x) for x in lengths)
        return run_some(arrays, Sequences(queries, keys))

    slots = slots_per_row(arrays, options)
    segments = _Segments.of("query", arrays, options), _Segments.of("key", arrays, options)
    sequences, is_scattered = _match(*segments, 0, slots)
    is_broken = is_scattered | (segments[0].runs().max(1) >= slots)
    if options.max_segments is not None:
        return run_some(arrays, sequences._replace(is_broken=is_broken))
    return jax.lax.cond(
        is_broken.any(),
        lambda: _sorted_and_in_rounds(run_some, arrays, segments, slots, request),
        lambda: run_some(arrays, sequences),
    )


class _Segments(NamedTuple):
    ids: jax.Array
    real: jax.Array

    @classmethod
    def of(cls, side: positions.Side, arrays: Arrays, options: Options) -> "_Segments":
        real = positions.real_tokens(side, arrays, options)
        assert real is not None
        return cls(arrays[f"{side}_segments"], real)

    def runs(self) -> jax.Array:
        """Numbers the runs of equal ids in each row from 0. Padding is -1."""
        continues = (self.ids[:, 1:] == self.ids[:, :-1]) & self.real[:, :-1]
        begins = self.real & ~jnp.pad(continues, ((0, 0), (1, 0)))
        return jnp.where(self.real, begins.cumsum(1, dtype=jnp.int32) - 1, -1)

    def find(self, ids: jax.Array, is_used: jax.Array) -> tuple[Spans, jax.Array]:
        """The tokens of each of `ids` `[batch, slots]`, and the rows where some lie apart."""
        found = (self.ids[:, None] == ids[:, :, None]) & self.real[:, None] & is_used[:, :, None]
        size = self.ids.shape[1]
        index = jnp.arange(size, dtype=jnp.int32)[None, None]
        first, last = jnp.where(found, index, size).min(2), jnp.where(found, index, -1).max(2)
        lengths = found.sum(2, dtype=jnp.int32)
        return Spans(first, lengths), (last - first >= lengths).any(1)

    def sort(self) -> tuple["_Segments", jax.Array]:
        """With each segment's tokens together and in their order, and where they came from."""
        index = jax.lax.broadcasted_iota(jnp.int32, self.ids.shape, 1)
        is_padding, ids, order = jax.lax.sort((~self.real, self.ids, index), num_keys=3)
        return _Segments(ids, ~is_padding), order


def _match(
    queries: _Segments, keys: _Segments, first: jax.Array | int, slots: int
) -> tuple[Sequences, jax.Array]:
    """The queries' runs from the `first` on, with their keys; and the rows that need sorting."""
    in_slot = queries.runs()[:, None] == (first + jnp.arange(slots))[None, :, None]
    ids = jnp.where(in_slot, queries.ids[:, None], jnp.iinfo(queries.ids.dtype).min).max(2)
    (query_spans, scattered_queries), (key_spans, scattered_keys) = (
        side.find(ids, in_slot.any(2)) for side in (queries, keys)
    )
    return Sequences(query_spans, key_spans), scattered_queries | scattered_keys


def _sorted_and_in_rounds(
    run: Run, arrays: Arrays, segments: tuple[_Segments, _Segments], slots: int, request: Request
) -> Arrays:
    """Serves any ids: gathers each segment's tokens, and launches until no segment is left."""
    (queries, query_order), (keys, key_order) = (side.sort() for side in segments)

    def reordered(arrays: Arrays, **orders: jax.Array) -> Arrays:
        def one(x: jax.Array, dims: tuple[str, ...]) -> jax.Array:
            order = orders.get(dims[1]) if len(dims) > 1 else None
            return x if order is None else jax.vmap(lambda row, index: row[index])(x, order)

        return {name: one(x, request.op.dims[name]) for name, x in arrays.items()}

    arrays = reordered(arrays, t=query_order, s=key_order)

    def one_round(number: jax.Array) -> Arrays:
        seeds = {"seeds": arrays["seeds"] + number.astype(jnp.uint32)} if "seeds" in arrays else {}
        return run(arrays | seeds, _match(queries, keys, number * slots, slots)[0])

    def add_round(number: jax.Array, results: Arrays) -> Arrays:
        return {
            name: jnp.maximum(results[name], x) if name in _LOWEST else results[name] + x
            for name, x in one_round(number).items()
        }

    nothing = {
        name: jnp.full_like(arrays["query"], -jnp.inf if name in _LOWEST else 0, t.dtype, t.shape)
        for name, t in jax.eval_shape(one_round, jnp.int32(0)).items()
    }
    rounds = queries.runs().max() // slots + 1
    results = jax.lax.fori_loop(jnp.int32(0), rounds, add_round, nothing)
    return reordered(results, t=query_order.argsort(1), s=key_order.argsort(1))


def _without_blind_queries(sequences: Sequences, options: Options) -> Sequences:
    """Leaves out the queries that can reach no key, and empties a slot that lacks either side."""
    (starts, queries), (key_starts, keys), is_broken = sequences
    before, after = options.band
    if options.bottom_right and after is not None:
        blind = jnp.maximum(queries - keys - after, 0)
        starts, queries = starts + blind, queries - blind
    if not options.bottom_right and before is not None:
        queries = jnp.minimum(queries, keys + before)
    is_used = (queries > 0) & (keys > 0)
    if is_broken is not None:
        is_used &= ~is_broken[:, None]
    starts, queries, key_starts, keys = (is_used * x for x in (starts, queries, key_starts, keys))
    return Sequences(Spans(starts, queries), Spans(key_starts, keys), is_broken)
