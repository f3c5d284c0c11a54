"""The operations on our kernels. Each gradient is another walk, so no sum has an open order."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from cudnn_jax._primitive.declaration import Arrays, Request
from cudnn_jax._primitive.precision import wide
from cudnn_jax.ops._arrays import keep, take
from cudnn_jax.ops.gnn._edges import plain, walks
from cudnn_jax.ops.gnn._edges.ends import Ends


class Edges(plain.Edges):
    def __init__(self, arrays: Arrays, request: Request) -> None:
        super().__init__(arrays)
        self.walk = functools.partial(walks.walk, request)

    def spread(self, x: jax.Array, ends: Ends) -> jax.Array:
        return _with_gradient(lambda x: take(x, ends.ids), lambda d, _: [self._total(d, ends)], x)

    def total(self, x: jax.Array, ends: Ends) -> jax.Array:
        return _with_gradient(lambda x: self._total(x, ends), lambda d, _: [take(d, ends.ids)], x)

    def peak(self, x: jax.Array) -> jax.Array:
        reads: Any = {"table": x[:, None]}
        return self.walk(self.destinations, reads, {"out": x.dtype}, reduction="max")["out"][:, 0]

    def mix(self, table: jax.Array, ends: Ends, weights: jax.Array, dtype: Any) -> jax.Array:
        def backward(d_out: jax.Array, table: jax.Array, weights: jax.Array) -> Any:
            if ends.offsets is None:
                d_weights = self._dots(d_out, table, ends)
                return self._to_rows(d_out, weights, table), d_weights
            found = self._to_sources(d_out, weights, table, dots=jnp.float32)
            was_visited = (ends.ids >= 0) & (ends.ids < ends.size)
            return found["out"], keep(self.is_real, keep(was_visited, found["dots"], jnp.nan))

        forward = functools.partial(self._mix, ends, dtype)
        return _with_gradient(forward, backward, table, weights)

    def dots(self, held: jax.Array, table: jax.Array, ends: Ends) -> jax.Array:
        def backward(d_dots: jax.Array, held: jax.Array, table: jax.Array) -> Any:
            d_held = self._mix(ends, held.dtype, table, d_dots)
            if ends.offsets is None:
                return d_held, self._to_rows(held, d_dots, table)
            return d_held, self._to_sources(held, d_dots, table)["out"]

        return _with_gradient(functools.partial(self._dots, ends=ends), backward, held, table)

    def additive(self, terms: Arrays, vector: jax.Array, activation: plain.Activation) -> jax.Array:
        def visit(terms: Arrays, side: str, results: Any, is_slope: bool, **more: Any) -> Arrays:
            ends, is_reverse = getattr(self, side), side == "sources"
            reads = {
                "table": terms["destinations" if is_reverse else "sources"],
                "rows": self.reverse_destinations if is_reverse else self.sources.ids,
                "held": terms[side],
            }
            if "rows" in terms:
                rows = take(self.rows.ids, ends.order) if is_reverse else self.rows.ids
                reads |= {"features": terms["rows"], "feature_rows": rows}
            options: Any = {"activation": activation, "takes_slope": is_slope}
            return self.walk(ends, reads | more, results, **options)

        def forward(terms: Arrays, vector: jax.Array) -> jax.Array:
            found = visit(terms, "destinations", {"dots": jnp.float32}, False, vector=vector)
            return keep(self.is_real, found["dots"])

        def backward(d_dots: jax.Array, terms: Arrays, vector: jax.Array) -> Any:
            def total(side: str, is_slope: bool) -> jax.Array:
                return visit(terms, side, {"out": jnp.float32}, is_slope, weights=d_dots)["out"]

            slopes = {side: total(side, True) for side in ("destinations", "sources")}
            if "rows" in terms:
                slopes["rows"] = self._slopes_of_rows(terms, activation, d_dots)
            d_terms = {n: (x * vector[None]).astype(terms[n].dtype) for n, x in slopes.items()}
            return d_terms, total("destinations", False).sum(0)

        return _with_gradient(forward, backward, terms, vector)

    def at_rows(self, x: jax.Array, ends: Ends) -> jax.Array:
        """Each edge's row of `x`, in the user's order. XLA fuses this into whatever reads it."""
        return wide(take(x, self.by_row(ends.ids)))

    def _total(self, x: jax.Array, ends: Ends) -> jax.Array:
        reads = {"table": x[:, None], "rows": ends.order, "slots": None}
        return self.walk(ends, reads, {"out": x.dtype})["out"][:, 0]

    def _mix(self, ends: Ends, dtype: Any, table: jax.Array, weights: jax.Array) -> jax.Array:
        reads: Any = {"table": table, "rows": ends.ids, "weights": weights}
        return self.walk(self.destinations, reads, {"out": dtype})["out"]

    def _dots(self, held: jax.Array, table: jax.Array, ends: Ends) -> jax.Array:
        reads: Any = {"table": table, "rows": ends.ids, "held": held}
        return keep(
            self.is_real, self.walk(self.destinations, reads, {"dots": jnp.float32})["dots"]
        )

    def _to_sources(self, x: jax.Array, weights: jax.Array, like: jax.Array, **more: Any) -> Arrays:
        """The transpose of `_mix` of the table `like`. It can give `_dots` of the two as well."""
        reads: Any = {"table": x, "rows": self.reverse_destinations, "weights": weights}
        is_shared = like.shape[1] < x.shape[1]
        results = {"out": jnp.float32 if is_shared else like.dtype} | more
        found = self.walk(self.sources, reads | {"held": like if more else None}, results)
        if is_shared:
            found["out"] = found["out"].sum(1, keepdims=True).astype(like.dtype)
        return found

    def _to_rows(self, x: jax.Array, weights: jax.Array, like: jax.Array) -> jax.Array:
        weights = self.by_row(keep(self.is_real, weights))
        return (weights[..., None] * self.at_rows(x, self.destinations)).astype(like.dtype)

    def _slopes_of_rows(
        self, terms: Arrays, activation: plain.Activation, weights: jax.Array
    ) -> jax.Array:
        nodes = (
            self.at_rows(terms[side], getattr(self, side)) for side in ("destinations", "sources")
        )
        z = sum(nodes, wide(terms["rows"]))
        (slopes,) = jax.vjp(activation.__call__, z)[1](
            jnp.zeros_like(z) + self.by_row(weights)[..., None]
        )
        return keep(self.by_row(self.is_real), slopes)


def _with_gradient(
    forward: Callable[..., jax.Array], backward: Callable[..., Any], *arguments: Any
) -> jax.Array:
    """`backward` takes the cotangent and the arguments."""
    function = jax.custom_vjp(forward)
    function.defvjp(lambda *x: (forward(*x), x), lambda x, d: tuple(backward(d, *x)))
    return function(*arguments)
