"""The operands and the constants that the launches of one pass share."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from cudnn_jax._primitive.declaration import Arrays, Request
from cudnn_jax._runtime import kernels
from cudnn_jax._runtime.step import Step, Unsupported
from cudnn_jax.ops._arrays import keep
from cudnn_jax.ops._hardware import dot_precision
from cudnn_jax.ops._sdpa import fp8, positions, scores
from cudnn_jax.ops._sdpa.options import Options, hiding_limit
from cudnn_jax.ops._sdpa.triton import sight, tilings, translation
from cudnn_jax.ops._sdpa.triton.problem import (
    LARGEST_TILE,
    SMALLEST_TILE,
    Layout,
    Problem,
    Route,
    Score,
    Tiling,
    Tokens,
    aligned,
)

_ALIGNMENT_BYTES = 16
_ENOUGH_PROGRAMS = 4 * kernels.PROCESSORS
_SECTION_BYTES = 2**24  # Of the streamed arrays of heads that run together. They should stay in L2.


class Launches:
    def __init__(self, arrays: Arrays, options: Options, request: Request) -> None:
        self.request, self.terms = request, scores.operands(arrays, options)
        self.learnt = [name for name in self.terms if f"d_{name}" in request.wanted]
        if self.learnt and request.settings.reproducible:
            raise Unsupported(
                "its gradients of alibi_slopes and of what score_mod closes over are not "
                "reproducible; use jax.lax.stop_gradient, or a bias"
            )
        precision = dot_precision(arrays["query"].dtype.name, options.precision)
        self.prepared = _prepared(arrays, options, precision)
        seen = sight.operands(arrays, options)
        self.reads = {name: self.prepared[name] for name in fp8.INPUTS} | seen
        if "bias" in arrays:
            self.reads["bias"] = arrays["bias"]
        if "seeds" in arrays:
            self.reads["seeds"] = arrays["seeds"].view(jnp.int32)
        score = translation.translate(arrays, options, self.learnt, "d_out" in arrays)
        if self.terms:
            self.reads["terms"] = translation.pack(self.terms)
        self.problem = _problem(self.reads, options, precision, score, sight.band(arrays, options))
        self.kinds = sight.kinds(arrays, seen, options, self.problem)

    def transposed(self, *names: str) -> Arrays:
        """Copies with the tokens last, where those are faster to multiply by weights."""
        if not tilings.reads_transposes(self.problem, self.reads["query"].dtype.itemsize):
            return {}
        return {f"transposed_{name}": _with_tokens_last(self.prepared[name]) for name in names}

    def attend(
        self,
        kernel: str,
        side: positions.Side,
        reads: Arrays,
        writes: Mapping[str, Any],
        members: int = 1,
        **others: Any,
    ) -> Arrays:
        """Launches a kernel whose programs each hold a tile of `side`."""
        plan, route = self.route(side)

        def step(tiling: Tiling) -> Step:
            tiling = self.scheduled(dataclasses.replace(tiling, members=members), route)
            return self.step(kernel, reads | plan, writes, tiling.jobs, tiling, R=route, **others)

        steps = map(step, self.tilings(kernel, side))
        return self.request.launch(kernels.one_of(steps), reads | plan)

    def route(self, side: positions.Side) -> tuple[Arrays, Route]:
        """For programs that hold tiles of `side`, with its plan if it has one."""
        problem, plan = self.problem, sight.plan(self.kinds, side, self.request)
        order = 1 if side == "query" else -1
        held, streamed = (problem.queries, problem.keys)[::order]
        held_block, block = (problem.query_block, problem.key_block)[::order]
        behind, ahead = (problem.keys_before, problem.keys_after)[::order]
        layout = (
            Layout.of(plan["plan"].shape, problem.batch, problem.queries.heads) if plan else None
        )
        return plan, Route(
            side == "query", held, streamed, held_block, block, layout, behind, ahead
        )

    def scheduled(self, tiling: Tiling, route: Route) -> Tiling:
        problem, streamed = self.problem, route.streamed
        streamed_bytes = 2 * streamed.length * streamed.size * self.reads["query"].dtype.itemsize
        together = _SECTION_BYTES * (problem.group if route.holds_queries else 1) // streamed_bytes
        columns = problem.batch * problem.queries.heads // tiling.members
        section = math.gcd(columns, kernels.power_of_two(together + 1) // 2 or 1)
        jobs = columns * kernels.blocks(route.held.length, tiling.held)
        return dataclasses.replace(tiling, section=section, jobs=jobs)

    def tilings(self, kernel: str, side: positions.Side) -> list[Tiling]:
        problem, itemsize = self.problem, self.reads["query"].dtype.itemsize
        blocks = (problem.query_block, problem.key_block)[:: 1 if side == "query" else -1]
        return tilings.choices(kernel, problem, itemsize, *blocks)

    def step(
        self, kernel: str, reads: Arrays, writes: Any, programs: int, tiling: Tiling, **others: Any
    ) -> Step:
        return kernels.step(
            f"cudnn_jax.ops._sdpa.triton.kernels.attention:{kernel}",
            reads,
            writes,
            [programs],
            warps=tiling.warps,
            P=self.problem,
            T=tiling,
            **others,
        )


def parts_of(members: int, programs: int) -> int:
    """Into how many equal parts a sum is split, so that they fill the GPU."""
    enough = range(kernels.blocks(_ENOUGH_PROGRAMS, programs), members)
    return next((each for each in enough if members % each == 0), members)


def _prepared(arrays: Arrays, options: Options, precision: str) -> Arrays:
    """The arrays of tokens, copied where the kernels cannot take them as they are."""
    found = positions.without_padding(arrays, options)
    if "d_out" in arrays:
        real = positions.real_tokens("query", arrays, options)
        found |= {"out": arrays["out"], "d_out": keep(real, arrays["d_out"])}
    for name, x in found.items():
        if x.dtype == jnp.float32 and precision == "tf32" and name != "out":
            x = jax.lax.reduce_precision(x, 8, 10)  # Tensor cores would truncate.
        extra = -x.shape[3] % (_ALIGNMENT_BYTES // x.dtype.itemsize)
        found[name] = jnp.pad(x, ((0, 0), (0, 0), (0, 0), (0, extra))) if extra else x
    return found


def _with_tokens_last(x: jax.Array) -> jax.Array:
    padding = (0, 0), (0, aligned(x.shape[1]) - x.shape[1]), (0, 0), (0, 0)
    return jnp.pad(x, padding).transpose(0, 2, 3, 1)


def _problem(
    reads: Arrays,
    options: Options,
    precision: str,
    score: Score | None,
    band: tuple[int | None, int | None] | None,
) -> Problem:
    def tokens(x: jax.Array) -> Tokens:
        _, length, heads, size = x.shape
        if size > tilings.WIDEST_HEAD:
            raise Unsupported(f"it takes heads of at most {tilings.WIDEST_HEAD}; use more heads")
        if length >= positions.POSITION_LIMIT or heads * size * LARGEST_TILE >= 2**31:
            raise Unsupported("it takes fewer than 2**30 tokens, of fewer than 2**24 numbers each")
        return Tokens(length, heads, size, max(kernels.power_of_two(size), SMALLEST_TILE))

    def block(side: Tokens) -> int:
        fitted = max(kernels.power_of_two(side.length), SMALLEST_TILE)
        return min(fitted, options.block_size or LARGEST_TILE)

    def layout(name: str) -> Layout | None:
        return Layout.of(reads[name].shape, batch, query.heads) if name in reads else None

    batch, (query, key, value) = len(reads["query"]), (tokens(reads[n]) for n in fp8.INPUTS)
    return Problem(
        batch,
        query,
        key,
        value,
        dataclasses.replace(value, length=query.length, heads=query.heads),
        options.scale,
        precision,
        options.dropout_rate,
        block(query),
        block(key),
        reads["starts"].shape[3] if "starts" in reads else 0,
        layout("starts"),
        "query_segments" in reads,
        layout("mask"),
        layout("bias"),
        hiding_limit(reads.get("bias", reads["query"]).dtype),
        hiding_limit(jnp.float32),
        score,
        *(band or (None, None)),
    )
