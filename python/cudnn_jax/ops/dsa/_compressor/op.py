"""The compressor's declaration."""

from cudnn_jax._primitive.declaration import Op, Pass
from cudnn_jax.ops.dsa._compressor import definition, triton

COMPRESSOR = Op(
    name="compressor",
    inputs={"x": "b t c", "logits": "b t c", "position_bias": "r c", "positions": "b t"},
    outputs={"out": "b e d"},
    parallel=("b",),
    forward=Pass(definition.forward, {"triton": triton.forward}),
    backward=Pass(None, {"triton": triton.backward}),
)
