"""The indexer in plain JAX."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from cudnn_jax._primitive.declaration import Arrays
from cudnn_jax._primitive.precision import Frozen, wide_dtype
from cudnn_jax.ops._sparse.lists import listed
from cudnn_jax.ops._sparse.top_k import definition as selection
from cudnn_jax.ops._sparse.top_k.parts import in_parts


class Options(NamedTuple):
    scale: float
    precision: Frozen


def forward(arrays: Arrays, options: Options) -> Arrays:
    query, key, dtype = arrays["query"], arrays["key"], wide_dtype(arrays["query"])
    if "indices" in arrays:
        columns, key, product = arrays["indices"], listed(key, arrays["indices"]), "bthd,btsd->bths"
    else:
        columns, product = jnp.arange(key.shape[1], dtype=jnp.int32)[None, None], "bthd,bsd->bths"
    z = jnp.einsum(product, query, key, precision=options.precision, preferred_element_type=dtype)
    scores = options.scale * (arrays["weights"].astype(dtype)[..., None] * jax.nn.relu(z)).sum(2)
    is_seen = (columns >= arrays["starts"][..., None]) & (columns < arrays["ends"][..., None])
    return {"out": jnp.where(is_seen, scores, -jnp.inf)}


def top_k(arrays: Arrays, options: tuple[Options, selection.Options]) -> Arrays:
    scoring, picking = options

    def pick(part: Arrays) -> Arrays:
        return selection.forward({"scores": forward(part, scoring)["out"]}, picking)

    scores = arrays["key"].shape[1] * arrays["query"].shape[2]
    return in_parts(pick, arrays, blank(arrays, picking), scores, least_rows=1)


def blank(arrays: Arrays, picking: selection.Options) -> Arrays:
    return {"indices": jnp.zeros((*arrays["starts"].shape, picking.k), jnp.int32)}
