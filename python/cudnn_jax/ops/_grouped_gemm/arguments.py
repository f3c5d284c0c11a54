"""From the public arguments to the primitive's."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cudnn_jax._runtime import kernels
from cudnn_jax.ops import _arguments as check
from cudnn_jax.ops._bound import Bound
from cudnn_jax.ops._grouped_gemm import definition, op
from cudnn_jax.ops._grouped_gemm.problem import SCALE_BLOCK
from cudnn_jax.ops._products import arguments
from cudnn_jax.ops._products.op import Activation


def parse(
    given: dict[str, Any],
    group_offset: Any,
    activation: Activation | None,
    out_dtype: Any,
    precision: Any,
) -> Bound:
    """`given` has the arrays, under their public names."""
    sides = definition.GATED if activation else definition.PLAIN
    inputs = {n: arguments.factor(n, given[n]) for n in ("a", *(side.weight for side in sides))}
    dtypes = [x.dtype for x in inputs.values()]
    a, weight, *others = inputs.values()
    if a.ndim != 2:
        raise ValueError(f"a must be [M, K], got shape {a.shape}")
    rows, depth = a.shape
    if not jax.export.is_symbolic_dim(rows) and rows > definition.MOST_ROWS:
        raise ValueError(f"a must have fewer than 2**30 rows, got {rows}")
    if weight.ndim != 3 or weight.shape[1] != depth:
        raise ValueError(
            f"{sides[0].weight} must be [E, K, N], with K = {depth}, got shape {weight.shape}"
        )
    if others and others[0].shape != weight.shape:
        raise ValueError(
            f"up_weight must have gate_weight's shape, {weight.shape}, got {others[0].shape}"
        )
    experts, _, columns = weight.shape

    blocks = kernels.blocks(depth, SCALE_BLOCK)
    widths = [1, columns, *[columns // SCALE_BLOCK] * (columns % SCALE_BLOCK == 0)]
    terms = {
        "router_weight": _term(given, "router_weight", M=[rows]),
        "a_scale": _scale(given, "a_scale", M=[1, rows], K=[1, blocks]),
    }
    for side in sides:
        terms[side.bias] = _term(given, side.bias, E=[experts], N=[columns])
        terms[side.scale] = _scale(given, side.scale, E=[1, experts], K=[1, blocks], N=widths)
    is_linear = not activation and all(x is None for x in terms.values())

    groups = _groups(given["group_sizes"], group_offset, experts)
    positions = {"rows": jnp.arange(rows, dtype=jnp.int32), **groups}
    if out_dtype is not None:
        check.dtype("out_dtype", out_dtype, check.REALS)
    return Bound(
        op.declare(is_gated=bool(activation), is_linear=is_linear),
        inputs | terms | positions,
        arguments.options(dtypes, terms, activation, out_dtype, precision),
    )


def _groups(group_sizes: Any, group_offset: Any, experts: int) -> dict[str, jax.Array]:
    sizes = check.indices("group_sizes", group_sizes)
    if sizes.ndim != 1 or len(sizes) < experts or (group_offset is None and len(sizes) > experts):
        raise ValueError(
            f"group_sizes must have a size for each of the {experts} experts, "
            f"or with group_offset for more, got shape {sizes.shape}"
        )
    groups = jnp.arange(experts, dtype=jnp.int32)
    if group_offset is not None:
        offset = check.indices("group_offset", group_offset)
        if offset.shape not in ((), (1,)):
            raise ValueError(f"group_offset must be a single number, got shape {offset.shape}")
        if (
            isinstance(group_offset, int | np.integer)
            and not 0 <= group_offset <= len(sizes) - experts
        ):
            raise ValueError(
                f"group_offset must be from 0 to {len(sizes) - experts}, got {group_offset}"
            )
        groups += offset.reshape(()).clip(-experts, len(sizes))
    return {"group_sizes": sizes, "groups": groups}


def _term(given: dict[str, Any], name: str, **sizes: list[int]) -> jax.Array | None:
    """Each axis has one of its `sizes`."""
    if given.get(name) is None:
        return None
    x = check.array(name, given[name])
    if x.ndim != len(sizes) or any(
        n not in s for n, s in zip(x.shape, sizes.values(), strict=True)
    ):
        choices = ", ".join(" or ".join(map(str, dict.fromkeys(each))) for each in sizes.values())
        raise ValueError(f"{name} must be [{', '.join(sizes)}] = [{choices}], got shape {x.shape}")
    return check.term(name, x, x.shape, "")


def _scale(given: dict[str, Any], name: str, **sizes: list[int]) -> jax.Array | None:
    """A number, or else of full rank: a vector could be meant for any of the axes."""
    if given.get(name) is not None and not (x := check.array(name, given[name])).ndim:
        is_double = check.array("a", given["a"]).dtype == jnp.float64
        return check.term(name, x.astype("float32") if x.weak_type and not is_double else x, (), "")
    return _term(given, name, **sizes)
