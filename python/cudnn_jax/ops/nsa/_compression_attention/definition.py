"""Compression attention as `sdpa` with one interval of keys for each query."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from cudnn_jax._primitive.declaration import Arrays
from cudnn_jax.ops._arrays import keep
from cudnn_jax.ops._sdpa import definition as sdpa
from cudnn_jax.ops._sdpa.options import Options as SdpaOptions


class Options(NamedTuple):
    sdpa: SdpaOptions
    ratio: int
    length: int | None
    """Of the rows before any sharding, if each is one sequence from its start."""
    is_packed: bool


def forward(arrays: Arrays, options: Options) -> Arrays:
    found = sdpa.forward(with_intervals(arrays, options), options.sdpa)
    return {name: found[name] for name in ("out", "lse")}


def with_intervals(arrays: Arrays, options: Options) -> Arrays:
    """With zeros for padding: a weight of 0 does not stop a NaN."""
    found = arrays | seen_keys(arrays, options)
    starts, ends = found.pop("starts"), found.pop("ends")
    if options.is_packed:
        sees = starts < ends
        found |= {n: keep(sees, found[n]) for n in ("query", "d_out", "d_lse") if n in found}
    return found | {"starts": starts[:, None, :, None], "stops": ends[:, None, :, None]}


def seen_keys(arrays: Arrays, options: Options) -> Arrays:
    """Keys and values, with zeros for those that nobody sees."""
    keys, is_seen = arrays["key"].shape[1], None

    def in_any_range(starts: jax.Array, ends: jax.Array) -> jax.Array:
        changes = jnp.zeros(keys + 1, jnp.int32).at[starts].add(1).at[ends].add(-1)
        return jnp.cumsum(changes)[:-1] > 0

    if options.length is None or keys != options.length // options.ratio:
        is_seen = jax.vmap(in_any_range)(arrays["starts"], arrays["ends"])
    return {name: keep(is_seen, arrays[name]) for name in ("key", "value")}
