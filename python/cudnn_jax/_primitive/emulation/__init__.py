"""Carries out a step in JAX, from its description alone.

This shares no code with the ops' definitions, and it has cuDNN's known faults, so that glue which
fails to guard against one fails on a CPU too. What cuDNN leaves unwritten is NaN here, and so is
whatever is read from outside a buffer.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from cudnn_jax._primitive.declaration import Arrays
from cudnn_jax._primitive.emulation.attention import NODES
from cudnn_jax._runtime.step import Step, Tensor


def launch(step: Step, arrays: Mapping[str, jax.Array]) -> Arrays:
    values = {tensor.name: _load(tensor, arrays) for tensor in step.operands}
    values |= {t.name: jnp.full(t.dims, value, t.dtype) for t, value in step.constants}
    is_ragged = any(tensor.ragged for tensor in step.operands)
    results = {tensor.name: tensor for tensor in step.results}
    stored = {}
    for node in step.nodes:
        outputs = NODES[node.kind](node, values, is_ragged)
        for port, name in node.outputs.items():
            stored[name] = _store(results[name], arrays, *outputs[port], name in step.zeroed)
    return stored


def _offsets(tensor: Tensor, arrays: Mapping[str, jax.Array]) -> jax.Array:
    indices = jnp.indices(tensor.dims, sparse=True)
    terms = [index * stride for index, stride in zip(indices, tensor.strides, strict=True)]
    if tensor.ragged:
        terms[0] = arrays[tensor.ragged][:-1, ..., 0].astype(jnp.int32)
    return sum(terms, jnp.int32(tensor.start))


def _load(tensor: Tensor, arrays: Mapping[str, jax.Array]) -> jax.Array:
    x = arrays[tensor.name]
    if tensor.dtype == "int64":
        return x
    memory = x.ravel() if tensor.dtype == "int32" else x.ravel().astype(jnp.float32)
    return memory.at[_offsets(tensor, arrays)].get(mode="fill", wrap_negative_indices=False)


def _store(
    tensor: Tensor, arrays: Mapping[str, jax.Array], value: jax.Array, written: Any, zeroed: bool
) -> jax.Array:
    if tensor.dtype.startswith("float8"):
        largest = float(jnp.finfo(tensor.dtype).max)
        value = jnp.clip(value, -largest, largest)
    memory = jnp.full(tensor.shape, 0 if zeroed else jnp.nan, jnp.float32).ravel()
    offsets = _offsets(tensor, arrays)
    is_outside = (written & ((offsets < 0) | (offsets >= memory.size))).any()
    memory = memory.at[jnp.where(written, offsets, memory.size)].set(value, mode="drop")
    return jnp.where(is_outside, jnp.nan, memory).astype(tensor.dtype).reshape(tensor.shape)
