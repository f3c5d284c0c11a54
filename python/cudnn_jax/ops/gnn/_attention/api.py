"""The public functions of graph attention."""

import enum
from typing import Any

import jax
from jax.typing import ArrayLike

from cudnn_jax._primitive.config import Implementation
from cudnn_jax._primitive.declaration import Op
from cudnn_jax._primitive.results import result
from cudnn_jax.ops import _arguments as check
from cudnn_jax.ops._bound import Bound
from cudnn_jax.ops.gnn import _calls
from cudnn_jax.ops.gnn._attention.op import GAT, GAT_V2, SIMPLE, Options
from cudnn_jax.ops.gnn._edges import plain
from cudnn_jax.ops.gnn._graph import CscGraph, operands


class Activation(enum.StrEnum):
    """Its strings do as well. `activation_alpha` is the factor of `SCALAR`, and the slope of
    `LEAKY_RELU` below 0."""

    LINEAR = "linear"
    RELU = "relu"
    SIGMOID = "sigmoid"
    TANH = "tanh"
    ELU = "elu"
    SCALAR = "scalar"
    LEAKY_RELU = "leaky_relu"


@result
class AttentionOutput:
    out: jax.Array
    attention_weights: jax.Array


@result
class GatGradients:
    src_features: jax.Array
    src_weight: jax.Array
    dst_weight: jax.Array
    dst_features: jax.Array | None
    edge_features: jax.Array | None
    edge_weight: jax.Array | None


@result
class GatV2Gradients:
    src_features: jax.Array
    weight: jax.Array
    dst_features: jax.Array | None
    edge_features: jax.Array | None


@result
class SimpleGradients:
    query: jax.Array
    key: jax.Array
    value: jax.Array
    edge_features: jax.Array | None
    score_weight: jax.Array | None
    score_bias: jax.Array | None


def mha_gat_forward_jax(
    graph: CscGraph,
    src_features: ArrayLike,
    src_weight: ArrayLike,
    dst_weight: ArrayLike,
    *,
    dst_features: ArrayLike | None = None,
    edge_features: ArrayLike | None = None,
    edge_weight: ArrayLike | None = None,
    activation: Activation | str = Activation.LEAKY_RELU,
    activation_alpha: float = 0.2,
    dropout_mask: ArrayLike | None = None,
    concat_heads: bool = True,
    return_attention_weights: bool = False,
    return_residual: bool = False,
    checkpoint_name: str = GAT.name,
    implementation: Implementation | None = None,
) -> Any:
    """The attention of GAT. For each head, and the edges `e` from `u` into `i`:

        logit  = activation(src_weight @ src[u] + dst_weight @ dst[i] + edge_weight @ edge[e])
        out[i] = sum of softmax(logit) * dropout_mask[e] * src[u]

    A node with no edge gets zeros. No self-loops are added.

    >>> graph = ops.gnn.CscGraph.from_edges([2, 0, 1], [1, 1, 0], 3)
    >>> x, weight = jnp.array([1.0, 2.0, 4.0]).reshape(3, 1, 1), jnp.zeros((1, 1))
    >>> ops.gnn.mha_gat_forward_jax(graph, x, weight, weight).ravel().tolist()
    [2.0, 2.5, 0.0]

    Args:
      src_features: `[sources, H, D]`.
      src_weight, dst_weight: `[H, D]`.
      dst_features: `[destinations, H, D]`. By default they are the first rows of `src_features`.
      edge_features: `[edges, H, De]`. Those of padding may be NaN.
      edge_weight: `[H, De]`, with `edge_features`.
      dropout_mask: `[edges, H]`, which holds 0 or `1 / (1 - rate)`. It has no gradient.
      concat_heads: if False, the result is the mean of the heads.
      return_attention_weights: also give the weights after dropout, `[edges, H]` in at least
        float32. They are differentiable.
      return_residual: also return `saved`, for `mha_gat_backward_jax`.
      checkpoint_name: under which a remat policy may keep the results.
      implementation: "triton" or "xla" gives that one or raises `UnsupportedError`.

    Returns:
      `[destinations, H, D]`, or with `return_attention_weights` an object with `out` and
      `attention_weights`.
    """
    inputs = _nodes(graph, src_features, dst_features)
    (_, heads, width), dtype = inputs["src_features"].shape, inputs["src_features"].dtype
    for name, x in (("src_weight", src_weight), ("dst_weight", dst_weight)):
        inputs[name] = _calls.features(name, x, "[H, D]", (heads, width))
    if (edge_features is None) != (edge_weight is None):
        raise ValueError("edge_features and edge_weight must be given together")
    if edge_features is not None:
        sizes = graph.num_edges, heads, None
        x = _calls.features("edge_features", edge_features, "[edges, H, De]", sizes, dtype)
        weight = _calls.features("edge_weight", edge_weight, "[H, De]", x.shape[1:])
        inputs |= {"edge_features": x, "edge_weight": weight}
    options = Options(return_attention_weights, _activation(activation, activation_alpha))
    call = _bind(GAT, inputs, dropout_mask, options)
    return _run(call, concat_heads, return_residual, checkpoint_name, implementation)


