"""A small call of every op."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from cudnn_jax import ops


class Probe(NamedTuple):
    call: Callable[..., jax.Array]
    """Takes the inputs, and `implementation=`."""
    shapes: Sequence[tuple[int, ...]]
    has_backward: bool = True
    kernel: str = "cudnn"


def _on_a_mesh_of_one(*inputs: Any, **options: Any) -> jax.Array:
    mesh = jax.sharding.Mesh(jax.local_devices()[:1], ("context",))
    attend = functools.partial(
        ops.context_parallel_sdpa_forward_jax, axis_name="context", is_causal=True, **options
    )
    spec = jax.sharding.PartitionSpec(None, "context")
    return jax.shard_map(attend, mesh=mesh, in_specs=spec, out_specs=spec)(*inputs)


_PAGES: dict[str, Any] = {
    "page_table": np.array([[3, 0], [1, 2]]),
    "key_value_seq_lengths": np.array([100, 70]),
    "query_offsets": np.array([0, 39, 40]),
}


def _update(*inputs: Any, **options: Any) -> jax.Array:
    key, value, pool = inputs
    return ops.kv_cache_update_forward_jax(key, value, pool, **_PAGES, **options).key_pool


def _out(function: Callable[..., Any], field: str = "out") -> Callable[..., jax.Array]:
    return lambda *inputs, **options: getattr(function(*inputs, **options), field)


def _delta_rule_probes(name: str, channels: tuple[int, ...]) -> dict[str, Probe]:
    def bound(kind: str) -> Callable[..., Any]:
        function = getattr(ops, f"{name}{kind}_forward_jax")
        activations = {"gate_activation": "softplus", "beta_activation": "sigmoid"}
        return functools.partial(function, normalize_query_key=True, **activations)

    shapes = [*[(2, 32)] * 3, (2, *channels), (2,)]
    chunks, step = ([(*tokens, *shape) for shape in shapes] for tokens in ((1, 70), (1,)))
    summary, update = _out(bound("_summary"), "final_state"), _out(bound("_update"))
    return {
        name: Probe(bound(""), chunks, kernel="triton"),
        f"{name}_summary": Probe(summary, chunks[1:], False, "triton"),
        f"{name}_update": Probe(update, [*step, (1, 2, 32, 32)], False, "triton"),
    }


def _own(function: Any, shapes: Any, has_backward: bool = True, **options: Any) -> Probe:
    return Probe(functools.partial(function, **options), shapes, has_backward, "triton")


def _dsa_probes() -> dict[str, Probe]:
    dsa, lists = ops.dsa, np.arange(8 * 12).reshape(1, 8, 12) * 7 % 40
    indexed, attended = [(1, 8, 4, 32), (1, 40, 32), (1, 8, 4)], [(1, 8, 4, 128), (1, 40, 128)]
    late: Any = {"query_offset": 40, "scale": 0.1}

    lse, target = np.zeros((1, 8, 4), np.float32), np.ones((1, 8, 40), np.float32)
    return {
        "compressor": _own(dsa.compressor_forward_jax, [(1, 20, 64), (1, 20, 64), (4, 64)]),
        "top_k": _own(dsa.top_k_forward_jax, [(2, 3000)], False, k=20),
        "indexer": _own(dsa.indexer_forward_jax, indexed, **late),
        "indexer_top_k": _own(dsa.indexer_top_k_forward_jax, indexed, False, k=5, **late),
        "indexer_loss": _own(dsa.indexer_loss_forward_jax, indexed, target=target, **late),
        "sparse_attention": _own(dsa.sparse_attention_forward_jax, attended, indices=lists),
        "sparse_attention_weights": _own(
            dsa.sparse_attention_weights_forward_jax, attended, False, indices=lists, lse=lse
        ),
    }


def _nsa_probes() -> dict[str, Probe]:
    nsa, blocks = ops.nsa, np.arange(32 * 2).reshape(1, 32, 1, 2) % 3
    whole, short = ([(1, 32, 4, 64), (1, keys, 1, 64), (1, keys, 1, 64)] for keys in (32, 8))
    picking: Any = {"lse": np.zeros((1, 32, 4), np.float32), "k": 5, "block_size": 4}
    compress = functools.partial(nsa.compression_attention_forward_jax, ratio=4)
    return {
        "compression_attention": Probe(compress, short),
        "top_k_reduction": _own(
            nsa.top_k_reduction_forward_jax, short[:2], False, ratio=4, **picking
        ),
        "selection_attention": _own(
            nsa.selection_attention_forward_jax, whole, block_indices=blocks, block_size=16
        ),
        "sliding_window_attention": Probe(nsa.sliding_window_attention_forward_jax, whole),
    }


def _gnn_probes() -> dict[str, Probe]:
    def on_a_graph(function: Any, shapes: Any, **options: Any) -> Probe:
        def call(*inputs: Any, **more: Any) -> jax.Array:
            graph = ops.gnn.CscGraph.from_edges(edges % 7, edges % 5, 8)
            return function(graph, *inputs, **options, **more)

        return _own(call, shapes)

    gnn, edges, nodes, head = ops.gnn, np.arange(30), (8, 2, 16), (2, 16)
    return {
        "agg_simple": on_a_graph(gnn.agg_simple_forward_jax, [(8, 32)]),
        "agg_hg_basis_post": on_a_graph(
            gnn.agg_hg_basis_post_forward_jax, [(8, 32)], edge_types=edges % 2, num_edge_types=2
        ),
        "mha_gat": on_a_graph(gnn.mha_gat_forward_jax, [nodes, head, head]),
        "mha_gat_v2": on_a_graph(gnn.mha_gat_v2_forward_jax, [nodes, head]),
        "mha_simple": on_a_graph(gnn.mha_simple_forward_jax, [nodes] * 3),
    }


PROBES = {
    "sdpa": Probe(
        functools.partial(ops.sdpa_forward_jax, is_causal=True),
        [(2, 256, 4, 64), (2, 256, 2, 64), (2, 256, 2, 64)],
    ),
    "flex_attention": _own(
        ops.flex_attention_forward_jax,
        [(1, 160, 2, 64)] * 3,
        intervals=ops.KeyIntervals(3, np.arange(160)[:, None]),
    ),
    "block_sparse_attention": _own(
        ops.block_sparse_attention_forward_jax,
        [(1, 128, 2, 64)] * 3,
        block_indices=np.array([[1, -1], [0, 1]]),
    ),
    "context_parallel_sdpa": Probe(_on_a_mesh_of_one, [(1, 128, 2, 64)] * 3),
    "paged_attention": Probe(
        functools.partial(ops.paged_attention_forward_jax, **_PAGES),
        [(40, 4, 64), (4, 64, 2, 2, 64)],
        has_backward=False,
    ),
    "kv_cache_update": Probe(
        _update, [(40, 2, 64), (40, 2, 64), (4, 64, 2, 2, 64)], has_backward=False, kernel="triton"
    ),
    "conv": Probe(
        functools.partial(ops.conv_forward_jax, strides=2, activation="silu"),
        [(2, 16, 16, 16), (3, 3, 16, 32), (32,)],
    ),
    "conv_transpose": Probe(
        functools.partial(ops.conv_transpose_forward_jax, strides=2),
        [(2, 8, 8, 16), (3, 3, 16, 32)],
    ),
    "matmul": Probe(
        functools.partial(ops.matmul_forward_jax, activation="gelu"), [(64, 32), (32, 48), (48,)]
    ),
    "gemm_glu": Probe(ops.gemm_glu_forward_jax, [(64, 32), (32, 48), (32, 48)]),
    "grouped_gemm": _own(
        ops.grouped_gemm_forward_jax, [(160, 32), (3, 32, 48)], group_sizes=np.array([100, 0, 50])
    ),
    "grouped_gemm_glu": _own(
        ops.grouped_gemm_glu_forward_jax,
        [(160, 32), (3, 32, 48), (3, 32, 48)],
        group_sizes=np.array([100, 0, 50]),
    ),
    **{
        f"{kind}_norm": Probe(
            getattr(ops, f"{kind}_norm_forward_jax"), [(2, 24, 64), (64,), (64,)], kernel="triton"
        )
        for kind in ("layer", "rms", "batch", "instance", "group")
    },
    "rmsnorm_rht_amax": Probe(
        _out(ops.rmsnorm_rht_amax_forward_jax), [(8, 64), (64,)], kernel="triton"
    ),
    **{
        f"{kind}_pool": _own(
            getattr(ops, f"{kind}_pool_forward_jax"), [(2, 9, 9, 16)], window=3, strides=2
        )
        for kind in ("max", "avg")
    },
    "linear_cross_entropy": _own(
        ops.linear_cross_entropy_forward_jax, [(40, 64), (64, 300)], labels=np.arange(40) * 7
    ),
    "causal_conv1d": _own(
        ops.causal_conv1d_forward_jax, [(2, 20, 64), (4, 64), (64,)], activation="silu"
    ),
    "causal_conv1d_update": Probe(
        _out(ops.causal_conv1d_update_forward_jax),
        [(2, 64), (2, 3, 64), (4, 64)],
        has_backward=False,
        kernel="triton",
    ),
    **_delta_rule_probes("kimi_delta_attention", (32,)),
    **_delta_rule_probes("gated_delta_net", ()),
    **_dsa_probes(),
    **_nsa_probes(),
    **_gnn_probes(),
}
