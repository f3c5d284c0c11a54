"""At ten times its usual size, an op takes the time and the memory that its formula says."""

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import pytest

import cudnn_jax
from benchmarks.harness import normal
from cudnn_jax import ops
from cudnn_jax._primitive.tuning import clock
from cudnn_jax._probes import PROBES
from cudnn_jax.ops import dsa, gnn, nsa

partial = functools.partial


class Call(NamedTuple):
    function: Any
    shapes: list[tuple[int, ...]]
    power: int = 1


def scattered(shape, limit):
    numbers = jax.lax.iota(jnp.uint32, functools.reduce(int.__mul__, shape)).reshape(shape)
    return (numbers * jnp.uint32(2654435761) % limit).astype(jnp.int32)


def given(function, **makers):
    """With further arguments that are made inside the program."""
    return lambda *inputs, **options: function(
        *inputs, **{name: make() for name, make in makers.items()}, **options
    )


def attention(n):
    q, k, short = (1, n, 16, 128), (1, n, 1, 128), (1, n // 16, 1, 128)
    lse = partial(jnp.full, q[:3], 8.0)
    pages = {
        "page_table": lambda: jnp.arange(n // 4).reshape(-1, 16),
        "key_value_seq_lengths": lambda: jnp.full(n // 64, 1024),
    }
    tokens, pool = (n // 64, 8, 128), (n // 4, 64, 8, 2, 128)
    pages["query_offsets"] = lambda: jnp.arange(n // 64 + 1)
    window = given(
        ops.flex_attention_forward_jax,
        intervals=lambda: ops.KeyIntervals(jnp.arange(n)[:, None] - 512, jnp.arange(n)[:, None]),
    )
    blocks = given(
        ops.block_sparse_attention_forward_jax,
        block_indices=partial(scattered, (n // 64, 8), n // 64),
    )
    selection = given(
        nsa.selection_attention_forward_jax,
        block_indices=partial(scattered, (1, n, 1, 16), n // 64),
    )
    picking = partial(
        given(nsa.top_k_reduction_forward_jax, lse=lse), ratio=16, k=16, block_size=64
    )
    return {
        "sdpa": Call(partial(ops.sdpa_forward_jax, is_causal=True), [q] * 3, 2),
        "flex_attention": Call(window, [q] * 3),
        "block_sparse_attention": Call(blocks, [q] * 3),
        "paged_attention": Call(given(ops.paged_attention_forward_jax, **pages), [tokens, pool]),
        "kv_cache_update": Call(
            given(ops.kv_cache_update_forward_jax, **pages), [tokens, tokens, pool]
        ),
        "compression_attention": Call(
            partial(nsa.compression_attention_forward_jax, ratio=16), [q, short, short], 2
        ),
        "top_k_reduction": Call(picking, [q, short], 2),
        "selection_attention": Call(partial(selection, block_size=64), [q, k, k]),
        "sliding_window_attention": Call(nsa.sliding_window_attention_forward_jax, [q, k, k]),
    }


def deepseek(n):
    indexed = [(1, n // 4, 16, 128), (1, n // 4, 128), (1, n // 4, 16)]
    attended = [(1, n // 4, 64, 512), (1, 8 * n, 512)]  # Beyond the L2 cache at either size.
    lists = partial(scattered, (1, n // 4, 512), 8 * n)
    listed = partial(scattered, (1, n // 4, 512), n // 4)
    loss = given(
        dsa.indexer_loss_forward_jax, target=partial(jnp.ones, (1, n // 4, 512)), indices=listed
    )
    weights = given(
        dsa.sparse_attention_weights_forward_jax,
        indices=lists,
        lse=partial(jnp.full, (1, n // 4, 64), 8.0),
    )
    return {
        "compressor": Call(dsa.compressor_forward_jax, [(4, n, 1024), (4, n, 1024), (4, 1024)]),
        "top_k": Call(partial(dsa.top_k_forward_jax, k=512), [(1024, n)]),
        "indexer": Call(given(dsa.indexer_forward_jax, indices=listed), indexed),
        "indexer_top_k": Call(partial(dsa.indexer_top_k_forward_jax, k=512), indexed, 2),
        "indexer_loss": Call(loss, indexed),
        "sparse_attention": Call(given(dsa.sparse_attention_forward_jax, indices=lists), attended),
        "sparse_attention_weights": Call(weights, attended),
    }


def graphs(n):
    nodes, edges = 8 * n, 64 * n

    def on_a_graph(function, *shapes, **options):
        def call(*inputs, **more):
            graph = gnn.CscGraph.from_edges(
                scattered((edges,), nodes), jnp.arange(edges) // 8, nodes
            )
            return function(graph, *inputs, **options, **more)

        return Call(call, list(shapes))

    basis = given(gnn.agg_hg_basis_post_forward_jax, edge_types=lambda: jnp.arange(edges) % 4)
    heads, head = (nodes, 8, 32), (8, 32)
    return {
        "agg_simple": on_a_graph(gnn.agg_simple_forward_jax, (nodes, 256)),
        "agg_hg_basis_post": on_a_graph(basis, (nodes, 128), num_edge_types=4),
        "mha_gat": on_a_graph(gnn.mha_gat_forward_jax, heads, head, head),
        "mha_gat_v2": on_a_graph(gnn.mha_gat_v2_forward_jax, heads, head),
        "mha_simple": on_a_graph(gnn.mha_simple_forward_jax, heads, heads, heads),
    }


def dense(n):
    """The calls of the doctor's probes, on other shapes."""
    rows, images, square, experts = (n, 4096), (n // 128, 56, 56, 128), (4096, 1024), (8, 4096, 512)
    shapes = {
        **dict.fromkeys(("conv", "conv_transpose"), (images, (3, 3, 128, 32))),
        **dict.fromkeys(("layer_norm", "rms_norm", "rmsnorm_rht_amax"), (rows, (4096,))),
        **dict.fromkeys(("batch_norm", "instance_norm", "group_norm"), (images, (128,))),
        **dict.fromkeys(("max_pool", "avg_pool"), (images,)),
        "matmul": [rows, square],
        "gemm_glu": [rows, square, square],
        "causal_conv1d": [(1, *rows), (4, 4096)],
        "causal_conv1d_update": [rows, (n, 3, 4096), (4, 4096)],
    }
    for name, gate in (("kimi_delta_attention", (16, 128)), ("gated_delta_net", (16,))):
        token = [*[(16, 128)] * 3, gate, (16,)]
        shapes[name] = [(1, n, *shape) for shape in token]
        shapes[f"{name}_summary"] = shapes[name][1:]
        shapes[f"{name}_update"] = [(n // 128, *shape) for shape in (*token, (16, 128, 128))]
    sizes = partial(jnp.full, 8, n // 8)
    loss = given(ops.linear_cross_entropy_forward_jax, labels=partial(scattered, (n,), 16384))
    return {name: Call(PROBES[name].call, list(each)) for name, each in shapes.items()} | {
        "grouped_gemm": Call(
            given(ops.grouped_gemm_forward_jax, group_sizes=sizes), [rows, experts]
        ),
        "grouped_gemm_glu": Call(
            given(ops.grouped_gemm_glu_forward_jax, group_sizes=sizes), [rows, experts, experts]
        ),
        "linear_cross_entropy": Call(loss, [(n, 1024), (1024, 16384)]),
    }


USUAL, LARGE = ({**attention(n), **deepseek(n), **graphs(n), **dense(n)} for n in (8192, 81920))


def traced(name, call):
    def run(*inputs):
        function = partial(call.function, implementation=None if name == "sdpa" else kernel)
        if not PROBES[name].has_backward:
            return function(*inputs)
        out, pull_back = jax.vjp(function, *inputs)
        return out, pull_back(out)

    kernel = PROBES[name].kernel
    return jax.jit(run).trace(*(jax.ShapeDtypeStruct(s, jnp.bfloat16) for s in call.shapes))


@pytest.fixture(scope="module")
def programs(request):
    def compiled(name, calls):
        with cudnn_jax.config(fallback="error"):
            return traced(name, calls[name]).lower().compile()

    tests = (item for item in request.session.items if "programs" in item.fixturenames)
    names = [item.callspec.params["name"] for item in tests]
    with ThreadPoolExecutor() as pool:
        return {n: [pool.submit(compiled, n, calls) for calls in (USUAL, LARGE)] for n in names}


def test_every_op_is_listed():
    assert PROBES.keys() - USUAL.keys() == {"context_parallel_sdpa"}  # It is made of sdpa calls.


@pytest.mark.stress
@pytest.mark.parametrize("name", USUAL)
def test_time_and_memory(programs, name):
    seconds, memory = [], []
    for future, calls in zip(programs[name], (USUAL, LARGE), strict=True):
        inputs = [normal(seed, shape) for seed, shape in enumerate(calls[name].shapes)]
        run, needs = partial(future.result(), *inputs), future.result().memory_analysis()
        seconds.append(clock.time_in_turn({name: run}, 3, 0.01)[name])
        memory.append(needs.temp_size_in_bytes + needs.output_size_in_bytes)
    print(f"{name}: {seconds[1] / seconds[0]:.1f} x time, {memory[1] / memory[0]:.1f} x memory")
    # The usual size gains from the L2 cache, and from a clock that has not yet dropped.
    assert seconds[1] < 1.5 * 10 ** USUAL[name].power * seconds[0]
    assert memory[1] < 11 * memory[0] + 2**28
