"""`flax.linen`, with its layers on our kernels. Every name that is not listed here is Flax's."""

import flax.linen

from cudnn_jax.flax._hooks import names_of
from cudnn_jax.flax._linen.attention import (
    MultiHeadAttention,
    MultiHeadDotProductAttention,
    dot_product_attention,
)
from cudnn_jax.flax._linen.layers import (
    BatchNorm,
    Conv,
    ConvTranspose,
    Dense,
    GroupNorm,
    InstanceNorm,
    LayerNorm,
    RMSNorm,
)
from cudnn_jax.flax._masks import Mask, combine_masks, make_attention_mask, make_causal_mask
from cudnn_jax.flax._pooling import avg_pool, max_pool, min_pool

__all__ = [
    "BatchNorm",
    "Conv",
    "ConvTranspose",
    "Dense",
    "GroupNorm",
    "InstanceNorm",
    "LayerNorm",
    "Mask",
    "MultiHeadAttention",
    "MultiHeadDotProductAttention",
    "RMSNorm",
    "avg_pool",
    "combine_masks",
    "dot_product_attention",
    "make_attention_mask",
    "make_causal_mask",
    "max_pool",
    "min_pool",
]

__getattr__, __dir__ = names_of(__name__, __all__, flax.linen)
