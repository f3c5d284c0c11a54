"""Reading the choice of one entry in each row: by a gather, or by a sum against a one-hot array."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cudnn_jax._accelerate import diagonals, masks, softmax
from cudnn_jax._accelerate.axes import Axes, among, flat, size_of, unify, without
from cudnn_jax._accelerate.masks import Mask
from cudnn_jax._accelerate.swaps import NearMiss, Slot
from cudnn_jax._accelerate.terms import Term


class Pick(NamedTuple):
    """`gain * table[..., label]`, or `fill` if there is no such column. With None it is clipped."""

    table: Term
    columns: Axes
    labels: Term
    fill: float | None
    gain: float = 1.0
    facts: tuple[Slot, ...] = ()
    weights: tuple[Term, ...] = ()
    """Further factors, one for each row."""
    is_promised: bool = False
    """Whether a clipped label has no gradient, as under `x[labels]`."""


def read(term: Term) -> Pick | None:
    """Only from a table that a matrix product leads to."""
    if not term.operands[0].comes_from("dot_general"):
        return None
    return _gathered(term) if term.op == "gather" else _summed(term)


def _gathered(term: Term) -> Pick | None:
    params, (table, starts) = term.equation.params, term.operands
    dims = params["dimension_numbers"].start_index_map
    places = starts.operands if len(dims) > 1 and starts.op == "concatenate" else [starts]
    if len(places) != len(dims) or any(params["slice_sizes"][dim] != 1 for dim in dims):
        return None
    picked, facts = [], []
    for run, place in zip((table.index[dim] for dim in dims), places, strict=True):
        counted = diagonals.read(place, (), place.axes) if len(dims) > 1 else None
        is_a_range = counted is not None and np.array_equal(counted, range(size_of(run)))
        if is_a_range and unify((place.axes,), (run,)):  # As in `logits[arange(tokens), labels]`.
            facts.append(Slot(place, [place.axes], lambda _, shape, __: np.arange(*shape)))
        else:
            picked.append((run, place))
    if len(picked) != 1 or not picked[0][0] or without(flat(*term.index), *table.index):
        return None
    fills = params["mode"] == jax.lax.GatherScatterMode.FILL_OR_DROP
    fill = float(params["fill_value"]) if fills else None
    is_promised = params["mode"] == jax.lax.GatherScatterMode.PROMISE_IN_BOUNDS
    return Pick(table, *picked[0], fill, facts=tuple(facts), is_promised=is_promised)


def _summed(term: Term) -> Pick | None:
    for others, mask in _masked(term.operands[0]):
        flag, holds, *_ = mask.conditions[0] if len(mask.conditions) == 1 else (term, False)
        if flag.op != "eq" or not holds:
            continue
        for labels, places in (flag.operands, flag.operands[::-1]):
            if places.op != "iota" or not jnp.issubdtype(labels.dtype, jnp.integer):
                continue
            columns = places.core.index[places.equation.params["dimension"]]
            if not columns or without(columns, term.reduced) or among(labels.axes, columns):
                continue
            tables = [x for x in others if among(x.axes, columns)]
            if len(tables) != 1 or size_of(columns) - 1 > jnp.iinfo(labels.dtype).max:
                continue
            table, weights = tables[0], tuple(x for x in others if x not in tables)
            if mask.outside != 0 and softmax.log_weights(table):
                raise NearMiss("its labels are smoothed")
            if mask.outside == 0 and not without(term.reduced, table.axes):
                return Pick(table, columns, labels, 0.0, float(mask.inside), weights=weights)
    return None


def _masked(term: Term) -> Iterator[tuple[list[Term], Mask]]:
    """Each way to read it as arrays times a mask."""
    if selected := softmax.selection(term):
        table, stage = selected
        mask = masks.read(stage.term) if stage.fill == 0 else None
        for each in mask.readings() if mask else ():
            if each.inside == stage.keeps:
                yield [table], Mask(each.conditions, 1, 0)
        return
    gain, factors = term.factors()
    terms = [factor for factor, power in factors if power == 1]
    for factor in terms if len(terms) == len(factors) else ():
        if mask := masks.read(factor):
            others = [x for x in terms if x is not factor]
            yield others, Mask(mask.conditions, gain * float(mask.inside), mask.outside)
