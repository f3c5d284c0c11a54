"""An epilogue as cuDNN's nodes. Unlike in attention, NaN has to pass through it as in JAX."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive

from cudnn_jax._runtime.pointwise import COMPARISONS, Operand, Value, Writer
from cudnn_jax._runtime.step import FLOATS, FP8
from cudnn_jax.graph._program import Atom, Constant, Instruction, Program
from cudnn_jax.graph._translation import DIRECT, Translator

PRIMITIVES = frozenset(
    (DIRECT | COMPARISONS | {"add_any", "and", "or", "xor", "not", "select_n", "clamp", "sign"})
    | {"square", "integer_pow", "one_minus_square", "log1p", "expm1", "exp2", "erfc"}
    | {"convert_element_type", "stop_gradient"}
)

# cuDNN has one node for each of these. It has one for ReLU too, which after a convolution turns
# NaN into 0.
_ACTIVATIONS: Mapping[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "gelu": jax.nn.gelu,
    "gelu_exact": functools.partial(jax.nn.gelu, approximate=False),
}
_MIRRORED = {"lt": "gt", "gt": "lt", "le": "ge", "ge": "le"}


class EpilogueTranslator(Translator):
    carriers = dict.fromkeys(("bool", *FLOATS, *FP8), "float32")

    def __init__(self, writer: Writer, product: Value, whole: Sequence[Value]) -> None:
        """`whole` are the sides that have the product's shape."""
        super().__init__(
            writer, {product, *whole}.__contains__, lambda: writer.apply("gt", product, product)
        )

    def translate(self, program: Program, inputs: Sequence[Callable[[], Operand]]) -> list[Operand]:
        return super().translate(_with_activations(program), inputs)

    def node(self, kind: str, *operands: Operand, dtype: str = "float32") -> Value:
        first, *others = operands
        if others and not self._is_full(first) and self._is_full(others[0]):
            if kind in _MIRRORED:
                return self.node(_MIRRORED[kind], others[0], first)
            if kind == "div" and first == 1:
                return self.node("reciprocal", *others)
        result = super().node(kind, *operands, dtype=dtype)
        if kind in ("max", "min"):  # cuDNN's drop a NaN.
            for x in operands:
                result = self._keeping_nan(x, result)
        return result

    def _keeping_nan(self, x: Operand, result: Value) -> Value:
        if not isinstance(x, Value):
            return result if x == x else self.full(x)
        x = self.full(x)
        return self.node("select", x, result, self._test("ne", x, x))

    def _instruction(
        self, instruction: Instruction, xs: list[Operand], dtypes: list[str]
    ) -> Operand:
        name = instruction.primitive.name
        if name in _ACTIVATIONS:
            return self.node(name, *xs)
        result = super()._instruction(instruction, xs, dtypes)
        return self._keeping_nan(xs[0], self.full(result)) if name == "sign" else result

    def _select(self, condition: Operand, no: Operand, yes: Operand, *, dtype: str) -> Operand:
        if not isinstance(condition, Value):
            return yes if condition else no
        return self.node("select", yes, no, self._test("ne", self.full(condition), 0.0))

    def _test(self, kind: str, a: Value, b: Operand) -> Value:
        return self._write(kind, a, b, dtype="bool", compute="float32")


def _with_activations(program: Program) -> Program:
    """With one instruction for each whole activation. Its parts stay, for whoever reads them."""
    made_by = {each.outputs[0]: each for each in program.instructions}

    def whole(instruction: Instruction) -> Instruction:
        (result,) = instruction.outputs
        if (dtype := program.types[result].dtype.name) in FLOATS:
            for name in _ACTIVATIONS:
                pattern = _pattern(name, dtype)
                argument: list[Atom] = []
                if _matches(pattern, pattern.outputs[0], made_by, result, argument):
                    return Instruction(Primitive(name), (), tuple(argument), (result,))
        return instruction

    return dataclasses.replace(program, instructions=tuple(map(whole, program.instructions)))


@functools.cache
def _pattern(name: str, dtype: str) -> Program:
    return Program.trace(_ACTIVATIONS[name], jax.ShapeDtypeStruct((), dtype))


def _matches(
    pattern: Program,
    part: Atom,
    made_by: Mapping[Any, Instruction],
    atom: Atom,
    argument: list[Atom],
) -> bool:
    """Whether `atom` is computed as `part` of `pattern` is. Finds the pattern's `argument`."""
    if isinstance(part, Constant):
        return part == atom
    if part == 0:
        argument += [] if argument else [atom]
        return argument == [atom]
    expected, actual = pattern.instructions[part - 1], made_by.get(atom)
    return (
        actual is not None
        and actual[:2] == expected[:2]
        and all(
            _matches(pattern, p, made_by, a, argument)
            for p, a in zip(expected.inputs, actual.inputs, strict=True)
        )
    )
