"""`flax.nnx`, with its layers on our kernels. Every name that is not listed here is Flax's."""

import flax.nnx

from cudnn_jax.flax._experts import Routing
from cudnn_jax.flax._hooks import names_of
from cudnn_jax.flax._masks import Mask, combine_masks, make_attention_mask, make_causal_mask
from cudnn_jax.flax._nnx.attention import MultiHeadAttention, dot_product_attention
from cudnn_jax.flax._nnx.experts import MixtureOfExperts
from cudnn_jax.flax._nnx.layers import (
    BatchNorm,
    Conv,
    ConvTranspose,
    Fp8Stat,
    GroupNorm,
    InstanceNorm,
    LayerNorm,
    Linear,
    RMSNorm,
)
from cudnn_jax.flax._nnx.linear_attention import GatedDeltaNet, KimiDeltaAttention
from cudnn_jax.flax._pooling import avg_pool, max_pool, min_pool

__all__ = [
    "BatchNorm",
    "Conv",
    "ConvTranspose",
    "Fp8Stat",
    "GatedDeltaNet",
    "GroupNorm",
    "InstanceNorm",
    "KimiDeltaAttention",
    "LayerNorm",
    "Linear",
    "Mask",
    "MixtureOfExperts",
    "MultiHeadAttention",
    "RMSNorm",
    "Routing",
    "avg_pool",
    "combine_masks",
    "dot_product_attention",
    "make_attention_mask",
    "make_causal_mask",
    "max_pool",
    "min_pool",
]

__getattr__, __dir__ = names_of(__name__, __all__, flax.nnx)
