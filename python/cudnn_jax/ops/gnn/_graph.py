"""The graph that the family's ops take."""

import contextlib
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from cudnn_jax._primitive.declaration import Arrays
from cudnn_jax.ops import _arguments as check
from cudnn_jax.ops.gnn._calls import unsharded_rows
from cudnn_jax.ops.gnn._edges.lists import DIMS, from_edges, from_lists, on_the_host

_MOST = 2**31 - 2**16  # A walk's last tile may reach beyond the edges.


@jax.tree_util.register_pytree_with_keys_class
class CscGraph:
    """Directed edges, listed by destination. It is a pytree, so it passes through jit and vmap.

    The edges into node `i` are the positions `offsets[i] <= p < offsets[i + 1]`. Edge `p` comes
    from the source `indices[p]`. Any from `offsets[-1]` on are padding. Making a graph also sorts
    its edges by source, so make it once if it does not change.

    >>> graph = ops.gnn.CscGraph.from_edges([2, 0, 1], [1, 1, 0], 3)
    >>> graph.offsets.tolist(), graph.indices.tolist(), graph.map_csc_to_coo.tolist()
    ([0, 1, 3, 3], [1, 2, 0], [2, 0, 1])

    Args:
      offsets: `[destinations + 1]` integers that rise from 0.
      indices: `[edges]` integers.
      num_src_nodes: it must be known while tracing.
      map_csc_to_coo: `[edges]`, a permutation: the row of edge `p` in every array that has one for
        each edge. By default it is `p`.

    Raises:
      ValueError: with the first bad position. Traced arrays cannot raise. Their offsets are made to
        rise, and a source out of range has NaN for its features.
    """

    __slots__ = ("_arrays", "_num_src_nodes")
    _arrays: Arrays
    _num_src_nodes: int

    def __init__(
        self,
        offsets: ArrayLike,
        indices: ArrayLike,
        num_src_nodes: int,
        map_csc_to_coo: ArrayLike | None = None,
    ) -> None:
        self._num_src_nodes = _count("num_src_nodes", num_src_nodes)
        lists = [_vector("offsets", offsets), _vector("indices", indices)]
        if not len(lists[0]):
            raise ValueError("offsets must have one more entry than there are destinations")
        if map_csc_to_coo is not None:
            lists.append(_vector("map_csc_to_coo", map_csc_to_coo, len(lists[1])))
        if _is_concrete(lists):
            _check_lists(self._num_src_nodes, *lists)
        self._arrays = _sorted(from_lists, lists, count=self._num_src_nodes)

    @classmethod
    def from_edges(
        cls,
        senders: ArrayLike,
        receivers: ArrayLike,
        num_src_nodes: int,
        num_dst_nodes: int | None = None,
        *,
        mask: ArrayLike | None = None,
        to_device: Callable[[np.ndarray], Any] | None = None,
    ) -> Self:
        """From the ends of each edge, in any order: Jraph's fields, or PyG's `*edge_index`.

        Arrays with a row for each edge keep that order. An edge is padding if either end is -1, or
        where `mask` is False. Another node out of range raises `ValueError`, or if the arrays are
        traced, also makes its edge padding. `num_dst_nodes` is by default `num_src_nodes`.

        For the PyTorch and `_standalone` variants, give lists on the host and a `to_device`, such
        as `cupy.asarray`. NumPy then sorts them, and the graph holds what that makes of its arrays.
        """
        sources = _count("num_src_nodes", num_src_nodes)
        targets = sources if num_dst_nodes is None else _count("num_dst_nodes", num_dst_nodes)
        first = _vector("senders", senders)
        lists = [first, _vector("receivers", receivers, len(first))]
        if mask is not None:
            flags = np.asarray(mask) if _is_concrete(mask) else jnp.asarray(mask)
            check.has_type("mask", flags, first.shape, jnp.dtype(bool), "a mask of edges")
            lists.append(flags.astype(np.int8))
        if _is_concrete(lists):
            _check_ends(sources, targets, *lists)
        sizes = {"sources": sources, "destinations": targets}
        if to_device is None:
            return cls._of(_sorted(from_edges, lists, **sizes), sources)
        if not _is_concrete(lists):
            raise ValueError("to_device must be None for lists that are traced")
        return cls._of(jax.tree.map(to_device, on_the_host(*lists, **sizes)), sources)

    @classmethod
    def from_scipy(cls, matrix: Any) -> Self:
        """Each stored entry `[u, i]` of a sparse matrix is an edge from `u` to `i`, as in PyG.

        Arrays with a row for each edge have the order of `matrix.tocoo()`.
        """
        if not hasattr(matrix, "tocoo") or matrix.ndim != 2:
            raise TypeError(f"matrix must be a SciPy sparse matrix, got {type(matrix).__name__}")
        entries = matrix.tocoo()
        return cls.from_edges(entries.row, entries.col, *entries.shape)

    @property
    def offsets(self) -> jax.Array:
        return self._arrays["offsets"]

    @property
    def indices(self) -> jax.Array:
        return self._arrays["sources"]

    @property
    def map_csc_to_coo(self) -> jax.Array | None:
        return self._arrays.get("edge_rows")

    @property
    def num_src_nodes(self) -> int:
        return self._num_src_nodes

    @property
    def num_dst_nodes(self) -> int:
        return self.offsets.shape[-1] - 1

    @property
    def num_edges(self) -> int:
        """With the padding."""
        return self.indices.shape[-1]

    def __repr__(self) -> str:
        return f"CscGraph({self.offsets!r}, {self.indices!r}, {self.num_src_nodes})"

    def tree_flatten_with_keys(self) -> tuple[Any, int]:
        return [(jax.tree_util.GetAttrKey("_arrays"), self._arrays)], self._num_src_nodes

    @classmethod
    def tree_unflatten(cls, num_src_nodes: int, children: Any) -> Self:
        return cls._of(children[0], num_src_nodes)

    @classmethod
    def _of(cls, arrays: Arrays, num_src_nodes: int) -> Self:
        graph = object.__new__(cls)
        graph._arrays, graph._num_src_nodes = arrays, num_src_nodes
        return graph


