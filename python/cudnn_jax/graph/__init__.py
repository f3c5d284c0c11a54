"""Custom fusions: declare a graph node by node, or trace a JAX function into one."""

from cudnn_jax.graph._fuse import fuse
from cudnn_jax.graph._graph import Graph
from cudnn_jax.graph._tensor import Tensor

__all__ = ["Graph", "Tensor", "fuse"]
