"""The declarations. The shape of a state depends on whether rows are packed, or slots indexed."""

import functools

from cudnn_jax._primitive.declaration import Op, Pass
from cudnn_jax.ops._causal_conv1d import definition, triton

_PARAMETERS = {"weight": "w d", "bias": "d"}


@functools.cache
def convolution(*, is_packed: bool) -> Op:
    state = "b s l d" if is_packed else "b l d"
    return Op(
        name="causal_conv1d",
        inputs={"x": "b t d", **_PARAMETERS, "initial_state": state, "segment_ids": "b t"},
        outputs={"out": "b t d", "final_state": state},
        parallel=("b", "d"),
        forward=Pass(definition.forward, {"triton": triton.forward}),
        backward=Pass(None, {"triton": triton.backward}),
        is_tuned=True,
        prefers_kernels=True,
    )


@functools.cache
def update(*, is_indexed: bool) -> Op:
    state = "s l d" if is_indexed else "b l d"
    return Op(
        name="causal_conv1d_update",
        inputs={"state": state, "x": "b d", **_PARAMETERS, "state_indices": "b"},
        outputs={"out": "b d", "new_state": state},
        parallel=("d",) if is_indexed else ("b", "d"),
        forward=Pass(definition.update, {"triton": triton.update}),
        backward=None,
    )
