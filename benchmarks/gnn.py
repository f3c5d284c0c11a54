"""Graph ops on random graphs with the sizes of ogbn-arxiv and ogbn-products."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from benchmarks.harness import OURS, Row
from cudnn_jax.ops import gnn

PEER, IN_PARTS = "plain JAX", "plain JAX in parts"
SPARSE, GEOMETRIC = "PyTorch's sparse matmul", "PyG"
TYPES, BASES = 16, 4
_PARTS = 20
_DEGREES = {"even": "even degrees", "power": "power-law degrees", "hub": "one node has 1M edges"}


class Size(NamedTuple):
    name: str
    nodes: int
    edges: int
    heads: int
    width: int


ARXIV = Size("arxiv", 169_343, 1_166_243, 8, 32)
PRODUCTS = Size("products", 2_449_029, 123_718_280, 4, 32)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _arrays(size: Size, degrees: str) -> dict[str, Any]:
    """The edges are sorted by receiver, as suits the peers."""

    def draw(key: jax.Array) -> jax.Array:
        shares = jax.random.uniform(key, (size.edges,)) ** (3 if degrees == "power" else 1)
        ranks = (shares * size.nodes).astype(jnp.int32).clip(max=size.nodes - 1)
        if degrees == "hub":
            ranks = jnp.where(shares < 1e6 / size.edges, 0, ranks)
        return ranks * 773 % size.nodes

    senders, receivers = draw(jax.random.key(0)), jnp.sort(draw(jax.random.key(1)))
    graph = gnn.CscGraph.from_edges(senders, receivers, size.nodes)
    return {"graph": graph, "senders": senders, "receivers": receivers}


def _ours(function: Callable[..., Any], **options: Any) -> Callable[..., jax.Array]:
    return lambda *x, graph, **_: function(graph, *x, **options, implementation="triton")


def _total(terms: jax.Array, receivers: jax.Array, nodes: int) -> jax.Array:
    return jax.ops.segment_sum(terms, receivers, nodes, indices_are_sorted=True)


def _spread(x: jax.Array, receivers: jax.Array) -> jax.Array:
    """Without the hint, the gradient is 40 times as slow where degrees are skewed."""
    return x.at[receivers].get(indices_are_sorted=True)


def _plain_aggregate(aggr: str, x: jax.Array, senders: Any, receivers: Any, **_: Any) -> jax.Array:
    terms, nodes = x.astype(jnp.float32)[senders], len(x)
    if aggr == "max":
        out = jax.ops.segment_max(terms, receivers, nodes, indices_are_sorted=True)
        return jnp.where(out == -jnp.inf, 0, out)
    out = _total(terms, receivers, nodes)
    if aggr == "mean":
        out /= _total(jnp.ones(len(senders)), receivers, nodes).clip(1)[:, None]
    return out.astype(x.dtype)


def _plain_attend(logits: Any, x: Any, senders: Any, receivers: Any, parts: int = 1) -> jax.Array:
    fixed = jax.lax.stop_gradient(logits)
    peak = jax.ops.segment_max(fixed, receivers, len(x), indices_are_sorted=True)
    weights = jnp.exp(logits - _spread(peak, receivers))
    weights /= _spread(_total(weights, receivers, len(x)), receivers)

    def mix(weights: Any, senders: Any, receivers: Any) -> jax.Array:
        return _total(weights[..., None] * x[senders], receivers, len(x))

    if parts == 1:
        return mix(weights, senders, receivers)
    each = [y.reshape(parts, -1, *y.shape[1:]) for y in (weights, senders, receivers)]
    return jax.lax.scan(lambda out, y: (out + jax.checkpoint(mix)(*y), None), 0 * x, each)[0]


def _plain_gat(
    x: Any, src: Any, dst: Any, senders: Any, receivers: Any, parts: int = 1, **_: Any
) -> Any:
    z = (x * src[None]).sum(2)[senders] + _spread((x * dst[None]).sum(2), receivers)
    return _plain_attend(jax.nn.leaky_relu(z, 0.2), x, senders, receivers, parts)


def _plain_gat_v2(x: Any, weight: Any, senders: Any, receivers: Any, **_: Any) -> jax.Array:
    logits = (jax.nn.leaky_relu(x[senders] + _spread(x, receivers), 0.2) * weight[None]).sum(2)
    return _plain_attend(logits, x, senders, receivers)


def _plain_simple(query: Any, key: Any, value: Any, senders: Any, receivers: Any, **_: Any) -> Any:
    logits = (_spread(query, receivers) * key[senders]).sum(2) * key.shape[2] ** -0.5
    return _plain_attend(logits, value, senders, receivers)


def _sparse_matmul(graph: Any, senders: Any, receivers: Any) -> Callable[..., Any]:
    """With the transpose made beforehand, as ours is. PyTorch's own gradient makes it each time."""
    import torch

    def matrix(rows: Any, columns: Any) -> Any:
        rows, order = rows.sort(stable=True)
        nodes, ones = graph.num_src_nodes, torch.ones(len(rows), device=rows.device)
        offsets = torch.searchsorted(rows, torch.arange(nodes + 1).to(rows), out_int32=True)
        return torch.sparse_csr_tensor(offsets, columns[order], ones, (nodes, nodes))

    forward, backward = matrix(receivers, senders), matrix(senders, receivers)

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(_: Any, x: Any) -> Any:
            return forward @ x

        @staticmethod
        def backward(_: Any, d_out: Any) -> Any:
            return backward @ d_out

    return Product.apply


