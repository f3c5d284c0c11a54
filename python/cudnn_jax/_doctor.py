"""`cudnn-jax doctor`: what is installed, and whether each op is right on this machine."""

import contextlib
import functools
import importlib.metadata
import platform
import shutil
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cudnn_jax import __version__, config, testing
from cudnn_jax._primitive import ffi
from cudnn_jax._probes import (
    PROBES,
)
from cudnn_jax._runtime import kernels, native
from cudnn_jax._runtime.step import Unsupported

_LABEL_WIDTH = max(map(len, PROBES))
_TOLERANCE = 2 * float(jnp.finfo(jnp.bfloat16).eps)


def examine(*, require_gpu: bool) -> bool:
    """Prints the report, and returns whether all is well."""
    _show("cudnn-jax", __version__)
    _show("python", platform.python_version())
    for package in ("jax", "jaxlib"):
        _show(package, importlib.metadata.version(package))
    _show("triton", kernels.triton_version() or "none")
    _show("extension", native.extension.__file__ if native.AVAILABLE else "none (it needs Linux)")
    _show("plan cache", native.cache_folder() or "off")
    try:
        _show("devices", f"{jax.local_device_count()} x {jax.local_devices()[0].device_kind}")
    except RuntimeError as error:
        return _conclude([f"JAX does not start: {error}"])

    device = ffi.planning_device()
    problems = _examine_absence(require_gpu) if device is None else _examine_libraries(device)
    with config(autotune=False), testing.emulate() if device is None else contextlib.nullcontext():
        for name in PROBES:
            problems += _examine_op(name, is_emulated=device is None)
    return _conclude(problems)


def _examine_absence(require_gpu: bool) -> list[str]:
    _show("gpu", "none, so ops run as plain JAX")
    if shutil.which("nvidia-smi") and not jax.config.values["jax_platforms"]:
        return ["NVIDIA's driver is here, but JAX sees no GPU: pip install 'cudnn-jax[cuda13]'"]
    return ["JAX sees no NVIDIA GPU"] if require_gpu else []


def _examine_libraries(device: int) -> list[str]:
    try:
        _show("gpu", native.platform(device))
        for path in native.library_paths().values():
            _show("library", path)
    except (Unsupported, RuntimeError) as error:
        return [str(error)]
    return []


def _examine_op(name: str, *, is_emulated: bool) -> list[str]:
    function, shapes, has_backward, kernel = PROBES[name]
    label = f"emulated {kernel}" if is_emulated else kernel
    if is_emulated and kernel == "triton" and not (native.AVAILABLE and kernels.triton_version()):
        kernel, label = "xla", "plain JAX"  # With no GPU, nothing is amiss without Triton.
    label += ", forward and backward" if has_backward else ", forward"
    rng = np.random.default_rng(0)
    inputs = [jnp.asarray(rng.standard_normal(shape), jnp.bfloat16) for shape in shapes]

    @functools.partial(jax.jit, static_argnums=0)
    def run(implementation: str, *inputs: jax.Array) -> Any:
        call = functools.partial(function, implementation=implementation)
        if not has_backward:
            return [call(*inputs)]
        out, pull_back = jax.vjp(call, *inputs)
        d_out = jnp.round(16 * jnp.cos(jnp.arange(out.size))) / 16  # Exact in every dtype.
        return out, *pull_back(d_out.reshape(out.shape).astype(out.dtype))

    try:
        actual = jax.device_get(run(kernel, *inputs))
        with jax.default_matmul_precision("highest"):
            exact = jax.device_get(run("xla", *(x.astype(jnp.float32) for x in inputs)))
    except RuntimeError as error:
        _show(name, "FAILED")
        return [f"{name}: {error}"]
    pairs = zip(actual, exact, strict=True)
    error_size = np.max(
        [np.linalg.norm(a.astype(e.dtype) - e) / np.linalg.norm(e) for a, e in pairs]
    )
    passed = error_size <= _TOLERANCE
    _show(
        name,
        f"{'ok' if passed else 'FAILED'}: {label}, error {error_size:.1e}",
    )
    return [] if passed else [f"{name} differs from its float32 definition"]


def _show(label: str, value: object) -> None:
    print(f"{label:<{_LABEL_WIDTH}} {value}", flush=True)


def _conclude(problems: list[str]) -> bool:
    print(
        "", *([f"problem: {problem}" for problem in problems] or ["All checks passed."]), sep="\n"
    )
    return not problems
