"""`explain`: lowers a function, and listens to the choices that are made."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from cudnn_jax._primitive import config
from cudnn_jax._primitive.declaration import Call, describe_arrays
from cudnn_jax._runtime.step import Step


@dataclasses.dataclass(frozen=True)
class Choice:
    """How one call of an op runs."""

    op: str
    """The op and its direction, such as "sdpa_forward"."""
    implementation: str
    operands: Mapping[str, jax.ShapeDtypeStruct]
    """As a kernel sees them: one shard, with vmap's lanes folded into the batch."""
    results: tuple[str, ...]
    refusals: Mapping[str, str]
    """Why each preferred implementation does not run."""
    workspace_bytes: int | None
    """None if no plan was made."""
    steps: tuple[Step, ...] = dataclasses.field(repr=False)
    work: str = ""
    """For a piece of a fused function, the operations in it."""
    microseconds: Mapping[str, float] = dataclasses.field(default_factory=dict)
    """What each candidate took, if they were timed."""

    def __str__(self) -> str:
        lines = [f"{self.op}: {self.implementation}"]
        lines.append(f"  {describe_arrays(self.operands)} -> {', '.join(self.results)}")
        if self.work:
            lines.append(f"  work: {self.work}")
        if self.microseconds:
            times = (f"{name} {time:,.0f} us" for name, time in self.microseconds.items())
            lines.append(f"  timed: {', '.join(times)}")
        if self.workspace_bytes is not None:
            lines.append(f"  workspace: {self.workspace_bytes / 2**20:.1f} MiB")
        lines += [f"  not {name}: {reason}" for name, reason in self.refusals.items()]
        return "\n".join(lines)


@dataclasses.dataclass(frozen=True)
class Finding:
    """A piece of an accelerated function that was swapped for one of our ops, or left alone."""

    pattern: str
    is_swapped: bool
    text: str
    """What the op was given, or why the piece stays."""
    source: str
    """The file and the line."""

    def __str__(self) -> str:
        verdict = "swapped" if self.is_swapped else "left"
        return f"{verdict} {self.pattern} at {self.source}" + f": {self.text}" * bool(self.text)


class Explanation(tuple[Choice, ...]):
    """A tuple of `Choice`s that prints as a report, with what `accelerate` swapped and left."""

    swapped: tuple[Finding, ...] = ()
    left: tuple[Finding, ...] = ()

    def __repr__(self) -> str:
        findings = map(str, (*self.swapped, *self.left))
        return "\n".join([*findings, "\n".join(map(str, self)) or "no cudnn-jax op is called"])


_observers: dict[int, list[Choice | Finding]] = {}
_observer_ids = itertools.count()


def explain(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Explanation:
    """What each op in `jax.jit(fn)(*args, **kwargs)` runs as, and why. `fn` is not executed.

    Equal calls, as in the layers of a model, are listed once. Arguments may be
    `jax.ShapeDtypeStruct`s. A function that is jitted already keeps its own options. Only ops that
    `fn` itself traces are seen, so take gradients inside it. With `implementation="xla"` the
    gradient is JAX's own, and is not listed.

    >>> q = jnp.ones((2, 128, 4, 64), jnp.bfloat16)
    >>> [choice.op for choice in cudnn_jax.explain(ops.sdpa_forward_jax, q, q, q)]
    ['sdpa_forward']
    """
    observer = next(_observer_ids)
    heard = _observers[observer] = []
    try:
        with config.override(observer=observer):
            jitted: Any = fn if isinstance(fn, jax.stages.Wrapped) else jax.jit(fn)
            lowered = jitted.lower(*args, **kwargs)
            # On an Auto mesh the shards are known, and the choice made, only while compiling.
            if "CustomSPMDPartitioning" in lowered.as_text():
                lowered.compile()
    finally:
        del _observers[observer]
    report = Explanation(each for each in heard if isinstance(each, Choice))
    findings = [each for each in heard if isinstance(each, Finding)]
    report.swapped = tuple(each for each in findings if each.is_swapped)
    report.left = tuple(each for each in findings if not each.is_swapped)
    return report


def record(
    call: Call,
    operands: Sequence[Any],
    implementation: str,
    refusals: Mapping[str, str],
    steps: Sequence[Step] = (),
    workspace_bytes: int | None = None,
    microseconds: Mapping[str, float] | None = None,
) -> None:
    choice = Choice(
        call.name,
        implementation,
        types_of(call.named(operands)),
        call.results,
        refusals,
        workspace_bytes,
        tuple(steps),
        getattr(call.options, "work", ""),
        microseconds or {},
    )
    tell(call.settings, choice)


def tell(settings: config.Settings, choice: Choice | Finding) -> None:
    """Gives `choice` to the `explain` under which `settings` were read, if there is one."""
    if settings.observer in _observers and choice not in _observers[settings.observer]:
        _observers[settings.observer].append(choice)


def types_of(arrays: Mapping[str, Any]) -> dict[str, jax.ShapeDtypeStruct]:
    return {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in arrays.items()}
