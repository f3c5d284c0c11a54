import jax
import pytest


@pytest.fixture(autouse=True)
def _as_flax_needs(kernels):
    with jax.numpy_rank_promotion("allow"):
        yield
