"""Comparing an accelerated function with the one that it came from."""

import jax
import jax.numpy as jnp
import numpy as np

import cudnn_jax
from tests.support import machine
from tests.support.compare import assert_as_good_as, assert_same
from tests.support.own_kernels import with_gradients


def report(function, *inputs):
    return cudnn_jax.explain(cudnn_jax.accelerate(function), *inputs)


def swapped(function, *inputs):
    return [(each.pattern, each.text) for each in report(function, *inputs).swapped]


def both_passes(function, inputs):
    """The value, and the gradients of the floating-point inputs. All inputs are traced."""
    floats = {i: x for i, x in enumerate(inputs) if jnp.issubdtype(x.dtype, jnp.floating)}

    @jax.jit
    def run(inputs):
        given = dict(enumerate(inputs))
        return with_gradients(
            lambda x: function(*(given | x).values()), {i: given[i] for i in floats}
        )

    return run(inputs)


def assert_equal_in_float32(function, inputs, tolerance=5e-4):
    """On the CPU, where the ops run their definitions."""
    with jax.default_device(jax.devices("cpu")[0]):
        inputs = jax.device_get(inputs)
        found, expected = (
            both_passes(f, inputs) for f in (cudnn_jax.accelerate(function), function)
        )
    assert_same(found, expected, tolerance)


def assert_runs_on_kernels(function, inputs):
    """In 16 bits, and no worse than the function as it was."""
    with machine.kernels():
        choices = cudnn_jax.explain(
            lambda *x: both_passes(cudnn_jax.accelerate(function), x), *inputs
        )
        found = both_passes(cudnn_jax.accelerate(function), inputs)
    assert choices
    assert all(each.implementation != "xla" or each.op.startswith("fused") for each in choices)
    with jax.default_device(jax.devices("cpu")[0]):
        inputs = jax.device_get(inputs)
        plain = both_passes(function, inputs)
        exact = both_passes(
            function, [np.float32(x) if x.dtype == jnp.bfloat16 else x for x in inputs]
        )
    for a, b, c in zip(*map(jax.tree.leaves, (found, plain, exact)), strict=True):
        assert a.dtype == b.dtype
        assert_as_good_as(a, b.astype(jnp.bfloat16) if a.size < 1000 else b, c)
