"""What the `ops.*_standalone` functions take: device pointers, and memory that the caller owns."""

from cudnn_jax.ops._variants.pointers import Pointer
from cudnn_jax.ops._variants.standalone import Needs, query

__all__ = ["Needs", "Pointer", "query"]