def mha_gat_backward_jax(
    d_out: ArrayLike | AttentionOutput,
    out: ArrayLike | AttentionOutput,
    saved: Any,
    graph: CscGraph,
    src_features: ArrayLike,
    src_weight: ArrayLike,
    dst_weight: ArrayLike,
    **options: Any,
) -> GatGradients:
    """The gradients of `mha_gat_forward_jax`, equal to `jax.vjp`'s. It takes its options.

    >>> graph, weight = ops.gnn.CscGraph.from_edges([0, 1], [0, 0], 2), jnp.zeros((1, 1))
    >>> inputs = graph, jnp.ones((2, 1, 1)), weight, weight
    >>> out, saved = ops.gnn.mha_gat_forward_jax(*inputs, return_residual=True)
    >>> ops.gnn.mha_gat_backward_jax(out, out, saved, *inputs).src_features.ravel().tolist()
    [0.5, 0.5]
    """
    inputs = {"src_features": src_features, "src_weight": src_weight, "dst_weight": dst_weight}
    given = options | inputs | {"graph": graph}
    return _calls.backward(mha_gat_forward_jax, GatGradients, (d_out, out, saved), given)


def mha_gat_v2_forward_jax(
    graph: CscGraph,
    src_features: ArrayLike,
    weight: ArrayLike,
    *,
    dst_features: ArrayLike | None = None,
    edge_features: ArrayLike | None = None,
    activation: Activation | str = Activation.LEAKY_RELU,
    activation_alpha: float = 0.2,
    dropout_mask: ArrayLike | None = None,
    concat_heads: bool = True,
    return_attention_weights: bool = False,
    return_residual: bool = False,
    checkpoint_name: str = GAT_V2.name,
    implementation: Implementation | None = None,
) -> Any:
    """The attention of GATv2. It is `mha_gat_forward_jax` with another logit:

        logit = weight @ activation(src[u] + dst[i] + edge[e])

    `weight` is `[H, D]`, and `edge_features` are `[edges, H, D]`.

    >>> graph = ops.gnn.CscGraph.from_edges([2, 0, 1], [1, 1, 0], 3)
    >>> x = jnp.array([1.0, 2.0, 4.0]).reshape(3, 1, 1)
    >>> ops.gnn.mha_gat_v2_forward_jax(graph, x, jnp.array([[100.0]])).ravel().tolist()
    [2.0, 4.0, 0.0]
    """
    inputs = _nodes(graph, src_features, dst_features)
    x = inputs["src_features"]
    inputs["weight"] = _calls.features("weight", weight, "[H, D]", x.shape[1:])
    inputs |= _edge_features(graph, edge_features, x)
    options = Options(return_attention_weights, _activation(activation, activation_alpha))
    call = _bind(GAT_V2, inputs, dropout_mask, options)
    return _run(call, concat_heads, return_residual, checkpoint_name, implementation)


def mha_gat_v2_backward_jax(
    d_out: ArrayLike | AttentionOutput,
    out: ArrayLike | AttentionOutput,
    saved: Any,
    graph: CscGraph,
    src_features: ArrayLike,
    weight: ArrayLike,
    **options: Any,
) -> GatV2Gradients:
    """The gradients of `mha_gat_v2_forward_jax`, equal to `jax.vjp`'s. It takes its options.

    >>> graph = ops.gnn.CscGraph.from_edges([0, 1], [0, 0], 2)
    >>> inputs = graph, jnp.ones((2, 1, 1)), jnp.zeros((1, 1))
    >>> out, saved = ops.gnn.mha_gat_v2_forward_jax(*inputs, return_residual=True)
    >>> ops.gnn.mha_gat_v2_backward_jax(out, out, saved, *inputs).src_features.ravel().tolist()
    [0.5, 0.5]
    """
    given = options | {"graph": graph, "src_features": src_features, "weight": weight}
    return _calls.backward(mha_gat_v2_forward_jax, GatV2Gradients, (d_out, out, saved), given)


