"""From softcap, ALiBi and `score_mod` to a `Score`, and their arrays to one buffer of words."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cudnn_jax._primitive.declaration import Arrays
from cudnn_jax._runtime.step import Unsupported
from cudnn_jax.graph._program import Program
from cudnn_jax.ops._lines.registers import INT, Registers, carrier
from cudnn_jax.ops._lines.translation import Translator, View
from cudnn_jax.ops._sdpa import scores
from cudnn_jax.ops._sdpa.options import Options
from cudnn_jax.ops._sdpa.triton.problem import Score

_SCORE, _QUERY, _KEY, _BATCH, _HEAD = range(len(Score.INPUTS))


def pack(terms: Arrays) -> jax.Array:
    words = (
        x.astype(jnp.float32).view(jnp.int32) if _is_float(x) else x.astype(jnp.int32)
        for x in terms.values()
    )
    return jnp.concatenate([x.ravel() for x in words])


def unpack(words: jax.Array, terms: Arrays) -> Arrays:
    parts = jnp.split(words, _offsets(terms)[1:-1])
    return {
        name: part.reshape(x.shape) for (name, x), part in zip(terms.items(), parts, strict=True)
    }


def translate(
    arrays: Arrays, options: Options, learnt: Sequence[str], is_backward: bool
) -> Score | None:
    """`learnt` names the terms that need a gradient. Raises `Unsupported`."""
    if options.softcap is None and not scores.uses_positions(arrays, options):
        return None
    try:
        return _translate(arrays, options, learnt, is_backward)
    except Unsupported as reason:
        raise Unsupported(f"score_mod is beyond its kernel: {reason}") from None


def _translate(arrays: Arrays, options: Options, learnt: Sequence[str], is_backward: bool) -> Score:
    terms = scores.operands(arrays, options)

    def modify(score: Any, query: Any, key: Any, *values: Any) -> jax.Array:
        return scores.modify(score, query, key, dict(zip(terms, values, strict=True)), options)

    def change(*arguments: Any) -> jax.Array:
        given = dict(zip(terms, arguments[3:], strict=False))

        def of_learnt(*moving: Any) -> jax.Array:
            values = given | dict(zip(learnt, moving, strict=True))
            return modify(*arguments[:3], *values.values())

        return jax.jvp(of_learnt, tuple(given[n] for n in learnt), arguments[3 + len(terms) :])[1]

    registers = Registers(len(Score.INPUTS))
    batch, _, heads, _ = arrays["query"].shape
    views = _views(registers, terms, batch, heads)
    types = {name: jax.ShapeDtypeStruct(x.shape[2:], x.dtype) for name, x in terms.items()}
    examples = [jax.ShapeDtypeStruct((), dtype) for dtype in ("float32", "int32", "int32")]
    examples += types.values()
    inputs = [*map(np.array, (_SCORE, _QUERY, _KEY)), *views.values()]

    def run(program: Program, *tangents: View) -> int:
        return Translator(registers).run(program, [*inputs, *tangents])

    value = run(Program.trace(modify, *examples))
    slope = run(Program.trace(jax.grad(modify), *examples)) if is_backward else value

    # The change is linear in the tangents, so a 1 at one address and 0 elsewhere is a derivative.
    addresses: dict[int, None] = {}

    def derivative(by: int | None) -> int:
        def unit(address: int) -> int:
            addresses[address] = None
            return registers.constant(float(address == by), "float32")

        return run(linear, *(dataclasses.replace(views[name], read=unit) for name in learnt))

    if learnt:
        linear = Program.trace(change, *examples, *(types[name] for name in learnt))
        derivative(None)
    derivatives = tuple(map(derivative, list(addresses)))
    lines, new = registers.finish(value, slope, *addresses, *derivatives)
    places, slopes = (tuple(new[x] for x in old) for old in (addresses, derivatives))
    words, hides = _offsets(terms)[-1], bool(options.score_mod)
    return Score(lines, new[value], new[slope], places, slopes, words, hides)


def _is_float(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def _offsets(terms: Arrays) -> list[int]:
    return list(itertools.accumulate((x.size for x in terms.values()), initial=0))


def _views(registers: Registers, terms: Arrays, batch: int, heads: int) -> dict[str, View]:
    offsets, views = _offsets(terms), {}
    if offsets[-1] >= 2**31:
        raise Unsupported("it reads arrays of fewer than 2**31 numbers in all")
    for (name, x), offset in zip(terms.items(), offsets, strict=False):
        if carrier(x.dtype.name) and x.dtype.itemsize > 4:
            raise Unsupported(f"it reads no arrays of {x.dtype}")
        strides = [math.prod(x.shape[axis + 1 :]) for axis in range(x.ndim)]
        address = registers.constant(offset, INT)
        axes = zip((_BATCH, _HEAD), (batch, heads), x.shape, strides, strict=False)
        for index, full, size, stride in axes:
            if size > 1:
                index = registers.apply("div", INT, index, registers.constant(full // size, INT))
                address = registers.offset(address, index, stride)
        read = functools.partial(registers.read, dtype=x.dtype.name)
        views[name] = View(address, x.shape[2:], tuple(strides[2:]), read)
    return views
