"""Over 2**31 elements. Samples are independent, so the first and the last are checked alone."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import pytest

import cudnn_jax
from cudnn_jax import ops
from tests.support.compare import assert_same, normal

pytestmark = pytest.mark.large
SAMPLES, SAMPLE = 2100, (512, 2048)
WEIGHT = (4, SAMPLE[-1])


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: ops.layer_norm_forward_jax(x, w[0], w[1]),
        lambda x, w: ops.rmsnorm_rht_amax_forward_jax(x, w[0]).out,
        lambda x, w: ops.group_norm_forward_jax(x, w[0], activation="silu"),
        lambda x, w: ops.batch_norm_forward_jax(x, w[0]),
        lambda x, _: ops.max_pool_forward_jax(x, 3, padding="SAME"),
        lambda x, _: ops.avg_pool_forward_jax(x, 3, padding="SAME"),
        functools.partial(ops.causal_conv1d_forward_jax, activation="silu"),
    ],
    ids=["layer", "rotated", "group", "batch", "max", "avg", "causal"],
)
def test_samples_beyond_32_bit_offsets(function):
    """Two samples alternate, so that a batch has the statistics of that pair."""
    pair, weight = normal(0, (2, *SAMPLE)), normal(1, WEIGHT, "float32")

    @functools.partial(jax.jit, static_argnums=1)
    def ends(pair, copies):
        x = jnp.tile(pair, (copies, 1, 1))
        out, pull_back = jax.vjp(function, x, weight)
        d_x, d_weight = pull_back(x[:, ::-1])
        return out[:2], out[-2:], d_x[:2], d_x[-2:], d_weight / copies + 1

    with cudnn_jax.config(implementation="triton"):
        actual = ends(pair, SAMPLES // 2)
    with cudnn_jax.config(implementation="xla"):
        assert_same(actual, ends(pair, 1))


def test_a_state_beyond_32_bit_offsets():
    x, weight, slots = normal(0, (2, 8192)), normal(1, (4, 8192)), 90_000
    update = functools.partial(ops.causal_conv1d_update_forward_jax, implementation="triton")
    state = jnp.ones((slots, 3, 8192), jnp.bfloat16)
    result = jax.jit(update, donate_argnums=1)(
        x, state, weight, state_indices=jnp.array([slots - 1, 0])
    )
    expected = update(x, jnp.ones_like(x, shape=(2, 3, 8192)), weight, implementation="xla")
    assert_same([result.out, result.state[-1], result.state[0]], [expected.out, *expected.state])


@pytest.mark.parametrize("context", [contextlib.nullcontext, cudnn_jax.testing.emulate])
@pytest.mark.parametrize(("rows", "experts"), [(2**20 + 512, 2), (2**16, 520)])
def test_groups_beyond_32_bit_offsets(rows, experts, context):
    """Only the last expert has the last rows, and only those have a cotangent."""
    a, b = normal(0, (256, 2048)), normal(1, (1, 2048, 2048)) / 45

    def ends(a, b, sizes, implementation):
        product = functools.partial(ops.grouped_gemm_forward_jax, implementation=implementation)
        out, pull_back = jax.vjp(lambda a, b: product(a, b, sizes), a, b)
        d_a, d_b = pull_back(a)
        return out[-256:], d_a[-256:], d_b[-1]

    @jax.jit
    def large(a, b):
        sizes = jnp.zeros(experts, int).at[0].set(rows - 256).at[-1].set(256)
        a, b = (
            jnp.pad(x, [(n - len(x), 0)] + [(0, 0)] * (x.ndim - 1))
            for x, n in ((a, rows), (b, experts))
        )
        return ends(a, b, sizes, "triton")

    with context():
        assert_same(large(a, b), ends(a, b, [256], "xla"))
