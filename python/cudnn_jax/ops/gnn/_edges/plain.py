"""The operations in plain JAX. Tables are `[rows, H, D]`, and may share one head among all."""

import copy
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from cudnn_jax._primitive.declaration import Arrays
from cudnn_jax._primitive.precision import wide
from cudnn_jax.ops._arrays import keep, take
from cudnn_jax.ops.gnn._edges.ends import Ends, both_ends
from cudnn_jax.ops.gnn._edges.lists import from_edges


class Activation(NamedTuple):
    name: str
    alpha: float

    def __call__(self, z: jax.Array) -> jax.Array:
        if self.name == "leaky_relu":
            return jax.nn.leaky_relu(z, self.alpha)
        if self.name == "scalar":
            return self.alpha * z
        return z if self.name == "linear" else getattr(jax.nn, self.name)(z)


class Edges:
    def __init__(self, arrays: Arrays) -> None:
        self._read(arrays)

    def _read(self, arrays: Arrays) -> None:
        self.count = arrays["sources"].shape[0]
        self.positions = jnp.arange(self.count, dtype=jnp.int32)
        self.is_real = self.positions < arrays["offsets"][-1]
        self.destinations, self.sources = both_ends(arrays)
        self.rows = Ends(arrays.get("edge_rows", self.positions), self.count)
        self.is_permuted = "edge_rows" in arrays
        self.reverse_destinations = arrays["reverse_destinations"]

    def redirected(self, destinations: jax.Array, count: int) -> Self:
        """The same edges into other destinations. Its rows are this one's positions."""
        other, sources = copy.copy(self), self.sources
        other._read(from_edges(sources.ids, destinations, sources=sources.size, destinations=count))
        return other

    def by_position(self, x: jax.Array) -> jax.Array:
        """From the user's order of edges, with zeros for padding."""
        return keep(
            self.is_real, take(x, self.rows.ids, are_unique=True) if self.is_permuted else x
        )

    def by_row(self, x: jax.Array) -> jax.Array:
        """To the user's order of edges."""
        if not self.is_permuted:
            return x
        inverse = jnp.zeros_like(self.positions).at[self.rows.ids].set(self.positions)
        return take(x, inverse, are_unique=True)

    def spread(self, x: jax.Array, ends: Ends) -> jax.Array:
        """From `[ends.size, H]` to each edge."""
        return take(x, ends.ids)

    def total(self, x: jax.Array, ends: Ends) -> jax.Array:
        """The transpose of `spread`."""
        if not ends.size:  # JAX cannot differentiate a sum into no segments.
            return x[:0]
        return jax.ops.segment_sum(x, ends.ids, ends.size)

    def peak(self, x: jax.Array) -> jax.Array:
        """For each destination that has edges."""
        return jax.ops.segment_max(x, self.destinations.ids, self.destinations.size)

    def softmax(self, logits: jax.Array) -> jax.Array:
        """Over the edges into each destination. If all are -inf, their weights are zero."""
        logits = keep(self.is_real, logits, -jnp.inf)
        peak = self.peak(jax.lax.stop_gradient(logits))
        peak = jnp.where(peak == -jnp.inf, 0, peak)
        weights = jnp.exp(logits - take(peak, self.destinations.ids))
        total = self.total(weights, self.destinations)
        return weights * self.spread(1 / jnp.where(total == 0, 1, total), self.destinations)

    def mix(self, table: jax.Array, ends: Ends, weights: jax.Array, dtype: Any) -> jax.Array:
        """For each destination, the weighted sum of its edges' rows of `table`."""
        terms = weights[..., None] * self.gathered(table, ends)
        return Edges.total(self, terms, self.destinations).astype(dtype)

    def dots(self, held: jax.Array, table: jax.Array, ends: Ends) -> jax.Array:
        """For each edge, its destination's row of `held` times its row of `table`."""
        return (self.gathered(held, self.destinations) * self.gathered(table, ends)).sum(2)

    def additive(self, terms: Arrays, vector: jax.Array, activation: Activation) -> jax.Array:
        """For each edge, `vector` times the activated sum of its rows of the `terms`."""
        return (activation(self.summed(terms)) * vector[None]).sum(2)

    def summed(self, terms: Arrays) -> jax.Array:
        """Of tables that are named after their ends."""
        first, *others = (
            self.gathered(x, getattr(self, name)) for name, x in sorted(terms.items())
        )
        return sum(others, first)

    def gathered(self, table: jax.Array, ends: Ends) -> jax.Array:
        return keep(self.is_real, take(wide(table), ends.ids, jnp.nan))
