"""The indexer's declarations. A query sees the keys from its start to before its end."""

import dataclasses

from cudnn_jax._primitive.declaration import Op, Pass
from cudnn_jax.ops.dsa._indexer import definition, triton

DENSE = Op(
    name="indexer",
    inputs={"query": "b t h d", "key": "b s d", "weights": "b t h", "starts": "b t", "ends": "b t"},
    outputs={"out": "b t s"},
    parallel=("b", "t"),
    forward=Pass(definition.forward, {"triton": triton.forward}),
    backward=Pass(None, {"triton": triton.backward}),
)
LISTED = dataclasses.replace(
    DENSE, inputs={**DENSE.inputs, "indices": "b t k"}, outputs={"out": "b t k"}
)
TOP_K = dataclasses.replace(
    DENSE,
    name="indexer_top_k",
    outputs={"indices": "b t k"},
    forward=Pass(definition.top_k, {"triton": triton.top_k}),
    backward=None,
)
