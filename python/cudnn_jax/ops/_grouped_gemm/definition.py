"""Grouped products in plain JAX, with memory and work that are linear in the rows.

Every array has vmap's lanes in front. `rows` and `groups` number a shard's rows, and the groups of
its experts, among those of the whole call.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from cudnn_jax._primitive.declaration import Arrays
from cudnn_jax._primitive.precision import wide, wide_dtype
from cudnn_jax.ops._grouped_gemm.problem import SCALE_BLOCK
from cudnn_jax.ops._products import op
from cudnn_jax.ops._products.op import Options

MOST_ROWS = 2**30 - 1
"""Two such numbers add up within int32."""


class Side(NamedTuple):
    """The names of one product's arrays."""

    weight: str
    scale: str
    bias: str
    result: str


PLAIN = (Side("b", "b_scale", "bias", "out"),)
GATED = tuple(Side(f"{s}_weight", f"{s}_scale", f"{s}_bias", s) for s in ("gate", "up"))


def sides(options: Options) -> tuple[Side, ...]:
    return GATED if options.activation else PLAIN


def origin(arrays: Arrays) -> jax.Array:
    """`[lanes, 2]`: the first row, and the first group. The sum serves an empty array too."""
    return jnp.stack([arrays[name][:, :1].sum(1, "int32") for name in ("rows", "groups")], 1)


def edges(arrays: Arrays) -> jax.Array:
    """`[lanes, E + 1]`: the row at which each expert begins, and that at which the last ends."""
    first_row, first_group = jnp.split(origin(arrays), 2, 1)
    sizes = jnp.pad(arrays["group_sizes"].clip(0, MOST_ROWS), ((0, 0), (1, 0)))
    starts = jax.lax.associative_scan(lambda x, y: jnp.minimum(x + y, MOST_ROWS), sizes, axis=1)
    groups = first_group + jnp.arange(arrays["groups"].shape[1] + 1, dtype="int32")[None]
    local = jnp.take_along_axis(starts, groups.clip(0, sizes.shape[1] - 1), 1) - first_row
    return local.clip(0, arrays["rows"].shape[1])


def without_spare_rows(x: jax.Array, arrays: Arrays) -> jax.Array:
    """Zeros in the rows that no expert here has, whatever they held. `x` is `[lanes, M, ...]`."""
    bounds, rows = edges(arrays), jnp.arange(arrays["rows"].shape[1], dtype="int32")[None]
    is_used = (bounds[:, :1] <= rows) & (rows < bounds[:, -1:])
    return jnp.where(jnp.expand_dims(is_used, range(2, x.ndim)), x, jnp.zeros((), x.dtype))


def dequantized(arrays: Arrays, options: Options) -> Arrays:
    """The factors times their scales, in the dtype in which they are multiplied."""

    def scaled(x: jax.Array, scale: jax.Array, k_axis: int) -> jax.Array:
        if scale.shape[k_axis] > 1:
            blocks = jnp.repeat(scale, SCALE_BLOCK, k_axis)
            scale = jax.lax.slice_in_dim(blocks, 0, x.shape[k_axis], axis=k_axis)
        if scale.shape[-1] > 1:
            scale = jnp.repeat(scale, x.shape[-1] // scale.shape[-1], -1)
        return wide(x) * scale.astype(wide_dtype(x))

    factors = {"a": arrays["a"]} | {side.weight: arrays[side.weight] for side in sides(options)}
    if "a_scale" in arrays:
        a, scale = (without_spare_rows(wide(arrays[name]), arrays) for name in ("a", "a_scale"))
        factors["a"] = scaled(a, scale, -1)
    for side in sides(options):
        if side.scale in arrays:
            factors[side.weight] = scaled(arrays[side.weight], arrays[side.scale], -2)
    return {name: x.astype(options.factor_dtype) for name, x in factors.items()}


def gated(arrays: Arrays, options: Options) -> jax.Array:
    """From "gate", "up" and "router_weight". Spare rows are left to the caller."""
    assert options.activation is not None
    y = options.activation.function(wide(arrays["gate"]), wide(arrays["up"]))
    if "router_weight" in arrays:
        y = y * arrays["router_weight"][..., None].astype(y.dtype)
    return y.astype(options.out_dtype)


def forward(arrays: Arrays, options: Options) -> Arrays:
    exact = options
    if any(name.endswith("scale") for name in arrays):  # So that scaled factors are not rounded.
        dtype = "float64" if options.product_dtype == "float64" else "float32"
        exact = dataclasses.replace(options, factor_dtype=dtype, product_dtype=dtype)
    factors, bounds = dequantized(arrays, exact), edges(arrays)

    def product(side: Side) -> jax.Array:
        b = jnp.broadcast_to(factors[side.weight], (len(bounds), *arrays[side.weight].shape[1:]))
        of_lanes = jax.vmap(functools.partial(_product, options=exact))
        return of_lanes(factors["a"], b, arrays.get(side.bias), bounds).astype(
            options.product_dtype
        )

    results = {side.result: product(side) for side in sides(options)}
    if not options.activation:
        return {"out": results["out"].astype(options.out_dtype)}
    return results | {"out": without_spare_rows(gated(arrays | results, options), arrays)}


def _product(
    a: jax.Array, b: jax.Array, bias: jax.Array | None, bounds: jax.Array, options: Options
) -> jax.Array:
    """One batched matmul, of tiles as tall as the mean group. There are at most two an expert."""
    rows, experts = a.shape[0], len(b)
    out = jnp.zeros((rows, b.shape[2]), options.product_dtype)
    if rows == 0 or experts == 0:
        return out
    height = (rows + experts - 1) // experts
    most = 2 * experts - 1
    tiles = jnp.arange(most if jax.export.is_symbolic_dim(rows) else min(most, rows), dtype="int32")
    counts = (jnp.diff(bounds) + height - 1) // height
    ends = jnp.cumsum(counts)
    expert = (ends[None, :-1] <= tiles[:, None]).sum(1, "int32")
    first = bounds[expert] + (tiles - (ends - counts)[expert]) * height
    index = first[:, None] + jnp.arange(height, dtype="int32")[None]
    index = jnp.where(index < bounds[expert + 1][:, None], index, rows)

    # Widened, so that the gradients of an expert's tiles are summed in float32.
    product = op.multiply(a.at[index].get(mode="fill", fill_value=0), wide(b)[expert], options)
    terms = {} if bias is None else {"bias": wide(bias)[expert, None]}
    return out.at[index].add(op.affine(product, terms), mode="drop")
