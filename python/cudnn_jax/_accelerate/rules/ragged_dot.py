"""`jax.lax.ragged_dot`."""

from typing import Any

import jax
import numpy as np

from cudnn_jax import ops
from cudnn_jax._accelerate.dtypes import common_dtype, highest_precision
from cudnn_jax._accelerate.swaps import Match, NearMiss, Slot
from cudnn_jax._accelerate.terms import Term

_PLAIN = (((1,), (1,)), ((), ())), (0,), (0,)


def find(root: Term) -> Match:
    params = root.equation.params
    numbers = params["ragged_dot_dimension_numbers"]
    form = (
        numbers.dot_dimension_numbers,
        numbers.lhs_ragged_dimensions,
        numbers.rhs_group_dimensions,
    )
    if (
        form != _PLAIN
        or params["group_offset"] is not None
        or root.equation.invars[0].aval.ndim != 2
    ):
        raise NearMiss("only the plain form is swapped, with no batch and no offset")
    a, b, sizes = root.operands
    dtype = common_dtype(a, b)
    operands = {
        "a": Slot(a, a.index, dtype=dtype, is_full=True),
        "b": Slot(b, b.index, dtype=dtype, is_full=True),
        "sizes": Slot(sizes, sizes.index, _some_sizes, is_full=True),
    }
    return Match(_multiply, highest_precision(dtype, root), operands, [Slot(root, root.index)])


def _multiply(
    precision: jax.lax.Precision, out_dtype: Any, a: Any, b: Any, sizes: Any
) -> list[jax.Array]:
    return [ops.grouped_gemm_forward_jax(a, b, sizes, precision, out_dtype)]


def _some_sizes(rng: np.random.Generator, shape: tuple[int, ...], is_harsh: bool) -> np.ndarray:
    return rng.integers(3, size=shape) if is_harsh else np.ones(shape)
