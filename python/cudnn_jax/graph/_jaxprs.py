"""Taking jaxprs apart, and running the parts."""

import dataclasses
import graphlib
import os
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import Literal, subjaxprs

_JAX = os.path.dirname(jax.__file__) + os.sep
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


def readers(steps: Iterable[Any], outputs: Iterable[Any]) -> dict[Any, list[Any]]:
    """Of each variable. None stands for the caller."""
    found: dict[Any, list[Any]] = {x: [None] for x in variables(outputs)}
    for step in steps:
        for x in variables(step.invars):
            found.setdefault(x, []).append(step)
    return found


def all_equations(jaxpr: Any) -> Iterator[Any]:
    """With those of its bodies, at any depth."""
    yield from jaxpr.eqns
    for body in subjaxprs(jaxpr):
        yield from all_equations(body)


def uses(jaxpr: Any, primitives: Container[str]) -> bool:
    return any(equation.primitive.name in primitives for equation in all_equations(jaxpr))


def has_refs(jaxpr: Any) -> bool:
    atoms = (x for each in all_equations(jaxpr) for x in (*each.invars, *each.outvars))
    return any(isinstance(x.aval, jax.ref.AbstractRef) for x in atoms)


def with_bodies(equation: Any, rewrite: Callable[[Any], Any]) -> Any:
    def rewritten(param: Any) -> Any:
        if type(param) is tuple:
            return tuple(map(rewritten, param))
        return rewrite(param) if hasattr(param, "eqns") else param

    return equation.replace(params={name: rewritten(x) for name, x in equation.params.items()})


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
                return opened(simplified(body), *operands)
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


def is_from_jax(traced: Any) -> bool:
    return f" at {_JAX}" in (traced.debug_info.func_src_info or "")


def simplified(body: Closed) -> Closed:
    """For erf's derivative, JAX 0.12 gains a few last bits by work that no kernel can take."""
    if is_from_jax(body.jaxpr) and body.jaxpr.debug_info.func_name == "exp_neg_sq":
        return Closed.of(retrace(body, lambda x: jax.lax.exp(-x * x)))
    return body
