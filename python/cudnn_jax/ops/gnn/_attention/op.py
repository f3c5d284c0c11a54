"""The formulas of the three attentions, and their declarations."""

from typing import Any, NamedTuple

import jax

from cudnn_jax._primitive.declaration import Arrays, Op
from cudnn_jax._primitive.precision import wide, wide_dtype
from cudnn_jax.ops._arrays import keep
from cudnn_jax.ops.gnn._attention import gat
from cudnn_jax.ops.gnn._edges.lists import DIMS
from cudnn_jax.ops.gnn._edges.passes import Formula, passes
from cudnn_jax.ops.gnn._edges.plain import Activation, Edges


class Options(NamedTuple):
    returns_weights: bool
    activation: Activation = Activation("linear", 0.0)
    scale: float = 1.0


def _gat(edges: Edges, arrays: Arrays, options: Options) -> Arrays:
    arrays = _with_destinations(edges, arrays)

    def scores(side: str, is_used: jax.Array) -> jax.Array:
        x = wide(keep(is_used, arrays[f"{side}_features"]))
        return (x * arrays[f"{side}_weight"].astype(x.dtype)[None]).sum(2)

    z = edges.spread(scores("src", edges.sources.degrees > 0), edges.sources)
    z += edges.spread(scores("dst", edges.destinations.degrees > 0), edges.destinations)
    if "edge_features" in arrays:
        z += edges.by_position(scores("edge", edges.by_row(edges.is_real)))
    return _mix_sources(edges, arrays, options, options.activation(z))


def _gat_v2(edges: Edges, arrays: Arrays, options: Options) -> Arrays:
    arrays = _with_destinations(edges, arrays)
    names = {"sources": "src_features", "destinations": "dst_features", "rows": "edge_features"}
    terms = {ends: arrays[name] for ends, name in names.items() if name in arrays}
    vector = arrays["weight"].astype(wide_dtype(terms["sources"]))
    logits = edges.additive(terms, vector, options.activation)
    return _mix_sources(edges, arrays, options, logits)


def _with_destinations(edges: Edges, arrays: Arrays) -> Arrays:
    return {"dst_features": arrays["src_features"][: edges.destinations.size]} | arrays


def _mix_sources(edges: Edges, arrays: Arrays, options: Options, logits: jax.Array) -> Arrays:
    weights, x = _dropped(edges, arrays, edges.softmax(logits)), arrays["src_features"]
    return _results(edges, options, edges.mix(x, edges.sources, weights, x.dtype), weights)


def _simple(edges: Edges, arrays: Arrays, options: Options) -> Arrays:
    query, value, features = arrays["query"], arrays["value"], arrays.get("edge_features")
    logits = edges.dots(query, arrays["key"], edges.sources)
    if features is not None:
        logits += edges.dots(query, features, edges.rows)
    logits *= options.scale
    if "score_weight" in arrays:
        logits *= edges.by_position(arrays["score_weight"]).astype(logits.dtype)
    if "score_bias" in arrays:
        logits += edges.by_position(arrays["score_bias"]).astype(logits.dtype)
    weights = edges.softmax(logits)
    kept = _dropped(edges, arrays, weights)
    out = edges.mix(value, edges.sources, kept, value.dtype if features is None else kept.dtype)
    if features is not None:
        out += edges.mix(features, edges.rows, kept, kept.dtype)
    return _results(edges, options, out.astype(value.dtype), weights)


def _dropped(edges: Edges, arrays: Arrays, weights: jax.Array) -> jax.Array:
    if "dropout_mask" not in arrays:
        return weights
    return weights * edges.by_position(arrays["dropout_mask"]).astype(weights.dtype)


def _results(edges: Edges, options: Options, out: jax.Array, weights: jax.Array) -> Arrays:
    if not options.returns_weights:
        return {"out": out}
    return {"out": out, "attention_weights": edges.by_row(keep(edges.is_real, weights))}


def _declare(name: str, formula: Formula, fused: Any = None, **inputs: str) -> Op:
    return Op(
        name=name,
        inputs=inputs | {"dropout_mask": "e h"} | DIMS,
        outputs={"out": "n h v", "attention_weights": "e h"},
        parallel=("h",),
        **passes(formula, fused),
    )


_FEATURES = {"src_features": "s h v", "dst_features": "n h v", "edge_features": "e h c"}
GAT = _declare(
    "mha_gat", _gat, gat, **_FEATURES, src_weight="h v", dst_weight="h v", edge_weight="h c"
)
GAT_V2 = _declare("mha_gat_v2", _gat_v2, **_FEATURES, weight="h v")
SIMPLE = _declare(
    "mha_simple",
    _simple,
    query="n h d",
    key="s h d",
    value="s h v",
    edge_features="e h d",
    score_weight="e h",
    score_bias="e h",
)
