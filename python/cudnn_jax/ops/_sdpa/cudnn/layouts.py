"""The inputs as cuDNN needs them: dense, with a bias and lengths, or as ragged sequences."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from cudnn_jax._primitive.declaration import Arrays
from cudnn_jax._runtime.kernels import round_up
from cudnn_jax.ops._arrays import keep, pad
from cudnn_jax.ops._sdpa import fp8, positions, steps
from cudnn_jax.ops._sdpa.cudnn import modifier
from cudnn_jax.ops._sdpa.cudnn.sequences import Sequences, Spans
from cudnn_jax.ops._sdpa.options import Options, hides

TILE = 128
HEAD_DIM_MULTIPLE = 8
_LATENT_WIDTHS = [192, 128]
_SUMMED_BIAS_LIMIT = 2**29


@dataclasses.dataclass(frozen=True)
class Layout:
    problem: steps.Problem
    buffers: Arrays
    real_queries: jax.Array | None
    """`[batch, length]`: the tokens whose results cuDNN writes. None is all."""
    real_keys: jax.Array | None
    """Likewise, but None too where the step clears the others."""
    hides_by_score: bool
    is_broken: jax.Array | None = None

    def finished(self, real: jax.Array | None, x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        """A result without the padding that we added, and zero but for the `real` tokens."""
        x = x[tuple(map(slice, shape))]
        if not self.problem.ragged:
            return keep(real, x)
        if self.is_broken is None:
            return x
        # One NaN in each token reaches all that follows. XLA writes this scatter in place, where
        # any select would be a pass over the array.
        rows = x.reshape(shape[0] * shape[1], -1)
        tokens = jnp.arange(len(rows)) + jnp.repeat(~self.is_broken, shape[1]) * len(rows)
        return rows.at[tokens, 0].set(jnp.nan, mode="drop", unique_indices=True).reshape(shape)

    def finished_statistic(self, statistic: jax.Array) -> jax.Array:
        """`[batch, length, heads]`, and -inf but for the real queries."""
        x = self.transposed(statistic)[..., 0]
        if self.real_queries is not None:
            x = keep(self.real_queries, x[:, : self.real_queries.shape[1]], -jnp.inf)
        return x if self.is_broken is None else keep(~self.is_broken, x, jnp.nan)

    def transposed(self, statistic: jax.Array) -> jax.Array:
        """Between `[batch, length, heads, 1]` and the order that cuDNN uses."""
        return statistic if self.problem.ragged else statistic.swapaxes(1, 2)


def dense(
    arrays: Arrays, options: Options, *, is_backward: bool, with_bias_gradient: bool = False
) -> Layout:
    query, key, value = arrays["query"], arrays["key"], arrays["value"]
    (batch, queries), keys = query.shape[:2], key.shape[1]
    query_lengths, key_lengths = _lengths(arrays, options)
    real_queries, real_keys = _real_rows(query_lengths, queries), _real_rows(key_lengths, keys)
    if options.bottom_right and (after := options.keys_after) is not None:
        reaches = ~positions.within(jnp.asarray(query_lengths - key_lengths - after), queries)
        real_queries = keep(real_queries, reaches, False)
    # A weight of 0 does not stop a NaN, so whatever is multiplied by weights must be clean.
    # The decoding kernel alone stops at the length, which spares it a copy of the cache.
    decodes = (
        queries == 1
        and query.itemsize == 2
        and arrays.keys().isdisjoint({"bias", "mask", "seeds", "d_out"})
    )
    clean = {"value": value if decodes else keep(real_keys, value)}
    if is_backward:
        clean |= {"query": keep(real_queries, query), "key": keep(real_keys, key)}
    multiple = HEAD_DIM_MULTIPLE * (2 if fp8.is_fp8(query) else 1)
    widths = [round_up(x.shape[3], multiple) for x in (query, value)]
    problem, buffers = _common(arrays | clean, options, widths, 1, is_backward)

    if (bias := _single_bias(arrays, with_bias_gradient)) is not None:
        bias = buffers["bias"] = pad(bias, (*bias.shape[:3], problem.key_shape[1]))
        problem = dataclasses.replace(problem, bias_shape=bias.shape, bias_dtype=bias.dtype.name)
    if isinstance(query_lengths, int) and isinstance(key_lengths, int):
        # Without lengths, the backward pass weighs the rest of a last tile by exp(0 - lse), which
        # overflows when logits are near -100. A modifier is also applied to that rest.
        is_exposed = is_backward or modifier.is_needed(arrays, options)
        has_ragged_tiles = is_exposed and (queries % TILE or keys % TILE)
        if has_ragged_tiles or (options.keys_before is not None and queries > keys):
            problem = dataclasses.replace(problem, fixed_lengths=(query_lengths, key_lengths))
    else:
        problem = dataclasses.replace(problem, has_length_operands=True)
        for name, lengths in (("seq_len_q", query_lengths), ("seq_len_kv", key_lengths)):
            # A length of 0 leaves results unwritten. The row that this adds is discarded.
            buffers[name] = per_sequence(jnp.broadcast_to(jnp.maximum(lengths, 1), batch))
    problem, buffers = modifier.attach(problem, buffers, arrays, options, is_backward=is_backward)
    return Layout(problem, buffers, real_queries, real_keys, bool(options.score_mod))


def ragged(arrays: Arrays, options: Options, sequences: Sequences, *, is_backward: bool) -> Layout:
    """cuDNN then touches no padding at all, so nothing needs cleaning."""
    # Unless heads are a multiple of 16, the backward workspace is sized as if every slot were full.
    multiple = HEAD_DIM_MULTIPLE * (2 if is_backward else 1)
    widths = [round_up(arrays[name].shape[3], multiple) for name in ("query", "value")]
    if is_backward and max(widths) > TILE and widths != _LATENT_WIDTHS:
        widths = [max(widths)] * 2  # It accepts other large, unequal heads, and gets them wrong.
    # Given one query, cuDNN takes its decoding kernel, which misplaces ragged statistics.
    problem, buffers = _common(arrays, options, widths, 2, is_backward)
    (batch, queries), keys = problem.query_shape[:2], problem.key_shape[1]
    slots = steps.Ragged(sequences.queries.starts.size, queries)
    problem = dataclasses.replace(problem, ragged=slots, has_length_operands=True)

    def flat(spans: Spans, length: int) -> jax.Array:
        starts = spans.starts + jnp.arange(batch, dtype=jnp.int32)[:, None] * length
        return jnp.append(starts, batch * length)

    buffers |= query_offsets(problem, flat(sequences.queries, queries))
    for name in "kv":
        token = math.prod(buffers[name].shape[2:])
        buffers[f"{name}_offsets"] = _offsets(flat(sequences.keys, keys), token)
    buffers["seq_len_q"] = per_sequence(sequences.queries.lengths)
    buffers["seq_len_kv"] = per_sequence(sequences.keys.lengths)
    problem, buffers = modifier.attach(problem, buffers, arrays, options, is_backward=is_backward)
    real = sequences.queries.cover(arrays["query"].shape[1]), None
    return Layout(problem, buffers, *real, bool(options.score_mod), sequences.is_broken)


def query_offsets(problem: steps.Problem, starts: jax.Array) -> Arrays:
    """`starts` has each sequence's first token, and then the end."""
    _, _, heads, head_dim = problem.query_shape
    widths = {"q": head_dim, "o": problem.value_shape[3], "stats": 1}
    return {f"{name}_offsets": _offsets(starts, heads * width) for name, width in widths.items()}


