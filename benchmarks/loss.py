"""The head and the loss of Llama 3, for 32k tokens."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.harness import OURS, Row
from cudnn_jax import ops

TOKENS, WIDTH, VOCABULARY = 32768, 2048, 128256


def _by_comparison(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """XLA fuses this form's gradient, which it cannot do with the scatter in Optax's."""
    is_label = labels[:, None] == jnp.arange(VOCABULARY)[None]
    return jax.nn.logsumexp(logits, -1) - jnp.where(is_label, logits, 0).sum(-1)


def _peer(loss: Callable[..., Any], reduction: str | None, x: Any, weight: Any, labels: Any) -> Any:
    losses = loss((x @ weight).astype(jnp.float32), labels)
    return losses.mean(keepdims=True) if reduction else losses


def _ours(reduction: Any, x: Any, weight: Any, labels: Any) -> jax.Array:
    options: Any = {"reduction": reduction, "implementation": "triton"}
    return jnp.atleast_1d(ops.linear_cross_entropy_forward_jax(x, weight, labels, **options))


def rows() -> list[Row]:
    flops = 2 * TOKENS * WIDTH * VOCABULARY
    peers = {"Optax": optax.softmax_cross_entropy_with_integer_labels, "plain JAX": _by_comparison}
    return [
        Row(
            f"loss/{reduction or 'tokens'}",
            f"{TOKENS} x {WIDTH} x {VOCABULARY}, {'the mean' if reduction else 'for each token'}",
            ((TOKENS, WIDTH), (WIDTH, VOCABULARY)),
            {OURS: functools.partial(_ours, reduction)}
            | {name: functools.partial(_peer, loss, reduction) for name, loss in peers.items()},
            flops,
            2 * flops,
            constants={"labels": np.random.default_rng(0).integers(VOCABULARY, size=TOKENS)},
            out_shape=(1 if reduction else TOKENS,),
            weights=(1,),
            measures_memory=True,
            cublas_only=True,
        )
        for reduction in ("mean", None)
    ]
