"""Writing a run of elementwise cuDNN nodes. `cc/nodes/pointwise.h` lists their kinds."""

import struct
from typing import NamedTuple

from cudnn_jax._runtime.step import Attribute, Body, Node

COMPARISONS = frozenset({"eq", "ne", "lt", "le", "gt", "ge"})


class Value(NamedTuple):
    """A tensor that nodes can read."""

    name: str
    dtype: str


Operand = Value | int | float


class Writer:
    """Appends nodes, and gives their results names that begin with `prefix`."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._count = 0
        self._nodes: list[Node] = []

    def apply(
        self, kind: str, *operands: Operand, dtype: str = "float32", **attributes: Attribute
    ) -> Value:
        """One node. A Python int is an int32, and a float a float32."""
        values = [x if isinstance(x, Value) else self._scalar(x) for x in operands]
        inputs = {port: x.name for port, x in zip("abc", values, strict=False)}
        return self._append(kind, inputs, dtype, {"compute": dtype} | attributes)

    def add(self, node: Node) -> None:
        """A node of any kind, whose tensors the caller names."""
        self._nodes.append(node)

    def is_read(self, value: Value) -> bool:
        return any(value.name in node.inputs.values() for node in self._nodes)

    def take(self) -> tuple[Node, ...]:
        """The nodes written since the last call."""
        nodes, self._nodes = tuple(self._nodes), []
        return nodes

    def finish(self, name: str, start: Value, result: Value) -> Body:
        return Body(name, start.name, self.take(), result.name)

    def _scalar(self, value: float) -> Value:
        if isinstance(value, int):
            return self._append("scalar", {}, "int32", {"bits": int(value)})
        (bits,) = struct.unpack("<i", struct.pack("<f", value))
        return self._append("scalar", {}, "float32", {"bits": bits})

    def _append(
        self, kind: str, inputs: dict[str, str], dtype: str, attributes: dict[str, Attribute]
    ) -> Value:
        self._count += 1
        result = Value(f"{self._prefix}{self._count}", dtype)
        self._nodes.append(Node(kind, inputs, {"y": result.name}, attributes | {"dtype": dtype}))
        return result
