"""Each method against one device: on 8 emulated ones, and with real kernels as 8 lanes of vmap."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import cudnn_jax
from cudnn_jax import ops
from tests.support import machine
from tests.support.attention import Case, cotangents_for, ours
from tests.support.compare import assert_same
from tests.support.transforms import collectives, emulated_devices, make_mesh

METHODS = ["ring", "all_gather", "all_to_all"]
every_method = pytest.mark.parametrize("method", METHODS)
small = functools.partial(Case, heads=8, head_dim=16, queries=64, keys=64)
DOCUMENTS = ((0, 30), (1, 3), (2, 25)), ((5, 64),)
CASES = [
    small(keys=128),
    small(is_causal=True, key_heads=2, through_lse=True, softcap=3.0),
    small(is_causal=True, key_heads=4, segments=DOCUMENTS, max_segments=3),
    small(segments=DOCUMENTS, max_segments=3),
]


def parallel(case, method, arrays, implementation="cudnn"):
    """As `ours`. `arrays` has the inputs, the segment ids and the cotangents."""
    ids = {"query_segment_ids": arrays.get("ids"), "key_segment_ids": None}
    options = case.options() | ids | {"method": method, "implementation": implementation}

    def attend(inputs):
        out, lse = ops.context_parallel_sdpa_forward_jax(
            **inputs, **options, axis_name="y", return_residual=True
        )
        return (out, lse) if case.through_lse else out, (out, lse)

    _, pull_back, (out, lse) = jax.vjp(
        attend, {n: arrays[n] for n in ("query", "key", "value")}, has_aux=True
    )
    cotangents = (arrays["d_out"], arrays["d_lse"]) if case.through_lse else arrays["d_out"]
    return {"out": out, "lse": lse, **pull_back(cotangents)[0]}


def arrays_of(case):
    inputs = case.inputs()
    ids = {"ids": case.options()["query_segment_ids"]} if case.segments else {}
    return inputs | ids | dict(zip(("d_out", "d_lse"), cotangents_for(inputs, True), strict=True))


def assert_equals_one_device(case, results):
    inputs = case.inputs()
    run = functools.partial(
        ours, options=case.options(), through_lse=case.through_lse, implementation="xla"
    )
    expected = jax.jit(lambda x: run(x, cotangents=cotangents_for(x, True)))(inputs)
    assert_same(*(x | {"lse": np.exp(x["lse"])} for x in jax.device_get((results, expected))))


def on_shards(function, devices, shape=(1, 8)):
    mesh = make_mesh(devices, shape, AxisType.Auto)
    return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=P("x", "y"), out_specs=P("x", "y")))


@every_method
@pytest.mark.parametrize("case", machine.sampled(CASES, 4), ids=str)
def test_on_8_emulated_devices(case, method):
    with emulated_devices() as devices:
        run = on_shards(functools.partial(parallel, case, method), devices)
        assert_equals_one_device(case, run(arrays_of(case)))


@pytest.mark.gpu
@every_method
@pytest.mark.parametrize(
    "case",
    [*CASES, small(queries=2048, keys=2048, is_causal=True, segments=(((0, 700), (1, 1300)),) * 2)],
    ids=str,
)
def test_as_8_lanes_on_one_gpu(case, method):
    lanes = jax.tree.map(lambda x: x.reshape(len(x), 8, -1, *x.shape[2:]), arrays_of(case))
    run = jax.vmap(functools.partial(parallel, case, method), 1, 1, axis_name="y")
    assert_equals_one_device(
        case, jax.tree.map(lambda x: jax.lax.collapse(x, 1, 3), jax.jit(run)(lanes))
    )


@pytest.mark.parametrize(
    ("method", "case", "count"),
    machine.sampled(
        [
            ("ring", small(queries=60, keys=60, is_causal=True), 3),
            ("ring", small(is_causal=True), 1),
            ("ring", small(is_causal=True, segments=(((0, 20), (1, 9), (0, 35)),) * 2), 2),
            (
                "all_gather",
                small(is_causal=True, window=(20, 0), segments=DOCUMENTS, max_segments=3),
                4,
            ),
            ("all_to_all", small(heads=12, key_heads=3, window=(9, 5)), 2),
        ],
        3,
    ),
    ids=str,
)
def test_other_emulated_meshes_and_options(method, case, count):
    with emulated_devices() as devices:
        run = on_shards(functools.partial(parallel, case, method), devices, (2, count))
        assert_equals_one_device(case, run(arrays_of(case)))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize(
    ("method", "implementation"), machine.sampled([("all_gather", "xla"), ("ring", "cudnn")], 2)
)
def test_whole_arrays_on_a_mesh(axis_type, method, implementation):
    with emulated_devices() as devices:
        case, arrays = CASES[2], arrays_of(CASES[2])
        run = functools.partial(parallel, case, method, implementation=implementation)
        with jax.set_mesh(make_mesh(devices, (2, 4), axis_type)):
            placed = jax.device_put(arrays, P("x", "y"))
            results = jax.jit(run)(placed)
            if method == "ring":
                assert collectives(run, placed) == {"collective-permute"}
                assert {c.operands["query"].shape[0] for c in cudnn_jax.explain(run, placed)} == {1}
        assert results["out"].sharding.is_equivalent_to(placed["query"].sharding, 4)
        assert_equals_one_device(case, results)


@every_method
def test_backward_function_on_emulated_devices(method):
    case = CASES[1]
    options = case.options() | {"axis_name": "y", "method": method, "implementation": "cudnn"}

    def run(arrays):
        inputs = {name: arrays[name] for name in ("query", "key", "value")}
        out, lse = ops.context_parallel_sdpa_forward_jax(**inputs, **options, return_residual=True)
        gradients = ops.context_parallel_sdpa_backward_jax(
            arrays["d_out"], out, lse, **inputs, d_saved=arrays["d_lse"], **options
        )
        return {"out": out, "lse": lse} | {name: getattr(gradients, name) for name in inputs}

    with emulated_devices() as devices:
        assert_equals_one_device(case, on_shards(run, devices, (1, 2))(arrays_of(case)))


def test_emulated_ring_holds_only_shards_and_shares_a_causal_mask_evenly():
    case = small(batch=1, queries=256, keys=256, is_causal=True)
    with emulated_devices() as devices:
        run, arrays = on_shards(functools.partial(parallel, case, "ring"), devices), arrays_of(case)
        choices = cudnn_jax.explain(run, arrays)
    # Every device runs one causal call on its shard, and otherwise whole blocks of half a shard.
    blocks = {
        (c.operands["key"].shape[1], "right_bound" in c.steps[0].nodes[0].attributes)
        for c in choices
    }
    assert blocks == {(32, True), (16, False)}
    # Nothing that is kept for the backward pass or made in it is larger than a shard of the query.
    with emulated_devices():
        program = str(jax.make_jaxpr(run)(arrays))
    shapes = re.findall(r"(?:bf16|f32)\[([\d,]+)\]\{V", program)
    assert max(math.prod(map(int, dims.split(","))) for dims in shapes) == arrays["query"].size / 8
    assert "cond[" not in program


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"method": "tree"}, ValueError, "method must be one of"),
        ({"axis_name": "z"}, ValueError, "axis_name must name an axis"),
        ({"local_window_size": 4}, ValueError, "local_window_size must come with"),
        ({"method": "all_to_all"}, ValueError, "query must have heads that 4 devices can share"),
        ({"is_causal": True}, ValueError, "query must have an even length"),
        (
            {
                "is_causal": True,
                "key": np.ones((1, 8, 2, 8), "f"),
                "value": np.ones((1, 8, 2, 8), "f"),
            },
            ValueError,
            "key must have the length",
        ),
        ({"query": np.ones((1, 6, 2, 8), "f")}, ValueError, "query must have a length that 4"),
        (
            {
                "is_causal": True,
                "query_segment_ids": np.zeros(12, int),
                "key_segment_ids": np.ones(12, int),
            },
            ValueError,
            "key_segment_ids must be left out",
        ),
        ({"softcap": -1.0}, ValueError, "softcap must be positive"),
    ],
)
def test_wrong_argument_on_a_mesh_is_named(changes, error, words):
    given = dict.fromkeys(("query", "key", "value"), np.ones((1, 12, 2, 8), "f")) | {
        "axis_name": "y"
    }
    mesh = make_mesh(jax.devices("cpu"), (1, 4), AxisType.Auto)
    with jax.set_mesh(mesh), pytest.raises(error, match=f"^{words}"):
        ops.context_parallel_sdpa_forward_jax(**given | changes)


@pytest.mark.parametrize("shapes", [[(0, 8, 2, 8)] * 2, [(1, 8, 2, 8), (1, 0, 2, 8)]], ids=str)
def test_emulated_ring_on_empty_arrays(shapes):
    query, key = (jnp.ones(shape) for shape in shapes)
    with emulated_devices() as devices, jax.set_mesh(make_mesh(devices, (1, 2), AxisType.Auto)):
        attend = functools.partial(
            ops.context_parallel_sdpa_forward_jax, axis_name="y", method="ring"
        )
        out, pull_back = jax.vjp(attend, query, key, key)
        assert out.shape == query.shape and not any(x.any() for x in (out, *pull_back(out + 1)))


def test_vmap_over_another_explicit_axis_of_the_mesh():
    with emulated_devices() as devices:
        inputs = [x[:, None] for x in small(queries=8, keys=8).inputs().values()]
        expected = jax.vmap(ops.sdpa_forward_jax)(*inputs)
        attend = functools.partial(ops.context_parallel_sdpa_forward_jax, axis_name="y")
        with jax.set_mesh(make_mesh(devices, (2, 2), AxisType.Explicit)):
            assert_same(jax.vmap(attend)(*jax.device_put(inputs, P("x", None, "y"))), expected)
