"""A jaxpr made ready for the rules: its calls opened, repeats merged, and constants folded."""

import contextlib
import functools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import Literal, Var

from cudnn_jax._accelerate.axes import REDUCTIONS, VIEWS
from cudnn_jax._accelerate.folding import folded
from cudnn_jax.graph import _epilogue, _jaxprs
from cudnn_jax.graph._jaxprs import Closed, is_from_jax, variables
from cudnn_jax.graph._program import IDENTITIES

POINTWISE = _epilogue.PRIMITIVES | {"is_finite"}
_PURE = POINTWISE | VIEWS | REDUCTIONS | {"iota", "slice", "pvary"}
_JAXS_CUSTOM_JVPS = {"relu", "relu6", "logaddexp", "softmax", "logsumexp_impl"}


class Scope:
    """`given` maps inputs to what the `outer` scope passes for them, the same in every turn."""

    def __init__(
        self, closed: Closed, outer: "Scope | None" = None, given: Mapping[Any, Any] | None = None
    ) -> None:
        self.jaxpr = closed.jaxpr
        self.consts: dict[Any, Any] = {}
        self.producers: dict[Any, Any] = {}
        self.aliases: dict[Any, Any] = {}
        """What a variable equals, apart from a name, a sharding or one of JAX's own derivatives."""
        self.constants: dict[Any, Any] = outer.constants if outer else {}
        """The one value of all of a variable's entries."""
        self.statics: set[Any] = outer.statics if outer else set()
        """The variables that no argument affects."""
        self.outer: Any = outer
        self.given: dict[Any, Any] = {}
        self.memo: dict[Any, Any] = outer.memo if outer else {}
        self._merged: dict[Any, Any] = {}
        self.everything: list[Any] = []
        """With dead ones, and the insides of JAX's own `custom_jvp` functions for rules to read."""
        self.inputs = [Var(x.aval) for x in self.jaxpr.invars]
        for x, own in zip(self.jaxpr.invars, self.inputs, strict=True):
            if given and x in given:
                self._inherit(own, given[x])
                self.given[own] = given[x]
        self.outputs = self._open(closed, self.inputs)
        self.equations = _jaxprs.live(self.everything, self.outputs)

    def constant(self, x: Any) -> Any:
        return self.constants.get(x) if variables([x]) else np.asarray(x.val, x.aval.dtype)

    def is_static(self, x: Any) -> bool:
        return isinstance(x, Literal) or x in self.statics

    def knowledge(self, x: Any) -> Any:
        """Equal for two variables if rules can know no more of one than of the other."""
        value = self.constant(x)
        return (value.dtype, value.tobytes()) if value is not None else x in self.statics and x

    @functools.cached_property
    def places(self) -> dict[int, int]:
        """By an equation's `id`."""
        return {id(equation): place for place, equation in enumerate(self.everything)}

    @functools.cached_property
    def readers(self) -> dict[Any, list[Any]]:
        return _jaxprs.readers(self.equations, self.outputs)

    def descendants(self, sources: Iterable[Any]) -> list[Any]:
        reached, found = set(sources), []
        for equation in self.equations:
            if not reached.isdisjoint(variables(equation.invars)):
                reached.update(equation.outvars)
                found.append(equation)
        return found

    def _inherit(self, x: Any, outer: Any) -> None:
        if (value := self.constant(outer)) is not None:
            self.constants[x] = value
        if self.is_static(outer) and outer.aval.shape == x.aval.shape:
            self.statics.add(x)

    def _open(self, closed: Closed, operands: Sequence[Any], caller: Any = None) -> list[Any]:
        jaxpr = closed.jaxpr
        consts = map(self._const, jaxpr.constvars, closed.consts)
        renamed = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*consts, *operands), strict=True))

        def read(x: Any) -> Any:
            if variables([x]):
                return renamed[x]
            return self._const(x, x.val) if x.aval.shape else x

        for equation in jaxpr.eqns:
            source = equation.source_info
            if caller:  # JAX traces its own functions once, so their lines are the first caller's.
                lines = (caller if is_from_jax(jaxpr) else source).traceback
                stack = caller.name_stack + source.name_stack
                source = source.replace(traceback=lines, name_stack=stack)
            operands = list(map(read, equation.invars))
            if body := _jaxprs.plain_call(equation):
                results = self._open(body, operands, source)
            else:
                results = self._add(equation, operands, source)
            renamed.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _const(self, like: Any, value: Any) -> Any:
        x: Any = Var(like.aval)
        self.consts[x] = value
        is_at_hand = not isinstance(value, jax.core.Tracer) and is_readable(x)
        if is_at_hand and getattr(value, "is_fully_addressable", True):
            self.statics.add(x)
            if x.aval.size == 1:
                self.constants[x] = np.asarray(value, x.aval.dtype).reshape(())
        return x

    def _add(self, equation: Any, operands: list[Any], source: Any) -> list[Any]:
        name, key = equation.primitive.name, None
        if name in _PURE:
            atoms = (self.constant(x).tobytes() if isinstance(x, Literal) else x for x in operands)
            key = name, *equation.params.items(), *atoms, *(x.aval for x in operands)
            if key in self._merged:
                return self._merged[key]
        results = [Var(x.aval) for x in equation.outvars]
        if key:
            self._merged[key] = results
        equation = equation.replace(invars=operands, outvars=results, source_info=source)
        if all(map(is_readable, (*operands, *results))):
            self._study(equation)
        self.everything.append(equation)
        return results

    def _study(self, equation: Any) -> None:
        name, operands, results = equation.primitive.name, equation.invars, equation.outvars
        self.producers.update(dict.fromkeys(results, equation))
        values = list(map(self.constant, operands))
        if name == "custom_jvp_call" and _has_its_true_derivative(equation):
            inner = self._open(
                Closed.of(equation.params["call_jaxpr"]), operands, equation.source_info
            )
            self.aliases.update(zip(results, inner, strict=True))
        elif name in IDENTITIES:
            self.aliases.update(zip(results, operands, strict=True))
        elif name == "select_n" and values[0] is not None:
            self.aliases[results[0]] = operands[1 + int(values[0])]
        for x in results:
            if x in self.aliases:
                self._inherit(x, self.aliases[x])
            elif name in _PURE and all(map(self.is_static, operands)):
                self.statics.add(x)
                if all(value is not None for value in values):
                    self.constants[x] = folded(equation, values)


