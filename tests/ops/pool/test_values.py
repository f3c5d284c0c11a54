import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cudnn_jax import ops
from tests.support import machine
from tests.support.compare import normal, wide
from tests.support.own_kernels import assert_compiles, assert_matches, configuration, with_gradients

linen = pytest.importorskip("flax.linen")


def pair(kind, window, implementation="triton", **options):
    ours, flax = getattr(ops, f"{kind}_pool_forward_jax"), getattr(linen, f"{kind}_pool")
    return (
        lambda inputs: ours(inputs["x"], window, **options, implementation=implementation),
        lambda inputs: flax(inputs["x"], window, **options),
    )


@pytest.mark.parametrize("seed", machine.sampled(range(36), 5))
def test_random_cases_equal_flax(seed):
    rng, axes = np.random.default_rng(seed), seed % 3 + 1
    window, strides = (tuple(rng.integers(1, 5 - (axes > 2), axes).tolist()) for _ in range(2))
    explicit = [tuple(rng.integers(0, size, 2).tolist()) for size in window]
    options = {
        "strides": strides,
        "padding": ["VALID", "SAME", explicit, explicit][rng.integers(4)],
    }
    kind = ("max", "avg")[seed % 2]
    if kind == "avg":
        options["count_include_pad"] = bool(rng.integers(2))
    shape = (*[2, 3][: rng.integers(3)], *rng.integers(4, 9, axes), rng.choice([1, 3, 16, 264]))
    if len(shape) > axes + 2 and options["padding"] is explicit:  # Flax fails on that.
        shape = shape[1:]
    dtype = rng.choice(["bfloat16", "float16", "float32"])
    x = jnp.round(normal(seed, shape, dtype) * 2)  # With many ties.
    with configuration(seed):
        assert_matches(*pair(kind, window, **options), {"x": x})


@pytest.mark.parametrize("kind", ["max", "avg"])
@pytest.mark.parametrize("implementation", ["triton", "xla"])
def test_a_window_of_more_than_128(kind, implementation):
    with configuration(0):
        functions = pair(kind, (12, 13), implementation, strides=(7, 13))
        assert_matches(*functions, {"x": normal(0, (1, 19, 13, 8))})


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("kind", ["max", "avg"])
@pytest.mark.parametrize("padding", ["VALID", "SAME", ((3, 0), (0, 4))], ids=str)
def test_nan_infinities_and_windows_of_only_padding(kind, padding):
    values = np.float32([np.nan, np.inf, -np.inf, -np.inf, -np.inf, 0, 1, 1])
    inputs = {"x": jnp.asarray(np.random.default_rng(0).choice(values, (2, 7, 6, 16)))}
    ours, flax = pair(kind, (3, 2), strides=(2, 1), padding=padding)
    for actual, expected in zip(
        *(jax.tree.leaves(with_gradients(f, inputs)) for f in (ours, flax)), strict=True
    ):
        np.testing.assert_allclose(actual, expected, 1e-6, 1e-6)
    saved = [
        ops.max_pool_forward_jax(
            inputs["x"], (3, 2), padding=padding, return_residual=True, implementation=name
        )[1]
        for name in ("triton", "xla")
    ]
    jax.tree.map(np.testing.assert_array_equal, *saved)


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("kind", ["max", "avg"])
@pytest.mark.parametrize("shape", [(0, 5, 4), (2, 2, 4), (2, 5, 0)], ids=str)
def test_empty_arrays_and_results(kind, shape):
    ours, flax = pair(kind, (3,))
    out, gradients = with_gradients(ours, {"x": normal(0, shape)})
    assert out.shape == flax({"x": jnp.zeros(shape)}).shape and not wide(gradients["x"]).any()


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"x": np.ones((2, 5, 5, 3), int)}, TypeError, "x must have one of the dtypes"),
        ({"x": np.ones((5, 3))}, ValueError, r"x must be \[\*batch"),
        ({"window": (2, 2, 2, 2)}, ValueError, "1 to 3 axes"),
        ({"window": 0}, ValueError, "window must be a positive int"),
        ({"strides": (1, 1, 1)}, ValueError, "strides must have one entry"),
        ({"padding": "FULL"}, ValueError, "padding must be one of"),
        ({"padding": -1}, ValueError, "padding may not be negative"),
        ({"count_include_pad": 1}, TypeError, "count_include_pad must be a Python bool"),
    ],
)
def test_bad_arguments(changes, error, words):
    with pytest.raises(error, match=words):
        ops.avg_pool_forward_jax(**{"x": np.ones((2, 5, 5, 3)), "window": 2} | changes)


@pytest.mark.parametrize(("kind", "options"), [("max", {}), ("avg", {"count_include_pad": False})])
def test_kernels_compile(kind, options):
    ours, _ = pair(kind, (3, 3), strides=(2, 2), padding="SAME", **options)
    assert_compiles(functools.partial(with_gradients, ours), {"x": normal(0, (2, 8, 8, 16))})
