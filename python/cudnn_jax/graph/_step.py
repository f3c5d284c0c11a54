"""A piece as one cuDNN graph."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from cudnn_jax._runtime.pointwise import Value, Writer
from cudnn_jax._runtime.step import FLOATS, FP8, Node, Step, Tensor, Unsupported
from cudnn_jax.graph._anchors.base import Head
from cudnn_jax.graph._epilogue import EpilogueTranslator
from cudnn_jax.graph._piece import Piece

_PRODUCT = Value("product", "float32")


def fused_step(head: Head, piece: Piece, sides: Sequence[Any], excluded: tuple[str, ...]) -> Step:
    """Its operands are named as the head's ports, and "side0" and so on. Raises `Unsupported`."""
    frame, writer = head.frame, Writer("node")
    operands, virtuals = _write_head(writer, head)
    product = _PRODUCT if head.factor is None else writer.apply("mul", _PRODUCT, head.factor)

    values, whole = [], []
    for place, x in enumerate(sides):
        values.append(Value(f"side{place}", x.dtype.name))
        operands.append(frame.tensor(values[-1].name, x.dtype, shape := frame.widened(x.shape)))
        whole += values[-1:] * (shape == frame.shape)
    translator = EpilogueTranslator(writer, product, whole)
    inputs = [functools.partial(Value, *value) for value in (product, *values)]
    outputs = [translator.full(x) for x in translator.translate(piece.epilogue, inputs)]

    results: list[Tensor] = []
    flags: list[Tensor] = []
    types = piece.result_types(frame.shape)
    for value, t, reduction in zip(outputs, types, piece.reductions, strict=True):
        name, dtype = value.name, _stored_dtype(head, t.dtype.name)
        if reduction:
            if frame.widened(t.shape) != t.shape:
                raise Unsupported("it cannot reduce over a part of the rows or columns")
            name, dtype = f"reduced{len(results)}", "float32"
            writer.add(Node("reduce", {"x": value.name}, {"y": name}, {"mode": reduction.mode}))
            if reduction.is_exact:  # These drop a NaN.
                is_nan, flag = writer.apply("ne", value, value), nan_flag(name)
                writer.add(Node("reduce", {"x": is_nan.name}, {"y": flag}, {"mode": "max"}))
                flags.append(frame.tensor(flag, dtype, t.shape))
        elif writer.is_read(value) or outputs.count(value) > 1 or value in values:
            # Its readers get it unrounded. cuDNN never stores an identity that converts nothing.
            is_same = dtype == value.dtype
            name = writer.apply(*(("mul", value, 1.0) if is_same else ("identity", value))).name
        results.append(frame.tensor(name, dtype, t.shape))

    if all(tensor.name != _PRODUCT.name for tensor in results):
        virtuals.append(frame.tensor(*_PRODUCT, frame.shape))
    nodes = writer.take()
    # Looking for its precompiled patterns, cuDNN crashes on some graphs that fork at the product.
    if head.factor is None and sum(_PRODUCT.name in node.inputs.values() for node in nodes) > 1:
        return fused_step(head._replace(factor=1.0), piece, sides, excluded)
    read = {name for node in nodes for name in node.inputs.values()}
    operands = [tensor for tensor in operands if tensor.name in read]
    return Step(
        tuple(operands), (*results, *flags), nodes, virtuals=tuple(virtuals), excluded=excluded
    )


def nan_flag(result: str) -> str:
    """A further result of the step, if it has one: 1 where `result` should be NaN."""
    return f"{result}_is_nan"


def _stored_dtype(head: Head, wanted: str) -> str:
    """Asked for bfloat16 from float32 factors, an engine writes float32, beyond the buffer."""
    factors = {port.converted or port.buffer.dtype.name for port in head.inputs.values()}
    is_converted = wanted in FLOATS and not factors <= {wanted, *FP8}
    return "float32" if is_converted else wanted


def _write_head(writer: Writer, head: Head) -> tuple[list[Tensor], list[Tensor]]:
    """Its operands, and those that it converts them to."""
    operands, virtuals, inputs = [], [], {}
    for name, (buffer, view, converted) in head.inputs.items():
        operands.append(tensor := Tensor.view(name, buffer.dtype.name, buffer.shape, view))
        if converted:
            stored = Value(name, tensor.dtype)
            wide = writer.apply("identity", stored, dtype=converted, compute="float32")
            virtuals.append(tensor := dataclasses.replace(tensor, name=wide.name, dtype=converted))
        inputs[name] = tensor.name
    writer.add(Node(head.kind, inputs, {head.output: _PRODUCT.name}, head.attributes))
    return operands, virtuals
