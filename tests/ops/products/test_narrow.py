"""FP8 and int8."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cudnn_jax
from cudnn_jax import ops
from tests.support import machine
from tests.support.compare import assert_same, normal, wide
from tests.support.products import E4M3, E5M2, conv, kinds

pytestmark = pytest.mark.usefixtures("h100")

matmul = functools.partial(ops.matmul_forward_jax, implementation="cudnn")


def factor_dtypes(function, *arguments):
    ((step,),) = (choice.steps for choice in cudnn_jax.explain(function, *arguments))
    return [tensor.dtype for tensor in step.operands[:2]]


@pytest.mark.parametrize("dtypes", [(E4M3, E4M3), (E5M2, E4M3)], ids=str)
def test_fp8_kernel_gives_the_dequantised_product_and_its_amax(dtypes):
    a, b = normal(0, (256, 512), dtypes[0]), normal(1, (512, 256), dtypes[1])
    run = functools.partial(matmul, a_scale=0.5, b_scale=3, return_amax=True)
    result, expected = run(a, b), (wide(a) * 0.5) @ (wide(b) * 3)
    assert result.out.dtype == jnp.bfloat16
    assert_same(result.out, expected, 2**-8)
    np.testing.assert_allclose(result.amax, np.abs(expected).max(), rtol=2**-8)
    assert factor_dtypes(run, a, b) == list(dtypes) and "reduce" in kinds(run, a, b)[0]


@pytest.mark.parametrize("implementation", ["cudnn", "xla"])
def test_fp8_result_saturates_and_its_amax_does_not(implementation):
    a, b = normal(0, (72, 64), E4M3), normal(1, (64, 48), E4M3)
    rows, columns = 1 + jnp.arange(72) / 72, 1 + jnp.arange(48) / 48
    options = {"a_scale": rows, "b_scale": columns, "out_scale": 0.05, "out_dtype": E4M3}
    result = matmul(
        a, b, **options, activation="gelu", return_amax=True, implementation=implementation
    )
    exact = wide(jax.nn.gelu(jnp.asarray(wide(a) @ wide(b) * np.outer(rows, columns))))
    assert wide(result.out).max() == 448 < exact.max() / 0.05
    assert_same(result.out, np.minimum(exact / 0.05, 448), 2**-4)
    np.testing.assert_allclose(result.amax, exact.max(), rtol=2**-7)


def test_amax_shows_nan():
    a, b = normal(0, (64, 64)).at[5, 5].set(jnp.nan), normal(1, (64, 64))
    assert jnp.isnan(matmul(a, b, return_amax=True).amax)


@pytest.mark.parametrize(
    ("shape", "dtypes"),
    machine.sampled(
        [
            ((7, 13, 5), (E4M3, E4M3)),
            ((33, 48, 17), (E4M3, E4M3)),
            ((32, 32, 32), (E5M2, E5M2)),
            ((32, 32, 32), ("int8", "int8")),
            ((9, 20, 12), ("float16", "int8")),
            ((32, 32, 32), ("float32", E4M3)),
            ((32, 32, 32), ("bfloat16", "float32")),
        ],
        3,
    ),
    ids=str,
)
def test_any_sizes_and_pairs_of_dtypes(shape, dtypes):
    a, b = (
        (20 * normal(seed, size)).astype(dtype)
        for seed, size, dtype in zip((0, 1), (shape[:2], shape[1:]), dtypes, strict=True)
    )
    assert_same(matmul(a, b, b_scale=2**-6), wide(a) @ wide(b) / 64, 2**-8)


@pytest.mark.parametrize(
    "shapes",
    machine.sampled(
        [[(3, 1, 40, 24), (2, 24, 9)], [(1, 64), (64, 32)], [(64, 1), (1, 8)], [(2, 2), (2, 2)]], 2
    ),
    ids=str,
)
@pytest.mark.parametrize("dtypes", [(E4M3, E5M2), (E5M2, E5M2)], ids=str)
def test_xla_multiplies_fp8_of_any_size(shapes, dtypes):
    a, b = map(normal, (0, 1), shapes, dtypes)
    run = functools.partial(matmul, a, b, a_scale=0.3, implementation="xla")
    out, pull_back = jax.vjp(lambda scale: run(b_scale=scale), jnp.float32(7))
    expected = wide(a) @ wide(b) * 0.3
    assert_same((out, *pull_back(out)), (7 * expected, 7 * np.square(expected).sum()))


@pytest.mark.parametrize("dtype", ["int8", E4M3])
def test_narrow_weights_are_widened_inside_the_kernel(dtype):
    x, weight = normal(0, (2, 24, 128)), (30 * normal(1, (128, 64))).astype(dtype)
    scale = (1 + jnp.arange(64)) / 4096

    def ours(x, scale):
        return matmul(x, weight, b_scale=scale, activation="silu")

    def reference(x, scale):
        dequantised = weight.astype("float32") * scale[None]
        return jax.nn.silu(jnp.matmul(x.astype("float32"), dequantised, precision="highest"))

    (out, pull_back), (exact, expected) = jax.vjp(ours, x, scale), jax.vjp(reference, x, scale)
    assert_same((out, pull_back(out)), (exact, expected(exact)))
    assert factor_dtypes(ours, x, scale) == ["bfloat16", dtype]


@pytest.mark.parametrize("out_dtype", ["bfloat16", E4M3])
def test_fp8_convolution(out_dtype):
    x, weight = normal(0, (2, 12, 12, 32), E4M3), normal(1, (3, 3, 32, 48), E4M3)
    scale, bias = (1 + jnp.arange(48)) / 256, normal(2, (48,))

    def run(x, weight):
        options = {"x_scale": 0.5, "weight_scale": scale, "out_scale": 0.25, "out_dtype": out_dtype}
        return ops.conv_forward_jax(
            x, weight, bias, **options, activation="relu", return_amax=True, implementation="cudnn"
        )

    with jax.default_matmul_precision("highest"), jax.numpy_rank_promotion("allow"):
        exact = conv(
            x.astype("float32") / 2, weight.astype("float32") * scale, bias, activation="relu"
        )
    result = run(x, weight)
    assert_same(result.out, exact * 4, float(jnp.finfo(out_dtype).eps) / 2)
    np.testing.assert_allclose(result.amax, exact.max(), rtol=2**-7)
    assert factor_dtypes(run, x, weight) == [E4M3, E4M3]


def test_quantized_matmul_trains():
    x, target = normal(0, (256, 64)), normal(1, (64, 32)) / 8
    y = (x @ target).astype("float32")
    quantized = functools.partial(matmul, quantize=E4M3)

    def loss(weight):
        return jnp.square(quantized(x, weight.astype("bfloat16")) - y).sum() / len(x)

    @jax.jit
    def train(weight):
        return jax.lax.fori_loop(0, 40, lambda _, w: w - 0.2 * jax.grad(loss)(w), weight)

    assert_same(train(jnp.zeros((64, 32))), target, 2**-4)
    assert factor_dtypes(quantized, x, target) == [E4M3, E4M3]
