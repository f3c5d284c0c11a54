"""Timing compiled programs against each other."""

import random
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax

Name = TypeVar("Name")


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


def dispatch_seconds(call: Callable[[], Any]) -> float:
    """The host's time for one call. A shorter kernel cannot be timed from here."""
    samples = []
    for _ in range(9):
        start = time.perf_counter()
        result = call()
        samples.append(time.perf_counter() - start)
    jax.block_until_ready(result)
    return statistics.median(samples)
