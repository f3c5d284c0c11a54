"""The declaration of the top-k reduction."""

from cudnn_jax._primitive.declaration import Op, Pass
from cudnn_jax.ops.nsa._top_k_reduction import definition, triton

REDUCTION = Op(
    name="top_k_reduction",
    inputs={
        "query": "b t n g d",
        "key": "b s n d",
        "lse": "b t n g",
        "starts": "b t",
        "lengths": "b t",
    },
    outputs={"indices": "b t n k", "values": "b t n k"},
    statistics=frozenset({"values"}),
    parallel=("b", "n", "t"),
    forward=Pass(definition.forward, {"triton": triton.forward}),
    backward=None,
)
