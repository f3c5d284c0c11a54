"""Sorting the masks and biases of attention's logits into what our op takes."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from cudnn_jax._accelerate import masks
from cudnn_jax._accelerate.axes import Axes, among, flat, size_of, without
from cudnn_jax._accelerate.masks import Band, Condition
from cudnn_jax._accelerate.sight import Blind, Sight
from cudnn_jax._accelerate.softmax import Addend, Logits, Selection
from cudnn_jax._accelerate.swaps import NearMiss, Slot
from cudnn_jax._accelerate.terms import Term
from cudnn_jax._primitive import config
from cudnn_jax.ops._sdpa.options import hiding_limit

_HIDING = -9000.0
"""From here down a logit has no weight beside another. -1e4 in bfloat16 is -9984."""
_ABSORBING = hiding_limit(jnp.float32)


class _Barrier(NamedTuple):
    """A stage that hides the keys at which one of its conditions fails."""

    conditions: tuple[Condition, ...]
    penalty: float
    is_added: bool


def read(
    logits: Logits, zeroed: Selection | None, batch: Axes, heads: Axes, queries: Axes, keys: Axes
) -> tuple[Sight, dict[str, list[Slot]], list[Slot]]:
    """With the operands of `Sight.attend`, and the static masks that its band stands for.

    `zeroed` is a `where` that clears weights after the softmax.
    """
    if any(stage.is_capped for stage in logits.stages):
        raise NearMiss("it has a mask or a bias inside its softcap")
    barriers, terms, blind = _divided(logits.stages, batch, heads, queries, keys)
    if zeroed:
        if [isinstance(s, Selection) and s.is_like(zeroed) for s in logits.stages] != [True]:
            raise NearMiss("its weights change after the softmax, as under dropout")
        blind = blind and "zero"
    band, ids, flags = _sorted(barriers, batch, queries, keys)
    layout = batch, heads, queries, keys

    def flag(term: Term, holds: Any, fails: Any, *_: Any) -> Slot:
        return Slot(term, layout, functools.partial(_some_flags, holds, fails))

    example = _some_bias if blind == "peak" else None
    sides = zip(ids, (queries, keys), strict=False)
    operands = {
        "ids": [Slot(x, (batch, own), _some_ids, is_full=True) for x, own in sides],
        "flags": [flag(*each) for each in flags],
        "terms": [
            Slot(s.term, layout, example)
            if isinstance(s, Addend)
            else flag(s.term, s.keeps, not s.keeps)
            for s in terms
        ],
    }
    banded = (each for barrier in barriers for each in barrier.conditions if each.band)
    facts = [Slot(each.term, layout, functools.partial(_the_band, each)) for each in banded]
    holds = tuple(np.asarray(each.holds).item() for each in flags)
    numbers = tuple((s.factor, None) if isinstance(s, Addend) else (s.fill, s.keeps) for s in terms)
    return Sight(band, holds, numbers, blind), operands, facts


def _divided(
    stages: Sequence[Addend | Selection], batch: Axes, heads: Axes, queries: Axes, keys: Axes
) -> tuple[list[_Barrier], list[Addend | Selection], Blind]:
    """Those that become masks, and those that make up the bias.

    Masks alone cannot say what a row gets whose keys are all hidden, but by unequal amounts. Where
    that may happen, all stages go into one bias, whose rows `Sight` lifts. A bias for each head is
    taken for positions and not for padding, since that one bias would be as large as the logits.
    """
    masked = {stage: found for stage in stages if (found := _barrier(stage, (queries, keys)))}
    barriers, terms = list(masked.values()), [stage for stage in stages if stage not in masked]
    shows_a_key = _shows_every_query_a_key(barriers, batch, queries, keys)
    if shows_a_key and not terms:
        return barriers, [], None
    penalties = {each.penalty for each in barriers}
    are_infinite, absorb = penalties == {-math.inf}, all(x <= _ABSORBING for x in penalties)
    are_selected = not any(each.is_added for each in barriers)
    is_level = (
        are_infinite or (len(penalties) == 1 and are_selected) or (len(barriers) == 1 and absorb)
    )
    if is_level and all(absorb and among(each.term.axes, heads) for each in terms):
        return barriers, terms, "nan" if are_infinite and not shows_a_key else "mean"
    if any(not each.is_added and each.penalty > _ABSORBING for each in barriers):
        raise NearMiss("a mild mask meets a bias or another mask, and may not hide its keys")
    return [], list(stages), "peak"


def _barrier(stage: Addend | Selection, plane: tuple[Axes, Axes]) -> _Barrier | None:
    """None for a bias."""
    if isinstance(stage, Selection) and not stage.fill <= _HIDING:
        raise NearMiss(f"its mask gives logits of {stage.fill:g}, which still have a weight")
    mask = masks.read(stage.term, plane)
    for each in mask.readings() if mask else ():
        if isinstance(stage, Selection):
            if each.inside == stage.keeps:
                return _Barrier(each.conditions, stage.fill, False)
        elif each.inside == 0 and (penalty := stage.factor * float(each.outside)) <= _HIDING:
            return _Barrier(each.conditions, penalty, True)
    if isinstance(stage, Selection):
        return _Barrier((Condition(stage.term, stage.keeps, not stage.keeps),), stage.fill, False)
    return None


def _sorted(
    barriers: Sequence[_Barrier], batch: Axes, queries: Axes, keys: Axes
) -> tuple[Band | None, Sequence[Any], list[Condition]]:
    """The conditions as one band, the ids of queries and keys, and dense masks."""
    conditions = [each for barrier in barriers for each in barrier.conditions]
    bands = [each.band for each in conditions if each.band]
    band = Band(*map(min, zip(*bands, strict=True))) if bands else None
    ids: Sequence[Any] = ()
    flags = []
    takes_ids = not band or config.current().implementation != "cudnn"  # It has no positions.
    for each in (each for each in conditions if not each.band):
        if takes_ids and not ids and (ids := _ids(each, batch, queries, keys)):
            continue
        flags.append(each)
    return band, ids, flags


def _ids(condition: Condition, batch: Axes, queries: Axes, keys: Axes) -> Sequence[Any]:
    term = condition.term
    if term.op != ("eq" if condition.holds else "ne"):
        return ()
    sides = sorted(term.operands, key=lambda x: bool(among(x.axes, keys)))
    fit = (
        np.can_cast(x.dtype, np.int32)
        and x.dtype.kind in "iu"
        and among(x.axes, own)
        and not without(x.axes, batch, own)
        for x, own in zip(sides, (queries, keys), strict=True)
    )
    return sides if all(fit) else ()


def _shows_every_query_a_key(
    barriers: Sequence[_Barrier], batch: Axes, queries: Axes, keys: Axes
) -> bool:
    band, ids, flags = _sorted(barriers, batch, queries, keys)
    before, after = band or (size_of(queries), 0)
    if flags or min(before, after) < 0 or size_of(queries) - before > size_of(keys):
        return False
    if not ids:
        return True
    # A token is in its own segment, if the two sides read one array in the same way.
    places = [
        [axis if axis not in flat(own) else None for axis in flat(*x.core.index)]
        for x, own in zip(ids, (queries, keys), strict=True)
    ]
    return ids[0].core.atom is ids[1].core.atom and places[0] == places[1]


def _some_ids(rng: np.random.Generator, shape: tuple[int, ...], is_harsh: bool) -> np.ndarray:
    return rng.integers(1 + is_harsh, size=shape)


def _some_flags(
    holds: Any, fails: Any, rng: np.random.Generator, shape: tuple[int, ...], is_harsh: bool
) -> np.ndarray:
    return np.where(rng.random(shape) >= 0.4 * is_harsh, holds, fails)


def _some_bias(rng: np.random.Generator, shape: tuple[int, ...], is_harsh: bool) -> np.ndarray:
    return _some_flags(rng.standard_normal(shape), -1e20, rng, shape, is_harsh)


def _the_band(condition: Condition, _: Any, shape: tuple[int, ...], __: bool) -> np.ndarray:
    assert condition.band
    inside = np.broadcast_to(condition.band.as_array(*shape[2:]), shape)
    return np.where(inside, condition.holds, condition.fails)
