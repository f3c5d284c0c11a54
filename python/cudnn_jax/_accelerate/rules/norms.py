"""`(x - mean(x)) / sqrt(variance(x) + epsilon) * weight + bias`, with or without the mean."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from cudnn_jax import ops
from cudnn_jax._accelerate.axes import Axes, among, are_the_same, flat, size_of, without
from cudnn_jax._accelerate.swaps import Match, NearMiss, Slot
from cudnn_jax._accelerate.terms import Term
from cudnn_jax.ops._arguments import REALS
from cudnn_jax.ops._norms.triton import WIDEST_ROW


class Spread(NamedTuple):
    """`gain * (mean(square(y)) + epsilon)`, where `y` is `x`, or `x` less its mean."""

    term: Term
    total: Term
    """The sum of the squares."""
    x: Term
    is_centered: bool
    gain: float
    epsilon: float

    def deviation(self, term: Term) -> Term | None:
        """The `x` in `term`, if that is `y`."""
        x = term.operands[0] if term.op == "sub" else term
        if self.is_centered:
            is_y = term.op == "sub" and x.equals(self.x)
            return x if is_y and _is_the_mean(term.operands[1], x, self.total.reduced) else None
        x = x if term.op == "sub" and term.operands[1].value == 0 else term  # As Flax writes it.
        return x if x.equals(self.x) else None


class Options(NamedTuple):
    kind: str
    epsilon: float
    gain: float
    groups: int


def find(root: Term) -> Match | None:
    if root.atom.aval.dtype.name not in REALS or root.is_annotated:
        return None
    if root.op != "add":
        return _match(root, root, None)
    for scaled, bias in (root.operands, root.operands[::-1]):
        if without(root.axes, bias.axes) and (match := _match(root, scaled, bias)):
            return match
    return None


def _match(root: Term, scaled: Term, bias: Term | None) -> Match | None:
    def is_whole(term: Term) -> bool:
        return not without(root.axes, term.axes)

    if scaled.op not in ("mul", "div"):
        return None
    _, factors = scaled.factors(lambda term: not (term.is_annotated and is_whole(term)))
    spreads = (_spread(term) for term, power in factors if power == -0.5)
    if (spread := next(filter(None, spreads), None)) is None:
        sums = (term.operands for term, power in factors if power == -1 and term.op == "add")
        if any(x.op == "sqrt" and _spread(x.operands[0]) for pair in sums for x in pair):
            raise NearMiss("its epsilon is outside the square root")
        return None

    def is_the_spread(term: Term) -> bool:
        return term.core.atom is spread.term.core.atom

    def opens(term: Term) -> bool:
        if is_whole(term):
            return not spread.deviation(term)
        return any(is_the_spread(each) for each, _ in term.factors()[1])

    gain, factors = scaled.factors(opens)
    given = [x for term, power in factors if power == 1 and (x := spread.deviation(term))]
    weights = [(t, p) for t, p in factors if not is_the_spread(t) and not spread.deviation(t)]
    if len(given) != 1 or len(factors) != 2 + len(weights) or not is_whole(given[0]):
        raise NearMiss("what it divides is not what it takes the statistics of")
    if any(power != 1 or is_whole(term) for term, power in weights):
        return None
    if not (spread.epsilon > 0 and spread.gain > 0):
        raise NearMiss("it has no positive epsilon")
    x = max(given[0], spread.x, key=lambda term: term.core.dtype.itemsize)
    kind, layout, groups = _layout(x, flat(spread.total.reduced), spread.is_centered)
    terms = [*(term for term, _ in weights), *filter(None, [bias])]
    if not all(_is_a_parameter(term, layout) for term in terms):
        return None
    operands = {
        "x": Slot(x, layout, is_full=True),
        "weights": [Slot(term, layout) for term, _ in weights],
        "bias": bias and Slot(bias, layout),
    }
    return Match(
        _normalize,
        Options(kind, spread.epsilon, gain * spread.gain**-0.5, size_of(groups)),
        operands,
        [Slot(root, layout)],
        kind,
        {spread.total.core.atom: "its statistics are used elsewhere"},
        whole=groups,
        has_means=True,
    )


def _is_a_parameter(term: Term, layout: Sequence[Axes]) -> bool:
    """Whether it is one for each channel, or each sample too. Others are left to XLA."""
    is_per_sample = not without(layout[-1], term.axes) and not without(
        term.axes, layout[0], layout[-1]
    )
    return is_per_sample or not without(term.axes, layout[-1])


def _layout(x: Term, summed: Axes, is_centered: bool) -> tuple[str, Sequence[Axes], Axes]:
    """The op, a layout for it that adds no transpose, and the axes that count groups."""
    if without(summed, order := x.axes):
        raise NearMiss("it is constant along an axis of its statistics")
    for index in (x.stored.index, x.index):
        if are_the_same(last := flat(*index)[-len(summed) :], summed):
            if size_of(summed) > WIDEST_ROW:
                raise NearMiss(f"its rows are longer than {WIDEST_ROW}")
            rows = [kept for run in index if (kept := without(run, summed))]
            return "layer_norm" if is_centered else "rms_norm", [*rows, last], ()
    first = order.index(among(order, summed)[0])
    groups = without(order[first:], summed)
    start = order.index(groups[0])
    if not is_centered or order[start : start + len(groups)] != groups:
        raise NearMiss("its statistics are neither over its last axes, nor over space in groups")
    return "group_norm", (order[:first], order[first:start], order[start:]), groups


def _spread(term: Term) -> Spread | None:
    epsilon, variance = 0.0, term
    for number, other in (term.operands, term.operands[::-1]) if term.op == "add" else ():
        if number.value is not None:
            epsilon, variance = number.value, other
    variance = variance.without("max", 0)
    of_squares = variance.operands[0] if variance.op == "sub" else variance
    if not (found := _sum(of_squares)) or not (y := _root(found[1].operands[0])):
        return None
    factor, total = found
    gain = factor * size_of(total.reduced)
    if variance.op == "sub":  # The mean of the squares, less the square of the mean.
        mean = _root(variance.operands[1])
        is_a_variance = mean and _is_one(gain) and _is_the_mean(mean, y, total.reduced)
        return Spread(term, total, y, True, 1.0, epsilon) if is_a_variance else None
    is_centered = y.op == "sub" and _is_the_mean(y.operands[1], y.operands[0], total.reduced)
    x = y.operands[0] if is_centered else y
    return Spread(term, total, x, is_centered, gain, epsilon / (gain or 1))


def _is_one(number: float) -> bool:
    return math.isclose(number, 1, rel_tol=1e-6)


def _sum(term: Term) -> tuple[float, Term] | None:
    number, factors = term.factors()
    is_a_sum = len(factors) == 1 and factors[0][1] == 1 and factors[0][0].op == "reduce_sum"
    return (number, factors[0][0]) if is_a_sum and factors[0][0].reduced else None


def _root(square: Term) -> Term | None:
    if square.op == "mul":
        return square.operands[0] if Term.equals(*square.operands) else None
    _, factors = square.factors(lambda term: term is square)
    return factors[0][0].without("abs") if [power for _, power in factors] == [2] else None


def _is_the_mean(term: Term, x: Term, axes: Axes) -> bool:
    if not (found := _sum(term)) or not x.equals(found[1].operands[0]):
        return False
    is_over_them = are_the_same(found[1].reduced, axes) and not among(axes, *found[1].core.index)
    return is_over_them and _is_one(found[0] * size_of(axes))


def _normalize(
    options: Options, out_dtype: Any, x: Any, weights: Sequence[Any], bias: Any
) -> list[jax.Array]:
    if len(weights) > 1 or not _is_one(options.gain):
        gain = jnp.full((1,) * x.ndim, options.gain, jnp.float32)
        weights = [
            functools.reduce(operator.mul, (each.astype(jnp.float32) for each in weights), gain)
        ]
    weight = next(iter(weights), None)
    groups = {"num_groups": options.groups} if options.kind == "group_norm" else {}
    norm = getattr(ops, f"{options.kind}_forward_jax")
    return [norm(x, weight, bias, epsilon=options.epsilon, out_dtype=out_dtype, **groups)]
