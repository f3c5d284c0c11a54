"""Random arrays, and comparisons whose tolerance has a reason."""

import jax
import jax.numpy as jnp
import numpy as np


def normal(seed, shape, dtype=jnp.bfloat16):
    values = np.random.default_rng(seed).standard_normal(shape, np.float32)
    return jnp.asarray(values.astype(dtype))


def wide(x):
    return np.asarray(x).astype(np.float64)


def rms(x):
    return np.sqrt(np.square(x).sum() / max(x.size, 1))


def assert_as_good_as(actual, plain, exact, name="", term_size=1):
    """`actual` is at most twice as far from `exact` as `plain`, a naive 16-bit computation, is."""
    assert actual.shape == exact.shape, name
    epsilon = float(jnp.finfo(plain.dtype).eps)
    actual, plain, exact = wide(actual), wide(plain), wide(exact)
    assert np.isfinite(actual).all(), f"{name}: {(~np.isfinite(actual)).sum()} are not finite"
    # On a few elements `plain` can be exact by luck, so there two units of rounding are added:
    # of the result, or of the terms of about `term_size` that cancelled in it.
    terms = np.where(exact == 0, 0, np.maximum(np.abs(exact), term_size))
    luck = 2 * epsilon * terms * (np.count_nonzero(exact) < 1000)
    float32_noise = 1e-4  # All that is left where terms cancel to 0.
    for norm in (rms, lambda x: np.abs(x).max(initial=0)):
        error, allowed = norm(actual - exact), 2 * norm(plain - exact) + norm(luck)
        assert error <= allowed + float32_noise, f"{name}: error {error:.3g}, allowed {allowed:.3g}"


def assert_same(actual, expected, tolerance=2 * 2**-7):
    """Two trees agree to two units in bfloat16's last place, relative to their size."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, a), e in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
    ):
        where = jax.tree_util.keystr(path)
        assert a.shape == e.shape, where
        assert rms(wide(e)) > 0, f"{where}: comparing zeros shows nothing"
        assert rms(wide(a) - wide(e)) <= tolerance * rms(wide(e)), where
