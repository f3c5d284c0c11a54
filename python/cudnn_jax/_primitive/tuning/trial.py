"""Timing one call: the engines of each of its steps, and then the best of them against XLA."""

import functools
import logging
import math
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cudnn_jax._primitive import ffi
from cudnn_jax._primitive.declaration import Call
from cudnn_jax._primitive.lanes import define, result_types
from cudnn_jax._primitive.launcher import Launcher
from cudnn_jax._primitive.tuning.clock import dispatch_seconds, time_in_turn
from cudnn_jax._primitive.tuning.store import Decision
from cudnn_jax._runtime import native
from cudnn_jax._runtime.step import Step, Unsupported

ENGINES = 12
"""How many of cuDNN's suggestions for a step are built and timed."""
MARGIN = 0.05
"""By how much a kernel has to beat XLA, which also fuses with its neighbours."""
_ATTEMPTS = 3
_CLEAR_OF_THE_HOST = 1.25  # Nearer to the time of its dispatch, a difference is only noise.
_COPIES = 4  # Of a call's arrays, that a trial may hold at once.
_FACTORS = 2
_PATIENCE_SECONDS = 2
_TOLERANCE = 2**-5

_logger = logging.getLogger("cudnn_jax")


def run(call: Call, operands: Sequence[Any], gpu: jax.Device) -> Decision | None:
    """None if there is too little memory."""
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands]
    needed = sum(x.size * x.dtype.itemsize for x in (*types, *result_types(call, types)))
    memory = gpu.memory_stats() or {}
    if _COPIES * needed > memory.get("bytes_limit", math.inf) - memory.get("bytes_in_use", 0):
        return None
    # This thread is in the middle of a trace, so nothing can run on it.
    with ThreadPoolExecutor(2 * ENGINES) as pool:
        trial = _Trial(call, types, gpu, pool)
        outcome = trial.submit(trial.decide)
        start, patience = time.monotonic(), _PATIENCE_SECONDS
        while not wait([outcome], patience).done:
            seconds, patience = time.monotonic() - start, 2 * patience
            _logger.warning(
                "cudnn-jax: tuning %s for %.0f s: %s", call.describe(types), seconds, trial.stage
            )
        try:
            return outcome.result()
        except Unsupported:
            return Decision()
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            return None


class _Trial(Launcher):
    """A launcher that ranks the engines of each step that it meets."""

    def __init__(
        self, call: Call, types: Sequence[Any], gpu: jax.Device, pool: ThreadPoolExecutor
    ) -> None:
        super().__init__(call, on_gpu=True)
        self.types, self.gpu, self.pool = types, gpu, pool
        self.rankings: dict[str, list[native.Plan]] = {}
        self.attempt = 0
        self.stage = "asking cuDNN"

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Any:
        def on_the_gpu() -> Any:
            with jax.default_device(self.gpu):
                return function(*arguments)

        return self.pool.submit(on_the_gpu)

    @functools.cached_property
    def helpers(self) -> list[Any]:
        """The maker of operands and the comparison, which compile while engines are built."""
        results = result_types(self.call, self.types)
        return [
            self.submit(_compile, functools.partial(_samples, self.types), np.bool_()),
            self.submit(_compile, _agree, results, results),
        ]

    @functools.cached_property
    def xla(self) -> Any:
        """XLA times kernels as it compiles, so nothing else may use the GPU meanwhile."""
        self.stage = "XLA is compiling its candidate"
        return _compile(functools.partial(define, self.call), *self.types)

    def decide(self) -> Decision:
        decision = functools.partial(
            Decision,
            platform=native.platform(self.gpu.local_hardware_id),
            call=self.call.describe(self.types),
        )
        for self.attempt in range(_ATTEMPTS):
            ours = _compile(lambda *operands: self.trace("cudnn", operands), *self.types)
            if not self.rankings:
                return decision("xla", reason="these results need no product")
            samples, agree = (helper.result() for helper in self.helpers)
            xla = self.xla
            self.stage = "checking the best engine, and timing it against XLA"
            operands = samples(np.True_)
            if agree(ours(*operands), xla(*operands)):
                break
        else:
            return decision("xla", reason="its results differ from the definition's", agrees=False)

        operands = samples(np.False_)
        calls = {"cudnn": lambda: ours(*operands), "xla": lambda: xla(*operands)}
        seconds = time_in_turn(calls, rounds=7, seconds_per_turn=0.01)
        reason = _why_xla_wins(seconds, dispatch_seconds(calls["xla"]))
        return decision(
            "xla" if reason else "cudnn",
            {key: self._chosen(key).engine for key in self.rankings},
            {name: round(each * 1e6, 1) for name, each in seconds.items()},
            reason,
        )

    def plan(self, step: Step, device: int) -> tuple[Step, native.Plan]:
        key = step.identity
        if key not in self.rankings:
            self.rankings[key] = self.submit(self._rank, step, device).result()
        return step, self._chosen(key)

    def _chosen(self, key: str) -> native.Plan:
        ranking = self.rankings[key]
        return ranking[min(self.attempt, len(ranking) - 1)]

    def _rank(self, step: Step, device: int) -> list[native.Plan]:
        """Fastest first. Raises `Unsupported`."""
        engines = native.engines(step, device)[:ENGINES]
        types = {t.name: jax.ShapeDtypeStruct(*t.array_type) for t in step.operands}

        def build(engine: str) -> tuple[native.Plan, Any] | None:
            try:
                plan = native.build(step, engine, device)
            except Unsupported:
                return None
            if plan.workspace_bytes > self.call.settings.workspace_limit:
                return None
            return plan, _compile(functools.partial(ffi.launch, step, plan), types)

        builds = [self.submit(build, engine) for engine in engines]
        helpers = self.helpers
        arrays = _compile(functools.partial(_samples, types), np.bool_())(np.False_)
        calls = {}
        for count, each in enumerate(builds):
            self.stage = f"{count} of {len(builds)} engines are built"
            if built := each.result():
                calls[built[0]] = functools.partial(built[1], arrays)
        if not calls:
            raise Unsupported("none of its engines builds within the workspace limit")
        wait(helpers)
        self.stage = f"timing {len(calls)} engines"
        seconds = time_in_turn(calls, rounds=3, seconds_per_turn=0.003)
        return sorted(seconds, key=seconds.__getitem__)


