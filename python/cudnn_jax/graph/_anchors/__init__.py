"""The operations with which a fused kernel begins."""

from collections.abc import Callable, Mapping
from typing import Any

from cudnn_jax.graph._anchors import contraction, convolution, pooling
from cudnn_jax.graph._anchors.base import Anchor

READERS: Mapping[str, Callable[[Any], Anchor | None]] = {
    "dot_general": contraction.read,
    "conv_general_dilated": convolution.read,
    "reduce_window_sum": pooling.read,
}
"""By a primitive's name, what makes an anchor of its equation."""
