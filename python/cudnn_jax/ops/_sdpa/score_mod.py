"""A user's score function, as static programs and the arrays that they read."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from cudnn_jax._primitive.declaration import Arrays
from cudnn_jax._primitive.manual_axes import vary_together
from cudnn_jax.graph._hoisting import hoist
from cudnn_jax.graph._program import Program


@dataclasses.dataclass(frozen=True)
class ScoreMod:
    """Each program takes one score, a query's position, a key's position and the terms.

    The terms are all that depends only on the batch, the head and closed-over arrays. They are
    computed beforehand, as `[batch, heads, ...]` operands, so they are right on every shard.
    """

    terms: tuple[str, ...]
    value: Program
    slope: Program
    """The derivative by the score."""
    tangent: Program
    """The change that tangents of the floating-point terms make. It takes those last."""

    def __call__(self, *arguments: jax.Array) -> jax.Array:
        return _evaluate(self, *arguments)

    def on_logits(self, *arguments: jax.Array) -> jax.Array:
        """The first three broadcast to `[batch, heads, queries, keys]`."""
        depths = [4, 4, 4] + [2] * len(self.terms)
        return _mapped(self, depths, *arguments)


def trace(function: Any, dtype: Any, batch: int, heads: int) -> tuple[ScoreMod, Arrays]:
    if not callable(function):
        raise TypeError(f"score_mod must be a function, got {type(function).__name__}")

    def checked(score: Any, query_index: Any, key_index: Any, batch: Any, head: Any) -> jax.Array:
        result = function(score, batch, head, query_index, key_index)
        if not isinstance(result, jax.Array | np.ndarray | np.generic | float | int) or jnp.shape(
            result
        ):
            raise TypeError(f"score_mod must return one number for one score, got {result!r}")
        if not jnp.issubdtype(jnp.result_type(result), jnp.floating):
            raise TypeError(
                f"score_mod must return a float, got {jnp.result_type(result)}. "
                "To hide keys, return jnp.where(visible, score, -jnp.inf)."
            )
        return jnp.asarray(result, dtype)

    index = jnp.zeros((), jnp.int32)
    point = (jnp.zeros((), dtype), index, index)
    split = hoist(checked, point, (index, index))
    terms = _for_each_head(split.hoisted, split.dependencies, batch, heads)
    examples = split.hoisted(index, index)
    floating = [i for i, x in enumerate(examples, len(point)) if _is_floating(x)]

    def value(*arguments: jax.Array) -> jax.Array:
        return split.rest(*arguments)[0]

    def slope(score: jax.Array, *others: jax.Array) -> jax.Array:
        return jax.jvp(lambda x: value(x, *others), (score,), (jnp.ones_like(score),))[1]

    def tangent(*arguments: jax.Array) -> jax.Array:
        primals, tangents = (
            arguments[: len(point) + len(terms)],
            arguments[len(point) + len(terms) :],
        )

        def of_terms(*moving: jax.Array) -> jax.Array:
            return value(
                *(dict(enumerate(primals)) | dict(zip(floating, moving, strict=True))).values()
            )

        return jax.jvp(of_terms, tuple(primals[i] for i in floating), tangents)[1]

    arguments = (*point, *examples)
    names = tuple(f"term{i}" for i in range(len(terms)))
    program = Program.trace(value, *arguments)
    if any(each.primitive.name == "custom_vjp_call" for each in program.instructions):
        raise TypeError("score_mod must not call a jax.custom_vjp function; use jax.custom_jvp")
    score_mod = ScoreMod(
        names,
        program,
        Program.trace(slope, *arguments),
        Program.trace(tangent, *arguments, *(arguments[i] for i in floating)),
    )
    return score_mod, dict(zip(names, terms, strict=True))


def _for_each_head(
    function: Callable[..., list[Any]], dependencies: Sequence[frozenset[int]], *sizes: int
) -> list[jax.Array]:
    """`function(batch, head)` as `[batch, heads, ...]` arrays, of size 1 where they do not vary."""
    for place in (1, 0):
        in_axes = tuple(0 if place == other else None for other in (0, 1))
        out_axes = [0 if place in each else None for each in dependencies]
        function = jax.vmap(function, in_axes, out_axes)
    terms = function(*(jnp.arange(size, dtype=jnp.int32) for size in sizes))
    return [
        jnp.expand_dims(term, sorted({0, 1} - each))
        for term, each in zip(terms, dependencies, strict=True)
    ]


def _is_floating(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _evaluate(score_mod: ScoreMod, *arguments: jax.Array) -> jax.Array:
    # Under vmap the result must be mapped as the score is, even if it ignores the score.
    return jnp.where(True, _run(score_mod.value, *arguments), arguments[0])


def _run(program: Program, *arguments: jax.Array) -> jax.Array:
    return vary_together([jnp.asarray(*program(*arguments)), *arguments])[0]


def _evaluate_jvp(score_mod: ScoreMod, primals: Any, tangents: Any) -> tuple[Any, Any]:
    """From the traced derivatives, which keep the custom rules of whatever the function calls."""
    d_score, *d_terms = (t for x, t in zip(primals, tangents, strict=True) if _is_floating(x))
    changes = []
    if not isinstance(d_score, SymbolicZero):
        changes.append(d_score * _run(score_mod.slope, *primals))
    if not all(isinstance(t, SymbolicZero) for t in d_terms):
        filled = [
            jnp.zeros(t.shape, t.dtype) if isinstance(t, SymbolicZero) else t for t in d_terms
        ]
        changes.append(_run(score_mod.tangent, *primals, *filled))
    result = _evaluate(score_mod, *primals)
    return result, functools.reduce(jnp.add, changes) if changes else jnp.zeros_like(result)


_evaluate.defjvp(_evaluate_jvp, symbolic_zeros=True)


def _mapped(function: Callable[..., jax.Array], depths: list[int], *xs: jax.Array) -> jax.Array:
    """Maps over the first `depth` dimensions of each array. Those of size 1 broadcast."""
    if not any(depths):
        return function(*xs)
    size = xs[0].shape[0]
    axes = [
        0 if depth and x.shape[0] == size else None for x, depth in zip(xs, depths, strict=True)
    ]
    squeezed = [x[0] if d and a is None else x for x, d, a in zip(xs, depths, axes, strict=True)]
    inner = functools.partial(_mapped, function, [max(depth - 1, 0) for depth in depths])
    return jax.vmap(inner, axes)(*squeezed)
