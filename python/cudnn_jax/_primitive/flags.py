"""Booleans that a `custom_vjp`'s forward rule passes to its backward rule.

JAX traces a forward rule once for each set of inputs that is differentiated, but remembers only the
last one's pytree of residuals, and their axes under vmap. So all must save the same, or gradients
are wrong without an error. A flag is therefore the shape of an empty array.
"""

from typing import Any

import numpy as np

_ARRAYS = np.zeros((0, 0), np.int32), np.zeros((0, 1), np.int32)


def as_residual(flag: bool) -> np.ndarray:
    return _ARRAYS[flag]


def is_set(residual: Any) -> bool:
    return bool(residual.shape[-1])
