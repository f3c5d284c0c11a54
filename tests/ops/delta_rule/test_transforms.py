import jax.numpy as jnp
import pytest

from cudnn_jax.ops._delta_rule import op
from tests.support.compare import normal
from tests.support.delta_rule import GATED, KIMI, Case
from tests.support.transforms import TransformSuite, sampled_suite


@sampled_suite
class TestGatedDeltaNet(TransformSuite):
    """The suite tries every mix of mapped inputs, so few arrays give all the others."""

    name = GATED
    op = op.attention(GATED, is_packed=False)
    implementation = "triton"

    def inputs(self, seed):
        return {"value": normal([seed, 0], (2, 4, 2, 8)), "dt_bias": normal([seed, 1], self.biases)}

    @property
    def biases(self):
        return (2, 8) if self.name == KIMI else (2,)

    def arguments(self, inputs, implementation):
        x = jnp.zeros_like(inputs["value"])
        # With one key for all tokens, the gradient of `dt_bias` cancels down to its rounding.
        query, key = (x + normal(seed, (1, 4, 1, 8), x.dtype) for seed in (5, 6))
        others = {"query": query, "key": key / 4, "gate": x if self.name == KIMI else x[..., 0]}
        options = {"gate_activation": "softplus", "implementation": implementation}
        return inputs | others | options | {"beta": x[..., 0] + 0.5}

    def forward(self, inputs, implementation):
        return Case(self.name).function("forward")(**self.arguments(inputs, implementation))

    def backward(self, d_out, inputs, implementation):
        case, given = Case(self.name), self.arguments(inputs, implementation)
        out, saved = case.function("forward")(**given, return_residual=True)
        gradients = case.function("backward")(d_out, out, saved, **given)
        return {name: getattr(gradients, name) for name in inputs}


@pytest.mark.thorough
class TestKimiDeltaAttention(TestGatedDeltaNet):
    name = KIMI
    op = op.attention(KIMI, is_packed=False)
