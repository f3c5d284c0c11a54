"""Writing lines: JAX's elementwise primitives, on one number at a time."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from cudnn_jax._runtime.step import Unsupported

INT, FLOAT = "int32", "float32"
_MOST_LINES = 1000
_HIGHEST_PRODUCT = 16
_HALVES = ("bfloat16", "float16")
_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_CARRIERS = {"bool": "int1", FLOAT: FLOAT} | dict.fromkeys(_HALVES, FLOAT)
_CARRIERS |= {name: name for name in _INTEGERS}
_IN_MEMORY = {"bool": "int8", "float8_e4m3fn": "float8e4nv", "float8_e5m2": "float8e5"}
_OPERATORS = {name: name for name in ("add", "sub", "mul", "and", "or", "xor")}
_OPERATORS |= {name: name for name in ("eq", "ne", "lt", "le", "gt", "ge")} | {"add_any": "add"}
_FUNCTIONS = {name: name for name in ("abs", "ceil", "cos", "erf", "exp", "exp2", "floor")}
_FUNCTIONS |= {"log": "log", "rsqrt": "rsqrt", "sin": "sin", "sqrt": "sqrt_rn"}
_ACTIVATIONS = {"tanh": "tanh", "logistic": "sigmoid"}
_OTHERS = {"convert_element_type", "select_n", "integer_pow", "pow", "max", "min", "expm1", "log1p"}
_OTHERS |= {"div", "rem", "neg", "not", "clamp", "sign", "square", "one_minus_square", "tan"}
_SHIFTS = ("shift_left", "shift_right_logical", "shift_right_arithmetic")
_OTHERS |= {"is_finite", "round", *_SHIFTS}


@dataclasses.dataclass(frozen=True)
class Line:
    """Computes one register from earlier ones."""

    kind: str
    a: int = 0
    b: int = 0
    c: int = 0
    dtype: str = "float32"
    constant: Any = None


def carrier(dtype: str) -> str:
    """The type of the register that holds a `dtype`."""
    if dtype not in _CARRIERS:
        raise Unsupported(f"it does not compute in {dtype}")
    return _CARRIERS[dtype]


def in_memory(dtype: str) -> str:
    """Triton's name for an array's dtype."""
    return _IN_MEMORY.get(dtype, dtype)


class Registers:
    """Each method gives the number of a register. Equal lines are written once."""

    def __init__(self, inputs: int) -> None:
        self._inputs = inputs
        self._lines: list[Line] = []
        self._numbers: dict[str, int] = {}

    def finish(self, *results: int) -> tuple[tuple[Line, ...], dict[int, int]]:
        """The lines that these registers need, and the new number of each register."""
        first = self._inputs
        needed = {*range(first), *results}
        for number, line in reversed(list(enumerate(self._lines, first))):
            if number in needed:
                needed |= {line.a, line.b, line.c}
        if len(needed) > _MOST_LINES:
            raise Unsupported(f"it takes at most {_MOST_LINES} operations for each number")
        new = {old: place for place, old in enumerate(sorted(needed))}
        lines = tuple(
            dataclasses.replace(line, a=new[line.a], b=new[line.b], c=new[line.c])
            for number, line in enumerate(self._lines, first)
            if number in needed
        )
        return lines, new

    def constant(self, value: Any, dtype: str) -> int:
        kind = carrier(dtype)
        return self._add("constant", dtype=kind, constant=(float if kind == FLOAT else int)(value))

    def read(self, address: int, dtype: str) -> int:
        word = FLOAT if carrier(dtype) == FLOAT else INT
        value = self._add("read", address, dtype=word)
        return value if word == FLOAT else self.convert(value, INT, dtype)

    def load_from(self, buffer: int, index: int, dtype: str) -> int:
        """For a kernel that has several buffers, of any dtypes."""
        value = self._add("load", index, dtype=in_memory(dtype), constant=buffer)
        if dtype == "bool":
            return self.convert(value, "int8", dtype)
        return value if dtype in (FLOAT, *_INTEGERS) else self._add("convert", value, dtype=FLOAT)

    def bitcast(self, x: int, target: str) -> int:
        return self._add("bitcast", x, dtype=target)

    def operator(self, name: str, *xs: int) -> int:
        return self._add("operator", *xs, constant=f"__{name}__")

    def quotient(self, x: int, divisor: int) -> int:
        """Of an `x` from 0 to 2**31 - 1. A true division of a small one can be miscompiled."""
        shift = 31 + (divisor - 1).bit_length()
        return self._add("quotient", x, constant=(-(-(2**shift) // divisor), shift))

    def offset(self, address: int, index: int, stride: int) -> int:
        step = self.apply("mul", INT, index, self.constant(stride, INT))
        return self.apply("add", INT, address, step)

    def clamped(self, index: int, dtype: str, highest: int) -> int:
        """As an int32 from 0 to `highest`."""
        wide = dtype if dtype.endswith(("32", "64")) else INT
        index = self.convert(index, dtype, wide)
        low, high = (self.constant(end, wide) for end in (0, highest))
        return self.convert(self.apply("clamp", wide, low, index, high), wide, INT)

    def is_within(self, index: int, dtype: str, highest: int) -> int:
        clamped = self.convert(self.clamped(index, dtype, highest), INT, dtype)
        return self.apply("eq", dtype, index, clamped)

    def select(self, condition: int, no: int, yes: int) -> int:
        return self._add("select", no, yes, condition)

    def convert(self, x: int, source: str, target: str) -> int:
        if target == "bool" and source != "bool":
            return self.apply("ne", source, x, self.constant(0, source))
        if source == "bool" and target != "bool":
            return self.select(x, self.constant(0, target), self.constant(1, target))
        if carrier(source) != carrier(target):
            x = self._add("convert", x, dtype=carrier(target))
        return x if source == target else self._rounded(x, target)

    def require(self, name: str) -> None:
        if name not in {*_OPERATORS, *_FUNCTIONS, *_ACTIVATIONS, *_OTHERS}:
            raise Unsupported(f"it has no instruction for {name}")

    def instruction(
        self, name: str, params: Mapping[str, Any], dtypes: Sequence[str], *operands: Any
    ) -> int:
        """`dtypes` are those of the operands and of the result."""
        xs, (source, *_, target) = [int(x) for x in operands], dtypes
        match name:
            case "convert_element_type":
                return self.convert(xs[0], source, target)
            case "select_n":
                index, result, *cases = xs
                for number, case in enumerate(cases, 1):
                    is_case = index
                    if source != "bool":
                        is_case = self.apply("ge", source, index, self.constant(number, source))
                    result = self.select(is_case, result, case)
                return result
            case "integer_pow":
                result = self._power(xs[0], params["y"], source)
            case "round":
                result = self._whole(xs[0], params["rounding_method"])
            case "pow":
                result = self.apply(name, FLOAT, xs[0], self.convert(xs[1], dtypes[1], FLOAT))
            case _:
                result = self.apply(name, source, *xs)
        return self._rounded(result, target)

    def apply(self, name: str, dtype: str, *xs: int) -> int:
        """A primitive without parameters, on operands of `dtype`."""
        x, is_float = xs[0], carrier(dtype) == FLOAT
        number = functools.partial(self.constant, dtype=dtype)
        of = self._operations(dtype)
        if dtype == "bool" and name not in ("and", "or", "xor", "not"):
            result = self.apply(name, INT, *(self.convert(each, dtype, INT) for each in xs))
            return result if name in _OPERATORS else self.convert(result, INT, dtype)
        match name:
            case _ if name in _OPERATORS:
                return self.operator(_OPERATORS[name], *xs)
            case _ if name in _FUNCTIONS:
                return self._add("function", x, constant=_FUNCTIONS[name])
            case _ if name in _ACTIVATIONS:
                return self._add("activation", x, constant=_ACTIVATIONS[name])
            case _ if name in _SHIFTS:
                return self._shifted(name, dtype, *xs)
            case "max" | "min" | "expm1" | "log1p":
                return self._add(name, *xs)
            case "div" if is_float:
                return self._add("divide", *xs)
            case "rem" if is_float:
                return self.operator("mod", *xs)
            case "div" | "rem":  # With XLA's results for a divisor of 0.
                is_zero = of("eq", xs[1], number(0))
                divisor = self.select(is_zero, xs[1], number(1))
                result = self.operator("floordiv" if name == "div" else "mod", x, divisor)
                return self.select(is_zero, result, of("not", number(0)) if name == "div" else x)
            case "neg":
                return of("mul", x, number(-1)) if is_float else of("sub", number(0), x)
            case "not":
                return of("xor", x, number(1) if dtype == "bool" else of("neg", number(1)))
            case "clamp":
                return of("min", of("max", xs[1], x), xs[2])
            case "sign":
                below = self.select(of("lt", x, number(0)), x, of("neg", number(1)))
                return self.select(of("gt", x, number(0)), below, number(1))
            case "square":
                return of("mul", x, x)
            case "one_minus_square":
                return of("mul", of("sub", number(1), x), of("add", number(1), x))
            case "tan":
                return of("div", of("sin", x), of("cos", x))
            case "is_finite":
                return of("lt", of("abs", x), number(math.inf))
        assert name == "pow"
        return self._real_power(*xs)

    def _operations(self, dtype: str) -> Callable[..., int]:
        return lambda name, *xs: self.apply(name, dtype, *xs)

    def _real_power(self, x: int, y: int) -> int:
        of = self._operations(FLOAT)
        for whole in range(-_HIGHEST_PRODUCT, _HIGHEST_PRODUCT + 1):
            if y == self.constant(whole, FLOAT):
                return self._power(x, whole, FLOAT)
        zero, one, two, nan = (self.constant(each, FLOAT) for each in (0, 1, 2, math.nan))
        # In float32, 3 ** 2 would not be 9, and a mask that compares it would change.
        base, exponent = (self._add("convert", v, dtype="float64") for v in (of("abs", x), y))
        size = self._add("convert", of("exp", of("mul", exponent, of("log", base))), dtype=FLOAT)
        parity = of("abs", of("rem", y, two))
        odd = self.select(of("eq", parity, one), nan, of("neg", size))
        result = self.select(
            of("lt", x, zero), size, self.select(of("eq", parity, zero), odd, size)
        )
        return self.select(of("or", of("eq", y, zero), of("eq", x, one)), result, one)

    def _whole(self, x: int, method: jax.lax.RoundingMethod) -> int:
        of = self._operations(FLOAT)
        half, one, two = (self.constant(each, FLOAT) for each in (0.5, 1, 2))
        low = of("floor", of("abs", x))
        rest = of("sub", of("abs", x), low)
        is_up = of("ge", rest, half)
        if method == jax.lax.RoundingMethod.TO_NEAREST_EVEN:
            is_up = self.select(of("eq", of("rem", low, two), one), of("gt", rest, half), is_up)
        return of("mul", of("sign", x), self.select(is_up, low, of("add", low, one)))

    def _shifted(self, name: str, dtype: str, x: int, amount: int) -> int:
        """As in XLA, too large an amount shifts every bit out."""
        signed = dtype.removeprefix("u")
        unsigned, is_arithmetic = f"u{signed}", name.endswith("arithmetic")
        kind = signed if is_arithmetic else unsigned
        last = self.constant(int(signed.removeprefix("int")) - 1, unsigned)
        amount = self.convert(amount, dtype, unsigned)
        result = self._add(
            "operator",
            self.convert(x, dtype, kind),
            self.convert(self.apply("min", unsigned, amount, last), unsigned, kind),
            constant="__lshift__" if name == "shift_left" else "__rshift__",
        )
        if not is_arithmetic:
            is_gone = self.apply("gt", unsigned, amount, last)
            result = self.select(is_gone, result, self.constant(0, kind))
        return self.convert(result, kind, dtype)

    def _power(self, x: int, exponent: int, dtype: str) -> int:
        one = self.constant(1, dtype)
        if exponent < 0:
            return self.apply("div", dtype, one, self._power(x, -exponent, dtype))
        if exponent < 2:
            return x if exponent else one
        square = self.apply("square", dtype, self._power(x, exponent // 2, dtype))
        return self.apply("mul", dtype, square, x) if exponent % 2 else square

    def _rounded(self, x: int, dtype: str) -> int:
        if dtype not in _HALVES:
            return x
        return self._add("convert", self._add("convert", x, dtype=dtype), dtype=FLOAT)

    def _add(self, kind: str, *operands: int, **fields: Any) -> int:
        a, b, c, *_ = map(int, (*operands, 0, 0, 0))
        line = Line(kind, a, b, c, **fields)
        if repr(line) not in self._numbers:  # As text, NaN equals itself and -0.0 is not 0.0.
            self._numbers[repr(line)] = self._inputs + len(self._lines)
            self._lines.append(line)
        return self._numbers[repr(line)]
