"""The ops, named `<op>_<forward|backward>_jax`."""

from cudnn_jax.ops._sdpa.api import sdpa_backward_jax, sdpa_forward_jax

__all__ = ["sdpa_backward_jax", "sdpa_forward_jax"]
