import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cudnn_jax
from cudnn_jax import ops
from tests.support import machine
from tests.support.compare import normal, wide
from tests.support.norms import activate
from tests.support.own_kernels import (
    assert_compiles,
    assert_matches,
    assert_rounded,
    configuration,
    with_gradients,
)

convolve, update = ops.causal_conv1d_forward_jax, ops.causal_conv1d_update_forward_jax


def walk(ids, width, states):
    """Token by token, the rows of (x, initial states, a zero) in each window and final state."""
    (batch, length), reach = ids.shape, width - 1
    initial = batch * length + np.arange(batch * states * reach).reshape(batch, states, reach)
    windows, final = np.full((batch, length, width), -1), initial.copy()
    for b in range(batch):
        for t, name in enumerate(ids[b]):
            if t == 0 or name != ids[b, t - 1]:
                has_state = 0 <= name < states and name not in ids[b, :t]
                history = list(initial[b, name]) if has_state else [-1] * reach
            if name != -1:
                history.append(b * length + t)
                windows[b, t] = history[-width:]
                if 0 <= name < states:
                    final[b, name] = history[len(history) - reach :]
    return windows, final


def reference(inputs, ids, states, activation):
    x, weight = inputs["x"], inputs["weight"]
    (batch, _, channels), width = x.shape, len(weight)
    initial = inputs.get("initial_state", jnp.zeros((batch, states, width - 1, channels)))
    rows = jnp.concatenate([a.reshape(-1, channels) for a in (x, initial, jnp.zeros(channels))])
    windows, final = walk(ids, width, states)
    z = jnp.einsum("btwd,wd->btd", rows[windows], weight.reshape(width, channels))
    z += inputs["bias"][None, None] if "bias" in inputs else 0
    return jnp.where((ids == -1)[..., None], 0, activate(activation, z)), rows[final]


def random_case(seed):
    rng = np.random.default_rng(seed)
    is_packed, has_state = seed % 2, seed % 4 > 1
    batch, length = int(rng.integers(1, 4)), int(rng.choice([1, 2, 9, 37, 70]))
    width, channels = int(rng.choice([2, 3, 4, 4, 4, 7])), int(rng.choice([1, 5, 64, 520]))
    states, ids = (
        (5, np.repeat(rng.integers(-1, 7, 999), rng.integers(1, 7, 999)))
        if is_packed
        else (1, None)
    )
    ids = (
        ids[: batch * length].reshape(batch, length)
        if is_packed
        else np.zeros((batch, length), int)
    )
    dtype = rng.choice(["bfloat16", "float16", "float32"])
    inputs = {"x": normal(0, (batch, length, channels), dtype)}
    weight = [(width, channels), (width, 1, channels)][rng.integers(2)]
    inputs["weight"] = normal(1, weight, rng.choice([dtype, "float32"]))
    inputs |= {"bias": normal(2, (channels,), dtype)} if rng.integers(2) else {}
    if has_state:
        inputs["initial_state"] = normal(
            3, (batch, *[states] * is_packed, width - 1, channels), dtype
        )
    activation = rng.choice([None, "silu", "silu", "relu"])
    options = {"segment_ids": ids, "num_segments": states} if is_packed else {}

    def ours(inputs, implementation="triton"):
        chosen = {"activation": activation, "implementation": implementation}
        result = convolve(**inputs, **options, **chosen, return_final_state=True)
        return result.out, result.final_state

    def expected(inputs):
        out, final = reference(inputs, ids, states, activation)
        return out, final if is_packed else final[:, 0]

    return ours, expected, inputs


