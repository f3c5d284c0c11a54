"""Applying the rules to one scope: which equations go, and which swaps take their place."""

import dataclasses
import functools
import graphlib
import itertools
import os
import sysconfig
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.extend import source_info_util

from cudnn_jax._accelerate import check
from cudnn_jax._accelerate.rules import RULES, Rule
from cudnn_jax._accelerate.scope import Scope, traced_context
from cudnn_jax._accelerate.swaps import Match, NearMiss, Recipe, Swap
from cudnn_jax._accelerate.terms import Term
from cudnn_jax._primitive import config
from cudnn_jax._primitive.explain import Finding, tell
from cudnn_jax.graph import _jaxprs
from cudnn_jax.graph._jaxprs import variables

_LIBRARIES = os.path.dirname(jax.__path__[0]) + os.sep, sysconfig.get_path("stdlib") + os.sep


@dataclasses.dataclass
class _Found:
    rule: Rule
    equation: Any
    swap: Swap | None = None
    reason: str = ""
    match: Match | None = None

    def withdraw(self, reason: str) -> None:
        self.swap, self.reason = None, reason


def schedule(scope: Scope) -> list[Any]:
    """The equations and swaps that are needed, in an order in which they can run."""
    found: list[_Found] = []
    steps, verdicts = scope.equations, []
    for rule in RULES:
        if more := list(_apply(rule, scope, steps)):
            steps = _settled(scope, found := found + more)
            verdicts += [
                (each, check.begin(each.match)) for each in more if each.swap and each.match
            ]
    refused = [(each, why) for each, verdict in verdicts if (why := verdict.result())]
    for each, why in refused:
        each.withdraw(why)
    steps = _settled(scope, found) if refused else steps
    if config.current().observer is not None:
        _report(scope, found, steps)
    return steps


def _apply(rule: Rule, scope: Scope, steps: Sequence[Any]) -> Iterator[_Found]:
    """From the end, so that it meets the largest piece first, and then skips what is inside."""
    needed = set(variables(scope.outputs))
    for step in reversed(steps):
        if needed.isdisjoint(step.outvars) and not step.effects:
            continue
        is_a_trigger = not isinstance(step, Swap) and step.primitive.name in rule.triggers
        if is_a_trigger and (found := _try(rule, scope, step)):
            yield found
            step = found.swap or step
        needed.difference_update(step.outvars)
        needed.update(variables(step.invars))


def _try(rule: Rule, scope: Scope, equation: Any) -> _Found | None:
    if equation.outvars[0] not in scope.producers:
        return None
    try:
        match = rule.find(Term.of(scope, equation.outvars[0]))
        if not isinstance(match, Match):
            return match and _Found(rule, equation, match)
        return _Found(rule, equation, _as_a_swap(match, equation), match=match)
    except NearMiss as reason:
        return _Found(rule, equation, reason=str(reason))
    except Exception as error:  # The function works as it is, so a rule's fault must not end it.
        return _Found(rule, equation, reason=f"the rule failed, which is a bug: {error!r}")


def _as_a_swap(match: Match, equation: Any) -> Swap:
    recipe, _ = match.recipe()
    if any(move.dtypes[-1] == "float64" for move in (*recipe.operands, *recipe.results)):
        raise NearMiss(check.NO_FLOAT64)
    operands = [slot.term.stored.atom for slot in jax.tree.leaves(match.operands)]
    if any(x.aval.sharding.mesh.explicit_axes for x in operands):
        try:
            with traced_context(equation):
                jax.make_jaxpr(_jitted(recipe))(*(x.aval for x in operands))
        except Exception as error:  # JAX exports no class for the errors of sharding in types.
            raise NearMiss(f"its shards do not suit the op: {error}") from None
    results = [slot.term.atom for slot in match.results]
    return Swap(_jitted(recipe), operands, results, equation, match.description, match.spared)


@functools.lru_cache(maxsize=256)
def _jitted(recipe: Recipe) -> Any:
    """So that JAX traces and differentiates it once for all the layers of a model."""

    def accelerated(*arrays: Any) -> list[jax.Array]:
        with jax.numpy_dtype_promotion("standard"):
            return recipe(*arrays)

    return jax.jit(accelerated)


def _settled(scope: Scope, found: Sequence[_Found]) -> list[Any]:
    """Withdraws each swap that would spare nothing. That may bring back what another spares."""
    try:
        steps = _ordered(scope, [each.swap for each in found if each.swap])
    except graphlib.CycleError:
        last = next(each for each in found if each.swap and len(each.swap.outvars) > 1)
        last.withdraw("something that it reads waits for one of its results")
        return _settled(scope, found)
    made = {x for step in steps for x in step.outvars}
    useless = [
        (each, reason)
        for each in found
        for x, reason in (each.swap.spared if each.swap else {}).items()
        if x in made
    ]
    for each, reason in useless:
        each.withdraw(reason)
    return _settled(scope, found) if useless else steps


def _ordered(scope: Scope, swaps: Sequence[Swap]) -> list[Any]:
    """A swap with two results may need what was computed between them, which then goes first."""
    by_result = {x: swap for swap in swaps for x in swap.outvars}
    steps = [by_result.get(e.outvars[0], e) if e.outvars else e for e in scope.everything]
    places = {x: place for place, step in enumerate(steps) for x in step.outvars}
    effects = [place for place, step in enumerate(steps) if step.effects]
    earlier_effect = {later: [place] for place, later in itertools.pairwise(effects)}

    def needs(place: int) -> list[int]:
        reads = (places[x] for x in variables(steps[place].invars) if x in places)
        return [*earlier_effect.get(place, ()), *reads]

    ordered = {id(steps[p]): steps[p] for p in _jaxprs.closure(range(len(steps)), needs)}
    return _jaxprs.live(list(ordered.values()), scope.outputs)


def _report(scope: Scope, found: Sequence[_Found], steps: Sequence[Any]) -> None:
    running = set(map(id, steps))
    roots = {(each.rule, each.equation.outvars[0]) for each in found}
    for each in sorted(found, key=lambda each: scope.places[id(each.equation)]):
        # A rule may begin at several equations of one piece. The innermost speaks for them.
        inner = variables(Term.of(scope, x).core.atom for x in each.equation.invars)
        is_told = not each.swap and any((each.rule, x) in roots for x in inner)
        if id(each.swap or each.equation) in running and not is_told:
            text = each.swap.description if each.swap else each.reason
            line = _lines(each.equation.source_info)
            tell(config.current(), Finding(each.rule.name, bool(each.swap), text, line))


def _lines(source: Any) -> str:
    """Its own, and if that is in an installed package, the user's line that led there."""
    frames = source.traceback.frames if source.traceback else ()
    own = source_info_util.summarize(source)
    users = (frame for frame in frames if not frame.file_name.startswith(_LIBRARIES))
    user = next(users, None) if own.startswith(_LIBRARIES) else None
    return f"{own}, from {user.file_name}:{user.line_num}" if user else own
