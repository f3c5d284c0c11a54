"""A call of every op that has variants, and ways to make it without JAX."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cudnn_jax import ops, standalone
from tests.support import machine
from tests.support.graphs import EdgeList
from tests.support.own_kernels import assert_rounded


@dataclasses.dataclass(frozen=True)
class Case:
    """A tuple among the inputs is the shape of a random array."""

    op: str
    inputs: list[Any]
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    dtype: str = "bfloat16"

    def function(self, direction, suffix=""):
        *family, name = f"{self.op}_{direction}{suffix}".split(".")
        return getattr(getattr(ops, family[0]) if family else ops, name, None)

    @functools.cached_property
    def arguments(self):
        """In NumPy."""
        draw = np.random.default_rng(0)

        def made(x):
            if isinstance(x, tuple):
                return (draw.standard_normal(x) / 2).astype(jnp.dtype(self.dtype))
            return jax.device_get(x()) if callable(x) else x

        return list(map(made, self.inputs)), self.options


def is_array(x):
    return isinstance(x, np.ndarray | jax.Array)


def converted(convert, tree):
    return jax.tree.map(lambda x: convert(x) if is_array(x) else x, tree)


def jitted(function, *inputs, **options):
    """With its arrays traced, as they are in the variants."""
    leaves, structure = jax.tree.flatten((inputs, options))

    def run(arrays):
        inputs, options = structure.unflatten(arrays.get(i, x) for i, x in enumerate(leaves))
        return function(*inputs, **options)

    return jax.device_get(jax.jit(run)({i: x for i, x in enumerate(leaves) if is_array(x)}))


class Memory:
    """Pointers to CuPy's memory, or in emulation to the host's. New memory is all NaN."""

    def __init__(self):
        self.xp = np
        if machine.HAS_GPU:
            self.xp = pytest.importorskip("cupy")
        self.owners = {}

    def empty(self, t):
        size = int(np.prod(t.shape)) * np.dtype(t.dtype).itemsize
        owner = self.xp.full(size + 64, 255, np.uint8)
        address = owner.data.ptr if machine.HAS_GPU else owner.ctypes.data
        self.owners[address] = owner[:size], owner[size:]
        return standalone.Pointer(address, t.shape, t.dtype)

    def put(self, x):
        pointer = self.empty(x)
        self.write(pointer, x)
        return pointer

    def write(self, pointer, x):
        flat = np.frombuffer(np.asarray(x).tobytes(), np.uint8)
        self.owners[pointer.address][0][...] = self.xp.asarray(flat)

    def get(self, pointer):
        assert all((beyond == 255).all() for _, beyond in self.owners.values())
        contents = self.owners[pointer.address][0].tobytes()
        return np.frombuffer(contents, pointer.dtype).reshape(pointer.shape)

    def bind(self, function, *inputs, **options):
        """The call, which still takes its stream, and its results."""
        inputs, options = converted(self.put, (inputs, options))
        needs = standalone.query(function, *inputs, **options)
        results = jax.tree.map(self.empty, needs.results)
        workspace = self.empty(jax.ShapeDtypeStruct((needs.workspace_bytes,), np.uint8))
        return functools.partial(
            function, *inputs, **options, results=results, workspace=workspace
        ), results

    def run(self, function, *inputs, **options):
        launch, results = self.bind(function, *inputs, **options)
        launch(stream=0)
        return jax.tree.map(self.get, results)


def assert_equal(actual, expected, roundings=4):
    """To the bit, or where XLA and our compiler round or add differently, nearly."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (e.shape, e.dtype)
        is_real = jnp.issubdtype(e.dtype, jnp.floating)
        is_near = np.isfinite(e) if is_real else np.zeros(e.shape, bool)
        np.testing.assert_array_equal(
            *(x[~is_near].astype(float if is_real else x.dtype) for x in (a, e))
        )
        if is_near.any():
            assert_rounded(a[is_near], e[is_near], roundings)


def ints(x):
    return np.asarray(x, np.int32)


def graph():
    return EdgeList.random(9, 9, 150).graph


