"""Checks a row's results, then times its candidates in turn."""

import dataclasses
import functools
import itertools
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp

import cudnn_jax
from benchmarks import pytorch
from cudnn_jax._primitive.tuning import clock

OURS = "cudnn-jax"
ROUNDS = 15
SECONDS_PER_TURN = 0.03
TOLERANCE = 2**-5
LARGEST_SLOWDOWN = 0.4  # The power limit alone takes less from a large product's rate.
_PRODUCT_SIZE = 8192
_NOISE = 16_777_213  # A prime, so that no two rows of an array are the same.
_COMPILERS = 6  # Each may hold copies of its arrays on the GPU, while XLA times its kernels.
_UNTUNED = {"xla_gpu_autotune_level": 0}  # For programs that are not timed.

Function = Callable[..., Any]


@dataclasses.dataclass(frozen=True, eq=False)
class Row:
    name: str
    description: str
    shapes: tuple[tuple[int, ...], ...]
    """Of the differentiable inputs."""
    candidates: Mapping[str, Function]
    """Ours, then the peers, the most trusted first: the first that runs is the reference."""
    flops: float
    """Of the forward pass, counting only what is needed."""
    backward_flops: float | None
    """None for a row that is forward only."""
    constants: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Further arrays, which every candidate takes by name. They are traced, as in a model."""
    make_constants: Callable[[], Mapping[str, Any]] = dict
    """Gives more of them, which are too large to keep. It has to be traceable."""
    prepare: Mapping[str, Callable[..., Any]] = dataclasses.field(default_factory=dict)
    """For a candidate that wants its inputs in another form, the conversion. It is not timed."""
    baselines: Mapping[str, Function] = dataclasses.field(default_factory=dict)
    """Other calls to time beside these. They compute something else, so they are not checked."""
    torch_peers: Mapping[str, Callable[..., Any]] = dataclasses.field(default_factory=dict)
    """Each takes the constants, and gives a function of PyTorch tensors."""
    torch_heads_first: bool = False
    """Whether those get copies that lie in memory as `[batch, heads, length, head_dim]`."""
    tolerance: float = TOLERANCE
    out_shape: tuple[int, ...] | None = None
    """By default that of the first input."""
    weights: tuple[int, ...] = ()
    """The places of inputs that are scaled down, so that their products are near 1."""
    means: Mapping[int, float] = dataclasses.field(default_factory=dict)
    """By place, of inputs whose mean is not 0."""
    moved_bytes: int | None = None
    """By default those of the inputs and the output."""
    backward_bytes: int | None = None
    """By default twice `moved_bytes`."""
    is_tuned: bool = False
    loops_if_short: bool = False
    """Whether it is timed in a loop on the GPU, should the host's dispatch limit it."""
    donates: int | None = None
    """The place of an input that each call overwrites, and gives back."""
    rounds: int | None = None
    """In place of `ROUNDS`."""
    dtype: str = "bfloat16"
    measures_memory: bool = False
    cublas_only: bool = False
    """Whether XLA may not use its Triton products, which it would take minutes to time."""
    compiles_alone: bool = False
    """Whether XLA needs most of the GPU's memory to time a peer's kernels."""

    @property
    def functions(self) -> dict[str, Function]:
        return {**self.candidates, **self.baselines}

    @property
    def wraps(self) -> list[Function]:
        return [_forward] if self.backward_flops is None else [_forward, _both]

    @property
    def all_shapes(self) -> tuple[tuple[int, ...], ...]:
        """Of the inputs, and then of the cotangent."""
        return *self.shapes, self.out_shape or self.shapes[0]


def measure_limits() -> dict[str, float]:
    """What this GPU does at best: a large copy, and a large bfloat16 product."""
    vector, copy = normal(1, (2**29,)), jax.jit(jnp.negative)
    product, flops = _large_product()
    seconds = time_in_turn({"gemm": product, "copy": lambda: copy(vector)})
    return {"flops": flops / seconds["gemm"], "bytes": 2 * vector.nbytes / seconds["copy"]}


def require_full_speed(best_flops: float) -> None:
    """A GPU that throttles slows every candidate, so no comparison of them would show it."""
    product, flops = _large_product()
    rate = flops / time_in_turn({"gemm": product}, rounds=3)["gemm"]
    if rate < (1 - LARGEST_SLOWDOWN) * best_flops:
        raise RuntimeError(
            f"the GPU has slowed from {best_flops / 1e12:.0f} to {rate / 1e12:.0f} TFLOP/s, "
            "so the last measurement is not saved"
        )


