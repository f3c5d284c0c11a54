"""The public function of top-k."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from cudnn_jax._primitive.config import Implementation
from cudnn_jax._primitive.sharding import explicit_sharding
from cudnn_jax.ops import _arguments as check
from cudnn_jax.ops._bound import Bound
from cudnn_jax.ops._sparse.top_k.definition import Options, TopK
from cudnn_jax.ops.dsa._top_k import op

TieBreak = Literal["first", "last"]


def top_k_forward_jax(
    scores: ArrayLike,
    k: int,
    *,
    starts: ArrayLike | None = None,
    ends: ArrayLike | None = None,
    tie_break: TieBreak = "first",
    return_values: bool = False,
    implementation: Implementation | None = None,
) -> Any:
    """The columns of the `k` largest scores of each row, from left to right.

    A score of -inf is never picked. A row with fewer than `k` others is filled up with -1. NaN
    outranks every number, and 0.0 outranks -0.0.

    >>> ops.dsa.top_k_forward_jax(jnp.array([[2.0, 1.0, 3.0], [-jnp.inf, 0.0, -jnp.inf]]), 2)
    Array([[ 0,  2],
           [ 1, -1]], dtype=int32)

    Args:
      scores: `[..., C]`.
      k: it may exceed `C`.
      starts: integers that broadcast to `[...]`: the first column that a row may pick.
      ends: likewise, the column after its last.
      tie_break: which of equal scores win.
      return_values: also return the picked scores, with -inf beside -1. They are differentiable.
      implementation: "triton" or "xla" gives that one or raises `UnsupportedError`.

    Returns:
      `[..., k]` in int32, or with `return_values` an object with `indices` and `values`.
    """
    scores = check.real("scores", scores)
    if not scores.ndim:
        raise ValueError("scores must be [..., C], got a single number")
    rows, inputs = scores.shape[:-1], {"scores": jax.lax.stop_gradient(scores)}
    for name, bound in (("starts", starts), ("ends", ends)):
        if bound is not None:
            bound = check.broadcastable(name, check.indices(name, bound), rows, "the rows")
            inputs[name] = jnp.broadcast_to(bound, rows)
    declared = op.top_k(max(len(rows), 1))
    call = Bound(declared, inputs, parse_options(k, tie_break))
    indices = call.outputs(implementation, declared.name)["indices"]
    if check.flag("return_values", return_values):
        return TopK(indices, _picked(scores, indices))
    return indices


def parse_options(k: Any, tie_break: Any) -> Options:
    is_last = check.one_of("tie_break", tie_break, ("first", "last")) == "last"
    return Options(check.integer("k", k, 1), is_last)


def _picked(scores: jax.Array, indices: jax.Array) -> jax.Array:
    if not scores.shape[-1]:
        return jnp.full_like(indices, -jnp.inf, scores.dtype)
    if sharding := explicit_sharding(indices):
        scores = jax.sharding.reshard(scores, sharding)
    return jnp.where(indices < 0, -jnp.inf, jnp.take_along_axis(scores, indices, -1))
