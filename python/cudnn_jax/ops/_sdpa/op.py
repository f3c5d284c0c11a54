"""Attention's declaration."""

from cudnn_jax._primitive.declaration import Op, Pass
from cudnn_jax.ops._sdpa import cudnn, definition

SDPA = Op(
    name="sdpa",
    inputs={
        "query": "b t n h",
        "key": "b s n h",
        "value": "b s n v",
        "bias": "b n t s",
        "mask": "b n t s",
        "query_lengths": "b",
        "key_lengths": "b",
    },
    outputs={"out": "b t n v", "lse": "b t n"},
    residuals=frozenset({"lse"}),
    parallel=("b", "n"),
    broadcasts=frozenset({"bias", "mask"}),
    forward=Pass(definition.forward, {"cudnn": cudnn.forward}),
    backward=Pass(definition.backward, {"cudnn": cudnn.backward}),
)
