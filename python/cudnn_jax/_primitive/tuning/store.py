"""Decisions on disk: the user's tuning files, and a cache with one such file per decision."""

import contextlib
import dataclasses
import functools
import json
import os
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from cudnn_jax._runtime import kernels, native
from cudnn_jax._runtime.step import digest
from cudnn_jax._version import __version__

FORMAT = 2
_MAX_BYTES = 2**26


@dataclasses.dataclass(frozen=True)
class Decision:
    implementation: str = ""
    """The winner. Empty if there was no contest."""
    engines: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """The best engine or kernel configuration of each step, by its `identity`."""
    microseconds: Mapping[str, float] = dataclasses.field(default_factory=dict)
    reason: str = ""
    """Why XLA won."""
    wrong: Sequence[str] = ()
    """The implementations that never gave the definition's results."""
    platform: str = ""
    call: str = ""
    """For whoever reads the file."""


def read_file(path: str) -> Mapping[str, Decision]:
    """Raises `ValueError`."""
    try:
        status = os.stat(path)
        if status.st_size > _MAX_BYTES:
            raise ValueError(f"it is larger than {_MAX_BYTES} bytes")
        return _read_version(path, status.st_ino, status.st_mtime_ns, status.st_size)
    except (OSError, ValueError, RecursionError) as error:
        raise ValueError(f"tuning_file {path} cannot be read: {error}") from None


@functools.lru_cache(maxsize=16)
def _read_version(path: str, *_: int) -> Mapping[str, Decision]:
    match json.loads(Path(path).read_bytes()):
        case {"format": int(version)} if version > FORMAT:
            raise ValueError(
                f"it has format {version}, and this cudnn-jax reads formats up to {FORMAT}. "
                "Upgrade cudnn-jax."
            )
        case {"format": 1, "decisions": dict(decisions)}:
            return {key: _decision(key, _from_format_1(old)) for key, old in decisions.items()}
        case {"format": 2, "decisions": dict(decisions)}:
            return {key: _decision(key, fields) for key, fields in decisions.items()}
    raise ValueError("it is not a file from cudnn_jax.save_tuning")


def _from_format_1(fields: Any) -> Any:
    match fields:
        case {"agrees": bool(agrees), **others}:
            return others | {"wrong": [] if agrees else ["cudnn"]}
    return None


def _decision(key: str, fields: Any) -> Decision:
    match fields:
        case {
            "implementation": "cudnn" | "triton" | "xla",
            "engines": dict(engines),
            "microseconds": dict(times),
            "reason": str(),
            "wrong": list(wrong),
            "platform": str(),
            "call": str(),
            **unknown,
        } if (
            not unknown
            and all(isinstance(name, str) for name in (*engines.values(), *wrong))
            and all(isinstance(time, int | float) for time in times.values())
        ):
            return Decision(**fields | {"wrong": tuple(wrong)})
    raise ValueError(f"its decision {key:.40} is damaged")


@functools.cache
def warn_if_foreign(path: str, platform: str) -> None:
    made_for = {decision.platform for decision in read_file(path).values()}
    if platform not in made_for:
        warnings.warn(
            f"tuning_file {path} was made for {'; '.join(sorted(made_for))}, so it decides "
            f"nothing on {platform}. Make it again there.",
            stacklevel=2,
        )


def add_to_file(path: str, decisions: Mapping[str, Decision]) -> int:
    target = Path(path).expanduser().resolve()
    with _locked(target.parent):
        merged = {**(read_file(str(target)) if target.exists() else {}), **decisions}
        _write(target, merged)
    return len(merged)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    import fcntl  # Windows has none.

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _write(path: Path, decisions: Mapping[str, Decision]) -> None:
    """A reader finds the old file or the new one, never a part."""
    described = {key: dataclasses.asdict(decision) for key, decision in decisions.items()}
    text = json.dumps({"format": FORMAT, "decisions": described}, indent=1, sort_keys=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.write_text(text + "\n")
        draft.replace(path)


def _cache_path(key: str) -> Path | None:
    folder = native.cache_folder()
    versions = __version__, jax.__version__, kernels.triton_version()
    return folder and folder / "tuning" / f"{digest(f'{versions} {key}')}.json"


def read_cached(key: str) -> Decision | None:
    with contextlib.suppress(ValueError):
        if path := _cache_path(key):
            return read_file(str(path)).get(key)
    return None


def write_cached(key: str, decision: Decision) -> None:
    with contextlib.suppress(OSError):
        if path := _cache_path(key):
            path.parent.mkdir(parents=True, exist_ok=True)
            _write(path, {key: decision})
