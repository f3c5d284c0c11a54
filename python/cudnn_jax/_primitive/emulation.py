"""Carries out a step in JAX, from its description alone.

This shares no code with the ops' definitions, and it has cuDNN's known faults, so that glue which
fails to guard against one fails on a CPU too. What cuDNN leaves unwritten is NaN here.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from cudnn_jax._primitive.declaration import Arrays
from cudnn_jax._runtime.step import Step, Tensor

# For each output port, its value and a mask of the entries that are written.
Outputs = dict[str, tuple[jax.Array, Any]]

_TILE = 128
_MAX_BATCH = 65535


def launch(step: Step, arrays: Mapping[str, jax.Array]) -> Arrays:
    values = {t.name: arrays[t.name].ravel()[_offsets(t)] for t in step.operands}
    values |= {t.name: jnp.full(t.dims, value, t.dtype) for t, value in step.constants}
    for node in step.nodes:
        inputs = {port: values[name].astype(jnp.float32) for port, name in node.inputs.items()}
        outputs = _NODES[node.kind](inputs, node.attributes)
        for port, name in node.outputs.items():
            value, written = outputs[port]
            values[name] = jnp.where(written, value, 0 if name in step.zeroed else jnp.nan)
    return {tensor.name: _store(tensor, values[tensor.name]) for tensor in step.results}


def _offsets(tensor: Tensor) -> jax.Array:
    indices = jnp.indices(tensor.dims, sparse=True)
    return sum((i * s for i, s in zip(indices, tensor.strides, strict=True)), jnp.int32(0))


def _store(tensor: Tensor, value: jax.Array) -> jax.Array:
    memory = jnp.full(tensor.shape, jnp.nan, tensor.dtype).ravel()
    return memory.at[_offsets(tensor)].set(value.astype(tensor.dtype)).reshape(tensor.shape)


def _matmul(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.matmul(a, b, precision="highest")


class _Attention:
    """What both attention nodes compute first. Tensors are `[batch, heads, length, head_dim]`."""

    def __init__(self, inputs: Arrays, attributes: Mapping[str, Any]) -> None:
        self.q = inputs["q"]
        self.group = self.q.shape[1] // inputs["k"].shape[1]
        self.k, self.v = (jnp.repeat(inputs[port], self.group, 1) for port in "kv")
        queries, keys = self.q.shape[2], self.k.shape[2]
        self.has_ragged_tiles = "seq_len_q" not in inputs and bool(queries % _TILE or keys % _TILE)

        query_length, key_length = inputs.get("seq_len_q", queries), inputs.get("seq_len_kv", keys)
        batch, _, row, column = jnp.indices((len(self.q), 1, queries, keys), sparse=True)
        works = batch < _MAX_BATCH
        works &= (query_length > 0) & (query_length <= queries)
        works &= (key_length > 0) & (key_length <= keys)
        self.real_queries = works & (row < query_length)
        self.real_keys = works & (column.mT < key_length)
        self.visible = self.real_queries & self.real_keys.mT
        self.visible &= column > row - attributes.get("left_bound", queries)
        self.visible &= column <= row + attributes.get("right_bound", keys)
        self.logits = _matmul(self.q, self.k.mT) * attributes["scale"] + inputs.get("bias", 0)

    def sum_over_group(self, x: jax.Array) -> jax.Array:
        return x.reshape(x.shape[0], -1, self.group, *x.shape[2:]).sum(2)


def _sdpa(inputs: Arrays, attributes: Mapping[str, Any]) -> Outputs:
    a = _Attention(inputs, attributes)
    logits = jnp.where(a.visible, a.logits, -jnp.inf)
    stats = jax.nn.logsumexp(logits, -1, keepdims=True)
    weights = jnp.where(stats == -jnp.inf, 0, jnp.exp(logits - stats))
    return {"o": (_matmul(weights, a.v), a.real_queries), "stats": (stats, a.real_queries)}


def _sdpa_backward(inputs: Arrays, attributes: Mapping[str, Any]) -> Outputs:
    a = _Attention(inputs, attributes)
    d_out, stats = inputs["do"], inputs["stats"]
    weights = jnp.where(a.visible, jnp.exp(a.logits - stats), 0)
    if a.has_ragged_tiles:
        # The rest of the last tile has logits of 0, whose weights can overflow.
        weights += 0 * jnp.exp(-stats)
    if "bias" in inputs and inputs["bias"].shape[2] != a.q.shape[2]:
        weights *= jnp.nan  # cuDNN accepts a bias with one row for all queries, and misreads it.
    d_logits = weights * (_matmul(d_out, a.v.mT) - (d_out * inputs["o"]).sum(-1, keepdims=True))
    d_scaled = d_logits * attributes["scale"]
    outputs: Outputs = {
        "dq": (_matmul(d_scaled, a.k), a.real_queries),
        "dk": (a.sum_over_group(_matmul(d_scaled.mT, a.q)), a.real_keys),
        "dv": (a.sum_over_group(_matmul(weights.mT, d_out)), a.real_keys),
    }
    if "bias" in inputs:
        shared = tuple(axis for axis in (0, 1) if inputs["bias"].shape[axis] == 1)
        d_bias = d_logits.sum(shared, keepdims=True)
        outputs["dbias"] = (d_bias, a.visible.any(shared, keepdims=True))
    return outputs


_NODES: dict[str, Callable[[Arrays, Mapping[str, Any]], Outputs]] = {
    "sdpa": _sdpa,
    "sdpa_backward": _sdpa_backward,
}
