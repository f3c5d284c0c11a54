"""The extension's Python side. Importing it opens no CUDA library."""

import contextlib
import importlib
import importlib.util
import os
import re
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

from cudnn_jax._runtime.step import Step, Unsupported

_EXTENSION = "cudnn_jax._runtime._extension"
AVAILABLE = importlib.util.find_spec(_EXTENSION) is not None
MISSING = "this installation has no compiled extension, which needs Linux"

if TYPE_CHECKING:
    from cudnn_jax._runtime import _extension as extension
else:
    extension: ModuleType | None = importlib.import_module(_EXTENSION) if AVAILABLE else None


class Plan(NamedTuple):
    """What a compiled program records about a step, beside its description."""

    engine: str
    workspace_bytes: int


class CacheInfo(NamedTuple):
    """Counts of cuDNN plans since the process started, over all devices."""

    built: int = 0
    """Compiled by cuDNN."""
    loaded: int = 0
    """Read from the disk cache."""
    hits: int = 0
    """Requests answered from memory. A compiled program asks once, not at every run."""
    evictions: int = 0
    size: int = 0
    build_seconds: float = 0.0
    """Spent compiling and reading plans."""


def cache_info() -> CacheInfo:
    """Plans built, loaded from disk, reused and evicted, and the seconds spent making them."""
    return CacheInfo(*extension.cache_info()) if AVAILABLE else CacheInfo()


def plan(step: Step, device: int, workspace_limit: int = 2**63 - 1) -> Plan:
    """Builds or finds cuDNN's preferred plan on a CUDA device. Raises `Unsupported`."""
    with _as_unsupported():
        return Plan(*extension.plan(step.to_json(), device, workspace_limit))


def engines(step: Step, device: int) -> list[str]:
    """The ways to run `step`, in cuDNN's order of preference. Raises `Unsupported`."""
    with _as_unsupported():
        return extension.engines(step.to_json(), device)


def build(step: Step, engine: str, device: int) -> Plan:
    """Builds or finds the plan of one engine. Raises `Unsupported`."""
    with _as_unsupported():
        return Plan(engine, extension.build(step.to_json(), engine, device))


def compute_capability(device: int) -> int:
    """90 for an H100. Raises `Unsupported`."""
    with _as_unsupported():
        return extension.compute_capability(device)


def devices_of(addresses: list[int]) -> list[int]:
    """The CUDA ordinal of each address, or -1 if it is in no GPU's memory."""
    if not AVAILABLE:
        raise OSError(MISSING)
    return extension.devices_of(addresses)


def check_support(step: Step, device_properties: str) -> None:
    """Asks cuDNN about a GPU that need not be present. Raises `Unsupported`."""
    with _as_unsupported():
        extension.supporting_engines(step.to_json(), device_properties)


def platform(device: int) -> str:
    """The GPU and the cuDNN version, in words. Raises `Unsupported`."""
    with _as_unsupported():
        return extension.platform(device)


def library_paths() -> dict[str, str]:
    """Loads NVIDIA's libraries, and says where each came from. Raises `Unsupported`."""
    with _as_unsupported():
        return extension.library_paths()


def cache_folder() -> Path | None:
    """Where plans and timings are kept between processes; None if nowhere."""
    if (chosen := os.environ.get("CUDNN_JAX_CACHE_DIR")) is not None:
        return Path(chosen).expanduser().absolute() if chosen else None
    caches = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    return caches / "cudnn-jax" if caches.is_absolute() else None


@contextlib.contextmanager
def _as_unsupported() -> Iterator[None]:
    if not AVAILABLE:
        raise Unsupported(MISSING)
    try:
        yield
    except extension.Refusal as refusal:
        raise Unsupported(f"cuDNN refuses it: {_in_words(str(refusal))}") from None
    except extension.LibraryError as error:
        raise Unsupported(str(error)) from None


def _in_words(log: str) -> str:
    """cuDNN logs a stack of status codes for each of its engines. Keeps the few real reasons."""
    reasons = re.findall(r"\}\n\w+: (\w+); Reason: (.*)", log)
    if not reasons:
        return " ".join(log.split())
    specific = [
        reason.removesuffix(" at: true").replace(" at: ", ", since ")
        for status, reason in reasons
        if not status.endswith(("GRAPH_PATTERN", "ARCH_MISMATCH"))
    ]
    summary = "no engine runs this combination of dtypes, sizes and options on this GPU"
    return "; ".join([summary, *dict.fromkeys(specific)][:4])


def _wheel_library_folders() -> list[str]:
    nvidia = importlib.util.find_spec("nvidia")
    roots = (nvidia and nvidia.submodule_search_locations) or ()
    return [str(folder) for root in roots for folder in sorted(Path(root).glob("*/lib"))]


if AVAILABLE:
    extension.set_library_folders(_wheel_library_folders())
    if (_folder := cache_folder()) is not None:
        extension.set_plan_folder(str(_folder / "plans"))
