"""Calling our attention with the masks that were found, and matching what blind queries get."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from cudnn_jax._accelerate.masks import Band
from cudnn_jax.ops._sdpa.options import NO_SEGMENT, hides

Blind = Literal["mean", "zero", "nan", "peak"] | None
"""What a query gets that sees no key. "peak" is the mean over its least hidden keys."""


class Sight(NamedTuple):
    band: Band | None = None
    flags: tuple[Any, ...] = ()
    """The value of each dense mask where it shows a key."""
    stages: tuple[tuple[float, bool | None], ...] = ()
    """For each term of the bias, its factor; or for a `where`, its fill and what it keeps."""
    blind: Blind = None

    def features(self, operands: Any, queries: int, keys: int) -> list[str]:
        before, after = self.band or (queries, keys)
        has_window = before < queries - 1 or 0 != after < keys - 1
        named = {
            "causal": after == 0,
            f"window of {before} before and {after} after": has_window,
            "segment ids": operands["ids"],
            "dense mask": self.flags,
            "bias": self.stages,
        }
        return [name for name, is_present in named.items() if is_present]

    def attend(
        self,
        attend: Callable[..., Any],
        query: Any,
        key: Any,
        value: Any,
        ids: Any,
        flags: Any,
        terms: Any,
    ) -> jax.Array:
        shown = [x == holds for x, holds in zip(flags, self.flags, strict=True)]
        # One that hides whole queries would only make the others dense.
        blind, shown = [~x for x in shown if x.shape[3] == 1], [x for x in shown if x.shape[3] > 1]
        bias = self._bias(terms)
        if self.blind == "peak":  # So large a bias rounds the logits away.
            peak = jax.lax.stop_gradient(bias.max(3, keepdims=True))
            bias -= jnp.where(hides(peak), peak, 0)
            query = jnp.where(hides(peak).swapaxes(1, 2), 0, query)
        mask = functools.reduce(operator.and_, shown) if shown else None
        options = {"local_window_size": self.band and tuple(self.band), "return_residual": True}
        options |= self._segments(*ids) if ids else {}
        out, lse = attend(query, key, value, bias, mask, **options)
        if self.blind in (None, "peak") or (self.blind == "zero" and not blind):
            return out
        is_blind = (jax.lax.stop_gradient(lse) == -jnp.inf)[..., None]
        is_blind = functools.reduce(operator.or_, (x.swapaxes(1, 2) for x in blind), is_blind)
        if self.blind == "mean":
            means = value.mean(1, keepdims=True, dtype=jnp.float32).astype(out.dtype)
            shape = *means.shape[:3], out.shape[2] // means.shape[2], means.shape[3]
            means = jnp.broadcast_to(means[:, :, :, None], shape)
            return jnp.where(is_blind, jax.lax.collapse(means, 2, 4), out)
        return jnp.where(is_blind, 0 if self.blind == "zero" else jnp.nan, out)

    def _bias(self, terms: Sequence[jax.Array]) -> Any:
        if self.stages in ((), ((1.0, None),)):
            return next(iter(terms), None)
        total = jnp.zeros((1, 1, 1, 1), jnp.float32)
        for x, (number, keeps) in zip(terms, self.stages, strict=True):
            if keeps is None:
                total += number * x.astype(jnp.float32)
            else:
                total = jnp.where(x == keeps, total, number)
        return total

    def _segments(self, query_ids: jax.Array, key_ids: jax.Array) -> dict[str, Any]:
        options: dict[str, Any] = {"padding_segment_id": NO_SEGMENT}
        for side, ids in (("query", query_ids), ("key", key_ids)):
            options[f"{side}_segment_ids"] = ids
            if self.band:  # Or else the op would count from each segment's start.
                options[f"{side}_positions"] = jnp.arange(ids.shape[1], dtype=jnp.int32)
        return options