def _large_product() -> tuple[Callable[[], jax.Array], int]:
    """The call, and its count of operations."""
    matrix = normal(0, (_PRODUCT_SIZE, _PRODUCT_SIZE))
    return functools.partial(jax.jit(jnp.matmul), matrix, matrix), 2 * _PRODUCT_SIZE**3


def compile_ahead(rows: Sequence[Row]) -> None:
    """Many rows at once. A failure is dropped: `measure` tries again, and reports it."""
    with ThreadPoolExecutor(_COMPILERS) as pool:
        for row in (row for row in rows if row.donates is None and not row.compiles_alone):
            # Our tuning would use the GPU while XLA times its kernels.
            names = row.candidates.keys() - {OURS} if row.is_tuned else row.functions
            for wrap, name in itertools.product(row.wraps, names):
                pool.submit(_program, row, wrap, name, is_looped=False)


def measure(row: Row, limits: Mapping[str, float]) -> list[dict[str, Any]]:
    *inputs, d_out = (x.astype(row.dtype) for x in _random(row.all_shapes))
    for place in row.weights:
        inputs[place] *= math.prod(row.shapes[place][:-1]) ** -0.5
    for place, mean in row.means.items():
        inputs[place] += mean
    moved = row.moved_bytes or sum(x.nbytes for x in (*inputs, d_out))
    all_flops = row.flops + (row.backward_flops or 0)
    all_moved = moved + (row.backward_bytes or 2 * moved)
    passes = ("forward", row.flops, moved), ("forward + backward", all_flops, all_moved)
    arguments = inputs, d_out, jax.device_put({**row.constants, **row.make_constants()})

    records: list[dict[str, Any]] = []
    for wrap, (label, flops, nbytes) in zip(row.wraps, passes, strict=False):
        calls, notes = _checked_calls(row, wrap, arguments)
        is_looped = row.loops_if_short and _is_short(calls)
        if is_looped:
            calls, notes = _checked_calls(row, wrap, arguments, is_looped=True)
        repeats = clock.REPEATS if is_looped else 1
        seconds = {name: each / repeats for name, each in time_in_turn(calls, row.rounds).items()}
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
                "is_looped": is_looped,
                "runs_on": _implementations(row, wrap),
                "baselines": baselines,
                "speedup": round(fastest_peer / seconds[OURS], 3),
                "share_of_limit": round(floor / seconds[OURS], 3),
            }
        )
        if row.measures_memory:
            records[-1]["mebibytes"] = {name: round(_bytes(f) / 2**20) for name, f in calls.items()}
    if row.backward_bytes:
        forward, both = (record["microseconds"][OURS] * 1e-6 for record in records)
        floor = row.backward_bytes / limits["bytes"]
        records[1]["backward_share_of_limit"] = round(floor / (both - forward), 3)
    return records


def _bytes(call: Any) -> int:
    """That it needs beside its inputs."""
    if not hasattr(call, "func"):
        return pytorch.peak_bytes(call)
    memory = call.func.memory_analysis()
    return memory.temp_size_in_bytes + memory.output_size_in_bytes


def _is_short(calls: Mapping[str, Callable[[], Any]]) -> bool:
    seconds = clock.time_in_turn(calls, rounds=3, seconds_per_turn=0.003)
    return bool(clock.to_repeat(calls, seconds))


def time_in_turn(
    calls: Mapping[str, Callable[[], Any]], rounds: int | None = None
) -> dict[str, float]:
    return clock.time_in_turn(calls, rounds or ROUNDS, SECONDS_PER_TURN)


def _forward(function: Function, inputs: list[jax.Array], _: jax.Array, constants: Any) -> Any:
    return function(*inputs, **constants)


def _both(function: Function, inputs: list[jax.Array], d_out: jax.Array, constants: Any) -> Any:
    out, pull_back = jax.vjp(functools.partial(function, **constants), *inputs)
    d_outs = jax.tree.map(
        lambda x: d_out.astype(x.dtype) if x.shape == d_out.shape else jnp.zeros_like(x), out
    )
    return out, pull_back(d_outs)


