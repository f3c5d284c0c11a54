"""From a call to the launches of our kernels."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from cudnn_jax._primitive.declaration import Arrays, Request, primal
from cudnn_jax._primitive.precision import allows_tensor_cores
from cudnn_jax._runtime import kernels
from cudnn_jax._runtime.step import FLOATS, Step, Unsupported
from cudnn_jax.ops._sdpa import dropout, fp8, positions, scores, sinks
from cudnn_jax.ops._sdpa.options import Options, hiding_limit
from cudnn_jax.ops._sdpa.triton import sight, tilings, translation
from cudnn_jax.ops._sdpa.triton.problem import Layout, Problem, Tiling, Tokens

_DRAW = 2  # The definition's is 0, and cuDNN's are odd.
_ALIGNMENT_BYTES = 16
_ENOUGH_PROGRAMS = 4 * kernels.PROCESSORS
_SECTION_BYTES = 2**24  # Of the streamed arrays of heads that run together. They should stay in L2.
_TERM_COPY_WORDS = 2**22
_TOKENS = ("query", "key", "value", "out", "d_out")

Writes = Callable[[Tiling], Mapping[str, Any]]


def forward(arrays: Arrays, options: Options, request: Request) -> Arrays:
    wanted = {*request.wanted, *["out", "lse"] * ("sinks" in arrays)}
    wanted |= {"out"} if fp8.is_fp8(arrays["query"]) else set()
    attend = functools.partial(_forward, options=options, request=request.wanting(*wanted))
    with_sinks = functools.partial(sinks.forward, attend, options=options)
    return fp8.forward(with_sinks, arrays, jnp.bfloat16)


def backward(arrays: Arrays, options: Options, request: Request) -> Arrays:
    if fp8.is_fp8(arrays["query"]):
        request = request.wanting(*request.wanted, "d_query", "d_key", "d_value")
    attend = functools.partial(_backward, options=options, request=request)
    with_sinks = functools.partial(sinks.backward, attend, options=options)
    return fp8.backward(with_sinks, arrays, jnp.bfloat16)


def _forward(arrays: Arrays, options: Options, request: Request) -> Arrays:
    call = _Call(arrays, options, request)
    rows = jax.ShapeDtypeStruct(arrays["query"].shape[:3], jnp.float32)
    value = call.reads["value"]
    out = jax.ShapeDtypeStruct((*rows.shape, value.shape[3]), value.dtype)
    types = {"out": ("out", out), "lse": ("lse", rows), "max_logit": ("peaks", rows)}
    writes = dict(each for name, each in types.items() if name in request.wanted)
    results = call.attend("forward", "query", {}, lambda _: writes) if writes else {}
    if "out" in results:
        results["out"] = results["out"][..., : arrays["value"].shape[3]]
    if "peaks" in results:
        results["max_logit"] = results["peaks"].max(1)
    if "seeds" in arrays:
        results["draw"] = jnp.full_like(arrays["seeds"][..., 0], _DRAW)
    return results


def _backward(arrays: Arrays, options: Options, request: Request) -> Arrays:
    arrays, wanted = dropout.checked(arrays, jnp.uint32(_DRAW)), set(request.wanted)
    call = _Call(arrays, options, request)
    problem, reads = call.problem, {"d_out": call.prepared["d_out"]}
    gradients = _query_gradient(call, arrays, wanted)
    if "row_sums" in gradients:
        reads["row_sums"] = gradients.pop("row_sums")
    if wanted & {"d_key", "d_value"}:
        gradients |= _key_gradients(call, reads, wanted)
    if "d_bias" in wanted:
        gradients["d_bias"] = _bias_gradient(call, reads, problem)
    for name in gradients.keys() & {"d_query", "d_key", "d_value"}:
        gradients[name] = gradients[name][..., : arrays[primal(name)].shape[3]]
    return {name: x.astype(arrays[primal(name)].dtype) for name, x in gradients.items()}


def _query_gradient(call: "_Call", arrays: Arrays, wanted: set[str]) -> Arrays:
    problem = call.problem
    reads = {name: arrays[name] for name in ("lse", "d_lse") if name in arrays}
    reads |= {name: call.prepared[name] for name in ("out", "d_out")}
    writes: dict[str, Any] = {"d_query": call.reads["query"]} if "d_query" in wanted else {}
    if wanted & {"d_key", "d_value", "d_bias"}:
        shape = problem.batch, problem.queries.heads, 2, problem.queries.length
        writes["row_sums"] = jax.ShapeDtypeStruct(shape, jnp.float32)
    copies, aliases = 1, {}
    if call.learnt:  # With a copy each, programs seldom wait for each other's additions.
        assert problem.score is not None
        programs = math.prod(arrays["query"].shape[:3]) // problem.query_block
        copies = max(min(_TERM_COPY_WORDS // problem.score.words, programs), 1)
        writes["d_terms"] = reads["zeros"] = jnp.zeros((copies, problem.score.words), jnp.float32)
        aliases["d_terms"] = "zeros"
    if not writes:
        return {}
    results = call.attend(
        "query_gradient", "query", reads, lambda _: writes, aliases=aliases, COPIES=copies
    )
    if call.learnt:
        d_terms = translation.unpack(results.pop("d_terms").sum(0), call.terms)
        results |= {f"d_{name}": d_terms[name] for name in call.learnt}
    return results


def _key_gradients(call: "_Call", reads: Arrays, wanted: set[str]) -> Arrays:
    problem = call.problem
    blocks = kernels.blocks(problem.keys.length, problem.key_block)
    parts = _parts(problem.group, problem.batch * problem.keys.heads * blocks)

    def in_parts(x: jax.Array) -> Any:
        shape = (*x.shape[:3], parts, x.shape[3])
        return jax.ShapeDtypeStruct(shape, x.dtype if parts == 1 else jnp.float32)

    writes = {n: in_parts(call.reads[primal(n)]) for n in ("d_key", "d_value") if n in wanted}
    members = problem.group // parts
    results = call.attend("key_gradients", "key", reads, lambda _: writes, members=members)
    return {name: x[:, :, :, 0] if parts == 1 else x.sum(3) for name, x in results.items()}


def _bias_gradient(call: "_Call", reads: Arrays, problem: Problem) -> jax.Array:
    bias, lengths = call.reads["bias"], (problem.queries.length, problem.keys.length)
    planes = math.prod(bias.shape[:2])
    sharers = problem.batch * problem.queries.heads // planes
    summed = [axis for axis in (2, 3) if bias.shape[axis] == 1]

    def step(tiling: Tiling) -> Step:
        tiles = tuple(map(kernels.blocks, lengths, (tiling.held, tiling.streamed)))
        parts = _parts(sharers, planes * math.prod(tiles))
        sizes = [tiles[axis - 2] if axis in summed else bias.shape[axis] for axis in (2, 3)]
        dtype = bias.dtype if parts == 1 and not summed else jnp.float32
        writes = {"d_bias": jax.ShapeDtypeStruct((*bias.shape[:2], parts, *sizes), dtype)}
        tiling = dataclasses.replace(tiling, members=sharers // parts)
        return call.step("bias_gradient", reads, writes, planes * parts * math.prod(tiles), tiling)

    steps = map(step, call.tilings("bias_gradient", "query"))
    d_bias = call.request.launch(kernels.one_of(steps), call.reads | reads)["d_bias"]
    return d_bias.sum([2, *(axis + 1 for axis in summed)]).reshape(bias.shape)


def _parts(members: int, programs: int) -> int:
    """Into how many equal parts a sum is split, so that they fill the GPU."""
    return min(
        (each for each in _divisors(members) if each * programs >= _ENOUGH_PROGRAMS),
        default=members,
    )


def _divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]


class _Call:
    """What the launches of one pass share."""

    def __init__(self, arrays: Arrays, options: Options, request: Request) -> None:
        self.request, self.terms = request, scores.operands(arrays, options)
        self.learnt = [name for name in self.terms if f"d_{name}" in request.wanted]
        if self.learnt and request.settings.reproducible:
            raise Unsupported(
                "its gradients of alibi_slopes and of what score_mod closes over are not "
                "reproducible; use jax.lax.stop_gradient, or a bias"
            )
        precision = _precision(arrays["query"].dtype.name, options)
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
        self.problem = _problem(self.reads, options, precision, score)
        self.kinds = sight.kinds(arrays, seen, options, self.problem)

    def attend(
        self,
        kernel: str,
        side: positions.Side,
        reads: Arrays,
        writes: Writes,
        members: int = 1,
        **others: Any,
    ) -> Arrays:
        """Launches a kernel whose programs each hold a tile of `side`."""
        problem, heads = self.problem, self.problem.queries.heads
        reads = reads | sight.plan(self.kinds, side, self.request)
        layout = Layout.of(reads["plan"].shape, problem.batch, heads) if "plan" in reads else None
        held, streamed = (problem.queries, problem.keys)[:: 1 if side == "query" else -1]
        streamed_bytes = 2 * streamed.length * streamed.size * self.reads["query"].dtype.itemsize
        together = _SECTION_BYTES * (problem.group if side == "query" else 1) // streamed_bytes
        columns = problem.batch * heads // members
        section = math.gcd(columns, kernels.power_of_two(together + 1) // 2 or 1)

        def step(tiling: Tiling) -> Step:
            tiling = dataclasses.replace(tiling, section=section, members=members)
            programs = columns * kernels.blocks(held.length, tiling.held)
            return self.step(kernel, reads, writes(tiling), programs, tiling, PLAN=layout, **others)

        steps = map(step, self.tilings(kernel, side))
        return self.request.launch(kernels.one_of(steps), self.reads | reads)

    def tilings(self, kernel: str, side: positions.Side) -> list[Tiling]:
        problem = self.problem
        width = max(problem.keys.width, problem.values.width)
        blocks = (problem.query_block, problem.key_block)[:: 1 if side == "query" else -1]
        head_bytes = width * self.reads["query"].dtype.itemsize
        return tilings.choices(kernel, head_bytes, problem.precision == "ieee", *blocks)

    def step(
        self, kernel: str, reads: Arrays, writes: Any, programs: int, tiling: Tiling, **others: Any
    ) -> Step:
        return kernels.step(
            f"cudnn_jax.ops._sdpa.triton.kernels.attention:{kernel}",
            self.reads | reads,
            writes,
            [programs],
            warps=tiling.warps,
            P=self.problem,
            T=tiling,
            **others,
        )


def _precision(dtype: str, options: Options) -> str:
    if dtype not in FLOATS:
        raise Unsupported(f"it has no {dtype} kernel; use float32, bfloat16 or float16")
    if allows_tensor_cores(options.precision, dtype):
        return "tf32"
    if dtype != "float32" or options.precision not in _EXACT:
        raise Unsupported(f"it has no {dtype} kernel for precision={options.precision}")
    return "ieee"


_EXACT = (jax.lax.Precision.HIGHEST, jax.lax.DotAlgorithmPreset.F32_F32_F32)


def _prepared(arrays: Arrays, options: Options, precision: str) -> Arrays:
    """The arrays of tokens, copied where the kernels cannot take them as they are."""
    found = positions.without_padding(arrays, options)
    if "d_out" in arrays:
        real = positions.real_tokens("query", arrays, options)
        found |= {"out": arrays["out"], "d_out": positions.keep(real, arrays["d_out"])}
    for name, x in found.items():
        if x.dtype == jnp.float32 and precision == "tf32" and name != "out":
            x = jax.lax.reduce_precision(x, 8, 10)  # Tensor cores would truncate.
        extra = -x.shape[3] % (_ALIGNMENT_BYTES // x.dtype.itemsize)
        found[name] = jnp.pad(x, ((0, 0), (0, 0), (0, 0), (0, extra))) if extra else x
    return found


def _problem(reads: Arrays, options: Options, precision: str, score: Any) -> Problem:
    def tokens(x: jax.Array) -> Tokens:
        _, length, heads, size = x.shape
        if size > tilings.WIDEST_HEAD:
            raise Unsupported(f"it takes heads of at most {tilings.WIDEST_HEAD}; use more heads")
        if length >= positions.POSITION_LIMIT or heads * size * tilings.LARGEST >= 2**31:
            raise Unsupported("it takes fewer than 2**30 tokens, of fewer than 2**24 numbers each")
        return Tokens(length, heads, size, max(kernels.power_of_two(size), tilings.SMALLEST))

    def block(side: Tokens) -> int:
        fitted = max(kernels.power_of_two(side.length), tilings.SMALLEST)
        return min(fitted, options.block_size or tilings.LARGEST)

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
        layout("mask"),
        layout("bias"),
        hiding_limit(reads.get("bias", reads["query"]).dtype),
        hiding_limit(jnp.float32),
        score,
    )
