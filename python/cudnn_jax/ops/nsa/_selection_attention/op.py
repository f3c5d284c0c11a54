"""The declaration of selection attention."""

from cudnn_jax._primitive.declaration import Op, Pass
from cudnn_jax.ops.nsa._selection_attention import definition, triton

SELECTION = Op(
    name="selection_attention",
    inputs={
        "query": "b t n d",
        "key": "b s n d",
        "value": "b s n v",
        "indices": "b t n slot",
        "counts": "b t n",
        "starts": "b t",
        "ends": "b t",
    },
    outputs={"out": "b t n v", "lse": "b t n"},
    residuals=frozenset({"lse"}),
    parallel=("b", "n", "t"),
    forward=Pass(definition.forward, {"triton": triton.forward}),
    backward=Pass(None, {"triton": triton.backward}),
)
