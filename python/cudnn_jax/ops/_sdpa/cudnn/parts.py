"""Splitting a call that is too large for one launch."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from cudnn_jax._primitive.declaration import Arrays, Request, primal
from cudnn_jax._primitive.halves import in_halves
from cudnn_jax._runtime.kernels import round_up
from cudnn_jax._runtime.step import Unsupported
from cudnn_jax.ops._sdpa.cudnn.layouts import TILE
from cudnn_jax.ops._sdpa.cudnn.sequences import slots_per_row
from cudnn_jax.ops._sdpa.options import Options

Run = Callable[[Arrays, Options], Arrays]

# cuDNN checks neither limit, and is silently wrong beyond them.
GRID_LIMIT = 65535
INDEX_LIMIT = 2**31
_WORKSPACE_SLACK = 4096


def in_parts(run: Run, arrays: Arrays, options: Options, request: Request) -> Arrays:
    if not (dims := dims_to_split(arrays, options, request)):
        return run(arrays, options)
    batch, queries, heads, _ = arrays["query"].shape
    for dim in dims:
        if {"b": batch, "n": heads}[dim] > 1:
            return in_halves(
                dim, lambda half: in_parts(run, half, options, request), arrays, request
            )
    if slots_per_row(arrays, options) > GRID_LIMIT:
        raise Unsupported(f"max_segments must be at most {GRID_LIMIT}")
    if queries <= TILE or options.bottom_right or arrays.keys() & {"seeds", "query_segments"}:
        raise Unsupported(
            f"one head of one sequence needs {_workspace_bytes(arrays, request)} bytes of "
            "workspace, or has 2**31 elements; raise config(workspace_limit=), or split the queries"
        )
    middle = round_up(queries // 2, TILE)
    first, second = (
        _on_queries(run, arrays, options, request, *bounds)
        for bounds in ((0, middle), (middle, queries))
    )
    return {name: first[name] + second[name] for name in request.wanted}


def dims_to_split(arrays: Arrays, options: Options, request: Request) -> tuple[str, ...]:
    """Those along which splitting helps, the best first. None if one launch will do."""
    batch, queries, heads, head_dim = arrays["query"].shape
    if batch * slots_per_row(arrays, options) > GRID_LIMIT:
        return ("b",)
    if heads > GRID_LIMIT:
        return ("n",)
    # A dropout mask depends on its launch, so there the forward pass is split as the backward is.
    if not arrays.keys() & {"d_out", "seeds"}:
        return ()
    width = round_up(max(head_dim, arrays["value"].shape[3]), TILE // 2)
    overflows = batch * round_up(queries, TILE) * heads * width >= INDEX_LIMIT
    if not overflows and _workspace_bytes(arrays, request) <= request.settings.workspace_limit:
        return ()
    has_bias_for_each_head = "bias" in arrays and arrays["bias"].shape[1] > 1
    return ("n", "b") if has_bias_for_each_head else ("b", "n")


def _workspace_bytes(arrays: Arrays, request: Request) -> int:
    """A bound for a backward pass that stores every logit's gradient; 0 for one that does not."""
    with_bias_gradient = "bias" in arrays if "seeds" in arrays else "d_bias" in request.wanted
    if not (with_bias_gradient or request.settings.reproducible):
        return 0
    batch, queries, heads, head_dim = arrays["query"].shape
    _, keys, key_heads, value_dim = arrays["value"].shape
    rows, columns = round_up(queries, TILE), round_up(keys, TILE)
    per_head = 2 * rows * columns + 4 * rows
    if key_heads != heads:  # Each head's share of the gradients of key and value.
        per_head += 4 * columns * (round_up(head_dim, 16) + round_up(value_dim, 16))
    return batch * (heads * per_head + _WORKSPACE_SLACK)


def _on_queries(
    run: Run, arrays: Arrays, options: Options, request: Request, start: int, stop: int
) -> Arrays:
    """Some queries' share of each gradient. They are given only the keys that they can reach."""
    (before, after), keys = options.band, arrays["key"].shape[1]
    first_key = 0 if before is None else max(start - before, 0)
    end_key = keys if after is None else min(stop + after, keys)
    shares = {name: jnp.zeros_like(arrays[primal(name)]) for name in request.wanted}
    if first_key >= end_key:
        return shares
    window = {"t": slice(start, stop), "s": slice(first_key, end_key)}

    def index(name: str, x: jax.Array) -> tuple[slice, ...]:
        dims = zip(request.op.dims[name], x.shape, strict=True)
        return tuple(
            window[dim] if dim in window and size > 1 else slice(None) for dim, size in dims
        )

    part = {name: x[index(name, x)] for name, x in arrays.items()}
    for name, skipped in (("query_lengths", start), ("key_lengths", first_key)):
        if name in part:
            part[name] = jnp.maximum(part[name], 0) - skipped
    origin = options.origin[0] + start, options.origin[1] + first_key
    results = in_parts(run, part, options.replace(origin=origin), request)
    return {name: x.at[index(name, x)].set(results[name]) for name, x in shares.items()}
