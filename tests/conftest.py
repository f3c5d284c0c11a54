import os

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# XLA would spend ten times as long tuning the references' matrix products as the tests take.
os.environ.setdefault("XLA_FLAGS", "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false")

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_rank_promotion", "raise")
pytest.register_assert_rewrite("tests.support")

from tests.support import machine  # noqa: E402


def pytest_runtest_setup(item):
    if not machine.HAS_GPU and (item.get_closest_marker("gpu") or item.get_closest_marker("large")):
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture
def kernels():
    """Makes implementation="cudnn" work: for real on a GPU, and in emulation elsewhere."""
    with machine.kernels():
        yield
