"""Timing one call: the ways to run each of its steps, and then its implementations against XLA."""

import contextlib
import functools
import logging
import math
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import jax
import numpy as np

from cudnn_jax._primitive import ffi
from cudnn_jax._primitive.declaration import Call
from cudnn_jax._primitive.lanes import define, result_types
from cudnn_jax._primitive.launcher import Launcher, plan_kernel
from cudnn_jax._primitive.tuning import checks, clock
from cudnn_jax._primitive.tuning.store import Decision
from cudnn_jax._runtime import native
from cudnn_jax._runtime.step import Step, Unsupported

ENGINES = 12
"""How many of cuDNN's suggestions for a step are built and timed."""
_ATTEMPTS = 3
_COPIES = 4  # Of a call's arrays, that a trial may hold at once.
_PATIENCE_SECONDS = 2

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
        except (jax.errors.JaxRuntimeError, ValueError) as error:  # jit's fast path has the latter.
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            return None


class _Candidate(NamedTuple):
    function: Callable[..., Any]
    program: Any

    @classmethod
    def of(cls, function: Callable[..., Any], *examples: Any) -> "_Candidate":
        function = jax.jit(function)  # So that a loop around it gets the same steps.
        return cls(function, function.lower(*examples).compile())


class _Way(NamedTuple):
    """One engine of a cuDNN graph, or one configuration of a kernel."""

    step: Step
    plan: native.Plan

    @property
    def name(self) -> str:
        return self.step.kernel.configuration if self.step.kernel else self.plan.engine


class _Trial(Launcher):
    """A launcher that ranks the ways to run each step that it meets."""

    def __init__(
        self, call: Call, types: Sequence[Any], gpu: jax.Device, pool: ThreadPoolExecutor
    ) -> None:
        super().__init__(call, on_gpu=True)
        self.types, self.gpu, self.pool = types, gpu, pool
        self.rankings: dict[str, list[_Way]] = {}
        self.chosen: dict[str, str] = {}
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
        operands = functools.partial(checks.operands, self.call, self.types)
        return [
            self.submit(_compile, operands, np.bool_()),
            self.submit(_compile, checks.agree, results, results),
        ]

    @functools.cached_property
    def xla(self) -> _Candidate:
        """XLA times kernels as it compiles, so nothing else may use the GPU meanwhile."""
        self.stage = "XLA is compiling its candidate"
        return _Candidate.of(functools.partial(define, self.call), *self.types)

    def decide(self) -> Decision:
        decision = functools.partial(
            Decision,
            platform=native.platform(self.gpu.local_hardware_id),
            call=self.call.describe(self.types),
        )
        checked = {}
        for name in self.call.passes.implementations:
            with contextlib.suppress(Unsupported):
                checked[name] = self._first_that_agrees(name)
        if not checked:
            return Decision()
        if not self.rankings:
            return decision("xla", reason="these results launch nothing")
        wrong = tuple(name for name, candidate in checked.items() if not candidate)
        ours = {name: candidate for name, candidate in checked.items() if candidate}
        if not ours:
            return decision("xla", reason="it does not support the call", wrong=wrong)

        self.stage = "timing the best against XLA"
        operands = self.helpers[0].result()(np.False_)
        seconds = self._time(ours | {"xla": self.xla}, operands, rounds=7, seconds_per_turn=0.01)
        margin = self.call.op.margin
        winner = _winner(seconds, margin)
        reason = f"it is not {margin:.0%} faster than XLA" if margin > 0 else "XLA is faster"
        return decision(
            winner,
            self.chosen,
            {name: round(each * 1e6, 1) for name, each in seconds.items()},
            reason if winner == "xla" else "",
            wrong,
        )

    def _first_that_agrees(self, name: str) -> _Candidate | None:
        for self.attempt in range(_ATTEMPTS):
            ours = _Candidate.of(lambda *operands: self.trace(name, operands), *self.types)
            if not self.rankings:
                return ours
            samples, agree = (helper.result() for helper in self.helpers)
            xla = self.xla
            self.stage = f"checking {name} against the definition"
            operands = samples(np.True_)
            if agree(ours.program(*operands), xla.program(*operands)):
                return ours
        return None

    def plan(self, step: Step, device: int) -> tuple[Step, native.Plan]:
        key = step.identity
        if key not in self.rankings:
            self.rankings[key] = self.submit(self._rank, step, device).result()
        way = self.rankings[key][min(self.attempt, len(self.rankings[key]) - 1)]
        self.chosen[key] = way.name
        return way

    def _rank(self, step: Step, device: int) -> list[_Way]:
        """Fastest first. Raises `Unsupported`."""
        types = {t.name: jax.ShapeDtypeStruct(*t.array_type) for t in step.operands}

        def build(which: Step | str) -> tuple[_Way, _Candidate] | None:
            try:
                if isinstance(which, Step):
                    way = _Way(*plan_kernel(which, device))
                else:
                    way = _Way(step, native.build(step, which, device))
            except Unsupported:
                return None
            if way.plan.workspace_bytes > self.call.settings.workspace_limit:
                return None
            return way, _Candidate.of(functools.partial(ffi.launch, *way), types)

        offered = (step, *step.alternatives) if step.kernel else native.engines(step, device)
        builds = [self.submit(build, which) for which in offered[:ENGINES]]
        helpers = self.helpers
        arrays = _compile(functools.partial(checks.samples, types), np.bool_())(np.False_)
        ways, candidates = {}, {}
        for place, each in enumerate(builds):
            self.stage = f"{place} of {len(builds)} engines are built"
            if built := each.result():
                ways[place], candidates[place] = built
        if not ways:
            raise Unsupported("none of its engines builds within the workspace limit")
        wait(helpers)
        self.stage = f"timing {len(ways)} engines"
        seconds = self._time(candidates, [arrays], rounds=3, seconds_per_turn=0.003)
        return [ways[place] for place in sorted(seconds, key=seconds.__getitem__)]

    def _time(
        self, candidates: Mapping[Any, _Candidate], operands: Sequence[Any], **effort: Any
    ) -> dict[Any, float]:
        """Seconds on the GPU."""
        calls = {name: functools.partial(c.program, *operands) for name, c in candidates.items()}
        seconds = clock.time_in_turn(calls, **effort)
        if len(candidates) == 1:
            return seconds
        loops = {
            name: self.submit(_compile, clock.repeated(candidates[name].function), *operands)
            for name in clock.to_repeat(calls, seconds)
        }
        calls = {name: functools.partial(loop.result(), *operands) for name, loop in loops.items()}
        looped = clock.time_in_turn(calls, **effort)
        return seconds | {name: each / clock.REPEATS for name, each in looped.items()}


def _winner(seconds: Mapping[str, float], margin: float) -> str:
    return min(seconds, key=lambda name: seconds[name] * (1 - margin * (name == "xla")))


def _compile(function: Callable[..., Any], *examples: Any) -> Any:
    return jax.jit(function).lower(*examples).compile()
