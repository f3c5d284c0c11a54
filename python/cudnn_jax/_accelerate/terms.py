"""A value read as an entry of a formula, such as `x[b, t, d]`, whatever its layout and casts."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from cudnn_jax._accelerate import axes
from cudnn_jax._accelerate.axes import Axis, Index
from cudnn_jax._accelerate.scope import POINTWISE, Scope
from cudnn_jax.graph._program import IDENTITIES
from cudnn_jax.ops._arguments import REALS

_POWERS = {"square": 2.0, "sqrt": 0.5, "rsqrt": -0.5}
_MOST_STEPS = 64  # Of a search through a formula, which may never end in a long elementwise chain.


@dataclasses.dataclass(frozen=True, eq=False)
class Term:
    scope: Scope
    atom: Any
    index: Index
    rounding: Any = None
    """The narrowest dtype on the way from it to where it is read."""

    @classmethod
    def of(cls, scope: Scope, x: Any, *, is_loose: bool = False) -> "Term":
        return cls(scope, x, axes.fresh(x.aval.shape, is_loose=is_loose))

    @functools.cached_property
    def stored(self) -> "Term":
        """What it is a view or a cast of. A name or a sharding on that is kept."""
        before = self._before()
        return self if before is None else before.stored

    @functools.cached_property
    def core(self) -> "Term":
        """Likewise, past names and shardings."""
        stored = self.stored
        if stored._equation is None or (alias := self.scope.aliases.get(stored.atom)) is None:
            return stored
        return Term(self.scope, alias, stored.index if alias.aval.shape else (), stored.dtype).core

    @property
    def dtype(self) -> np.dtype:
        """One that holds it exactly."""
        own = self.atom.aval.dtype
        return (
            own if self.rounding is None or own.itemsize < self.rounding.itemsize else self.rounding
        )

    @property
    def is_annotated(self) -> bool:
        """Whether it is reached through a checkpoint name or a sharding."""
        equation = self.stored._equation
        return equation is not None and equation.primitive.name in IDENTITIES

    @property
    def axes(self) -> list[Axis]:
        """Those along which it may vary."""
        return axes.flat(*self.stored.index)

    @property
    def equation(self) -> Any:
        return self.core._equation

    @property
    def op(self) -> str:
        return "" if self.equation is None else self.equation.primitive.name

    @property
    def operands(self) -> list["Term"]:
        return self.core._operands

    @property
    def value(self) -> float | None:
        """If it is a constant."""
        value = self.scope.constant(self.atom)
        return None if value is None else float(value)

    @property
    def reduced(self) -> list[Axis]:
        """Those that its sum, maximum or product runs over."""
        return axes.without(axes.flat(*self.operands[0].index), *self.core.index)

    def equals(self, other: "Term") -> bool:
        """It binds loose axes, the other's first, to make it so."""
        return self.core.atom is other.core.atom and axes.unify(self.core.index, other.core.index)

    def sources(self, op: str) -> Iterator["Term"]:
        """The results of `op` that lead to it by elementwise work and slices, the nearest first."""
        queue = [self]
        seen: set[Any] = set()
        for term in queue:
            if term.equation is None or term.core.atom in seen or len(seen) > _MOST_STEPS:
                continue
            seen.add(term.core.atom)
            if term.op == op:
                yield term
            elif term.op in POINTWISE or term.op == "slice":
                queue += term.operands

    def comes_from(self, op: str) -> bool:
        return any(self.sources(op))

    def without(self, op: str, value: float | None = None) -> "Term":
        """The operand of `op`, if that is what it is, and if the other operand is `value`."""
        if self.op != op:
            return self
        others = [x for x in self.operands if value is None or x.value != value]
        return others[0] if len(others) == 1 else self

    def factors(
        self, opens: Callable[["Term"], bool] = lambda _: True
    ) -> tuple[float, list[tuple["Term", float]]]:
        """A number, and terms with their powers. It looks into the factors that `opens` accepts."""
        number, found, stack = 1.0, [], [(self, 1.0)]
        for steps, (term, power) in enumerate(stack):
            if term.value is not None:
                with np.errstate(all="ignore"):
                    number *= float(np.float_power(term.value, power))
            elif (parts := term._parts(power)) and steps < _MOST_STEPS and opens(term):
                number *= -1 if term.op == "neg" and power % 2 else 1
                stack += [(part, power * exponent) for part, exponent in parts]
            else:
                found.append((term, power))
        return number, found

    def summands(self) -> list[tuple["Term", float]]:
        """The two sides of a sum or a difference, with their signs. Otherwise none."""
        signs = {"add": (1.0, 1.0), "sub": (1.0, -1.0)}.get(self.op)
        return list(zip(self.operands, signs, strict=True)) if signs else []

    def _parts(self, outer_power: float) -> list[tuple["Term", float]]:
        if self.equation is None or not jnp.issubdtype(self.core.dtype, jnp.floating):
            return []
        is_a_multiple = self.op in ("mul", "div") and any((x.value or 0) > 0 for x in self.operands)
        if outer_power % 1 and not is_a_multiple:  # A root of a product is no product of roots.
            return []
        powers = {"mul": (1.0, 1.0), "div": (1.0, -1.0), "neg": (1.0,)}.get(self.op)
        if powers:
            return list(zip(self.operands, powers, strict=True))
        if self.op == "pow":
            power = self.operands[1].value
        else:
            power = self.equation.params["y"] if self.op == "integer_pow" else _POWERS.get(self.op)
        return [] if power is None else [(self.operands[0], float(power))]

    @property
    def _equation(self) -> Any:
        return None if isinstance(self.atom, Literal) else self.scope.producers.get(self.atom)

    @functools.cached_property
    def _operands(self) -> list["Term"]:
        equation = self._equation
        is_pointwise = equation.primitive.name in POINTWISE | {"pvary"}
        indices = axes.of_operands(equation, self.index, is_pointwise=is_pointwise)
        return [Term(self.scope, *each) for each in zip(equation.invars, indices, strict=True)]

    def _before(self) -> "Term | None":
        equation = self._equation
        name = "" if equation is None else equation.primitive.name
        if name == "convert_element_type":
            source, target = equation.invars[0].aval.dtype, self.atom.aval.dtype
            are_reals = source.name in REALS and target.name in REALS
            if source != target and (not are_reals or source.itemsize == target.itemsize):
                return None
        elif name not in axes.VIEWS and name != "pvary":
            return None
        operand = self._operands[equation.outvars.index(self.atom)]
        is_lost = axes.without(axes.flat(*operand.index), *self.index)
        return None if is_lost else dataclasses.replace(operand, rounding=self.dtype)
