"""`precision=` and `jax.default_matmul_precision`, as one frozen value."""

from typing import Any

import jax
from jax.lax import DotAlgorithm, DotAlgorithmPreset, Precision

Frozen = Precision | DotAlgorithmPreset | DotAlgorithm


def freeze(precision: Any) -> Frozen:
    """Never None, since a matmul would then read the context whenever it is traced."""
    if precision is None:
        precision = jax.default_matmul_precision.value or Precision.DEFAULT
    if isinstance(precision, Frozen):
        return precision
    if isinstance(precision, str) and precision in DotAlgorithmPreset.__members__:
        return DotAlgorithmPreset[precision]
    try:
        if isinstance(precision, tuple | list):
            return max(map(Precision, precision), key=lambda each: each.value)
        return Precision(precision)
    except (TypeError, ValueError):
        raise ValueError(
            f"precision must be None, a jax.lax.Precision, a dot algorithm or the name of one, "
            f"got {precision!r}"
        ) from None


def allows_tensor_cores(precision: Frozen, dtype: str) -> bool:
    """Whether products in `dtype` (TF32 for float32), summed in float32, are as good as asked."""
    if precision in (Precision.DEFAULT, Precision.HIGH, DotAlgorithmPreset.DEFAULT):
        return True
    own_algorithm = {
        "bfloat16": DotAlgorithmPreset.BF16_BF16_F32,
        "float16": DotAlgorithmPreset.F16_F16_F32,
        "float32": DotAlgorithmPreset.TF32_TF32_F32,
    }
    # As in XLA, a Precision has no effect on 16-bit operands.
    return precision == own_algorithm[dtype] or (
        precision == Precision.HIGHEST and dtype != "float32"
    )


def wide_dtype(x: jax.Array) -> str:
    """At least float32, whatever JAX's rules of promotion are set to."""
    return "float64" if x.dtype.name == "float64" else "float32"


def wide(x: jax.Array) -> jax.Array:
    return x.astype(wide_dtype(x))
