"""Runs a match beside the equations that it replaces: in float32, on small random arrays."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cudnn_jax._accelerate import axes
from cudnn_jax._accelerate.axes import Axis, flat
from cudnn_jax._accelerate.scope import POINTWISE, signature
from cudnn_jax._accelerate.swaps import Match, Move, NearMiss, Recipe, Slot
from cudnn_jax._primitive import config
from cudnn_jax.graph._jaxprs import closure, variables
from cudnn_jax.graph._program import MESH_PARAMS

NO_FLOAT64 = "no kernel takes float64"
_SMALL, _HARSH_DRAWS, _TOLERANCE = 4, 3, 1e-3
_RESIZABLE = POINTWISE | axes.VIEWS | axes.REDUCTIONS | {"iota", "concatenate", "gather"}
_RESIZABLE |= {"dot_general", "ragged_dot_general", "reduce_window_max", "slice"}
_QUICKLY = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}


@functools.lru_cache(maxsize=256)
def _verdicts(key: Hashable) -> list[Future[str | None]]:
    """The place for a verdict that equal layers share."""
    return []


def begin(match: Match) -> Future[str | None]:
    """What is wrong with the match, if anything. A new thread is in no trace, and under no mesh."""
    piece, has_x64 = _Piece(match), jax.enable_x64.value
    recipe, recipe_axes = match.recipe()

    def verdict() -> str | None:
        try:
            with jax.enable_x64(has_x64):
                return piece.disagreement(recipe, recipe_axes)
        except Exception as error:  # The function works as it is, so this must not end it.
            return f"it cannot be checked: {error}"

    kept = _verdicts((recipe, piece.signature))
    if not kept:
        thread = ThreadPoolExecutor(1)
        kept.append(thread.submit(verdict))
        thread.shutdown(wait=False)
    return kept[0]


class _Piece:
    def __init__(self, match: Match) -> None:
        self.match, self.scope = match, match.results[0].term.scope
        self.operands: list[Slot] = jax.tree.leaves(match.operands)
        slots = (*self.operands, *match.facts)[::-1]
        self.slots = {x: slot for slot in slots for x in variables([slot.term.core.atom])}
        self.roots = [slot.term.atom for slot in match.results]
        self.reads = [slot.term.stored.atom for slot in self.operands]
        self.order = closure(variables([*self.roots, *self.reads]), self._needs)
        self.equations = {x: e for x in self.order if (e := self._equation(x)) is not None}
        self.inputs = [x for x in self.order if x not in self.equations and self._is_drawn(x)]

    @property
    def signature(self) -> Any:
        others = [x for x in self.order if x not in self.equations]
        links = [x for other in others for x in (other, *self._needs(other))]
        constants = repr([self.scope.constant(x) for x in others])
        results = [*self.roots, *self.reads, *links]
        return signature(self.equations.values(), others, results), constants

    def disagreement(self, recipe: Recipe, recipe_axes: Sequence[Axis]) -> str | None:
        sums = (x for x, e in self.equations.items() if e.primitive.name == "reduce_sum")
        if any(x.aval.dtype == "float64" for x in sums):
            return NO_FLOAT64
        indices, twins = self._indices()
        whole = set(flat(*(twins[axis] for axis in flat(self.match.whole))))

        def small(run: axes.Axes) -> int:
            return math.prod(a.size if a in whole else min(a.size, _SMALL) for a in flat(run))

        shapes = {x: tuple(map(small, index)) for x, index in indices.items()}
        sizes = {axis: small(twin) for axis, twin in twins.items()}
        ours = dataclasses.replace(
            recipe,
            operands=tuple(map(_widened, recipe.operands)),
            results=tuple(map(_widened, recipe.results)),
            sizes=tuple(sizes[axis] for axis in recipe_axes),
        )
        rng = np.random.default_rng(0)
        draws = [
            {n: self._draw(x, shapes[x], sizes, rng, draw > 0) for n, x in enumerate(self.inputs)}
            for draw in range(1 + _HARSH_DRAWS)
        ]
        learnt = [n for n, x in enumerate(self.inputs) if self._is_learnt(x)]
        tangents = {n: rng.standard_normal(shapes[self.inputs[n]], np.float32) for n in learnt}

        def both(arrays: dict[int, Any], tangents: dict[int, Any]) -> Any:
            def run(moving: dict[int, Any]) -> Any:
                found = self._run(arrays | moving, shapes)
                return ours(*map(found, self.reads)), list(map(found, self.roots))

            return jax.jvp(run, ({n: arrays[n] for n in learnt},), (tangents,))

        with _on_the_host(), config.override(implementation="xla"):
            program = jax.jit(both, compiler_options=_QUICKLY)
            found = jax.device_get([program(arrays, tangents) for arrays in draws])
        if not all(_agree(*values) for values, _ in found):
            return "on small random inputs, ours gives other values"
        # Only in the mild draw: an added mask leaks gradient through a row that it hides wholly.
        if not _agree(*found[0][1]):
            return "on small random inputs, ours gives other gradients"
        return None

    def _needs(self, x: Any) -> list[Any]:
        if (equation := self._equation(x)) is not None:
            return variables(equation.invars)
        is_an_alias = x in self.scope.aliases and self.scope.constant(x) is None
        return variables([self.scope.aliases[x]]) if is_an_alias else []

    def _equation(self, x: Any) -> Any:
        scope = self.scope
        if x in self.slots or x in scope.aliases or scope.constant(x) is not None:
            return None
        equation = scope.producers.get(x)
        return equation if equation is not None and equation.primitive.name in _RESIZABLE else None

    def _is_drawn(self, x: Any) -> bool:
        return x not in self.scope.aliases and self.scope.constant(x) is None

    def _is_learnt(self, x: Any) -> bool:
        is_a_fact = any(slot.term.core.atom is x for slot in self.match.facts)
        return jnp.issubdtype(x.aval.dtype, jnp.floating) and not is_a_fact

    def _indices(self) -> tuple[dict[Any, axes.Index], dict[Axis, axes.Axes]]:
        """Which sizes shrink together: axes for each variable, and for each axis of the match."""
        indices = {x: axes.fresh(x.aval.shape, is_loose=True) for x in self.order}
        links: list[tuple[Any, axes.Index]] = []
        for x in self.order:
            if (equation := self.equations.get(x)) is not None:
                is_pointwise = equation.primitive.name in POINTWISE
                read = axes.of_operands(equation, indices[x], is_pointwise=is_pointwise)
                for axis in flat(*(run for index in read for run in index)):
                    axis.is_loose = True
                links += zip(equation.invars, read, strict=True)
            else:
                links += [(alias, indices[x]) for alias in self._needs(x) if alias.aval.shape]
        slots = *self.operands, *self.match.facts
        terms = [*(s.term.stored for s in slots), *(s.term.core for s in slots)]
        terms += [slot.term for slot in self.match.results]
        runs = [run for term in terms for run in term.index]
        runs += [run for slot in (*slots, *self.match.results) for run in slot.layout]
        twins = {axis: (Axis(axis.size, is_loose=True),) for axis in flat(*runs, self.match.whole)}
        for term in terms:
            twin = tuple(flat(*map(twins.__getitem__, flat(run))) for run in term.index)
            links.append((term.atom, twin))
        for x, index in links:
            if variables([x]) and x in indices and not axes.unify(indices[x], index):
                raise NearMiss("its reshapes have no smaller form")
        return indices, dict(twins)

    def _draw(
        self, x: Any, shape: tuple[int, ...], sizes: Mapping[Axis, int], rng: Any, is_harsh: bool
    ) -> np.ndarray:
        slot, dtype = self.slots.get(x), _wide(x.aval.dtype)
        if slot is None or slot.example is None:
            drawn = rng.standard_normal(shape) + 0.5
            return (drawn > 0 if dtype.kind == "b" else drawn).astype(dtype)
        own, laid_out = flat(*slot.term.core.index), flat(*slot.layout)
        drawn = slot.example(
            rng, tuple(math.prod(sizes[axis] for axis in flat(r)) for r in slot.layout), is_harsh
        )
        drawn = drawn.reshape([sizes[axis] for axis in laid_out])
        drawn = drawn[tuple(slice(None) if axis in own else 0 for axis in laid_out)]
        order = [axes.among(laid_out, own).index(axis) for axis in own]
        return np.transpose(drawn, order).reshape(shape).astype(dtype)

    def _run(self, arrays: Mapping[int, Any], shapes: Mapping[Any, Any]) -> Callable[[Any], Any]:
        """Gives a function from a variable to its value."""
        values = {x: arrays[number] for number, x in enumerate(self.inputs)}

        def read(x: Any) -> Any:
            if (constant := self.scope.constant(x)) is None:
                return values[x]
            return np.full(shapes[x] if x.aval.shape else (), _in_float32(constant))

        for x in self.order:
            if (equation := self.equations.get(x)) is not None:
                values[x] = self._replay(equation, list(map(read, equation.invars)), shapes[x])
            elif self._needs(x):
                values[x] = jnp.broadcast_to(read(self.scope.aliases[x]), shapes[x])
        return read

    def _replay(self, equation: Any, operands: list[Any], shape: tuple[int, ...]) -> jax.Array:
        params, (result,) = equation.params, equation.outvars
        changes: dict[str, Any] = dict.fromkeys(("shape", "new_sizes"), shape)
        changes |= dict.fromkeys(("dtype", "new_dtype"), _wide(result.aval.dtype))
        changes |= dict.fromkeys(("precision", "preferred_element_type", *MESH_PARAMS))
        if "slice_sizes" in params:
            changes["slice_sizes"] = tuple(map(min, params["slice_sizes"], operands[0].shape))
        if "limit_indices" in params:
            changes["limit_indices"] = tuple(map(operator.add, params["start_indices"], shape))
        if "reps" in params:
            changes["reps"] = tuple(map(operator.floordiv, shape, operands[0].shape))
        params = {name: changes.get(name, value) for name, value in params.items()}
        found = equation.primitive.bind(*map(jnp.asarray, operands), **params)
        if equation.primitive.name == "reduce_sum" and self.match.has_means:
            found *= (
                equation.invars[0].aval.size / result.aval.size / (operands[0].size / found.size)
            )
        return found


def _wide(dtype: Any) -> np.dtype:
    return np.dtype("float32") if jnp.issubdtype(dtype, jnp.floating) else dtype


def _widened(move: Move) -> Move:
    return move._replace(dtypes=tuple(map(_wide, move.dtypes)))


def _in_float32(x: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return x.astype(_wide(x.dtype))


def _on_the_host() -> Any:
    try:
        return jax.default_device(jax.local_devices(backend="cpu")[0])
    except RuntimeError:  # JAX_PLATFORMS leaves the CPU out.
        return jax.default_matmul_precision("highest")


def _agree(ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray]) -> bool:
    def close(a: np.ndarray, b: np.ndarray) -> bool:
        size = 1 + np.abs(b[np.isfinite(b)]).max(initial=0)
        return np.allclose(a, b, rtol=0, atol=_TOLERANCE * size, equal_nan=True)

    return all(map(close, ours, theirs))
