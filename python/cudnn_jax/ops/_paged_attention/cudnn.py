"""Paged attention on cuDNN. The pools are read where they lie."""

import dataclasses

import jax
import jax.numpy as jnp

from cudnn_jax._primitive.declaration import Arrays, Request
from cudnn_jax._runtime.step import Unsupported
from cudnn_jax.ops._arrays import keep
from cudnn_jax.ops._paged_attention import tokens
from cudnn_jax.ops._sdpa import sinks, steps
from cudnn_jax.ops._sdpa.cudnn import layouts, modifier, parts, passes
from cudnn_jax.ops._sdpa.options import Options


def forward(arrays: Arrays, options: Options, request: Request) -> Arrays:
    query = arrays["query"]
    _check(arrays, options)
    with_stats = "lse" in request.wanted or "sinks" in arrays
    launcher = _Launcher(arrays, options, request, with_stats)
    lengths = tokens.key_lengths(arrays)
    sequence, position = tokens.locate(arrays, len(query), lengths)
    if "query_offsets" not in arrays:
        results = launcher.decode(query, lengths)
    else:
        # The decoding kernel reads a key once for all the heads that share it, and the other does
        # not. So each gets its own sequences, and finds the others empty.
        bounds = tokens.offsets(arrays, len(query))
        counts = jnp.minimum(jnp.diff(bounds), lengths)
        starts, is_single = bounds[1:] - counts, counts == 1
        single = launcher.decode(query.at[starts].get(mode="clip"), lengths * is_single)
        several = launcher.prefill(starts, counts * ~is_single, lengths * (counts > 1))
        results = {
            name: keep(is_single[sequence], x[sequence], several[name])
            for name, x in single.items()
        }

    is_real = position >= 0
    results = {
        name: keep(is_real, x, -jnp.inf if name == "lse" else 0) for name, x in results.items()
    }
    if "sinks" in arrays:
        sink = keep(is_real, arrays["sinks"][None], -jnp.inf)
        out, lse = sinks.merge((results["out"], results["lse"]), (None, sink))
        return {"out": out.astype(query.dtype), "lse": lse}
    return results


def _check(arrays: Arrays, options: Options) -> None:
    query, page_size = arrays["query"], tokens.page_size(arrays)
    passes.check(query.dtype, options)
    if query.dtype == jnp.float32:
        raise Unsupported("it has no paged float32 kernel; use bfloat16 or float16")
    if page_size & (page_size - 1):
        raise Unsupported(f"the page size must be a power of two, not {page_size}")
    for size in (query.shape[2], arrays.get("value_pool", query).shape[-1]):
        if size % layouts.HEAD_DIM_MULTIPLE:
            raise Unsupported(
                f"head sizes must be multiples of {layouts.HEAD_DIM_MULTIPLE}, not {size}"
            )
    if max(len(arrays["page_table"]), query.shape[1]) > parts.GRID_LIMIT:
        raise Unsupported(
            f"it takes at most {parts.GRID_LIMIT} sequences or heads; make several calls"
        )


@dataclasses.dataclass(frozen=True)
class _Launcher:
    """Both methods give `out` and perhaps `lse`, with a row for each query."""

    arrays: Arrays
    options: Options
    request: Request
    with_stats: bool

    def decode(self, query: jax.Array, key_lengths: jax.Array) -> Arrays:
        """One query for each sequence. It comes last, so no key is ahead of it."""
        problem = dataclasses.replace(self._problem(query[:, None]), keys_after=None)
        return self._launch(problem, {"q": query[:, None]}, jnp.ones_like(key_lengths), key_lengths)

    def prefill(self, starts: jax.Array, counts: jax.Array, key_lengths: jax.Array) -> Arrays:
        query = self.arrays["query"]
        ragged = steps.Ragged(len(starts), len(query))
        problem = dataclasses.replace(self._problem(query[None]), ragged=ragged)
        offsets = layouts.query_offsets(problem, jnp.append(starts, len(query)))
        return self._launch(problem, {"q": query[None]} | offsets, counts, key_lengths)

    def _pool(self, name: str) -> jax.Array:
        return self.arrays["pool" if "pool" in self.arrays else name]

    def _problem(self, query: jax.Array) -> steps.Problem:
        key, value = self._pool("key_pool"), self._pool("value_pool")
        return steps.Problem(
            query.dtype.name,
            query.shape,
            (*key.shape[:3], key.shape[-1]),
            (*value.shape[:3], value.shape[-1]),
            self.options.scale,
            *self.options.band,
            has_length_operands=True,
            bottom_right=True,
            paged=steps.Paged(self.arrays["page_table"].shape[1], "pool" in self.arrays),
        )

    def _launch(
        self, problem: steps.Problem, queries: Arrays, counts: jax.Array, key_lengths: jax.Array
    ) -> Arrays:
        problem, _ = modifier.attach(problem, {}, {}, self.options, is_backward=False)
        table = jnp.clip(self.arrays["page_table"], 0, problem.key_shape[0] - 1)[:, None, :, None]
        buffers = {
            "k": self._pool("key_pool"),
            "v": self._pool("value_pool"),
            "page_table": table,
            "value_page_table": table,
            "seq_len_q": layouts.per_sequence(counts),
            "seq_len_kv": layouts.per_sequence(key_lengths),
        }
        step = steps.forward(problem, with_stats=self.with_stats)
        results = self.request.launch(step, queries | buffers)
        _, _, heads, value_dim = problem.out_shape
        found = {"out": results["o"].reshape(-1, heads, value_dim)}
        return found | {"lse": results["stats"].reshape(-1, heads)} if self.with_stats else found
