"""A call from outside JAX: traced once for its signature, and lowered when it is first needed."""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from cudnn_jax._primitive import config, emulation
from cudnn_jax._primitive.errors import UnsupportedError
from cudnn_jax._runtime import native
from cudnn_jax._runtime.sequence import WORKSPACE_ALIGNMENT, Schedule
from cudnn_jax._runtime.step import Unsupported
from cudnn_jax.graph._program import Program
from cudnn_jax.ops._variants import arguments, lowering
from cudnn_jax.ops._variants.arguments import Outline
from cudnn_jax.ops._variants.glue.evaluator import program_of

CACHED_CALLS = 1024


class Signature(NamedTuple):
    function: Callable[..., Any]
    """The `_jax` variant."""
    outline: Outline
    """Of its positional and keyword arguments."""
    types: tuple[tuple[tuple[int, ...], str], ...]
    device: int
    settings: config.Settings
    precision: Any

    @classmethod
    def now(cls, function: Any, outline: Outline, types: Any, device: int) -> "Signature":
        return cls(
            function, outline, types, device, config.current(), jax.default_matmul_precision.value
        )

    @property
    def name(self) -> str:
        return self.function.__name__.removesuffix("_jax")

    @contextlib.contextmanager
    def context(self) -> Iterator[None]:
        """With 64 bits only for a call that has such an array, which JAX would otherwise narrow."""
        with (
            config.override(**vars(self.settings) | {"device": self.device}),
            jax.default_matmul_precision(self.precision),
            jax.enable_x64(any(dtype.endswith("64") for _, dtype in self.types)),
        ):
            yield

    def apply(self, arrays: Sequence[jax.Array]) -> tuple[list[jax.Array], Outline]:
        positional, keywords = arguments.join(self.outline, iter(arrays), _as_jax_takes_it)
        results: list[jax.Array] = []
        found = self.function(*positional, **keywords)
        return results, arguments.split(found, lambda x: isinstance(x, jax.Array), results)


def named_leaves(function: Any, outline: Outline) -> list[tuple[str, Outline]]:
    (_, _, positional), keywords = outline[2]
    names = [*inspect.signature(function).parameters, *["an argument"] * len(positional)]
    given = *zip(names, positional, strict=False), *keywords[2]
    return list(arguments.leaves(("fields", dict, given), ""))


def array_names(function: Any, outline: Outline) -> list[str]:
    return [name for name, leaf in named_leaves(function, outline) if leaf is None]


def check_values(function: Any, outline: Outline, wanted: str) -> None:
    """`wanted` says what this variant takes for an array."""
    for name, leaf in named_leaves(function, outline):
        if leaf and leaf[0] == "foreign":
            raise TypeError(f"{name} must be {wanted}, got {leaf[1].__module__}.{leaf[1].__name__}")
        try:
            hash(leaf)
        except TypeError:
            raise TypeError(f"{name} must be {wanted}, or hashable, got {leaf[2]!r}") from None


def _as_jax_takes_it(value: Any) -> Any:
    return jnp.dtype(arguments.dtype_name(value)) if arguments.is_of_torch(value) else value


class Call:
    """`program` maps arrays of the `inputs`' types to a flat list of results."""

    def __init__(self, signature: Signature, inputs: Sequence[Any], program: Program) -> None:
        self.signature, self.inputs, self.program = signature, inputs, program
        self.results = [
            program.types[x] if isinstance(x, int) else jax.ShapeDtypeStruct(x.shape, x.dtype)
            for x in program.outputs
        ]
        self.sizes = [t.size * t.dtype.itemsize for t in (*inputs, *self.results)]

    @functools.cached_property
    def schedule(self) -> Schedule:
        with self.signature.context():
            return lowering.lower(self.signature.name, self.program, self.inputs)

    @functools.cached_property
    def workspace_bytes(self) -> int:
        """With room to align it."""
        size = self.schedule.workspace_bytes
        return size and size + WORKSPACE_ALIGNMENT

    @functools.cached_property
    def _launch(self) -> Callable[[list[int], int, bool], None]:
        if self.signature.settings.emulate:
            return lambda buffers, stream, _: emulation.run_on_host(self.schedule, buffers, stream)
        entries = [(step.to_json(), *rest) for step, *rest in self.schedule.entries]
        buffers, constants = len(self.sizes) + 1, self.schedule.constants
        return native.extension.sequence(self.signature.device, entries, buffers, constants).launch

    def prepare(self) -> None:
        """After this a launch only enqueues."""
        self._launch  # noqa: B018

    def launch(self, addresses: list[int], workspace: int, stream: int) -> None:
        # While a graph is captured, another thread's wait for the whole device would fail.
        may_capture = threading.active_count() == 1
        self._launch(
            [*addresses, workspace + -workspace % WORKSPACE_ALIGNMENT], stream, may_capture
        )

    def check_apart(self, addresses: list[int], workspace: int, names: Callable[[], Any]) -> None:
        """Raises if something that is written overlaps anything else, unless that is in place."""
        inputs, sizes = len(self.inputs), (*self.sizes, self.workspace_bytes)
        spans = sorted(zip((*addresses, workspace), sizes, range(len(sizes)), strict=True))
        reach = 0
        for place, (start, size, one) in enumerate(spans):
            for earlier, length, other in spans[:place] if size and start < reach else ():
                pair = min(one, other), max(one, other)
                is_in_place = earlier == start and pair in self.schedule.in_place
                if earlier + length > start and pair[1] >= inputs and not is_in_place:
                    raise ValueError(f"{names()[pair[1]]} must not overlap {names()[pair[0]]}")
            reach = max(reach, start + size)


def trace(signature: Signature, function: Callable[..., Any], inputs: Sequence[Any]) -> Program:
    with signature.context():
        try:
            return program_of(jax.make_jaxpr(function)(*inputs))
        except Unsupported as reason:
            raise UnsupportedError(
                f"{signature.name} with these options needs XLA: {reason}"
            ) from None


def input_types(signature: Signature) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(shape, jnp.dtype(dtype)) for shape, dtype in signature.types]


@functools.lru_cache(CACHED_CALLS)
def traced(signature: Signature) -> tuple[Call, Outline]:
    """Also gives the outline of the results."""
    outlines = []

    def flat(*arrays: jax.Array) -> list[jax.Array]:
        results, outline = signature.apply(arrays)
        outlines.append(outline)
        return results

    inputs = input_types(signature)
    return Call(signature, inputs, trace(signature, flat, inputs)), outlines[0]
