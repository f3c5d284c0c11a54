import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import cudnn_jax
from cudnn_jax._runtime import kernels
from cudnn_jax.ops import dsa
from cudnn_jax.ops.dsa._sparse_attention import op, triton
from tests.support import machine, own_kernels
from tests.support.compare import assert_as_good_as, assert_same, normal
from tests.support.own_kernels import with_gradients
from tests.support.sequences import lists
from tests.support.transforms import TransformSuite, emulated_devices, make_mesh, sampled_suite

pytestmark = pytest.mark.usefixtures("kernels")


def make_inputs(batch, length, keys, heads, width, dtype="bfloat16", seed=0, has_sinks=False):
    inputs = {
        "query": normal([seed, 0], (batch, length, heads, width), dtype),
        "key_value": normal([seed, 1], (batch, keys, width), dtype),
    }
    return inputs | ({"sinks": normal([seed, 2], (heads,), "float32")} if has_sinks else {})


def attend(inputs, indices, implementation="triton", **options):
    given = inputs | options | {"indices": indices, "implementation": implementation}
    return dsa.sparse_attention_forward_jax(**given)


def with_lse(inputs, *arguments, **options):
    out, lse = attend(inputs, *arguments, **options, return_residual=True)
    return {"out": out, "lse": jnp.where(lse == -jnp.inf, 0, lse)}


def dense(inputs, indices, value_dim=None, scale=None):
    """In the inputs' dtype. A key that is listed n times has log(n) added to its logit."""
    query, keys = inputs["query"], inputs["key_value"]
    times = (indices[..., None] == np.arange(keys.shape[1])).sum(2)[:, :, None]
    logits = jnp.einsum("bthd,bsd->bths", query, keys, precision="highest")
    logits *= scale or query.shape[3] ** -0.5
    logits = jnp.where(times, logits + np.log(times.clip(1)).astype(query.dtype), -1e4)
    sinks = inputs.get("sinks", jnp.full(query.shape[2], -1e3)).astype(query.dtype)
    logits = jnp.concatenate([logits, jnp.broadcast_to(sinks, logits.shape[:3])[..., None]], 3)
    weights, lse = jax.nn.softmax(logits)[..., :-1], jax.nn.logsumexp(logits, 3)
    out = jnp.einsum("bths,bsv->bthv", weights, keys[..., :value_dim], precision="highest")
    return {"out": out, "lse": jnp.where(lse < -500, 0, lse)}


CASES = [
    ((2, 3, 50, 5, 24), 70, "bfloat16", True, {"value_dim": 10, "scale": -0.3}),
    ((1, 5, 300, 128, 576), 256, "bfloat16", False, {"value_dim": 512}),
    ((1, 3, 40, 40, 80), 150, "float32", False, {"value_dim": 64}),
    ((2, 4, 200, 96, 512), 130, "float16", True, {}),
    ((1, 2, 1, 1, 1), 3, "float16", True, {}),
    ((2, 3, 90, 16, 192), 77, "bfloat16", True, {"value_dim": 128}),
    ((1, 3, 90, 130, 256), 64, "bfloat16", False, {}),
    ((1, 3, 70, 128, 640), 100, "float32", True, {"value_dim": 512}),
    ((1, 3, 70, 64, 600), 100, "bfloat16", False, {"value_dim": 500}),
]


