"""Both passes of an op, from its one formula."""

from collections.abc import Callable
from typing import Any

import jax

from cudnn_jax._primitive.declaration import Arrays, Pass, Request, cotangent, primal
from cudnn_jax.ops.gnn._edges import plain, triton

Formula = Callable[[plain.Edges, Arrays, Any], Arrays]


def passes(formula: Formula, fused: Any = None) -> dict[str, Any]:
    """The backward pass repeats what it needs of the forward one. Under one jit XLA shares it.

    The module `fused` has a `forward` and a `backward` of its own, for the calls that it `serves`.
    """

    def define(arrays: Arrays, options: Any) -> Arrays:
        return formula(plain.Edges(arrays), arrays, options)

    def forward(arrays: Arrays, options: Any, request: Request) -> Arrays:
        if fused and fused.serves(arrays, options):
            return fused.forward(arrays, options, request)
        return formula(triton.Edges(arrays, request), arrays, options)

    def backward(arrays: Arrays, options: Any, request: Request) -> Arrays:
        if fused and fused.serves(arrays, options):
            return fused.backward(arrays, options, request)
        wanted = {primal(name): arrays[primal(name)] for name in request.wanted}
        outputs, pull_back = jax.vjp(lambda x: forward(arrays | x, options, request), wanted)
        (gradients,) = pull_back({name: arrays[cotangent(name)] for name in outputs})
        return {cotangent(name): x for name, x in gradients.items()}

    return {
        "forward": Pass(define, {"triton": forward}),
        "backward": Pass(None, {"triton": backward}),
    }
