"""The steps together."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import cudnn_jax
from cudnn_jax.ops import dsa, nsa
from tests.support import machine
from tests.support.compare import assert_same
from tests.support.nsa import make_inputs
from tests.support.own_kernels import with_gradients
from tests.support.sequences import segment_ids, sequences
from tests.support.transforms import emulated_devices, make_mesh

pytestmark = pytest.mark.usefixtures("kernels")
RATIO = 2


def compress(x, segment_ids=None, **_):
    def one_head(x):
        bias = jnp.zeros((RATIO, x.shape[2]))
        return dsa.compressor_forward_jax(x, x, bias, segment_ids=segment_ids, implementation="xla")

    return jax.vmap(one_head, 2, 2)(x)


def block(inputs, implementation="triton", **placing):
    query, key, value = inputs["query"], inputs["key"], inputs["value"]
    shared = placing | {"implementation": implementation}
    short = compress(key, **placing), compress(value, **placing)
    coarse, lse = nsa.compression_attention_forward_jax(
        query, *short, ratio=RATIO, return_residual=True, **shared
    )
    blocks = nsa.top_k_reduction_forward_jax(
        query, short[0], lse, 3, block_size=2, last_blocks=0, ratio=RATIO, **shared
    )
    fine = nsa.selection_attention_forward_jax(query, key, value, blocks, block_size=2, **shared)
    near = nsa.sliding_window_attention_forward_jax(
        query, key, value, local_window_size=2, **shared
    )
    return coarse + fine + near


def part(inputs, tokens):
    return {name: x[:, tokens] for name, x in inputs.items()}


def test_packed_sequences_are_as_they_are_alone():
    ids, inputs = (
        segment_ids([(1, 9), (-1, 2), (2, 1), (1, 10)]),
        make_inputs(1, 22, 22, 2, 1, 8, 8),
    )
    spoilt = {name: x.at[:, 9:11].set(jnp.nan) for name, x in inputs.items()}
    out, gradients = with_gradients(functools.partial(block, segment_ids=ids), spoilt)
    assert not any(x[:, 9:11].any() for x in (out, *gradients.values()))
    assert all(jnp.isfinite(x).all() for x in gradients.values())
    for _, first, length in sequences(ids):
        own = slice(first, first + length)
        assert_same(out[:, own], block(part(inputs, own), "xla"))


def test_decoding_gives_what_prefilling_does_so_no_query_sees_its_future():
    inputs = make_inputs(1, 12, 12, 2, 1, 8, 8)
    whole, step = block(inputs), jax.jit(block)
    for t in (0, 6, 9):
        cache = {name: x.at[:, t + 1 :].set(50) for name, x in inputs.items()}
        cache["query"] = inputs["query"][:, t : t + 1]
        assert_same(step(cache, query_offset=t), whole[:, t : t + 1])


def test_strict_promotion_with_64_bits():
    inputs = make_inputs(1, 6, 6, 2, 1, 8, 8)
    with jax.enable_x64(), jax.numpy_dtype_promotion("strict"):
        strict = jax.jit(functools.partial(block, implementation="xla"))(inputs)
    assert_same(strict, block(inputs, "xla"))


MESHES = [
    (P(None, "x", "y"), 1, AxisType.Explicit),
    (P("x", None, "y"), 2, AxisType.Explicit),
    (P("x", None, "y"), 2, AxisType.Auto),
    (P(None, "x", "y"), 1, AxisType.Auto),
]


@pytest.mark.filterwarnings("ignore:(sdpa|top_k_reduction) cannot split query")
@pytest.mark.parametrize(("spec", "key_heads", "axis_type"), machine.sampled(MESHES, 2), ids=str)
@pytest.mark.parametrize("is_packed", machine.sampled([True, False], 2))
def test_on_emulated_devices(spec, key_heads, axis_type, is_packed):
    placing = {"segment_ids": segment_ids([(0, 8)], [(0, 1), (1, 7)])} if is_packed else {}
    run = functools.partial(with_gradients, functools.partial(block, **placing))
    with emulated_devices() as devices:
        inputs = make_inputs(2, 8, 8, 2 * key_heads, key_heads, 8, 8)
        expected = run(inputs)
        with jax.set_mesh(make_mesh(devices, (2, 2), axis_type)):
            of_keys = spec if key_heads > 1 else P()
            placed = jax.device_put(inputs, {"query": spec, "key": of_keys, "value": of_keys})
            assert_same(jax.jit(run)(placed), expected)
            shards = {c.op: c.operands.get("query") for c in cudnn_jax.explain(run, placed)}
    whole = inputs["query"].size
    assert shards["selection_attention_backward"].size == whole // 4
    assert shards["top_k_reduction_forward"].size == whole // (2 * key_heads)
