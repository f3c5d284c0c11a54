"""Equations on constants, worked out in NumPy."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from cudnn_jax._accelerate.axes import VIEWS

FOLDED: Mapping[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("abs", "exp", "log", "sqrt", "square")},
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative, "pow": np.power},
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater},
    **{"ge": np.greater_equal, "max": np.maximum, "min": np.minimum, "not": np.invert},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor},
    **dict.fromkeys(("convert_element_type", "stop_gradient", *VIEWS), np.asarray),
    "div": lambda x, y: np.trunc(x / y),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "select_n": lambda which, *cases: np.choose(np.asarray(which, int), cases),
}


def folded(equation: Any, values: Sequence[Any], *, is_exact: bool = False) -> Any:
    """The equation in NumPy, or None if we cannot fold it. Integers wrap unless `is_exact`."""
    name, dtype = equation.primitive.name, equation.outvars[0].aval.dtype
    function = FOLDED.get(name)
    if is_exact and dtype.kind in "iu":
        dtype = np.dtype("int64")
    if name == "integer_pow":
        function, values = np.float_power, [*values, equation.params["y"]]
    elif name == "div" and jnp.issubdtype(dtype, jnp.floating):
        function = np.divide
    with np.errstate(all="ignore"):
        return np.asarray(function(*values)).astype(dtype) if function else None