def mha_simple_forward_jax(
    graph: CscGraph,
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    edge_features: ArrayLike | None = None,
    score_weight: ArrayLike | None = None,
    score_bias: ArrayLike | None = None,
    scale: float | None = None,
    dropout_mask: ArrayLike | None = None,
    concat_heads: bool = True,
    return_attention_weights: bool = False,
    return_residual: bool = False,
    checkpoint_name: str = SIMPLE.name,
    implementation: Implementation | None = None,
) -> Any:
    """The attention of graph transformers. For each head, and the edges `e` from `u` into `i`:

        logit  = score_weight[e] * scale * query[i] @ (key[u] + edge[e]) + score_bias[e]
        out[i] = sum of softmax(logit) * dropout_mask[e] * (value[u] + edge[e])

    >>> graph = ops.gnn.CscGraph.from_edges([2, 0, 1], [1, 1, 0], 3)
    >>> x = jnp.array([1.0, 2.0, 4.0]).reshape(3, 1, 1)
    >>> ops.gnn.mha_simple_forward_jax(graph, 0 * x, x, x).ravel().tolist()
    [2.0, 2.5, 0.0]

    Args:
      query: `[destinations, H, D]`.
      key, value: `[sources, H, D]`. Without `edge_features`, `value` may have another width.
      edge_features: `[edges, H, D]`.
      score_weight, score_bias: `[edges, H]`. A bias of -inf hides its edge.
      scale: by default `D ** -0.5`.
      return_attention_weights: unlike GAT's, these are the weights before dropout.

    The other arguments, and the results, are those of `mha_gat_forward_jax`.
    """
    inputs = operands(graph)
    sizes = graph.num_dst_nodes, None, None
    query = inputs["query"] = _calls.features("query", query, "[destinations, H, D]", sizes)
    (_, heads, width), layout = query.shape, "[sources, H, D]"
    for name, x, size in (
        ("key", key, width),
        ("value", value, None if edge_features is None else width),
    ):
        inputs[name] = _calls.features(
            name, x, layout, (graph.num_src_nodes, heads, size), query.dtype
        )
    inputs |= _edge_features(graph, edge_features, query)
    for name, term in (("score_weight", score_weight), ("score_bias", score_bias)):
        if term is not None:
            inputs[name] = _calls.features(name, term, "[edges, H]", (graph.num_edges, heads))
    scale = max(width, 1) ** -0.5 if scale is None else check.number("scale", scale)
    call = _bind(SIMPLE, inputs, dropout_mask, Options(return_attention_weights, scale=scale))
    return _run(call, concat_heads, return_residual, checkpoint_name, implementation)


def mha_simple_backward_jax(
    d_out: ArrayLike | AttentionOutput,
    out: ArrayLike | AttentionOutput,
    saved: Any,
    graph: CscGraph,
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    **options: Any,
) -> SimpleGradients:
    """The gradients of `mha_simple_forward_jax`, equal to `jax.vjp`'s. It takes its options.

    >>> inputs = ops.gnn.CscGraph.from_edges([0, 1], [0, 0], 2), *[jnp.ones((2, 1, 1))] * 3
    >>> out, saved = ops.gnn.mha_simple_forward_jax(*inputs, return_residual=True)
    >>> ops.gnn.mha_simple_backward_jax(out, out, saved, *inputs).value.ravel().tolist()
    [0.5, 0.5]
    """
    given = options | {"graph": graph, "query": query, "key": key, "value": value}
    return _calls.backward(mha_simple_forward_jax, SimpleGradients, (d_out, out, saved), given)


def _nodes(graph: CscGraph, src: Any, dst: Any) -> dict[str, jax.Array]:
    arrays, sources, destinations = operands(graph), graph.num_src_nodes, graph.num_dst_nodes
    src = _calls.features("src_features", src, "[sources, H, D]", (sources, None, None))
    if dst is None:
        _calls.require_first_rows(src, destinations, "dst_features must be given")
        return arrays | {"src_features": src}
    sizes = destinations, *src.shape[1:]
    dst = _calls.features("dst_features", dst, "[destinations, H, D]", sizes, src.dtype)
    return arrays | {"src_features": src, "dst_features": dst}


def _edge_features(graph: CscGraph, x: Any, like: jax.Array) -> dict[str, jax.Array]:
    if x is None:
        return {}
    sizes = graph.num_edges, *like.shape[1:]
    return {
        "edge_features": _calls.features("edge_features", x, "[edges, H, D]", sizes, like.dtype)
    }


def _activation(name: Any, alpha: Any) -> plain.Activation:
    name = str(check.one_of("activation", name, list(map(str, Activation))))
    return plain.Activation(name, check.number("activation_alpha", alpha))


def _bind(op: Op, inputs: dict[str, jax.Array], dropout_mask: Any, options: Options) -> Bound:
    check.flag("return_attention_weights", options.returns_weights)
    if dropout_mask is not None:
        sizes = inputs["sources"].shape[0], inputs[next(iter(op.inputs))].shape[1]
        mask = _calls.features("dropout_mask", dropout_mask, "[edges, H]", sizes)
        inputs = inputs | {"dropout_mask": jax.lax.stop_gradient(mask)}
    return Bound(op, inputs, options)


def _run(
    call: Bound,
    concat_heads: Any,
    return_residual: Any,
    checkpoint_name: str,
    implementation: Implementation | None,
) -> Any:
    found = call.outputs(implementation, checkpoint_name)
    if not check.flag("concat_heads", concat_heads):
        found["out"] = found["out"].mean(1)
    out = AttentionOutput(**found) if call.options.returns_weights else found["out"]
    return _calls.with_residual(out, return_residual)
