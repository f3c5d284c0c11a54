"""The declarations."""

import functools

import jax.numpy as jnp
import numpy as np

from cudnn_jax._primitive.declaration import Arrays, Op, Pass
from cudnn_jax.ops._grouped_gemm import cudnn, definition, triton


@functools.cache
def declare(*, is_gated: bool, is_linear: bool = False) -> Op:
    """With no bias and no scale a product `is_linear`, and shards may each sum a part of it."""
    sides = definition.GATED if is_gated else definition.PLAIN
    residuals = [side.result for side in sides if is_gated]
    forward, backward = {"triton": triton.forward}, {"triton": triton.backward}
    if not is_gated:
        forward["cudnn"], backward["cudnn"] = cudnn.forward, cudnn.backward
    return Op(
        name="grouped_gemm_glu" if is_gated else "grouped_gemm",
        inputs={
            "a": "l m k",
            **{side.weight: "l e k n" for side in sides},
            **{side.bias: "l e n" for side in sides},
            "router_weight": "l m",
            "a_scale": "l m blocks",
            **{side.scale: "l e blocks n" for side in sides},
            "group_sizes": "l g",
            "rows": "l m",
            "groups": "l e",
        },
        outputs=dict.fromkeys(("out", *residuals), "l m n"),
        residuals=frozenset(residuals),
        broadcasts=frozenset(side.weight for side in sides),
        parallel=("l", "m", "e", "n", *["k"] * is_linear),
        forward=Pass(definition.forward, forward),
        backward=Pass(None, backward),
        is_tuned=True,
        examples=_even_groups,
        prefers_kernels=True,
    )


def _even_groups(arrays: Arrays) -> Arrays:
    rows, groups = arrays["rows"].shape[1], arrays["groups"].shape[1]
    cuts = np.linspace(0, rows, groups + 1).astype(int)
    sizes = np.resize(np.diff(cuts), arrays["group_sizes"].shape[1])
    examples = {"group_sizes": sizes, "rows": np.arange(rows), "groups": np.arange(groups)}
    return {
        name: jnp.broadcast_to(x.astype(np.int32), arrays[name].shape)
        for name, x in examples.items()
    }
