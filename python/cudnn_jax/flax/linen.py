"""For `flax.linen`."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
from flax.linen.dtypes import promote_dtype
from flax.typing import PrecisionLike

from cudnn_jax._primitive.config import Implementation
from cudnn_jax.flax._attention import Dropout, attend, needs_flax, with_causal_mask

__all__ = ["dot_product_attention"]


# linen passes only the names that it finds in this signature, so all are spelt out.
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
    module: nn.Module | None = None,
    force_fp32_for_softmax: bool = False,
    einsum_dot_general: Callable[..., jax.Array] | None = None,
    qk_attn_weights_einsum: Callable[..., jax.Array] | None = None,
    attn_weights_value_einsum: Callable[..., jax.Array] | None = None,
    *,
    is_causal: bool = False,
    implementation: Implementation | None = None,
) -> jax.Array:
    """`flax.linen.dot_product_attention` on `ops.sdpa_forward_jax`; pass it as `attention_fn`.

    The softmax is always in float32, and a query that sees no key gives zeros. Dropout is fastest
    with `broadcast_dropout=False`. `sow_weights` and custom einsums fall back to Flax's function.

    `is_causal` is faster than a causal mask. Bind it with `functools.partial`, and leave it off
    in a layer with `decode=True`, whose single query is not at position 0.
    """
    einsums = (einsum_dot_general, qk_attn_weights_einsum, attn_weights_value_einsum)
    if not needs_flax(
        query,
        implementation,
        sow_weights=module is not None,
        custom_einsums=any(einsums),
    ):
        query, key, value = promote_dtype(query, key, value, dtype=dtype)
        options = {"is_causal": is_causal, "precision": precision, "implementation": implementation}
        dropout = Dropout.of(dropout_rate, dropout_rng, broadcast_dropout, deterministic)
        return attend(query, key, value, bias, mask, dropout, **options)

    return nn.dot_product_attention(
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
        force_fp32_for_softmax,
        *einsums,
    )
