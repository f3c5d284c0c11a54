"""For `flax.nnx`."""

from collections.abc import Callable
from typing import Any

import jax
from flax import nnx
from flax.nnx.nn import dtypes
from flax.typing import PrecisionLike

from cudnn_jax._primitive.config import Implementation
from cudnn_jax.flax._attention import Dropout, attend, needs_flax, with_causal_mask

__all__ = ["dot_product_attention"]


def dot_product_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: jax.Array | None = None,
    mask: jax.Array | None = None,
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
) -> jax.Array:
    """`flax.nnx.dot_product_attention` on `ops.sdpa_forward_jax`; pass it as `attention_fn`.

    The softmax is always in float32, and a query that sees no key gives zeros. Dropout is fastest
    with `broadcast_dropout=False`. `sow_weights` falls back to Flax's own function. Calling the
    layer with `is_causal=True` is faster than giving it a causal mask.
    """
    if not needs_flax(
        query,
        implementation,
        sow_weights=module is not None,
    ):
        query, key, value = promote_dtype((query, key, value), dtype=dtype)
        options = {"is_causal": is_causal, "precision": precision, "implementation": implementation}
        dropout = Dropout.of(dropout_rate, dropout_rng, broadcast_dropout, deterministic)
        return attend(query, key, value, bias, mask, dropout, **options)

    return nnx.dot_product_attention(
        query,
        key,
        value,
        bias,
        with_causal_mask(mask, query, key) if is_causal else mask,
        broadcast_dropout,
        dropout_rng,
        dropout_rate,
        deterministic,
        dtype,
        precision,
        module,
        promote_dtype,
    )
