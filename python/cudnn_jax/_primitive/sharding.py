"""A call under shard_map, on an Explicit mesh and on an Auto mesh."""

import functools
import hashlib
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from cudnn_jax._primitive.declaration import Call
from cudnn_jax._primitive.lanes import Run, define, result_types
from cudnn_jax._primitive.layout import Layout, mesh_axes
from cudnn_jax._primitive.manual_axes import vary_together, varying
from cudnn_jax._version import __version__


def explicit_layout(call: Call, avals: Sequence[Any]) -> Layout | None:
    """The layout that the operands' types imply; None if they carry no Explicit sharding."""
    mesh = next((a.sharding.mesh for a in avals if a.sharding.mesh.explicit_axes), None)
    return None if mesh is None else Layout(call, mesh, avals)


def explicit_sharding(x: Any) -> NamedSharding | None:
    """For an `out_sharding`, which only an Explicit mesh takes."""
    sharding = jax.typeof(x).sharding
    return sharding if sharding.mesh.explicit_axes else None


def shard_size(x: Any, axis: int) -> int:
    """On an Explicit mesh. JAX's `shard_shape` fails where some of its axes are manual."""
    sharding = jax.typeof(x).sharding
    shards = math.prod(sharding.mesh.shape[name] for name in mesh_axes(sharding.spec[axis]))
    return x.shape[axis] // shards


def align(call: Call, operands: Sequence[jax.Array]) -> list[jax.Array]:
    """Gives the operands matching types. Its transpose sums the gradients of shared operands."""
    aligned = list(map(_cut_loose_if_empty, vary_together(operands)))
    if layout := explicit_layout(call, avals := [jax.typeof(x) for x in aligned]):
        layout.warn_of_gathers(avals)
        return list(map(_reshard, aligned, layout.shardings(call.operands)))
    return aligned


def _cut_loose_if_empty(x: jax.Array) -> jax.Array:
    """JAX 0.11.2 crashes on compiling a shard_map that uses an empty argument."""
    return jnp.zeros_like(x) if 0 in x.shape and varying(x) else x


def as_gradient_of(x: jax.Array, gradient: jax.Array, *, is_maximum: bool = False) -> jax.Array:
    """The transpose of `align`, for a backward pass that is called directly."""
    if shared := varying(gradient) - varying(x):
        gradient = (jax.lax.pmax if is_maximum else jax.lax.psum)(gradient, tuple(sorted(shared)))
    if not (sharding := explicit_sharding(gradient)):
        return gradient
    return _reshard(gradient, sharding.update(spec=jax.typeof(x).sharding.spec))


def _reshard(x: jax.Array, sharding: NamedSharding) -> jax.Array:
    return x if jax.typeof(x).sharding == sharding else jax.sharding.reshard(x, sharding)


def result_avals(call: Call, avals: Sequence[Any]) -> list[Any]:
    layout = explicit_layout(call, avals)
    unsharded = avals[0].sharding.update(spec=jax.sharding.PartitionSpec())
    shardings = layout.shardings(call.results) if layout else [unsharded] * len(call.results)
    return [
        avals[0].update(shape=t.shape, dtype=t.dtype, sharding=sharding, weak_type=False)
        for t, sharding in zip(result_types(call, avals), shardings, strict=True)
    ]


def define_on_any_mesh(call: Call, *operands: jax.Array) -> Sequence[jax.Array]:
    """The definition, which is written with no thought of sharding in types."""
    layout = explicit_layout(call, [jax.typeof(x) for x in operands])
    if layout is None:
        return define(call, *operands)
    return jax.sharding.auto_axes(
        functools.partial(define, call),
        axes=layout.mesh.explicit_axes,
        out_sharding=list(layout.shardings(call.results)),
    )(*operands)


def over_explicit_mesh(layout: Layout, run: Run) -> Run:
    call = layout.call
    return jax.shard_map(
        functools.partial(layout.run_shard, lambda *operands: run(*align(call, operands))),
        mesh=layout.mesh,
        in_specs=tuple(map(layout.spec, call.operands)),
        out_specs=tuple(map(layout.spec, call.results)),
        axis_names=set(layout.mesh.explicit_axes),
    )


def over_auto_mesh(call: Call, run: Run, avals: Sequence[Any]) -> Run:
    def partition(mesh: Mesh, operands: Sequence[Any], _: Any) -> tuple[Any, ...]:
        layout = Layout(call, mesh, operands)
        layout.warn_of_gathers(operands)

        def run_shard(*operands: jax.Array) -> Sequence[jax.Array]:
            # XLA calls back under whatever mesh the user has set, which a shard must not see.
            with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
                return layout.run_shard(run, *operands)

        return mesh, run_shard, layout.shardings(call.results), layout.shardings(call.operands)

    partitioned = custom_partitioning(lambda *operands: tuple(run(*operands)))
    rule, replicated = _sharding_rule(call, avals)
    partitioned.def_partition(partition, sharding_rule=rule, need_replication_factors=replicated)

    def named(*operands: jax.Array) -> Sequence[jax.Array]:
        return partitioned(*operands)

    # The per-shard function is not part of the module, so its identity goes in a name. Otherwise
    # jax_remove_custom_partitioning_ptr_from_cache_key would let two different calls share code.
    digest = hashlib.sha256(f"{__version__} {call!r}".encode()).hexdigest()
    named.__name__ = f"{call.name}_{digest[:16]}"
    return jax.jit(named)


def _sharding_rule(call: Call, avals: Sequence[Any]) -> tuple[str, tuple[str, ...]]:
    """The declaration in Shardy's notation, where one factor may have only one size."""
    replicated: dict[str, None] = {}

    def factors(name: str, x: Any) -> str:
        words = {dim: f"{dim}_{size}" for dim, size in zip(call.dims(name), x.shape, strict=True)}
        replicated.update({word: None for dim, word in words.items() if dim not in call.parallel})
        return " ".join(words.values())

    operands = ", ".join(map(factors, call.operands, avals))
    results = ", ".join(map(factors, call.results, result_types(call, avals)))
    return f"{operands} -> {results}", tuple(replicated)
