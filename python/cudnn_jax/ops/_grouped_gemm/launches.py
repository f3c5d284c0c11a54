"""A grouped product, or a weight's gradient, as two launches: the schedule, and the kernel."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from cudnn_jax._primitive.declaration import Arrays, Request
from cudnn_jax._runtime import kernels
from cudnn_jax._runtime.step import FP8, Unsupported
from cudnn_jax.ops._grouped_gemm import definition, tilings
from cudnn_jax.ops._grouped_gemm.problem import (
    JOB_WORDS,
    Gating,
    Problem,
    Scale,
    Schedule,
    changes_along_sum,
)
from cudnn_jax.ops._hardware import dot_precision, has_hopper
from cudnn_jax.ops._products.op import Options

_KERNELS = "cudnn_jax.ops._grouped_gemm.kernels"
_WEIGHTS = ("weight", "second_weight")
_FACTORS = ("a", "second_a", "d_out", *_WEIGHTS)
_ZEROS_OF_A_PROGRAM = 2**16
_COPY_ALIGNMENT = 8  # In elements, of the rows that Hopper's copy engine steps over.


@dataclasses.dataclass(frozen=True)
class Launches:
    arrays: Arrays
    """The op's, for its groups."""
    options: Options
    request: Request

    def product(
        self,
        reads: Arrays,
        dtypes: Mapping[str, Any],
        *,
        is_transposed: bool = False,
        gating: Gating | None = None,
    ) -> Arrays:
        """`reads` and the results, which have `dtypes`, are named as the kernels' arguments are."""
        lanes, rows, depth = reads["a"].shape
        weights = [reads[name] for name in _WEIGHTS if name in reads]
        experts, columns = weights[0].shape[1], weights[0].shape[2 if is_transposed else 3]
        is_fp8 = all(x.dtype.name in FP8 for x in (reads["a"], *weights))
        if is_fp8:  # Tensor cores read FP8 only along the sum.
            turned = {n: x.swapaxes(2, 3) for n, x in reads.items() if n in _WEIGHTS}
            reads, is_transposed = reads | turned, True
        writes = {n: jax.ShapeDtypeStruct((lanes, rows, columns), t) for n, t in dtypes.items()}

        def scale(name: str, count: int) -> Scale | None:
            if name not in reads:
                return None
            _, entries, blocks, width = (*reads[name].shape, 1)[:4]
            return Scale(count // entries, blocks, width, columns // width)

        a_scale = scale("a_scale", rows)
        scales = scale("scale", experts), scale("second_scale", experts)
        is_precise = is_fp8 and self.options.precision != jax.lax.Precision.DEFAULT
        mean_rows = kernels.blocks(rows, experts)
        on_hopper = mean_rows > tilings.FEW_ROWS and self._suits_hopper(reads, writes.values())
        if on_hopper:
            tile = tilings.HOPPER_GATED if gating else tilings.HOPPER
        else:
            itemsize = 1 if is_fp8 else jnp.dtype(self.options.factor_dtype).itemsize
            is_converted = any(x.itemsize != itemsize for x in (reads["a"], *weights))
            has_blocks = changes_along_sum(a_scale, *scales)
            tile = tilings.product(
                mean_rows,
                itemsize,
                is_gated=bool(gating),
                is_plain=not (has_blocks or is_precise or is_converted or itemsize > 2),
                has_hopper=has_hopper(self.request.settings),
            )
        problem = self._problem(
            Schedule(rows, self._groups, experts, columns, tile),
            depth,
            is_fp8=is_fp8,
            is_precise=is_precise,
            matrices=tuple(math.prod(x.shape[:2]) for x in weights),
            is_transposed=is_transposed,
            a_scale=a_scale,
            scales=scales,
            gating=gating,
        )
        return self._launch("product", reads, writes, problem, on_hopper)

    def weight_gradient(self, a: jax.Array | None, d_out: jax.Array, dtype: Any) -> jax.Array:
        """`[lanes, E, K, N]`. With no `a`, K is 1, and it is the gradient of a bias."""
        (lanes, rows, columns), experts = d_out.shape, self.arrays["groups"].shape[1]
        reads, depth = ({}, 1) if a is None else ({"a": a}, a.shape[2])
        reads["d_out"] = d_out
        writes = {"out": jax.ShapeDtypeStruct((lanes, experts, depth, columns), dtype)}
        on_hopper = a is not None and self._suits_hopper(reads, writes.values())
        if on_hopper:
            tile = tilings.HOPPER
        elif a is None:
            tile = tilings.BIAS_GRADIENT
        else:
            tile = tilings.weight_gradient(a.itemsize, has_hopper=has_hopper(self.request.settings))
        schedule = Schedule(rows, self._groups, experts, columns, tile, weight_rows=depth)
        problem = self._problem(schedule, depth, is_fp8=False)
        return self._launch("weight_gradient", reads, writes, problem, on_hopper)["out"]

    @property
    def _groups(self) -> int:
        return self.arrays["group_sizes"].shape[1]

    def _suits_hopper(self, reads: Arrays, writes: Iterable[Any]) -> bool:
        copied: Sequence[Any] = [*(x for name, x in reads.items() if name in _FACTORS), *writes]
        return (
            {x.dtype.name for x in copied} in ({"bfloat16"}, {"float16"})
            and all(x.shape[-1] % _COPY_ALIGNMENT == 0 for x in copied)
            and not any(name.endswith("scale") for name in reads)
            and has_hopper(self.request.settings)
        )

    def _problem(self, schedule: Schedule, depth: int, is_fp8: bool, **others: Any) -> Problem:
        options = self.options
        is_wide = options.factor_dtype == "float32"
        return Problem(
            schedule,
            len(self.arrays["a"]),
            depth,
            None if is_fp8 else options.factor_dtype,
            options.product_dtype,
            dot_precision("float32", options.precision) if is_wide else "tf32",
            **others,
        )

    def _launch(
        self,
        function: str,
        reads: Arrays,
        writes: Mapping[str, Any],
        problem: Problem,
        on_hopper: bool,
    ) -> Arrays:
        schedule = problem.schedule
        lanes, programs = problem.lanes, schedule.capacity
        if lanes * schedule.rows > definition.MOST_ROWS or lanes * programs * JOB_WORDS >= 2**31:
            raise Unsupported("it takes fewer than 2**30 rows, and 2**28 tiles")
        if on_hopper:
            programs = min(programs, kernels.PROCESSORS)
            schedule = dataclasses.replace(schedule, programs=programs)

        cleared = {} if schedule.weight_rows else writes
        given = {
            "group_sizes": self.arrays["group_sizes"],
            "origin": definition.origin(self.arrays),
        }
        if cleared:
            given |= {name: reads[name] for name in ("a", "weight")}
        lists = {
            "jobs": jax.ShapeDtypeStruct((lanes, schedule.capacity, JOB_WORDS), jnp.int32),
            "counts": jax.ShapeDtypeStruct((lanes,), jnp.int32),
        }
        clearers = kernels.blocks(
            schedule.rows * schedule.columns * len(cleared), _ZEROS_OF_A_PROGRAM
        )
        grid = max(schedule.experts, min(clearers, 4 * kernels.PROCESSORS)), lanes
        listed = self.request.run(
            f"{_KERNELS}.jobs:schedule", given, {**lists, **cleared}, grid, S=schedule
        )

        aliases = {name: f"cleared_{name}" for name in cleared}
        reads = reads | {aliases.get(name, name): x for name, x in listed.items()}
        return self.request.run(
            f"{_KERNELS}.{'hopper' if on_hopper else 'general'}:{function}",
            reads,
            writes,
            (programs, lanes),
            warps=schedule.tile.warps,
            aliases=aliases,
            P=dataclasses.replace(problem, schedule=schedule),
        )
