import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import cudnn_jax
from cudnn_jax import ops
from cudnn_jax._primitive import emulation
from cudnn_jax._runtime.step import Unsupported
from cudnn_jax.ops._sdpa.op import SDPA
from tests.support import machine
from tests.support.attention import Case, cotangents_for, ours
from tests.support.compare import assert_same, normal
from tests.support.score_mods import SCORE_MODS
from tests.support.transforms import TransformSuite, collectives, emulated_devices, make_mesh

attend = functools.partial(ops.sdpa_forward_jax, implementation="cudnn")
both_meshes = pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)


class TestCausal(TransformSuite):
    op = SDPA
    shapes = (("query", (2, 128, 4, 16)), ("key", (2, 128, 2, 16)), ("value", (2, 128, 2, 16)))
    options = (("is_causal", True),)

    def inputs(self, seed):
        return {name: normal([seed, i], shape) for i, (name, shape) in enumerate(self.shapes)}

    def forward(self, inputs, implementation):
        return ops.sdpa_forward_jax(**inputs, **dict(self.options), implementation=implementation)

    def backward(self, d_out, inputs, implementation):
        options = dict(self.options, implementation=implementation)
        out, lse = ops.sdpa_forward_jax(**inputs, **options, return_residual=True)
        gradients = ops.sdpa_backward_jax(d_out, out, lse, **inputs, **options)
        return {name: getattr(gradients, name) for name in inputs}


class _WithSharedOperands(TestCausal):
    """Leaves out the tests that do not depend on which operands there are."""

    test_eager = test_debug_nans = test_jit = test_jvp_needs_xla = test_checkpoint = None
    test_grad_of_grad_on_an_explicit_mesh = test_auto_axes_of_an_explicit_mesh = None
    test_mesh_of_both_axis_types = test_sharding_a_dimension_that_is_not_parallel = None
    test_partly_manual_mesh = test_vmap_over_every_mix_of_operands = test_scan = None


@pytest.mark.thorough
class TestSharedBias(_WithSharedOperands):
    shapes = (*TestCausal.shapes, ("bias", (1, 4, 128, 128)))
    options = ()
    test_vmap_over_every_mix_of_operands = TestCausal.test_vmap_over_every_mix_of_operands


