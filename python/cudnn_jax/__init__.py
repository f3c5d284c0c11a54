"""NVIDIA cuDNN as JAX primitives."""

from cudnn_jax import graph, ops, results, standalone, testing
from cudnn_jax._accelerate.api import accelerate
from cudnn_jax._primitive.config import config
from cudnn_jax._primitive.errors import FallbackWarning, GatherWarning, UnsupportedError
from cudnn_jax._primitive.explain import explain
from cudnn_jax._primitive.ffi import export_checks
from cudnn_jax._primitive.tuning import save_tuning
from cudnn_jax._runtime.native import cache_info
from cudnn_jax._version import __version__

__all__ = [
    "FallbackWarning",
    "GatherWarning",
    "UnsupportedError",
    "__version__",
    "accelerate",
    "cache_info",
    "config",
    "explain",
    "export_checks",
    "graph",
    "ops",
    "results",
    "save_tuning",
    "standalone",
    "testing",
]
