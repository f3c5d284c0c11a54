"""Softcap, ALiBi and `score_mod` as cuDNN's score modifier, with the masks that it displaces."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from cudnn_jax._primitive.declaration import Arrays
from cudnn_jax._runtime.pointwise import Operand, Value, Writer
from cudnn_jax._runtime.step import Tensor, Unsupported
from cudnn_jax.graph._program import Program
from cudnn_jax.graph._translation import Translator
from cudnn_jax.ops._sdpa import scores, steps
from cudnn_jax.ops._sdpa.options import Options, hides

_SCORE, _D_SCORE = Value("score", "float32"), Value("d_score", "float32")
_QUERIES, _KEYS = Value("seq_len_q", "int32"), Value("seq_len_kv", "int32")
_ROW, _COLUMN = 2, 3


def is_needed(arrays: Arrays, options: Options) -> bool:
    # cuDNN's own bottom-right mask goes with neither a bias nor dropout.
    is_excluded = options.bottom_right and not arrays.keys().isdisjoint({"bias", "mask", "seeds"})
    return is_excluded or options.softcap is not None or scores.uses_positions(arrays, options)


def attach(
    problem: steps.Problem, buffers: Arrays, arrays: Arrays, options: Options, *, is_backward: bool
) -> tuple[steps.Problem, Arrays]:
    """The problem with its modifier, and the buffers with those that this reads."""
    if not is_needed(arrays, options):
        return problem, buffers
    given = scores.operands(arrays, options)
    loaded: Arrays = {}

    def load(name: str, x: jax.Array) -> Value:
        loaded[name] = _as_buffer(x, problem.sequences)
        return Value(name, loaded[name].dtype.name)

    def position(axis: int, origin: int) -> Value:
        index = _index(writer, _SCORE, axis)
        if axis == _ROW and problem.bottom_right:  # Outside a mask, cuDNN misreads the lengths.
            surplus = buffers[_KEYS.name] - buffers[_QUERIES.name]
            index = apply("add", index, load("surplus", surplus[..., 0, 0]))
        return apply("add", index, origin) if origin else index

    def modify(score: jax.Array, query: jax.Array, key: jax.Array, *values: jax.Array) -> jax.Array:
        return scores.modify(score, query, key, dict(zip(given, values, strict=True)), options)

    def logit(score: jax.Array, *others: jax.Array) -> jax.Array:
        x = modify(score, *others)
        # The product keeps a NaN score, which cuDNN's max and min would drop.
        return jnp.where(hides(x), -jnp.inf, x) + score * 0 if options.score_mod else x

    def slope(score: jax.Array, *others: jax.Array) -> jax.Array:
        return jax.grad(modify)(score, *others)

    writer = _Writer(loaded)
    apply = functools.partial(writer.apply, dtype="int32")
    translator = Translator(
        writer,
        lambda x: x.name not in given,
        lambda: apply("mul", _index(writer, _SCORE, _COLUMN), 0),
    )
    inputs: list[Callable[[], Operand]] = [
        lambda: _SCORE,
        functools.cache(lambda: position(_ROW, options.origin[0])),
        functools.cache(lambda: position(_COLUMN, options.origin[1])),
        *(functools.partial(load, name, x) for name, x in given.items()),
    ]
    examples = [jax.ShapeDtypeStruct((), dtype) for dtype in ("float32", "int32", "int32")]
    examples += [jax.ShapeDtypeStruct(x.shape[2:], x.dtype) for x in given.values()]
    try:
        (result,) = translator.translate(Program.trace(logit, *examples), inputs)
        masked = _masked(writer, translator.as_float(result), problem)
        bodies = [writer.finish("score", _SCORE, masked)]
        if is_backward:
            (factor,) = translator.translate(Program.trace(slope, *examples), inputs)
            if factor != 1:
                may_overflow = options.score_mod is not None and isinstance(factor, Value)
                product = Program.trace(
                    _guarded_product if may_overflow else jnp.multiply, *examples[:1] * 2
                )
                (d_score,) = translator.translate(product, [lambda: _D_SCORE, lambda: factor])
                bodies.append(writer.finish("d_score", _D_SCORE, translator.as_float(d_score)))
    except Unsupported as reason:
        raise Unsupported(f"score_mod is beyond cuDNN: {reason}") from None
    operands = tuple(_tensor(name, x, problem) for name, x in loaded.items())
    modifier = steps.Modifier(tuple(bodies), operands)
    return dataclasses.replace(problem, modifier=modifier), buffers | loaded


class _Writer(Writer):
    """cuDNN 9.29 takes a sum with a number of each sequence for a bias, and refuses its strides."""

    def __init__(self, loaded: Arrays) -> None:
        super().__init__("node")
        self._loaded = loaded

    def apply(self, kind: str, *operands: Operand, **others: Any) -> Value:
        write: Callable[..., Value] = functools.partial(super().apply, **others)
        x = operands[-1]
        if kind == "add" and isinstance(x, Value) and len(self._loaded.get(x.name, ())) > 1:
            return write("neg", write("sub", write("neg", operands[0]), x))
        return write(kind, *operands)


def _guarded_product(d_logit: jax.Array, factor: jax.Array) -> jax.Array:
    """Where a key is hidden the derivative may be anything, and 0 * inf is NaN."""
    return jnp.where(d_logit == 0, 0.0, d_logit * factor)


def _as_buffer(x: jax.Array, sequences: int) -> jax.Array:
    if math.prod(x.shape[2:]) != 1:
        raise Unsupported("it cannot read an array at a query's or a key's position")
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        raise Unsupported("it cannot draw from a key at each position")
    if len(x) > 1:
        x = jnp.repeat(x, sequences // len(x), 0)
    dtype = jnp.int32 if jnp.issubdtype(x.dtype, jnp.integer) else jnp.float32
    return x.astype(dtype).reshape(*x.shape[:2], 1, 1)


def _tensor(name: str, x: jax.Array, problem: steps.Problem) -> Tensor:
    tensor = Tensor.view(name, x.dtype.name, x.shape)
    if len(x) == 1:
        return tensor
    # cuDNN accepts a number for each sequence, but reads it rightly only in the logits' own shape.
    _, heads, queries, _ = problem.per_query("q", problem.query_shape).dims
    return tensor.repeated(1, heads).repeated(2, queries).repeated(3, problem.key_shape[1])


def _index(writer: Writer, like: Value, axis: int) -> Value:
    return writer.apply("index", like, dtype="int32", axis=axis)


def _masked(writer: Writer, x: Value, problem: steps.Problem) -> Value:
    """cuDNN skips hidden tiles only if the masks have exactly the form of its own."""
    test = functools.partial(writer.apply, dtype="bool")
    count = functools.partial(writer.apply, dtype="int32")
    if problem.has_length_operands or problem.fixed_lengths:
        rows = test("lt", _index(writer, x, _ROW), _QUERIES)
        columns = test("lt", _index(writer, x, _COLUMN), _KEYS)
        x = writer.apply("select", x, -math.inf, test("and", rows, columns))
    if problem.keys_after is not None:
        last = _index(writer, x, _ROW)
        if problem.bottom_right:
            last = count("sub", count("add", last, _KEYS), _QUERIES)
        if problem.keys_after:
            last = count("add", last, problem.keys_after)
        x = writer.apply("select", x, -math.inf, test("ge", last, _index(writer, x, _COLUMN)))
    if problem.keys_before is not None:
        end = count("add", _index(writer, x, _COLUMN), problem.keys_before + 1)
        if problem.bottom_right:
            end = count("add", count("sub", end, _KEYS), _QUERIES)
        x = writer.apply("select", x, -math.inf, test("gt", end, _index(writer, x, _ROW)))
    return x
