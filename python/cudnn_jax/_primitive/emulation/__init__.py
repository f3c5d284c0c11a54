"""Carries out a step in JAX, from its description alone.

This shares no code with the ops' definitions, and it has cuDNN's known faults, so that glue which
fails to guard against one fails on a CPU too. What cuDNN leaves unwritten is NaN here, and so is
whatever is read from outside a buffer.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cudnn_jax._primitive.declaration import Arrays
from cudnn_jax._primitive.emulation import attention, dense, kernels, pointwise
from cudnn_jax._runtime.sequence import Schedule
from cudnn_jax._runtime.step import Step, Tensor


def launch(step: Step, arrays: Mapping[str, jax.Array]) -> Arrays:
    if step.kernel:
        return kernels.launch(step, arrays)
    # Before JAX 0.12, a CPU can read unwritten memory in a fused product with constant zeros.
    arrays = jax.lax.optimization_barrier({t.name: arrays[t.name] for t in step.operands})
    values = {tensor.name: _load(tensor, arrays) for tensor in step.operands}
    values |= {t.name: jnp.full(t.dims, value, t.dtype) for t, value in step.constants}
    is_ragged = any(tensor.ragged for tensor in step.operands)
    dims = {tensor.name: tensor.dims for tensor in (*step.results, *step.virtuals)}
    written: dict[str, Any] = {}
    for node in step.nodes:
        if node.kind in attention.NODES:
            outputs = attention.NODES[node.kind](node, values, is_ragged)
            for port, name in node.outputs.items():
                values[name], written[name] = outputs[port]
        elif node.kind in dense.NODES:
            values |= dense.evaluate(node, values, dims)
        else:
            pointwise.evaluate_node(node, values)
    return {
        t.name: _store(t, arrays, values[t.name], written.get(t.name, True), t.name in step.zeroed)
        for t in step.results
    }


def run_on_host(schedule: Schedule, buffers: Sequence[int], _stream: int) -> None:
    """As the runtime launches a sequence, but at once, on the host's memory."""
    constants = [np.frombuffer(each, np.uint8) for each in schedule.constants]
    starts = [*buffers, *(x.ctypes.data for x in constants)]
    for step, _, places in schedule.entries:
        addresses = [starts[buffer] + offset for buffer, offset in places[:-1]]
        tensors = zip((*step.operands, *step.results), addresses, strict=True)
        memory = {t.name: kernels.memory_at(address, t) for t, address in tensors}
        for result, operand in step.aliases.items():
            memory[result][...] = memory[operand]
        if step.kernel:
            kernels.run(step, addresses)
            continue
        given = {
            t.name: memory[t.name].view(t.array_type[1]).reshape(t.array_type[0])
            for t in step.operands
        }
        for name, x in jax.jit(functools.partial(launch, step))(given).items():
            memory[name][...] = np.ravel(x)


def _order(tensor: Tensor) -> list[int]:
    return sorted(range(len(tensor.dims)), key=lambda axis: -tensor.strides[axis])


def _is_a_transpose(tensor: Tensor) -> bool:
    """Whether it shows each element of its buffer once. That compiles faster than a gather."""
    span = 1
    for axis in reversed(_order(tensor)):
        if tensor.dims[axis] > 1 and tensor.strides[axis] != span:
            return False
        span *= tensor.dims[axis]
    return span == math.prod(tensor.shape) and not (tensor.ragged or tensor.start)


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
    if _is_a_transpose(tensor):
        return memory.reshape([tensor.dims[axis] for axis in _order(tensor)]).transpose(
            np.argsort(_order(tensor))
        )
    return memory.at[_offsets(tensor, arrays)].get(mode="fill", wrap_negative_indices=False)


def _store(
    tensor: Tensor, arrays: Mapping[str, jax.Array], value: jax.Array, written: Any, zeroed: bool
) -> jax.Array:
    if tensor.dtype.startswith("float8"):
        largest = float(jnp.finfo(tensor.dtype).max)
        value = jnp.clip(value, -largest, largest)
    if written is True and _is_a_transpose(tensor) and value.shape == tensor.dims:
        return value.transpose(_order(tensor)).astype(tensor.dtype).reshape(tensor.shape)
    memory = jnp.full(tensor.shape, 0 if zeroed else jnp.nan, jnp.float32).ravel()
    offsets = _offsets(tensor, arrays)
    is_outside = (written & ((offsets < 0) | (offsets >= memory.size))).any()
    memory = memory.at[jnp.where(written, offsets, memory.size)].set(value, mode="drop")
    return jnp.where(is_outside, jnp.nan, memory).astype(tensor.dtype).reshape(tensor.shape)
