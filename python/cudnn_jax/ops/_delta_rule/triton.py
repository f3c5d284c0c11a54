"""The delta rule on our kernels. Nothing is saved: the backward pass walks the states again."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from cudnn_jax._primitive.declaration import Arrays, Request, primal
from cudnn_jax._runtime import kernels
from cudnn_jax._runtime.step import Unsupported
from cudnn_jax.ops._delta_rule import definition, summaries
from cudnn_jax.ops._delta_rule.definition import Options
from cudnn_jax.ops._delta_rule.problem import NARROWEST, Problem
from cudnn_jax.ops._delta_rule.spans import CHUNK
from cudnn_jax.ops._hardware import require_tensor_cores

WIDEST_KEY = 256
_KERNELS = "cudnn_jax.ops._delta_rule.kernels"
_PER_CHUNK = ("query", "key", "gate", "beta", "a_log", "dt_bias")
_WARP_ROWS = 16
_UPDATED_ROWS = 32


def forward(arrays: Arrays, options: Options, request: Request) -> Arrays:
    launches = _Launches(arrays, options, request)
    writes = {"out": launches.with_all_heads("value")} if "out" in request.wanted else {}
    return launches.forward(_pick(arrays, "value", "initial_state"), writes)


def backward(arrays: Arrays, options: Options, request: Request) -> Arrays:
    if options.gate_activation == "log" and arrays["key"].dtype == jnp.float16:
        raise Unsupported('in float16, gate_activation="log" would lose small gates\' gradients')
    launches = _Launches(arrays, options, request)
    if request.wanted == ("d_initial_state",):
        return launches.backward(_pick(arrays, "d_out", "d_final_state"), {})

    width, channels = launches.problem.value_width, launches.problem.key_block
    shapes = {"states": (channels, width), "errors": (width, CHUNK)}
    kept = {
        f"{d}{n}": launches.per_chunk(*shape) for d in ("", "d_") for n, shape in shapes.items()
    }
    reads = _pick(arrays, "value", "initial_state", "d_out", "d_final_state")
    walked = launches.backward(reads, kept, ways="both")
    return walked | launches.gradients(_pick(walked, *kept))


def summary(arrays: Arrays, options: Options, request: Request) -> Arrays:
    launches, results = _Launches(arrays, options, request), {}
    if "final_state" in request.wanted:
        results = launches.forward(_pick(arrays, "value", "initial_state"), {})
    return results | launches.transition()


def reverse_summary(arrays: Arrays, options: Options, request: Request) -> Arrays:
    launches, results = _Launches(arrays, options, request), {}
    if "d_initial_state" in request.wanted:
        results = launches.backward(_pick(arrays, "d_out", "d_final_state"), {})
    return results | {name: x.mT for name, x in launches.transition().items()}


def update(arrays: Arrays, options: Options, request: Request) -> Arrays:
    problem = _problem(arrays, options, states=arrays["state"].shape[0])
    rows, value = arrays["key"].shape[0] * problem.heads, arrays["value"]
    out = jax.ShapeDtypeStruct((*arrays["beta"].shape, problem.value_dim), value.dtype)
    return request.run(
        f"{_KERNELS}.update:update",
        arrays,
        {"out": out, "new_state": arrays["state"]},
        [rows * kernels.blocks(problem.value_dim, _UPDATED_ROWS)],
        aliases={"new_state": "state"},
        P=problem,
        ROWS=_UPDATED_ROWS,
    )


def _pick(arrays: Arrays, *names: str) -> Arrays:
    return {name: arrays[name] for name in names if name in arrays}


def _problem(arrays: Arrays, options: Options, **counts: Any) -> Problem:
    key, value = arrays["key"], definition.value_like(arrays)
    if key.shape[-1] > WIDEST_KEY:
        raise Unsupported(f"it takes keys of at most {WIDEST_KEY} channels")
    return Problem(
        arrays["beta"].shape[-1],
        arrays.get("query", key).shape[-2],
        key.shape[-2],
        value.shape[-2],
        key.shape[-1],
        value.shape[-1],
        is_per_channel=arrays["gate"].ndim == key.ndim,
        scale=options.scale,
        normalizes=options.normalizes,
        gate_activation=options.gate_activation,
        gate_lower_bound=options.gate_lower_bound,
        beta_range=definition.BETA_RANGES.get(options.beta_activation or ""),
        **counts,
    )


class _Launches:
    """Of one call. They share its layout and its prepared chunks."""

    def __init__(self, arrays: Arrays, options: Options, request: Request) -> None:
        self.options, self.request = options, request
        (self.batch, length), self.dtype = arrays["key"].shape[:2], arrays["key"].dtype
        require_tensor_cores(arrays["key"], options.precision)
        self.spans = spans = definition.spans(arrays, options)
        if length > 2**30 or self.batch * spans.capacity >= 2**28:
            raise Unsupported("it takes at most 2**30 tokens in a row, and 2**28 chunks")
        # The kernels apply the norms late, to other factors, which needs more range than float16's.
        is_early = options.normalizes and self.dtype == jnp.float16
        self.raw = _pick(arrays, *definition.NORMALIZED) if is_early else {}
        self.arrays = arrays | {name: self._normalized(x) for name, x in self.raw.items()}
        options = options._replace(normalizes=options.normalizes and not is_early)
        counts = {"chunks": spans.capacity, "spans": spans.count, "states": options.states}
        self.problem = _problem(arrays, options, length=length, **counts)

    def per_chunk(self, *shape: int, dtype: Any = None) -> jax.ShapeDtypeStruct:
        chunks = self.batch, self.problem.chunks, self.problem.heads
        return jax.ShapeDtypeStruct((*chunks, *shape), dtype or self.dtype)

    def with_all_heads(self, name: str) -> jax.ShapeDtypeStruct:
        x = self.arrays[name]
        return jax.ShapeDtypeStruct(self.arrays["beta"].shape + x.shape[3:], x.dtype)

    def forward(self, reads: Arrays, writes: dict[str, Any]) -> Arrays:
        return self._walk("forward", reads, writes, "initial_state", "final_state")

    def backward(self, reads: Arrays, writes: dict[str, Any], ways: str = "backward") -> Arrays:
        return self._walk(ways, reads, writes, "d_final_state", "d_initial_state")

    def transition(self) -> Arrays:
        """What becomes of the identity if all values are 0."""
        if "transition" not in self.request.wanted:
            return {}
        identity, problem = summaries.identity(self.arrays, self.options), self.problem
        square = dataclasses.replace(problem, value_dim=problem.key_dim)
        walked = self._scan(
            "forward", {"initial_state": identity}, {"final_state": identity}, square
        )
        return {"transition": self._passed_on(walked["final_state"], identity)}

    def gradients(self, walked: Arrays) -> Arrays:
        problem, writes = self.problem, {}
        for name in self.request.wanted:
            if primal(name) in definition.TOKENS:
                writes[name] = self.with_all_heads(primal(name))
            elif name != "d_initial_state":
                writes[name] = self.per_chunk(*self.arrays[primal(name)].shape[1:], dtype="float32")
        reads = (
            self._chunk_reads
            | walked
            | _pick(self.arrays | self._prepared, "d_out", "factors", "decay")
        )
        if problem.is_per_channel:
            reads["own_halvings"] = jnp.asarray(definition.halvings()[0], self.dtype)
        step = kernels.one_of(
            kernels.step(
                f"{_KERNELS}.gradient:gradient",
                reads,
                writes,
                self._chunk_grid,
                warps=problem.key_block // _WARP_ROWS,
                P=problem,
                ROWS=rows,
                STAGES=stages,
            )
            for rows, stages in ((64, 3), (32, 2), (16, 1))
        )
        return {n: self._summed(primal(n), x) for n, x in self.request.launch(step, reads).items()}

    def _summed(self, name: str, parts: jax.Array) -> jax.Array:
        x = self.arrays[name]
        if name in definition.TOKENS:
            total = parts.reshape(*x.shape[:3], -1, *x.shape[3:]).sum(3)
        else:
            is_used = jnp.expand_dims(self.spans.remaining > 0, range(2, parts.ndim))
            total = jnp.where(is_used, parts, 0).sum((0, 1))
        if name in self.raw:
            (total,) = jax.vjp(self._normalized, self.raw[name])[1](total)
        return total.astype(x.dtype)

    def _normalized(self, x: jax.Array) -> jax.Array:
        live = jnp.where(self.spans.is_padding[..., None, None], 0, x)
        return definition.normalized(live.astype(jnp.float32)).astype(x.dtype)

    @property
    def _chunk_grid(self) -> list[int]:
        return [self.batch * self.problem.chunks * self.problem.heads]

    @functools.cached_property
    def _chunk_reads(self) -> Arrays:
        reads, spans = _pick(self.arrays, *_PER_CHUNK), self.spans
        if self.problem.is_per_channel:
            reads["halvings"] = jnp.asarray(definition.halvings()[0], jnp.float16)
        if spans.is_packed:
            chunks = jnp.stack([spans.chunk_starts, spans.remaining], -1)
            reads |= {"marks": spans.marks, "chunks": chunks}
        return reads

    @functools.cached_property
    def _prepared(self) -> Arrays:
        """What every scan reads."""
        problem, has_query = self.problem, "query" in self.arrays
        square, tile = self.per_chunk(CHUNK, CHUNK), self.per_chunk(CHUNK, problem.key_block)
        decays = problem.key_block if problem.is_per_channel else 1
        writes = {
            "mixing": square,
            "factors": self.per_chunk(problem.factors, CHUNK, dtype="float32"),
            "decay": self.per_chunk(decays, dtype="float32"),
        } | ({"scores": square} if has_query else {})
        if problem.is_per_channel:
            writes |= dict.fromkeys(
                ["decayed_key", "late_key", *["decayed_query"] * has_query], tile
            )
        results = self.request.run(
            f"{_KERNELS}.prepare:prepare",
            self._chunk_reads,
            writes,
            self._chunk_grid,
            P=problem,
        )
        prepared = {name.removeprefix("decayed_"): x for name, x in results.items()}
        if (spans := self.spans).is_packed:
            places = spans.starts, spans.lengths, spans.first_chunks
            prepared["spans"] = jnp.stack([*places, spans.initial_slots, spans.final_slots], -1)
        return _pick(self._chunk_reads, "query", "key", "marks") | prepared

    def _walk(
        self, ways: str, reads: Arrays, writes: dict[str, Any], entering: str, leaving: str
    ) -> Arrays:
        if leaving not in self.request.wanted:
            return self._scan(ways, reads, writes, self.problem)
        kind = definition.state_type(self.arrays, self.options)
        walked = self._scan(ways, reads, writes | {leaving: kind}, self.problem)
        return walked | {leaving: self._passed_on(walked[leaving], reads.get(entering, 0))}

    def _passed_on(self, leaving: jax.Array, entering: Any) -> jax.Array:
        """No span writes the state of an id that has no token."""
        if not self.spans.is_packed:
            return leaving
        return jnp.where((self.spans.last >= 0)[..., None, None, None], leaving, entering)

    def _scan(self, ways: str, reads: Arrays, writes: dict[str, Any], problem: Problem) -> Arrays:
        reads = self._prepared | reads
        heads = self.batch * problem.heads * (2 if ways == "both" else 1)
        # Rows that share a program share its reads, but leave more processors idle.
        is_busy = heads >= kernels.PROCESSORS * 3 // 4 and problem.value_width % 128 == 0
        choices = [(128, 2)] * is_busy + [(NARROWEST, ahead) for ahead in (2, 1, 0)]
        # Marks are read before what they mask, which takes stages of its own.
        loads = 2 if self.spans.is_packed else 1
        step = kernels.one_of(
            kernels.step(
                f"{_KERNELS}.scan:scan",
                reads,
                writes,
                [heads * problem.spans * problem.value_width // rows],
                warps=rows // _WARP_ROWS,
                P=problem,
                ROWS=rows,
                STAGES=1 + loads * ahead,
                WAYS=ways,
            )
            for rows, ahead in choices
        )
        return self.request.launch(step, reads)
