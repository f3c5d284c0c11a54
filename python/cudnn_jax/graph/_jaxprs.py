"""Taking jaxprs apart, and running the parts."""

import dataclasses
import graphlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax.extend.core import Literal, subjaxprs

_CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr"}
_CUSTOM_CALLS = {"custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}


@dataclasses.dataclass(frozen=True, eq=False)
class Closed:
    """A jaxpr with the values of its constants. Calling it runs it."""

    jaxpr: Any
    consts: Sequence[Any]

    @classmethod
    def of(cls, traced: Any) -> "Closed":
        return cls(getattr(traced, "jaxpr", traced), getattr(traced, "consts", ()))

    def __call__(self, *arguments: Any) -> list[Any]:
        return jax.core.eval_jaxpr(self.jaxpr, self.consts, *arguments)


def variables(atoms: Iterable[Any]) -> list[Any]:
    return [x for x in atoms if not isinstance(x, Literal)]


def part(jaxpr: Any, inputs: Any, equations: Any, outputs: Any) -> Closed:
    """Some equations of `jaxpr` as a function."""
    debug_info = jaxpr.debug_info.with_unknown_names()
    piece = jaxpr.replace(
        constvars=[], invars=inputs, eqns=equations, outvars=outputs, debug_info=debug_info
    )
    return Closed(piece, ())


def live(equations: Sequence[Any], outputs: Iterable[Any]) -> list[Any]:
    """Those that the outputs need, or that have effects."""
    needed, kept = set(variables(outputs)), []
    for equation in reversed(equations):
        if equation.effects or not needed.isdisjoint(equation.outvars):
            needed.update(variables(equation.invars))
            kept.append(equation)
    return kept[::-1]


def closure(results: Iterable[Any], needs: Callable[[Any], Sequence[Any]]) -> list[Any]:
    """All that leads to `results`, each after what it `needs`."""
    order: dict[Any, None] = {}
    stack, entered = list(results)[::-1], set()
    while stack:
        if missing := [x for x in needs(stack[-1]) if x not in order]:
            if stack[-1] in entered:
                raise graphlib.CycleError
            entered.add(stack[-1])
            stack += missing[::-1]
        else:
            order.setdefault(stack.pop())
    return list(order)


def has_refs(jaxpr: Any) -> bool:
    made = (x for equation in jaxpr.eqns for x in (*equation.invars, *equation.outvars))
    return any(isinstance(x.aval, jax.ref.AbstractRef) for x in made) or any(
        map(has_refs, subjaxprs(jaxpr))
    )


def interpret(
    closed: Closed, steps: Sequence[Any], arguments: Sequence[Any], run: Callable[..., Any]
) -> list[Any]:
    """Carries out `steps`, which stand for the equations, by `run(step, operands)`."""
    jaxpr = closed.jaxpr
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*closed.consts, *arguments), strict=True))

    def read(atoms: Any) -> list[Any]:
        return [x.val if isinstance(x, Literal) else values[x] for x in atoms]

    for step in steps:
        values.update(zip(step.outvars, run(step, read(step.invars)), strict=True))
    return read(jaxpr.outvars)


def bind(jaxpr: Any, equation: Any, operands: Sequence[Any]) -> list[Any]:
    """Runs one equation of `jaxpr`, in the context in which it was traced."""
    pairs = zip(equation.invars, operands, strict=True)
    given = {x: value for x, value in pairs if not isinstance(x, Literal)}
    return part(jaxpr, list(given), [equation], equation.outvars)(*given.values())


def plain_call(equation: Any, *, keeps_derivatives: bool = True) -> Closed | None:
    """The body of a call that sets no sharding, and so may be opened."""
    name, params = equation.primitive.name, equation.params
    calls = _CALLS if keeps_derivatives else _CALLS | _CUSTOM_CALLS
    placed = (
        (*params.get("in_shardings", ()), *params.get("out_shardings", ())) if name in calls else ()
    )
    is_plain = name in calls and not any(isinstance(s, jax.sharding.Sharding) for s in placed)
    return Closed.of(params[calls[name]]) if is_plain else None


def flatten(closed: Closed, *, keeps_derivatives: bool = False) -> Closed:
    """With its calls opened. That drops custom derivatives, unless their calls are kept."""

    def opened(closed: Closed, *arguments: Any) -> list[Any]:
        def run(equation: Any, operands: list[Any]) -> Sequence[Any]:
            if equation.primitive.name == "name":
                return operands
            if body := plain_call(equation, keeps_derivatives=keeps_derivatives):
                return opened(body, *operands)
            return bind(closed.jaxpr, equation, operands)

        return interpret(closed, closed.jaxpr.eqns, arguments, run)

    return Closed.of(retrace(closed, lambda *arguments: opened(closed, *arguments)))


def retrace(closed: Closed, function: Callable[..., Any]) -> Any:
    """Traces `function` on the types that `closed` takes."""
    return jax.make_jaxpr(function)(*(x.aval for x in closed.jaxpr.invars))


def retraced_as(param: Any, function: Callable[..., Any]) -> Any:
    """A body among an equation's parameters, with `function` in its place."""
    body = Closed.of(param)
    traced = retrace(body, function)
    if len(traced.consts) > len(body.consts):  # A checkpoint's body can hold none, but a jit can.
        traced = retrace(body, jax.jit(Closed.of(traced).__call__))
    return traced if hasattr(param, "consts") else traced.jaxpr


def scan_arity(body: Closed, operands: Sequence[Any], results: Sequence[Any]) -> tuple[int, int]:
    """How many operands are fixed, and how many carried. JAX's versions say it differently."""

    def unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(len(x.shape) == y.aval.ndim for x, y in zip(outer, inner, strict=True))

    carried = unstacked(results, body.jaxpr.outvars)
    return unstacked(operands, body.jaxpr.invars) - carried, carried
