"""A jaxpr as a flat value, which can be a static option and be run anywhere.

A jaxpr will not do for that: it is compared by identity, and its types tie it to the mesh and the
shard_map in which it was traced.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal, Primitive
from jax.extend.core.primitives import select_n_p

from cudnn_jax._primitive.manual_axes import vary_together
from cudnn_jax.graph._jaxprs import Closed, simplified

_CALLS = {"jit", "closed_call", "custom_jvp_call", "checkpoint", "remat2"}
IDENTITIES = {"pvary", "copy", "name", "reshard", "mesh_cast", "sharding_constraint"}
MESH_PARAMS = {"sharding", "out_sharding"}


class Constant(NamedTuple):
    dtype: np.dtype
    shape: tuple[int, ...]
    data: bytes

    @classmethod
    def of(cls, value: Any, dtype: Any = None) -> "Constant":
        array = np.asarray(value, dtype)
        return cls(array.dtype, array.shape, array.tobytes())

    @property
    def value(self) -> np.ndarray:
        return np.frombuffer(self.data, self.dtype).reshape(self.shape)


Atom = int | Constant
"""Variables are numbered: first the inputs, then the results of each instruction in turn."""


class Instruction(NamedTuple):
    primitive: Primitive
    params: tuple[tuple[str, Any], ...]
    inputs: tuple[Atom, ...]
    outputs: tuple[int, ...]

    def bind(self, operands: Sequence[Any]) -> Sequence[jax.Array]:
        results = self.primitive.bind(*vary_together(operands), **dict(self.params))
        return results if self.primitive.multiple_results else [results]


@dataclasses.dataclass(frozen=True)
class Program:
    """Calls are inlined, so a `custom_jvp` is lost unless it was applied before tracing."""

    types: tuple[jax.ShapeDtypeStruct, ...]
    """Of every variable."""
    instructions: tuple[Instruction, ...]
    outputs: tuple[Atom, ...]

    @classmethod
    def trace(cls, function: Callable[..., Any], *examples: Any) -> "Program":
        """`function` takes arrays, and may not close over traced ones."""
        return cls.from_jaxpr(jax.make_jaxpr(function)(*examples))

    @classmethod
    def from_jaxpr(cls, closed: Any) -> "Program":
        flat = _Flattener()
        outputs = flat.inline(closed, [flat.variable(aval) for aval in closed.in_avals])
        return cls(tuple(flat.types), tuple(flat.instructions), tuple(outputs))

    @classmethod
    def of_elements(
        cls, inputs: Sequence[Any], known: Mapping[Any, Any], equations: Any, outputs: Any
    ) -> "Program":
        """What elementwise equations of a jaxpr do to one element.

        `known` maps further variables to one of the `inputs`, or to a literal.
        """
        flat = _Flattener()
        atoms: dict[Any, Atom] = {x: flat.variable(x.aval) for x in inputs}
        atoms |= {x: _read(atoms, source) for x, source in known.items()}
        results = flat.run(atoms, equations, outputs)
        types = tuple(jax.ShapeDtypeStruct((), t.dtype) for t in flat.types)
        return cls(types, tuple(flat.instructions), tuple(results))

    def needed(self) -> set[Atom]:
        """The atoms on which the outputs depend."""
        needed = set(self.outputs)
        for instruction in reversed(self.instructions):
            if not needed.isdisjoint(instruction.outputs):
                needed.update(instruction.inputs)
        return needed

    def types_of(self, instruction: Instruction) -> list[Any]:
        """Of its inputs, and then of its outputs."""
        atoms = instruction.inputs + instruction.outputs
        return [x if isinstance(x, Constant) else self.types[x] for x in atoms]

    def __call__(self, *inputs: Any, shape: tuple[int, ...] | None = None) -> list[Any]:
        """With a `shape`, an elementwise program runs on arrays that have it."""
        values = list(inputs)

        def read(atom: Atom) -> Any:
            if not isinstance(atom, Constant):
                return values[atom]
            return atom.value if shape is None else jax.lax.broadcast(atom.value, shape)

        for instruction in self.instructions:
            values += instruction.bind([read(atom) for atom in instruction.inputs])
        return [read(atom) for atom in self.outputs]


def _read(atoms: Mapping[Any, Atom], x: Any) -> Atom:
    dtype = x.aval.dtype
    return Constant.of(x.val, dtype) if isinstance(x, Literal) else atoms[x]


class _Flattener:
    def __init__(self) -> None:
        self.types: list[jax.ShapeDtypeStruct] = []
        self.instructions: list[Instruction] = []

    def variable(self, aval: Any) -> int:
        self.types.append(jax.ShapeDtypeStruct(aval.shape, aval.dtype))
        return len(self.types) - 1

    def inline(self, closed: Any, inputs: Sequence[Atom]) -> list[Atom]:
        body = simplified(Closed.of(closed))
        jaxpr, constants = body.jaxpr, body.consts
        atoms: dict[Any, Atom] = dict(zip(jaxpr.invars, inputs, strict=True))
        atoms |= zip(jaxpr.constvars, map(Constant.of, constants), strict=True)
        return self.run(atoms, jaxpr.eqns, jaxpr.outvars)

    def run(self, atoms: dict[Any, Atom], equations: Any, outputs: Any) -> list[Atom]:
        for equation in equations:
            results = self._add(equation, [_read(atoms, x) for x in equation.invars])
            atoms |= zip(equation.outvars, results, strict=True)
        return [_read(atoms, x) for x in outputs]

    def _add(self, equation: Any, inputs: list[Atom]) -> Sequence[Atom]:
        name, params = equation.primitive.name, equation.params
        if name in IDENTITIES:
            return inputs
        if name in _CALLS:
            return self.inline(params["jaxpr" if "jaxpr" in params else "call_jaxpr"], inputs)
        if name == "cond":  # As under vmap: every branch runs, and one result is picked.
            index, *operands = inputs
            branches = [self.inline(branch, operands) for branch in params["branches"]]
            outputs = tuple(self.variable(x.aval) for x in equation.outvars)
            self.instructions += [
                Instruction(select_n_p, (), (index, *cases), (output,))
                for output, *cases in zip(outputs, *branches, strict=True)
            ]
            return outputs
        portable = tuple((k, None if k in MESH_PARAMS else v) for k, v in params.items())
        outputs = tuple(self.variable(x.aval) for x in equation.outvars)
        self.instructions.append(Instruction(equation.primitive, portable, tuple(inputs), outputs))
        return outputs
