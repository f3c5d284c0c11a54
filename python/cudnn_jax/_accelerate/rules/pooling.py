"""`reduce_window` by the maximum, with the channels last."""

from typing import Any

import jax

from cudnn_jax import ops
from cudnn_jax._accelerate.axes import flat
from cudnn_jax._accelerate.dtypes import common_dtype
from cudnn_jax._accelerate.swaps import Match, NearMiss, Slot
from cudnn_jax._accelerate.terms import Term


def find(root: Term) -> Match:
    params, (x,) = root.equation.params, root.operands
    dims = list(
        zip(params["window_dimensions"], params["window_strides"], params["padding"], strict=True)
    )
    pooled = [dim for dim, each in enumerate(dims) if each != (1, 1, (0, 0))]
    if {*params["base_dilation"], *params["window_dilation"]} != {1}:
        raise NearMiss("it is dilated")
    space = slice(min(pooled, default=0), -1)
    if not pooled or pooled[-1] == len(dims) - 1 or len(dims[space]) > 3:
        raise NearMiss("it is not over 1 to 3 axes that the channels follow")
    if any(min(padding) < 0 for *_, padding in dims):
        raise NearMiss("its padding is negative")
    operands = {"x": Slot(x, x.index, dtype=common_dtype(x), is_full=True)}
    options, whole = (
        tuple(zip(*dims[space], strict=True)),
        flat(*x.index[space], *root.index[space]),
    )
    return Match(_pool, options, operands, [Slot(root, root.index)], whole=whole)


def _pool(options: Any, _: Any, x: Any) -> list[jax.Array]:
    window, strides, padding = options
    return [ops.max_pool_forward_jax(x, window, strides=strides, padding=padding)]
