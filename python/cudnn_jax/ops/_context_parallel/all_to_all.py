"""Each device trades its part of the sequence for a part of the heads, as in DeepSpeed-Ulysses."""

import math

import jax
import jax.numpy as jnp

from cudnn_jax._primitive.declaration import Arrays
from cudnn_jax.ops._context_parallel.shards import Context


def forward(inputs: Arrays, context: Context) -> Arrays:
    results = context.attend(_by_heads(inputs, context), is_causal=context.is_causal)
    return jax.lax.all_to_all(results, context.axis, 1, 2, tiled=True)


def backward(arrays: Arrays, context: Context) -> Arrays:
    gradients = context.attend_backward(_by_heads(arrays, context), is_causal=context.is_causal)
    gradients = jax.lax.all_to_all(gradients, context.axis, 1, 2, tiled=True)
    return {
        name: x.reshape(*arrays[name].shape[:3], -1, x.shape[3]).sum(3)
        for name, x in gradients.items()
    }


def _by_heads(arrays: Arrays, context: Context) -> Arrays:
    def exchange(x: jax.Array) -> jax.Array:
        if x.ndim == 2:  # Segment ids, which all heads share.
            return jax.lax.all_gather(x, context.axis, axis=1, tiled=True)
        copies = context.devices // math.gcd(context.devices, x.shape[2])  # Of too few key heads.
        return jax.lax.all_to_all(jnp.repeat(x, copies, 2), context.axis, 2, 1, tiled=True)

    return {name: exchange(x) for name, x in arrays.items()}