def _why_xla_wins(seconds: Mapping[str, float], dispatch: float) -> str:
    if seconds["xla"] < _CLEAR_OF_THE_HOST * dispatch:
        return "the call is too short to time"
    is_faster = seconds["cudnn"] < (1 - MARGIN) * seconds["xla"]
    return "" if is_faster else f"it is not {MARGIN:.0%} faster than XLA"


def _compile(function: Callable[..., Any], *examples: Any) -> Any:
    return jax.jit(function).lower(*examples).compile()


def _samples(types: Any, is_exact: jax.Array) -> Any:
    """Scattered values, since zeros run faster than real data.

    Exact ones are powers of two, so that their products are the same however they are rounded. The
    factors, which come first, are the smaller, so that a misread bias shows beside a long sum.
    """

    def sample(seed: int, t: Any) -> jax.Array:
        # A hash compiles in a fraction of the time that jax.random takes.
        bits = jax.lax.iota(jnp.uint32, t.size).reshape(t.shape) + np.uint32(
            seed * 0x3C6EF37 % 2**32
        )
        for factor in (0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35):
            bits = (bits ^ bits >> 15) * np.uint32(factor)
        x = (bits >> 8).astype(jnp.float32) / 2**23 - 1
        size = 0.25 if seed <= _FACTORS else 1.0
        if not jnp.issubdtype(t.dtype, jnp.floating):
            return jnp.round(x).astype(t.dtype)
        return jnp.where(is_exact, jnp.where(x < 0, -size, size), x).astype(t.dtype)

    leaves, structure = jax.tree.flatten(types)
    return jax.tree.unflatten(structure, [sample(seed, t) for seed, t in enumerate(leaves, 1)])


def _agree(actual: Sequence[jax.Array], expected: Sequence[jax.Array]) -> jax.Array:
    def close(a: jax.Array, e: jax.Array) -> jax.Array:
        tolerance = max(_TOLERANCE, float(jnp.finfo(e.dtype).eps))
        a, e = a.astype(jnp.float32), e.astype(jnp.float32)
        counts = jnp.isfinite(e)
        unit = jnp.abs(e).max(where=counts, initial=1e-30)  # So that squares do not overflow.
        error, size = (jnp.square(jnp.where(counts, x, 0) / unit) for x in (a - e, e))
        checks = [norm(error) <= tolerance**2 * norm(size) for norm in (jnp.sum, jnp.max)]
        return jnp.stack([*checks, counts.any() | ~jnp.isfinite(a).any()])

    return jnp.stack([close(a, e) for a, e in zip(actual, expected, strict=True)]).all()
