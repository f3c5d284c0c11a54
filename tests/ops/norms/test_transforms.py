import functools

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import cudnn_jax
from cudnn_jax import ops
from cudnn_jax.ops._norms import op
from tests.support.compare import assert_same, normal
from tests.support.norms import Case
from tests.support.own_kernels import assert_rounded, with_gradients
from tests.support.transforms import TransformSuite, collectives, emulated_devices, make_mesh

SHAPE = (4, 6, 16)


class NormSuite(TransformSuite):
    implementation = "triton"
    poison = jnp.inf
    # With no activation, a cotangent that equals `out` would have almost no gradient.
    options = {"activation": "silu"}  # noqa: RUF012

    def inputs(self, seed):
        return {
            "x": normal([seed, 0], SHAPE, "float32"),
            "weight": normal([seed, 1], (16,), "float32"),
        }

    def forward(self, inputs, implementation, **options):
        function = getattr(ops, f"{self.op.name}_forward_jax")
        return function(**inputs, **self.options, **options, implementation=implementation)

    def backward(self, d_out, inputs, implementation):
        out, saved = NormSuite.forward(self, inputs, implementation, return_residual=True)
        function = getattr(ops, f"{self.op.name}_backward_jax")
        gradients = function(
            d_out, out, saved, **inputs, **self.options, implementation=implementation
        )
        return {name: getattr(gradients, name) for name in inputs}


class TestLayerNorm(NormSuite):
    op = op.whole("layer_norm", 4, (3,))


@pytest.mark.thorough
class TestLayerNormOnCudnn(TestLayerNorm):
    implementation = "cudnn"


@pytest.mark.thorough
class TestRmsNorm(NormSuite):
    op = op.whole("rms_norm", 4, (3,))


@pytest.mark.thorough(but=("test_partly_manual_mesh",))
class TestRotation(NormSuite):
    op = op.whole("rmsnorm_rht_amax", 4, (3,))
    options = {"rows_per_cta": 1}  # noqa: RUF012

    def forward(self, inputs, implementation):
        return super().forward(inputs, implementation).out


class TestBatchNorm(NormSuite):
    op = op.staged("batch_norm", 4, (1, 2))
    stages = ("batch_norm_moments_forward",)
    shards_talk = True

    def forward(self, inputs, implementation, **options):
        return super().forward(inputs, implementation, **options, **self.named_axes())

    def backward(self, d_out, inputs, implementation):
        out, saved = self.forward(inputs, implementation, return_residual=True)
        options = self.options | self.named_axes() | {"implementation": implementation}
        gradients = getattr(ops, f"{self.op.name}_backward_jax")(
            d_out, out, saved, **inputs, **options
        )
        return {name: getattr(gradients, name) for name in inputs}

    def named_axes(self):
        """Inside shard_map, the batch spans the axes of the mesh."""
        names = [
            name for name in jax.sharding.get_abstract_mesh().manual_axes if name in ("x", "y")
        ]
        return {"axis_name": tuple(names)} if names else {}


@pytest.mark.thorough
class TestInstanceNorm(NormSuite):
    op = op.staged("instance_norm", 4, (2,))
    stages = ("instance_norm_moments_forward",)
    split = ("axis1", "axis3")


@pytest.mark.thorough
class TestGroupNorm(NormSuite):
    op = op.staged("group_norm", 4, (2,))
    stages = ("group_norm_moments_forward",)
    options = {"num_groups": 4, "activation": "silu"}  # noqa: RUF012
    split = ("axis1",)


BLOCK = Case(
    "batch", (8, 6, 16), {"weight": (16,), "skip": None}, {"activation": "relu"}, "float32"
)
RUNNING = {"running_mean": jnp.zeros(16), "running_variance": jnp.ones(16)}


def train(inputs, implementation="triton", **options):
    result = BLOCK.ours(inputs, implementation, **RUNNING, **options)
    return result.out, result.running_mean, result.running_variance


def uneven():
    """Each part of the batch has a mean of its own, far from 0."""
    inputs = BLOCK.inputs()
    return inputs | {"x": inputs["x"] + 100 + jnp.arange(8.0)[:, None, None]}


