"""The declarations, one for each rank and choice of axes, since shards follow the axes.

Every array has a first axis of size 1, into which vmap's lanes fold.
"""

import functools
from typing import Any

from cudnn_jax._primitive.declaration import Op, Pass
from cudnn_jax.ops._norms import cudnn, definition, stages, triton

_TRITON = triton.forward, triton.backward
_CUDNN = cudnn.forward, cudnn.backward
_KERNELS: dict[str, dict[str, Any]] = {
    "layer_norm": {"triton": _TRITON, "cudnn": _CUDNN},
    "rms_norm": {"triton": _TRITON, "cudnn": _CUDNN},
    "rmsnorm_rht_amax": {"triton": _TRITON},
    "batch_norm": {"cudnn": _CUDNN},
    "instance_norm": {"cudnn": _CUDNN},
}


@functools.cache
def whole(name: str, rank: int, axes: tuple[int, ...]) -> Op:
    """Each pass is one launch, which has to see all of `axes`."""
    dims, kept = _dims(rank, axes)
    forward, backward = (
        {kind: passes[direction] for kind, passes in _KERNELS[name].items()} for direction in (0, 1)
    )
    return Op(
        name=name,
        inputs=dict.fromkeys(stages.OPERANDS, dims),
        outputs={"out": dims, "sum": dims, "mean": kept, "inverse": kept, "amax": kept},
        residuals=frozenset({"mean", "inverse"}),
        statistics=frozenset({"amax"}),
        broadcasts=frozenset({"weight", "bias"}),
        parallel=tuple(dim for dim in dims.split() if dim in kept.split()),
        forward=Pass(definition.whole_norm, forward),
        backward=Pass(None, backward),
        is_tuned=True,
        prefers_kernels=True,
    )


@functools.cache
def staged(name: str, rank: int, axes: tuple[int, ...]) -> Op:
    dims, kept = _dims(rank, axes)
    statistics = ("mean", "inverse", "batch_mean", "batch_variance")
    return Op(
        name=name,
        inputs=dict.fromkeys(stages.OPERANDS, dims) | {"given_mean": kept, "given_variance": kept},
        outputs={"out": dims, "sum": dims} | dict.fromkeys(statistics, kept),
        residuals=frozenset(statistics[:2]),
        statistics=frozenset(statistics[2:]),
        parallel=tuple(dims.split()[: -1 if name == "group_norm" else None]),
        forward=Pass(definition.norm, {"triton": stages.forward}),
        backward=Pass(None, {"triton": stages.backward}),
        is_staged=True,
    )


def _dims(rank: int, axes: tuple[int, ...]) -> tuple[str, str]:
    """Those of `x`, and of a statistic."""
    dims = " ".join(f"axis{axis}" for axis in range(rank))
    return dims, " ".join(f"{'one' if axis in axes else 'axis'}{axis}" for axis in range(rank))
