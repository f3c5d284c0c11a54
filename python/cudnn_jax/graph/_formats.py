"""A graph as text, as a drawing, and as JSON."""

import json
import math
from typing import TYPE_CHECKING, Any

import numpy as np

from cudnn_jax.graph._kinds import KINDS
from cudnn_jax.graph._tensor import Tensor

if TYPE_CHECKING:
    from cudnn_jax.graph._graph import Graph

FORMAT = 1
MAX_BYTES = 2**20
MAX_TENSORS = 2048
_MAX_DEPTH = 3
_MAX_ENTRIES = 32


def plain(value: Any, depth: int = 0) -> Any:
    """An attribute in the form that comes back from a file."""
    if isinstance(value, tuple | list) and depth < _MAX_DEPTH and len(value) <= _MAX_ENTRIES:
        return tuple(plain(each, depth + 1) for each in value)
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, str | int | None) or (isinstance(value, float) and math.isfinite(value)):
        return value
    raise TypeError(f"attributes are finite numbers, strings and short lists, got {value!r:.60}")


def as_text(graph: "Graph") -> str:
    inputs = ", ".join(repr(x) for x in graph.tensors.values() if x.kind == "input")
    lines = [f"graph({inputs}):"]
    for x in graph.tensors.values():
        if x.kind != "input":
            operands = [each.name if isinstance(each, Tensor) else repr(each) for each in x.inputs]
            lines.append(f"  {x!r} = {x.kind}({', '.join(operands + _options(x))})")
    outputs = ", ".join(f"{name}={x.name}" for name, x in graph.outputs.items())
    return "\n".join([*lines, f"  return {outputs}".rstrip()])


def as_dot(graph: "Graph") -> str:
    def quoted(*lines: str) -> str:
        return json.dumps("\n".join(lines), ensure_ascii=False)

    statements = []
    for x in graph.tensors.values():
        numbers = [repr(each) for each in x.inputs if isinstance(each, int | float)]
        is_input = x.kind == "input"
        label = quoted(*([] if is_input else [x.kind, *numbers, *_options(x)]), repr(x))
        statements.append(
            f"{quoted(x.name)} [label={label}, shape={'ellipse' if is_input else 'box'}]"
        )
        sources = (each.name for each in x.inputs if isinstance(each, Tensor))
        statements += [f"{quoted(source)} -> {quoted(x.name)}" for source in sources]
    for name, x in graph.outputs.items():
        statements.append(f"{quoted(f'output {name}')} [label={quoted(name)}, peripheries=2]")
        statements.append(f"{quoted(x.name)} -> {quoted(f'output {name}')}")
    return "digraph {\n" + "".join(f"  {each};\n" for each in statements) + "}\n"


def _options(x: Tensor) -> list[str]:
    return [f"{name}={value!r}" for name, value in x.attributes.items()]


def as_json(graph: "Graph") -> str:
    def operand(x: Any) -> Any:
        if isinstance(x, float) and not math.isfinite(x):
            return {"float": str(x)}
        return x.name if isinstance(x, Tensor) else x

    def entry(x: Tensor) -> dict[str, Any]:
        if x.kind == "input":
            shape = [size if isinstance(size, int) else str(size) for size in x.shape]
            return {"name": x.name, "shape": shape, "dtype": x.dtype.name}
        inputs = [operand(each) for each in x.inputs]
        return {"name": x.name, "kind": x.kind, "inputs": inputs, "attributes": dict(x.attributes)}

    tensors = ",\n".join(f"  {json.dumps(entry(x))}" for x in graph.tensors.values())
    outputs = json.dumps({name: x.name for name, x in graph.outputs.items()})
    text = f'{{"format": {FORMAT}, "tensors": [\n{tensors}\n], "outputs": {outputs}}}\n'
    if len(text) > MAX_BYTES:
        raise ValueError(f"the graph takes {len(text)} bytes, and a file may have {MAX_BYTES}")
    return text


def read_json(text: str | bytes, graph: "Graph") -> None:
    """Declares the stored graph in the empty `graph`."""
    if not isinstance(text, str | bytes):
        raise TypeError(f"text must be a str or bytes, got {type(text).__name__}")
    try:
        tensors, outputs = _parse(text)
        _check_order(tensors, outputs)
        for entry in tensors:
            _declare(entry, graph)
        graph.output(**{name: graph.tensors[source] for name, source in outputs.items()})
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"the graph cannot be loaded: {error}") from None


def _parse(text: str | bytes) -> tuple[list[Any], dict[str, Any]]:
    if len(text) > MAX_BYTES:
        raise ValueError(f"it is larger than {MAX_BYTES} bytes")
    match json.loads(text, object_pairs_hook=_without_repeats):
        case {"format": int(version)} if version > FORMAT:
            raise ValueError(
                f"it has format {version}, and this cudnn-jax reads formats up to {FORMAT}. "
                "Upgrade cudnn-jax."
            )
        case {"format": 1, "tensors": list(tensors), "outputs": dict(outputs), **rest} if not rest:
            if len(tensors) > MAX_TENSORS:
                raise ValueError(f"it has more than {MAX_TENSORS} inputs and nodes")
            return tensors, outputs
    raise ValueError('it must be an object of "format", "tensors" and "outputs"')


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        raise ValueError("an object has a field twice")
    return fields


def _check_order(tensors: list[Any], outputs: dict[str, Any]) -> None:
    """Before any shape is inferred, which takes longer."""
    seen = set()
    inputs: list[Any]
    for place, entry in enumerate(tensors):
        match entry:
            case {"name": str(name), "shape": list(), "dtype": str()} if len(entry) == 3:
                inputs = []
            case {
                "name": str(name),
                "kind": str(kind),
                "inputs": list(inputs),
                "attributes": dict(),
            } if len(entry) == 4:
                if kind not in KINDS:
                    raise ValueError(f"node {name:.60} is of the unknown kind {kind:.60}")
            case _:
                raise ValueError(f"tensor {place} is neither an input nor a node: {entry!r:.200}")
        for source in inputs:
            if isinstance(source, str) and source not in seen:
                raise ValueError(
                    f"node {name:.60} reads {source:.60}, which does not come before it: "
                    "it is missing, or the graph has a cycle"
                )
        seen.add(name)
    for name, source in outputs.items():
        if not isinstance(source, str) or source not in seen:
            raise ValueError(f"output {name:.60} is the unknown tensor {source!r:.60}")


def _declare(entry: dict[str, Any], graph: "Graph") -> None:
    def operand(x: Any) -> Any:
        match x:
            case str():
                return graph.tensors[x]
            case {"float": "inf" | "-inf" | "nan"}:
                return float(x["float"])
        return x

    if "kind" in entry:
        inputs = map(operand, entry["inputs"])
        graph.node(entry["kind"], *inputs, name=entry["name"], **entry["attributes"])
    else:
        graph.input(entry["name"], entry["shape"], entry["dtype"])