@pytest.mark.parametrize("seed", machine.sampled(range(32), 6))
def test_random_cases(seed):
    with configuration(seed // 4):
        assert_matches(*random_case(seed), roundings=2)  # The final state's cotangent is added.


@pytest.mark.parametrize("seed", machine.sampled(range(12), 3))
def test_the_definition(seed):
    ours, expected, inputs = random_case(seed)
    assert_matches(functools.partial(ours, implementation="xla"), expected, inputs, roundings=4)


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize(("width", "length"), [(1, 20), (32, 40), (4, 0)])
def test_extreme_widths_and_no_tokens(width, length):
    inputs = {"x": normal(0, (2, length, 8)), "weight": normal(1, (width, 8))}
    assert_matches(
        lambda inputs: convolve(**inputs, implementation="triton"),
        lambda inputs: reference(inputs, np.zeros((2, length), int), 1, None)[0],
        inputs,
    )


@pytest.mark.usefixtures("kernels")
def test_more_taps_than_the_kernel_takes():
    with pytest.warns(cudnn_jax.FallbackWarning, match="at most 32 taps"):
        assert convolve(jnp.ones((1, 40, 2)), jnp.ones((33, 2)))[0, -1, 0] == 33


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("implementation", ["triton", "xla"])
def test_nan_crosses_no_boundary_and_leaves_no_padding(implementation):
    ids = np.array([[1, 1, 1, 0, 0, 2, 2, 2, 2, 0, 3, 3]])
    options = {"segment_ids": ids, "padding_segment_id": 0, "implementation": implementation}
    inputs = {"x": normal(0, (1, 12, 8)), "weight": normal(1, (4, 8))}
    run = functools.partial(with_gradients, lambda x: convolve(**x, **options, activation="silu"))

    def spoilt(name):
        return run(inputs | {"x": jnp.where((ids == name)[..., None], jnp.nan, inputs["x"])})

    clean, (out, gradients) = run(inputs), spoilt(2)
    assert_rounded(spoilt(0), clean, 0)
    assert_rounded(
        [out[ids != 2], gradients["x"][ids != 2]], [clean[0][ids != 2], clean[1]["x"][ids != 2]], 0
    )


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("implementation", ["triton", "xla"])
@pytest.mark.parametrize(("depth", "channels"), [(3, 520), (4, 3)])
def test_decoding_continues_a_prefill(depth, channels, implementation):
    x, weight, bias = normal(0, (3, 9, channels)), normal(1, (4, channels)), normal(2, (channels,))
    options = {"activation": "silu", "implementation": implementation}
    whole = convolve(x, weight, bias, **options)
    prefill = convolve(x[:, :5], weight, bias, **options, return_final_state=True)
    before = normal(3, (5, depth, channels)).at[np.array([4, 0, 2]), -3:].set(prefill.final_state)

    def step(state, x):
        x = jnp.concatenate([x, x[:2]])
        result = update(x, state, weight, bias, state_indices=[4, 0, 2, -1, 5], **options)
        return result.state, result.out

    after, outs = jax.lax.scan(step, before, x[:, 5:].swapaxes(0, 1))
    assert_rounded(outs[:, :3].swapaxes(0, 1), whole[:, 5:], 2)
    assert not outs[:, 3:].any()
    expected = before.at[np.array([4, 0, 2])].set(x[:, -depth:])
    np.testing.assert_array_equal(wide(after), wide(expected))


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("slots", [2, 3])
def test_update_with_no_indices_and_under_vmap(slots):
    x, state, weight = normal(0, (4, 2, 8)), normal(1, (4, slots, 3, 8)), normal(2, (4, 8))
    actual, expected = (
        jax.vmap(functools.partial(update, weight=weight, implementation=name))(x, state)
        for name in ("triton", "xla")
    )
    assert_rounded(actual, expected, 2)
    assert (actual.state[:, :2, -1] == x).all() and (actual.state[:, 2:] == state[:, 2:]).all()


@pytest.mark.gpu
def test_update_is_in_place():
    x, state, weight = normal(0, (2, 512)), normal(1, (64, 3, 512)), normal(2, (4, 512))
    step = jax.jit(functools.partial(update, implementation="triton"), donate_argnums=1)
    assert " copy(" not in step.lower(x, state, weight).compile().as_text()
    address = state.unsafe_buffer_pointer()
    assert step(x, state, weight).state.unsafe_buffer_pointer() == address


X, IDS = np.ones((2, 5, 3), np.float32), np.zeros((2, 5), int)


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"x": X[0]}, ValueError, r"x must be \[B, T, D\]"),
        ({"weight": np.ones((3, 4))}, ValueError, r"weight must be \[W, D\]"),
        ({"bias": np.ones(4)}, ValueError, "bias must have the shape"),
        ({"activation": "swoosh"}, ValueError, "activation must be one of"),
        ({"initial_state": X}, ValueError, "initial_state must have the shape"),
        ({"initial_state": X[:, :3].astype("float16")}, TypeError, "initial_state must have the d"),
        ({"initial_state": X[:, :3], "segment_ids": IDS}, ValueError, r"\[B, S, W - 1, D\]"),
        ({"segment_ids": IDS[0]}, ValueError, "segment_ids must have the shape"),
        ({"segment_ids": IDS * 1.0}, TypeError, "segment_ids must hold integers"),
        ({"segment_ids": IDS, "return_final_state": True}, ValueError, "num_segments must say"),
        ({"num_segments": 2}, ValueError, "num_segments needs segment_ids"),
    ],
)
def test_bad_arguments(changes, error, words):
    with pytest.raises(error, match=words):
        convolve(**{"x": X, "weight": np.ones((4, 3))} | changes)


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"state": X[:, :2]}, ValueError, "L >= 3"),
        ({"state": X[:1]}, ValueError, "a slot for each of 2 rows"),
        ({"state": X.astype("float16")}, TypeError, "state must have the dtype of x"),
        ({"state_indices": [0]}, ValueError, "state_indices must have the shape"),
    ],
)
def test_bad_arguments_of_an_update(changes, error, words):
    with pytest.raises(error, match=words):
        update(**{"x": X[:, 0], "state": X, "weight": np.ones((4, 3))} | changes)


@pytest.mark.parametrize("seed", [0, 3])
def test_kernels_compile(seed):
    ours, _, inputs = random_case(seed)
    assert_compiles(functools.partial(with_gradients, ours), inputs)


def test_the_update_compiles():
    assert_compiles(functools.partial(update, state_indices=[1, 0]), X[:, 0], X, np.ones((4, 3)))


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize(("width", "length"), machine.sampled([(4, 1), (4, 3), (2, 8), (8, 4)], 4))
def test_a_few_tokens_after_a_state(width, length, is_packed):
    """The loop is then unrolled whole, and Triton's compiler fails on a load in a dead branch."""
    ids = np.zeros((2, length), int)
    state = normal(2, (2, *[1] * is_packed, width - 1, 512))
    inputs = {"x": normal(0, (2, length, 512)), "weight": normal(1, (width, 512))}
    inputs["initial_state"] = state

    def ours(inputs):
        return convolve(**inputs, segment_ids=ids if is_packed else None, implementation="triton")

    assert_compiles(functools.partial(with_gradients, ours), inputs)
    with machine.kernels():
        assert_matches(ours, lambda inputs: reference(inputs, ids, 1, None)[0], inputs)


def test_a_wide_id_does_not_wrap_around_to_a_state():
    with jax.enable_x64():
        options = {"segment_ids": np.full((2, 5), 2**32), "num_segments": 1}
        result = convolve(X, X[0], **options, return_final_state=True, implementation="xla")
    assert not result.final_state.any()
