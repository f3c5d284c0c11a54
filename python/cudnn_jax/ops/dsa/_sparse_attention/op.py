"""The declarations of sparse attention, and of its weights."""

from cudnn_jax._primitive.declaration import Op, Pass
from cudnn_jax.ops.dsa._sparse_attention import definition, triton

_INPUTS = {"query": "b t h d", "key_value": "b s d", "indices": "b t k"}

ATTENTION = Op(
    name="sparse_attention",
    inputs=_INPUTS | {"sinks": "h"},
    outputs={"out": "b t h v", "lse": "b t h"},
    residuals=frozenset({"lse"}),
    parallel=("b", "t", "h"),
    forward=Pass(definition.forward, {"triton": triton.forward}),
    backward=Pass(None, {"triton": triton.backward}),
)
WEIGHTS = Op(
    name="sparse_attention_weights",
    inputs=_INPUTS | {"lse": "b t h"},
    outputs={"out": "b t k"},
    parallel=("b", "t", "h"),
    forward=Pass(definition.weights, {"triton": triton.weights}),
    backward=None,
)
