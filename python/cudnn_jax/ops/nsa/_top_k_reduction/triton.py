"""The top-k reduction on our kernels: one scores the blocks, and that of top-k picks."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from cudnn_jax._primitive.declaration import Arrays, Request
from cudnn_jax._runtime import kernels
from cudnn_jax.ops._hardware import require_tensor_cores
from cudnn_jax.ops._sparse.top_k import triton as selection
from cudnn_jax.ops._sparse.top_k.parts import ROWS_TO_FILL_A_GPU, in_parts
from cudnn_jax.ops.nsa._groups import Groups
from cudnn_jax.ops.nsa._top_k_reduction import definition
from cudnn_jax.ops.nsa._top_k_reduction.definition import Options

_ROWS, _KEYS, _STAGES = 256, 64, 3


@dataclasses.dataclass(frozen=True)
class Problem(Groups):
    block_size: int
    first_blocks: int
    last_blocks: int
    keys_of_a_block: int
    columns: int
    tile_keys: int

    @property
    def block_rows(self) -> int:
        """That a block takes of a tile's keys."""
        return min(kernels.power_of_two(self.keys_of_a_block), self.tile_keys)

    @property
    def turns(self) -> int:
        """Over 1 if a block is longer than a tile."""
        return kernels.blocks(self.keys_of_a_block, self.block_rows)


def forward(arrays: Arrays, options: Options, request: Request) -> Arrays:
    require_tensor_cores(arrays["query"], options.precision)
    top_k = functools.partial(selection.forward, request=request)

    def pick(part: Arrays) -> Arrays:
        return definition.picked(top_k, _scores(part, options, request), part, options)

    held = arrays["key"].shape[2] * definition.columns(arrays, options)
    return in_parts(pick, arrays, definition.blank(arrays, options), held, ROWS_TO_FILL_A_GPU)


def _scores(arrays: Arrays, options: Options, request: Request) -> jax.Array:
    query, key = arrays["query"], arrays["key"]
    bulk = kernels.power_of_two(kernels.blocks(key.shape[3] * key.dtype.itemsize, 256))
    problem = Problem.of(
        query,
        key,
        options.scale,
        _ROWS // bulk,
        stages=_STAGES if bulk == 1 else 2,
        block_size=options.block_size,
        first_blocks=options.first_blocks,
        last_blocks=options.last_blocks,
        keys_of_a_block=options.keys_of_a_block,
        columns=definition.columns(arrays, options),
        tile_keys=_KEYS * 2 // key.dtype.itemsize,
    )
    writes = {"scores": jax.ShapeDtypeStruct((*query.shape[:3], problem.columns), jnp.float32)}
    name = "cudnn_jax.ops.nsa._top_k_reduction.kernels:score"
    step = problem.step(name, arrays, writes, problem.programs)
    return request.launch(step, arrays)["scores"]