def _argument_types(row: Row, name: str) -> tuple[Any, ...]:
    *inputs, d_out = (jax.ShapeDtypeStruct(shape, row.dtype) for shape in row.all_shapes)
    given = jax.eval_shape(row.prepare[name], *inputs) if name in row.prepare else inputs
    return given, d_out, {**row.constants, **jax.eval_shape(row.make_constants)}


@functools.cache
def _program(row: Row, wrap: Function, name: str, *, is_looped: bool) -> Any:
    function: Function = functools.partial(wrap, row.functions[name])
    jitted = jax.jit(clock.repeated(function) if is_looped else function)
    options: Any = {"xla_gpu_enable_triton_gemm": False} if row.cublas_only else None
    return jitted.lower(*_argument_types(row, name)).compile(options)


def _checked_calls(
    row: Row, wrap: Function, arguments: tuple[Any, ...], is_looped: bool = False
) -> tuple[dict[str, Callable[[], Any]], dict[str, str]]:
    """The candidates that run, and a note on each that does not run or is wrong."""
    inputs, d_out, constants = arguments

    def compiled(name: str, function: Function) -> Callable[[], Any]:
        given = row.prepare[name](*inputs) if name in row.prepare else inputs
        if row.donates is not None:
            return _in_place(function, row.donates, given, constants)
        program = _program(row, wrap, name, is_looped=is_looped)
        return functools.partial(program, given, d_out, constants)

    # A peer that compiles runs kernels, which would disturb our tuning.
    with ThreadPoolExecutor(1 if row.is_tuned else None) as pool:
        makers: dict[str, Callable[[], Callable[[], Any]]] = {
            name: pool.submit(compiled, name, function).result
            for name, function in row.functions.items()
        }
    for name, peer in row.torch_peers.items():
        cotangent = d_out if wrap is _both else None
        makers[name] = functools.partial(
            pytorch.as_call, peer, inputs, cotangent, constants, row.torch_heads_first
        )

    calls = {name: makers.pop(name)() for name in row.baselines}
    notes, reference = {}, None
    for name in sorted(makers, key=lambda name: name == OURS):
        try:
            call = makers[name]()
            result = pytorch.as_jax(jax.block_until_ready(call()))
        except Exception as error:  # Peers refuse in ways of their own.
            if name == OURS:
                raise
            missing = isinstance(error, ImportError)
            too_large = any(
                words in str(error) for words in ("RESOURCE_EXHAUSTED", "out of memory")
            )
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


def _implementations(row: Row, wrap: Function) -> list[str]:
    """Of each op in ours, where a timing chooses them."""
    if not row.is_tuned:
        return []
    function = functools.partial(wrap, row.candidates[OURS])
    choices = cudnn_jax.explain(function, *_argument_types(row, OURS))
    return [choice.implementation for choice in choices]


def _in_place(
    function: Function, place: int, inputs: list[jax.Array], constants: Any
) -> Callable[[], Any]:
    operands = [x.copy() if i == place else x for i, x in enumerate(inputs)]
    program = jax.jit(function, donate_argnums=place).lower(*operands, **constants).compile()

    def call() -> jax.Array:
        operands[place] = program(*operands, **constants)
        return operands[place]

    return call


@functools.partial(jax.jit, compiler_options=_UNTUNED)
def _agree(result: Any, reference: Any, tolerance: float) -> jax.Array:
    def close(a: jax.Array, b: jax.Array) -> jax.Array:
        a, b = a.astype(jnp.float32).ravel(), b.astype(jnp.float32).ravel()
        return jnp.linalg.norm(a - b) < tolerance * jnp.linalg.norm(b)

    return jnp.stack(jax.tree.leaves(jax.tree.map(close, result, reference))).all()


def _random(shapes: tuple[tuple[int, ...], ...]) -> list[jax.Array]:
    return [normal(seed, shape) for seed, shape in enumerate(shapes)]


@functools.cache
def _noise() -> jax.Array:
    return jax.random.normal(jax.random.key(0), (_NOISE,)).astype(jnp.bfloat16)


def normal(seed: int, shape: tuple[int, ...]) -> jax.Array:
    return _tiled(_noise(), seed, shape)


@functools.partial(jax.jit, static_argnums=2)
def _tiled(noise: jax.Array, seed: int, shape: tuple[int, ...]) -> jax.Array:
    """Compiles in a fraction of the time that drawing new numbers takes."""
    index = jax.lax.iota(jnp.uint32, math.prod(shape)) + jnp.uint32(seed) * 1_000_003
    return noise[index % len(noise)].reshape(shape)
