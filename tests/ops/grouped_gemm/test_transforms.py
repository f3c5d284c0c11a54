import dataclasses

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import cudnn_jax
from cudnn_jax.ops._grouped_gemm.op import declare
from tests.support import machine
from tests.support.compare import assert_same, normal
from tests.support.grouped import Case
from tests.support.transforms import (
    TransformSuite,
    collectives,
    emulated_devices,
    make_mesh,
    sampled_suite,
)

ROWS = 160 if machine.HAS_GPU else 16  # On a GPU, enough for Hopper's kernels.
PLAIN = Case(tuple(ROWS // 16 * n for n in (5, 0, 7, 2)), ROWS, depth=16, columns=16)
GATED = dataclasses.replace(PLAIN, activation="silu")


class GroupedSuite(TransformSuite):
    implementation = "triton"
    split = ("l", "n")
    poison = jnp.inf

    def inputs(self, seed):
        return self.case.inputs(seed)

    def forward(self, inputs, implementation):
        return self.case(inputs, implementation)

    def backward(self, d_out, inputs, implementation):
        return self.case.backward(d_out, inputs, implementation)


class TestGroupedGemm(GroupedSuite):
    case, op = PLAIN, declare(is_gated=False, is_linear=True)


@sampled_suite
class TestGroupedGemmGlu(GroupedSuite):
    case, op = GATED, declare(is_gated=True)


def both(case, implementation):
    d_out = normal(9, (case.rows, case.columns))

    def run(inputs):
        out, pull_back = jax.vjp(lambda x: case(x, implementation), inputs)
        return out, pull_back(jnp.zeros_like(out) + d_out)[0]

    return run


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize(
    ("case", "split"),
    [
        (dataclasses.replace(GATED, terms=("bias", "router_weight")), "me"),
        (dataclasses.replace(PLAIN, terms=("bias",), offset=1, experts=2), "en"),
        (PLAIN, "mk"),
    ],
    ids=str,
)
def test_rows_experts_and_the_sum_are_split_with_no_gather(case, split, axis_type):
    dims = declare(is_gated=bool(case.activation)).dims
    axes = dict(zip(split, "xy", strict=True))
    with emulated_devices() as devices:
        inputs = case.inputs()
        expected = both(case, "xla")(inputs)
        with jax.set_mesh(make_mesh(devices, (2, 2), axis_type)):
            placed = {
                n: jax.device_put(x, P(*map(axes.get, dims[n][1:]))) for n, x in inputs.items()
            }
            assert_same(jax.jit(both(case, "triton"))(placed), expected)
            assert collectives(both(case, "triton"), placed) == {"all-reduce"}
            (choice,) = cudnn_jax.explain(case, placed)
    for name, x in placed.items():
        assert choice.operands[name].shape[1:] == x.sharding.shard_shape(x.shape)


def test_experts_under_shard_map(kernels):
    def of_device(inputs):
        offset = 2 * jax.lax.axis_index("x")
        return jax.lax.psum(GATED(inputs, group_offset=offset).astype("float32"), "x")

    with emulated_devices() as devices:
        inputs, mesh = GATED.inputs(), make_mesh(devices, (2, 1), AxisType.Auto)
        specs = {name: P() if name == "a" else P("x") for name in inputs}
        mapped = jax.shard_map(of_device, mesh=mesh, in_specs=(specs,), out_specs=P())
        actual, expected = (
            jax.jit(jax.value_and_grad(lambda x, f=f: jnp.square(f(x)).sum()))(inputs)
            for f in (mapped, GATED.expected)
        )
        assert_same(actual, expected)


def test_out_sharding():
    with emulated_devices() as devices, jax.set_mesh(make_mesh(devices, (2, 2), AxisType.Explicit)):
        out = PLAIN(PLAIN.inputs(), "xla", out_sharding=P("x", "y"))
    assert out.sharding.spec == P("x", "y")