@pytest.mark.parametrize(
    ("sizes", "slots", "dtype", "has_sinks", "options"), machine.sampled(CASES, 2)
)
def test_values_and_gradients(sizes, slots, dtype, has_sinks, options, monkeypatch):
    monkeypatch.setattr(triton, "_WEIGHTS_AT_ONCE", 2 * sizes[3] * slots)
    monkeypatch.setattr(triton, "_CACHED_BYTES", 2**12)
    monkeypatch.setattr(triton, "_SHORTEST_STRETCH", 50)
    inputs, indices = make_inputs(*sizes, dtype, has_sinks=has_sinks), lists(*sizes[:3], slots)
    indices[:, 1, slots // 3 + 1 :] = -1
    reference = functools.partial(with_gradients, lambda x: dense(x, indices, **options))
    narrow = "float16" if dtype == "float32" else dtype  # TF32 has its precision.
    exact, plain = (
        reference({name: x.astype(each) for name, x in inputs.items()})
        for each in ("float32", narrow)
    )
    machine.fill_free_memory_with_nan()
    for implementation in ("triton", "xla"):
        run = functools.partial(with_lse, indices=indices, implementation=implementation, **options)
        actual = with_gradients(run, inputs)
        for found, rough, right in zip(actual, plain, exact, strict=True):
            for name in right:
                assert_as_good_as(found[name], rough[name], right[name], f"{implementation} {name}")


@pytest.mark.parametrize("implementation", ["triton", "xla"])
def test_a_query_with_no_key_gives_zeros_and_unlisted_keys_may_be_nan(implementation):
    inputs, indices = make_inputs(1, 2, 4, 2, 128), np.array([[[-1, 4, 3], [0, 1, 3]]])
    inputs["key_value"] = inputs["key_value"].at[:, 2:].set(jnp.nan)
    options = {"counts": np.array([[2, 2]]), "return_residual": True}
    run = functools.partial(attend, indices=indices, implementation=implementation, **options)
    (out, lse), gradients = with_gradients(run, inputs)
    assert not out[0, 0].any() and not gradients["query"][0, 0].any()
    assert (lse[0, 0] == -jnp.inf).all() and not gradients["key_value"][0, 2:].any()
    assert all(jnp.isfinite(x).all() for x in (out, lse[0, 1], *gradients.values()))


def test_nan_in_a_listed_key_shows_and_large_logits_do_not_overflow():
    inputs, indices = make_inputs(1, 2, 4, 2, 128), np.array([[[0, 1], [2, 3]]])
    inputs["key_value"] = inputs["key_value"].at[0, 0, 5].set(jnp.nan)
    out = attend(inputs, indices, scale=1e4)
    assert jnp.isnan(out[0, 0]).all()
    assert_same(out[0, 1], attend(inputs, indices, "xla", scale=1e4)[0, 1])


@pytest.mark.parametrize("name", ["query", "key_value", "sinks"])
def test_one_gradient_alone(name):
    inputs = make_inputs(1, 3, 6, 2, 8, has_sinks=True)
    run = functools.partial(attend, indices=lists(1, 3, 6, 5))
    _, alone = with_gradients(lambda x: run(inputs | {name: x}), inputs[name])
    assert_same(alone, with_gradients(run, inputs)[1][name])


def test_backward_function_takes_the_cotangent_of_the_lse():
    inputs, indices = make_inputs(1, 3, 6, 2, 8, has_sinks=True), lists(1, 3, 6, 5)
    run = functools.partial(attend, indices=indices, implementation="xla", return_residual=True)
    (out, lse), pull_back = jax.vjp(run, inputs)
    options = {"indices": indices, "d_saved": lse, "implementation": "triton"}
    gradients = dsa.sparse_attention_backward_jax(out, out, lse, **inputs, **options)
    assert_same(vars(gradients), pull_back((out, lse))[0])


@pytest.mark.parametrize("implementation", ["triton", "xla"])
def test_weights_give_the_sum_of_the_heads(implementation):
    inputs, indices = make_inputs(2, 3, 9, 130, 8, has_sinks=True), lists(2, 3, 9, 140)
    out, lse = attend(inputs, indices, "xla", return_residual=True)
    machine.fill_free_memory_with_nan()
    weights = dsa.sparse_attention_weights_forward_jax(
        **inputs, indices=indices, lse=lse, implementation=implementation
    )
    assert not weights[(indices < 0) | (indices >= 9)].any()
    values = inputs["key_value"][np.arange(2)[:, None, None], indices.clip(0, 8)]
    assert_same((weights[..., None] * values).sum(2), out.astype("float32").sum(2))


@pytest.mark.parametrize("sizes", [(0, 2, 2, 3), (1, 0, 2, 3), (1, 2, 0, 3), (1, 2, 2, 0)])
def test_empty_arrays(sizes):
    batch, length, keys, slots = sizes
    run = functools.partial(attend, indices=np.zeros((batch, length, slots), int))
    out, gradients = with_gradients(run, make_inputs(batch, length, keys, 2, 8))
    assert out.shape == (batch, length, 2, 8)
    assert not any(x.any() for x in (out, *gradients.values()))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_queries_and_heads_on_emulated_devices(axis_type):
    def run(inputs, indices):
        _, lse = attend(inputs, indices, return_residual=True)
        weights = dsa.sparse_attention_weights_forward_jax(**inputs, indices=indices, lse=lse)
        return weights, with_gradients(lambda x: attend(x, indices), inputs)

    with emulated_devices() as devices:
        inputs, indices = make_inputs(1, 4, 6, 2, 8, has_sinks=True), lists(1, 4, 6, 5)
        expected = run(inputs, indices)
        with jax.set_mesh(make_mesh(devices, (2, 2), axis_type)):
            specs = {"query": P(None, "x", "y"), "key_value": P(), "sinks": P()}
            assert_same(jax.jit(run)(*jax.device_put((inputs, indices), (specs, P()))), expected)


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"key_value": np.ones((1, 6, 4))}, ValueError, "key_value must be [B, S, D] = [1, S, 8]"),
        ({"counts": np.ones(3, int)}, ValueError, "counts must have the shape"),
        ({"sinks": np.ones(3)}, ValueError, "sinks must have the shape"),
        ({"value_dim": 9}, ValueError, "value_dim must be at most D = 8"),
        ({"scale": np.nan}, ValueError, "scale must be finite"),
        (make_inputs(1, 3, 6, 2, 576), cudnn_jax.UnsupportedError, "at most 512"),
    ],
)
def test_bad_arguments(changes, error, words):
    with pytest.raises(error, match=re.escape(words)):
        attend(make_inputs(1, 3, 6, 2, 8) | changes, lists(1, 3, 6, 5))


