"""From the public arguments to a method, its arrays, and a way onto the shards."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from cudnn_jax._primitive import config
from cudnn_jax._primitive.declaration import Arrays
from cudnn_jax._primitive.manual_axes import vary_together
from cudnn_jax.ops import _arguments as check
from cudnn_jax.ops._context_parallel import all_gather, all_to_all, ring
from cudnn_jax.ops._context_parallel.shards import DIFFERENTIABLE, Context
from cudnn_jax.ops._sdpa import arguments as sdpa_arguments
from cudnn_jax.ops._sdpa.checks import window

Run = Callable[[ModuleType, Context, Arrays], Arrays]

_METHODS = {"ring": ring, "all_gather": all_gather, "all_to_all": all_to_all}
_OPTIONS = {
    "scale",
    "local_window_size",
    "padding_segment_id",
    "max_segments",
    "softcap",
    "precision",
}


@dataclasses.dataclass(frozen=True)
class Arguments:
    method: ModuleType
    context: Context
    inputs: Arrays
    local: sdpa_arguments.Arguments

    def checked_outputs(self, d_out: Any, out: Any, saved: Any, d_saved: Any) -> Arrays:
        names = {"lse": "saved", "d_lse": "d_saved"}
        checked = self.local.checked_outputs(d_out, out, saved, d_saved)
        return {names.get(name, name): x for name, x in checked.items()}

    def on_shards(self, run: Run, arrays: Arrays, like: Mapping[str, str]) -> Arrays:
        """`like` names, for each result, the array that it is sharded as."""
        axis, mesh = self.context.axis, _mesh_of(arrays["query"])
        if axis not in mesh.axis_names or axis in mesh.manual_axes:
            return _on_this_shard(run, self.method, self.context, arrays)
        devices = mesh.shape[axis]
        for name in ("query", "key"):
            if (length := arrays[name].shape[1]) % devices:
                raise ValueError(
                    f"{name} must have a length that {devices} devices can share, got {length}"
                )
        specs = _specs(arrays, mesh, axis)
        if mesh.explicit_axes:
            typed = _specs(arrays, mesh, axis, mesh.explicit_axes)
            arrays = {
                n: jax.sharding.reshard(x, NamedSharding(mesh, typed[n])) for n, x in arrays.items()
            }
        out_specs = tuple((name, specs[source]) for name, source in like.items())
        return _on_mesh(
            run, self.method, self.context, mesh, tuple(specs.items()), out_specs, arrays
        )


@functools.partial(jax.jit, static_argnums=range(6))
def _on_mesh(
    run: Run,
    method: ModuleType,
    context: Context,
    mesh: Any,
    specs: Any,
    out_specs: Any,
    arrays: Arrays,
) -> Arrays:
    # An Explicit axis that no array uses is left alone, since a vmap may be sharded over it.
    used = jax.tree.leaves(tuple(dict(specs)["query"]))
    return jax.shard_map(
        functools.partial(_on_this_shard, run, method, context),
        mesh=mesh,
        in_specs=(dict(specs),),
        out_specs=dict(out_specs),
        axis_names={*used, *mesh.auto_axes},
    )(arrays)


def _on_this_shard(run: Run, method: ModuleType, context: Context, arrays: Arrays) -> Arrays:
    devices = check.axis_size(context.axis)
    _, length, heads, _ = arrays["query"].shape
    if method is all_to_all and heads % devices:
        raise ValueError(
            f'query must have heads that {devices} devices can share with method="all_to_all", '
            f"got {heads}"
        )
    if method is not all_to_all and context.is_causal and length % 2:
        raise ValueError(
            f"query must have an even length on each device with is_causal, got {length}"
        )
    *aligned, _ = vary_together([*arrays.values(), context.index])
    return run(method, context, dict(zip(arrays, aligned, strict=True)))


def parse(
    query: Any,
    key: Any,
    value: Any,
    *,
    axis_name: Any,
    method: Any = "ring",
    is_causal: Any = False,
    query_segment_ids: Any = None,
    key_segment_ids: Any = None,
    implementation: Any = None,
    checkpoint_name: Any = "sdpa",
    **options: Any,
) -> Arguments:
    check.no_others(options.keys() - _OPTIONS)
    if options.get("scale") is not None:
        options["scale"] = check.number("scale", options["scale"])
    ids = {"query_segment_ids": query_segment_ids, "key_segment_ids": key_segment_ids}
    local = sdpa_arguments.parse(query, key, value, is_causal=is_causal, **ids, **options)
    inputs = {name: local.inputs[name] for name in DIFFERENTIABLE}
    if not local.is_batched or inputs["query"].dtype.name not in check.REALS:
        raise ValueError(
            f"query must be [batch, length, heads, head_dim] in one of {check.REALS}, "
            f"got {jax.typeof(query)}"
        )
    if is_causal and inputs["key"].shape[1] != inputs["query"].shape[1]:
        raise ValueError(
            f"key must have the length of query with is_causal, got {inputs['key'].shape}"
        )
    if query_segment_ids is not None:
        inputs |= {
            f"{side}_segment_ids": local.inputs[f"{side}_segments"] for side in ("query", "key")
        }

    check.one_of("method", method, list(_METHODS))
    has_own_ids = key_segment_ids is not None and key_segment_ids is not query_segment_ids
    if is_causal and has_own_ids and method != "all_to_all":
        raise ValueError("key_segment_ids must be left out with is_causal: they are the queries'")
    if options.get("local_window_size") is not None:
        if not (method == "all_to_all" or (method == "all_gather" and is_causal)):
            raise ValueError(
                'local_window_size must come with method="all_to_all", '
                'or with "all_gather" and is_causal'
            )
        options["local_window_size"] = window(options["local_window_size"], False)
    frozen = local.options
    options |= {"precision": frozen.precision, "softcap": frozen.softcap}
    context = Context(
        check.string("axis_name", axis_name),
        bool(is_causal),
        tuple(sorted(options.items())),
        config.current(implementation),
        check.string("checkpoint_name", checkpoint_name),
    )
    return Arguments(_METHODS[method], context, inputs, local)


def _mesh_of(x: jax.Array) -> Any:
    current = jax.sharding.get_abstract_mesh()
    return jax.typeof(x).sharding.mesh if current.empty else current


def _specs(arrays: Arrays, mesh: Any, axis: Any, only: Any = None) -> dict[str, PartitionSpec]:
    """The length on `axis`, the batch as the query's type has it, and the heads as the key's.

    No type tells of an Auto axis, so it takes the batch if it can, and else the heads.
    """
    key, placed = arrays["key"], {axis}
    dims: list[list[str]] = [[], [axis], []]
    for dim, name in ((0, "query"), (2, "key")):
        entry = jax.typeof(arrays[name]).sharding.spec[dim] or ()
        dims[dim] = [a for a in (entry if isinstance(entry, tuple) else [entry]) if a not in placed]
        placed.update(dims[dim])
    for other in mesh.auto_axes:
        for dim in (0, 2):
            shards = math.prod(mesh.shape[a] for a in (*dims[dim], other))
            if other not in placed and key.shape[dim] % shards == 0:
                dims[dim].append(other)
                placed.add(other)
    entries = [tuple(a for a in axes if only is None or a in only) or None for axes in dims]
    return {name: PartitionSpec(*entries[: x.ndim]) for name, x in arrays.items()}
