"""Attention, as a function and as a layer."""

from collections.abc import Callable
from typing import Any

import jax
from flax import nnx
from flax.nnx.nn import dtypes
from flax.typing import PrecisionLike

from cudnn_jax._primitive.config import Implementation
from cudnn_jax.flax import _projections
from cudnn_jax.flax._attention import Dropout, attend, call_layer, mask_for_flax
from cudnn_jax.flax._hooks import needs_flax, view


def dot_product_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: jax.Array | None = None,
    mask: Any = None,
    broadcast_dropout: bool = True,
    dropout_rng: jax.Array | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: Any = None,
    precision: PrecisionLike = None,
    module: nnx.Module | None = None,
    promote_dtype: Callable[..., Any] = dtypes.promote_dtype,
    is_causal: bool = False,
    *,
    implementation: Implementation | None = None,
    **options: Any,
) -> jax.Array:
    """`flax.nnx.dot_product_attention` on `ops.sdpa_forward_jax`; pass it as `attention_fn`.

    The softmax is always in float32, and a query that sees no key gives zeros. Dropout is fastest
    with `broadcast_dropout=False`. `sow_weights` falls back to Flax's own function.

    The `options` are the op's. Only our own layer tells them where a decoded token stands, so do
    not bind any that count positions for Flax's layer with `decode=True`.
    """
    q, k, v = promote_dtype((query, key, value), dtype=dtype)
    if not needs_flax(
        "dot_product_attention",
        q,
        implementation,
        sow_weights=module is not None,
    ):
        options |= {"is_causal": is_causal, "precision": precision}
        dropout = Dropout.of(dropout_rate, dropout_rng, broadcast_dropout, deterministic)
        return attend(q, k, v, bias, mask, dropout, implementation=implementation, **options)

    return nnx.dot_product_attention(
        query,
        key,
        value,
        bias,
        mask_for_flax(mask, query, key, is_causal, options),
        broadcast_dropout,
        dropout_rng,
        dropout_rate,
        deterministic,
        dtype,
        precision,
        module,
        promote_dtype,
    )


class MultiHeadAttention(nnx.MultiHeadAttention):
    """Flax's layer on our attention. A call also takes the options of `ops.sdpa_forward_jax`."""

    def __init__(
        self,
        *arguments: Any,
        attention_fn: Callable[..., jax.Array] = dot_product_attention,
        implementation: Implementation | None = None,
        **options: Any,
    ) -> None:
        super().__init__(*arguments, attention_fn=attention_fn, **options)
        self.implementation = implementation

    def __call__(self, *inputs: Any, mask: Any = None, **options: Any) -> jax.Array:
        implementation = options.get("implementation", self.implementation)
        projections = {
            name: view(dense, **_projections.hooks(dense, implementation))
            for name in _projections.NAMES
            if _is_as_built(dense := getattr(self, name))
        }
        return call_layer(super().__call__, inputs, mask, options, **projections)


def _is_as_built(dense: Any) -> bool:
    """A user may have put another module in its place, as for LoRA."""
    return type(dense) is nnx.LinearGeneral and dense.axis == (-1,) and not dense.batch_axis
