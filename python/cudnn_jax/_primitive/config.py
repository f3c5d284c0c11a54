"""The settings that a public function freezes into its primitive's parameters."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from typing import Any, Literal

import jax

Implementation = Literal["cudnn", "triton", "xla"]

_CHOICES: dict[str, tuple[Any, ...]] = {
    "implementation": (None, "cudnn", "triton", "xla"),
    "autotune": (True, False),
    "reproducible": (True, False),
    "fallback": ("warn", "error"),
    "allow_nondeterministic": (False, True),
    "allow_low_precision": (False, True),
}
_SPELLINGS = {"1": True, "true": True, "0": False, "false": False, "auto": None}
_UNCHANGED: Any = object()


@dataclasses.dataclass(frozen=True)
class Settings:
    implementation: Implementation | None = None
    autotune: bool = True
    reproducible: bool = False
    fallback: Literal["warn", "error"] = "warn"
    workspace_limit: int = 2**31
    allow_nondeterministic: bool = False
    allow_low_precision: bool = False
    tuning_file: str | None = None
    emulate: bool = False
    device: int | None = None
    """The CUDA ordinal of a call from outside JAX, which must start no back end."""
    observer: int | None = None
    """The `explain` call that wants to hear of each choice. Being new, it also misses caches."""

    @property
    def bits_may_vary(self) -> bool:
        return self.allow_nondeterministic and not self.reproducible


def _checked(name: str, value: Any, label: str | None = None) -> Any:
    if name == "workspace_limit":
        if isinstance(value, bool) or not isinstance(value, int) or value <= 0:
            raise ValueError(f"{label or name} must be a positive int, in bytes, got {value!r}")
        return value
    if name == "tuning_file":
        if not isinstance(value, str | os.PathLike | None):
            raise TypeError(f"{name} must be a path or None, got {value!r}")
        return None if value is None else os.path.abspath(os.path.expanduser(value))
    choices = _CHOICES[name]
    if not any(isinstance(value, type(choice)) and value == choice for choice in choices):
        raise ValueError(f"{label or name} must be one of {choices}, got {value!r}")
    return value


def _from_environment() -> Settings:
    found = {}
    for name in (*_CHOICES, "workspace_limit"):
        variable = f"CUDNN_JAX_{name.upper()}"
        if text := os.environ.get(variable, "").strip().lower():
            is_size = name not in _CHOICES and text.isdecimal()
            value = int(text) if is_size else _SPELLINGS.get(text, text)
            found[name] = _checked(name, value, variable)
    found["tuning_file"] = _checked("tuning_file", os.environ.get("CUDNN_JAX_TUNING_FILE") or None)
    return Settings(**found)


# Part of jit's cache key, so that a jitted function is traced again under other settings.
_settings = jax.make_user_context(default_value=_from_environment())


def current(implementation: Implementation | None = None) -> Settings:
    """The settings in force, under an op's own `implementation=`."""
    if _checked("implementation", implementation) is None:
        return _settings.value
    return dataclasses.replace(_settings.value, implementation=implementation)


@contextlib.contextmanager
def override(**changes: Any) -> Iterator[None]:
    with _settings(dataclasses.replace(_settings.value, **changes)):
        yield


def config(
    *,
    implementation: Implementation | None = _UNCHANGED,
    autotune: bool = _UNCHANGED,
    reproducible: bool = _UNCHANGED,
    fallback: Literal["warn", "error"] = _UNCHANGED,
    workspace_limit: int = _UNCHANGED,
    allow_nondeterministic: bool = _UNCHANGED,
    allow_low_precision: bool = _UNCHANGED,
    tuning_file: str | os.PathLike[str] | None = _UNCHANGED,
) -> contextlib.AbstractContextManager[None]:
    """A context in which this thread's ops use other settings. Those not named stay as they are.

    An op reads the settings when it is traced, and its gradient keeps them. Defaults come from
    the variables `CUDNN_JAX_IMPLEMENTATION`, `CUDNN_JAX_AUTOTUNE` and so on, read at import.

    Args:
      implementation: serves every op that names none itself. None picks the best for each call.
        An op that has no kernel of this kind runs its own.
      autotune: whether candidates may be timed. Attention is never timed.
      reproducible: use only kernels that give equal bits from run to run.
      fallback: whether a call that no GPU kernel supports gives a `FallbackWarning` ("warn") or an
        `UnsupportedError` ("error").
      workspace_limit: bytes, 2 GiB by default. A launch whose workspace grows faster than its
        arrays is split into several that stay within this, and a convolution or a matmul takes no
        engine that needs more.
      allow_nondeterministic: whether a convolution or a matmul may take an engine whose bits differ
        from run to run. `reproducible` overrules it.
      allow_low_precision: whether they may take one that narrows its inputs or its sums, or works
        by Winograd or Fourier transforms.
      tuning_file: choices that `save_tuning` stored. They are followed, and not timed again.
    """
    given = {
        "implementation": implementation,
        "autotune": autotune,
        "reproducible": reproducible,
        "fallback": fallback,
        "workspace_limit": workspace_limit,
        "allow_nondeterministic": allow_nondeterministic,
        "allow_low_precision": allow_low_precision,
        "tuning_file": tuning_file,
    }
    return override(**{k: _checked(k, v) for k, v in given.items() if v is not _UNCHANGED})
