"""Attention, as a function and as a layer."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
from flax.linen.dtypes import promote_dtype
from flax.typing import PrecisionLike

from cudnn_jax._primitive.config import Implementation
from cudnn_jax.flax import _projections
from cudnn_jax.flax._attention import Dropout, attend, call_layer, mask_for_flax
from cudnn_jax.flax._hooks import inherited, needs_flax


# linen passes only the names that it finds in this signature, so all are spelt out.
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
    module: nn.Module | None = None,
    force_fp32_for_softmax: bool = False,
    einsum_dot_general: Callable[..., jax.Array] | None = None,
    qk_attn_weights_einsum: Callable[..., jax.Array] | None = None,
    attn_weights_value_einsum: Callable[..., jax.Array] | None = None,
    *,
    is_causal: bool = False,
    implementation: Implementation | None = None,
    **options: Any,
) -> jax.Array:
    """`flax.linen.dot_product_attention` on `ops.sdpa_forward_jax`; pass it as `attention_fn`.

    The softmax is always in float32, and a query that sees no key gives zeros. Dropout is fastest
    with `broadcast_dropout=False`. `sow_weights` and custom einsums fall back to Flax's function.

    `is_causal` and the `options` are the op's. Only our own layer tells them where a decoded token
    stands, so do not bind any that count positions for Flax's layer with `decode=True`.
    """
    einsums = (einsum_dot_general, qk_attn_weights_einsum, attn_weights_value_einsum)
    q, k, v = promote_dtype(query, key, value, dtype=dtype)
    if not needs_flax(
        "dot_product_attention",
        q,
        implementation,
        sow_weights=module is not None,
        custom_einsums=any(einsums),
    ):
        options |= {"is_causal": is_causal, "precision": precision}
        dropout = Dropout.of(dropout_rate, dropout_rng, broadcast_dropout, deterministic)
        return attend(q, k, v, bias, mask, dropout, implementation=implementation, **options)

    return nn.dot_product_attention(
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
        force_fp32_for_softmax,
        *einsums,
    )


class MultiHeadDotProductAttention(nn.MultiHeadDotProductAttention):
    """Flax's layer on our attention. A call also takes the options of `ops.sdpa_forward_jax`."""

    attention_fn: Callable[..., Any] = dot_product_attention
    implementation: Implementation | None = None

    @nn.compact
    def __call__(self, *inputs: Any, mask: Any = None, **options: Any) -> jax.Array:
        implementation = options.get("implementation", self.implementation)

        def project(method: Any, arguments: Any, keywords: Any, context: Any) -> Any:
            dense = context.module
            is_ours = context.method_name == "__call__" and dense.parent is self
            if is_ours and dense.name in _projections.NAMES:
                method = inherited(dense.__call__, **_projections.hooks(dense, implementation))
            return method(*arguments, **keywords)

        with nn.intercept_methods(project):
            return call_layer(super().__call__, inputs, mask, options)


class MultiHeadAttention(MultiHeadDotProductAttention, nn.MultiHeadAttention):
    """The same layer under Flax's other name for it, which names its parameters."""