@pytest.mark.thorough
class TestOptions(_WithSharedOperands):
    shapes = (
        ("query", (2, 32, 4, 24)),
        ("key", (2, 32, 2, 24)),
        ("value", (2, 32, 2, 16)),
        ("sinks", (1, 4)),
    )
    options = (
        ("is_causal", True),
        ("query_segment_ids", np.arange(32) // 12),
        ("max_segments", 3),
        ("softcap", 3.0),
        ("alibi_slopes", 0.1),
        ("score_mod", SCORE_MODS["decay"]),
    )


@pytest.mark.thorough
class TestOneKeyHeadAndOneBias(_WithSharedOperands):
    shapes = (
        ("query", (2, 128, 4, 16)),
        ("key", (2, 128, 1, 16)),
        ("value", (2, 128, 1, 16)),
        ("bias", (1, 1, 128, 128)),
    )
    test_grad_of_grad = test_grad_of_nested_vmap = test_vmap_over_a_sharded_axis = None


@pytest.mark.usefixtures("kernels")
def test_jacrev():
    q, k, v = (normal(seed, (1, 8, 1, 16)) for seed in range(3))
    expected = jax.jacrev(functools.partial(attend, implementation="xla"), (0, 1, 2))(q, k, v)
    assert_same(jax.jacrev(attend, (0, 1, 2))(q, k, v), expected)


@pytest.mark.usefixtures("kernels")
def test_vmap_over_unbatched_inputs_with_lengths():
    case = Case(batch=3, key_lengths=(128, 0, 17), mask="ts")
    inputs, options = case.inputs(), case.options()

    def one(inputs, length):
        return attend(**inputs, mask=options["mask"][0, 0], key_value_seq_lengths=length)

    arguments = inputs, options["key_value_seq_lengths"]
    assert_same(jax.vmap(one)(*arguments), attend(**inputs, **options))
    (choice,) = cudnn_jax.explain(jax.vmap(one), *arguments)
    assert choice.operands["query"].shape == (3, 128, 4, 64)
    assert choice.operands["mask"].shape == (1, 1, 128, 128), "a shared mask is not copied"


@both_meshes
@pytest.mark.parametrize(
    ("heads", "key_heads", "shards", "local"),
    machine.sampled([(12, 3, 2, (6, 3)), (8, 2, 4, (2, 1)), (6, 2, 3, (2, 2))], 3),
)
def test_key_heads_that_do_not_divide_over_shards(axis_type, heads, key_heads, shards, local):
    with emulated_devices() as devices:
        case = Case(queries=16, keys=16, heads=heads, key_heads=key_heads, key_lengths=(9, 16))
        inputs = case.inputs()
        cotangents = cotangents_for(inputs)
        expected = ours(inputs, case.options(), cotangents, False, "xla")

        def run(inputs, d_out):
            return ours(inputs, case.options(), (d_out, None), False, "cudnn")

        with jax.set_mesh(make_mesh(devices, (2, shards), axis_type)):
            split = P("x", None, "y")
            placed = jax.device_put(inputs, {"query": split, "key": P("x"), "value": P("x")})
            arguments = placed, jax.device_put(cotangents[0], split)
            assert_same(jax.jit(run)(*arguments), expected)
            assert collectives(run, *arguments) == {"all-reduce"}
            for choice in cudnn_jax.explain(run, *arguments):
                assert (choice.operands["query"].shape[2], choice.operands["key"].shape[2]) == local


@both_meshes
def test_batch_over_two_mesh_axes_with_masks_and_lse(axis_type):
    with emulated_devices() as devices:
        case = Case(batch=8, queries=16, keys=16, mask="bs", query_lengths=tuple(range(9, 17)))
        inputs, options = case.inputs(), case.options()

        def gradient(inputs, implementation="cudnn"):
            def loss(inputs):
                results = attend(
                    **inputs, **options, implementation=implementation, return_residual=True
                )
                return sum(jnp.exp(x.astype("float32") / 4).sum() for x in results)

            return jax.grad(loss)(inputs)

        expected = gradient(inputs, "xla")
        with jax.set_mesh(make_mesh(devices, (2, 4), axis_type)):
            placed = jax.device_put(inputs, P(("x", "y")))
            assert_same(jax.jit(gradient)(placed), expected)
            assert {c.operands["mask"].shape[0] for c in cudnn_jax.explain(gradient, placed)} == {1}


@both_meshes
def test_refusal_on_a_mesh_is_still_an_unsupported_error(axis_type, monkeypatch):
    def refuse(step, arrays):
        raise Unsupported("no engine")

    with emulated_devices() as devices, jax.set_mesh(make_mesh(devices, (2, 2), axis_type)):
        q = jax.device_put(np.ones((2, 8, 2, 8), np.float32), P("x"))
        with pytest.raises(cudnn_jax.UnsupportedError, match="scale must be positive"):
            jax.jit(functools.partial(attend, scale=-1.0))(q, q, q)
        monkeypatch.setattr(emulation, "launch", refuse)
        with pytest.raises(cudnn_jax.UnsupportedError, match="no engine"):
            jax.jit(attend)(q, q, q)


def test_backward_function_with_a_scale_for_each_of_the_shards():
    with emulated_devices() as devices:
        q, k, v = Case(queries=16, keys=16).inputs().values()
        scales, d_outs = jnp.array([0.1, 0.3]), normal(7, (2, *q.shape))

        def d_query(scale, d_out):
            out, lse = attend(q, k, v, scale=scale[0], return_residual=True)
            return ops.sdpa_backward_jax(d_out[0], out, lse, q, k, v, scale=scale[0]).query

        def every_scale(q):
            return jnp.stack([attend(q, k, v, scale=scale) for scale in scales])

        mesh = make_mesh(devices, (2, 1), AxisType.Auto)
        mapped = jax.jit(jax.shard_map(d_query, mesh=mesh, in_specs=P("x"), out_specs=P()))
        assert_same(mapped(scales, d_outs), jax.vjp(every_scale, q)[1](d_outs)[0])


@both_meshes
def test_options_that_vary_by_sequence_and_head_on_a_mesh(axis_type):
    with emulated_devices() as devices:
        case = Case(
            queries=16,
            keys=32,
            head_dim=16,
            key_lengths=(20, 32),
            is_causal=True,
            bottom_right=True,
            alibi="bn",
            sinks="n",
            max_logit=True,
        )
        inputs = case.inputs()

        def run(inputs, implementation):
            return ours(inputs, case.options(), (inputs["query"], None), False, implementation)

        expected = run(inputs, "xla")
        with jax.set_mesh(make_mesh(devices, (2, 2), axis_type)):
            specs = {name: P() if name == "sinks" else P("x", None, "y") for name in inputs}
            assert_same(
                jax.jit(run, static_argnums=1)(jax.device_put(inputs, specs), "cudnn"), expected
            )
