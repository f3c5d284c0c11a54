"""Which keys each query sees: as the kernels' operands, and as plans of the blocks to visit."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from cudnn_jax._primitive.declaration import Arrays, Request
from cudnn_jax._runtime import kernels
from cudnn_jax.ops._arrays import keep, searchsorted
from cudnn_jax.ops._sdpa import blocks, positions, scores
from cudnn_jax.ops._sdpa.options import Options
from cudnn_jax.ops._sdpa.positions import POSITION_LIMIT, Side
from cudnn_jax.ops._sdpa.triton.problem import EMPTY, FULL, MASK_BITS, PARTIAL, Problem

_WIDEST_CHUNK = 1024
_HIDING = positions.PADDING | {
    "mask",
    "starts",
    "block_indices",
    "query_positions",
    "key_positions",
}


def band(arrays: Mapping[str, Any], options: Options) -> tuple[int | None, int | None] | None:
    """How far back and ahead of its index a query sees, if nothing else hides a key."""
    if arrays.keys() & _HIDING:
        return None
    queries, keys = (arrays[side].shape[1] for side in ("query", "key"))
    shift = keys - queries if options.bottom_right else 0
    before, after = options.band
    return (
        None if before is None or before - shift >= queries - 1 else max(before - shift, -keys),
        None if after is None or after + shift >= keys - 1 else max(after + shift, -queries),
    )


def operands(arrays: Arrays, options: Options) -> Arrays:
    """A query sees the keys of its segment whose positions lie in one of its intervals."""
    found: Arrays = {name: arrays[name] for name in ("mask", "starts", "stops") if name in arrays}
    if "block_sizes" in arrays:
        found["mask"] = blocks.real_keys(arrays, options)
    if "mask" in found:
        found["mask"] = _as_words(found["mask"])
    real_queries, real_keys = (positions.real_tokens(s, arrays, options) for s in ("query", "key"))
    if "query_segments" in arrays:
        found |= _narrow_segments(arrays)
        arrays = _positions_in_segments(arrays, options) | arrays
    query, key = (x.reshape(len(x), -1) for x in positions.positions(arrays, options))
    if "key_positions" in arrays:
        found["key_positions"] = keep(real_keys, key, -1)
    is_moved = options.bottom_right or "query_positions" in arrays
    if is_moved and scores.uses_positions(arrays, options):
        found["query_positions"] = jnp.broadcast_to(query, arrays["query"].shape[:2])

    before, after = options.keys_before, options.keys_after
    hides_keys = any(x is not None for x in (before, after, real_queries, real_keys))
    if hides_keys and band(arrays, options) is None:
        start = jnp.zeros_like(query) if before is None else jnp.maximum(query - before, 0)
        last = jnp.full_like(query, POSITION_LIMIT) if after is None else query + after
        stop = jnp.minimum(last, POSITION_LIMIT) + 1
        if "key_lengths" in arrays and "key_positions" not in arrays:
            stop = jnp.minimum(stop, arrays["key_lengths"][:, None])
        found |= {"starts": start[:, None, :, None]}
        found |= {"stops": keep(real_queries, stop)[:, None, :, None]}
    if "starts" in found:
        full = (1, 1, arrays["query"].shape[1], 1)
        shape = jnp.broadcast_shapes(found["starts"].shape, found["stops"].shape, full)
        found |= {name: jnp.broadcast_to(found[name], shape) for name in ("starts", "stops")}
    return found


def kinds(arrays: Arrays, seen: Arrays, options: Options, problem: Problem) -> jax.Array | None:
    """`[batch, heads, query blocks, key blocks]`, or None if every block has to be visited."""
    sizes = problem.query_block, problem.key_block
    lengths = problem.queries.length, problem.keys.length
    counts = tuple(map(kernels.blocks, lengths, sizes))
    found = []
    if "block_indices" in arrays:
        chosen = blocks.chosen(arrays, options)
        found.append(jnp.where(chosen, FULL, EMPTY))
    elif counts == (1, 1):
        return None
    if "starts" in seen:
        found.append(_of_intervals(seen, problem))
    if "mask" in seen:
        words = _in_blocks(seen["mask"], 3, kernels.blocks(sizes[1], MASK_BITS))
        words = _in_blocks(words, 2, sizes[0])
        found.append(_kind((words != 0).any((3, 5)), (words == -1).all((3, 5))))
    if not found:
        return None
    is_whole = (jnp.arange(counts[1]) + 1) * sizes[1] <= lengths[1]
    kind = functools.reduce(jnp.minimum, found, _kind(True, is_whole[None, None, None]))
    return jnp.broadcast_to(kind.astype(jnp.int8), (*kind.shape[:2], *counts))


def plan(kinds: jax.Array | None, side: Side, request: Request) -> Arrays:
    """For each block of `side`, the blocks of the other side that it meets."""
    if kinds is None:
        return {}
    batch, heads, rows, columns = kinds.shape
    if side == "key":
        rows, columns = columns, rows
    chunk = min(kernels.power_of_two(columns), _WIDEST_CHUNK)
    return request.run(
        "cudnn_jax.ops._sdpa.triton.kernels.tiles:list_blocks",
        {"kinds": kinds},
        {"plan": jax.ShapeDtypeStruct((batch, heads, rows, columns + 1), jnp.int32)},
        [batch * heads * rows],
        warps=max(chunk // 256, 1),
        ROWS=rows,
        COLUMNS=columns,
        IS_TRANSPOSED=side == "key",
        CHUNK=chunk,
    )


def _of_intervals(seen: Arrays, problem: Problem) -> jax.Array:
    """Holds each query against the range of positions and of segments in each block of keys."""

    def range_in_blocks(x: jax.Array) -> list[jax.Array]:
        x = _in_blocks(x, 1, problem.key_block)
        return [end[:, None, None, None, None] for end in (x.min(2), x.max(2))]

    def of_queries(x: jax.Array) -> jax.Array:
        return _in_blocks(x, 2, problem.query_block)[..., None]

    start, stop = of_queries(seen["starts"]), of_queries(seen["stops"])
    indices = jnp.arange(problem.keys.length, dtype=jnp.int32)[None]
    low, high = range_in_blocks(seen.get("key_positions", indices))
    meets, covers = (start <= high) & (low < stop) & (start < stop), (start <= low) & (high < stop)
    if "query_segments" in seen:
        segment = of_queries(seen["query_segments"][:, None, :, None])
        low, high = range_in_blocks(seen["key_segments"])
        meets &= (low <= segment) & (segment <= high)
        covers &= (low == segment) & (segment == high)
    return _kind(meets.any((3, 4)), covers.any(4).all(3))


def _kind(is_met: jax.typing.ArrayLike, is_covered: jax.Array) -> jax.Array:
    return jnp.where(is_covered, FULL, jnp.where(is_met, PARTIAL, EMPTY))


def _as_words(mask: jax.Array) -> jax.Array:
    whole = jnp.pad(mask, [(0, 0)] * 3 + [(0, -mask.shape[3] % MASK_BITS)], "edge")
    bits = whole.reshape(*mask.shape[:3], -1, MASK_BITS).astype(jnp.int32)
    return (bits << jax.lax.broadcasted_iota(jnp.int32, bits.shape, 4)).sum(4, jnp.int32)


def _in_blocks(x: jax.Array, axis: int, size: int) -> jax.Array:
    """Splits an axis. The last block is filled with copies of the last entry."""
    size = min(size, x.shape[axis])
    padding = [(0, -x.shape[axis] % size * (each == axis)) for each in range(x.ndim)]
    return jnp.pad(x, padding, "edge").reshape(*x.shape[:axis], -1, size, *x.shape[axis + 1 :])


def _narrow_segments(arrays: Arrays) -> Arrays:
    """As int32: wider ids become their ranks."""
    found = {name: arrays[name] for name in ("query_segments", "key_segments")}
    if all(x.dtype == jnp.int32 for x in found.values()):
        return found
    every = jnp.concatenate(list(found.values()), 1)
    return {name: _below(ids, every) for name, ids in found.items()}


def _below(ids: jax.Array, among: jax.Array, side: str = "left") -> jax.Array:
    search = functools.partial(searchsorted, side=side, method="scan_unrolled")
    return jax.vmap(search)(jnp.sort(among), ids)


def _positions_in_segments(arrays: Arrays, options: Options) -> Arrays:
    """By sorting, where the definition compares every token with every other."""
    query, key = (
        keep(
            positions.real_tokens(side, arrays, options),
            arrays[f"{side}_segments"],
            options.padding_segment_id,
        )
        for side in ("query", "key")
    )

    def position(ids: jax.Array) -> jax.Array:
        return jnp.argsort(jnp.argsort(ids)).astype(jnp.int32) - _below(ids, ids)

    def count(among: jax.Array) -> jax.Array:
        return _below(query, among, "right") - _below(query, among)

    surplus = count(key) - count(query) if options.bottom_right else 0
    return {"query_positions": position(query) + surplus, "key_positions": position(key)}
