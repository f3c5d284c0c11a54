"""The declaration, for each number of dimensions that the rows have."""

import functools

from cudnn_jax._primitive.declaration import Op, Pass
from cudnn_jax.ops._sparse.top_k import definition, triton


@functools.cache
def top_k(row_dims: int) -> Op:
    parallel = tuple(f"row{axis}" for axis in range(row_dims))
    rows = " ".join(parallel)
    return Op(
        name="top_k",
        inputs={"scores": f"{rows} c", "starts": rows, "ends": rows},
        outputs={"indices": f"{rows} k"},
        parallel=parallel,
        forward=Pass(definition.forward, {"triton": triton.forward}),
        backward=None,
    )
