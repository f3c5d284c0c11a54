"""The nodes of a `Graph` that are ops. It lies a layer below, and cannot import them."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from cudnn_jax.graph import _kinds
from cudnn_jax.ops._norms import api as norms
from cudnn_jax.ops._pool.api import max_pool_forward_jax
from cudnn_jax.ops._sdpa.api import sdpa_forward_jax


def _norm(function: Callable[..., jax.Array]) -> _kinds.Kind:
    def kind(x: jax.Array, weight: Any = None, bias: Any = None, *, epsilon: float) -> jax.Array:
        return function(x, weight, bias, epsilon=epsilon)

    return kind


def _max_pool(x: jax.Array, **geometry: Any) -> jax.Array:
    return max_pool_forward_jax(x, **dataclasses.asdict(_kinds.pooling(x, **geometry)))


def register() -> None:
    _kinds.KINDS.update(
        attention=sdpa_forward_jax,
        batch_norm=_norm(norms.batch_norm_forward_jax),
        instance_norm=_norm(norms.instance_norm_forward_jax),
        layer_norm=_norm(norms.layer_norm_forward_jax),
        max_pool=_max_pool,
        rms_norm=_norm(norms.rms_norm_forward_jax),
    )
