"""`jax.vjp` of a call from outside JAX, as two calls."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cudnn_jax._primitive.errors import UnsupportedError
from cudnn_jax.graph._program import Atom, Constant, Program
from cudnn_jax.ops._variants import calls
from cudnn_jax.ops._variants.calls import Call, Signature

_RESHAPES = "squeeze", "broadcast_in_dim", "stop_gradient"
_LATER = NotImplementedError, UnsupportedError
"""A refusal of the backward pass can wait until gradients are asked for."""


class Differentiated:
    """By the inputs at the places `wanted`.

    `forward` gives the function's results, and then those residuals that are neither among them nor
    among its inputs. Other places count through its inputs, and then through its results.
    """

    def __init__(self, signature: Signature, wanted: Sequence[int]) -> None:
        self.signature, self.wanted = signature, wanted
        inputs = calls.input_types(signature)
        program = calls.trace(signature, self._with_residuals, inputs)
        results, residuals = program.outputs[: self.count], program.outputs[self.count :]
        sources = _sources(program)
        found: list[Atom] = [*range(len(inputs)), *(sources.get(x, x) for x in results)]
        self._residuals: list[Any] = []
        for x in residuals:
            if isinstance(x, Constant):
                self._residuals.append(x.value)
                continue
            if (source := sources.get(x, x)) not in found:
                found.append(source)
                results += (x,)
            self._residuals.append((found.index(source), program.types[x].shape))
        self.forward = Call(signature, inputs, dataclasses.replace(program, outputs=results))
        self.residuals = sorted({x[0] for x in self._residuals if isinstance(x, tuple)})
        self.backward = functools.cache(self._backward)

    @functools.cached_property
    def moving(self) -> tuple[int, ...]:
        """The results whose cotangents matter, and in any case the first."""
        results = self.forward.results[: self.count]
        real = tuple(i for i, t in enumerate(results) if _is_real(t))
        try:
            needed = self.backward(real).program.needed()
        except _LATER:
            return real
        return tuple(i for n, i in enumerate(real, len(self.residuals)) if n in needed or not i)

    @functools.cached_property
    def kept(self) -> list[int]:
        """The `residuals` that some launch reads."""
        try:
            touched = self.backward(self.moving).schedule.touched
        except _LATER:
            return self.residuals
        return [place for number, place in enumerate(self.residuals) if number in touched]

    def _with_residuals(self, *arrays: jax.Array) -> list[jax.Array]:
        def of_wanted(moving: dict[int, jax.Array]) -> list[jax.Array]:
            results, self.outline = self.signature.apply(
                list((dict(enumerate(arrays)) | moving).values())
            )
            return results

        results, pull_back = jax.vjp(of_wanted, {place: arrays[place] for place in self.wanted})
        residuals, self._pull_back = jax.tree.flatten(pull_back)
        self.count = len(results)
        return [*results, *residuals]

    def _backward(self, moved: tuple[int, ...]) -> Call:
        """It takes the `residuals`, and the cotangents of the results at the places `moved`."""

        def zero(t: Any) -> Any:
            return jnp.zeros_like(t) if _is_real(t) else np.zeros(t.shape, jax.dtypes.float0)

        def gradients(*arrays: jax.Array) -> list[jax.Array]:
            kept = dict(zip(self.residuals, arrays, strict=False))
            residuals = [
                kept[x[0]].reshape(x[1]) if isinstance(x, tuple) else x for x in self._residuals
            ]
            given = dict(zip(moved, arrays[len(kept) :], strict=True))
            cotangents = [given[i] if i in given else zero(t) for i, t in enumerate(results)]
            (found,) = jax.tree.unflatten(self._pull_back, residuals)(cotangents)
            return [found[place] for place in self.wanted]

        results = self.forward.results[: self.count]
        every = [*self.forward.inputs, *self.forward.results]
        inputs = [every[place] for place in self.residuals] + [results[place] for place in moved]
        return Call(self.signature, inputs, calls.trace(self.signature, gradients, inputs))


def _is_real(t: Any) -> bool:
    return jnp.issubdtype(t.dtype, jnp.floating)


def _sources(program: Program) -> dict[Atom, Atom]:
    """For each variable that is another in a new shape, that other."""
    sources: dict[Atom, Atom] = {}
    for each in program.instructions:
        name = each.primitive.name
        if name in _RESHAPES or (name == "reshape" and not dict(each.params)["dimensions"]):
            old, new = program.types_of(each)
            if isinstance(each.inputs[0], int) and old.size == new.size:
                sources[each.outputs[0]] = sources.get(each.inputs[0], each.inputs[0])
    return sources
