"""A check of offsets beyond 32 bits that needs no large reference."""

import functools

import jax
import jax.numpy as jnp

from tests.support.compare import assert_same, normal


def assert_last_pair_is_as_alone(function, shapes, pairs):
    """In a batch in which two samples of these `shapes` alternate, with their gradients."""

    @functools.partial(jax.jit, static_argnums=1)
    def last_pair(pair, copies):
        out, pull_back = jax.vjp(
            function, *(jnp.tile(x, (copies, *[1] * (x.ndim - 1))) for x in pair)
        )
        out = jnp.where(out == -jnp.inf, 0, out)
        return [x[-2:] for x in (out, *pull_back(out))]

    pair = [normal(seed, (2, *shape)) for seed, shape in enumerate(shapes)]
    assert_same(last_pair(pair, pairs), last_pair(pair, 1))
