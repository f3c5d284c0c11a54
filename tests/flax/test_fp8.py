import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from tests.support.compare import assert_same, normal
from tests.support.layers import OURS, both_apis, build, step
from tests.support.transforms import emulated_devices

FP8 = {"fp8": True, "dtype": "bfloat16", "implementation": "triton"}
ROUNDING = 2**-3  # e5m2's last place is a quarter.


@both_apis
def test_scales_follow_the_recent_calls(api):
    x = normal(0, (2, 32, 64)) * 2000  # Beyond FP8's range.
    ours = build(OURS[api], "Dense", x, 32, **FP8, amax_history_length=3)
    run = jax.jit(functools.partial(step, ours.apply))
    _, state, _ = run(ours.params, ours.state, x)
    out, state, gradients = run(ours.params, state, 1.5 * x)
    flaxs = build(api, "Dense", x, 32)
    expected = jax.jit(functools.partial(step, flaxs.apply))(*flaxs[:2], 1.5 * x)
    assert_same((out, gradients), expected[::2], ROUNDING)

    _, state, _ = run(ours.params, state, x.at[0, 0, 0].set(jnp.inf))
    inputs, kernels = jax.tree.leaves(state)[0].T
    np.testing.assert_array_equal(inputs, [abs(1.5 * x).max()] * 2 + [0])
    np.testing.assert_array_equal(kernels, abs(jax.tree.leaves(ours.params)[1]).max())
    for _ in range(2):
        _, state, _ = run(ours.params, state, x)
    np.testing.assert_array_equal(jax.tree.leaves(state)[0][:, 0], abs(x).max())


@pytest.mark.parametrize(("api", "length"), [(nnx, 0), (nn, 16)], ids=["nnx", "linen"])
def test_with_no_state_each_call_finds_its_scales(api, length):
    x = normal(0, (32, 64)) * 2000
    ours = build(OURS[api], "Dense", x, 32, **FP8, amax_history_length=length)
    flaxs = build(api, "Dense", x, 32)
    assert_same(jax.jit(ours.apply)(*flaxs[:2], x), flaxs.apply(*flaxs[:2], x), 2**-4)


def test_nnx_leaves_the_history_alone_in_evaluation():
    layer, x = OURS[nnx].Linear(64, 32, **FP8, rngs=nnx.Rngs(0)), normal(0, (32, 64)) * 2000
    view = nnx.view(layer, use_running_average=True)
    layer.eval()
    for each in (view, layer):
        assert_same(jax.jit(each.__call__)(x), x @ layer.kernel[...], 2**-4)
    assert not layer.amax_history[...].any()


def test_the_shards_of_shard_map_keep_one_history():
    with emulated_devices() as devices, jax.set_mesh(jax.sharding.Mesh(devices[:2], "data")):
        layer = build(OURS[nnx], "Dense", x := normal(0, (32, 64)), 32, **FP8)
        specs = jax.P(), jax.P(), jax.P("data")
        run = jax.shard_map(layer.apply, in_specs=specs, out_specs=specs[:0:-1])
        _, state = jax.jit(run)(*layer[:2], x)
        assert state["amax_history"][-1, 0] == abs(x).max()


def test_64_bit_mode():
    x = normal(0, (32, 64))
    ours, flaxs = build(OURS[nnx], "Dense", x, 32, **FP8), build(nnx, "Dense", x, 32)
    with jax.enable_x64():
        out, state, _ = jax.jit(functools.partial(step, ours.apply))(*ours[:2], x)
    assert_same(out, flaxs.apply(*flaxs[:2], x)[0], ROUNDING)
    assert state["amax_history"].dtype == jnp.float32
