"""Steps that run in turn with no XLA around them, and the memory that passes between them."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from cudnn_jax._runtime.native import Plan
from cudnn_jax._runtime.step import Step

ALIGNMENT = 16
"""Of every array that a step takes."""
WORKSPACE_ALIGNMENT = 256


@dataclasses.dataclass(frozen=True, eq=False)
class Buffer:
    nbytes: int
    contents: bytes | None = None
    """Of a constant."""


class Place(NamedTuple):
    buffer: Buffer
    offset: int = 0


class Launch(NamedTuple):
    step: Step
    plan: Plan
    operands: tuple[Place, ...]
    results: tuple[Buffer, ...]


class Entry(NamedTuple):
    step: Step
    engine: str
    places: list[tuple[int, int]]
    """Of its operands, results and workspace: the number of a buffer, and an offset in it."""


@dataclasses.dataclass(frozen=True)
class Schedule:
    """Buffers are numbered: the inputs, the outputs, the workspace, and then the constants."""

    entries: list[Entry]
    constants: list[bytes]
    workspace_bytes: int
    in_place: frozenset[tuple[int, int]]
    """Pairs of an input and an output that may be one array."""

    @property
    def touched(self) -> set[int]:
        return {buffer for entry in self.entries for buffer, _ in entry.places}


def schedule(
    launches: Sequence[Launch], inputs: Sequence[Buffer], outputs: Sequence[Buffer]
) -> Schedule:
    """Each buffer is written by one launch. Those that are never live together share memory."""
    launches = _needed(_without_repeats(launches, outputs), outputs)
    homes, overwritten = _homes(launches, inputs, outputs)
    touched = [
        [
            Place(homes.get(buffer, buffer), offset)
            for buffer, offset in (*each.operands, *map(Place, each.results))
        ]
        + [Place(Buffer(each.plan.workspace_bytes))]
        for each in launches
    ]
    starts = {buffer: (number, 0) for number, buffer in enumerate((*inputs, *outputs))}
    workspace = len(starts)
    constants, lives = list[bytes](), dict[Buffer, range]()
    for time, places in enumerate(touched):
        for buffer in (place.buffer for place in places if place.buffer not in starts):
            if buffer.contents is None:
                lives[buffer] = range(lives[buffer].start if buffer in lives else time, time + 1)
            else:
                constants.append(buffer.contents)
                starts[buffer] = workspace + len(constants), 0
    offsets = _pack(lives)
    starts |= {buffer: (workspace, offset) for buffer, offset in offsets.items()}
    entries = [
        Entry(each.step, each.plan.engine, [(starts[b][0], starts[b][1] + at) for b, at in places])
        for each, places in zip(launches, touched, strict=True)
    ]
    size = max((offset + buffer.nbytes for buffer, offset in offsets.items()), default=0)
    in_place = frozenset((starts[old][0], starts[new][0]) for old, new in overwritten)
    return Schedule(entries, constants, size, in_place)


def _without_repeats(launches: Sequence[Launch], outputs: Sequence[Buffer]) -> list[Launch]:
    twins, firsts, kept = dict[Buffer, Buffer](), dict[object, Launch](), []
    for launch in launches:
        operands = tuple(Place(twins.get(buffer, buffer), at) for buffer, at in launch.operands)
        first = firsts.setdefault((repr(launch.step), operands), launch)
        if first is launch or any(result in outputs for result in launch.results):
            kept.append(launch._replace(operands=operands))
        else:
            twins |= zip(launch.results, first.results, strict=True)
    return kept


def _needed(launches: Sequence[Launch], outputs: Sequence[Buffer]) -> list[Launch]:
    read, kept = set(outputs), []
    for launch in reversed(launches):
        if not read.isdisjoint(launch.results):
            read.update(place.buffer for place in launch.operands)
            kept.append(launch)
    return kept[::-1]


def _homes(
    launches: Sequence[Launch], inputs: Sequence[Buffer], outputs: Sequence[Buffer]
) -> tuple[dict[Buffer, Buffer], list[tuple[Buffer, Buffer]]]:
    """An operand that is last read by a step that overwrites it can be made where the result will
    be. For any other, the runtime copies first. Also gives the inputs that could be outputs."""
    homes, overwritten, read_later = dict[Buffer, Buffer](), [], set(outputs)
    for launch in reversed(launches):
        read = [place.buffer for place in launch.operands]
        for result, operand in launch.step.alias_places.items():
            old, new = read[operand], launch.results[result]
            if old in read_later or read.count(old) > 1 or old.nbytes != new.nbytes:
                continue
            home = homes.get(new, new)
            if old in inputs:
                overwritten += [(old, home)] if home in outputs else []
            elif old.contents is None:
                homes[old] = home
        read_later.update(read)
    return homes, overwritten


def _pack(lives: dict[Buffer, range]) -> dict[Buffer, int]:
    """The largest first, each into the lowest gap among those that are live with it."""
    offsets: dict[Buffer, int] = {}
    for buffer in sorted(lives, key=lambda each: -each.nbytes):
        life, offset = lives[buffer], 0
        others = [b for b in offsets if lives[b].start < life.stop and life.start < lives[b].stop]
        for other in sorted(others, key=offsets.__getitem__):
            if offset + buffer.nbytes > offsets[other]:
                end = offsets[other] + other.nbytes
                offset = max(offset, end + -end % WORKSPACE_ALIGNMENT)
        offsets[buffer] = offset
    return offsets
