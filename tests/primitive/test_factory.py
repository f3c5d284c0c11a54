"""An op unlike attention gets every rule from its declaration alone."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from cudnn_jax._primitive import apply, config
from cudnn_jax._primitive.declaration import Op, Pass, Request
from cudnn_jax._primitive.halves import in_halves
from tests.support.compare import normal
from tests.support.transforms import TransformSuite, emulated_devices, make_mesh


def normalize(arrays, epsilon):
    x = arrays["x"]
    inverse = jax.lax.rsqrt(jnp.square(x).mean(-1) + epsilon)
    out = x * inverse[..., None] * arrays["weight"][None, None]
    return {"out": out, "inverse": inverse, "peak": jax.lax.stop_gradient(out.max())}


def normalize_backward(arrays, epsilon):
    def out(x, weight):
        return normalize({"x": x, "weight": weight}, epsilon)["out"]

    d_x, d_weight = jax.vjp(out, arrays["x"], arrays["weight"])[1](arrays["d_out"])
    return {"d_x": d_x, "d_weight": d_weight}


def as_pass(definition):
    return Pass(definition, {"triton": lambda arrays, epsilon, _: definition(arrays, epsilon)})


NORM = Op(
    name="toy_norm",
    inputs={"x": "b s d", "weight": "d"},
    outputs={"out": "b s d", "inverse": "b s", "peak": ""},
    residuals=frozenset({"inverse", "peak"}),
    maxima=frozenset({"peak"}),
    parallel=("b", "s"),
    forward=as_pass(normalize),
    backward=as_pass(normalize_backward),
)


def run(inputs, implementation, extras=()):
    return apply.forward(
        NORM,
        inputs,
        1e-6,
        implementation=implementation,
        extras=extras,
        checkpoint_name=NORM.name,
    )


class TestToyNorm(TransformSuite):
    op = NORM
    implementation = "triton"

    def inputs(self, seed):
        return {"x": normal(seed, (4, 6, 8), "float32"), "weight": normal(seed + 9, 8, "float32")}

    def forward(self, inputs, implementation):
        return run(inputs, implementation)["out"]

    def backward(self, d_out, inputs, implementation):
        operands = inputs | run(inputs, implementation, NORM.residuals) | {"d_out": d_out}
        return apply.backward(NORM, operands, 1e-6, implementation=implementation, wanted=inputs)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_a_maximum_is_not_summed_over_shards(axis_type):
    with emulated_devices() as devices:
        inputs = TestToyNorm().inputs(0)
        expected = run(inputs, "xla", NORM.residuals)["peak"]
        with jax.set_mesh(make_mesh(devices, (2, 2), axis_type)):
            placed = jax.device_put(inputs, {"x": P("x", "y"), "weight": P()})
            np.testing.assert_allclose(
                run(placed, "triton", NORM.residuals)["peak"], expected, rtol=1e-6
            )


def test_a_maximum_is_not_summed_over_halves():
    inputs = TestToyNorm().inputs(0)
    request = Request(None, ("out", "peak"), config.current(), NORM)
    halved = in_halves("b", lambda half: normalize(half, 1e-6), inputs, request)
    for name, x in halved.items():
        np.testing.assert_allclose(x, normalize(inputs, 1e-6)[name], rtol=1e-6)
