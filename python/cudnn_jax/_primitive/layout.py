"""How a call is split over a mesh, and what each shard has to do about it."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from cudnn_jax._primitive.declaration import Call
from cudnn_jax._primitive.errors import warn_of_gather
from cudnn_jax._primitive.lanes import Run, result_types


def mesh_axes(entry: Any) -> tuple[str, ...]:
    """Those that one entry of a `PartitionSpec` names."""
    return entry if isinstance(entry, tuple) else (entry,) if entry else ()


@dataclasses.dataclass(frozen=True)
class Split:
    """A parallel dimension of `size`, cut into `shards` along the mesh's `axes`."""

    axes: tuple[str, ...]
    size: int
    shards: int

    def cuts(self, size: int) -> bool:
        """Whether an array of this size is cut too. If not, every shard holds all of it."""
        return size % self.shards == 0

    def entries_used(self, size: int) -> jax.Array:
        """The entries of an uncut, shorter array (such as key heads) that serve this shard."""
        local, served = self.size // self.shards, self.size // size
        start = jax.lax.axis_index(self.axes) * local
        return (start + jnp.arange(0, local, math.gcd(local, served))) // served


class Layout:
    """Splits each parallel dimension as the first operand that is sharded along it is."""

    def __init__(self, call: Call, mesh: Mesh | AbstractMesh, operands: Sequence[Any]) -> None:
        self.call, self.mesh = call, mesh
        typed = (*operands, *result_types(call, operands))
        self.sizes: Mapping[str, Mapping[str, int]] = {
            name: dict(zip(call.dims(name), x.shape, strict=True))
            for name, x in zip(call.operands + call.results, typed, strict=True)
        }
        self.splits: dict[str, Split] = {}
        # The two passes have different operands, but the first is the same.
        deciding = operands[:1] if call.is_random else operands
        for name, x in zip(call.operands, deciding, strict=False):
            for dim, axes in self._mesh_axes(name, x):
                self._adopt(dim, axes)

    def _mesh_axes(self, name: str, x: Any) -> Iterator[tuple[str, tuple[str, ...]]]:
        for dim, entry in zip(self.call.dims(name), x.sharding.spec, strict=False):
            yield dim, mesh_axes(entry)

    @property
    def _taken(self) -> set[str]:
        return {axis for split in self.splits.values() for axis in split.axes}

    def warn_of_gathers(self, operands: Sequence[Any]) -> None:
        """Not over an axis that splits the call anyway, as in FSDP: plain JAX gathers there too."""
        op = self.call.op
        for name, x in self.call.named(operands).items():
            if name not in op.inputs or name in op.broadcasts:
                continue
            for dim, axes in self._mesh_axes(name, x):
                for axis in axes:
                    if axis not in self._taken and self.mesh.shape[axis] > 1:
                        place = self.call.dims(name).index(dim) - x.ndim
                        return warn_of_gather(op.name, name, place, axis)

    def _adopt(self, dim: str, axes: tuple[str, ...]) -> None:
        if not axes or dim not in self.call.parallel or dim in self.splits:
            return
        size = max(sizes[dim] for sizes in self.sizes.values() if dim in sizes)
        split = Split(axes, size, math.prod(self.mesh.shape[axis] for axis in axes))
        if split.cuts(size) and self._taken.isdisjoint(axes):
            self.splits[dim] = split

    def _is_cut(self, name: str, dim: str) -> bool:
        sizes = self.sizes[name]
        return dim in self.splits and dim in sizes and self.splits[dim].cuts(sizes[dim])

    def spec(self, name: str) -> PartitionSpec:
        return PartitionSpec(
            *(
                self.splits[dim].axes if self._is_cut(name, dim) else None
                for dim in self.sizes[name]
            )
        )

    def shardings(self, names: Sequence[str]) -> tuple[NamedSharding, ...]:
        return tuple(NamedSharding(self.mesh, self.spec(name)) for name in names)

    def run_shard(self, run: Run, *operands: jax.Array) -> tuple[jax.Array, ...]:
        """Calls `run` on this shard's part, and combines the results that shards have in common."""
        results = run(*map(self._select, self.call.operands, operands))
        return tuple(map(self._combine, self.call.results, results))

    def _selections(self, name: str) -> list[tuple[tuple[Any, ...], int, int]]:
        """The index, axis and whole size along each dimension of which a shard uses a part."""
        return [
            ((slice(None),) * axis + (self.splits[dim].entries_used(size),), axis, size)
            for axis, (dim, size) in enumerate(self.sizes[name].items())
            if dim in self.splits and size != 1 and not self._is_cut(name, dim)
        ]

    def _select(self, name: str, x: jax.Array) -> jax.Array:
        for index, _, _ in self._selections(name):
            x = x[index]
        return x

    def _combine(self, name: str, x: jax.Array) -> jax.Array:
        for index, axis, size in self._selections(name):
            x = jnp.zeros((*x.shape[:axis], size, *x.shape[axis + 1 :]), x.dtype).at[index].add(x)
        uncut = [split for dim, split in self.splits.items() if not self._is_cut(name, dim)]
        axes = tuple(axis for split in uncut for axis in split.axes)
        if not axes:
            return x
        if merge := self.call.op.merges.get(name):
            return merge(x, axes)
        reduce = jax.lax.pmax if name in self.call.op.maxima else jax.lax.psum
        wide = jnp.float32 if x.dtype == jnp.bfloat16 or x.dtype.itemsize == 1 else x.dtype
        # XLA's CPU compiler aborts on a bfloat16 reduction over a part of a mesh's axes.
        return jax.lax.platform_dependent(
            x,
            cpu=lambda x: reduce(x.astype(wide), axes).astype(x.dtype),
            default=lambda x: reduce(x, axes),
        )
