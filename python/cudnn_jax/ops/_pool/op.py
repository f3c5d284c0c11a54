"""The declarations, one for each number of batch and space dimensions."""

import functools

from cudnn_jax._primitive.declaration import Op, Pass
from cudnn_jax.ops._pool import definition, triton

_DEFINITIONS = {"max_pool": definition.maximum, "avg_pool": definition.average}


@functools.cache
def declare(name: str, batch_axes: int, space_axes: int) -> Op:
    batch = [f"n{axis}" for axis in range(batch_axes)]
    x, pooled = (" ".join([*batch, *letters[:space_axes], "c"]) for letters in ("dhw", "pqr"))
    return Op(
        name=name,
        inputs={"x": x},
        outputs={"out": pooled, "taps": pooled},
        residuals=frozenset({"taps"}),
        parallel=(*batch, "c"),
        forward=Pass(_DEFINITIONS[name], {"triton": triton.forward}),
        backward=Pass(None, {"triton": triton.backward}),
        is_tuned=True,
        prefers_kernels=True,
    )
