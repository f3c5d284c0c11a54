"""What users see when no kernel serves a call."""

import warnings

from cudnn_jax._primitive.config import Settings


class UnsupportedError(NotImplementedError):
    """The implementation that was asked for cannot serve this call."""

    __module__ = "cudnn_jax"


class FallbackWarning(UserWarning):
    """No GPU kernel supports this call, so it runs as plain JAX: right, but slower and larger."""

    __module__ = "cudnn_jax"


def fall_back(settings: Settings, problem: str) -> None:
    """Raises or warns, as the settings ask. `problem` says what cannot run, and why."""
    if settings.implementation is not None or settings.fallback == "error":
        raise UnsupportedError(f'{problem}\nPass implementation="xla" to run it as plain JAX.')
    warnings.warn(
        f'{problem}\nIt runs as plain JAX. Pass implementation="xla" to accept that silently.',
        FallbackWarning,
        stacklevel=2,
    )
