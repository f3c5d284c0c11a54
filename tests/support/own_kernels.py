"""Checks for ops that compute in float32 and round once, as our Triton kernels do."""

import contextlib
import dataclasses
import json
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import cudnn_jax
from cudnn_jax._runtime import kernels
from tests.support import machine
from tests.support.compare import normal, rms, wide


@contextlib.contextmanager
def configuration(number):
    """Runs another of each kernel's configurations, with so few programs that their loops turn."""
    one_of = kernels.one_of

    def rotated(steps):
        first = one_of(steps)
        listed = [first, *first.alternatives]
        return dataclasses.replace(listed[number % len(listed)], alternatives=())

    with (
        mock.patch.object(kernels, "one_of", rotated),
        mock.patch.object(kernels, "PROCESSORS", 1),
        machine.kernels(),
    ):
        yield


@contextlib.contextmanager
def accesses_outside():
    """For each access of an emulated kernel, whether the interpreter had to stop it."""
    from cudnn_jax._runtime import interpreter

    strays = []

    class Watched(interpreter._Memory):
        def _check(self, *access):
            try:
                super()._check(*access)
            except IndexError:
                strays.append(True)
                raise
            strays.append(False)

    with mock.patch.object(interpreter, "_Memory", Watched):
        yield strays


def with_gradients(function, inputs):
    """The cotangents are exact in every dtype."""

    @jax.jit
    def both(inputs):
        out, pull_back = jax.vjp(function, inputs)
        leaves, structure = jax.tree.flatten(out)
        d_out = [
            jnp.zeros_like(x)
            + (jnp.round(normal(90 + i, x.shape, "float32") * 16) / 16).astype(x.dtype)
            for i, x in enumerate(leaves)
        ]
        return out, pull_back(jax.tree.unflatten(structure, d_out))[0]

    return both(inputs)


def assert_rounded(actual, exact, roundings=1):
    """`actual` is `exact`, but for that many roundings to its dtype and float32's noise."""
    assert jax.tree.structure(actual) == jax.tree.structure(exact)
    for (path, a), e in zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(exact), strict=True):
        where, epsilon = jax.tree_util.keystr(path), float(jnp.finfo(a.dtype).eps)
        assert a.shape == e.shape, where
        a, e = wide(a), wide(e)
        for norm in (rms, lambda x: np.abs(x).max(initial=0)):
            allowed = (roundings * epsilon / 2 + 2e-5) * norm(e) + 2e-5
            assert norm(a - e) <= allowed, f"{where}: {norm(a - e):.3g}, allowed {allowed:.3g}"


def assert_matches(function, reference, inputs, roundings=1):
    """Values and gradients, against `reference` on the same numbers in float32."""
    machine.fill_free_memory_with_nan()
    actual = with_gradients(function, inputs)
    assert jax.tree.map(jnp.result_type, actual[1]) == jax.tree.map(jnp.result_type, inputs)
    with jax.default_device(jax.devices("cpu")[0]):
        exact = with_gradients(reference, {n: np.asarray(x, np.float32) for n, x in inputs.items()})
    assert_rounded(actual, exact, roundings)


def assert_compiles(function, *arguments):
    """Every kernel in it, for an A100 and, in every configuration, for an H100."""
    with cudnn_jax.testing.emulate(), jax.default_device(jax.devices("cpu")[0]):
        steps = [s for choice in cudnn_jax.explain(function, *arguments) for s in choice.steps]
    assert steps
    for step in steps:
        for each, capability in ((step, 80), *((s, 90) for s in (step, *step.alternatives))):
            described = json.loads(kernels.compiled(each, capability).to_json())["kernel"]
            assert bytes.fromhex(described["binary"]).startswith(b"\x7fELF")
