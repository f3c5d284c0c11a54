"""The matmul whose three products are in FP8."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cudnn_jax
from cudnn_jax import ops
from cudnn_jax._primitive import config
from cudnn_jax._primitive.declaration import Request
from cudnn_jax._runtime import kernels
from cudnn_jax._runtime.step import FLOATS, FP8, Unsupported
from cudnn_jax.ops._products import rounding
from tests.support import machine, own_kernels
from tests.support.compare import assert_same, normal, wide
from tests.support.products import E4M3, E5M2

pytestmark = pytest.mark.usefixtures("kernels")

matmul = functools.partial(
    ops.matmul_forward_jax, quantize=E4M3, quantize_gradient=E5M2, implementation="triton"
)


def rounded(x, scale, dtype):
    largest = float(jnp.finfo(dtype).max)
    return wide(np.clip(wide(x) / scale, -largest, largest).astype(jnp.dtype(dtype))) * scale


@pytest.mark.parametrize("implementation", ["triton", "xla"])
@pytest.mark.parametrize(
    ("shape", "n", "dtypes"),
    machine.sampled(
        [
            ((2, 70, 130), 33, ("bfloat16", "float32")),
            ((1, 1), 1, ("bfloat16", "bfloat16")),
            ((3, 2, 48, 64), 272, ("float16", "float16")),
            ((256, 128), 128, ("float32", "float32")),
        ],
        2,
    ),
    ids=str,
)
def test_all_three_products_are_of_the_rounded_arrays(shape, n, dtypes, implementation):
    a, b = normal(0, shape, dtypes[0]), normal(1, (shape[-1], n), dtypes[1])
    d_out = normal(2, (*shape[:-1], n), a.dtype).at[..., 0].set(7) * 2**-8
    options = {"out_dtype": a.dtype, "implementation": implementation}

    @jax.jit
    def run(a, b, d_out):
        # The larger values of `a` saturate, and the second scale is raised to 4.
        scaled = functools.partial(matmul, a_scale=2**-8, b_scale=2.1, **options)
        out, pull_back = jax.vjp(scaled, a, b)
        return out, *pull_back(d_out)

    machine.fill_free_memory_with_nan()
    x, y, d = rounded(a, 2**-8, E4M3), rounded(b, 4, E4M3), rounded(d_out, 2**-21, E5M2)
    expected = x @ y, d @ y.T, x.reshape(-1, shape[-1]).T @ d.reshape(-1, n)
    actual = run(a, b, d_out)
    assert [each.dtype for each in actual] == [a.dtype, a.dtype, b.dtype]
    assert_same(actual, expected, 2**-7)


@pytest.mark.parametrize("wanted", [("rounded", "transposed", "amax"), ("transposed",)], ids=len)
@pytest.mark.parametrize(
    ("shape", "source", "dtype"),
    machine.sampled(
        itertools.product([(192, 256), (80, 48), (36, 132), (67, 130)], FLOATS, FP8), 13
    ),
    ids=str,
)
def test_each_layout_has_every_byte_right(shape, source, dtype, wanted):
    x, scale = normal(0, shape, source) * 100, jnp.float32(0.5)
    request = Request(None, (), config.current("triton"), None)
    machine.fill_free_memory_with_nan()

    @jax.jit
    def actual(x):
        return [*map(rounding.to_fp8(x, scale, dtype, request).get, wanted)]

    expected = rounded(x, 0.5, dtype) * 2
    expected = {"rounded": expected, "transposed": expected.T, "amax": abs(wide(x)).max()}
    for name, y in zip(wanted, actual(x), strict=True):
        np.testing.assert_array_equal(wide(y), expected[name], name)


def test_the_epilogue_and_the_maxima_are_those_of_any_matmul():
    a, b, skip = normal(0, (32, 48)), normal(1, (48, 16)) / 8, normal(2, (32, 16))
    inputs = {"a": a, "b": b, "bias": skip[0], "skip": skip, "out_scale": jnp.float32(3)}

    def run(function):
        return own_kernels.with_gradients(lambda x: function(**x, activation="gelu"), inputs)

    assert_same(
        run(matmul), run(functools.partial(ops.matmul_forward_jax, implementation="xla")), 2**-3
    )
    result = matmul(a, b, return_amax=True)
    assert (result.a_amax, result.b_amax) == (abs(a).max(), abs(b).max())
    # XLA may find it before it rounds the result.
    np.testing.assert_allclose(result.amax, abs(wide(result.out)).max(), rtol=2**-8)


def test_nan_reaches_its_row_and_the_amax():
    a = normal(0, (32, 32)).at[3, 5].set(jnp.nan)
    result = matmul(a, normal(1, (32, 16)), a_scale=1, return_amax=True)
    assert np.flatnonzero(np.isnan(wide(result.out)).any(1)).tolist() == [3]
    assert np.isnan(result.a_amax)
    assert np.isnan(wide(matmul(a[:3], a[4:].T, a_scale=jnp.nan))).all()


@pytest.mark.parametrize(("m", "k"), [(0, 16), (16, 0), (16, 16)])
def test_empty_and_zero_arrays_give_zeros(m, k):
    inputs = jnp.zeros((m, k), "bfloat16"), jnp.zeros((k, 16), "bfloat16")
    out, pull_back = jax.vjp(matmul, *inputs)
    assert out.shape == (m, 16)
    assert not any(x.any() for x in (out, *pull_back(out)))


def test_second_derivatives_pass_straight_through():
    a, b = normal(0, (32, 48)), normal(1, (48, 16)) / 8

    def second(function):
        first = jax.grad(lambda a, b: jnp.square(function(a, b).astype("float32")).sum())
        return jax.jit(jax.grad(lambda b: (first(a, b) * a).astype("float32").sum()))(b)

    assert_same(second(matmul), second(jnp.matmul), 2**-3)


def test_inference_writes_one_layout_of_each_factor():
    choices = cudnn_jax.explain(matmul, normal(0, (32, 48)), normal(1, (48, 16)))
    assert [(c.implementation, c.results) for c in choices] == [
        ("triton", ("rounded",)),
        ("triton", ("transposed",)),
    ]


def test_the_kernel_compiles_for_an_h100_and_refuses_an_a100():
    a = normal(0, (48, 48))
    (step,) = cudnn_jax.explain(matmul, a, a)[-1].steps
    assert kernels.compiled(step, 90).kernel.compiled["binary"]
    with pytest.raises(Unsupported, match="fails to compile"):
        kernels.compiled(step, 80)


@pytest.mark.gpu
@pytest.mark.parametrize("has_triton_gemm", [True, False])
@pytest.mark.parametrize(
    ("options", "count"), [({}, 3), ({"quantize_gradient": None, "implementation": "xla"}, 1)]
)
def test_cublas_takes_the_products_in_fp8(options, count, has_triton_gemm):
    a, b = normal(0, (2, 256, 512)), normal(1, (512, 256))

    def run(function, a, b):
        out, pull_back = jax.vjp(function, a, b)
        return out, pull_back(out)

    ours = jax.jit(functools.partial(run, functools.partial(matmul, **options)))
    program = ours.lower(a, b).compile({"xla_gpu_enable_triton_gemm": has_triton_gemm})
    assert program.as_text().count('"__cublas$lt$matmul$f8"') == count
    assert_same(program(a, b), run(jnp.matmul, a, b), 2**-3)


@pytest.mark.gpu
def test_a_weights_gradient_keeps_growing_over_many_rows():
    a, b = jnp.ones((2**17, 256), "bfloat16"), jnp.ones((256, 256), "bfloat16")
    gradient = jax.jit(jax.grad(lambda b, a: matmul(a, b).astype("float32").sum()))
    assert (gradient(b, a) == len(a)).all()


@pytest.mark.large
def test_beyond_32_bit_offsets():
    rows = 2**31 // 1024 + 128
    a, b = jnp.zeros((rows, 1024), "bfloat16").at[-1].set(2), jnp.ones((1024, 16), "bfloat16")
    out, pull_back = jax.vjp(lambda b: matmul(a, b), b)
    assert (out[-1] == 2048).all() and not out[:-1].any()
    assert (pull_back(jnp.ones_like(out))[0] == 2).all()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"quantize": None}, "quantize_gradient must come with quantize"),
        ({"quantize_gradient": "int8"}, "quantize_gradient must be one of"),
        ({"a_scale": np.ones(8)}, "a_scale must be a single number"),
        ({"b": np.ones((2, 8, 8))}, "b must be a matrix"),
    ],
)
def test_what_quantized_gradients_refuse(options, words):
    usual = {"b": np.ones((8, 8)), "quantize": E4M3, "quantize_gradient": E5M2}
    with pytest.raises(ValueError, match=words):
        matmul(np.ones((8, 8)), **usual | options)
