"""The precision and the dtype in which a swap computes."""

import jax.numpy as jnp
from jax.lax import DotAlgorithmPreset, Precision

from cudnn_jax._accelerate.swaps import NearMiss
from cudnn_jax._accelerate.terms import Term
from cudnn_jax._primitive import precision as precisions
from cudnn_jax.ops._arguments import REALS


def highest_precision(dtype: jnp.dtype, *products: Term) -> Precision:
    """The highest that the products ask for, given factors of `dtype`."""
    asked = [
        precisions.freeze(x.equation.params["precision"] or Precision.DEFAULT) for x in products
    ]
    for each in asked:
        is_usual = dtype.itemsize == 2 and precisions.allows_tensor_cores(each, dtype.name)
        if not (isinstance(each, Precision) or each == DotAlgorithmPreset.DEFAULT or is_usual):
            raise NearMiss(f"a product names the algorithm {each}")
    plain = [each for each in asked if isinstance(each, Precision)]
    return max(plain, key=lambda each: each.value, default=Precision.DEFAULT)


def common_dtype(*terms: Term) -> jnp.dtype:
    """The narrowest that holds them all."""
    dtypes = {term.core.dtype for term in terms}
    if not all(dtype.name in REALS for dtype in dtypes):
        raise NearMiss("its arrays hold integers or FP8")
    return (
        dtypes.pop()
        if len(dtypes) == 1
        else max(jnp.dtype("float32"), *dtypes, key=lambda t: t.itemsize)
    )
