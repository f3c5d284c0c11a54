"""Flax's masks as descriptions, from which attention can skip what they hide."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from cudnn_jax._primitive import config
from cudnn_jax.ops import _arguments as check
from cudnn_jax.ops._sdpa.options import NO_SEGMENT

Kind = Literal["causal", "product", "both", "segments", "cache", "array"]

_RULES: dict[Kind, Callable[..., jax.Array]] = {
    "causal": jnp.greater_equal,
    "product": jnp.multiply,
    "both": jnp.logical_and,
    "segments": jnp.equal,
}
_PLACING = {"causal_alignment", "max_segments", "padding_segment_id"} | {
    f"{side}_{name}" for side in ("query", "key") for name in ("segment_ids", "positions")
}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Term:
    kind: Kind = dataclasses.field(metadata={"static": True})
    arrays: tuple[jax.Array, ...]
    """For a rule, `[..., 1, queries, 1]` and `[..., 1, 1, keys]`. Otherwise the mask itself."""

    def as_array(self) -> jax.Array:
        return _RULES[self.kind](*self.arrays) if self.kind in _RULES else self.arrays[0]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Mask:
    """A mask that remembers how it was made.

    It is a pytree of what it was made from, so transforms may map or shard its batch axes. Used
    as an array, it gives the one that Flax would have made.
    """

    terms: tuple[_Term, ...]
    dtype: np.dtype = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return jnp.broadcast_shapes(*(x.shape for term in self.terms for x in term.arrays))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __jax_array__(self) -> jax.Array:
        return functools.reduce(jnp.logical_and, map(_Term.as_array, self.terms)).astype(self.dtype)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self.__jax_array__(), dtype, copy=copy)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("aval", "sharding") or not hasattr(jax.Array, name):
            raise AttributeError(name)
        return getattr(self.__jax_array__(), name)


def _as_the_array(name: str) -> Callable[..., Any]:
    return lambda mask, *others: getattr(mask.__jax_array__(), name)(*others)


_BINARY = ("add", "sub", "mul", "truediv", "pow", "and", "or", "xor")
for _name in (
    *("getitem", "len", "iter", "bool", "neg", "invert", "eq", "ne", "lt", "le", "gt", "ge"),
    *(side + name for name in _BINARY for side in ("", "r")),
):
    setattr(Mask, f"__{_name}__", _as_the_array(f"__{_name}__"))


def make_attention_mask(
    query_input: ArrayLike,
    key_input: ArrayLike,
    pairwise_fn: Callable[..., Any] = jnp.multiply,
    extra_batch_dims: int = 0,
    dtype: DTypeLike = jnp.float32,
) -> Mask:
    """Flax's function, as a description.

    Attention understands padding (`jnp.multiply` or `jnp.logical_and`, where 0 marks it) and
    packed sequences (`jnp.equal` on integers). Any other `pairwise_fn` makes an array.
    """
    query, key = _as_pair(query_input, key_input, extra_batch_dims)
    kinds = (kind for kind, rule in _RULES.items() if rule is pairwise_fn and kind != "causal")
    kind = next(kinds, None)
    term = _Term(kind, (query, key)) if kind else _Term("array", (pairwise_fn(query, key),))
    return Mask((term,), jnp.dtype(dtype))


def make_causal_mask(
    x: ArrayLike, extra_batch_dims: int = 0, dtype: DTypeLike = jnp.float32
) -> Mask:
    """Flax's function, as a description: attention takes it for `is_causal=True`."""
    shape = jnp.shape(x)
    if not shape:
        raise ValueError("x must be [..., length], got a single number")
    places = jax.lax.broadcasted_iota(jnp.int32, shape, len(shape) - 1)
    return Mask((_Term("causal", _as_pair(places, places, extra_batch_dims)),), jnp.dtype(dtype))


