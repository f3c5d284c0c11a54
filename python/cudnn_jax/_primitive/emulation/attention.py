"""cuDNN's attention nodes. Tensors are `[batch, heads, length, head_dim]`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from cudnn_jax._primitive.declaration import Arrays
from cudnn_jax._primitive.emulation import pointwise
from cudnn_jax._runtime.step import Node

# For each output port, its value and a mask of the entries that are written.
Outputs = dict[str, tuple[jax.Array, Any]]

_TILE = 128
_MAX_BATCH = 65535


def _matmul(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.matmul(a, b, precision="highest")


class _Attention:
    """What all attention nodes compute first."""

    def __init__(self, node: Node, values: Arrays, is_ragged: bool) -> None:
        self.inputs = inputs = {port: values[name] for port, name in node.inputs.items()}
        self.attributes: dict[str, Any] = dict(node.attributes)
        self._bodies = {body.name: body for body in node.bodies}
        self._values = {name: _as_a_body_reads(name, x) for name, x in values.items()}
        q, k, v = (self.real(port) for port in "qkv")
        if "page_table" in inputs:
            k, v = _from_pages(k, inputs["page_table"]), _from_pages(v, inputs["value_page_table"])
        queries, keys = q.shape[2], k.shape[2]
        self.has_ragged_tiles = "seq_len_q" not in inputs and bool(queries % _TILE or keys % _TILE)

        query_length, key_length = inputs.get("seq_len_q", queries), inputs.get("seq_len_kv", keys)
        batch, _, row, column = jnp.indices((len(q), 1, queries, keys), sparse=True)
        works = batch < _MAX_BATCH
        works &= (query_length > 0) & (query_length <= queries)
        works &= (key_length > 0) & (key_length <= keys)
        self.real_queries = works & (row < query_length)
        self.real_keys = works & (column.mT < key_length)
        self.loaded_queries = self.real_queries if is_ragged else True
        loaded_keys: Any = True
        decodes = queries == 1 and inputs.keys().isdisjoint({"bias", "seed", "do"})
        if decodes or (is_ragged and "page_table" not in inputs):
            loaded_keys = self.real_keys
        self.group = q.shape[1] // k.shape[1]
        self.q = jnp.where(self.loaded_queries, q, 0)
        self.k, self.v = (jnp.repeat(jnp.where(loaded_keys, x, 0), self.group, 1) for x in (k, v))

        logits = self.body("score", _matmul(self.q, self.k.mT) * self.attributes["scale"])
        self.logits = logits + inputs.get("bias", 0)
        if self._bodies:
            self.visible = logits != -jnp.inf
            return
        row += key_length - query_length if self.attributes.get("bottom_right") else 0
        self.visible = self.real_queries & self.real_keys.mT
        self.visible &= column > row - self.attributes.get("left_bound", queries + keys)
        self.visible &= column <= row + self.attributes.get("right_bound", queries + keys)

    def real(self, port: str) -> jax.Array:
        return self.inputs[port] * self.inputs.get(f"descale_{port}", 1)

    def body(self, name: str, x: jax.Array) -> jax.Array:
        return (
            pointwise.evaluate(self._bodies[name], x, self._values) if name in self._bodies else x
        )

    def dropped(self, x: jax.Array) -> jax.Array:
        """As in cuDNN, the mask depends on the seed and on each place within this launch."""
        if not (rate := self.attributes.get("dropout")):
            return x
        low, high = (self.inputs["seed"] + self.inputs["offset"]).ravel()
        batch, head, row, column = jnp.indices(x.shape, jnp.uint32, sparse=True)
        bits = low
        for word in (high, batch * x.shape[1] + head, row, column, 0):
            bits = (bits ^ (bits >> 15) ^ word) * jnp.uint32(0x9E3779B1)
        return x * ((bits >> 8) >= rate * 2**24) / (1 - rate)

    def scaled(self, outputs: Outputs, *ports: str) -> Outputs:
        """Applies the factors of FP8 results, and adds their largest magnitudes."""
        for port in ports:
            x, written = outputs[port]
            outputs[f"amax_{port}"] = jnp.where(written, abs(x), 0).max(keepdims=True), True
            outputs[port] = x * self.inputs.get(f"scale_{port}", 1), written
        return outputs

    def sum_over_group(self, x: jax.Array) -> jax.Array:
        return x.reshape(x.shape[0], -1, self.group, *x.shape[2:]).sum(2)


def _as_a_body_reads(name: str, x: jax.Array) -> jax.Array:
    """cuDNN accepts a tensor with one number for each sequence, and misreads it."""
    is_misread = len(x) > 1 and x.shape[2:] == (1, 1) and not name.startswith("seq_len")
    return x[::-1] if is_misread else x


def _from_pages(pool: jax.Array, table: jax.Array) -> jax.Array:
    pages = pool.at[table[:, 0, :, 0]].get(mode="fill", wrap_negative_indices=False)
    return jax.lax.collapse(pages.swapaxes(1, 2), 2, 4)


def _forward(node: Node, values: Arrays, is_ragged: bool) -> Outputs:
    a = _Attention(node, values, is_ragged)
    logits = jnp.where(a.visible, a.logits, -jnp.inf)
    stats, peak = jax.nn.logsumexp(logits, -1, keepdims=True), logits.max(-1, keepdims=True)
    weights = jnp.where(stats == -jnp.inf, 0, jnp.exp(logits - stats))
    results = {
        "o": _matmul(a.dropped(weights), a.v),
        "stats": stats,
        "max": peak,
        "sum_exp": jnp.where(stats == -jnp.inf, 0, jnp.exp(stats - peak)),
    }
    return a.scaled({port: (x, a.real_queries) for port, x in results.items()}, "o")


def _backward(node: Node, values: Arrays, is_ragged: bool) -> Outputs:
    a = _Attention(node, values, is_ragged)
    out, d_out, stats = (jnp.where(a.loaded_queries, a.real(n), 0) for n in ("o", "do", "stats"))
    weights = jnp.where(a.visible, jnp.exp(a.logits - stats), 0)
    if a.has_ragged_tiles:
        # The rest of the last tile has logits of 0, whose weights can overflow.
        weights += 0 * jnp.exp(-stats)
    if "bias" in a.inputs and a.inputs["bias"].shape[2] != a.q.shape[2]:
        weights *= jnp.nan  # cuDNN accepts a bias with one row for all queries, and misreads it.
    d_weights = a.dropped(_matmul(d_out, a.v.mT))
    d_logits = weights * (d_weights - (d_out * out).sum(-1, keepdims=True))
    d_products = a.body("d_score", d_logits) * a.attributes["scale"]
    if "scale_dp" in a.inputs:
        stored = (d_products * a.inputs["scale_dp"]).astype(jnp.float8_e5m2)
        d_products = stored.astype(jnp.float32) * a.inputs["descale_dp"]
    outputs: Outputs = {
        "dp": (d_products, True),
        "dq": (_matmul(d_products, a.k), a.real_queries),
        "dk": (a.sum_over_group(_matmul(d_products.mT, a.q)), a.real_keys),
        "dv": (a.sum_over_group(_matmul(a.dropped(weights).mT, d_out)), a.real_keys),
    }
    if "bias" in a.inputs:
        shared = tuple(axis for axis in (0, 1) if a.inputs["bias"].shape[axis] == 1)
        d_bias = d_logits.sum(shared, keepdims=True)
        outputs["dbias"] = (d_bias, a.visible.any(shared, keepdims=True))
    return a.scaled(outputs, "dp", "dq", "dk", "dv")


NODES: dict[str, Callable[[Node, Arrays, bool], Outputs]] = {
    "sdpa": _forward,
    "sdpa_backward": _backward,
    "sdpa_fp8": _forward,
    "sdpa_fp8_backward": _backward,
}
