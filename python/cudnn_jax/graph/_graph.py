"""`Graph`: a function declared node by node."""

import builtins
import functools
import inspect
import keyword
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cudnn_jax._primitive import config
from cudnn_jax._primitive.config import Implementation
from cudnn_jax.graph import _formats
from cudnn_jax.graph._fuse import fuse
from cudnn_jax.graph._kinds import KINDS, POINTWISE, REDUCTIONS
from cudnn_jax.graph._tensor import Tensor
from cudnn_jax.graph._windows import Padding, PerAxis


class Graph:
    """Inputs, nodes and named outputs, from which `function()` makes a function of JAX arrays.

    Arrays are channels last, and broadcast and promote as in `jax.numpy`. Besides the methods
    below there is one for each pointwise op, such as `graph.gelu(x)` and `graph.where(c, a, b)`,
    and for each reduction, such as `graph.amax(x, axes=None, keepdims=False)`.

    >>> graph = cudnn_jax.graph.Graph()
    >>> x = graph.input("x", ("batch", 16), jnp.bfloat16)
    >>> weight = graph.input("weight", (16, 8), jnp.bfloat16)
    >>> graph.output(y=graph.relu(x @ weight - 1))
    >>> print(graph)
    graph(x: bfloat16[batch,16], weight: bfloat16[16,8]):
      matmul_2: bfloat16[batch,8] = matmul(x, weight)
      subtract_3: bfloat16[batch,8] = subtract(matmul_2, 1)
      relu_4: bfloat16[batch,8] = relu(subtract_3)
      return y=relu_4
    >>> ones = jnp.ones((16, 16), jnp.bfloat16)
    >>> graph.function()(ones, ones[:, :8])["y"].shape
    (16, 8)
    """

    def __init__(self) -> None:
        self._tensors: dict[str, Tensor] = {}
        self._outputs: dict[str, Tensor] = {}
        self._scope = jax.export.SymbolicScope()
        self._size_names: set[str] = set()

    @property
    def tensors(self) -> Mapping[str, Tensor]:
        """The inputs and the nodes, by name, in the order of their declaration."""
        return MappingProxyType(self._tensors)

    @property
    def outputs(self) -> Mapping[str, Tensor]:
        """The results of the function, by name."""
        return MappingProxyType(self._outputs)

    def input(self, name: str, shape: Sequence[int | str], dtype: Any) -> Tensor:
        """An argument of the function. A size that is a name, such as "batch", may be any."""
        is_short = isinstance(shape, tuple | list) and len(shape) <= _MAX_RANK
        if not is_short or not all(map(_is_a_size, shape)):
            raise ValueError(
                f"shape of input {name!r} must hold up to {_MAX_RANK} sizes or names, "
                f"got {shape!r:.200}"
            )
        names = self._size_names | {size for size in shape if isinstance(size, str)}
        if len(names) > _MAX_SIZE_NAMES:
            raise ValueError(
                f"shape of input {name!r} has too many: a graph may name {_MAX_SIZE_NAMES} sizes"
            )
        try:
            dtype = np.dtype(dtype)
            is_valid = dtype.isnative and jax.typeof(np.zeros((), dtype)).dtype == dtype
        except (TypeError, ValueError, SyntaxError):
            is_valid = False
        if not is_valid:
            raise ValueError(f"dtype of input {name!r} must be one of JAX's, got {dtype!r:.200}")
        self._size_names = names
        sizes = jax.export.symbolic_shape(", ".join(map(str, shape)), scope=self._scope)
        return self._add(Tensor(self, self._new(name), jax.ShapeDtypeStruct(sizes, dtype)))

    def output(self, /, **tensors: Tensor) -> None:
        """Names results of the function."""
        for name, tensor in tensors.items():
            if not isinstance(tensor, Tensor) or tensor.graph is not self:
                raise ValueError(f"output {name!r} must be a tensor of this graph, got {tensor!r}")
            if name in self._outputs:
                raise ValueError(f"there is an output named {name!r} already")
        self._outputs |= tensors

    def node(
        self, kind: str, /, *inputs: Any, name: str | None = None, **attributes: Any
    ) -> Tensor:
        """Adds a node of any kind. Every other method calls this, and passes `name` on."""
        if not isinstance(kind, str) or kind not in KINDS:
            raise ValueError(f"unknown kind of node {kind!r:.60}; the kinds are {', '.join(KINDS)}")
        name = self._new(self._unused(kind) if name is None else name)
        try:
            operands = tuple(map(self._operand, inputs))
            attributes = {key: _formats.plain(value) for key, value in attributes.items()}
            types = {x.name: x.type for x in operands if isinstance(x, Tensor)}
            if not types:
                raise TypeError("one input at least must be a tensor")
            result = jax.eval_shape(functools.partial(_apply, kind, operands, attributes), types)
        except Exception as error:  # JAX has many kinds, and each is about this node.
            given = ", ".join(f"{x!r:.200}" for x in inputs)
            problem = TypeError if isinstance(error, TypeError) else ValueError
            raise problem(f"node {name} = {kind}({given}): {error}") from error
        return self._add(Tensor(self, name, result, kind, operands, MappingProxyType(attributes)))

    def __getattr__(self, kind: str) -> Callable[..., Tensor]:
        if kind not in POINTWISE and kind not in REDUCTIONS:
            raise AttributeError(f"Graph has no method or kind of node {kind!r}")

        def reduction(x: Tensor, axes: Any = None, **options: Any) -> Tensor:
            return self.node(kind, x, axes=axes, **options)

        return reduction if kind in REDUCTIONS else functools.partial(self.node, kind)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *POINTWISE, *REDUCTIONS]

    def matmul(self, a: Tensor, b: Tensor, *, name: str | None = None) -> Tensor:
        """As `jnp.matmul`, and `a @ b`."""
        return self.node("matmul", a, b, name=name)

    def conv(
        self,
        x: Tensor,
        weight: Tensor,
        *,
        strides: PerAxis = 1,
        padding: Padding = "SAME",
        dilation: PerAxis = 1,
        groups: int = 1,
        name: str | None = None,
    ) -> Tensor:
        """As `ops.conv_forward_jax`: `[N, *space, C]` with `[*window, C / groups, K]`."""
        geometry = {"strides": strides, "padding": padding, "dilation": dilation, "groups": groups}
        return self.node("conv", x, weight, name=name, **geometry)

    def conv_data_gradient(
        self, d_out: Tensor, weight: Tensor, size: PerAxis, **options: Any
    ) -> Tensor:
        """The gradient of `conv`'s x, whose space has `size`. The options are `conv`'s."""
        return self.node("conv_data_gradient", d_out, weight, size=size, **_GEOMETRY | options)

    def conv_weight_gradient(
        self, d_out: Tensor, x: Tensor, window: PerAxis, **options: Any
    ) -> Tensor:
        """The gradient of `conv`'s weight. The options are `conv`'s."""
        return self.node("conv_weight_gradient", d_out, x, window=window, **_GEOMETRY | options)

    def max_pool(self, x: Tensor, window: PerAxis, **options: Any) -> Tensor:
        """Options: `strides`, by default the window, and `padding`, by default "VALID"."""
        return self.node("max_pool", x, window=window, **_POOLING | options)

    def avg_pool(self, x: Tensor, window: PerAxis, **options: Any) -> Tensor:
        """As `max_pool`. Padding counts as zeros."""
        return self.node("avg_pool", x, window=window, **_POOLING | options)

    def upsample(
        self, x: Tensor, factor: PerAxis, *, method: str = "nearest", name: str | None = None
    ) -> Tensor:
        """As `jax.image.resize`, by "nearest" or "linear"."""
        return self.node("upsample", x, factor=factor, method=method, name=name)

    def layer_norm(self, x: Tensor, weight: Any = None, bias: Any = None, **options: Any) -> Tensor:
        """Over the channels. `weight` and `bias` are `[C]`. Option: `epsilon`, by default 1e-6."""
        return self.node("layer_norm", x, weight, bias, **_NORM | options)

    def rms_norm(self, x: Tensor, weight: Any = None, **options: Any) -> Tensor:
        """As `layer_norm`, with no mean and no bias."""
        return self.node("rms_norm", x, weight, **_NORM | options)

    def batch_norm(self, x: Tensor, weight: Any = None, bias: Any = None, **options: Any) -> Tensor:
        """As `layer_norm`, over batch and space, by the statistics of `x` itself."""
        return self.node("batch_norm", x, weight, bias, **_NORM | options)

    def instance_norm(
        self, x: Tensor, weight: Any = None, bias: Any = None, **options: Any
    ) -> Tensor:
        """As `layer_norm`, over space."""
        return self.node("instance_norm", x, weight, bias, **_NORM | options)

    def attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        bias: Any = None,
        mask: Any = None,
        **options: Any,
    ) -> Tensor:
        """As `ops.sdpa_forward_jax`, with those of its options that are numbers or strings."""
        return self.node("attention", query, key, value, bias, mask, **options)

    def index(self, x: Tensor, axis: int, *, name: str | None = None) -> Tensor:
        """Each element's position along `axis`, in int32."""
        return self.node("index", x, axis=axis, name=name)

    def reshape(self, x: Tensor, shape: Sequence[int], *, name: str | None = None) -> Tensor:
        """One size may be -1, which also stands for one that has a name."""
        return self.node("reshape", x, shape=shape, name=name)

    def slice(self, x: Tensor, index: Any, *, name: str | None = None) -> Tensor:
        """As `x[index]`, with ints, slices, None and `...`."""
        entries = list(index) if isinstance(index, tuple) else [index]
        entries = [int(e) if isinstance(e, np.integer) else e for e in entries]
        if not all(e is None or e is ... or type(e) in (int, builtins.slice) for e in entries):
            raise TypeError(f"index of {x!r} must hold ints, slices, None or ..., got {index!r}")
        if ... in entries:
            place, used = entries.index(...), sum(each is not None for each in entries) - 1
            entries[place : place + 1] = [builtins.slice(None)] * (x.ndim - used)
        plain = [(e.start, e.stop, e.step) if isinstance(e, builtins.slice) else e for e in entries]
        return self.node("slice", x, index=plain, name=name)

    def function(
        self, *, implementation: Implementation | None = None
    ) -> Callable[..., dict[str, jax.Array]]:
        """The graph as it is now, under `fuse`.

        The function takes the inputs, in order or by name, and gives a dict of the outputs.
        """
        if not self._outputs:
            raise ValueError("the graph has no output; name one with graph.output(y=...)")
        tensors, outputs = list(self._tensors.values()), dict(self._outputs)
        inputs = [tensor for tensor in tensors if tensor.kind == "input"]
        by_name = inspect.Parameter.POSITIONAL_OR_KEYWORD
        signature = inspect.Signature([inspect.Parameter(x.name, by_name) for x in inputs])
        config.current(implementation)

        @fuse
        def evaluate(arrays: dict[str, jax.Array]) -> dict[str, jax.Array]:
            values = dict(arrays)
            for x in tensors:
                if x.kind != "input":
                    values[x.name] = _apply(x.kind, x.inputs, x.attributes, values)
            return {name: values[x.name] for name, x in outputs.items()}

        def function(*args: Any, **kwargs: Any) -> dict[str, jax.Array]:
            arrays = _checked(inputs, signature.bind(*args, **kwargs).arguments)
            with config.override(implementation=config.current(implementation).implementation):
                return evaluate(arrays)

        function.__signature__ = signature  # type: ignore[attr-defined]
        return function

    def __repr__(self) -> str:
        return _formats.as_text(self)

    def __reduce__(self) -> Any:
        return type(self).from_json, (self.to_json(),)

    def to_dot(self) -> str:
        """A drawing, in Graphviz's language."""
        return _formats.as_dot(self)

    def to_json(self) -> str:
        """The graph, in a format that later versions will read."""
        return _formats.as_json(self)

    @classmethod
    def from_json(cls, text: str | bytes) -> "Graph":
        """Raises `ValueError` with the cause. A file holds data only, and runs no code."""
        graph = cls()
        _formats.read_json(text, graph)
        return graph

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes `to_json` to a file, which every later release can `load`."""
        text = self.to_json()
        Path(path).write_text(text)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Graph":
        """Reads a file from `save`. It runs no code, and a damaged one raises `ValueError`."""
        with open(path, "rb") as file:
            return cls.from_json(file.read(_formats.MAX_BYTES + 1))

    def _new(self, name: Any) -> str:
        if not _is_a_name(name):
            raise ValueError(f"name must be a Python identifier, got {name!r:.60}")
        if name in self._tensors:
            raise ValueError(f"there is a tensor named {name!r} already")
        if len(self._tensors) >= _formats.MAX_TENSORS:
            raise ValueError(f"a graph holds at most {_formats.MAX_TENSORS} inputs and nodes")
        return name

    def _unused(self, kind: str) -> str:
        name = f"{kind}_{len(self._tensors)}"
        while name in self._tensors:
            name += "_"
        return name

    def _add(self, tensor: Tensor) -> Tensor:
        self._tensors[tensor.name] = tensor
        return tensor

    def _operand(self, x: Any) -> Any:
        if isinstance(x, Tensor) and x.graph is not self:
            raise ValueError(f"{x.name} belongs to another graph")
        x = x.item() if isinstance(x, np.generic) else x
        if not isinstance(x, Tensor | int | float | None):
            raise TypeError("inputs must be tensors or numbers; declare an array with graph.input")
        return x


_MAX_RANK = 8
_MAX_SIZE_NAMES = 8  # Inferring shapes takes time exponential in their number.
_GEOMETRY: dict[str, Any] = {"strides": 1, "padding": "SAME", "dilation": 1, "groups": 1}
_POOLING: dict[str, Any] = {"strides": None, "padding": "VALID"}
_NORM: dict[str, Any] = {"epsilon": 1e-6}


def _is_a_name(name: Any) -> bool:
    return isinstance(name, str) and name.isidentifier() and not keyword.iskeyword(name)


def _is_a_size(size: Any) -> bool:
    if isinstance(size, str):
        return (
            _is_a_name(size)
            and size.isascii()
            and size not in ("_", "max", "min", "mod", "floordiv")
        )
    return (
        isinstance(size, int | np.integer) and not isinstance(size, bool) and 0 <= int(size) < 2**40
    )


def _apply(kind: str, inputs: Sequence[Any], attributes: Any, values: Any) -> jax.Array:
    operands = (values[x.name] if isinstance(x, Tensor) else x for x in inputs)
    with jax.numpy_rank_promotion("allow"):
        result = KINDS[kind](*operands, **attributes)
    if not isinstance(result, jax.Array):
        raise ValueError("a node has exactly one result")
    return result


def _checked(inputs: Sequence[Tensor], given: Mapping[str, Any]) -> dict[str, jax.Array]:
    arrays = {name: x if isinstance(x, jax.Array) else jnp.asarray(x) for name, x in given.items()}
    sizes: dict[str, Any] = {}
    for tensor in inputs:
        x = arrays[tensor.name]
        fits = x.ndim == tensor.ndim and all(
            actual == (size if isinstance(size, int) else sizes.setdefault(str(size), actual))
            for size, actual in zip(tensor.shape, x.shape, strict=True)
        )
        if not fits:
            known = "".join(f", where {name} is {size}" for name, size in sizes.items())
            raise ValueError(f"the graph takes {tensor!r}{known}; got shape {x.shape}")
        if x.dtype != tensor.dtype:
            raise TypeError(f"the graph takes {tensor!r}; got dtype {x.dtype}")
    # A weakly typed array would promote otherwise than was inferred.
    return {name: jax.lax.convert_element_type(x, x.dtype) for name, x in arrays.items()}