def combine_masks(*masks: Mask | ArrayLike | None, dtype: DTypeLike = jnp.float32) -> Mask | None:
    """Flax's function, for descriptions and arrays alike: a key is seen if every mask shows it."""
    given = [_as_mask(mask) for mask in masks if mask is not None]
    if len({mask.ndim for mask in given}) > 1:
        raise ValueError(f"masks must have one rank, got shapes {[m.shape for m in given]}")
    terms = tuple(term for mask in given for term in mask.terms)
    return Mask(terms, jnp.dtype(dtype)) if terms else None


def with_cache(mask: Any, filled: jax.Array) -> Mask | None:
    """`filled` is Flax's mask of the slots that a decode cache has written."""
    return combine_masks(mask, Mask((_Term("cache", (filled,)),), filled.dtype))


def is_decoding(mask: Any) -> bool:
    return isinstance(mask, Mask) and any(term.kind == "cache" for term in mask.terms)


def as_options(mask: Mask, logits: tuple[int, ...], given: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of `sdpa_forward_jax` that stand for `mask`, beside those that are `given`."""
    check.require_broadcast("mask", mask.shape, logits, "[..., heads, queries, keys]")
    batch, lengths = logits[:-3], logits[-2:]
    named = {name for name, value in given.items() if value is not None}
    counts_from_zero = not is_decoding(mask) and named.isdisjoint(_PLACING)
    # cuDNN has no stored positions, and without them it would count from each segment's start.
    stores_positions = config.current(given.get("implementation")).implementation != "cudnn"

    def per_token(term: _Term) -> list[jax.Array]:
        flat = (x.reshape(*x.shape[:-3], x.shape[-2] * x.shape[-1]) for x in term.arrays)
        return [jnp.broadcast_to(x, (*batch, n)) for x, n in zip(flat, lengths, strict=True)]

    def places(length: int) -> jax.Array:
        return jax.lax.broadcasted_iota(jnp.int32, (*batch, length), len(batch))

    options: dict[str, Any] = {}
    real_queries, rest = [], []
    for term in mask.terms:
        is_whole = jnp.broadcast_shapes(*(x.shape for x in term.arrays))[-2:] == lengths
        has_ids = all(jnp.isdtype(x.dtype, "integral") for x in term.arrays)
        if term.kind == "cache":
            if clashes := named & {"key_value_seq_lengths", "causal_alignment"}:
                raise ValueError(f"{min(clashes)} cannot be given with a decode cache")
            filled = jnp.count_nonzero(term.as_array(), (-3, -2, -1))
            options |= {"key_value_seq_lengths": filled, "causal_alignment": "bottom_right"}
        elif term.kind == "causal" and counts_from_zero and is_whole:
            options["is_causal"] = True
        elif not (counts_from_zero and stores_positions):
            rest.append(term)
        elif term.kind in ("product", "both"):
            queries, keys = (x.astype(bool) for x in per_token(term))
            real_queries.append(queries)
            rest.append(_Term("array", (keys[..., None, None, :],)))
        elif term.kind == "segments" and has_ids and "query_segment_ids" not in options:
            options["query_segment_ids"], options["key_segment_ids"] = per_token(term)
            options |= {"padding_segment_id": NO_SEGMENT, "key_positions": places(lengths[1])}
        else:
            rest.append(term)
    if real_queries or "query_segment_ids" in options:
        is_real = functools.reduce(operator.and_, real_queries, True)
        options["query_positions"] = jnp.where(is_real, places(lengths[0]), -1)
    return options | {"mask": Mask(tuple(rest), mask.dtype).astype(bool) if rest else None}


def _as_mask(mask: Any) -> Mask:
    if isinstance(mask, Mask):
        return mask
    mask = check.array("masks", mask)
    return Mask((_Term("array", (mask,)),), mask.dtype)


def _as_pair(query: Any, key: Any, extra_batch_dims: int) -> tuple[jax.Array, jax.Array]:
    query, key = check.array("query_input", query), check.array("key_input", key)
    rank = max(query.ndim, key.ndim) + check.integer("extra_batch_dims", extra_batch_dims, 0)
    query, key = (jax.lax.broadcast_to_rank(x, rank) for x in (query, key))
    return query[..., None, :, None], key[..., None, None, :]
