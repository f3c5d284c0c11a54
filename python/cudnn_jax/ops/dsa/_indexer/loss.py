"""The loss that trains the indexer: its kernels, and one pass of XLA's over their scores."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from cudnn_jax.ops import _arguments as check
from cudnn_jax.ops.dsa._indexer.api import (
    IndexerGradients,
    indexer_backward_jax,
    indexer_forward_jax,
)


def indexer_loss_forward_jax(
    query: ArrayLike,
    key: ArrayLike,
    weights: ArrayLike,
    target: ArrayLike,
    indices: ArrayLike | None = None,
    *,
    return_residual: bool = False,
    **options: Any,
) -> Any:
    """How far the softmax of each query's scores is from a target, as `[B, T]`.

        loss[t] = KL(target[t] / sum(target[t]) || softmax(indexer_forward_jax(...)[t]))

    `target` has the shape of the scores, is not negative, and gets no gradient. It is ignored at
    hidden keys, and a query with none of it left has a loss of 0. The other arguments are those of
    `indexer_forward_jax`.

    >>> inputs = jnp.ones((1, 2, 1, 1)), jnp.ones((1, 2, 1)), jnp.ones((1, 2, 1))
    >>> ops.dsa.indexer_loss_forward_jax(*inputs, jnp.eye(2)[None]).round(3)
    Array([[0.   , 0.693]], dtype=float32)
    """
    scores = indexer_forward_jax(query, key, weights, indices, **options)
    loss = _divergence(scores, _checked(target, scores))
    return (loss, scores) if check.flag("return_residual", return_residual) else loss


def indexer_loss_backward_jax(
    d_out: ArrayLike,
    out: ArrayLike,
    saved: ArrayLike,
    query: ArrayLike,
    key: ArrayLike,
    weights: ArrayLike,
    target: ArrayLike,
    indices: ArrayLike | None = None,
    **options: Any,
) -> IndexerGradients:
    """The gradients of `indexer_loss_forward_jax`, equal to `jax.vjp`'s. It takes its options.

        d_scores[t] = d_out[t] * (softmax(scores[t]) - target[t] / sum(target[t]))

    >>> inputs = jnp.ones((1, 2, 1, 1)), jnp.ones((1, 2, 1)), jnp.ones((1, 2, 1)), jnp.eye(2)[None]
    >>> loss, saved = ops.dsa.indexer_loss_forward_jax(*inputs, return_residual=True)
    >>> ops.dsa.indexer_loss_backward_jax(1 + 0 * loss, loss, saved, *inputs).key.ravel().tolist()
    [0.5, -0.5]
    """
    scores = check.real("saved", saved)
    if scores.ndim != 3:
        raise ValueError("saved must be what the forward pass gave with return_residual=True")
    like = scores.shape[:2], scores.dtype, "the forward pass's"
    check.exactly("out", out, *like)
    slopes = jax.grad(lambda x: _divergence(x, _checked(target, scores)).sum())(scores)
    d_scores = check.exactly("d_out", d_out, *like)[..., None] * slopes
    return indexer_backward_jax(d_scores, scores, {}, query, key, weights, indices, **options)


def _checked(target: Any, scores: jax.Array) -> jax.Array:
    target = check.real("target", target)
    check.shaped("target", target, scores.shape, "the scores")
    return jax.lax.stop_gradient(target).astype(scores.dtype)


@jax.jit
def _divergence(scores: jax.Array, target: jax.Array) -> jax.Array:
    is_hidden = scores == -jnp.inf
    target = jnp.where(is_hidden, 0, target)
    total = target.sum(2, keepdims=True)
    target /= jnp.where(total == 0, 1, total)
    logs = jax.nn.log_softmax(jnp.where(is_hidden, jnp.finfo(scores.dtype).min, scores))
    return jnp.where(target == 0, 0, target * (jnp.log(target) - logs)).sum(2)
