import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cudnn_jax
from cudnn_jax import ops

X, C = np.ones((2, 3, 64), np.float32), np.ones(64, np.float32)


@pytest.mark.parametrize(
    ("name", "changes", "error", "words"),
    [
        ("layer_norm", {"x": X.astype(int)}, TypeError, "x must have one of the dtypes"),
        ("layer_norm", {"x": 1.0}, ValueError, "axes must be distinct axes of x"),
        ("layer_norm", {"weight": C[:3]}, ValueError, "weight must broadcast to x"),
        ("layer_norm", {"bias": C, "axes": 1}, ValueError, "bias must have the rank of x"),
        ("batch_norm", {"weight": C, "axes": (0, 2)}, ValueError, "weight must have the rank"),
        ("layer_norm", {"axes": (2, -1)}, ValueError, "axes must be distinct"),
        ("layer_norm", {"axes": 3}, ValueError, "axes must be distinct"),
        ("layer_norm", {"axes": ()}, ValueError, "axes must be distinct"),
        ("layer_norm", {"epsilon": 0}, ValueError, "epsilon must be positive"),
        ("layer_norm", {"implementation": ["xla"]}, ValueError, "implementation must be one of"),
        ("rms_norm", {"skip": C}, ValueError, "skip must have the shape of x"),
        ("rms_norm", {"gate": X, "gate_activation": "no"}, ValueError, "gate_activation must be"),
        ("rms_norm", {"out_dtype": "int8"}, ValueError, "out_dtype must be one of"),
        ("rms_norm", {"num_groups": 2}, TypeError, "num_groups is not an argument"),
        ("instance_norm", {"x": X[0]}, ValueError, "x must have at least 3 dimensions"),
        ("group_norm", {"num_groups": 5}, ValueError, "num_groups must divide the 64 channels"),
        ("group_norm", {"axes": -1}, ValueError, "axes may not hold the last"),
        ("group_norm", {"implementation": "cudnn"}, cudnn_jax.UnsupportedError, "no groups"),
        ("batch_norm", {"use_running_average": True}, ValueError, "running_mean must be given"),
        ("batch_norm", {"running_mean": C}, ValueError, "running_variance must be given"),
        (
            "batch_norm",
            {"running_mean": X, "running_variance": C},
            ValueError,
            "running_mean must h",
        ),
        ("batch_norm", {"momentum": 2}, ValueError, "momentum must be from 0 to 1"),
        ("rmsnorm_rht_amax", {"x": X[..., :24]}, ValueError, "N a multiple of 16"),
        ("rmsnorm_rht_amax", {"rows_per_cta": 2}, ValueError, "rows_per_cta must divide the 3"),
    ],
)
def test_bad_arguments(name, changes, error, words):
    with pytest.raises(error, match=words):
        getattr(ops, f"{name}_forward_jax")(**{"x": X} | changes)


def test_bad_arguments_of_a_backward_pass():
    out, saved = ops.layer_norm_forward_jax(X, pre_add=X, return_residual=True)
    for given, words in [
        ((out, out, {}), "saved must be what the forward pass gave"),
        ((X[0], out, saved), "d_out must have the shape"),
        ((out, out.out, saved), "out must be the forward pass's whole result"),
    ]:
        with pytest.raises(ValueError, match=words):
            ops.layer_norm_backward_jax(*given, X, pre_add=X)


def test_without_triton_cudnn_runs_or_xla_with_a_warning(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with cudnn_jax.testing.emulate():
        (choice,) = cudnn_jax.explain(ops.layer_norm_forward_jax, X, C)
        assert choice.implementation == "cudnn" and "not installed" in choice.refusals["triton"]
        with pytest.warns(cudnn_jax.FallbackWarning, match="not installed"):
            assert not ops.group_norm_forward_jax(X).any()


def test_an_op_with_no_kernel_of_the_configured_kind_runs_its_own():
    with cudnn_jax.testing.emulate(), cudnn_jax.config(implementation="cudnn"):
        for function, expected in (("batch", {"cudnn"}), ("group", {"triton"})):
            choices = cudnn_jax.explain(getattr(ops, f"{function}_norm_forward_jax"), X)
            assert {choice.implementation for choice in choices} == expected


def test_float64_stays_float64():
    with jax.enable_x64():
        x = jnp.array([[1e9, 1e9 + 2]])
        out = ops.layer_norm_forward_jax(x, epsilon=1e-30, implementation="xla")
        assert out.dtype == jnp.float64 and out.tolist() == [[-1, 1]]


@pytest.mark.usefixtures("kernels")
def test_python_numbers_and_numpy_statistics_keep_the_kernel_under_x64():
    running = {"running_mean": np.zeros(64), "running_variance": np.ones(64)}
    with jax.enable_x64(), cudnn_jax.config(implementation="triton"):
        out = ops.batch_norm_forward_jax(X, 2.0, 0.5, **running, use_running_average=True)
    np.testing.assert_allclose(out, 2.5, 1e-6)


def test_an_empty_batch_leaves_the_running_statistics():
    result = ops.batch_norm_forward_jax(X[:0], running_mean=C, running_variance=2 * C)
    assert (result.running_mean == 1).all() and (result.running_variance == 2).all()


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("implementation", ["triton", "xla"])
def test_strict_promotion(implementation):
    def model(x, weight):
        x = ops.layer_norm_forward_jax(x, weight, pre_add=X, gate=x, skip=X).out
        x = ops.batch_norm_forward_jax(x, weight, running_mean=C, running_variance=C).out
        x = ops.avg_pool_forward_jax(x, 2, padding=1, count_include_pad=False)
        options = {"initial_state": x[:, None, :2], "segment_ids": np.zeros((2, 4), int)}
        x = ops.causal_conv1d_forward_jax(x, X[0], **options)
        return ops.rmsnorm_rht_amax_forward_jax(x).out.sum()

    with jax.numpy_dtype_promotion("strict"), cudnn_jax.config(implementation=implementation):
        assert jnp.isfinite(jax.jit(jax.grad(model, 1))(jnp.bfloat16(X), C)).all()


def test_symbolic_sizes_are_exported_as_plain_jax():
    def model(x, run=2):
        x = ops.group_norm_forward_jax(ops.layer_norm_forward_jax(x), num_groups=2)
        x = ops.causal_conv1d_forward_jax(ops.max_pool_forward_jax(x, 2, padding="SAME"), X[0])
        return ops.rmsnorm_rht_amax_forward_jax(x, rows_per_cta=run).amax

    x = np.arange(2 * 4 * 64, dtype=np.float32).reshape(2, 4, 64) % 7
    sizes = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 2 * t, 64"), x.dtype)
    with jax.default_device(jax.devices("cpu")[0]):
        exported = jax.export.export(jax.jit(model), platforms=["cpu"])(sizes)
        np.testing.assert_allclose(exported.call(x), model(x), 1e-5)
    with pytest.raises(ValueError, match="rows_per_cta must be given"):
        jax.eval_shape(lambda x: model(x, None), sizes)
