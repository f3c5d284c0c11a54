"""Attention's projections to heads, in the form in which XLA leaves them whole to cuBLAS."""

from typing import Any

import jax
import jax.numpy as jnp

from cudnn_jax._primitive import config
from cudnn_jax._primitive.manual_axes import vary_together
from cudnn_jax.flax._hooks import has_hook

NAMES = ("query", "key", "value")


def hooks(dense: Any, implementation: config.Implementation | None) -> dict[str, Any]:
    """For one call of a general dense layer that sums its input's last axis."""
    if has_hook(dense, "dot_general") or config.current(implementation).implementation == "xla":
        return {}
    biases = []

    def promote_dtype(*arguments: Any, **options: Any) -> tuple[Any, ...]:
        x, kernel, bias = dense.promote_dtype(*arguments, **options)
        biases.append(bias)
        return x, kernel, jax.tree.map(jnp.zeros_like, bias)

    def dot_general(x: jax.Array, kernel: jax.Array, *arguments: Any, **options: Any) -> jax.Array:
        bias, heads = biases.pop(), kernel.shape[1:]
        specs = (jax.typeof(each).sharding.spec for each in jax.tree.leaves((kernel, bias)))
        is_sharded = any(any(spec.partitions[-len(heads) :]) for spec in specs)
        if not is_sharded and options.get("out_sharding") is None:
            # cuBLAS adds a bias only along a single axis.
            x, kernel = _apart(*vary_together([x, jax.lax.collapse(kernel, 1)]))
            bias = jax.tree.map(jnp.ravel, bias)
        y = jax.lax.dot_general(x, kernel, *arguments, **options)
        if bias is not None:
            y += jax.lax.broadcast_to_rank(bias, y.ndim)
        return y.reshape(*x.shape[:-1], *heads)

    return {"promote_dtype": promote_dtype, "dot_general": dot_general}


@jax.custom_jvp
def _apart(x: jax.Array, kernel: jax.Array) -> tuple[jax.Array, jax.Array]:
    """XLA would merge the products of one `x`, and then copy each result out for our kernel."""
    return jax.lax.optimization_barrier((x, kernel))


_apart.defjvp(lambda primals, tangents: (_apart(*primals), tangents))
