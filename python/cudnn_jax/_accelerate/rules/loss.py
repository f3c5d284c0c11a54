"""The label's entry of logits, or of their log-softmax, where a matmul gives the logits."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cudnn_jax._accelerate import picks, softmax
from cudnn_jax._accelerate.axes import Axes, among, are_the_same, flat, without
from cudnn_jax._accelerate.dtypes import common_dtype, highest_precision
from cudnn_jax._accelerate.softmax import Addend, Logits
from cudnn_jax._accelerate.swaps import Match, NearMiss, Slot
from cudnn_jax._accelerate.terms import Term
from cudnn_jax.ops import _arguments as check
from cudnn_jax.ops._cross_entropy import definition
from cudnn_jax.ops._cross_entropy.arguments import Arguments


class Options(NamedTuple):
    op: definition.Options
    starts: tuple[int, ...]
    bias_factors: tuple[float, ...]
    is_normalized: bool
    fill: str | None
    """As text, since NaN is not equal to itself."""
    is_promised: bool
    gain: float
    summed: tuple[int, ...]
    totals: int


def find(root: Term) -> Match | None:
    if (pick := picks.read(root)) is None:
        return None
    scores, axes = softmax.log_weights(pick.table) or (pick.table, None)
    totals = _log_totals(scores, pick.columns)
    if not scores.comes_from("dot_general") or not (axes or totals):
        return None
    if axes and not are_the_same(axes, pick.columns):
        raise NearMiss("its softmax is not over the axis that the labels index")
    logits = softmax.logits(scores)
    biases, width = _biases(logits, pick.columns), logits.product.reduced
    x, weight = sorted(logits.product.operands, key=lambda x: bool(among(x.axes, pick.columns)))
    given, tokens, starts = _tokens(logits, x, pick.columns)
    is_shared = are_the_same(weight.axes, [*width, *pick.columns])
    if not is_shared or without(flat(*scores.index), *tokens, pick.columns):
        raise NearMiss("its weight is not one matrix for all tokens")
    kept = [run for run in tokens if among(run, *root.index) or not run]
    if without(flat(*kept), *root.index):
        raise NearMiss("it sums over a part of an axis")

    dtype, is_transposed = common_dtype(x, weight), weight.axes[0] in flat(pick.columns)
    matrix = (pick.columns, width) if is_transposed else (width, pick.columns)
    operands = {
        "x": Slot(x, (*given, width), dtype=dtype, is_full=True),
        "weight": Slot(weight, matrix, dtype=dtype, is_full=True),
        "labels": Slot(pick.labels, tokens, _some_labels, is_full=True),
        "weights": [Slot(each, tokens) for each in pick.weights],
        "biases": [Slot(each.term, (pick.columns,), is_full=True) for each in biases],
    }
    precision = highest_precision(dtype, logits.product)
    options = Options(
        definition.Options(precision, logits.softcap, is_transposed, logits.scale),
        tuple(starts),
        tuple(each.factor for each in biases),
        bool(axes),
        None if pick.fill is None else repr(pick.fill),
        pick.is_promised,
        pick.gain,
        tuple(dim for dim, run in enumerate(tokens) if run not in kept),
        len(totals),
    )
    results = [Slot(root, kept), *(Slot(total, tokens) for total in totals)]
    features = ["bias"] * bool(biases) + ["softcap"] * bool(logits.softcap)
    spared = {logits.product.core.atom: "its logits are used elsewhere, as by an accuracy"}
    sliced = without(flat(*given), *tokens) + without(flat(*tokens), *given)
    return Match(_pick, options, operands, results, ", ".join(features), spared, pick.facts, sliced)


def _log_totals(scores: Term, columns: Axes) -> list[Term]:
    """Every log-sum-exp of the scores that is computed."""
    found = []
    for equation in scores.scope.descendants([scores.core.atom]):
        if equation.primitive.name in ("add", "log", "custom_jvp_call"):
            term = Term.of(scores.scope, equation.outvars[0], is_loose=True)
            total = softmax.log_total(term) if len(equation.outvars) == 1 else None
            if total and scores.equals(total[0]) and are_the_same(total[1], columns):
                found.append(term)
    return found


def _tokens(logits: Logits, x: Term, columns: Axes) -> tuple[list[Axes], list[Axes], list[int]]:
    """The dimensions of the tokens in `x` and in the loss, and where the second begin."""
    if not logits.cut:
        width = logits.product.reduced
        tokens: list[Axes] = [run for dim in x.index if (run := without(dim, width))]
        return tokens, tokens, [0] * len(tokens)
    params, (whole,) = logits.cut.equation.params, logits.cut.operands
    if {*(params["strides"] or ())} - {1} or without(columns, *whole.index):
        raise NearMiss("its logits are sliced with a stride, or along the vocabulary")
    dims = [dim for dim, run in enumerate(whole.index) if without(run, columns)]
    given, tokens = ([x.index[dim] for dim in dims] for x in (whole, logits.cut.core))
    return given, tokens, [params["start_indices"][dim] for dim in dims]


def _biases(logits: Logits, columns: Axes) -> list[Addend]:
    biases = [
        stage
        for stage in logits.stages
        if isinstance(stage, Addend)
        and stage.is_capped == bool(logits.softcap)
        and not without(stage.term.axes, columns)
    ]
    if logits.factors or len(biases) < len(logits.stages):
        raise NearMiss("its logits are more than a product, a bias, a constant scale and a softcap")
    return biases


def _pick(
    options: Options, _: Any, x: Any, weight: Any, labels: Any, weights: Any, biases: Any
) -> list[Any]:
    labels = check.indices("labels", labels)
    inputs = {
        "x": x[tuple(map(slice, options.starts, np.add(options.starts, labels.shape)))],
        "weight": weight,
        "labels": labels.clip(0, weight.shape[0 if options.op.is_transposed else 1] - 1),
    }
    for factor, bias in zip(options.bias_factors, biases, strict=True):
        inputs["bias"] = inputs.get("bias", 0) + factor * bias.astype(jnp.float32)
    picked, lse = Arguments(inputs, options.op).statistics()
    picked = options.gain * (picked - lse if options.is_normalized else picked)
    if options.fill is not None:
        picked = jnp.where(inputs["labels"] == labels, picked, float(options.fill))
    elif options.is_promised:
        picked = jnp.where(inputs["labels"] == labels, picked, jax.lax.stop_gradient(picked))
    picked = math.prod(weights, start=picked)
    return [picked.sum(options.summed), *[lse] * options.totals]


def _some_labels(rng: np.random.Generator, shape: tuple[int, ...], is_harsh: bool) -> np.ndarray:
    return rng.integers(-1, 6, size=shape) if is_harsh else rng.integers(2, size=shape)
