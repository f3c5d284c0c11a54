"""From an elementwise `Program` to cuDNN's pointwise nodes.

cuDNN takes a comparison and a select for one of its own masks whenever they look like one, and then
ignores what was selected. So neither is written that way: a boolean is a float, 0 or 1, and a
choice is arithmetic.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from cudnn_jax._runtime.pointwise import COMPARISONS, Operand, Value, Writer
from cudnn_jax._runtime.step import Unsupported
from cudnn_jax.graph._program import Atom, Constant, Instruction, Program

_INT, _FLOAT = "int32", "float32"
_COMMUTATIVE = {"add", "mul", "max", "min", "eq", "ne"}
_FOLDED: dict[str, Callable[..., Any]] = {
    "convert_element_type": np.asarray,
    "add": np.add,
    "add_any": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
}
DIRECT = {
    *("abs", "ceil", "cos", "erf", "exp", "floor", "log", "logistic", "neg", "rsqrt", "sin"),
    *("sqrt", "tan", "tanh", "add", "sub", "mul", "div", "rem", "max", "min", "pow"),
}


class Translator:
    """Writes programs as nodes. What one program has computed, later ones reuse.

    cuDNN wants the first operand of a node to have the shape of its result. `is_full` says which
    inputs have that shape, and `zeros` gives int32 zeros that have it.
    """

    carriers: Mapping[str, str] = {"bool": _FLOAT, "int32": _INT, "float32": _FLOAT}
    """The dtypes that a program may use, and those in which cuDNN holds them."""

    def __init__(
        self, writer: Writer, is_full: Callable[[Value], bool], zeros: Callable[[], Value]
    ) -> None:
        self._write = functools.lru_cache(None, typed=True)(writer.apply)
        self._written: set[Value] = set()
        self._is_full_input = is_full
        self._zeros = functools.cache(zeros)

    def translate(self, program: Program, inputs: Sequence[Callable[[], Operand]]) -> list[Operand]:
        """Writes what the outputs need, and asks only for those inputs. Raises `Unsupported`."""
        needed = program.needed()
        values: dict[Atom, Operand] = {i: make() for i, make in enumerate(inputs) if i in needed}

        def read(atom: Atom) -> Operand:
            return _number(atom.value) if isinstance(atom, Constant) else values[atom]

        for instruction in program.instructions:
            if not needed.isdisjoint(instruction.outputs):
                types = program.types_of(instruction)
                _check_shapes(instruction, types)
                operands = [read(x) for x in instruction.inputs]
                dtypes = [x.dtype.name for x in types]
                values[instruction.outputs[0]] = self._instruction(instruction, operands, dtypes)
        return [read(atom) for atom in program.outputs]

    def node(self, kind: str, *operands: Operand, dtype: str = _FLOAT) -> Value:
        first, *others = operands
        if not self._is_full(first):
            if others and self._is_full(others[0]) and kind in _COMMUTATIVE:
                return self.node(kind, others[0], first, dtype=dtype)
            if others and self._is_full(others[0]) and kind == "sub":
                return self.node("add", self.node("neg", *others, dtype=dtype), first, dtype=dtype)
            first = self.full(first, dtype)
        value = self._write(kind, first, *others, dtype=dtype)
        self._written.add(value)
        return value

    def full(self, x: Operand, dtype: str = _FLOAT) -> Value:
        if isinstance(x, Value) and self._is_full(x):
            return x
        self._written.add(self._zeros())
        return self.node("add", self._zeros(), x, dtype=dtype)

    def as_float(self, x: Operand) -> Value:
        """`x` as a float32 of the full shape."""
        x = self.full(x)
        return x if x.dtype == _FLOAT else self.node("add", x, 0.0)

    def _is_full(self, x: Operand) -> bool:
        return isinstance(x, Value) and (x in self._written or self._is_full_input(x))

    def _instruction(
        self, instruction: Instruction, xs: list[Operand], dtypes: list[str]
    ) -> Operand:
        name, params = instruction.primitive.name, dict(instruction.params)
        is_constant = not any(isinstance(x, Value) for x in xs)
        if is_constant and name in _FOLDED and (name != "div" or dtypes[0] == _FLOAT):
            with np.errstate(all="ignore"):
                folded = _FOLDED[name](*map(np.asarray, xs, dtypes))
            return _number(folded.astype(dtypes[-1]))
        if foreign := set(dtypes) - self.carriers.keys():
            raise Unsupported(
                f"it computes in {', '.join(self.carriers)}, and {name} uses {min(foreign)}"
            )
        source, dtype = self.carriers[dtypes[0]], self.carriers[dtypes[-1]]
        node, x = functools.partial(self.node, dtype=dtype), xs[0]
        match name:
            case "stop_gradient" | "broadcast_in_dim" | "reshape" | "squeeze" | "reduce_sum":
                return x
            case "convert_element_type":
                return self._convert(x, *dtypes)
            case _ if name in COMPARISONS and source == _INT:
                return self._compare_integers(name, *xs)
            case "pow":
                return self._real_power(*xs)
            case _ if name in COMPARISONS or name in DIRECT:
                return node(name, *xs)
            case "add_any":
                return node("add", *xs)
            case "and" | "or" | "xor" if dtypes[0] == "bool":
                return node({"and": "mul", "or": "max", "xor": "ne"}[name], *xs)
            case "not" if dtypes[0] == "bool":
                return node("sub", 1.0, x)
            case "select_n" if len(xs) == 3:  # An int that picks one of two is 0 or 1 as well.
                return self._select(*xs, dtype=dtype)
            case "clamp":
                return node("min", node("max", xs[1], xs[0]), xs[2])
            case "sign" if dtype == _INT:
                return node("min", node("max", x, -1), 1)
            case "sign":
                return node("sub", node("gt", x, 0.0), node("lt", x, 0.0))
            case "square" | "integer_pow":
                return self._power(x, params.get("y", 2), dtype)
            case "one_minus_square":
                return node("sub", 1.0, node("mul", x, x))
            case "log1p":
                return self._near_zero(x, -1 / 2, 1 / 3, node("log", node("add", x, 1.0)))
            case "expm1":
                return self._near_zero(x, 1 / 2, 1 / 6, node("sub", node("exp", x), 1.0))
            case "exp2":
                return node("exp", node("mul", x, math.log(2)))
        raise Unsupported(f"it has no pointwise node for {name} on {dtypes[0]}")

    def _compare_integers(self, name: str, a: Operand, b: Operand) -> Value:
        """Floats would round. A difference may overflow, but is 0 only if it should be."""
        if name in ("lt", "ge", "gt", "le"):
            a, b = self.node("max", a, b, dtype=_INT), a if name in ("lt", "ge") else b
        difference = self.node("sub", a, b, dtype=_INT)
        return self.node("ne" if name in ("ne", "lt", "gt") else "eq", difference, 0.0)

    def _near_zero(self, x: Operand, square: float, cube: float, elsewhere: Value) -> Operand:
        """A series where adding or subtracting 1 would round `x` away."""
        series: Operand = cube
        for coefficient in (square, 1.0):
            series = self.node("add", self.node("mul", x, series), coefficient)
        is_small = self.node("lt", self.node("abs", x), 2.0**-6)
        return self._select(is_small, elsewhere, self.node("mul", series, x), dtype=_FLOAT)

    def _convert(self, x: Operand, source: str, target: str) -> Operand:
        if source == target:
            return x
        if target == "bool":
            return self.node("ne", x, 0.0)
        if self.carriers[target] == _FLOAT:  # A node converts its operands itself.
            return x
        if source == _FLOAT:
            x = self.node(
                "add",
                self.node("floor", self.node("max", x, 0.0)),
                self.node("ceil", self.node("min", x, 0.0)),
            )
        return self._to_int(x)

    def _to_int(self, whole_number: Operand) -> Value:
        value = self._write("identity", self.full(whole_number), dtype=_INT, compute=_FLOAT)
        self._written.add(value)
        return value

    def _select(self, condition: Operand, no: Operand, yes: Operand, *, dtype: str) -> Operand:
        node = functools.partial(self.node, dtype=dtype)
        if not isinstance(condition, Value):
            return yes if condition else no
        if dtype == _INT:
            return node("add", node("mul", self._to_int(condition), node("sub", yes, no)), no)
        # A limit of -inf removes a branch, even one that is NaN, and +inf lets it through.
        branches = [
            node("min", node("mul", node("sub", condition, 0.5), limit), x)
            for x, limit in ((yes, math.inf), (no, -math.inf))
            if x != -math.inf
        ]
        return functools.reduce(functools.partial(node, "max"), branches) if branches else no

    def _real_power(self, x: Operand, y: Operand) -> Operand:
        """cuDNN's is exp(y log x), which is NaN at -2 ** 3 and at 0 ** 0."""
        if not isinstance(y, Value) and float(y).is_integer():
            return self._power(x, int(y), _FLOAT)
        if isinstance(y, Value) and (isinstance(x, Value) or x <= 0):
            raise Unsupported("its pow needs a constant exponent, or a constant positive base")
        return self.node("pow", x, y)

    def _power(self, x: Operand, exponent: int, dtype: str) -> Operand:
        if exponent < 0:
            return self.node("reciprocal", self._power(x, -exponent, dtype))
        if exponent < 2:
            return x if exponent else 1 if dtype == _INT else 1.0
        half = self._power(x, exponent // 2, dtype)
        square = self.node("mul", half, half, dtype=dtype)
        return self.node("mul", square, x, dtype=dtype) if exponent % 2 else square


def _check_shapes(instruction: Instruction, types: Sequence[Any]) -> None:
    name = instruction.primitive.name
    if any(math.prod(x.shape) != 1 for x in types):
        raise Unsupported(f"it cannot read an array at each element, as {name} does")
    if len(instruction.outputs) != 1 or not instruction.inputs:
        raise Unsupported(f"it has no pointwise node for {name}")


def _number(x: Any) -> int | float:
    return int(x.item()) if np.issubdtype(x.dtype, np.integer) else float(x.item())
