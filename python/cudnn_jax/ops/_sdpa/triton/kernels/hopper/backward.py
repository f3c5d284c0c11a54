"""The backward pass, in five products. A job holds keys, and adds to the queries' gradient.

A warpgroup adds half of that gradient's channels, for which it needs both halves of the logits'
cotangent. It does so one step late, so that the two need not keep in step.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from cudnn_jax.ops import _hopper_kernels as rings
from cudnn_jax.ops._hopper_kernels import in_registers, stage
from cudnn_jax.ops._sdpa.triton.kernels import logits, tiles
from cudnn_jax.ops._sdpa.triton.kernels.hopper import streams
from cudnn_jax.ops._sdpa.triton.kernels.hopper.streams import ROWS, WIDTH, fetch, release, take
from cudnn_jax.ops._softmax_kernels import HIDDEN

# A warpgroup's part of the queries' gradient lies in the order of its threads, as this many lines.
_LINES, _LINE = gl.constexpr(16), gl.constexpr(256)
_MANY_QUERIES_PER_KEY = gl.constexpr(4)


class _Shared(NamedTuple):
    queue: Any
    key: Any
    value: Any
    query: Any
    d_out: Any
    row_sums: Any
    """They come with the queries."""
    d_logits: Any
    has_d_logits: Any


@gluon.jit
def resident_backward(
    query, key, value, d_out, row_sums, sums, d_key, d_value, counter, plan,
    starts, stops, query_segments, key_segments, query_positions, key_positions, mask,
    P: gl.constexpr, T: gl.constexpr, R: gl.constexpr,
):  # fmt: skip
    """`sums` begin as zeros. Each key head has a result for every `T.members` heads."""
    HEADS: gl.constexpr = P.batch * P.queries.heads
    PARTS: gl.constexpr = P.group // T.members
    shared = _Shared(
        streams.queue(counter),
        streams.stream(key, P.keys, T.held, 2, P),
        streams.stream(value, P.values, T.held, 1, P),
        streams.stream(query, P.queries, ROWS, T.stages, P),
        streams.stream(d_out, P.outs, ROWS, T.stages, P),
        gl.allocate_shared_memory(gl.float32, [T.stages, 2 * ROWS], _unswizzled(1)),
        gl.allocate_shared_memory(query.dtype.element_ty, [2, T.held, ROWS], rings.swizzled(2)),
        rings.barriers(2, 2),
    )
    rows = tma.make_tensor_descriptor(
        row_sums,
        [2 * HEADS, P.queries.length],
        [P.queries.aligned_length, 1],
        [2, ROWS],
        _unswizzled(2),
    )
    results = (
        tma.make_tensor_descriptor(
            sums,
            [HEADS * P.warpgroup_tiles * 2 * _LINES, _LINE],
            [_LINE, 1],
            [_LINES, _LINE],
            _unswizzled(2),
        ),
        streams.tokens(d_key, P.keys, ROWS, P, PARTS),
        streams.tokens(d_value, P.values, ROWS, P, PARTS),
    )
    sight = starts, stops, query_segments, key_segments, query_positions, key_positions, mask
    upper, lower = streams.staging(d_key), streams.staging(d_key)
    hopper.fence_async_shared()
    gl.warp_specialize(
        [
            (_pull_back, (shared, results, upper, plan, sight, streams.UPPER, P, T, R)),
            (_pull_back, (shared, results, lower, plan, sight, streams.LOWER, P, T, R)),
            (_copy, (shared, rows, plan, P, T, R)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[232, 40],
    )


@triton.jit
def round_query_gradient(sums, lse, d_query, P: tl.constexpr):
    program = tl.program_id(0)
    column, first = program // P.warpgroup_tiles, program % P.warpgroup_tiles * ROWS
    batch, head, i = column // P.queries.heads, column % P.queries.heads, first + tl.arange(0, ROWS)
    x = tl.load(sums + program.to(tl.int64) * (ROWS * WIDTH) + tl.arange(0, ROWS * WIDTH))
    x = (x * P.scale).to(d_query.dtype.element_ty)
    x = x.reshape(2, 8, 4, 8, 4, 2, 2).permute(2, 5, 3, 0, 1, 4, 6).reshape(ROWS, WIDTH)
    is_blind = tl.load(lse + logits.in_lse(batch, head, i, P), i < P.queries.length) == HIDDEN
    tiles.write(d_query, tl.where(is_blind[:, None], 0.0, x), batch, head, first, P.queries)


@gluon.jit
def _in_order_of_threads(x):
    """So that each stores four neighbours at once. `round_query_gradient` undoes it."""
    return x.reshape(4, 2, 8, 8, 4, 2).permute(3, 0, 2, 4, 1, 5).reshape(_LINES, _LINE)


@gluon.constexpr_function
def _unswizzled(rank):
    return gl.NVMMASharedLayout(0, 32, rank=rank)


@gluon.jit
def _place(job, plan, P: gl.constexpr, T: gl.constexpr, R: gl.constexpr):
    batch, part, first = tiles.place(job, P.queries.heads // T.members, R, T)
    steps, route = tiles.route(plan, batch, part * T.members, first, R, T)
    return batch, part, first, steps * T.members, route


@gluon.jit
def _stop(place, step, T: gl.constexpr, R: gl.constexpr):
    """In an order in which other jobs find a tile while it is still in the L2 cache."""
    part, steps, route = place[1], place[3], place[4]
    if R.plan is not None and R.streamed.length >= _MANY_QUERIES_PER_KEY * R.held.length:
        # As over compressed keys, neighbours begin far apart but end together. So go backwards.
        member, tile = step % T.members, (steps - 1 - step) // T.members
    else:
        # Neighbours are a few tiles apart, and stay as few steps apart with a head at a time.
        steps_of_head = steps // T.members
        member = 0 if T.members == 1 else step // steps_of_head
        tile = step - member * steps_of_head
    first_query, is_partial = tiles.stop(route, tile, R, T)
    return part * T.members + member, first_query, is_partial


@gluon.jit
def _copy(shared, rows, plan, P: gl.constexpr, T: gl.constexpr, R: gl.constexpr):
    job, drawn, begun, done = gl.program_id(0), 0, 0, 0
    while job < T.jobs:
        place = _place(job, plan, P, T, R)
        batch, first, steps = place[0], place[2], place[3]
        for step in range(steps):
            head, first_query, _ = _stop(place, step, T, R)
            if step == 0:
                fetch(shared.key, begun, batch, head // P.group, first)
            is_full = fetch(shared.query, done, batch, head, first_query, 2 * ROWS * 4)
            at = 2 * (batch * P.queries.heads + head), first_query
            rings.load(rows, at, is_full, stage(shared.row_sums, done))
            fetch(shared.d_out, done, batch, head, first_query)
            if step == 0:  # Last, since it has to wait for the end of the job before.
                fetch(shared.value, begun, batch, head // P.group, first)
                begun += 1
            done += 1
        job, drawn = streams.draw(shared.queue, drawn), drawn + 1


@gluon.jit
def _pull_back(
    shared, results, staging, plan, sight,
    HALF: gl.constexpr, P: gl.constexpr, T: gl.constexpr, R: gl.constexpr,
):  # fmt: skip
    sums, d_keys, d_values = results
    job, drawn, begun, done = gl.program_id(0), 0, 0, 0
    if HALF:
        _end_turn(HALF)
    while job < T.jobs:
        place = _place(job, plan, P, T, R)
        batch, part, first, steps = place[0], place[1], place[2], place[3]
        d_k = gl.zeros([ROWS, WIDTH], gl.float32, in_registers(WIDTH))
        d_v = gl.zeros([ROWS, WIDTH], gl.float32, in_registers(WIDTH))
        if steps > 0:
            k = take(shared.key, begun)
            take(shared.value, begun)
            fixed = shared, sums, staging, sight, place, begun
            d_k, d_v, line = _step(fixed, d_k, d_v, None, 0, done, HALF, P, T, R)
            for step in range(1, steps):
                done += 1
                d_k, d_v, line = _step(fixed, d_k, d_v, line, step, done, HALF, P, T, R)
            release(shared.value, begun)
            d_q = hopper.warpgroup_mma_wait(0, (_begin_d_query(shared, k, done, HALF),))
            release(shared.key, begun)
            streams.refill(rings.as_block_of(sums, staging), _in_order_of_threads(d_q))
            hopper.fence_async_shared()
            rings.add_to(sums, (line, 0), rings.as_block_of(sums, staging))
            begun, done = begun + 1, done + 1
        streams.write(d_values, d_v, staging, batch, part, first + HALF * ROWS)
        streams.write(d_keys, d_k * P.scale, staging, batch, part, first + HALF * ROWS)
        job, drawn = streams.receive(shared.queue, drawn), drawn + 1
    tma.store_wait(0)


@gluon.jit
def _step(
    fixed, d_k, d_v, owed_line, step, done,
    HALF: gl.constexpr, P: gl.constexpr, T: gl.constexpr, R: gl.constexpr,
):  # fmt: skip
    """Its tiles have the keys as rows. It also gives the line of `sums` that the next one owes."""
    ACROSS: gl.constexpr = gl.SliceLayout(0, in_registers(ROWS))
    DOWN: gl.constexpr = gl.SliceLayout(1, in_registers(ROWS))
    shared, sums, staging, sight, place, begun = fixed
    batch, first = place[0], place[2] + HALF * ROWS
    head, first_query, is_partial = _stop(place, step, T, R)
    # Hoisted out of the loop, the tensor cores' addresses would take 48 registers.
    opaque_zero = done >> 30
    k = shared.key.buffers.index(begun % 2 + opaque_zero)
    v = shared.value.buffers.index(opaque_zero)

    q = take(shared.query, done)
    _await_turn(HALF)
    pairing = streams.begin_pairs(k.slice(HALF * ROWS, ROWS), q)
    d_o = take(shared.d_out, done)
    d_pairing = streams.begin_pairs(v.slice(HALF * ROWS, ROWS), d_o)
    _end_turn(HALF)
    products = hopper.warpgroup_mma_wait(1, (pairing,))
    i = first_query + gl.arange(0, ROWS, ACROSS)[None, :]
    j = first + gl.arange(0, ROWS, DOWN)[:, None]
    given = logits.Given(batch, head, *sight, None, None, None)
    x = logits.from_products(products, given, i, j, first, None, is_partial, P)[0]
    row_sums = stage(shared.row_sums, done)
    weights = logits.weigh(x, row_sums.slice(0, ROWS).load(ACROSS)[None, :], P)
    take(shared.d_out, done)  # A branch, or ptxas would put the wait before the exponentials.
    baseline = row_sums.slice(ROWS, ROWS).load(ACROSS)
    d_weights, weights = hopper.warpgroup_mma_wait(0, (d_pairing, weights))
    d_x = (weights * (d_weights - baseline[None, :])).to(q.dtype)
    factors = streams.as_factor(weights.to(q.dtype)), streams.as_factor(d_x)

    _await_turn(HALF)
    if owed_line is not None:
        d_querying = _begin_d_query(shared, k, done - 1, HALF)
    d_valuing = hopper.warpgroup_mma(factors[0], d_o, d_v, is_async=True)
    d_keying = hopper.warpgroup_mma(factors[1], q, d_k, is_async=True)
    _end_turn(HALF)
    if owed_line is not None:
        d_q = hopper.warpgroup_mma_wait(2, (d_querying,))
        streams.refill(rings.as_block_of(sums, staging), _in_order_of_threads(d_q))
    # The other warpgroup had read this stage before it signalled its last.
    stage(shared.d_logits, done).slice(HALF * ROWS, ROWS).store(d_x)
    hopper.fence_async_shared()
    mbarrier.arrive(stage(shared.has_d_logits, done))
    if owed_line is not None:
        rings.add_to(sums, (owed_line, 0), rings.as_block_of(sums, staging))
    finished = hopper.warpgroup_mma_wait(0, (d_keying, d_valuing, factors[0], factors[1]))
    release(shared.d_out, done)
    release(shared.query, done)
    tile = (batch * P.queries.heads + head) * P.warpgroup_tiles + first_query // ROWS
    return finished[0], finished[1], (2 * tile + HALF) * _LINES


@gluon.jit
def _begin_d_query(shared, k, turn, HALF: gl.constexpr):
    rings.wait(shared.has_d_logits, turn)
    d_x, channels = stage(shared.d_logits, turn).permute((1, 0)), k.slice(HALF * ROWS, ROWS, 1)
    unused = gl.zeros([ROWS, ROWS], gl.float32, in_registers(ROWS))
    return hopper.warpgroup_mma(d_x, channels, unused, use_acc=False, is_async=True)


@gluon.jit
def _await_turn(HALF: gl.constexpr):
    """The warpgroups begin their products in turn, so one multiplies while the other does not."""
    _run("bar.sync 9, 256;" if HALF else "bar.sync 8, 256;")


@gluon.jit
def _end_turn(HALF: gl.constexpr):
    _run("bar.arrive 8, 256;" if HALF else "bar.arrive 9, 256;")


@gluon.jit
def _run(INSTRUCTION: gl.constexpr):
    gl.inline_asm_elementwise(INSTRUCTION, "=r", [], gl.int32, False, 1)
