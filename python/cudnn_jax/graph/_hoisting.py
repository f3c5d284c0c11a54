"""Moving out of a function the work that does not depend on some of its arguments."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from cudnn_jax.graph._jaxprs import part, variables


class Split(NamedTuple):
    """`function(*inner, *outer) == rest(*inner, *hoisted(*outer))`"""

    hoisted: Callable[..., list[Any]]
    """Gives the terms. All that the function closes over ends here."""
    dependencies: list[frozenset[int]]
    """For each term, the places of the outer arguments that it depends on."""
    rest: Callable[..., list[Any]]


def hoist(function: Callable[..., Any], inner: Sequence[Any], outer: Sequence[Any]) -> Split:
    """Splits `function`, given examples of its arguments. The parts belong to this trace."""
    with jax.disable_jit():  # Opens nested calls, which may mix work of both kinds.
        closed = jax.make_jaxpr(lambda *arguments: function(*arguments))(*inner, *outer)
    jaxpr = closed.jaxpr
    inner_vars, outer_vars = jaxpr.invars[: len(inner)], jaxpr.invars[len(inner) :]
    sources: dict[Any, frozenset[int]] = dict.fromkeys(jaxpr.constvars, frozenset())
    sources |= {var: frozenset({place}) for place, var in enumerate(outer_vars)}

    # Work on literals alone goes to both parts, so that a number in the text stays a constant.
    literal: set[Any] = set()
    before, after = [], []
    for equation in jaxpr.eqns:
        inputs = [x for x in variables(equation.invars) if x not in literal]
        if equation.invars and not inputs:
            literal.update(equation.outvars)
            before.append(equation)
            after.append(equation)
        elif all(x in sources for x in inputs):
            sources |= dict.fromkeys(
                equation.outvars, frozenset().union(*(sources[x] for x in inputs))
            )
            before.append(equation)
        else:
            after.append(equation)
    read = [x for equation in after for x in equation.invars] + list(jaxpr.outvars)
    terms = list(dict.fromkeys(x for x in variables(read) if x in sources))

    first = part(jaxpr, [*jaxpr.constvars, *outer_vars], before, terms)
    return Split(
        functools.partial(first, *map(_replicated, closed.consts)),
        [sources[term] for term in terms],
        part(jaxpr, [*inner_vars, *terms], after, jaxpr.outvars),
    )


def _replicated(x: Any) -> Any:
    """Indexing along an Explicit axis is an error, and these arrays are small."""
    sharding = jax.typeof(x).sharding
    return jax.sharding.reshard(x, sharding.update(spec=jax.P())) if any(sharding.spec) else x
