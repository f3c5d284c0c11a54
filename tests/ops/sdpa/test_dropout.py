"""Dropout's masks. With q = 0 and v the identity, the output is the mask."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import cudnn_jax
from cudnn_jax import ops
from cudnn_jax._primitive import apply
from cudnn_jax.ops._sdpa import arguments
from tests.support.attention import Case, assert_matches
from tests.support.compare import assert_same, normal, wide
from tests.support.transforms import emulated_devices, make_mesh

pytestmark = pytest.mark.usefixtures("kernels")

SIZE = 64
QUERIES_PER_MASK = 4  # As cuDNN 9.19 draws them on an H100.
Q = np.zeros((2, SIZE, 4, SIZE), jnp.bfloat16)
V = np.broadcast_to(np.eye(SIZE, dtype=jnp.bfloat16)[:, None], Q.shape)
both = pytest.mark.parametrize("implementation", ["cudnn", "xla"])


def attend(key, q=Q, v=V, implementation="cudnn"):
    return ops.sdpa_forward_jax(
        q, q, v, dropout_rate=0.25, dropout_key=key, implementation=implementation
    )


def masks(out):
    """One for each lane, sequence and head."""
    return np.moveaxis(wide(out) != 0, -2, -3).reshape(-1, SIZE * SIZE)


def assert_independent(masks):
    """Within 6 standard deviations of the rate, and of no correlation."""
    draws = masks.shape[1] / QUERIES_PER_MASK
    assert abs(masks.mean() - 0.75) < 6 * (0.75 * 0.25 / draws / len(masks)) ** 0.5
    assert np.abs(np.corrcoef(masks) - np.eye(len(masks))).max() < 6 / draws**0.5


def both_masks(key, q=Q, v=V):
    """The forward pass's, and the backward pass's, which the gradient of v shows transposed."""
    out, pull_back = jax.vjp(lambda v: attend(key, q, v), v)
    return out, pull_back(v)[0].swapaxes(1, 3)


@both
def test_the_key_decides_the_mask(implementation):
    run = jax.jit(functools.partial(attend, implementation=implementation))
    first = run(jax.random.key(0))
    built = cudnn_jax.cache_info().built
    again, second = run(jax.random.key(0)), run(jax.random.key(1))
    assert run._cache_size() == 1 and cudnn_jax.cache_info().built == built
    np.testing.assert_array_equal(wide(first), wide(again))
    np.testing.assert_array_equal(wide(first), wide(run(jax.random.PRNGKey(0))))
    assert_independent(masks(np.stack([first, second])))
    np.testing.assert_allclose(np.unique(wide(first)), [0, 1 / SIZE / 0.75], rtol=2**-7)


def test_a_small_rate_is_not_rounded():
    q, v = (np.tile(x, (32, 1, 1, 1)) for x in (Q, V))
    out = ops.sdpa_forward_jax(
        q, q, v, dropout_rate=0.01, dropout_key=jax.random.key(0), implementation="cudnn"
    )
    assert abs(1 - masks(out).mean() - 0.01) < 6 * (0.01 * QUERIES_PER_MASK / out.size) ** 0.5


def test_vmap_equals_a_loop():
    keys = jax.random.split(jax.random.key(0), 3)
    out, backward = jax.vmap(both_masks)(keys)
    assert_independent(masks(out))
    np.testing.assert_array_equal(masks(out), masks(backward))
    np.testing.assert_array_equal(wide(out), wide(jnp.stack([attend(key) for key in keys])))


def test_vmap_over_the_backward_pass_alone():
    out, pull_back = jax.vjp(lambda v: attend(jax.random.key(0), v=v), V)
    for gradient in jax.vmap(pull_back)(jnp.stack([V, V]))[0]:
        np.testing.assert_array_equal(masks(out), masks(gradient.swapaxes(1, 3)))


def test_backward_function_uses_the_same_mask():
    options = {"dropout_rate": 0.25, "dropout_key": jax.random.key(0), "implementation": "cudnn"}
    out, lse = ops.sdpa_forward_jax(Q, Q, V, **options, return_residual=True)
    d_value = ops.sdpa_backward_jax(V, out, lse, Q, Q, V, **options).value
    np.testing.assert_array_equal(masks(out), masks(d_value.swapaxes(1, 3)))


@pytest.mark.parametrize("setting", [AxisType.Auto, AxisType.Explicit, "shard_map"], ids=str)
def test_the_shards_of_one_call_differ(setting):
    with emulated_devices() as devices:
        mesh = make_mesh(devices, (2, 2), AxisType.Auto if setting == "shard_map" else setting)
        run, spec = both_masks, P("x", None, "y")
        if setting == "shard_map":
            run = jax.shard_map(run, mesh=mesh, in_specs=(P(), spec, spec), out_specs=spec)
        with jax.set_mesh(mesh):
            given = jax.random.key(0), *jax.device_put((Q, V), spec)
            out, backward = jax.jit(run)(*given)
            assert {c.operands["seeds"].shape for c in cudnn_jax.explain(run, *given)} == {
                (1, 2, 2)
            }
    assert_independent(masks(out))
    np.testing.assert_array_equal(masks(out), masks(backward))


def test_both_passes_are_split_alike():
    case = Case(bias="nts", dropout=0.25, head_dim=128)
    with cudnn_jax.config(workspace_limit=80_000):
        assert_matches(case.inputs(), case.options())
        (choice,) = cudnn_jax.explain(
            lambda x: ops.sdpa_forward_jax(**x, **case.options()), case.inputs()
        )
    assert len(choice.steps) == 4


def test_a_backward_pass_that_is_launched_otherwise_gives_nan():
    call = arguments.parse(Q, Q, V, dropout_rate=0.25, dropout_key=jax.random.key(0))
    outputs = apply.forward(
        call.op,
        call.inputs,
        call.options,
        implementation="cudnn",
        checkpoint_name="",
        extras=["lse", "draw"],
    )
    operands = call.inputs | outputs | {"d_out": V}
    for row, is_spoilt in ((0, False), (1, True)):
        one_row = {name: x[row : row + 1] for name, x in operands.items()}
        gradients = apply.backward(
            call.op, one_row, call.options, implementation="cudnn", wanted=["value"]
        )
        assert (np.isnan(wide(gradients["value"])) == is_spoilt).all()


def test_a_refused_backward_pass_takes_the_forward_pass_with_it():
    q = normal(0, (1, 16, 2, 8), "float32")

    def gradient(implementation):
        return jax.grad(lambda q: attend(jax.random.key(0), q, q, implementation).sum())

    assert [c.implementation for c in cudnn_jax.explain(gradient(None), q)] == ["triton"] * 2
    assert_same(gradient(None)(q), gradient("triton")(q), 2**-9)


def test_what_only_the_definition_could_finish_is_an_error():
    def loss(q, slopes):
        options = {"dropout_rate": 0.25, "dropout_key": jax.random.key(0), "alibi_slopes": slopes}
        return ops.sdpa_forward_jax(q, q, q, **options).astype("float32").sum()

    with pytest.raises(cudnn_jax.UnsupportedError, match="no gradient for alibi_slopes"):
        jax.grad(loss, 1)(V, jnp.ones(4))
    with pytest.raises(cudnn_jax.UnsupportedError, match="no second derivative"):
        jax.grad(lambda q: jax.grad(loss)(q, jnp.ones(4)).astype("float32").sum())(V)
