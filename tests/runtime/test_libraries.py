"""Missing and clashing libraries: it works, or the error names the file and the cure."""

import re
import subprocess
from pathlib import Path

import pytest

from cudnn_jax._runtime import native
from tests.support import machine

# This starts no back end, so JAX loads no library before we do.
LOAD = """
    import sys
    from cudnn_jax._runtime import native, step
    from cudnn_jax.ops._sdpa import steps

    native.extension.set_library_folders(sys.argv[2:])
    shape = (1, 128, 2, 64)
    try:
        problem = steps.Problem("bfloat16", shape, shape, shape, 1.0)
        native.check_support(steps.forward(problem, with_stats=False), sys.argv[1])
        print("works with", *native.library_paths().values())
    except step.Unsupported as reason:
        print(reason)
"""


@pytest.fixture
def libraries():
    machine.require_cudnn()
    return {name: Path(path) for name, path in native.library_paths().items()}


def load(libraries, folders, search_first=""):
    path = f"{search_first}:{libraries['libcuda.so.1'].parent}".lstrip(":")
    return machine.run_python(LOAD, machine.H100, *folders, LD_LIBRARY_PATH=path).stdout


def folders_of(libraries):
    return sorted({path.parent for path in libraries.values()})


def compile_library(path, source):
    command = ["c++", "-shared", "-fPIC", f"-Wl,-soname,{path.name}", "-o", path, "-xc", "-"]
    subprocess.run(command, input=source, text=True, check=True)


@pytest.mark.parametrize("stem", ["libcudnn.so", "libnvrtc.so", "libcublasLt.so"])
def test_missing_library(libraries, stem, tmp_path):
    (missing,) = (name for name in libraries if name.startswith(stem))
    wheels = [path for folder in folders_of(libraries) for path in folder.glob("lib*.so.*")]
    for path in {path.name: path for path in wheels if path.name != missing}.values():
        (tmp_path / path.name).symlink_to(path)
    report = load(libraries, [tmp_path])
    if report.startswith("works"):
        pytest.skip(f"the system has another {missing}")
    assert f"cannot load {missing}" in report and "pip install 'cudnn-jax[cuda1" in report


def test_other_cuda_runtime_and_other_cudnn_on_the_path(libraries, tmp_path):
    """The parts are those that cuDNN names, so this notices when a release adds one."""
    graph = libraries["libcudnn_graph.so.9"]
    named = {part.decode() + ".9" for part in re.findall(rb"libcudnn_\w+\.so", graph.read_bytes())}
    parts = [name for name in named if graph.with_name(name).exists()]
    assert len(parts) > 1 and "libcudnn_graph.so.9" in parts
    other_runtime = "libcudart.so.12" if "libcudart.so.13" in libraries else "libcudart.so.13"
    for name in (other_runtime, "libcudnn.so.9", *parts):
        compile_library(tmp_path / name, "int nothing;")
    report = load(libraries, folders_of(libraries), search_first=tmp_path)
    assert report.startswith("works") and str(tmp_path) not in report
    assert all(name in report for name in parts)


def test_old_cudnn(libraries, tmp_path):
    for part in ("", "_graph", "_engines_runtime_compiled"):
        compile_library(
            tmp_path / f"libcudnn{part}.so.9", "long cudnnGetVersion() { return 90100; }"
        )
    report = load(libraries, [tmp_path])
    assert f"{tmp_path}/libcudnn.so.9 is cuDNN 9.1.0" in report and "pip install" in report


def test_part_of_another_cudnn_already_loaded(libraries, tmp_path, monkeypatch):
    compile_library(tmp_path / "libcudnn_heuristic.so.9", "int nothing;")
    monkeypatch.setenv("LD_PRELOAD", str(tmp_path / "libcudnn_heuristic.so.9"))
    report = load(libraries, folders_of(libraries))
    assert "two cuDNN installations are mixed" in report and f"Remove {tmp_path}" in report
