"""What an op's author writes (`Op`), and the parameter that every primitive carries (`Call`)."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, Literal, TypeVar

import jax
import jax.numpy as jnp

from cudnn_jax._primitive.config import Settings
from cudnn_jax._primitive.manual_axes import vary_over, varying
from cudnn_jax._runtime import kernels
from cudnn_jax._runtime.step import Step

T = TypeVar("T")
Arrays = dict[str, jax.Array]
Direction = Literal["forward", "backward"]
Launch = Callable[[Step, Mapping[str, jax.Array]], Arrays]
MARGIN = 0.05


@dataclasses.dataclass(frozen=True)
class Request:
    """What an implementation is told beside its operands and options."""

    launch: Launch
    """Runs a step on the operands that it names. Raises `Unsupported`."""
    wanted: tuple[str, ...]
    """The results that somebody reads. Any others may be left out."""
    settings: Settings
    op: "Op"

    def run(
        self,
        function: str,
        reads: Arrays,
        writes: Mapping[str, Any],
        grid: Sequence[int],
        **options: Any,
    ) -> Arrays:
        """Launches a kernel that has one configuration. The arguments are `kernels.step`'s."""
        return self.launch(kernels.step(function, reads, writes, grid, **options), reads)

    def wanting(self, *names: str) -> "Request":
        return dataclasses.replace(self, wanted=names)


@dataclasses.dataclass(frozen=True)
class Pass:
    """One direction of an op, on one shard. Each function maps named arrays to named arrays."""

    definition: Callable[[Arrays, Any], Arrays] | None
    """Plain, differentiable JAX. It also decides the shapes and dtypes of the results. For a
    backward pass, None stands for the `jax.vjp` of the forward definition."""
    implementations: Mapping[str, Callable[[Arrays, Any, Request], Arrays]]
    """Best first. One that cannot serve a call raises `Unsupported` while it is traced."""


