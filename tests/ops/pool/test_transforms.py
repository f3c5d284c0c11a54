import pytest

from cudnn_jax import ops
from cudnn_jax.ops._pool import op
from tests.support.compare import normal
from tests.support.transforms import TransformSuite

OPTIONS = {"window": (3, 2), "strides": 2, "padding": "SAME"}


class TestMaxPool(TransformSuite):
    op = op.declare("max_pool", 1, 2)
    implementation = "triton"

    def inputs(self, seed):
        return {"x": normal(seed, (4, 6, 4, 8), "float32")}

    def forward(self, inputs, implementation, **options):
        function = getattr(ops, f"{self.op.name}_forward_jax")
        return function(**inputs, **OPTIONS, **options, implementation=implementation)

    def backward(self, d_out, inputs, implementation):
        out, saved = self.forward(inputs, implementation, return_residual=True)
        function = getattr(ops, f"{self.op.name}_backward_jax")
        return vars(function(d_out, out, saved, **inputs, **OPTIONS, implementation=implementation))


@pytest.mark.thorough
class TestAvgPool(TestMaxPool):
    op = op.declare("avg_pool", 1, 2)
