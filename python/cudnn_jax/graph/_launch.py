"""A piece on cuDNN: as one kernel if there is one, else with less and less of its epilogue."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from cudnn_jax._primitive.config import Settings
from cudnn_jax._primitive.declaration import Arrays, Op, Pass, Request
from cudnn_jax._primitive.halves import in_halves
from cudnn_jax._runtime.step import FLOATS, Unsupported
from cudnn_jax.graph._anchors.base import Head
from cudnn_jax.graph._piece import Piece
from cudnn_jax.graph._step import fused_step, nan_flag

_MOST_ELEMENTS = 2**31 - 1  # cuDNN accepts more, and some of its kernels then overflow.


@functools.lru_cache(maxsize=4096)
def as_op(piece: Piece) -> Op:
    """The declaration, from which a piece gets its rules for vmap and sharding."""
    *factors, product = piece.anchor.dims
    inputs = dict(zip(("a", "b"), factors, strict=False))
    inputs |= {f"side{i}": tuple(product[a] for a in axes) for i, axes in enumerate(piece.sides)}
    outputs, serial, maxima = {}, set(), set()
    for place, reduction in enumerate(piece.reductions):
        name, mode = f"out{place}", reduction and reduction.mode
        reduced = {product[axis] for axis in reduction.axes} if reduction else set()
        outputs[name] = tuple(dim for dim in product if dim not in reduced)
        serial |= reduced if mode in ("min", "prod") else set()
        maxima |= {name} if mode == "max" else set()
    parallel = (d for d in piece.anchor.parallel if d in product or piece.is_bare)

    def define(arrays: Arrays, _: Piece) -> Arrays:
        return dict(zip(outputs, piece.define([arrays[name] for name in inputs]), strict=True))

    return Op(
        name=f"fused_{piece.anchor.name}",
        inputs={name: " ".join(dims) for name, dims in inputs.items()},
        outputs={name: " ".join(dims) for name, dims in outputs.items()},
        parallel=tuple(dim for dim in parallel if dim not in serial),
        maxima=frozenset(maxima),
        broadcasts=frozenset(name for name in inputs if name.startswith("side")),
        forward=Pass(define, {"cudnn": launch}),
        backward=None,
        is_tuned=True,
        is_optional=True,
    )


def launch(arrays: Arrays, piece: Piece, request: Request) -> Arrays:
    op = as_op(piece)
    request = dataclasses.replace(request, op=op, wanted=tuple(op.outputs))
    operands = [arrays[name] for name in op.inputs]
    factors, sides = piece.split(operands)
    product = jax.eval_shape(piece.anchor.define, *factors)
    if not all(x.size for x in (*operands, product)):
        return op.define("forward", arrays, piece)
    for x, dims in zip((*factors, product), piece.anchor.dims, strict=True):
        if x.size > _MOST_ELEMENTS:
            sizes = dict(zip(dims, x.shape, strict=True))
            if not (dim := next((d for d in op.parallel if sizes.get(d, 1) > 1), None)):
                raise Unsupported("an array has 2**31 elements or more, and cannot be split")
            return in_halves(dim, lambda half: launch(half, piece, request), arrays, request)
    if product.dtype.name not in FLOATS:
        raise Unsupported(f"its products are {', '.join(FLOATS)}, not {product.dtype}")

    unreduced = dataclasses.replace(piece, reductions=(None,) * len(piece.reductions))
    bare = Piece.bare(piece.anchor, product.dtype)
    rest: dict[Piece, Callable[..., list[jax.Array]]] = {piece: lambda results: results}
    rest.setdefault(unreduced, piece.reduce)
    rest.setdefault(bare, lambda results: piece.reduce(piece.finish(results[0], sides)))
    for fused, finish in rest.items():
        read = sides[: len(fused.sides)]
        shapes = [x.shape for x in read] + [t.shape for t in fused.result_types(product.shape)]
        for head in piece.anchor.heads(factors, shapes):
            try:
                results = _launch_head(head, fused, read, request)
            except Unsupported as reason:
                refusal = reason
                continue
            return dict(zip(op.outputs, finish(results), strict=True))
    raise refusal


def _launch_head(
    head: Head, piece: Piece, sides: Sequence[jax.Array], request: Request
) -> list[jax.Array]:
    frame = head.frame
    sides = [x.astype(jnp.int8) if x.dtype == bool else x for x in sides]
    step = fused_step(head, piece, sides, _excluded(request.settings, head.uses_tensor_cores))
    buffers = {name: port.buffer for name, port in head.inputs.items()}
    buffers |= {f"side{place}": frame.enter(x) for place, x in enumerate(sides)}
    stored = request.launch(step, buffers)
    results = []
    types = piece.result_types(frame.shape)
    for tensor, t, reduction in zip(step.results, types, piece.reductions, strict=False):
        x = stored[tensor.name]
        if (is_nan := stored.get(nan_flag(tensor.name))) is not None:
            x = jnp.where(is_nan > 0, jnp.nan, x)
        x = jnp.flip(frame.leave(x, t.shape), head.reversed_axes)
        results.append(x.squeeze(reduction.axes if reduction else ()).astype(t.dtype))
    return results


def _excluded(settings: Settings, uses_tensor_cores: bool) -> tuple[str, ...]:
    is_allowed = {
        "tensor_cores": uses_tensor_cores,
        "nondeterministic": settings.bits_may_vary,
        "low_precision": settings.allow_low_precision and uses_tensor_cores,
    }
    return tuple(name for name, allowed in is_allowed.items() if not allowed)
