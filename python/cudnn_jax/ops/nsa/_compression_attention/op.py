"""The declaration of compression attention."""

from collections.abc import Mapping
from typing import Any

from cudnn_jax._primitive.config import Settings
from cudnn_jax._primitive.declaration import Arrays, Op, Pass, Request
from cudnn_jax._primitive.launcher import is_symbolic
from cudnn_jax.ops._sdpa.triton import hopper
from cudnn_jax.ops._sdpa.triton import passes as flex
from cudnn_jax.ops.nsa._compression_attention import cudnn, definition

# Up to these, cuDNN's copies cost more than its kernels gain.
_WIDEST_FOR_TRITON, _MOST_KEYS_FOR_TRITON = 128, 2048


def _on_triton(arrays: Arrays, options: definition.Options, request: Request) -> Arrays:
    run = flex.backward if "d_out" in arrays else flex.forward
    return run(definition.with_intervals(arrays, options), options.sdpa, request)


def _prefers(arrays: Mapping[str, Any], options: definition.Options, settings: Settings) -> str:
    key, value = arrays["key"], arrays["value"]
    if is_symbolic([key, value]) or key.dtype.itemsize != 2:
        return "triton"
    if hopper.serves(arrays, options.sdpa, settings):
        return "triton"
    is_wide = max(key.shape[3], value.shape[3]) > _WIDEST_FOR_TRITON
    return "cudnn" if is_wide or key.shape[1] > _MOST_KEYS_FOR_TRITON else "triton"


_IMPLEMENTATIONS = {"triton": _on_triton, "cudnn": cudnn.attend}
COMPRESSION = Op(
    name="compression_attention",
    inputs={
        "query": "b t n d",
        "key": "b s n d",
        "value": "b s n v",
        "starts": "b t",
        "ends": "b t",
    },
    outputs={"out": "b t n v", "lse": "b t n"},
    residuals=frozenset({"lse"}),
    parallel=("b", "n", "t"),
    forward=Pass(definition.forward, _IMPLEMENTATIONS),
    backward=Pass(None, _IMPLEMENTATIONS),
    prefers=_prefers,
)
