"""The declarations, one for each number of token dimensions and each layout of the weight."""

import dataclasses
import functools

from cudnn_jax._primitive import apply
from cudnn_jax._primitive.declaration import Arrays, Op, Pass, Request
from cudnn_jax.ops._cross_entropy import definition, triton

NAME = "linear_cross_entropy"


@functools.cache
def declare(token_axes: int, is_transposed: bool) -> Op:
    words = [f"t{axis}" for axis in range(token_axes)]
    tokens = " ".join(words)
    return Op(
        name=NAME,
        inputs={
            "x": f"{tokens} d",
            "weight": "v d" if is_transposed else "d v",
            "bias": "v",
            "labels": tokens,
            "columns": "v",
        },
        outputs={"picked": tokens, "lse": tokens},
        parallel=(*words, "v"),
        merges={"lse": definition.merge},
        forward=Pass(definition.forward, {"triton": triton.forward}),
        backward=Pass(definition.backward, {"triton": triton.backward}),
    )


@functools.cache
def declare_sum(token_axes: int, is_transposed: bool) -> Op:
    """The sum's cotangent is one number, so the forward pass can find the gradients."""
    each = declare(token_axes, is_transposed)
    early = {residual: each.inputs[name] for name, residual in definition.EARLY.items()}
    stage = Op(
        name=NAME,
        inputs=each.inputs,
        outputs={"out": "", **early},
        residuals=frozenset(early),
        parallel=each.parallel[:-1],
        forward=Pass(definition.summed_forward, {"triton": triton.summed_forward}),
        backward=None,
    )

    def forward(arrays: Arrays, options: definition.Options, request: Request) -> Arrays:
        return apply.stage(stage, "forward", arrays, options, request)

    return dataclasses.replace(
        stage,
        forward=Pass(definition.summed_forward, {"triton": forward}),
        backward=Pass(definition.summed_backward, {"triton": definition.summed_backward}),
        is_staged=True,
    )
