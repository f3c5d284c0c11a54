"""A value in a graph."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

if TYPE_CHECKING:
    from cudnn_jax.graph._graph import Graph


def _operator(kind: str, *, is_reflected: bool = False) -> Callable[..., "Tensor"]:
    def method(self: "Tensor", *others: Any) -> "Tensor":
        return self.graph.node(kind, *((*others, self) if is_reflected else (self, *others)))

    return method


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Tensor:
    """An input of a graph, or the result of a node. It has a shape and a dtype, but no data.

    Arithmetic, `@`, ordering, `&`, `|`, `~` and indexing add nodes. `==` does not: use
    `graph.equal`.
    """

    graph: "Graph"
    name: str
    type: jax.ShapeDtypeStruct
    kind: str = "input"
    inputs: tuple["Tensor | float", ...] = ()
    attributes: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    __array_ufunc__ = None  # So that a NumPy scalar on the left defers to us.

    @property
    def shape(self) -> tuple[Any, ...]:
        return self.type.shape

    @property
    def dtype(self) -> np.dtype:
        return self.type.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __repr__(self) -> str:
        return f"{self.name}: {self.dtype.name}[{','.join(map(str, self.shape))}]"

    def __bool__(self) -> bool:
        raise TypeError(f"{self.name} has no value while the graph is declared; use graph.where")

    def __iter__(self) -> Any:
        raise TypeError(f"{self.name} cannot be iterated over; index it")

    def __getitem__(self, index: Any) -> "Tensor":
        return self.graph.slice(self, index)

    def astype(self, dtype: Any) -> "Tensor":
        return self.graph.node("astype", self, dtype=np.dtype(dtype).name)

    def reshape(self, *shape: Any) -> "Tensor":
        return self.graph.reshape(self, _one_sequence(shape))

    def transpose(self, *axes: Any) -> "Tensor":
        return self.graph.node("transpose", self, axes=_one_sequence(axes) or None)

    __add__, __radd__ = _operator("add"), _operator("add", is_reflected=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", is_reflected=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", is_reflected=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", is_reflected=True)
    __pow__, __rpow__ = _operator("power"), _operator("power", is_reflected=True)
    __matmul__, __neg__, __abs__ = _operator("matmul"), _operator("negative"), _operator("abs")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __and__, __or__ = _operator("logical_and"), _operator("logical_or")
    __invert__ = _operator("logical_not")


def _one_sequence(arguments: tuple[Any, ...]) -> Any:
    is_packed = len(arguments) == 1 and isinstance(arguments[0], tuple | list)
    return arguments[0] if is_packed else arguments
