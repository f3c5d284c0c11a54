import functools

import jax
import pytest

import cudnn_jax
from cudnn_jax import ops
from cudnn_jax.ops import _conv, _gemm_glu, _matmul
from tests.support.compare import assert_same
from tests.support.products import E4M3, E5M2, Case
from tests.support.transforms import TransformSuite


class ProductSuite(TransformSuite):
    def inputs(self, seed):
        return self.case.inputs(seed)

    def forward(self, inputs, implementation):
        return self.case.ours(inputs, implementation)

    def backward(self, d_out, inputs, implementation):
        out, saved = self.case.ours(inputs, implementation, return_residual=True)
        return self.case.gradients(d_out, out, saved, inputs, implementation)


class TestMatmul(ProductSuite):
    case = Case("matmul", {"a": (16, 24), "b": (24, 16), "bias": (16,)}, {"activation": "tanh"})

    @property
    def op(self):
        return _matmul._parse(*self.case.inputs().values()).op


@pytest.mark.thorough
class TestMatmulWithOurKernelBackward(TestMatmul):
    """Only a timing pairs it with cuDNN's forward pass, so here it takes cuDNN's place."""

    case = Case("matmul", TestMatmul.case.shapes, {"activation": "gelu"})

    @pytest.fixture(autouse=True)
    def _in_cudnns_place(self, monkeypatch):
        offered = self.op.backward.implementations
        monkeypatch.setitem(offered, "cudnn", offered["triton"])
        jax.clear_caches()
        yield
        jax.clear_caches()


@pytest.mark.thorough
class TestMatmulInFp8(ProductSuite):
    case = Case(
        "matmul",
        {"a": (32, 48), "b": (48, 32), "bias": (32,)},
        {"quantize": E4M3, "quantize_gradient": E5M2, "a_scale": 0.1, "b_scale": 0.01},
    )
    implementation = "triton"
    stages = ("round_to_fp8_forward",)
    gradients_differ_by = 2**-3

    @property
    def op(self):
        return _matmul._parse(*self.case.inputs().values(), **self.case.options).op

    def assert_runs_on_shards(self, function, placed):
        choices = cudnn_jax.explain(function, placed)
        assert {(c.op, c.implementation) for c in choices} == {(*self.stages, "triton")}
        shards = {placed[name].sharding.shard_shape(placed[name].shape) for name in "ab"}
        assert {choice.operands["x"].shape for choice in choices} > shards

    def roundings(self, function, *arguments):
        text = jax.jit(function).lower(*arguments).as_text()
        return text.count("call @round_to_fp8_forward_")

    @pytest.mark.parametrize(("saved", "roundings"), [(True, 3), (False, 5)])
    def test_checkpoint(self, saved, roundings):
        policy = jax.checkpoint_policies.save_only_these_names("matmul") if saved else None
        gradient = self.gradient(jax.checkpoint(self.kernel, policy=policy))
        assert self.roundings(gradient, self.inputs(0)) == roundings

    def test_unwanted_gradients_are_not_computed(self):
        inputs = self.inputs(0)
        by_grad = self.gradient(lambda a: self.kernel(inputs | {"a": a}))
        choices = cudnn_jax.explain(by_grad, inputs["a"])
        assert [choice.results for choice in choices if "transposed" in choice.results] == [
            ("rounded", "transposed")  # Of `b`. Only its gradient needs the others transposed.
        ]

    def test_debug_nans(self):
        inputs = self.inputs(0)
        with jax.debug_nans(True), pytest.raises(FloatingPointError):
            self.kernel(inputs | {"a": inputs["a"] * self.poison})

    def test_jvp_needs_xla(self):
        """Not even that will do, since it is the cotangent that is rounded."""
        with pytest.raises(TypeError, match="custom_vjp"):
            jax.jvp(self.definition, (self.inputs(0),), (self.inputs(1),))


@pytest.mark.thorough
class TestConv(ProductSuite):
    options = (("activation", "silu"), ("strides", 2))
    case = Case(
        "conv", {"x": (4, 6, 6, 8), "weight": (3, 3, 8, 16), "bias": (4, 16)}, dict(options)
    )

    @property
    def op(self):
        return _conv._parse(self.case.op, *self.case.inputs().values()).op


@pytest.mark.thorough
class TestConvTranspose(TestConv):
    case = Case(
        "conv_transpose",
        {"x": (4, 6, 8), "weight": (3, 8, 16), "bias": (16,)},
        dict(TestConv.options),
    )


@pytest.mark.thorough
class TestGemmGlu(ProductSuite):
    case = Case("gemm_glu", {"x": (16, 24), "gate_weight": (24, 16), "up_weight": (24, 16)})

    @property
    def op(self):
        return _gemm_glu._parse(*self.case.inputs().values(), None, None).op


@pytest.mark.thorough
class TestGemmGluOnOurKernels(TestGemmGlu):
    implementation = "triton"
    case = Case("gemm_glu", {"x": (80, 24), "gate_weight": (24, 16), "up_weight": (24, 16)})


def test_lanes_that_share_a_weight_are_one_launch(kernels):
    x, weight, bias = TestConvTranspose.case.inputs().values()
    lanes = jax.numpy.stack([x, -x, 2 * x])

    def run(implementation, lanes):
        layer = functools.partial(ops.conv_forward_jax, implementation=implementation)
        return jax.vmap(layer, (0, None, None))(lanes, weight, bias)

    (choice,) = cudnn_jax.explain(functools.partial(run, "cudnn"), lanes)
    assert choice.operands["x"].shape == (12, 6, 8) and choice.operands["weight"].shape == (
        3,
        8,
        16,
    )
    assert_same(run("cudnn", lanes), run("xla", lanes))


@pytest.mark.parametrize("case", [TestMatmul.case, TestConv.case], ids=lambda case: case.op)
def test_export_with_a_symbolic_batch(case):
    inputs = {name: x for name, x in case.inputs().items() if name != "bias"}
    first, x = next(iter(inputs.items()))
    symbolic = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("batch"), *x.shape[1:]), x.dtype)
    function = jax.jit(lambda x: case.ours(inputs | {first: x}, None))
    stored = jax.export.export(function, platforms=["cpu", "cuda"])(symbolic).serialize()
    for size in (1, 3):
        assert_same(jax.export.deserialize(stored).call(x[:size]), case.reference(inputs)[:size])
