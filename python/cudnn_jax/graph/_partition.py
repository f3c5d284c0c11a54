"""Finding the pieces of a flat jaxpr."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from cudnn_jax._runtime.pointwise import COMPARISONS
from cudnn_jax._runtime.step import FLOATS, FP8
from cudnn_jax.graph import _epilogue
from cudnn_jax.graph._anchors import READERS
from cudnn_jax.graph._anchors.base import Anchor
from cudnn_jax.graph._anchors.contraction import Contraction
from cudnn_jax.graph._jaxprs import live, readers, variables
from cudnn_jax.graph._piece import Piece, Reduction
from cudnn_jax.graph._program import Program

_REDUCTIONS = {f"reduce_{mode}": mode for mode in ("sum", "prod", "max", "min")}
_MOST_NODES = 64  # A longer epilogue compiles slowly, and no longer hides behind the product.


class Placed(NamedTuple):
    """A piece, standing among equations like one of them."""

    piece: Piece
    invars: list[Any]
    outvars: list[Any]
    effects: frozenset[Any] = frozenset()


def schedule(jaxpr: Any, *, bits_may_vary: bool) -> list[Any]:
    """Equations and `Placed` pieces, in an order in which they can run.

    A piece ends in a reduction that is not exact only if its `bits_may_vary`.
    """
    steps = live(jaxpr.eqns, jaxpr.outvars)
    for equation in [step for step in steps if _name(step) in READERS]:
        if _has_plain_sharding(equation) and (anchor := READERS[_name(equation)](equation)):
            search = _Search(steps, jaxpr.outvars, bits_may_vary)
            steps = live(search.place(equation, anchor), jaxpr.outvars)
    return steps


def is_elementwise(step: Any) -> bool:
    """Whether it may run on float32 values that JAX would have rounded to 16 bits."""
    if _name(step) not in _epilogue.PRIMITIVES or step.params.get("accuracy") is not None:
        return False
    # Two arrays that were equal, such as a row and its maximum, are not once only one is rounded.
    compares_arrays = _name(step) in COMPARISONS and len(variables(step.invars)) == 2
    return (
        len(step.invars) <= 3
        and all(_dtype(x) in (*FLOATS, "bool") for x in (*step.invars, *step.outvars))
        and not _is_a_rounding(step)
        and not (compares_arrays and step.invars[0].aval.dtype.itemsize == 2)
    )


class _Search:
    def __init__(self, steps: Sequence[Any], outputs: Sequence[Any], bits_may_vary: bool) -> None:
        self.steps, self.bits_may_vary = steps, bits_may_vary
        self.producers = {x: step for step in steps for x in step.outvars}
        self.readers = readers(steps, outputs)

    def place(self, equation: Any, anchor: Anchor) -> list[Any]:
        """The steps, with a piece in the place of `equation` and of all that it absorbs."""
        anchor, operands, last = self._widen(equation, anchor)
        (product,) = last.outvars
        start = next(place for place, step in enumerate(self.steps) if step is last)
        later = self.steps[start + 1 :]
        is_open = anchor.takes_epilogue and not _sums_shards(anchor, operands)
        absorbed = self._absorbable(product, later) if is_open else []
        while not _is_a_good_cut(product, results := self._results(product, absorbed)):
            absorbed.pop()

        # Whatever does not wait for the piece goes first, since the piece may read it.
        taken, waiting, before, after = set(map(id, absorbed)), set(results), [], []
        for step in (step for step in later if id(step) not in taken):
            if step.effects or not waiting.isdisjoint(variables(step.invars)):
                waiting.update(step.outvars)
                after.append(step)
            else:
                before.append(step)
        placed = self._piece(anchor, operands, product, absorbed, results)
        return [*self.steps[:start], *before, placed, *after]

    def _widen(self, equation: Any, anchor: Anchor) -> tuple[Anchor, list[Any], Any]:
        """Takes in the conversions and transposes next to a product, which cost it nothing."""
        operands = list(equation.invars)
        for place in range(len(operands)):
            while source := self._producer(operands[place]):
                if _name(source) == "transpose" and isinstance(anchor, Contraction):
                    anchor = anchor.transposed(
                        place, np.argsort(source.params["permutation"]).tolist()
                    )
                elif not _is_a_widening(source):
                    break
                operands[place] = source.invars[0]
        while isinstance(anchor, Contraction):
            reader, *others = self.readers[equation.outvars[0]]
            if others or _name(reader) != "transpose":
                break
            anchor, equation = anchor.transposed(2, reader.params["permutation"]), reader
        return anchor, operands, equation

    def _absorbable(self, product: Any, later: Sequence[Any]) -> list[Any]:
        inside, absorbed = {product}, []
        waiting: set[Any] = set()
        for step in later:
            reads = variables(step.invars)
            if step.effects or not waiting.isdisjoint(reads):
                waiting.update(step.outvars)
            elif inside.isdisjoint(reads):
                continue
            elif self._continues(step, product):
                absorbed.append(step)
                inside.update(step.outvars)
            else:
                absorbed += [step] if self._is_a_last_step(step) else []
                waiting.update(step.outvars)
        return absorbed[:_MOST_NODES]

    def _continues(self, step: Any, product: Any) -> bool:
        # A wide copy of a value that others read has to equal it.
        is_a_copy = _is_a_widening(step) and len(self.readers[step.invars[0]]) > 1
        is_whole = is_elementwise(step) and step.outvars[0].aval.shape == product.aval.shape
        return is_whole and not is_a_copy

    def _is_a_last_step(self, step: Any) -> bool:
        if _is_a_rounding(step):
            return True
        if _name(step) in _REDUCTIONS:
            is_allowed = self.bits_may_vary or _reduction(step).is_exact
            return is_allowed and _dtype(step.invars[0]) in FLOATS and bool(step.params["axes"])
        if _name(step) != "convert_element_type" or _dtype(step.outvars[0]) not in FP8:
            return False
        # cuDNN saturates where JAX gives NaN, so only what is in range may be converted.
        clamp, largest = self._producer(step.invars[0]), jnp.finfo(step.outvars[0].aval.dtype).max
        bounds = [self._source(x)[0] for x in clamp.invars[::2]] if _name(clamp) == "clamp" else []
        return bool(bounds) and all(
            isinstance(x, Literal) and abs(float(x.val)) <= float(largest) for x in bounds
        )

    def _results(self, product: Any, absorbed: Sequence[Any]) -> list[Any]:
        taken = set(map(id, absorbed))
        made = (product, *(step.outvars[0] for step in absorbed))
        return [x for x in made if any(id(reader) not in taken for reader in self.readers[x])]

    def _piece(
        self, anchor: Anchor, operands: Any, product: Any, absorbed: Any, results: Any
    ) -> Placed:
        reduced = {step.outvars[0]: step for step in absorbed if _name(step) in _REDUCTIONS}
        equations = [step for step in absorbed if step.outvars[0] not in reduced]
        # Several sides that come from one array, as a derivative's do, are cheaper to recompute.
        equations = min(
            (self._with_producers(product, equations), equations),
            key=lambda each: sum(x.aval.size for x, _ in self._sides(product, each)),
        )
        sides = self._sides(product, equations)
        inputs = [product, *(reads[0] for reads in sides.values())]
        known = {x: reads[0] for reads in sides.values() for x in reads[1:]}
        for x in _outside(product, equations):
            if isinstance(source := self._source(x)[0], Literal):
                known[x] = source
        outputs = [reduced[x].invars[0] if x in reduced else x for x in results]
        reductions = tuple(_reduction(reduced[x]) if x in reduced else None for x in results)
        epilogue = Program.of_elements(inputs, known, equations, outputs)
        piece = Piece(anchor, tuple(axes for _, axes in sides), epilogue, reductions)
        return Placed(piece, [*operands, *(x for x, _ in sides)], results)

    def _with_producers(self, product: Any, equations: list[Any]) -> list[Any]:
        wanted, found = set(_outside(product, equations)), []
        for step in reversed(self.steps):
            is_wanted = is_elementwise(step) and step.outvars[0] in wanted
            if is_wanted and step.outvars[0].aval.shape == product.aval.shape:
                wanted.update(variables(step.invars))
                found.append(step)
        return equations if len(found) > _MOST_NODES else found[::-1] + equations

    def _sides(self, product: Any, equations: Any) -> Mapping[tuple[Any, Any], list[Any]]:
        """For each array and its axes, the variables that are broadcasts of it."""
        sides: dict[tuple[Any, Any], list[Any]] = {}
        for x in _outside(product, equations):
            if not isinstance((source := self._source(x))[0], Literal):
                sides.setdefault(source, []).append(x)
        return sides

    def _source(self, x: Any) -> tuple[Any, tuple[int, ...]]:
        """What `x` is a broadcast of, and the axes of `x` that those of it stand for."""
        axes = tuple(range(x.aval.ndim))
        while _name(step := self._producer(x)) in ("broadcast_in_dim", "pvary") or (
            _name(step) == "convert_element_type" and _dtype(step.invars[0]) == _dtype(x)
        ):
            kept = step.params.get("broadcast_dimensions", range(len(axes)))
            x, axes = step.invars[0], tuple(axes[axis] for axis in kept)
        return x, axes

    def _producer(self, x: Any) -> Any:
        return None if isinstance(x, Literal) else self.producers.get(x)


def _reduction(step: Any) -> Reduction:
    return Reduction(_REDUCTIONS[_name(step)], tuple(step.params["axes"]))


def _outside(product: Any, equations: Sequence[Any]) -> list[Any]:
    made = {product, *(step.outvars[0] for step in equations)}
    reads = (x for step in equations for x in variables(step.invars))
    return list(dict.fromkeys(x for x in reads if x not in made))


def _is_a_good_cut(product: Any, results: Sequence[Any]) -> bool:
    """XLA would recompute many values from one, so a piece must not write them all."""
    whole = [x for x in results if x.aval.shape == product.aval.shape]
    is_small = len(whole) == 1 or (
        len(whole) <= 2 and sum(map(_bytes, whole)) <= 2 * _bytes(product)
    )
    return results == [product] or (is_small and all(_dtype(x) != "bool" for x in results))


def _is_a_rounding(step: Any) -> bool:
    if _name(step) != "convert_element_type":
        return False
    source, target = _dtype(step.invars[0]), _dtype(step.outvars[0])
    return source in FLOATS and target in FLOATS and target not in (source, "float32")


def _is_a_widening(step: Any) -> bool:
    if _name(step) != "convert_element_type":
        return False
    source, target = _dtype(step.invars[0]), _dtype(step.outvars[0])
    return (
        target in FLOATS if source in (*FP8, "int8") else source in FLOATS and target == "float32"
    )


def _has_plain_sharding(equation: Any) -> bool:
    specs = (x.aval.sharding.spec for x in (*equation.invars, *equation.outvars))
    return not any(spec.unreduced or spec.reduced for spec in specs)


def _sums_shards(anchor: Anchor, operands: Sequence[Any]) -> bool:
    """Whether the types show a sum over devices, which has to come before any epilogue."""
    return any(
        axes and dim in anchor.parallel and dim not in anchor.dims[-1]
        for x, dims in zip(operands, anchor.dims, strict=False)
        for dim, axes in zip(dims, x.aval.sharding.spec, strict=False)
    )


def _name(step: Any) -> str:
    return "" if step is None or isinstance(step, Placed) else step.primitive.name


def _dtype(x: Any) -> str:
    return x.aval.dtype.name


def _bytes(x: Any) -> int:
    return math.prod(x.aval.shape) * x.aval.dtype.itemsize