def _geometric(name: str, size: Size, graph: Any, senders: Any, receivers: Any) -> Any:
    """The layer without its projections."""
    import torch
    import torch_geometric

    kind = getattr(torch_geometric.nn, name)
    layer = kind(1, size.width, size.heads, add_self_loops=False, bias=False).to(senders.device)
    layer.lin = layer.lin_l = layer.lin_r = torch.nn.Identity()
    ends, names = torch.stack([senders, receivers]).long(), ["att_src", "att_dst"]

    def run(x: Any, *weights: Any) -> Any:
        given = zip(names if name == "GATConv" else ["att"], weights, strict=True)
        parameters = {name: weight[None] for name, weight in given}
        return torch.func.functional_call(layer, parameters, (x.flatten(1), ends)).view(x.shape)

    return run


def _row(op: str, size: Size, degrees: str, shapes: Any, candidates: Any, **more: Any) -> Row:
    """Its limit is that of reading each edge's row once, and writing each node's."""
    more = {"dtype": "float32"} | more
    features = size.heads * size.width
    moved = (size.edges + size.nodes) * features * jnp.dtype(more["dtype"]).itemsize
    heads = f"{size.heads} x {size.width}" if len(shapes[0]) == 3 else features
    graph = f"{size.nodes:,} nodes, {size.edges:,} edges, {_DEGREES[degrees]}"
    return Row(
        f"gnn/{op}-{size.name}-{degrees}",
        f"{graph}, {heads}, {more['dtype']}",
        shapes,
        candidates,
        0,
        0,
        make_constants=functools.partial(_arrays, size, degrees),
        moved_bytes=moved,
        backward_bytes=moved,
        rounds=3 if size == PRODUCTS or (op, degrees) == ("gat", "hub") else None,
        measures_memory=True,
        **more,
    )


def _aggregation(size: Size, degrees: str, aggr: str = "sum", dtype: str = "float32") -> Row:
    candidates = {
        OURS: _ours(gnn.agg_simple_forward_jax, aggr=aggr),
        PEER: functools.partial(_plain_aggregate, aggr),
    }
    name = aggr if dtype == "float32" else f"{aggr}-{dtype}"
    more: dict[str, Any] = {"dtype": dtype}
    if name == "sum":
        more["torch_peers"] = {SPARSE: _sparse_matmul}
    if aggr == "max":  # Plain JAX shares a gradient among ties.
        more["prepare"] = dict.fromkeys(
            candidates, lambda x: [x + jax.random.uniform(jax.random.key(0), x.shape) / 64]
        )
    return _row(name, size, degrees, ((size.nodes, size.heads * size.width),), candidates, **more)


def _gat(size: Size, degrees: str) -> Row:
    candidates = {OURS: _ours(gnn.mha_gat_forward_jax), PEER: _plain_gat}
    if size == PRODUCTS:
        candidates[IN_PARTS] = functools.partial(_plain_gat, parts=_PARTS)
    head = size.heads, size.width
    peers = {GEOMETRIC: functools.partial(_geometric, "GATConv", size)}
    shapes = (size.nodes, *head), head, head
    return _row("gat", size, degrees, shapes, candidates, torch_peers=peers, weights=(1, 2))


def _others(size: Size, degrees: str) -> list[Row]:
    def types(senders: jax.Array) -> jax.Array:
        return jnp.arange(len(senders)) % TYPES

    def ours(x: Any, weights: Any, graph: Any, senders: Any, **_: Any) -> jax.Array:
        return _ours(gnn.agg_hg_basis_post_forward_jax)(x, types(senders), weights, graph=graph)

    def plain(x: Any, weights: Any, senders: Any, receivers: Any, **_: Any) -> jax.Array:
        return _total(weights[types(senders)][..., None] * x[senders][:, None], receivers, len(x))

    row, features = functools.partial(_row, size=size, degrees=degrees), size.heads * size.width
    nodes = size.nodes, size.heads, size.width
    return [
        row(
            "gat-v2",
            shapes=(nodes, nodes[1:]),
            candidates={OURS: _ours(gnn.mha_gat_v2_forward_jax), PEER: _plain_gat_v2},
            torch_peers={GEOMETRIC: functools.partial(_geometric, "GATv2Conv", size)},
            weights=(1,),
        ),
        row(
            "simple",
            shapes=(nodes,) * 3,
            candidates={OURS: _ours(gnn.mha_simple_forward_jax), PEER: _plain_simple},
        ),
        row(
            "basis",
            shapes=((size.nodes, features), (TYPES, BASES)),
            candidates={OURS: ours, PEER: plain},
            out_shape=(size.nodes, BASES, features),
        ),
    ]


def rows() -> list[Row]:
    def both(size: Size, degrees: str) -> list[Row]:
        return [_aggregation(size, degrees), _gat(size, degrees)]

    return [
        *both(ARXIV, "even"),
        *both(ARXIV, "power"),
        *(_aggregation(ARXIV, "power", aggr) for aggr in ("mean", "max")),
        _aggregation(ARXIV, "power", dtype="bfloat16"),
        *_others(ARXIV, "power"),
        *both(ARXIV._replace(edges=2_000_000), "hub"),
        *both(PRODUCTS, "even"),
        *both(PRODUCTS, "power"),
    ]
