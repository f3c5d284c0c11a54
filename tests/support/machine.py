"""What this machine has, and ways to run code on it."""

import contextlib
import ctypes
import gc
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import cudnn_jax
from cudnn_jax._runtime import native
from cudnn_jax._runtime.step import Unsupported

ROOT = Path(__file__).parents[2]
H100 = (ROOT / "tests/data/h100.json").read_text()
HAS_GPU = jax.default_backend() == "gpu"

needs_extension = pytest.mark.skipif(not native.AVAILABLE, reason="the extension needs Linux")


def sampled(cases, step):
    """Parameters of which only every `step`-th runs by default where there is no GPU."""
    return [
        pytest.param(
            *(case if isinstance(case, tuple) else [case]),
            marks=[pytest.mark.thorough] if i % step else [],
        )
        for i, case in enumerate(cases)
    ]


def first(cases, count):
    """Likewise, of which only the first `count` run by default."""
    return sampled(cases[:count], 1) + sampled(cases[count - 1 :], len(cases))[1:]


def kernels():
    return contextlib.nullcontext() if HAS_GPU else cudnn_jax.testing.emulate()


def has_cudnn():
    """Whether cuDNN can be loaded. CUDNN_JAX_TEST_REQUIRE_CUDNN makes it an error if not."""
    try:
        ctypes.CDLL("libcuda.so.1")
        return bool(native.library_paths())
    except (OSError, Unsupported):
        if os.environ.get("CUDNN_JAX_TEST_REQUIRE_CUDNN"):
            raise
        return False


def require_cudnn():
    if not has_cudnn():
        pytest.skip("needs cuDNN and CUDA's driver or its stub (see .ci/run)")


def fill_free_memory_with_nan():
    """So that what a kernel leaves unwritten shows. Emulation does this by itself."""
    if HAS_GPU:
        sizes = [2**power for power in range(26, 7, -2) for _ in range(4)]
        jax.block_until_ready([jnp.full(size, 255, jnp.uint8) for size in sizes])


def mebibytes_in_use():
    """By this process on the host, and by all on the first GPU."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    query = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return pages * os.sysconf("SC_PAGE_SIZE") // 2**20, int(subprocess.check_output(query))


def run_python(code, *arguments, check=True, **environment):
    """Runs `code` in a new interpreter."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    variables = os.environ | {name: str(value) for name, value in environment.items()}
    process = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=300)
    assert not check or process.returncode == 0, process.stderr[-4000:]
    return process
