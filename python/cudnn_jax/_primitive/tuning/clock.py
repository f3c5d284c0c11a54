"""Timing compiled programs against each other."""

import random
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax

Name = TypeVar("Name")

REPEATS = 32
_CLEAR_OF_THE_HOST = 1.5  # Nearer to the time of its dispatch, a call's time says little.
_SHORT_SECONDS = 150e-6  # A host's speed varies, so below this a fast dispatch proves nothing.
_OUT_OF_REACH = 3  # So many times slower, a call has lost, and its loop would take long.


def time_in_turn(
    calls: Mapping[Name, Callable[[], Any]], rounds: int, seconds_per_turn: float
) -> dict[Name, float]:
    """Median seconds per call. Taking turns spreads the GPU's changing clock over all alike."""

    def turn(name: Name, repeats: int) -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            result = calls[name]()
        jax.block_until_ready(result)
        return (time.perf_counter() - start) / repeats

    repeats = {}
    for name in calls:
        turn(name, 2)
        repeats[name] = max(2, round(seconds_per_turn / turn(name, 3)))
    samples: dict[Name, list[float]] = {name: [] for name in calls}
    order = random.Random(0)
    for _ in range(rounds):
        # Shuffled, since whoever follows a light kernel finds the GPU cooler and faster.
        for name in order.sample(list(calls), len(calls)):
            samples[name].append(turn(name, repeats[name]))
    return {name: statistics.median(each) for name, each in samples.items()}


def to_repeat(calls: Mapping[Name, Callable[[], Any]], seconds: Mapping[Name, float]) -> list[Name]:
    """The calls that only `repeated` can rank, since the host may have limited their `seconds`.

    It is all that could win or none, so that no time in a loop competes with one outside.
    """

    def is_short(name: Name) -> bool:
        return seconds[name] < max(_SHORT_SECONDS, _CLEAR_OF_THE_HOST * _dispatch(calls[name]))

    reach = _OUT_OF_REACH * max(min(seconds.values()), _SHORT_SECONDS)
    contenders = [name for name in calls if seconds[name] < reach]
    return contenders if any(map(is_short, contenders)) else []


def _dispatch(call: Callable[[], Any]) -> float:
    """The host's seconds for a call."""
    samples = []
    for _ in range(9):
        start = time.perf_counter()
        result = call()
        samples.append(time.perf_counter() - start)
    jax.block_until_ready(result)
    return statistics.median(samples)


def repeated(function: Callable[..., Any]) -> Callable[..., Any]:
    """One program that calls `function` `REPEATS` times."""
    once = jax.jit(function)

    def loop(*arguments: Any) -> Any:
        def again(_: Any, previous: Any) -> Any:
            # Otherwise XLA would move the call out of the loop.
            given, _ = jax.lax.optimization_barrier((arguments, previous))
            return once(*given)

        types = jax.eval_shape(once, *arguments)
        blank = jax.tree.map(lambda t: jax.lax.empty(t.shape, t.dtype), types)
        return jax.lax.fori_loop(0, REPEATS, again, blank)

    return loop
