"""A layer of linen or NNX, Flax's or ours, behind one interface."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np
import pytest
from flax import nnx

import cudnn_jax.flax
from tests.support.compare import assert_same, normal

OURS = {nn: cudnn_jax.flax.linen, nnx: cudnn_jax.flax.nnx}
both_apis = pytest.mark.parametrize("api", [nn, nnx], ids=["linen", "nnx"])


class Layer(NamedTuple):
    params: Any
    state: Any
    apply: Callable
    """From the parameters, the state and the input to the output and the new state."""


def build(module, name, x, *arguments, call=None, **options):
    """`arguments` are linen's. NNX gets the input's features too."""
    call = call or {}
    if module in (nn, OURS[nn]):
        layer = getattr(module, name)(*arguments, **options)
        state = jax.jit(functools.partial(layer.init, **call))(jax.random.key(0), x)
        params = state.pop("params", {})

        def apply(params, state, x, **more):
            return layer.apply({"params": params} | state, x, mutable=list(state), **call | more)

        return Layer(params, state, apply)

    features = x.shape[options.get("axis", options.get("feature_axes", -1))]
    place = name == "MultiHeadAttention"
    arguments = (*arguments[:place], features, *arguments[place:])
    options |= {"decode": options.get("decode", False)} if place else {}
    layer = getattr(module, name.replace("Dense", "Linear"))(
        *arguments, **options, rngs=nnx.Rngs(0)
    )
    if options.get("decode"):
        layer.init_cache(x.shape, options["dtype"])
    graph, params, state = nnx.split(layer, nnx.Param, ...)

    def apply(params, state, x, **more):
        layer = nnx.merge(graph, params, state, copy=True)
        return layer(x, **call | more), nnx.split(layer, nnx.Param, ...)[2]

    return Layer(params, state, apply)


def step(apply, params, state, x):
    """The output, the new state, and the gradients of the parameters and the input."""
    out, pull_back, state = jax.vjp(lambda p, x: apply(p, state, x), params, x, has_aux=True)
    return out, state, pull_back(jax.tree.map(lambda y: normal(9, y.shape, y.dtype), out))


def trained(tree):
    """Away from zeros and ones, which would hide a mistake."""
    leaves, structure = jax.tree.flatten(tree)
    moved = (x + abs(normal(i, x.shape, x.dtype)) / 4 for i, x in enumerate(leaves))
    return structure.unflatten(moved)


def assert_like_flaxs(api, op, name, x, *arguments, **options):
    """Equal variables and types, and values close to Flax's in float32. `op` must be called."""
    ours, flaxs = (build(m, name, x, *arguments, **options) for m in (OURS[api], api))
    jax.tree.map(np.testing.assert_array_equal, ours[:2], flaxs[:2])
    operands = (*trained(ours[:2]), x)
    traced = jax.jit(functools.partial(step, ours.apply)).trace(*operands)
    assert f"{op}_backward" in str(traced.jaxpr) if op else "_backward" not in str(traced.jaxpr)
    actual = traced.lower().compile()(*operands)
    expected = jax.eval_shape(functools.partial(step, flaxs.apply), *operands)
    assert jax.tree.map(lambda x: x.dtype, actual) == jax.tree.map(lambda x: x.dtype, expected)
    if options.get("dtype") in ("bfloat16", "float16"):
        flaxs = build(api, name, x, *arguments, **options | {"dtype": "float32"})
    assert_same(actual, jax.jit(functools.partial(step, flaxs.apply))(*operands))
