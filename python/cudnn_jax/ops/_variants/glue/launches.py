"""What puts arrays into memory: storing them, reducing, scattering and sorting."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from cudnn_jax._runtime import kernels
from cudnn_jax._runtime.native import Plan
from cudnn_jax._runtime.sequence import Buffer, Launch, Place
from cudnn_jax._runtime.step import Step, Unsupported
from cudnn_jax.ops._lines.registers import FLOAT, Line, carrier, in_memory
from cudnn_jax.ops._variants.glue import values, views
from cudnn_jax.ops._variants.glue.values import Reader, Value, computed_as, strides_of

_KERNELS = "cudnn_jax.ops._variants.glue.kernels.glue"
MOST_BUFFERS, MOST_TERMS, _MOST_RESULTS = 10, 80, 4
_BLOCK, _TILE, _LONGEST_LOOP, _WAYS = 1024, 2048, 16, 8
_PROGRAMS = 4 * kernels.PROCESSORS
_ONE_KEY = {"dimension": 0, "num_keys": 1}


@dataclasses.dataclass(frozen=True)
class Store:
    """Its numbers are registers."""

    address: int
    element: int
    condition: int
    dtype: str
    kind: str = "set"
    """Or "add", "max" or "min", with what is there."""


@dataclasses.dataclass(frozen=True)
class Function:
    lines: tuple[Line, ...]
    index_type: str
    size: int
    block: int

    @property
    def line_count(self) -> int:
        return len(self.lines)


@dataclasses.dataclass(frozen=True)
class Spreading(Function):
    stores: tuple[Store, ...]

    @property
    def store_count(self) -> int:
        return len(self.stores)


@dataclasses.dataclass(frozen=True)
class Reduction(Function):
    kind: str
    element: int
    neutral: Any
    carrier: str
    dtype: str
    terms: int
    term_block: int
    share: int


@dataclasses.dataclass(frozen=True)
class Adding:
    size: int
    dtype: str
    block: int = 128


@dataclasses.dataclass(frozen=True)
class Merging:
    size: int
    length: int
    run: int
    levels: int
    dtype: str
    ways: int = _WAYS
    block: int = 256


def fits(*xs: Value) -> bool:
    """Whether one kernel can compute them all."""
    terms, buffers = ({each for x in xs for each in getattr(x, n)} for n in ("terms", "buffers"))
    return len(terms) <= MOST_TERMS and len(buffers) <= MOST_BUFFERS


class Launches:
    """Collects launches. `plan` makes a step ready, or raises `Unsupported`."""

    def __init__(self, plan: Callable[[Step], tuple[Step, Plan]]) -> None:
        self.launches: list[Launch] = []
        self._plan = plan
        self._planned: dict[str, tuple[Step, Plan]] = {}
        self._copies: dict[Any, Value] = {}

    def latest(self, x: Value) -> Value:
        """From memory, if it has been stored."""
        return self._copies.get((x.at, x.size), x).reshaped(x.shape)

    def in_memory(self, xs: Sequence[Value]) -> list[Value]:
        absent = {(x.at, x.size): x for x in map(self.latest, xs) if not x.place}
        self._copies |= zip(absent, self.copies(list(absent.values())), strict=True)
        return list(map(self.latest, xs))

    def copies(self, xs: Sequence[Value]) -> list[Value]:
        """In new buffers. Arrays of one size share a kernel."""
        copies = [values.stored(x.shape, x.dtype) for x in xs]
        groups: list[list[int]] = []
        for number, x in enumerate(xs):
            for group in groups:
                has_room = len(group) < _MOST_RESULTS and fits(x, *(xs[n] for n in group))
                if has_room and xs[group[0]].size == x.size:
                    group.append(number)
                    break
            else:
                groups += [[number]] if x.size else []
        for group in groups:
            reader = Reader(1, [xs[n] for n in group])
            stores = [
                Store(0, reader.element(xs[n], 0), reader.both([]), in_memory(xs[n].dtype))
                for n in group
            ]
            self._spread(reader, xs[group[0]].size, stores, [copies[n] for n in group])
        return copies

    def scatter(
        self,
        x: Value,
        updates: Value,
        indices: Sequence[Value],
        locate: Callable[[Reader, int], tuple[int, int]],
        kind: str = "set",
        is_unique: bool = False,
    ) -> Value:
        """`locate` reads `indices`, and gives an update's index in `x`, and whether it counts."""
        if not updates.size:
            return x
        if kind != "set" and not is_unique and x.dtype not in ("int32", "uint32", "int64"):
            if kind != "add" or carrier(x.dtype) != FLOAT:
                raise Unsupported(f"it has no scatter-{kind} of {x.dtype}")
            return self._add_in_order(x, updates, indices, locate)
        (earlier,), result = self.in_memory([x]), values.stored(x.shape, x.dtype)
        reader = Reader(1, [earlier, updates, *indices])
        address, condition = locate(reader, 0)
        element = reader.element(updates, 0)
        if kind != "set" and is_unique:
            element, kind = (
                reader.apply(kind, x.dtype, reader.element(earlier, address), element),
                "set",
            )
        store = Store(address, element, condition, in_memory(x.dtype), kind)
        self._spread(reader, updates.size, [store], [result], earlier)
        return result

    def _add_in_order(
        self, x: Value, updates: Value, indices: Sequence[Value], locate: Any
    ) -> Value:
        """Atomic sums of floats would differ from run to run."""

        def target(reader: Reader, index: int) -> int:
            address, counts = locate(reader, index)
            address = reader.select(counts, reader.index(-1), address)
            return reader.convert(address, reader.index_type, "int64")

        targets = values.derived([updates.size], "int64", target, moved=indices)
        targets = dataclasses.replace(targets, longest=max(targets.longest, x.size))
        pairs = self.sort([targets, updates.reshaped(targets.shape)], _ONE_KEY)
        result, problem = values.stored(x.shape, x.dtype), Adding(updates.size, x.dtype)
        grid = [kernels.blocks(updates.size, problem.block)]
        self._launch("add_runs", problem, grid, pairs, [result], x)
        return result

    def reduce(self, kind: str, x: Value, axes: Sequence[int], dtype: str) -> Value:
        """`kind` is "add", "max" or "min". Sums have a fixed order."""
        kept = [axis for axis in range(len(x.shape)) if axis not in axes]
        sides = [
            ([x.shape[a] for a in side], [strides_of(x.shape)[a] for a in side])
            for side in (kept, sorted(axes))
        ]
        shape, wide = sides[0][0], "int32" if dtype == "bool" else carrier(computed_as(dtype))
        size, terms = (math.prod(sizes) for sizes, _ in sides)
        if terms < 2:
            return (
                x.reshaped(shape) if terms else values.filled(shape, dtype, _neutral(kind, dtype))
            )
        is_last_kept = bool(values.merged(*sides[0])) and values.merged(*sides[0])[-1][1] == 1
        block = min(kernels.power_of_two(size), 64 if is_last_kept else max(_TILE // terms, 1))
        term_block = min(kernels.power_of_two(terms), _TILE // kernels.power_of_two(block))
        block = min(kernels.power_of_two(size), _TILE // term_block)
        programs, turns = kernels.blocks(size, block), kernels.blocks(terms, term_block)
        parts = min(kernels.blocks(_PROGRAMS, programs), kernels.blocks(turns, _LONGEST_LOOP))
        share = kernels.blocks(turns, parts) * term_block
        parts = kernels.blocks(terms, share)

        reader = Reader(2, [x])
        index = reader.total(0, [(reader.in_view(n, *side), 1) for n, side in enumerate(sides)])
        element = reader.convert(reader.element(x, index), computed_as(x.dtype), wide)
        lines, new = reader.finish(element)
        result = values.stored((parts, *shape), dtype if parts == 1 or wide != FLOAT else FLOAT)
        problem = Reduction(
            *(lines, reader.index_type, size, block, kind, new[element], _neutral(kind, dtype)),
            *(wide, in_memory(result.dtype), terms, term_block, share),
        )
        self._launch("reduce", problem, [programs, parts], map(_whole, reader.buffers), [result])
        return result.reshaped(shape) if parts == 1 else self.reduce(kind, result, [0], dtype)

    def sort(self, xs: Sequence[Value], params: Mapping[str, Any]) -> list[Value]:
        keys = xs[0]
        is_last = params["dimension"] == len(keys.shape) - 1
        is_plain = is_last and params["num_keys"] == 1 and keys.dtype.endswith(("int32", "int64"))
        if not is_plain or keys.size >= 2**27:
            raise Unsupported("it sorts only rows, by one integer, and fewer than 2**27 keys")
        run, length, pair = 1, keys.shape[-1], self.in_memory([keys])
        while run == 1 or run < length:
            problem = Merging(keys.size, length, run, run.bit_length(), keys.dtype)
            earlier, pair = pair, [values.stored(keys.shape, t) for t in (keys.dtype, "int32")]
            grid = [kernels.blocks(keys.size, problem.block)]
            self._launch("merge_runs", problem, grid, earlier, pair)
            run *= problem.ways
        return [pair[0], *(views.in_order(x, pair[1]) for x in self.in_memory(xs[1:]))]

    def step(
        self, step: Step, plan: Plan, operands: Sequence[Value], results: Sequence[Value]
    ) -> None:
        places: Any = tuple(x.place for x in self.in_memory(operands))
        buffers = tuple(x.place.buffer for x in results if x.place)
        self.launches.append(Launch(step, plan, places, buffers))

    def _spread(
        self,
        reader: Reader,
        size: int,
        stores: Sequence[Store],
        results: Sequence[Value],
        earlier: Value | None = None,
    ) -> None:
        lines, new = reader.finish(
            *(n for x in stores for n in (x.address, x.element, x.condition))
        )
        renumbered = tuple(
            dataclasses.replace(
                x, address=new[x.address], element=new[x.element], condition=new[x.condition]
            )
            for x in stores
        )
        block = min(kernels.power_of_two(kernels.blocks(size, _PROGRAMS)), _BLOCK // 128) * 128
        block = min(kernels.power_of_two(size), block if size < _BLOCK * _PROGRAMS else _BLOCK)
        problem = Spreading(lines, reader.index_type, size, block, renumbered)
        grid = [kernels.blocks(size, block)]
        self._launch("spread", problem, grid, map(_whole, reader.buffers), results, earlier)

    def _launch(
        self,
        name: str,
        problem: Any,
        grid: Sequence[int],
        operands: Any,
        results: Sequence[Value],
        earlier: Value | None = None,
    ) -> None:
        """The first result starts as `earlier`."""
        reads = {f"x{number}": x for number, x in enumerate(operands)}
        reads |= {"earlier": earlier} if earlier else {}
        writes = {f"y{number}": x for number, x in enumerate(results)}
        step = kernels.step(
            f"{_KERNELS}:{name}",
            _as_bytes(reads),
            _as_bytes(writes),
            grid,
            aliases={"y0": "earlier"} if earlier else None,
            P=problem,
        )
        if (key := repr(step)) not in self._planned:
            self._planned[key] = self._plan(step)
        self.step(*self._planned[key], list(reads.values()), results)


def _as_bytes(xs: dict[str, Value]) -> dict[str, jax.ShapeDtypeStruct]:
    return {name: jax.ShapeDtypeStruct((x.nbytes,), "int8") for name, x in xs.items()}


def _whole(buffer: Buffer) -> Value:
    return values.stored((buffer.nbytes,), "int8", Place(buffer))


def _neutral(kind: str, dtype: str) -> Any:
    if kind == "add" or dtype == "bool":
        return int(kind == "min")
    if jnp.issubdtype(dtype, jnp.floating):
        return math.inf if kind == "min" else -math.inf
    return int(getattr(jnp.iinfo(dtype), "max" if kind == "min" else "min"))