Q, KV, ROWS, IMAGES = (2, 40, 4, 32), (2, 40, 2, 32), (2, 24, 64), (2, 9, 9, 16)
GROUPS, EXPERTS, NODES, HEAD = ints([20, 0, 17]), (3, 32, 48), (9, 2, 8), (2, 8)
INDEXED, LATE = [(1, 8, 4, 32), (1, 40, 32), (1, 8, 4)], {"query_offset": 40, "scale": 0.1}
ATTENDED = [(1, 8, 4, 64), (1, 40, 64), ints(np.arange(96).reshape(1, 8, 12) * 7 % 40)]
WHOLE, SHORT = ([(1, 32, 4, 32), (1, keys, 1, 32), (1, keys, 1, 32)] for keys in (32, 8))
PAGES = {
    "page_table": ints([[3, 0], [1, 2]]),
    "key_value_seq_lengths": ints([100, 70]),
    "query_offsets": ints([0, 39, 40]),
}
DELTA = {"normalize_query_key": True, "gate_activation": "softplus", "beta_activation": "sigmoid"}
SEGMENTS = ints([[0] * 15 + [1] * 20 + [-1] * 5, [2] * 40])
STATE = np.linspace(-1, 1, 384).reshape(2, 3, 64).astype(jnp.bfloat16)
KEY = np.array([3, 2**32 - 5], np.uint32)


def _tilted(score, batch, head, i, j):
    return score + jnp.take(np.arange(4, dtype=np.float32), head) * (j - i) / 64


def _delta_rule(name, channels):
    shapes = [*[(2, 32)] * 3, (2, *channels), (2,)]
    chunks, step = ([(*tokens, *shape) for shape in shapes] for tokens in ((1, 70), (1,)))
    return [
        Case(name, chunks, DELTA),
        Case(f"{name}_summary", chunks[1:], DELTA),
        Case(f"{name}_update", [*step, (1, 2, 32, 32)], DELTA),
    ]


