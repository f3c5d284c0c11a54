"""Running a jaxpr with pieces in the place of its products."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core.primitives import convert_element_type_p

from cudnn_jax._primitive import primitives
from cudnn_jax._primitive.config import Settings
from cudnn_jax._primitive.declaration import Arrays, Call, Request
from cudnn_jax._primitive.manual_axes import vary_over, vary_together
from cudnn_jax.graph import _jaxprs, _launch
from cudnn_jax.graph._anchors import READERS
from cudnn_jax.graph._jaxprs import Closed
from cudnn_jax.graph._partition import Placed, schedule
from cudnn_jax.graph._piece import Piece

WITH_BODIES = {"scan", "while", "cond", "checkpoint", "remat2", "jit"}

RunPiece = Callable[[Piece, list[Any]], Sequence[jax.Array]]


def run_fused(closed: Closed, settings: Settings, *arguments: Any) -> list[Any]:
    """Each piece is a primitive, which is sharded and tuned by itself."""
    return _run(closed, settings, functools.partial(_bind, settings), arguments)


def fused(definition: Callable[[Arrays, Any], Arrays]) -> Callable[[Arrays, Any, Request], Arrays]:
    """An op's cuDNN implementation, made of the pieces of its definition."""

    def implementation(arrays: Arrays, options: Any, request: Request) -> Arrays:
        def wanted(*operands: jax.Array) -> list[jax.Array]:
            results = definition(dict(zip(arrays, operands, strict=True)), options)
            return [results[name] for name in request.wanted]

        def launch(piece: Piece, operands: list[Any]) -> Sequence[jax.Array]:
            op = _launch.as_op(piece)
            named = dict(zip(op.inputs, vary_together(operands), strict=True))
            results = _launch.launch(named, piece, request)
            return [results[name] for name in op.outputs]

        closed = Closed.of(jax.make_jaxpr(wanted)(*arrays.values()))
        return dict(
            zip(
                request.wanted,
                _run(closed, request.settings, launch, list(arrays.values())),
                strict=True,
            )
        )

    return implementation


def _run(
    closed: Closed, settings: Settings, run_piece: RunPiece, arguments: Sequence[Any]
) -> list[Any]:
    flat = _jaxprs.flatten(closed)

    def run(step: Any, operands: list[Any]) -> Sequence[Any]:
        if isinstance(step, Placed):
            results = run_piece(step.piece, [jax.numpy.asarray(x) for x in operands])
            return [typed_as(x.aval, y) for x, y in zip(step.outvars, results, strict=True)]
        if step.primitive.name in WITH_BODIES:
            step = _jaxprs.with_bodies(step, rewritten)
        return _jaxprs.bind(flat.jaxpr, step, operands)

    def rewritten(param: Any) -> Any:
        body = Closed.of(param)
        if not _jaxprs.uses(body.jaxpr, READERS):
            return param
        return _jaxprs.retraced_as(param, lambda *xs: _run(body, settings, run_piece, xs))

    steps = schedule(flat.jaxpr, bits_may_vary=settings.bits_may_vary)
    return _jaxprs.interpret(flat, steps, arguments, run)


def _bind(settings: Settings, piece: Piece, operands: list[Any]) -> Sequence[jax.Array]:
    op = _launch.as_op(piece)
    call = Call(op, "forward", piece, settings, tuple(op.inputs), tuple(op.outputs))
    return primitives.bind(call, operands)


def typed_as(aval: Any, x: jax.Array) -> jax.Array:
    """With the type and sharding that the equations after it were traced with."""
    if aval.weak_type:
        x = convert_element_type_p.bind(x, new_dtype=x.dtype, weak_type=True, sharding=None)
    x = vary_over(x, aval.manual_axis_type.varying)
    if aval.sharding.mesh.explicit_axes and jax.typeof(x).sharding != aval.sharding:
        x = jax.sharding.reshard(x, aval.sharding)
    return x