def per_sequence(x: jax.Array) -> jax.Array:
    return x.astype(jnp.int32).reshape(-1, 1, 1, 1)


def _common(
    arrays: Arrays, options: Options, widths: list[int], fewest_queries: int, is_backward: bool
) -> tuple[steps.Problem, Arrays]:
    def padded(name: str, fewest: int, width: int) -> jax.Array:
        batch, length, heads, _ = arrays[name].shape
        return pad(arrays[name], (batch, max(length, fewest), heads, width))

    fewest_keys = 2 if is_backward else 1
    q = padded("query", fewest_queries, widths[0])
    k, v = padded("key", fewest_keys, widths[0]), padded("value", fewest_keys, widths[1])
    buffers = {"q": q, "k": k, "v": v}
    if "seeds" in arrays:
        seed = arrays["seeds"][0, 0].reshape(1, 1, 1, 1, 2)
        buffers |= {"seed": seed, "offset": jnp.zeros_like(seed)}
    before, after = options.band
    problem = steps.Problem(
        q.dtype.name,
        q.shape,
        k.shape,
        v.shape,
        options.scale,
        before,
        after,
        bottom_right=options.bottom_right,
        dropout_rate=options.dropout_rate,
    )
    return problem, buffers


def _offsets(tokens: jax.Array, width: int) -> jax.Array:
    """`tokens * width` as int64, in two words. The high one is small, so a float finds it."""
    low = tokens.astype(jnp.uint32) * jnp.uint32(width)
    high = jnp.round((tokens.astype(jnp.float32) * width - low.astype(jnp.float32)) / 2.0**32)
    return jnp.stack([low, high.astype(jnp.uint32)], -1).reshape(-1, 1, 1, 1, 2)


def _lengths(arrays: Arrays, options: Options) -> tuple[jax.Array | int, jax.Array | int]:
    """Lengths inside the arrays. Last queries that can reach no key count as padding."""
    queries, keys = arrays["query"].shape[1], arrays["key"].shape[1]
    before, _ = options.band
    reach = queries if before is None or options.bottom_right else before
    query_lengths: jax.Array | int = min(queries, keys + reach)
    if "query_lengths" in arrays:
        query_lengths = jnp.clip(arrays["query_lengths"], 0, query_lengths)
    if "key_lengths" not in arrays:
        return query_lengths, keys
    key_lengths = positions.length("key", arrays)
    reachable = jnp.where(key_lengths > 0, key_lengths + reach, 0)
    return jnp.minimum(query_lengths, reachable), key_lengths


def _real_rows(lengths: jax.Array | int, size: int) -> jax.Array | None:
    if isinstance(lengths, int) and lengths == size:
        return None
    return positions.within(jnp.atleast_1d(lengths), size)


def _single_bias(arrays: Arrays, with_gradient: bool) -> jax.Array | None:
    """The bias and the mask in one array, since cuDNN takes no mask."""
    if "bias" not in arrays and "mask" not in arrays:
        return None
    dtype = arrays["query"].dtype
    bias = arrays.get("bias", jnp.zeros((1, 1, 1, 1), dtype))
    visible = arrays.get("mask", True) & ~hides(bias)
    bias = jnp.where(visible, bias if bias.dtype == dtype else bias.astype(jnp.float32), -jnp.inf)
    (batch, queries, heads, _), keys = arrays["query"].shape, arrays["key"].shape[1]
    # cuDNN sums a bias's gradient over batch and heads only, and only if it is not huge.
    shape = (*bias.shape[:2], queries if with_gradient else bias.shape[2], keys)
    if with_gradient and math.prod(shape) > _SUMMED_BIAS_LIMIT:
        shape = (batch, heads, queries, keys)
    return jnp.broadcast_to(bias, shape)
