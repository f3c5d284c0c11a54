"""Checks a row's results, then times its candidates in turn."""

import dataclasses
import functools
import random
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks import pytorch

OURS = "cudnn-jax"
ROUNDS = 15
SECONDS_PER_TURN = 0.03
TOLERANCE = 2**-5

Function = Callable[..., jax.Array]


@dataclasses.dataclass(frozen=True)
class Row:
    name: str
    description: str
    shapes: tuple[tuple[int, ...], ...]
    """Of the differentiable bfloat16 inputs. The output is shaped like the first."""
    candidates: Mapping[str, Function]
    """Ours, then the peers, the most trusted first: the first that runs is the reference."""
    flops: float
    """Of the forward pass, counting only what is needed."""
    backward_flops: float | None
    """None for a row that is forward only."""
    constants: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Further arrays, which every candidate takes by name. They are traced, as in a model."""
    prepare: Mapping[str, Callable[..., Any]] = dataclasses.field(default_factory=dict)
    """For a candidate that wants its inputs in another form, the conversion. It is not timed."""
    baselines: Mapping[str, Function] = dataclasses.field(default_factory=dict)
    """Other calls to time beside these. They compute something else, so they are not checked."""
    torch_peers: Mapping[str, Callable[..., Any]] = dataclasses.field(default_factory=dict)
    """Each takes the constants, and gives a function of PyTorch tensors."""
    tolerance: float = TOLERANCE


def measure_limits() -> dict[str, float]:
    """What this GPU does at best: a large copy, and a large bfloat16 product."""
    size = 8192
    matrix, vector = _random(((size, size), (2**29,)))
    product, copy = jax.jit(jnp.matmul), jax.jit(jnp.negative)
    seconds = time_in_turn({"gemm": lambda: product(matrix, matrix), "copy": lambda: copy(vector)})
    return {"flops": 2 * size**3 / seconds["gemm"], "bytes": 2 * vector.nbytes / seconds["copy"]}


def measure(row: Row, limits: Mapping[str, float]) -> list[dict[str, Any]]:
    *inputs, d_out = _random((*row.shapes, row.shapes[0]))
    moved = sum(x.nbytes for x in (*inputs, d_out))
    passes: list[tuple[str, Any, float, int]] = [("forward", _forward, row.flops, moved)]
    if row.backward_flops is not None:
        passes.append(("forward + backward", _both, row.flops + row.backward_flops, 3 * moved))

    records = []
    for label, wrap, flops, nbytes in passes:
        calls, notes = _checked_calls(row, wrap, inputs, d_out)
        seconds = time_in_turn(calls)
        baselines = {name: round(seconds.pop(name) * 1e6, 1) for name in row.baselines}
        floor = max(flops / limits["flops"], nbytes / limits["bytes"])
        fastest_peer = min(s for name, s in seconds.items() if name not in (OURS, *notes))
        records.append(
            {
                "row": row.name,
                "description": row.description,
                "pass": label,
                "microseconds": {name: round(s * 1e6, 1) for name, s in seconds.items()},
                "notes": notes,
                "baselines": baselines,
                "speedup": round(fastest_peer / seconds[OURS], 3),
                "share_of_limit": round(floor / seconds[OURS], 3),
            }
        )
    return records


def time_in_turn(calls: Mapping[str, Callable[[], Any]]) -> dict[str, float]:
    """Median seconds per call. Taking turns spreads the GPU's changing clock over all alike."""

    def turn(name: str, repeats: int) -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            result = calls[name]()
        jax.block_until_ready(result)
        return (time.perf_counter() - start) / repeats

    repeats = {}
    for name in calls:
        turn(name, 2)
        repeats[name] = max(2, round(SECONDS_PER_TURN / turn(name, 3)))
    samples: dict[str, list[float]] = {name: [] for name in calls}
    order = random.Random(0)
    for _ in range(ROUNDS):
        # Shuffled, since whoever follows a light kernel finds the GPU cooler and faster.
        for name in order.sample(list(calls), len(calls)):
            samples[name].append(turn(name, repeats[name]))
    return {name: statistics.median(each) for name, each in samples.items()}


def _forward(function: Function, inputs: list[jax.Array], _: jax.Array, constants: Any) -> Any:
    return function(*inputs, **constants)


def _both(function: Function, inputs: list[jax.Array], d_out: jax.Array, constants: Any) -> Any:
    out, pull_back = jax.vjp(functools.partial(function, **constants), *inputs)
    return out, pull_back(d_out)


def _checked_calls(
    row: Row, wrap: Callable[..., Any], inputs: list[jax.Array], d_out: jax.Array
) -> tuple[dict[str, Callable[[], Any]], dict[str, str]]:
    """The candidates that run, and a note on each that does not run or is wrong."""
    constants = jax.device_put(dict(row.constants))

    def compiled(name: str, function: Function) -> Callable[[], Any]:
        given = row.prepare[name](*inputs) if name in row.prepare else inputs
        arguments = given, d_out, constants
        program = jax.jit(functools.partial(wrap, function)).lower(*arguments).compile()
        return functools.partial(program, *arguments)

    with ThreadPoolExecutor() as pool:
        makers: dict[str, Callable[[], Callable[[], Any]]] = {
            name: pool.submit(compiled, name, function).result
            for name, function in {**row.candidates, **row.baselines}.items()
        }
    for name, peer in row.torch_peers.items():
        cotangent = d_out if wrap is _both else None
        makers[name] = functools.partial(pytorch.as_call, peer, inputs, cotangent, constants)

    calls = {name: makers.pop(name)() for name in row.baselines}
    notes, reference = {}, None
    for name in sorted(makers, key=lambda name: name == OURS):
        try:
            call = makers[name]()
            result = pytorch.as_jax(jax.block_until_ready(call()))
        except Exception as error:  # Peers refuse in ways of their own.
            if name == OURS:
                raise
            missing, too_large = isinstance(error, ImportError), "RESOURCE_EXHAUSTED" in str(error)
            notes[name] = (
                "not installed" if missing else "out of memory" if too_large else "refused"
            )
            print(f"{row.name}, {name}: {error!r:.200}", file=sys.stderr)
            continue
        if reference is None and name == OURS:
            raise RuntimeError(f"no peer runs, so nothing checks our result: {notes}")
        reference = result if reference is None else reference
        calls[name] = call
        if not _agree(result, reference, row.tolerance):
            if name == OURS:
                raise RuntimeError("our result differs from the reference peer's")
            notes[name] = "wrong result"
    return calls, notes


@jax.jit
def _agree(result: Any, reference: Any, tolerance: float) -> jax.Array:
    def close(a: jax.Array, b: jax.Array) -> jax.Array:
        a, b = a.astype(jnp.float32).ravel(), b.astype(jnp.float32).ravel()
        return jnp.linalg.norm(a - b) < tolerance * jnp.linalg.norm(b)

    return jnp.stack(jax.tree.leaves(jax.tree.map(close, result, reference))).all()


def _random(shapes: tuple[tuple[int, ...], ...]) -> list[jax.Array]:
    return [
        jax.random.normal(jax.random.key(seed), shape).astype(jnp.bfloat16)
        for seed, shape in enumerate(shapes)
    ]
