"""Compression attention on cuDNN, as causal attention with `ratio` times the heads.

From token `ratio - 1` on, each `ratio` tokens see one key more than those before them. So they
become the heads of one query.
"""

import jax
import jax.numpy as jnp

from cudnn_jax._primitive.declaration import Arrays, Request
from cudnn_jax._runtime.step import Unsupported
from cudnn_jax.ops._sdpa.cudnn import passes as sdpa
from cudnn_jax.ops.nsa._compression_attention.definition import Options, seen_keys

_FOR_EACH_QUERY = "query", "out", "lse", "d_query", "d_out", "d_lse"


def attend(arrays: Arrays, options: Options, request: Request) -> Arrays:
    """Either pass."""
    length, key_heads, ratio = arrays["query"].shape[1], arrays["key"].shape[2], options.ratio
    if length != options.length:
        raise Unsupported("it takes no query_offset, no segment_ids and no sharded queries")
    if length < ratio:
        raise Unsupported("it takes no sequence that is shorter than ratio")
    rows, spare = length // ratio, ratio - 1 - length % ratio

    def fold(x: jax.Array) -> jax.Array:
        x = _pad_tokens(x, 0, 1 - ratio, spare)
        x = x.reshape(len(x), rows, ratio, key_heads, -1, *x.shape[3:]).swapaxes(2, 3)
        return jax.lax.collapse(x, 2, 5)

    def unfold(x: jax.Array, fill: float) -> jax.Array:
        rest = x.shape[3:]
        x = x.reshape(len(x), rows, key_heads, ratio, -1, *rest).swapaxes(2, 3)
        return _pad_tokens(x.reshape(len(x), rows * ratio, -1, *rest), fill, ratio - 1, -spare)

    given = seen_keys(arrays, options)
    given |= {name: fold(arrays[name]) for name in _FOR_EACH_QUERY if name in arrays}
    run = sdpa.backward if "d_out" in arrays else sdpa.forward
    found = run(given, options.sdpa.replace(keys_after=0), request)
    return found | {
        name: unfold(found[name], -jnp.inf if name == "lse" else 0)
        for name in _FOR_EACH_QUERY
        if name in found
    }


def _pad_tokens(x: jax.Array, fill: float, before: int, after: int) -> jax.Array:
    pads = [(0, 0, 0), (before, after, 0)] + [(0, 0, 0)] * (x.ndim - 2)
    return jax.lax.pad(x, jnp.asarray(fill, x.dtype), pads)
