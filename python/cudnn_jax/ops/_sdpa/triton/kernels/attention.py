"""Attention's Triton kernels. Each result is written by one program, so its bits are fixed.

A loop is guarded by `if steps > 0`, or ptxas may wait for each tensor-core instruction in it.
"""

import triton
import triton.language as tl

from cudnn_jax.ops._sdpa.triton.kernels import logits, scores, tiles

_INFINITY = tl.constexpr(float("inf"))


@triton.jit
def forward(
    query, key, value, transposed_value, out, lse, peaks, plan,
    starts, stops, query_segments, key_segments, query_positions, key_positions,
    mask, bias, terms, seeds,
    P: tl.constexpr, T: tl.constexpr, R: tl.constexpr,
):  # fmt: skip
    batch, head, first = tiles.place(tl.program_id(0), P.queries.heads, R, T)
    given = logits.Given(
        batch, head, starts, stops, query_segments, key_segments, query_positions, key_positions,
        mask, bias, terms, seeds,
    )  # fmt: skip
    steps, route = tiles.route(plan, batch, head, first, R, T)
    i = first + tl.arange(0, T.held)
    interval = logits.first_interval(given, i[:, None], P)
    q = tiles.read(query, batch, head, first, P.queries, T.held)
    keys = tiles.stream(key, batch, P.keys, T)
    if transposed_value is None:
        values = tiles.stream(value, batch, P.values, T)
    else:
        values = tiles.stream_transposed(transposed_value, batch, P.values, T)

    peak = tl.full([T.held], -_INFINITY, tl.float32)
    total = tl.zeros([T.held], tl.float32)
    mixed = tl.zeros([T.held, P.values.width], tl.float32)
    if steps > 0:
        for step in tl.range(steps, num_stages=T.stages):
            first_key, is_partial = tiles.stop(route, step, R, T)
            j = first_key + tl.arange(0, T.streamed)[None, :]
            products = tiles.pair(q, tiles.take(keys, head // P.group, first_key, P.keys, T), P)
            x, _ = logits.from_products(
                products, given, i[:, None], j, first_key, interval, is_partial, P
            )
            weights, decay, peak, total = logits.fold(x, peak, total, P)
            if transposed_value is None:
                v = tiles.take(values, head // P.group, first_key, P.values, T)
            else:
                v = tiles.take_transposed(values, head // P.group, first_key, P.values, T)
            weights = logits.dropped(weights, given, i[:, None], j, P)
            mixed = tiles.mix(weights, v, mixed * decay[:, None], P)

    if out is not None:
        tiles.write(out, logits.normalized(mixed, total), batch, head, first, P.outs)
    logits.write_statistics(lse, peaks, peak, total, batch, head, i, P)


@triton.jit
def query_gradient(
    query, key, transposed_key, value, out, lse, d_out, d_lse, d_query, d_terms, row_sums, plan,
    starts, stops, query_segments, key_segments, query_positions, key_positions,
    mask, bias, terms, seeds,
    P: tl.constexpr, T: tl.constexpr, R: tl.constexpr, COPIES: tl.constexpr,
):  # fmt: skip
    """Also writes the `row_sums` that the other gradients read, and adds to `d_terms`."""
    batch, head, first = tiles.place(tl.program_id(0), P.queries.heads, R, T)
    given = logits.Given(
        batch, head, starts, stops, query_segments, key_segments, query_positions, key_positions,
        mask, bias, terms, seeds,
    )  # fmt: skip
    steps, route = tiles.route(plan, batch, head, first, R, T)
    i = first + tl.arange(0, T.held)
    at, is_real = logits.in_lse(batch, head, i, P), i < P.queries.length
    shift = tl.load(lse + at, is_real, -_INFINITY) * (1 / P.shift_unit)
    interval = logits.first_interval(given, i[:, None], P)
    q = tiles.read(query, batch, head, first, P.queries, T.held)
    d_o = tiles.read(d_out, batch, head, first, P.outs, T.held)
    o = tiles.read(out, batch, head, first, P.outs, T.held)
    baseline = tl.sum(o.to(tl.float32) * d_o.to(tl.float32), 1)
    if d_lse is not None:
        baseline -= tl.load(d_lse + at, is_real, 0.0)
    is_blind = shift == -_INFINITY
    shift = tl.where(is_blind, _INFINITY, shift)
    baseline = tl.where(is_blind, 0.0, baseline)
    if row_sums is not None:
        sums = _in_row_sums(row_sums, batch, head, i, P)
        tl.store(sums, shift, is_real)
        tl.store(sums + P.queries.aligned_length, baseline, is_real)

    if d_query is not None or d_terms is not None:
        keys, values = tiles.stream(key, batch, P.keys, T), tiles.stream(value, batch, P.values, T)
        if transposed_key is not None:
            key_columns = tiles.stream_transposed(transposed_key, batch, P.keys, T)
        d_q = tl.zeros([T.held, P.queries.width], tl.float32)
        if steps > 0:
            for step in tl.range(steps, num_stages=T.stages):
                first_key, is_partial = tiles.stop(route, step, R, T)
                j = first_key + tl.arange(0, T.streamed)[None, :]
                k = tiles.take(keys, head // P.group, first_key, P.keys, T)
                v = tiles.take(values, head // P.group, first_key, P.values, T)
                x, registers = logits.from_products(
                    tiles.pair(q, k, P), given, i[:, None], j, first_key, interval, is_partial, P
                )
                d_weights = tiles.pair(d_o, v, P)
                _, d_x = logits.gradients(
                    x, d_weights, shift[:, None], baseline[:, None], given, i[:, None], j, P
                )
                if transposed_key is not None:
                    k = tiles.take_transposed(key_columns, head // P.group, first_key, P.keys, T)
                d_q = tiles.mix(logits.to_scores(d_x, registers, P), k, d_q, P)
                if d_terms is not None:
                    own = d_terms + tl.program_id(0) % COPIES * P.score.words
                    scores.add_term_gradients(own, d_x, registers, P.score)
        if d_query is not None:
            d_q = tl.where(is_blind[:, None], 0.0, d_q * P.scale)
            tiles.write(d_query, d_q, batch, head, first, P.queries)


@triton.jit
def key_gradients(
    query, transposed_query, key, value, d_out, transposed_d_out, row_sums, d_key, d_value, plan,
    starts, stops, query_segments, key_segments, query_positions, key_positions,
    mask, bias, terms, seeds,
    P: tl.constexpr, T: tl.constexpr, R: tl.constexpr,
):  # fmt: skip
    """Its tiles have the keys as rows. Each key head has a result for every `T.members` heads."""
    batch, part, first = tiles.place(tl.program_id(0), P.queries.heads // T.members, R, T)
    PARTS: tl.constexpr = P.group // T.members
    j = first + tl.arange(0, T.held)[:, None]
    k = tiles.read(key, batch, part // PARTS, first, P.keys, T.held)
    v = tiles.read(value, batch, part // PARTS, first, P.values, T.held)
    queries, d_outs = (
        tiles.stream(query, batch, P.queries, T),
        tiles.stream(d_out, batch, P.outs, T),
    )
    if transposed_query is not None:
        query_columns = tiles.stream_transposed(transposed_query, batch, P.queries, T)
        d_out_columns = tiles.stream_transposed(transposed_d_out, batch, P.outs, T)

    d_k = tl.zeros([T.held, P.keys.width], tl.float32)
    d_v = tl.zeros([T.held, P.values.width], tl.float32)
    for member in range(T.members):
        head = part * T.members + member
        given = logits.Given(
            batch, head, starts, stops, query_segments, key_segments,
            query_positions, key_positions, mask, bias, terms, seeds,
        )  # fmt: skip
        steps, route = tiles.route(plan, batch, head, first, R, T)
        if steps > 0:
            for step in tl.range(steps, num_stages=T.stages):
                first_query, is_partial = tiles.stop(route, step, R, T)
                i = first_query + tl.arange(0, T.streamed)
                shift, baseline = _read_row_sums(row_sums, batch, head, i, P)
                q = tiles.take(queries, head, first_query, P.queries, T)
                d_o = tiles.take(d_outs, head, first_query, P.outs, T)
                x, registers = logits.from_products(
                    tiles.pair(k, q, P), given, i[None, :], j, first, None, is_partial, P
                )
                d_weights = tiles.pair(v, d_o, P)
                weights, d_x = logits.gradients(
                    x, d_weights, shift[None, :], baseline[None, :], given, i[None, :], j, P
                )
                if transposed_query is not None:
                    q = tiles.take_transposed(query_columns, head, first_query, P.queries, T)
                    d_o = tiles.take_transposed(d_out_columns, head, first_query, P.outs, T)
                d_v = tiles.mix(weights, d_o, d_v, P)
                d_k = tiles.mix(logits.to_scores(d_x, registers, P), q, d_k, P)
    if d_key is not None:
        tiles.write(d_key, d_k * P.scale, batch, part, first, P.keys, PARTS)
    if d_value is not None:
        tiles.write(d_value, d_v, batch, part, first, P.values, PARTS)


@triton.jit
def bias_gradient(
    query, key, value, d_out, row_sums, d_bias,
    starts, stops, query_segments, key_segments, query_positions, key_positions,
    mask, bias, terms, seeds,
    P: tl.constexpr, T: tl.constexpr,
):  # fmt: skip
    """A program sums one tile over `T.members` of the sequences and heads that share it.

    `d_bias` is `[batch, heads, parts, rows, columns]`. Where the bias has one row or column for
    all, it has one for each tile.
    """
    ROWS: tl.constexpr = (P.queries.length + T.held - 1) // T.held
    COLUMNS: tl.constexpr = (P.keys.length + T.streamed - 1) // T.streamed
    PARTS: tl.constexpr = P.bias.batch_run * P.bias.head_run // T.members
    HEADS: tl.constexpr = P.queries.heads // P.bias.head_run
    program = tl.program_id(0)
    row, column, plane = program // COLUMNS % ROWS, program % COLUMNS, program // (ROWS * COLUMNS)
    i = row * T.held + tl.arange(0, T.held)
    first_key = column * T.streamed
    j = first_key + tl.arange(0, T.streamed)[None, :]

    total = tl.zeros([T.held, T.streamed], tl.float32)
    for step in tl.range(T.members, num_stages=T.stages):
        member = plane % PARTS * T.members + step
        batch = plane // PARTS // HEADS * P.bias.batch_run + member // P.bias.head_run
        head = plane // PARTS % HEADS * P.bias.head_run + member % P.bias.head_run
        given = logits.Given(
            batch, head, starts, stops, query_segments, key_segments,
            query_positions, key_positions, mask, bias, terms, seeds,
        )  # fmt: skip
        shift, baseline = _read_row_sums(row_sums, batch, head, i, P)
        q = tiles.read(query, batch, head, row * T.held, P.queries, T.held)
        d_o = tiles.read(d_out, batch, head, row * T.held, P.outs, T.held)
        k = tiles.read(key, batch, head // P.group, first_key, P.keys, T.streamed)
        v = tiles.read(value, batch, head // P.group, first_key, P.values, T.streamed)
        x, _ = logits.from_products(
            tiles.pair(q, k, P), given, i[:, None], j, first_key, None, True, P
        )
        d_weights = tiles.pair(d_o, v, P)
        total += logits.gradients(
            x, d_weights, shift[:, None], baseline[:, None], given, i[:, None], j, P
        )[1]

    i = i[:, None]
    HEIGHT: tl.constexpr = P.queries.length if P.bias.row_stride else ROWS
    WIDTH: tl.constexpr = P.keys.length if P.bias.column_stride else COLUMNS
    total = tl.where((i < P.queries.length) & (j < P.keys.length), total, 0.0)
    if P.bias.row_stride == 0:
        total, i = tl.sum(total, 0, keep_dims=True), tl.full([1, 1], row, tl.int32)
    if P.bias.column_stride == 0:
        total, j = tl.sum(total, 1, keep_dims=True), tl.full([1, 1], column, tl.int32)
    at = (plane.to(tl.int64) * HEIGHT + i) * WIDTH + j
    tl.store(d_bias + at, total.to(d_bias.dtype.element_ty), (i < HEIGHT) & (j < WIDTH))


@triton.jit
def _in_row_sums(row_sums, batch, head, i, P: tl.constexpr):
    """It is `[batch, heads, 2, aligned length]`: the log-sum-exp as a shift, and the baseline."""
    return (
        row_sums
        + (batch.to(tl.int64) * P.queries.heads + head) * (2 * P.queries.aligned_length)
        + i
    )


@triton.jit
def _read_row_sums(row_sums, batch, head, i, P: tl.constexpr):
    at = _in_row_sums(row_sums, batch, head, i, P)
    if P.queries.length % P.query_block == 0:
        return tl.load(at), tl.load(at + P.queries.aligned_length)
    else:
        is_real = i < P.queries.length
        return tl.load(at, is_real, _INFINITY), tl.load(at + P.queries.aligned_length, is_real, 0.0)