jax.export.register_pytree_node_serialization(
    CscGraph,
    serialized_name="cudnn_jax.CscGraph",
    serialize_auxdata=lambda sources: str(sources).encode(),
    deserialize_auxdata=int,
    from_children=lambda aux_data, children: CscGraph.tree_unflatten(aux_data, children),
)


def operands(graph: Any) -> Arrays:
    """Checked again, since `jax.tree.map` can make a graph of anything."""
    if not isinstance(graph, CscGraph):
        raise TypeError(f"graph must be an ops.gnn.CscGraph, got {type(graph).__name__}")
    arrays = {name: check.indices("graph", x) for name, x in graph._arrays.items()}
    sizes = {"e": graph.num_edges, "i": graph.num_dst_nodes + 1, "j": graph.num_src_nodes + 1}
    if any(x.shape != (sizes[DIMS[name]],) for name, x in arrays.items()):
        raise ValueError("graph must be a single graph. Use jax.vmap for a stack of them.")
    return arrays


def types_of_edges(given: Any, graph: CscGraph, count: int) -> jax.Array:
    types = _vector("edge_types", given, graph.num_edges)
    if _is_concrete([types, graph]):
        is_bad, real = (types < -1) | (types >= count), np.asarray(graph.offsets)[-1]
        rows = graph.map_csc_to_coo
        is_bad[np.s_[real:] if rows is None else np.asarray(rows)[real:]] = False
        _refuse(is_bad, "edge_types", types, f"it must be from 0 to {count - 1}, or -1")
    return check.indices("edge_types", types)


def _is_concrete(arrays: Any) -> bool:
    return not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(arrays))


def _sorted(build: Callable[..., Arrays], lists: list[Any], **sizes: int) -> Arrays:
    """At once if it can be, or jit would sort a constant graph in every call."""
    is_early = _is_concrete(lists) and not jax.sharding.get_abstract_mesh().manual_axes
    # ensure_compile_time_eval would also turn each iota into a constant as long as the edges.
    with jax.core.eval_context() if is_early else contextlib.nullcontext():
        return build(*(unsharded_rows(check.indices("graph", x)) for x in lists), **sizes)


def _count(name: str, given: Any) -> int:
    return check.integer(name, given, 0, _MOST)


def _vector(name: str, given: Any, size: int | None = None) -> Any:
    """In NumPy if it is concrete."""
    is_empty = isinstance(given, list | tuple) and not given
    given = np.zeros(0, int) if is_empty else given
    x: Any = check.host_integers(given)  # Asking JAX would start a back end.
    x = check.indices(name, given) if x is None else x
    if jax.export.is_symbolic_dim(x.size):
        raise ValueError(f"{name} must have a fixed size.")
    if x.ndim != 1 or len(x) > _MOST or size not in (None, len(x)):
        wanted = (
            f"at most {_MOST} entries" if size is None else f"an entry for each of {size} edges"
        )
        raise ValueError(f"{name} must be a vector with {wanted}, got shape {x.shape}")
    return np.asarray(given) if _is_concrete(given) else x


def _refuse(is_bad: Any, name: str, x: Any, rule: str) -> None:
    if is_bad.any():
        place = int(is_bad.argmax())
        raise ValueError(f"{name}[{place}] is {x[place]}, but {rule}")


def _check_ends(sources: int, targets: int, senders: Any, receivers: Any, mask: Any = 1) -> None:
    is_real = (senders != -1) & (receivers != -1) & (mask != 0)
    sides = ("senders", senders, sources), ("receivers", receivers, targets)
    found = [(is_real & ((x < 0) | (x >= count)), name, x, count) for name, x, count in sides]
    for is_bad, name, x, count in sorted(found, key=lambda each: np.append(each[0], 1).argmax()):
        _refuse(is_bad, name, x, f"it must be from 0 to {count - 1}, or -1")


def _check_lists(sources: int, offsets: Any, indices: Any, rows: Any = None) -> None:
    edges = len(indices)
    is_bad = (offsets > edges) | np.append(offsets[0] != 0, offsets[1:] < offsets[:-1])
    _refuse(is_bad, "offsets", offsets, f"they must rise from 0 to at most {edges}")
    real = indices[: offsets[-1]]
    _refuse((real < 0) | (real >= sources), "indices", real, f"there are {sources} sources")
    if rows is not None:
        is_first = np.zeros(edges, bool)
        is_first[np.unique(rows, return_index=True)[1]] = True
        is_bad = (rows < 0) | (rows >= edges) | ~is_first
        _refuse(is_bad, "map_csc_to_coo", rows, f"each of {edges} rows must be there once")
