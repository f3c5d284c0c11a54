"""What the `ops.*_standalone` functions take: device pointers, and memory that the caller owns."""

from cudnn_jax.ops._variants.standalone import Needs, Pointer, query

__all__ = ["Needs", "Pointer", "query"]