@dataclasses.dataclass(frozen=True, eq=False)
class Op:
    """An op, from which all its primitives and their rules follow.

    `inputs` and `outputs` give each array's dimensions as words, such as "b t n h". The forward
    pass maps inputs to outputs. The backward pass takes the inputs, the outputs and a cotangent
    `d_<output>` of each, and gives `d_<input>` for each floating-point input.
    """

    name: str
    inputs: Mapping[str, str]
    outputs: Mapping[str, str]
    forward: Pass
    backward: Pass | None
    parallel: tuple[str, ...]
    """Dimensions that may be sharded; vmap folds into the first. An array may be shorter along
    one, by a whole factor: each of its entries then serves a run of neighbours."""
    residuals: frozenset[str] = frozenset()
    """Outputs made for the backward pass. Their cotangents are absent when they are zero."""
    statistics: frozenset[str] = frozenset()
    """Outputs that are made only on request, and that the backward pass never sees."""
    broadcasts: frozenset[str] = frozenset()
    """Inputs that the passes accept with a batch of 1, so that vmap need not copy them."""
    serves_runs: frozenset[str] = frozenset()
    """Those of them that the passes also accept with one entry for each run of the batch."""
    maxima: frozenset[str] = frozenset()
    """Results whose partial values combine by max. By default they are summed."""
    merges: Mapping[str, Callable[..., jax.Array]] = dataclasses.field(default_factory=dict)
    """Results whose partial values combine by a function of the value and the mesh's axes."""
    seeds: frozenset[str] = frozenset()
    """Inputs from which a kernel draws numbers that depend on how it is launched. Both passes of
    such a call get the same implementation and the same shards, and vmap's lanes stay apart."""
    prefers: Callable[[Mapping[str, Any], Any, Settings], str] | None = None
    """Names the implementation to try first, given a shard's operand types and the options."""
    is_tuned: bool = False
    """Whether the definition is as good a candidate as any, so that a timing has to choose."""
    examples: Callable[[Arrays], Arrays] | None = None
    """Given a timing's random operands, it replaces those that decide the work, such as sizes."""
    xla_suffices: bool = False
    """Whether XLA makes the same call to cuDNN, so that only a named implementation is timed."""
    margin: float = MARGIN
    """By how much a tuned op's kernel has to beat XLA, which also fuses with its neighbours."""
    prefers_kernels: bool = False
    """Whether a tuned op runs its first implementation when nothing is timed, rather than XLA."""
    is_staged: bool = False
    """Whether its one implementation is made of other ops (`apply.stage`), and so sees whole
    arrays. Each of those is sharded and tuned on its own, with collectives between them."""
    is_optional: bool = False
    """Whether a call that no kernel supports runs as its definition with no warning."""

    def __repr__(self) -> str:
        return self.name

    @functools.cached_property
    def dims(self) -> dict[str, tuple[str, ...]]:
        declared = {**self.inputs, **self.outputs}
        declared |= {cotangent(name): dims for name, dims in declared.items()}
        return {name: tuple(dims.split()) for name, dims in declared.items()}

    def in_order(self, names: Iterable[str]) -> tuple[str, ...]:
        return tuple(sorted(names, key=list(self.dims).index))

    def define(self, direction: Direction, arrays: Arrays, options: Any) -> Arrays:
        definition = self.passes(direction).definition
        if definition is not None:
            return definition(arrays, options)
        inputs = {name: x for name, x in arrays.items() if name in self.inputs}
        floats = {n: x for n, x in inputs.items() if jnp.issubdtype(x.dtype, jnp.floating)}

        def read_outputs(floats: Arrays) -> Arrays:
            outputs = self.define("forward", inputs | floats, options)
            # An output that is constant, as for an empty input, would refuse a shard's cotangent.
            return {
                name: vary_over(x, varying(arrays[cotangent(name)]))
                for name, x in outputs.items()
                if cotangent(name) in arrays
            }

        outputs, pull_back = jax.vjp(read_outputs, floats)
        (gradients,) = pull_back({name: arrays[cotangent(name)] for name in outputs})
        return {cotangent(name): x for name, x in gradients.items()}

    def passes(self, direction: Direction) -> Pass:
        passes = self.forward if direction == "forward" else self.backward
        if passes is None:
            raise NotImplementedError(
                f"{self.name} has no backward pass. "
                'Pass implementation="xla" to differentiate it as plain JAX.'
            )
        return passes


def cotangent(name: str) -> str:
    return f"d_{name}"


def primal(name: str) -> str:
    return name.removeprefix("d_")


def describe_arrays(arrays: Mapping[str, Any]) -> str:
    return ", ".join(
        f"{name}={x.dtype.name}[{','.join(map(str, x.shape))}]" for name, x in arrays.items()
    )


@dataclasses.dataclass(frozen=True)
class Call:
    """Everything static about one use of an op. No rule reads anything else."""

    op: Op
    direction: Direction
    options: Hashable
    settings: Settings
    operands: tuple[str, ...]
    results: tuple[str, ...]
    lead: int = 0
    """The number of dimensions that vmap has put in front of every array. Along these an operand
    has the full size or 1, and a result has the full size."""

    @property
    def name(self) -> str:
        return f"{self.op.name}_{self.direction}"

    @property
    def passes(self) -> Pass:
        return self.op.passes(self.direction)

    @property
    def is_random(self) -> bool:
        return not self.op.seeds.isdisjoint(self.operands)

    @property
    def lead_dims(self) -> tuple[str, ...]:
        return tuple(f"vmap{axis}" for axis in range(self.lead))

    @property
    def parallel(self) -> tuple[str, ...]:
        return self.lead_dims + self.op.parallel

    def dims(self, name: str) -> tuple[str, ...]:
        return self.lead_dims + self.op.dims[name]

    def named(self, operands: Sequence[T]) -> dict[str, T]:
        return dict(zip(self.operands, operands, strict=True))

    def describe(self, operands: Sequence[Any]) -> str:
        return f"{self.name}({describe_arrays(self.named(operands))})"

    def replace(self, **changes: Any) -> "Call":
        return dataclasses.replace(self, **changes)
