"""What every op does alike."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cudnn_jax
from cudnn_jax import ops
from tests.support.variants import CASES

FIRST_CASES = {case.op: case for case in CASES[::-1] if case.function("backward", "_jax")}


@pytest.mark.parametrize("name", [name for name in FIRST_CASES if "summary" not in name])
def test_a_backward_function_takes_the_forwards_options_and_no_others(name):
    case = FIRST_CASES[name]
    inputs, options = case.arguments
    options = options | {"return_residual": True, "implementation": "xla"}
    forward, backward = (case.function(each, "_jax") for each in ("forward", "backward"))

    def both(**others):
        out, saved = forward(*inputs, **options)
        return backward(out, out, saved, *inputs, **options, **others)

    assert jax.tree.leaves(jax.eval_shape(both))
    with pytest.raises(TypeError, match="misspelt") as error:
        jax.eval_shape(functools.partial(both, misspelt=1))
    assert "parse" not in str(error.value)


def test_an_op_with_no_residual_refuses_to_return_one():
    inputs = jnp.ones((2, 3, 1, 1)), jnp.ones((2, 3, 1)), jnp.ones((2, 3, 1))
    with pytest.raises(TypeError, match="return_residual is not an argument"):
        ops.dsa.indexer_top_k_forward_jax(*inputs, 2, return_residual=True)


def test_an_unknown_axis_name():
    with pytest.raises(ValueError, match="axis_name must name an axis"):
        ops.batch_norm_forward_jax(jnp.ones((2, 3)), axis_name="misspelt")


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize(
    "call",
    [
        functools.partial(ops.linear_cross_entropy_forward_jax, labels=np.arange(16)),
        lambda a, b, **options: ops.grouped_gemm_forward_jax(a, b[None], [16], **options),
    ],
)
def test_no_kernel_ignores_a_dot_algorithm(call):
    x = jnp.ones((16, 16))
    with pytest.raises(cudnn_jax.UnsupportedError, match="precision="):
        call(x, x, precision="F64_F64_F64", implementation="triton")


def test_amax_keeps_nan():
    a = jnp.ones((512, 512)).at[3, 5].set(jnp.nan)
    assert jnp.isnan(ops.matmul_forward_jax(a, jnp.ones((512, 512)), return_amax=True).amax)
    q = a.reshape(1, 512, 8, 64).astype(jnp.float8_e4m3fn)
    assert jnp.isnan(ops.sdpa_forward_jax(q, q, q, return_amax=True, implementation="xla").amax)


def test_fp8_attention_saturates_beyond_float32():
    q = jnp.ones((1, 2, 1, 16), jnp.float8_e4m3fn)
    out = ops.sdpa_forward_jax(q, q, q, value_scale=1e30, out_scale=1e-30, implementation="xla")
    assert (out.astype(jnp.float32) == 448).all()


def test_a_flag_is_no_address():
    with pytest.raises(TypeError, match="address"):
        cudnn_jax.standalone.Pointer(True, [2], "float32")
