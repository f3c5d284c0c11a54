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


def shortest_timeable(call: Callable[[], Any]) -> float:
    """Seconds. Below this the host limits such a call, and only `repeated` shows the GPU's time."""
    samples = []
    for _ in range(9):
        start = time.perf_counter()
        result = call()
        samples.append(time.perf_counter() - start)
    jax.block_until_ready(result)
    return _CLEAR_OF_THE_HOST * statistics.median(samples)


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
