"""Buffers come as bytes, and lines say what they hold."""

import triton
import triton.language as tl

from cudnn_jax.ops._lines.kernels import evaluate


@triton.jit
def spread(x0, x1, x2, x3, x4, x5, x6, x7, x8, x9, y0, y1, y2, y3, P: tl.constexpr):
    """For each index, it does the `stores`: one into each result."""
    index = tl.program_id(0).to(getattr(tl, P.index_type)) * P.block + tl.arange(0, P.block)
    registers = evaluate((index % P.size,), (x0, x1, x2, x3, x4, x5, x6, x7, x8, x9), P)
    results = y0, y1, y2, y3
    for number in tl.static_range(P.store_count):
        _store(results[number], registers, index < P.size, P.stores[number])


@triton.jit
def _store(y, registers, exists, STORE: tl.constexpr):
    DTYPE: tl.constexpr = getattr(tl, STORE.dtype)
    at, exists = tl.broadcast(registers[STORE.address], exists & registers[STORE.condition])
    if STORE.dtype == "float8e5":  # It is the upper half of a float16. A conversion loses infinity.
        bits = registers[STORE.element].to(tl.float16).to(tl.int16, bitcast=True)
        tl.store(y + at, (bits >> 8).to(tl.int8), exists)
    else:
        at, element = y.to(tl.pointer_type(DTYPE)) + at, registers[STORE.element].to(DTYPE)
        if STORE.kind == "set":
            tl.store(at, element, exists)
        else:
            element = tl.broadcast_to(element, at.shape)
            getattr(tl, "atomic_" + STORE.kind)(at, element, exists, sem="relaxed")


@triton.jit
def reduce(x0, x1, x2, x3, x4, x5, x6, x7, x8, x9, y0, P: tl.constexpr):
    """Gives `[parts, size]`. Each part is over its own `share` of the `terms`."""
    INDEX: tl.constexpr = getattr(tl, P.index_type)
    program, part = tl.program_id(0).to(INDEX), tl.program_id(1).to(INDEX)
    index = program * P.block + tl.arange(0, P.block)[:, None]
    neutral = tl.full([P.block, P.term_block], P.neutral, getattr(tl, P.carrier))
    total = neutral
    for start in range(0, P.share, P.term_block):
        term = part * P.share + start + tl.arange(0, P.term_block)[None, :]
        inputs = index % P.size, term % P.terms
        registers = evaluate(inputs, (x0, x1, x2, x3, x4, x5, x6, x7, x8, x9), P)
        x = tl.where(term < P.terms, registers[P.element].to(neutral.dtype), neutral)
        if P.kind == "add":
            total += x
        elif P.kind == "max":
            total = tl.maximum(total, x, propagate_nan=tl.PropagateNan.ALL)
        else:
            total = tl.minimum(total, x, propagate_nan=tl.PropagateNan.ALL)
    if P.kind == "add":
        found = tl.sum(total, 1, keep_dims=True)
    else:
        found = (
            tl.max(total, 1, keep_dims=True)
            if P.kind == "max"
            else tl.min(total, 1, keep_dims=True)
        )
        if P.carrier == "float32":
            found += tl.sum(tl.where(total == total, 0.0, total), 1, keep_dims=True)  # Keeps NaN.
    DTYPE: tl.constexpr = getattr(tl, P.dtype)
    at = y0.to(tl.pointer_type(DTYPE)) + part * P.size + index
    tl.store(at, found.to(DTYPE), index < P.size)


@triton.jit
def add_runs(x0, x1, y0, P: tl.constexpr):
    """Takes sorted indices and their terms. The first of equal indices adds all of theirs."""
    DTYPE: tl.constexpr = getattr(tl, P.dtype)
    targets, terms = x0.to(tl.pointer_type(tl.int64)), x1.to(tl.pointer_type(DTYPE))
    place = tl.program_id(0) * P.block + tl.arange(0, P.block)
    target = tl.load(targets + place, place < P.size, -1)
    before = tl.load(targets + place - 1, (place > 0) & (place < P.size), -1)
    is_first = (target >= 0) & (target != before)
    at, goes_on = y0.to(tl.pointer_type(DTYPE)) + target, is_first
    total = tl.load(at, is_first, 0.0).to(tl.float32)
    while tl.max(goes_on.to(tl.int32)) > 0:
        total += tl.load(terms + place, goes_on, 0.0).to(tl.float32)
        place += 1
        goes_on &= tl.load(targets + place, goes_on & (place < P.size), -1) == target
    tl.store(at, total.to(DTYPE), is_first)


@triton.jit
def merge_runs(x0, x1, y0, y1, P: tl.constexpr):
    """Takes keys and their places, in sorted runs, and makes the runs `ways` times as long.

    A key finds its rank by a search in each of the runs. Equal keys keep their order.
    """
    KEYS: tl.constexpr = tl.pointer_type(getattr(tl, P.dtype))
    WORDS: tl.constexpr = tl.pointer_type(tl.int32)
    index = tl.program_id(0) * P.block + tl.arange(0, P.block)
    exists, column = index < P.size, index % P.length
    keys, first = x0.to(KEYS) + (index - column), column & -(P.run * P.ways)
    key, rank = tl.load(keys + column, exists), first
    for way in range(P.ways):
        begin, count = first + way * P.run, tl.zeros_like(index)
        for level in range(P.levels):
            step = P.run >> level
            probe = begin + count + step - 1
            is_there = exists & (count + step <= P.run) & (probe < P.length)
            other = tl.load(keys + probe, is_there)
            is_before = is_there & ((other < key) | ((other == key) & (probe < column)))
            count += tl.where(is_before, step, 0)
        rank += count
    place = column if x1 is None else tl.load(x1.to(WORDS) + index, exists)
    tl.store(y0.to(KEYS) + (index - column) + rank, key, exists)
    tl.store(y1.to(WORDS) + (index - column) + rank, place, exists)
