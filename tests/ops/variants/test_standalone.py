import jax
import numpy as np
import pytest

import cudnn_jax
from tests.support import machine
from tests.support.own_kernels import assert_rounded
from tests.support.variants import CASES, QUICK, Memory, jitted

pytestmark = pytest.mark.usefixtures("kernels")


@pytest.mark.parametrize("case", machine.first(CASES, len(QUICK)), ids=lambda case: case.op)
def test_equals_the_jax_variant(case):
    (inputs, options), memory = case.arguments, Memory()
    backward = case.function("backward", "_jax")
    if "summary" not in case.op and backward:
        options = options | {"return_residual": True}
    with cudnn_jax.config(autotune=False):
        expected = jitted(case.function("forward", "_jax"), *inputs, **options)
        assert_equal(
            memory.run(case.function("forward", "_standalone"), *inputs, **options), expected
        )
        if options.pop("return_residual", False):
            inputs = expected[0], *expected, *inputs
            found = memory.run(case.function("backward", "_standalone"), *inputs, **options)
            assert_equal(found, jitted(backward, *inputs, **options))


def assert_equal(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (e.shape, e.dtype)
        if a.tobytes() != e.tobytes():
            is_finite = np.isfinite(e)
            np.testing.assert_array_equal(a[~is_finite], e[~is_finite])
            assert_rounded(a[is_finite], e[is_finite], 4)
