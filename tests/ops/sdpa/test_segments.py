"""Packed sequences. test_values.py sweeps their numbers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cudnn_jax
from cudnn_jax import ops
from tests.support.attention import Case, assert_matches, cotangents_for, ids_of, ours
from tests.support.attention_cases import PACKED
from tests.support.compare import assert_same, wide
from tests.support.transforms import emulated_devices, make_mesh, stack

pytestmark = pytest.mark.usefixtures("kernels")

attend = functools.partial(ops.sdpa_forward_jax, is_causal=True, implementation="cudnn")
CASE = Case(queries=256, keys=256, heads=2, head_dim=16, segments=PACKED, is_causal=True)


def test_spare_tokens_get_zeros():
    inputs = CASE.inputs()
    results = assert_matches(CASE.with_nan_padding(inputs), CASE.options(), oracle_inputs=inputs)
    for name in ("out", "query", "key", "value"):
        assert results[name][0, 249].any() and not results[name][0, 250:].any()


def test_no_dense_mask_is_made():
    inputs = CASE.inputs()
    run = functools.partial(ours, inputs, CASE.options(), cotangents_for(inputs), False, "cudnn")
    for choice in cudnn_jax.explain(lambda: run()):
        assert choice.steps[0].operands[0].ragged
        assert all("bias" not in step.nodes[0].inputs for step in choice.steps)


@pytest.mark.parametrize("implementation", ["cudnn", "xla"])
def test_padding_id_of_zero(implementation):
    inputs, ids = CASE.inputs(), ids_of(PACKED, 256)
    actual = attend(
        **inputs,
        query_segment_ids=(ids + 1).astype(np.uint8),
        padding_segment_id=0,
        implementation=implementation,
    )
    assert_same(actual, attend(**inputs, query_segment_ids=ids, implementation="xla"))


@pytest.mark.parametrize("implementation", ["cudnn", "triton"])
def test_partly_manual_mesh(implementation):
    def run(implementation, inputs, ids):
        return attend(**inputs, query_segment_ids=ids, implementation=implementation)

    with emulated_devices() as devices:
        arguments = CASE.inputs(), ids_of(PACKED, 256).astype(np.int16)
        expected = run("xla", *arguments)
        with jax.set_mesh(make_mesh(devices, (2, 2), jax.sharding.AxisType.Auto)):
            local = functools.partial(run, implementation)
            mapped = jax.shard_map(
                local, in_specs=jax.P("x"), out_specs=jax.P("x"), axis_names={"x"}
            )
            assert_same(jax.jit(mapped)(*jax.device_put(arguments, jax.P("x"))), expected)


def test_nested_vmap_with_mapped_ids():
    rows = [[ids_of((PACKED[i][j:],), 256)[0] for j in range(2)] for i in range(2)]
    ids, inputs = np.array(rows), CASE.inputs()
    lanes = stack([inputs, jax.tree.map(lambda x: x[::-1], inputs)])

    def one(inputs, ids):
        out, pull_back = jax.vjp(lambda x: attend(**x, query_segment_ids=ids), inputs)
        return out, pull_back(out)

    looped = [jax.jit(one)(jax.tree.map(lambda x, i=i: x[i], lanes), ids[i]) for i in range(2)]
    assert_same(jax.jit(jax.vmap(jax.vmap(one)))(lanes, ids), stack(looped))


@pytest.mark.parametrize(
    "row", [((0, 9), (1, 9), (2, 9)), ((0, 9), (1, 9), (0, 9))], ids=["too many", "scattered"]
)
def test_a_broken_promise_gives_nan_in_its_row(row):
    inputs = CASE.inputs()
    options = {"query_segment_ids": ids_of((PACKED[0], row), 256), "max_segments": 2}
    run = jax.jit(
        lambda x, name: ours(x, options, cotangents_for(inputs), False, name), static_argnums=1
    )
    results, expected = run(inputs, "cudnn"), run(inputs, "xla")
    assert all(np.isnan(wide(x[1])).reshape(256, -1).any(1).all() for x in results.values())
    assert_same(*({n: x[0, :250] for n, x in each.items()} for each in (results, expected)))


def test_a_promise_leaves_no_branch():
    def text(**options):
        function = functools.partial(attend, query_segment_ids=jnp.zeros((2, 256), int), **options)
        return jax.jit(function).lower(**CASE.inputs()).as_text()

    assert "stablehlo.case" in text()
    assert "stablehlo.case" not in text(max_segments=4) and "while" not in text(max_segments=4)
