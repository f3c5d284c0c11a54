"""Running a jaxpr with its swaps, and likewise the bodies of its loops, branches and calls."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import jaxprs_in_params

from cudnn_jax._accelerate import search
from cudnn_jax._accelerate.rules import SIGNS
from cudnn_jax._accelerate.scope import Scope, traced_context
from cudnn_jax._accelerate.swaps import Swap
from cudnn_jax.graph import _jaxprs
from cudnn_jax.graph._jaxprs import Closed, variables
from cudnn_jax.graph._rewriting import WITH_BODIES, typed_as


class _Run(NamedTuple):
    """Equations that stay, in a row. JAX evaluates them faster together."""

    invars: list[Any]
    equations: list[Any]
    outvars: list[Any]


def run(scope: Scope, *arguments: Any) -> list[Any]:
    def run_step(step: Any, operands: list[Any]) -> Sequence[Any]:
        if isinstance(step, _Run):
            return _jaxprs.part(scope.jaxpr, *step)(*operands)
        if not isinstance(step, Swap):
            return _run_with_bodies(scope, step, operands)
        with traced_context(step.origin):
            return list(map(typed_as, (x.aval for x in step.outvars), step.run(*operands)))

    whole = _jaxprs.part(scope.jaxpr, [*scope.consts, *scope.inputs], [], scope.outputs)
    steps = _in_runs(search.schedule(scope), scope.outputs)
    return _jaxprs.interpret(whole, steps, [*scope.consts.values(), *arguments], run_step)


def _in_runs(steps: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
    found: list[Any] = []
    needed = set(variables(outputs))
    for stays, group in itertools.groupby(reversed(steps), _stays):
        backwards = list(group)
        made = dict.fromkeys(x for step in backwards for x in step.outvars)
        read = dict.fromkeys(x for step in backwards for x in variables(step.invars))
        inputs, results = [x for x in read if x not in made], [x for x in made if x in needed]
        found += [_Run(inputs, backwards[::-1], results)] if stays else backwards
        needed.update(read)
    return found[::-1]


def _stays(step: Any) -> bool:
    if isinstance(step, Swap):
        return False
    is_open = step.primitive.name in WITH_BODIES | {"custom_jvp_call", "shard_map"}
    bodies = list(jaxprs_in_params(step.params)) if is_open else []
    has_work = any(_jaxprs.uses(body, SIGNS) for body in bodies)
    return not has_work or any(map(_jaxprs.has_refs, bodies))


def _run_with_bodies(scope: Scope, equation: Any, operands: Sequence[Any]) -> Sequence[Any]:
    params = equation.params

    def accelerated(body: Closed, *arguments: Any) -> tuple[Any, ...]:
        return tuple(run(Scope(body, scope, _given(equation, body)), *arguments))

    def rewritten(param: Any) -> Any:
        # Layers that share a body then share the new one, which JAX's caches depend on.
        body = Closed.of(param)
        key = param, *map(scope.knowledge, _given(equation, body).values())
        if key not in scope.memo:
            scope.memo[key] = _jaxprs.retraced_as(param, functools.partial(accelerated, body))
        return scope.memo[key]

    with traced_context(equation):
        if equation.primitive.name == "shard_map":  # Its body can be traced only inside one.
            return jax.shard_map(
                functools.partial(accelerated, Closed.of(params["jaxpr"])),
                **{name: params[name] for name in ("mesh", "in_specs", "out_specs", "check_vma")},
                axis_names=params["newly_manual_axes"],
            )(*operands)
        equation = _jaxprs.with_bodies(equation, rewritten)
    return _jaxprs.bind(scope.jaxpr, equation, operands)


def _given(equation: Any, body: Closed) -> Mapping[Any, Any]:
    """The operand behind each input of the body that is the same in every turn."""
    operands, params = equation.invars, equation.params
    match equation.primitive.name:
        case "scan":
            types = ([x.aval for x in each] for each in (operands, equation.outvars))
            operands = operands[: _jaxprs.scan_arity(body, *types)[0]]
        case "while":
            is_the_body = body.jaxpr is Closed.of(params["body_jaxpr"]).jaxpr
            operands = operands[params["cond_nconsts"] :][: params["body_nconsts"] * is_the_body]
        case "cond":
            operands = operands[1:]
    return dict(zip(body.jaxpr.invars, operands, strict=False))
