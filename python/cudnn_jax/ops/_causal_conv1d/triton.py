"""The causal convolution on our kernels. What concerns only the states is small, and is XLA's."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from cudnn_jax._primitive.declaration import Arrays, Request
from cudnn_jax._runtime import kernels
from cudnn_jax._runtime.step import Step, Unsupported
from cudnn_jax.ops._arrays import pick
from cudnn_jax.ops._causal_conv1d import definition
from cudnn_jax.ops._causal_conv1d.definition import Options

WIDEST = 32
CONTINUES, PADDING, FROM_ZEROS = 0, -1, -2
_MODULE = "cudnn_jax.ops._causal_conv1d.kernels"
# The channels of a thread at a width of 4, warps, the tokens of a chunk, and loads in flight.
_FORWARD = [(4, 4, 16, 3), (8, 2, 16, 3), (4, 4, 64, 3)]
_BACKWARD = [(4, 4, 256, 3), (4, 2, 256, 3), (4, 4, 128, 3)]
_ENOUGH_WARPS = 8 * kernels.PROCESSORS
_MOST_UNROLLED = 8


def forward(arrays: Arrays, options: Options, request: Request) -> Arrays:
    results = {}
    if "out" in request.wanted:
        writes = {"out": arrays["x"]}
        results = _launch("forward", arrays, {}, lambda _: writes, _FORWARD, options, request)
    if "final_state" in request.wanted:
        results["final_state"] = definition.final_state(arrays, options)
    return results


def backward(arrays: Arrays, options: Options, request: Request) -> Arrays:
    wanted, (width, channels) = set(request.wanted), arrays["weight"].shape
    has_sums = not wanted.isdisjoint({"d_weight", "d_bias"})

    def writes(chunks: int) -> dict[str, Any]:
        sums = jax.ShapeDtypeStruct((chunks, width + 1, channels), jnp.float32)
        return ({"d_x": arrays["x"]} if "d_x" in wanted else {}) | (
            {"sums": sums} if has_sums else {}
        )

    gradients = {}
    if writes(1):
        reads = {"d_out": arrays["d_out"]}
        gradients = _launch("backward", arrays, reads, writes, _BACKWARD, options, request)
    if has_sums:
        sums = gradients.pop("sums").sum(0)
        gradients["d_weight"] = sums[:width].astype(arrays["weight"].dtype)
        gradients["d_bias"] = sums[width].astype(arrays.get("bias", sums).dtype)
    if "d_initial_state" in wanted:
        gradients["d_initial_state"] = _d_initial_state(arrays, options)
    if options.returns_state and "d_x" in wanted:
        tokens, _ = definition.sequences(arrays, options).tails()
        add = jax.vmap(lambda x, i, y: x.at[i].add(y, mode="drop", wrap_negative_indices=False))
        gradients["d_x"] = add(gradients["d_x"], tokens, definition.states(arrays, "d_final_state"))
    return gradients


def _d_initial_state(arrays: Arrays, options: Options) -> jax.Array:
    """A state meets only the first tokens of its sequence, and perhaps the final state."""
    packed, initial = definition.sequences(arrays, options), definition.states(arrays)
    heads, flat = packed.heads(), (-1, *initial.shape[2:])
    x, d_out = (pick(arrays[name], heads).reshape(flat) for name in ("x", "d_out"))
    parameters = {name: arrays[name] for name in ("weight", "bias") if name in arrays}

    def results(initial: jax.Array) -> list[jax.Array]:
        short = parameters | {"x": x.astype(jnp.float32), "initial_state": initial.reshape(flat)}
        out = definition.forward(short, Options(options.activation))["out"]
        return [out, *[definition.kept(initial, packed.tails()[1])] * options.returns_state]

    cotangents = [d_out] + (
        [definition.states(arrays, "d_final_state")] if options.returns_state else []
    )
    _, pull_back = jax.vjp(results, initial.astype(jnp.float32))
    (gradient,) = pull_back([each.astype(jnp.float32) for each in cotangents])
    return gradient.reshape(arrays["initial_state"].shape).astype(initial.dtype)


def _launch(
    function: str,
    arrays: Arrays,
    reads: Arrays,
    writes: Callable[[int], Mapping[str, Any]],
    configurations: Iterable[tuple[int, int, int, int]],
    options: Options,
    request: Request,
) -> Arrays:
    """`writes` gives the results' types for a number of chunks."""
    (batch, length, channels), width = arrays["x"].shape, arrays["weight"].shape[0]
    if width > WIDEST or length > 2**30:
        raise Unsupported(f"it takes at most {WIDEST} taps and 2**30 tokens in a row")
    reads = {name: arrays[name] for name in ("x", "weight", "bias") if name in arrays} | reads
    if "initial_state" in arrays:
        reads["state"] = arrays["initial_state"]
    if "segment_ids" in arrays:
        packed = definition.sequences(arrays, options)
        slots = packed.slots if "state" in reads else -1
        begins = jnp.where(slots < 0, FROM_ZEROS, slots + 1)
        marks = jnp.where(
            packed.is_padding, PADDING, jnp.where(packed.continues, CONTINUES, begins)
        )
        reads["marks"] = marks.astype(jnp.int32)

    # Triton prefetches only if a turn of the loop replaces the whole window.
    unroll = width if width <= _MOST_UNROLLED else 1
    overlap = (width - 1) * (1 if function == "forward" else 2)

    def step(per_thread: int, warps: int, tokens: int, stages: int) -> Step:
        per_thread = max(per_thread * 4 // kernels.power_of_two(max(width, 4)), 1)
        block = min(32 * warps * per_thread, kernels.power_of_two(channels))
        warps, strips = max(block // (32 * per_thread), 1), batch * kernels.blocks(channels, block)
        while tokens > 8 and strips * warps * kernels.blocks(length, tokens) < _ENOUGH_WARPS:
            tokens //= 2
        chunk = kernels.blocks(max(tokens, 2 * overlap) + overlap, unroll) * unroll - overlap
        chunks = kernels.blocks(length, chunk)
        return kernels.step(
            f"{_MODULE}:{function}",
            reads,
            writes(batch * chunks),
            [strips * chunks],
            warps=warps,
            LENGTH=length,
            CHANNELS=channels,
            WIDTH=width,
            STATES=options.states,
            ACTIVATION=options.activation,
            BLOCK=block,
            CHUNK=min(chunk, length),
            STAGES=stages,
            UNROLL=unroll,
        )

    return request.launch(kernels.one_of(step(*each) for each in configurations), reads)


def update(arrays: Arrays, options: Options, request: Request) -> Arrays:
    (rows, channels), (slots, depth, _) = arrays["x"].shape, arrays["state"].shape
    if depth >= WIDEST:
        raise Unsupported(f"it takes states of fewer than {WIDEST} tokens")
    block = min(kernels.power_of_two(channels), 512)
    return request.run(
        f"{_MODULE}:update",
        arrays,
        {"out": arrays["x"], "new_state": arrays["state"]},
        [rows * kernels.blocks(channels, block)],
        aliases={"new_state": "state"},
        SLOTS=slots,
        DEPTH=depth,
        CHANNELS=channels,
        WIDTH=arrays["weight"].shape[0],
        ACTIVATION=options.activation,
        BLOCK=block,
    )
