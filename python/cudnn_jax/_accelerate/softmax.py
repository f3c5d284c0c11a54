"""Reading a softmax, and the way from a matrix product to its logits."""

import dataclasses
import math
from typing import NamedTuple

from cudnn_jax._accelerate.axes import Axes, among
from cudnn_jax._accelerate.swaps import NearMiss
from cudnn_jax._accelerate.terms import Term


class Addend(NamedTuple):
    term: Term
    factor: float
    is_capped: bool


class Selection(NamedTuple):
    """`where(term == keeps, logits, fill)`."""

    term: Term
    keeps: bool
    fill: float
    is_capped: bool

    def is_like(self, other: "Selection") -> bool:
        return self.keeps == other.keeps and self.term.equals(other.term)


@dataclasses.dataclass
class Logits:
    product: Term
    scale: float = 1.0
    softcap: float | None = None
    stages: list[Addend | Selection] = dataclasses.field(default_factory=list)
    """The first is next to the product."""
    factors: list[tuple[Term, float]] = dataclasses.field(default_factory=list)
    """Of the product, with their powers, such as a learnt temperature."""
    cut: Term | None = None
    """A slice on the way."""


def total(term: Term) -> tuple[Term, Axes] | None:
    """The `y` and the axes of `sum(exp(y))`."""
    if term.op != "reduce_sum":
        return None
    summed = term.operands[0]
    if (selected := selection(summed)) and selected[1].fill == 0 and selected[0].op == "exp":
        # As `where=` gives it, which clears only what is zero already.
        inner = selection(_unshifted(selected[0].operands[0], term.reduced))
        is_zero = inner and inner[1].fill == -math.inf and inner[1].is_like(selected[1])
        summed = selected[0] if is_zero else summed
    return (summed.operands[0], term.reduced) if summed.op == "exp" else None


def log_total(term: Term) -> tuple[Term, Axes] | None:
    """The `y` and the axes of `log(sum(exp(y - m))) + m`, where `m` may be absent."""
    if term.op == "log":
        return total(term.operands[0].without("abs"))
    for log, peak in (term.operands, term.operands[::-1]) if term.op == "add" else ():
        if log.op == "log" and (found := log_total(log)) and found[0].op == "sub":
            y, shift = found[0].operands
            if peak.equals(shift):
                return y, found[1]
    return None


def log_weights(term: Term) -> tuple[Term, Axes] | None:
    """The logits and the axes of a log-softmax."""
    if term.op == "sub" and (found := log_total(term.operands[1])):
        return _normalized(term.operands[0], *found, term.operands[1])
    return None


def weights(factors: list[tuple[Term, float]]) -> tuple[Term, Axes] | None:
    """The logits and the axes of a softmax that has these factors."""
    by_power = {power: term for term, power in factors}
    if len(by_power) < len(factors) or 1 not in by_power or by_power[1].op != "exp":
        return None
    y = by_power[1].operands[0]
    if len(factors) == 1:
        return log_weights(y)
    found = total(by_power[-1]) if by_power.keys() == {1, -1} else None
    return found and _normalized(y, *found, by_power[-1])


def _normalized(y: Term, summed: Term, axes: Axes, norm: Term) -> tuple[Term, Axes] | None:
    if not y.equals(summed) or among(axes, norm.axes):
        return None
    return _unshifted(y, axes), axes


def _unshifted(y: Term, axes: Axes) -> Term:
    """Without the maxima that were taken from its rows."""
    while y.op == "sub" and not among((peak := y.operands[1]).axes, axes):
        if not peak.comes_from("reduce_max"):
            break
        y = y.operands[0]
    return y


def selection(term: Term) -> tuple[Term, Selection] | None:
    """What a `where` between an array and a constant keeps, and when."""
    if term.op != "select_n" or term.operands[0].dtype != bool:
        return None
    flag, *cases = term.operands
    for keeps in (True, False):
        if (fill := cases[not keeps].value) is not None:
            return cases[keeps], Selection(flag, keeps, fill, False)
    return None


def logits(term: Term) -> Logits:
    """Peels what was done to a product, from the outside in. Raises `NearMiss`."""
    found = Logits(term)
    while term.op != "dot_general":
        is_capped, is_scaled = found.softcap is not None, bool(found.factors)
        number, factors = term.factors()
        if term.op in ("mul", "div", "neg") and (inner := _of_the_product(factors, 1)):
            found.scale *= number
            found.factors += [each for each in factors if each[0] is not inner]
        elif term.op == "slice" and not found.cut:
            found.cut, inner = term, term.operands[0]
        elif term.op == "tanh" and found.scale > 0 and not (is_capped or is_scaled):
            found.softcap, inner = found.scale, term.operands[0]
        elif (inner := _of_the_product(term.summands())) and not is_scaled:
            for each, sign in sorted(term.summands(), key=lambda each: each[0] is inner):
                if each is inner:
                    found.scale *= sign
                else:
                    found.stages.insert(0, Addend(each, found.scale * sign, is_capped))
        elif (selected := selection(term)) and not is_scaled:
            inner, stage = selected
            fill = stage.fill * found.scale
            found.stages.insert(0, Selection(stage.term, stage.keeps, fill, is_capped))
        else:
            raise NearMiss(f"its logits pass through {term.op or 'a call'}, as the op's cannot")
        term = inner
    found.product = term
    return found


def _of_the_product(terms: list[tuple[Term, float]], power: float | None = None) -> Term | None:
    """The largest of those that come from a matrix product."""
    fits = [x for x, own in terms if power in (None, own) and x.comes_from("dot_general")]
    return max(fits, key=lambda x: x.core.atom.aval.size, default=None)
