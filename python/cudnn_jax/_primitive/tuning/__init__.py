"""Which candidate runs a tuned op: by a tuning file, by a timing, or by a fixed order."""

import dataclasses
import os
import threading
from collections.abc import Sequence
from typing import Any

import jax

from cudnn_jax._primitive import ffi
from cudnn_jax._primitive.declaration import MARGIN, Call
from cudnn_jax._primitive.launcher import is_symbolic
from cudnn_jax._primitive.tuning import store, trial
from cudnn_jax._primitive.tuning.store import Decision
from cudnn_jax._runtime import native
from cudnn_jax._runtime.step import Unsupported, digest

UNDECIDED = Decision()
# cuDNN's first suggestion is often slower than XLA, which wins most rows even after tuning.
_UNTIMED = Decision("xla", reason="nothing was timed, and XLA comes first then")
_SAME_CALL = Decision("xla", reason="there is nothing to fuse, and XLA calls cuDNN itself")

_in_use: dict[str, Decision] = {}
_timed: dict[str, Decision] = {}
_timing = threading.Lock()  # Two trials at once would disturb each other.


def decide(call: Call, operands: Sequence[Any]) -> Decision:
    settings = call.settings
    if not call.op.is_tuned or settings.emulate:
        return UNDECIDED
    if call.op.xla_suffices and settings.implementation is None and not settings.reproducible:
        return _SAME_CALL
    decision = _find(call, operands)
    if not settings.reproducible:
        return decision or (UNDECIDED if call.op.prefers_kernels else _UNTIMED)
    # XLA times its own kernels in each process, so their bits are not fixed.
    if decision and decision.implementation == "xla":
        return dataclasses.replace(decision, implementation="")
    return decision or UNDECIDED


def recall(call: Call, operands: Sequence[Any]) -> Decision:
    """For a call from outside JAX, which times nothing, and in which XLA cannot win."""
    is_tuned = call.op.is_tuned and not call.settings.emulate
    decision = (_find(call, operands) if is_tuned else None) or UNDECIDED
    times = {name: time for name, time in decision.microseconds.items() if name != "xla"}
    if decision.implementation != "xla":
        return decision
    return dataclasses.replace(
        decision, implementation=min(times, key=times.__getitem__, default="")
    )


def _find(call: Call, operands: Sequence[Any]) -> Decision | None:
    settings, device = call.settings, ffi.planning_device()
    shipped = store.read_file(settings.tuning_file) if settings.tuning_file else {}
    if device is None or is_symbolic(operands):
        return None
    try:
        platform = native.platform(device)
    except Unsupported:
        return UNDECIDED  # The launch will say what is missing.
    if shipped:
        store.warn_if_foreign(str(settings.tuning_file), platform)
    key = _key(call, operands, platform)
    decision = shipped.get(key)
    if not decision and settings.autotune and not settings.reproducible:
        if settings.device is not None:
            decision = _timed.get(key) or store.read_cached(key)
        # Processes of a cluster have to lower the same program, and timings differ.
        elif jax.process_count() == 1:
            decision = _time_once(key, call, operands, ffi.planning_gpu())
    if decision and decision.implementation:
        _in_use[key] = decision
    return decision


def _key(call: Call, operands: Sequence[Any], platform: str) -> str:
    settings = call.settings
    allowed = (
        settings.allow_nondeterministic,
        settings.allow_low_precision,
        settings.workspace_limit,
        *{call.op.margin} - {MARGIN},  # Stored keys hold none for the usual margin.
    )
    return digest(repr((platform, call.describe(operands), call.results, call.options, allowed)))


def _time_once(key: str, call: Call, operands: Sequence[Any], gpu: Any) -> Decision | None:
    with _timing:
        decision = _timed.get(key) or store.read_cached(key)
        if not decision:
            decision = trial.run(call, operands, gpu)
            if decision and decision.implementation:
                store.write_cached(key, decision)
        if decision:
            _timed[key] = decision
        return decision


def save_tuning(path: str | os.PathLike[str]) -> int:
    """Stores the timed choices that this process has used, for `config(tuning_file=path)`.

    What the file holds already is kept, and processes may save to it at the same time.

    Returns:
      The number of choices that it now holds.
    """
    return store.add_to_file(os.fspath(path), dict(_in_use))
