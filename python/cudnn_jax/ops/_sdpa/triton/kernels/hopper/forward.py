"""The forward pass. A tile's softmax runs while the tensor cores mix the last tile's values."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from cudnn_jax.ops._hopper_kernels import in_registers, packed, unpacked
from cudnn_jax.ops._sdpa.triton.kernels import logits, tiles
from cudnn_jax.ops._sdpa.triton.kernels.hopper import streams
from cudnn_jax.ops._sdpa.triton.kernels.hopper.streams import ROWS, WIDTH, fetch, release, take
from cudnn_jax.ops._softmax_kernels import HIDDEN


@gluon.jit
def resident_forward(
    query, key, value, out, lse, peaks, counter, plan,
    starts, stops, query_segments, key_segments, query_positions, key_positions, mask,
    P: gl.constexpr, T: gl.constexpr, R: gl.constexpr,
):  # fmt: skip
    inputs = (
        streams.queue(counter),
        streams.stream(query, P.queries, T.held, 1, P),
        streams.stream(key, P.keys, T.streamed, T.stages, P),
        streams.stream(value, P.values, T.streamed, T.stages, P),
    )
    results = streams.tokens(out, P.outs, ROWS, P), lse, peaks
    sight = starts, stops, query_segments, key_segments, query_positions, key_positions, mask
    upper, lower = streams.staging(out), streams.staging(out)
    hopper.fence_async_shared()
    gl.warp_specialize(
        [
            (_attend, (inputs, results, upper, plan, sight, streams.UPPER, P, T, R)),
            (_attend, (inputs, results, lower, plan, sight, streams.LOWER, P, T, R)),
            (_copy, (inputs, plan, P, T, R)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[232, 40],
    )


@gluon.jit
def _copy(inputs, plan, P: gl.constexpr, T: gl.constexpr, R: gl.constexpr):
    queue, queries, keys, values = inputs
    job, drawn, begun, done = gl.program_id(0), 0, 0, 0
    while job < T.jobs:
        batch, head, first = tiles.place(job, P.queries.heads, R, T)
        steps, route = tiles.route(plan, batch, head, first, R, T)
        if steps > 0:  # The values trail the keys by a step.
            earlier = tiles.stop(route, 0, R, T)[0]
            fetch(keys, done, batch, head // P.group, earlier)
            fetch(queries, begun, batch, head, first)
            for step in range(1, steps):
                first_key = tiles.stop(route, step, R, T)[0]
                fetch(keys, done + 1, batch, head // P.group, first_key)
                fetch(values, done, batch, head // P.group, earlier)
                earlier, done = first_key, done + 1
            fetch(values, done, batch, head // P.group, earlier)
            begun, done = begun + 1, done + 1
        job, drawn = streams.draw(queue, drawn), drawn + 1


@gluon.jit
def _attend(
    inputs, results, staging, plan, sight,
    HALF: gl.constexpr, P: gl.constexpr, T: gl.constexpr, R: gl.constexpr,
):  # fmt: skip
    DOWN: gl.constexpr = gl.SliceLayout(1, in_registers(WIDTH))
    dtype: gl.constexpr = staging.dtype
    queue, queries, keys, values = inputs
    outs, lse, peaks = results
    job, drawn, begun, done = gl.program_id(0), 0, 0, 0
    while job < T.jobs:
        batch, head, first = tiles.place(job, P.queries.heads, R, T)
        steps, route = tiles.route(plan, batch, head, first, R, T)
        i = first + HALF * ROWS + gl.arange(0, ROWS, DOWN)
        peak, total = gl.full([ROWS], HIDDEN, gl.float32, DOWN), gl.zeros([ROWS], gl.float32, DOWN)
        mixed = gl.zeros([ROWS, WIDTH], gl.float32, in_registers(WIDTH))
        if steps > 0:
            given = logits.Given(batch, head, *sight, None, None, None)
            rows = given, i[:, None], logits.first_interval(given, i[:, None], P)
            q = take(queries, begun).slice(HALF * ROWS, ROWS)
            products = hopper.warpgroup_mma_wait(0, (streams.begin_pairs(q, take(keys, done)),))
            release(keys, done)
            x = _logits(products, rows, tiles.stop(route, 0, R, T), P)
            weights, decay, peak, total = logits.fold(x, peak, total, P)
            pairs = packed(weights, dtype)
            for step in range(1, steps):
                stop = tiles.stop(route, step, R, T)
                factor = streams.as_factor(unpacked(pairs, dtype))
                pairing = streams.begin_pairs(q, take(keys, done + 1))
                mixing = hopper.warpgroup_mma(factor, take(values, done), mixed, is_async=True)
                products = hopper.warpgroup_mma_wait(1, (pairing,))
                release(keys, done + 1)
                x = _logits(products, rows, stop, P)
                weights, decay, peak, total = logits.fold(x, peak, total, P)
                take(values, done)  # A branch, or ptxas would put the wait before the softmax.
                mixed, factor, weights, total = hopper.warpgroup_mma_wait(
                    0, (mixing, factor, weights, total)
                )
                release(values, done)
                mixed, pairs, done = mixed * decay[:, None], packed(weights, dtype), done + 1
            release(queries, begun)
            last = streams.as_factor(unpacked(pairs, dtype))
            mixed = hopper.warpgroup_mma(last, take(values, done), mixed)
            release(values, done)
            begun, done = begun + 1, done + 1
        out = logits.normalized(mixed, total)
        streams.write(outs, out, staging, batch, head, first + HALF * ROWS)
        logits.write_statistics(lse, peaks, peak, total, batch, head, i, P)
        job, drawn = streams.receive(queue, drawn), drawn + 1
    tma.store_wait(0)


@gluon.jit
def _logits(products, rows, stop, P: gl.constexpr):
    given, i, interval = rows
    first_key, is_partial = stop
    j = first_key + gl.arange(0, products.shape[1], gl.SliceLayout(0, products.type.layout))
    return logits.from_products(products, given, i, j[None, :], first_key, interval, is_partial, P)[
        0
    ]
