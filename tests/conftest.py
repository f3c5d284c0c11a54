import gc
import importlib.metadata
import importlib.util
import os
import shutil
import sys

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("CUDNN_JAX_AUTOTUNE", "0")  # The tests of tuning turn it on.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Its idle threads spin on other workers' cores.
# XLA would spend longer on tuning and optimising the references than the tests take.
if "XLA_FLAGS" not in os.environ:
    os.environ["XLA_FLAGS"] = (
        "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false "
        f"--xla_backend_optimization_level={1 if shutil.which('nvidia-smi') else 0} "
        "--xla_llvm_disable_expensive_passes=true --xla_cpu_multi_thread_eigen=false "
        "--xla_cpu_parallel_codegen_split_count=1"
    )
    jaxlib = importlib.metadata.version("jaxlib")
    if jaxlib.startswith("0.10."):  # Later ones lack the flag.
        os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
    if jaxlib.startswith(("0.11.2", "0.12.0")):  # They would sum some products in bfloat16.
        os.environ["XLA_FLAGS"] += " --xla_cpu_experimental_ynn_fusion_type="

if library := os.environ.get("CUDNN_JAX_TEST_EXTENSION"):  # In place of the installed one.
    spec = importlib.util.spec_from_file_location("cudnn_jax._runtime._extension", library)
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_rank_promotion", "raise")
pytest.register_assert_rewrite("tests.support")

from cudnn_jax._primitive import emulation  # noqa: E402
from cudnn_jax._runtime import native  # noqa: E402
from tests.support import machine  # noqa: E402


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="with no GPU, run whole sweeps too")


def pytest_configure(config):
    # In pyproject.toml, this would import the package before the variables above are set.
    config.addinivalue_line("filterwarnings", "error::cudnn_jax.FallbackWarning")


def pytest_collection_finish():
    if not machine.HAS_GPU:  # Emulation makes so many objects that collecting takes 7% of its time.
        gc.freeze()
        gc.set_threshold(100_000, 20, 20)


def pytest_runtest_setup(item):
    spared = (mark.kwargs.get("but", ()) for mark in item.iter_markers("thorough"))
    is_slow = any(item.originalname not in names for names in spared)
    if is_slow and not (machine.HAS_GPU or item.config.getoption("thorough")):
        pytest.skip("slow in emulation; pass --thorough")
    if not machine.HAS_GPU and any(map(item.get_closest_marker, ("gpu", "large", "stress"))):
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(autouse=True, scope="module")
def _forget_compiled_programs():
    """Thousands of them would take gigabytes, and slow the garbage collector."""
    yield
    jax.clear_caches()


@pytest.fixture
def kernels():
    """Makes implementation="cudnn" work: for real on a GPU, and in emulation elsewhere."""
    with machine.kernels():
        yield


@pytest.fixture
def h100(monkeypatch):
    """As `kernels`, but where cuDNN can be asked, emulation refuses what an H100 would."""
    if not machine.HAS_GPU and machine.has_cudnn():
        launch = emulation.launch

        def checked(step, arrays):
            if not step.kernel:
                native.check_support(step, machine.H100)
            return launch(step, arrays)

        monkeypatch.setattr(emulation, "launch", checked)
    with machine.kernels():
        yield
