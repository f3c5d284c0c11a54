"""What users see when no kernel serves a call, or none serves its shards."""

import sys
import traceback
import warnings

from cudnn_jax._primitive.config import Settings


class UnsupportedError(NotImplementedError):
    """The implementation that was asked for cannot serve this call."""

    __module__ = "cudnn_jax"


class FallbackWarning(UserWarning):
    """No GPU kernel supports this call, so it runs as plain JAX: right, but slower and larger."""

    __module__ = "cudnn_jax"


class GatherWarning(UserWarning):
    """An op cannot run on the shards that it is given, so devices exchange them and repeat work."""

    __module__ = "cudnn_jax"


def warn_of_gather(op: str, operand: str, axis: int, mesh_axis: str) -> None:
    warnings.warn(
        f"{op} cannot split {operand} along its axis {axis}, so it is gathered over the mesh's "
        f'axis "{mesh_axis}". Shard another axis, or call the op inside shard_map.',
        GatherWarning,
        stacklevel=_users_level(),
    )


def is_a_fallback(settings: Settings, *, on_gpu: bool) -> bool:
    """Whether the user expects a kernel, and so must hear of it if plain JAX runs."""
    if settings.implementation is not None:
        return settings.implementation != "xla"
    return on_gpu or settings.emulate


def fall_back(settings: Settings, problem: str, *, warn: bool = True) -> None:
    """Raises or warns, as the settings ask. `problem` says what cannot run, and why."""
    if settings.implementation is not None or settings.fallback == "error":
        raise UnsupportedError(f'{problem}\nPass implementation="xla" to run it as plain JAX.')
    if warn:
        warnings.warn(
            f'{problem}\nIt runs as plain JAX. Pass implementation="xla" to accept that silently.',
            FallbackWarning,
            stacklevel=_users_level(),
        )


def _users_level() -> int:
    """Counts the frames from our caller up to the line that made JAX lower the program."""
    libraries = {"cudnn_jax", "jax", "flax", *sys.stdlib_module_names}
    for level, (frame, _) in enumerate(traceback.walk_stack(sys._getframe(1)), 1):
        if frame.f_globals.get("__name__", "").partition(".")[0] not in libraries:
            return level
    return 1
