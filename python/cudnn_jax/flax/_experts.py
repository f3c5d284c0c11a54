"""Sending each token to its experts, and adding up what they give."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from cudnn_jax import ops
from cudnn_jax._primitive import config
from cudnn_jax._primitive.layout import mesh_axes
from cudnn_jax._primitive.manual_axes import vary_together
from cudnn_jax._primitive.precision import wide
from cudnn_jax._primitive.sharding import explicit_sharding


class Routing(NamedTuple):
    """Each has the leading axes of the tokens."""

    experts: jax.Array
    """`[..., top_k]`, integers. One that is no expert's number, such as -1, adds nothing."""
    weights: jax.Array
    """`[..., top_k]`."""
    logits: Any = None
    """`[..., num_experts]`, for a loss that balances the experts."""


jax.export.register_namedtuple_serialization(Routing, serialized_name="cudnn_jax.Routing")


class Experts(NamedTuple):
    gate: jax.Array
    up: jax.Array
    down: jax.Array
    gate_bias: jax.Array | None
    up_bias: jax.Array | None
    down_bias: jax.Array | None


def mix(
    x: jax.Array, routing: Routing, experts: Experts, axis_name: Any, **options: Any
) -> jax.Array:
    """With an `axis_name`, each device along it has its own tokens and its own experts."""
    tokens = x, routing.experts, routing.weights
    is_explicit = any(map(explicit_sharding, jax.tree.leaves((x, experts))))
    if axis_name is None:
        return (_on_explicit_mesh if is_explicit else _part)(tokens, experts, **options)
    if is_explicit:  # JAX's psum_scatter fails there.
        raise ValueError(
            "with axis_name, shard_map must take all the mesh's Explicit axes. "
            "Without shard_map and axis_name, the layer follows the shardings of its arrays."
        )
    everyone = _numbered_locally(jax.lax.all_gather(tokens, axis_name), experts, axis_name)
    return jax.lax.psum_scatter(_part(everyone, experts, **options), axis_name)


def _numbered_locally(tokens: Any, experts: Experts, axis_name: Any) -> Any:
    x, chosen, weights = tokens
    return x, chosen - len(experts.gate) * jax.lax.axis_index(axis_name), weights


def _on_explicit_mesh(tokens: Any, experts: Experts, **options: Any) -> jax.Array:
    """Experts stay where they are. Each device sorts only the tokens that it has, or gathers."""
    given, stored = (jax.typeof(x).sharding for x in (tokens[0], experts.gate))
    sharding, split = stored if given.mesh.empty else given, mesh_axes(stored.spec[0])
    kept = [tuple(a for a in mesh_axes(entry) if a not in split) for entry in given.spec[:-1]]
    specs = PartitionSpec(*kept), PartitionSpec(split)

    def of_device(tokens: Any, experts: Experts) -> jax.Array:
        tokens = _numbered_locally(tokens, experts, split) if split else tokens
        return jax.lax.psum(_part(tokens, experts, **options), split)

    # With names, shard_map fails under a vmap over one of them. No names stand for all.
    mesh = sharding.mesh
    names = set() if mesh.are_all_axes_explicit else set(mesh.explicit_axes)
    mapped = jax.shard_map(
        of_device, mesh=mesh, in_specs=specs, out_specs=specs[0], axis_names=names
    )
    placed = map(jax.sharding.reshard, (tokens, experts), (sharding.update(spec=s) for s in specs))
    return jax.sharding.reshard(mapped(*placed), sharding.update(spec=given.spec))


def _part(tokens: Any, experts: Experts, activation: Any, **options: Any) -> jax.Array:
    """What this device's experts add to the result."""
    shape, count = tokens[0].shape, len(experts.gate)
    x, chosen, weights = (jax.lax.collapse(each[None], 0, -1) for each in tokens)
    # Choices of no expert here go last, as spare rows.
    chosen = jnp.where((chosen >= 0) & (chosen < count), chosen, count)
    places = jnp.arange(chosen.size, dtype=jnp.int32)
    # Left to itself, a sort types the values as the same on all devices, though the keys differ.
    _, order = jax.lax.sort_key_val(*vary_together([chosen.ravel(), places]))
    sizes = jnp.bincount(chosen.ravel(), length=count)
    rows = jnp.zeros_like(order).at[order].set(places, unique_indices=True).reshape(chosen.shape)
    sources = order // chosen.shape[1]

    is_plain = config.current(options["implementation"]).implementation == "xla"
    to_rows, to_tokens = (_to_rows, _to_tokens) if is_plain else _EACH_OTHERS_TRANSPOSE
    hidden = ops.grouped_gemm_glu_forward_jax(
        to_rows(*vary_together([x, sources, rows])),
        experts.gate,
        experts.up,
        sizes,
        gate_bias=experts.gate_bias,
        up_bias=experts.up_bias,
        router_weight=weights.ravel().at[order].get(unique_indices=True),
        activation=activation,
        **options,
    )
    y = ops.grouped_gemm_forward_jax(hidden, experts.down, sizes, **options)
    y = to_tokens(*vary_together([y, sources, rows]))
    if experts.down_bias is not None:  # The router's weights are in `hidden`, and miss the bias.
        shares = jax.nn.one_hot(chosen, count, dtype=weights.dtype) * weights[..., None]
        y += jnp.dot(
            shares.sum(1).astype(y.dtype), experts.down_bias, precision=options["precision"]
        )
    return y.reshape(shape)


def _to_rows(x: jax.Array, sources: jax.Array, rows: jax.Array) -> jax.Array:
    return x.at[sources].get(mode="promise_in_bounds")


def _to_tokens(y: jax.Array, sources: jax.Array, rows: jax.Array) -> jax.Array:
    return wide(y.at[rows].get(mode="promise_in_bounds")).sum(1).astype(y.dtype)


def _with_transpose(function: Any, transpose: Any) -> Any:
    """JAX's own would be a scatter, with atomic additions."""
    wrapped = jax.custom_vjp(function)
    wrapped.defvjp(
        lambda x, *indices: (function(x, *indices), indices),
        lambda indices, cotangent: (transpose(cotangent, *indices), None, None),
    )
    return wrapped


_EACH_OTHERS_TRANSPOSE = (
    _with_transpose(_to_rows, _to_tokens),
    _with_transpose(_to_tokens, _to_rows),
)