def test_kernels_compile():
    run = functools.partial(attend, indices=lists(1, 3, 6, 5), value_dim=16)
    inputs = make_inputs(1, 3, 6, 2, 24, has_sinks=True)
    own_kernels.assert_compiles(functools.partial(with_gradients, run), inputs)


def test_hopper_kernel_compiles_and_fits(monkeypatch):
    monkeypatch.setattr(triton, "has_hopper", lambda _: True)
    run = functools.partial(attend, indices=lists(1, 3, 6, 128), value_dim=512)
    with emulated_devices():
        (choice,) = cudnn_jax.explain(run, make_inputs(1, 3, 6, 128, 576, has_sinks=True))
    kernel = kernels.compiled(*choice.steps, 90).kernel
    assert "hopper" in kernel.function and kernel.compiled["shared_bytes"] <= 227 * 1024


@pytest.mark.gpu
def test_a_full_gpu_with_many_queries_on_few_keys():
    inputs, indices = make_inputs(1, 600, 40, 64, 576), lists(1, 600, 40, 192)
    run = functools.partial(attend, indices=indices, value_dim=512)
    exact = {name: x.astype("float32") for name, x in inputs.items()}
    plain = functools.partial(with_gradients, functools.partial(run, implementation="xla"))
    expected = plain(exact)
    assert_same(with_gradients(run, inputs), expected)
    assert_same(plain(inputs), expected)
    first = run(inputs)
    assert all(jnp.array_equal(run(inputs), first) for _ in range(10))


@sampled_suite
class TestSparseAttention(TransformSuite):
    op = op.ATTENTION
    implementation = "triton"

    def inputs(self, seed):
        return make_inputs(2, 2, 5, 2, 8, seed=seed)

    def options(self, inputs, implementation):
        indices = jnp.broadcast_to(jnp.array([3, 0, -1, 4]), (*inputs["query"].shape[:2], 4))
        return {
            "indices": indices,
            "value_dim": 6,
            "scale": 0.125,
            "implementation": implementation,
        }

    def forward(self, inputs, implementation):
        return attend(inputs, **self.options(inputs, implementation))

    def backward(self, d_out, inputs, implementation):
        options = self.options(inputs, implementation)
        out, lse = attend(inputs, **options, return_residual=True)
        gradients = dsa.sparse_attention_backward_jax(d_out, out, lse, **inputs, **options)
        return {name: getattr(gradients, name) for name in inputs}
