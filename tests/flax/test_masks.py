"""Descriptions against Flax's arrays: as arrays, and in attention."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import cudnn_jax
from tests.support import machine
from tests.support.compare import assert_same, normal
from tests.support.layers import OURS, step

ours = OURS[nn]
LENGTH = 12


def masks(module, batch, seed=0):
    """With padding and ids in any pattern, and unequal for queries and keys."""
    rng, shape = np.random.default_rng(seed), (2, *batch, LENGTH)
    real, ids = rng.random(shape) < 0.8, rng.integers(-1, 1, shape)
    return {
        "causal": module.make_causal_mask(real[0]),
        "padding": module.make_attention_mask(*(3 * real)),
        "keys": module.make_attention_mask(np.ones((*batch, 1)), ~real[0], jnp.logical_and),
        "segments": module.make_attention_mask(*ids, jnp.equal),
        "floats": module.make_attention_mask(*(ids / 2), jnp.equal),
        "other": module.make_attention_mask(*ids, jnp.less_equal),
        "array": rng.random((*batch, 2, LENGTH, LENGTH)) < 0.8,
    }


def combined(module, names, batch=(2,)):
    return module.combine_masks(None, *map(masks(module, batch).get, names.split()))


@pytest.mark.parametrize("names", [*masks(nn, ()), "causal padding segments array"])
def test_description_gives_flaxs_array(names):
    mask, expected = combined(ours, names), combined(nn, names)
    assert (mask.shape, mask.ndim, mask.dtype) == (expected.shape, expected.ndim, expected.dtype)
    np.testing.assert_array_equal(mask, expected)


@pytest.mark.parametrize(
    "use",
    [
        lambda m: jnp.where(m, 0, -1e9),
        lambda m: (1 - m) * -1e9 + jnp.ones(()) * m,
        lambda m: (m > 0) | (m == 0)[..., :1, :],
        lambda m: m.astype(bool).sum(-1) + m.size + len(m),
        lambda m: nn.combine_masks(m, jnp.ones((2, 1, 1, LENGTH))),
        lambda m: nn.dot_product_attention(*jnp.ones((3, 2, LENGTH, 1, 4)), mask=m),
        lambda m: jnp.asarray(jax.vmap(lambda m: m)(m)),
    ],
)
def test_description_serves_as_an_array(use):
    mask, expected = (combined(module, "causal padding") for module in (ours, nn))
    np.testing.assert_array_equal(jax.jit(use)(mask), use(expected))


def test_flaxs_other_arguments():
    x, options = np.ones((2, 5)), {"extra_batch_dims": 2, "dtype": bool}
    for name, inputs in (("make_causal_mask", [x]), ("make_attention_mask", [x[0], x[:, :3]])):
        mask, expected = (getattr(m, name)(*inputs, **options) for m in (ours, nn))
        np.testing.assert_array_equal(mask, np.asarray(expected), strict=True)
    assert ours.combine_masks(None, None) is None


@pytest.mark.parametrize(
    ("names", "batch", "options", "operands"),
    machine.sampled(
        [
            ("causal", (2,), {"implementation": "cudnn"}, ""),
            ("causal padding", (2,), {"implementation": "cudnn"}, "mask"),
            (
                "causal segments padding",
                (2, 2),
                {"local_window_size": 4},
                "mask segments positions",
            ),
            ("padding keys", (), {"alibi_slopes": np.array([0.5, 0.25])}, "mask positions"),
            ("floats other", (2,), {"implementation": "cudnn"}, "mask"),
            ("segments segments array", (2,), {}, "mask segments positions"),
            ("causal", (2,), {"query_positions": -np.arange(-LENGTH, 0)}, "mask positions"),
            ("segments", (2,), {"is_causal": True}, "segments positions"),
        ],
        2,
    ),
    ids=str,
)
def test_attention_takes_the_fused_form_and_equals_that_of_the_array(
    names, batch, options, operands
):
    def attend(mask, x, **changes):
        chosen = {"implementation": "triton", "mask": mask} | options | changes
        return step(lambda p, s, x: (ours.dot_product_attention(*x, **chosen), s), (), (), x)

    x, mask = normal(0, (3, *batch, LENGTH, 2, 16)), combined(ours, names, batch)
    array = combined(nn, names, batch)
    expected = jax.jit(functools.partial(attend, implementation="xla"))(array, x.astype("float32"))
    assert_same(jax.jit(attend)(mask, x), expected)
    (choice,) = cudnn_jax.explain(lambda *xs: attend(*xs, implementation=None)[0], mask, x)
    if "padding" in names and options.get("implementation") != "cudnn":
        assert choice.operands["mask"].shape[-2] == 1
    found = {name.rpartition("_")[2] for name in choice.operands}
    if options.get("implementation") != "cudnn" or not operands:
        assert found & {"mask", "segments", "positions"} == set(operands.split())


def test_description_passes_through_remat_and_scan():
    class Block(nn.Module):
        module: object

        @nn.compact
        def __call__(self, x, mask):
            return self.module.MultiHeadAttention(2, dtype="bfloat16")(x, mask=mask), None

    def run(module):
        rules = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
        blocks = nn.scan(nn.remat(Block), **rules, in_axes=nn.broadcast, length=2)(module)
        x = normal(0, (2, LENGTH, 16))
        return jax.jit(blocks.init_with_output)(jax.random.key(0), x, combined(module, "causal"))[0]

    assert_same(run(ours), run(nn))


def test_bad_masks_are_named():
    x, mask = normal(0, (2, 5, 2, 8)), combined(ours, "causal")
    with pytest.raises(ValueError, match=r"^mask must broadcast"):
        OURS[nnx].dot_product_attention(x, x, x, mask=mask)
    with pytest.raises(ValueError, match=r"^masks must have one rank"):
        ours.combine_masks(mask, np.ones((LENGTH, LENGTH)))