@pytest.mark.parametrize("implementation", ["triton", "xla"])
@pytest.mark.parametrize("transform", ["shard_map", "unchecked", "pmap", "vmap"])
def test_batch_norm_over_a_named_axis_equals_one_device(transform, implementation):
    part = functools.partial(train, implementation=implementation, axis_name="x")
    with emulated_devices() as devices:

        def mapped(inputs):
            if transform in ("shard_map", "unchecked"):
                return jax.shard_map(
                    part,
                    mesh=make_mesh(devices, (4, 1), AxisType.Auto),
                    in_specs=({"x": P("x"), "skip": P("x"), "weight": P()},),
                    out_specs=(P("x"), P(), P()),
                    check_vma=transform == "shard_map",
                )(inputs)
            parts = inputs | {n: inputs[n].reshape(4, 2, 6, 16) for n in ("x", "skip")}
            extra = {"devices": devices[:4]} if transform == "pmap" else {}
            axes = ({"x": 0, "skip": 0, "weight": None},)
            out, *running = getattr(jax, transform)(part, in_axes=axes, axis_name="x", **extra)(
                parts
            )
            return out.reshape(BLOCK.shape), *(each[3] for each in running)

        expected = with_gradients(functools.partial(train, implementation="xla"), uneven())
        assert_rounded(with_gradients(mapped, uneven()), expected)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_a_sharded_batch_keeps_its_running_statistics_and_is_never_gathered(axis_type):
    with emulated_devices() as devices:
        inputs = uneven()
        expected = train(inputs, "xla")
        with jax.set_mesh(make_mesh(devices, (4, 2), axis_type)):
            placed = {
                n: jax.device_put(x, P(*("x", None, "y")[3 - x.ndim :])) for n, x in inputs.items()
            }
            assert_rounded(jax.jit(train)(placed), expected)
            assert collectives(train, placed) == {"all-reduce"}


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize(
    ("kind", "axes", "named"),
    [("layer", 2, {}), ("batch", 1, {}), ("batch", (0, 1), {"axis_name": "lanes"})],
    ids=str,
)
def test_the_backward_function_is_differentiable_through_saved(kind, axes, named):
    forward, backward = (getattr(ops, f"{kind}_norm_{d}_jax") for d in ("forward", "backward"))
    x, d_out = normal(0, (2, 6, 8), "float32"), normal(1, (2, 6, 8), "float32")

    def penalty(x, implementation):
        def gradient(x, d_out):
            options = named | {"implementation": implementation}
            return backward(d_out, *forward(x, **options, return_residual=True), x, **options).x

        return jnp.square(jax.vmap(gradient, axis_name="lanes")(x, d_out)).sum()

    def expected(x):
        whole = Case(kind, x.shape, options={"axes": axes})
        return jnp.square(jax.vjp(whole.reference, {"x": x})[1](d_out)[0]["x"]).sum()

    for name in ("triton", "xla"):
        assert_same(
            jax.jit(jax.grad(penalty), static_argnums=1)(x, name), jax.grad(expected)(x), 1e-4
        )


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("kind", ["rms", "group"])
def test_lanes_with_weights_of_their_own_are_one_launch(kind):
    case = Case(kind, (3, 5, 64), {"weight": (64,)})
    lanes = {"x": normal(0, (7, 3, 5, 64)), "weight": normal(1, (7, 64))}
    for choice in cudnn_jax.explain(
        jax.vmap(functools.partial(case.ours, implementation=None)), lanes
    ):
        assert (choice.implementation, choice.operands["x"].shape[0]) == ("triton", 7)


@pytest.mark.usefixtures("kernels")
def test_a_sum_that_lanes_share_gets_its_cotangent_once():
    case = Case("batch", (5, 8), {"weight": (3, 8), "pre_add": None}, dtype="float32")
    axes = ({"x": None, "weight": 0, "pre_add": None},)
    actual, expected = (
        with_gradients(jax.vmap(f, axes), case.inputs()) for f in (case.ours, case.reference)
    )
    assert_rounded(actual, expected)


def test_a_run_of_an_amax_may_cross_shards():
    with emulated_devices() as devices:
        expected = ops.rmsnorm_rht_amax_forward_jax(x := normal(0, (6, 16)))
        with jax.set_mesh(make_mesh(devices, (2, 1), AxisType.Explicit)):
            assert_same(ops.rmsnorm_rht_amax_forward_jax(jax.device_put(x, P("x"))), expected)
