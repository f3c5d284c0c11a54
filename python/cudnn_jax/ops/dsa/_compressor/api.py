"""The compressor's public functions."""

from typing import Any

import jax
from jax.typing import ArrayLike

from cudnn_jax._primitive.config import Implementation
from cudnn_jax._primitive.results import result
from cudnn_jax.ops import _arguments as check
from cudnn_jax.ops._bound import Bound, for_backward
from cudnn_jax.ops._sparse import sequences
from cudnn_jax.ops.dsa._compressor.definition import Options
from cudnn_jax.ops.dsa._compressor.op import COMPRESSOR


@result
class CompressorGradients:
    x: jax.Array
    logits: jax.Array
    position_bias: jax.Array


def compressor_forward_jax(
    x: ArrayLike,
    logits: ArrayLike,
    position_bias: ArrayLike,
    *,
    overlap: bool = False,
    segment_ids: ArrayLike | None = None,
    padding_segment_id: int = -1,
    return_residual: bool = False,
    checkpoint_name: str = COMPRESSOR.name,
    implementation: Implementation | None = None,
) -> Any:
    """Pools each block of `R` tokens into one entry, by a softmax for each channel.

        out[e] = sum over i < R of softmax(logits[e * R + i] + position_bias[i]) * x[e * R + i]

    Tokens that do not fill a block are dropped. DeepSeek-V4's CSA has `R = 4` with `overlap`, and
    its HCA has `R = 128`.

    >>> x = jnp.arange(5.0).reshape(1, 5, 1)
    >>> ops.dsa.compressor_forward_jax(x, 0 * x, jnp.zeros((2, 1))).ravel().tolist()
    [0.5, 2.5]

    Args:
      x: `[B, T, D]`, or with `overlap` `[B, T, 2 * D]`.
      logits: of the shape of `x`. A channel in which all of a block's are -inf gives 0.
      position_bias: `[R, D]`, or with `overlap` `[R, 2 * D]`.
      overlap: an entry pools `2 * R` tokens: the last `D` channels of its own block, and the first
        `D` of the block before it, if the sequence has one.
      segment_ids: `[B, T]`. A sequence is a run of equal ids, and its blocks count from its start.
        Entry `e` is of the block that holds token `(e + 1) * R - 1`, or zeros if that is not full.
      padding_segment_id: tokens with this id are in no block.
      return_residual: also return `saved`, for `compressor_backward_jax`.
      checkpoint_name: under which a remat policy may keep the result.
      implementation: "triton" or "xla" gives that one or raises `UnsupportedError`.

    Returns:
      `[B, T // R, D]`, of the dtype of `x`.
    """
    packing = {"segment_ids": segment_ids, "padding_segment_id": padding_segment_id}
    call = _parse(x, logits, position_bias, overlap=overlap, **packing)
    outputs, saved = call.forward(implementation, checkpoint_name, return_residual)
    return (outputs["out"], saved) if return_residual else outputs["out"]


def compressor_backward_jax(
    d_out: ArrayLike,
    out: ArrayLike,
    saved: Any,
    x: ArrayLike,
    logits: ArrayLike,
    position_bias: ArrayLike,
    *,
    implementation: Implementation | None = None,
    **options: Any,
) -> CompressorGradients:
    """The gradients of `compressor_forward_jax`, equal to `jax.vjp`'s. It takes its options.

        d_x = softmax * d_out        d_logits = d_x * (x - out)

    >>> inputs = jnp.ones((1, 3, 1)), jnp.ones((1, 3, 1)), jnp.zeros((2, 1))
    >>> out, saved = ops.dsa.compressor_forward_jax(*inputs, return_residual=True)
    >>> ops.dsa.compressor_backward_jax(out, out, saved, *inputs).x.ravel().tolist()
    [0.5, 0.5, 0.0]
    """
    call = for_backward(_parse, x, logits, position_bias, **options)
    return CompressorGradients(**call.backward(d_out, out, saved, implementation))


def _parse(
    x: Any,
    logits: Any,
    position_bias: Any,
    *,
    overlap: Any = False,
    segment_ids: Any = None,
    padding_segment_id: Any = -1,
) -> Bound:
    x, logits = check.real("x", x), check.real("logits", logits)
    bias, halves = check.real("position_bias", position_bias), 1 + check.flag("overlap", overlap)
    if x.ndim != 3 or x.shape[2] % halves:
        raise ValueError(f"x must be [B, T, {'2 * D' if overlap else 'D'}], got shape {x.shape}")
    check.shaped("logits", logits, x.shape, "x")
    if bias.shape[1:] != x.shape[2:] or bias.shape[0] == 0:
        raise ValueError(f"position_bias must be [R, {x.shape[2]}], got shape {bias.shape}")
    positions = sequences.positions(segment_ids, padding_segment_id, x.shape[:2])
    inputs = {"x": x, "logits": logits, "position_bias": bias, "positions": positions}
    return Bound(COMPRESSOR, inputs, Options(halves))
