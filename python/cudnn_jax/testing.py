"""Reaching the GPU path from a machine that has no GPU."""

import contextlib

from cudnn_jax._primitive import config

__all__ = ["emulate"]


def emulate() -> contextlib.AbstractContextManager[None]:
    """A context in which the kernels work on any device, slowly.

    Ops choose, pad, shard and fall back as they do on a GPU, and JAX then carries out each cuDNN
    graph from its description, and Triton's interpreter each of our kernels. Memory that they leave
    unwritten holds NaN.

    >>> q = jnp.ones((1, 8, 2, 16), jnp.bfloat16)
    >>> with cudnn_jax.testing.emulate():
    ...     ops.sdpa_forward_jax(q, q, q, implementation="cudnn").shape
    (1, 8, 2, 16)
    """
    return config.override(emulate=True)