def is_readable(x: Any) -> bool:
    """Whether it is an array of real numbers or booleans, of a fixed size, and not empty."""
    return (
        isinstance(x.aval, jax.core.ShapedArray)
        and isinstance(x.aval.dtype, np.dtype)
        and x.aval.dtype.kind != "c"
        and x.aval.dtype != jax.dtypes.float0
        and all(isinstance(size, int) and size > 0 for size in x.aval.shape)
    )


def _has_its_true_derivative(call: Any) -> bool:
    """Whether it is one of JAX's own `custom_jvp` functions, and not a user's around one."""
    body, rule = Closed.of(call.params["call_jaxpr"]).jaxpr, call.params["jvp_jaxpr_fun"]
    is_known = is_from_jax(body) and body.debug_info.func_name.strip("_") in _JAXS_CUSTOM_JVPS
    is_nested = any(each.primitive.name == "custom_jvp_call" for each in body.eqns)
    return is_known and is_from_jax(rule) and not is_nested


@contextlib.contextmanager
def traced_context(equation: Any) -> Iterator[None]:
    """Its mesh, its line and the names of its scopes."""
    source = equation.source_info
    stack = source_info_util.current_name_stack() + source.name_stack
    with source_info_util.user_context(source.traceback, name_stack=stack), equation.ctx.manager:
        yield


def signature(equations: Iterable[Any], inputs: Collection[Any], outputs: Iterable[Any]) -> Any:
    """Equal for pieces that compute the same, if any `custom_jvp` in them is JAX's own."""
    numbers = {x: number for number, x in enumerate(inputs)}

    def atom(x: Any) -> Any:
        return repr(x) if isinstance(x, Literal) else numbers.setdefault(x, len(numbers)), x.aval

    def line(equation: Any) -> Any:
        params = {k: v for k, v in equation.params.items() if k != "jvp_jaxpr_fun"}
        return equation.primitive, repr(params), *map(atom, (*equation.invars, *equation.outvars))

    return tuple(map(atom, inputs)), tuple(map(line, equations)), tuple(map(atom, outputs))