QUICK = [
    Case("sdpa", [Q, KV, KV], {"is_causal": True}),
    Case("conv", [IMAGES, (3, 3, 16, 32), (32,)], {"strides": 2, "activation": "silu"}),
    Case("group_norm", [ROWS, (64,), (64,)]),
    Case("gnn.mha_gat", [graph, NODES, HEAD, HEAD]),
]
CASES = [
    *QUICK,
    Case(
        "sdpa",
        [Q, KV, KV],
        {"query_seq_lengths": ints([7, 40]), "key_value_seq_lengths": ints([33, 0])},
    ),
    Case("sdpa", [Q, KV, KV], {"dropout_rate": 0.25, "dropout_key": KEY}),
    Case("sdpa", [Q, KV, KV, (1, 4, 40, 40)], {"local_window_size": (9, 0)}, "float32"),
    Case(
        "sdpa",
        [Q, KV, KV],
        {"query_segment_ids": SEGMENTS, "key_segment_ids": SEGMENTS, "is_causal": True},
    ),
    Case(
        "sdpa",
        [Q, KV, KV],
        {"query_segment_ids": SEGMENTS, "key_segment_ids": SEGMENTS, "max_segments": 3},
    ),
    Case(
        "sdpa",
        [Q, KV, KV],
        dict.fromkeys(("query_segment_ids", "key_segment_ids"), SEGMENTS.astype(np.int64)),
    ),
    Case("sdpa", [Q, KV, KV], {"score_mod": _tilted, "softcap": 5.0}),
    Case("flex_attention", [Q, KV, KV, ops.KeyIntervals(3, ints(np.arange(40)[:, None]))]),
    Case("block_sparse_attention", [*[(1, 128, 2, 32)] * 3, ints([[1, -1], [0, 1]])]),
    Case("paged_attention", [(40, 4, 64), (4, 64, 2, 2, 64)], PAGES),
    Case("kv_cache_update", [(40, 2, 64), (40, 2, 64), (4, 64, 2, 2, 64)], PAGES),
    Case("conv", [IMAGES, (3, 3, 16, 32)], {"implementation": "cudnn"}, "float32"),
    Case("conv_transpose", [(2, 8, 8, 16), (3, 3, 16, 32)], {"strides": 2}),
    Case("matmul", [(64, 32), (32, 48)]),
    Case("matmul", [(2, 64, 32), (32, 48), (48,)], {"activation": "gelu"}, "float16"),
    Case("matmul", [(64, 32), (32, 48)], {"quantize": jnp.float8_e4m3fn}),
    Case("matmul", [(64, 0), (0, 48), (48,)]),
    Case("gemm_glu", [(64, 32), (32, 48), (32, 48)]),
    Case("grouped_gemm", [(40, 32), EXPERTS, GROUPS]),
    Case("grouped_gemm_glu", [(40, 32), EXPERTS, EXPERTS, GROUPS]),
    *(Case(f"{kind}_norm", [ROWS, (64,), (64,)]) for kind in ("layer", "rms", "batch", "instance")),
    Case("layer_norm", [(0, 64), (64,), (64,)]),
    Case("rmsnorm_rht_amax", [(8, 64), (64,)]),
    *(Case(f"{kind}_pool", [IMAGES, 3], {"strides": 2}) for kind in ("max", "avg")),
    Case("linear_cross_entropy", [(40, 32), (32, 300), ints(np.arange(40) * 7), (300,)]),
    Case("linear_cross_entropy", [ROWS, (64, 48), ints(np.eye(2, 24))], {"reduction": "mean"}),
    Case("causal_conv1d", [(2, 20, 64), (4, 64), (64,)], {"activation": "silu"}),
    Case("causal_conv1d", [(2, 40, 64), (4, 64)], {"segment_ids": SEGMENTS}),
    Case(
        "causal_conv1d", [(2, 2, 64), (4, 64)], {"initial_state": STATE, "return_final_state": True}
    ),
    Case("causal_conv1d_update", [(2, 64), (2, 3, 64), (4, 64)]),
    *_delta_rule("kimi_delta_attention", (32,)),
    *_delta_rule("gated_delta_net", ()),
    Case(
        "gated_delta_net",
        [*[(2, 40, 2, 32)] * 3, (2, 40, 2), (2, 40, 2)],
        DELTA | {"segment_ids": SEGMENTS, "num_segments": 3, "return_final_state": True},
    ),
    Case("dsa.compressor", [(1, 20, 64), (1, 20, 64), (4, 64)]),
    Case("dsa.top_k", [(2, 3000)], {"k": 20}),
    Case("dsa.indexer", INDEXED, LATE),
    Case("dsa.indexer_top_k", INDEXED, LATE | {"k": 5}),
    Case("dsa.indexer_loss", INDEXED, LATE | {"target": np.ones((1, 8, 40), np.float32)}),
    Case("dsa.sparse_attention", ATTENDED),
    Case("dsa.sparse_attention_weights", ATTENDED, {"lse": np.zeros((1, 8, 4), np.float32)}),
    Case("nsa.compression_attention", SHORT, {"ratio": 4}),
    Case(
        "nsa.top_k_reduction",
        SHORT[:2],
        {"ratio": 4, "lse": np.zeros((1, 32, 4), np.float32), "k": 5, "block_size": 4},
    ),
    Case(
        "nsa.selection_attention",
        [*WHOLE, ints(np.arange(64).reshape(1, 32, 1, 2) % 3)],
        {"block_size": 16},
    ),
    Case("nsa.sliding_window_attention", WHOLE),
    Case("gnn.agg_simple", [graph, (9, 32)]),
    Case("gnn.agg_simple", [graph, (9, 32), (150, 5), (9, 3)], {"aggr": "max"}, "float32"),
    Case("gnn.agg_hg_basis_post", [graph, (9, 32), ints(np.arange(150) % 3), (3, 2)]),
    Case("gnn.mha_gat", [graph, NODES, HEAD, HEAD], {"return_attention_weights": True}),
    Case("gnn.mha_gat_v2", [graph, NODES, HEAD]),
    Case("gnn.mha_simple", [graph, *[NODES] * 3]),
]
