"""The kernels that Triton's interpreter cannot check, or not at their real tiles."""

import os
import shutil
import subprocess
import sys

import pytest

from cudnn_jax._runtime import native
from tests.stress import sanitized
from tests.support import machine

pytestmark = [
    pytest.mark.stress,
    pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer"),
]


def memcheck(case):
    pytest.importorskip("cupy")
    # Unpadded, an overrun would land in the next array and pass.
    tool = "compute-sanitizer", "--error-exitcode=9", "--padding=65536"
    command = [*tool, sys.executable, "-m", sanitized.__name__, case]
    options = {"env": os.environ | {"JAX_PLATFORMS": "cpu"}, "cwd": machine.ROOT, "timeout": 300}
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


@pytest.mark.parametrize("case", sanitized.CASES)
def test_no_access_is_out_of_bounds(case):
    process = memcheck(case)
    assert process.returncode == 0, process.stdout[:3000] + process.stderr[-3000:]
    if case in sanitized.ATTENTION and native.compute_capability(0) == 90:
        assert "resident_forward" in process.stdout and "resident_backward" in process.stdout


def test_an_overrun_would_show():
    assert "Invalid __global__ read" in memcheck("overrun").stdout
