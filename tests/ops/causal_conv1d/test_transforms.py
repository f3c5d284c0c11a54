import functools

import jax
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from cudnn_jax import ops
from cudnn_jax.ops._causal_conv1d import op
from tests.support.compare import assert_same, normal
from tests.support.own_kernels import with_gradients
from tests.support.transforms import TransformSuite, collectives, emulated_devices, make_mesh


class TestCausalConv1d(TransformSuite):
    op = op.convolution(is_packed=False)
    implementation = "triton"

    def inputs(self, seed):
        return {"x": normal([seed, 0], (2, 2, 8)), "weight": normal([seed, 1], (2, 8))}

    def forward(self, inputs, implementation):
        return ops.causal_conv1d_forward_jax(
            **inputs, activation="silu", implementation=implementation
        )

    def backward(self, d_out, inputs, implementation):
        options = {"activation": "silu", "implementation": implementation}
        out, saved = ops.causal_conv1d_forward_jax(**inputs, **options, return_residual=True)
        gradients = ops.causal_conv1d_backward_jax(d_out, out, saved, **inputs, **options)
        return {name: getattr(gradients, name) for name in inputs}


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_packed_states_and_decoding_stay_on_their_devices(axis_type):
    shapes = {"x": (2, 5, 8), "weight": (3, 8), "initial_state": (2, 2, 2, 8)}
    specs = {
        "x": P("x", None, "y"),
        "weight": P(None, "y"),
        "initial_state": P("x", None, None, "y"),
    }
    ids = np.array([[0, 0, 0, 1, -1], [1, 1, 1, 1, 1]])

    def prefill(inputs, implementation):
        options = {"segment_ids": ids, "return_final_state": True, "implementation": implementation}
        return ops.causal_conv1d_forward_jax(**inputs, **options)

    def decode(inputs, implementation):
        x, state = inputs["x"][:, 0], inputs["initial_state"][:, 0]
        return ops.causal_conv1d_update_forward_jax(
            x, state, inputs["weight"], implementation=implementation
        )

    def run(inputs, implementation):
        both = with_gradients(functools.partial(prefill, implementation=implementation), inputs)
        return both, decode(inputs, implementation)

    with emulated_devices() as devices:
        inputs = {name: normal(i, shape) for i, (name, shape) in enumerate(shapes.items())}
        expected = run(inputs, "xla")
        with jax.set_mesh(make_mesh(devices, (2, 2), axis_type)):
            placed = {name: jax.device_put(x, specs[name]) for name, x in inputs.items()}
            for function in (prefill, decode):
                assert (
                    collectives(functools.partial(function, implementation="triton"), placed)
                    == set()
                )
            assert_same(jax.jit(run, static_argnums=1)(placed, "triton"), expected)
