"""cuDNN's grouped matmul: the bare product, and the gradient of its rows."""

import jax
import jax.numpy as jnp

from cudnn_jax._primitive.declaration import Arrays, Request
from cudnn_jax._runtime.step import Node, Step, Tensor, Unsupported
from cudnn_jax.ops._grouped_gemm import definition
from cudnn_jax.ops._products.op import Options


def forward(arrays: Arrays, options: Options, request: Request) -> Arrays:
    return {"out": _multiply(arrays["a"], arrays["b"].swapaxes(2, 3), arrays, options, request)}


def backward(arrays: Arrays, options: Options, request: Request) -> Arrays:
    if request.wanted != ("d_a",):
        raise Unsupported('it gives only the gradient of a; "triton" gives them all')
    return {"d_a": _multiply(arrays["d_out"], arrays["b"], arrays, options, request)}


def _multiply(
    a: jax.Array, weight: jax.Array, arrays: Arrays, options: Options, request: Request
) -> jax.Array:
    """cuDNN wants the sum along the last axis of both factors."""
    dtype = options.out_dtype
    if not arrays.keys().isdisjoint({"bias", "a_scale", "b_scale"}):
        raise Unsupported("it takes no bias and no scales")
    if {arrays["a"].dtype.name, arrays["b"].dtype.name, dtype} not in ({"bfloat16"}, {"float16"}):
        raise Unsupported("a, b and the result must all be bfloat16, or all float16")
    if len(a) > 1:
        raise Unsupported("it takes no lanes of vmap")

    reads = {"a": a, "b": weight[0], "starts": definition.edges(arrays)[0, :-1, None, None]}
    b = Tensor.view("b", dtype, reads["b"].shape, axes=(0, 2, 1))
    starts = Tensor.view("starts", "int32", reads["starts"].shape)
    y = Tensor.view("y", dtype, (*a.shape[:2], b.dims[2]))
    if max(x.nbytes for x in (a, reads["b"], y)) >= 2**31 * jnp.dtype(dtype).itemsize:
        raise Unsupported("it takes arrays of fewer than 2**31 elements")
    node = Node("grouped_matmul", {name: name for name in reads}, {"y": "y"}, {})
    excluded = () if request.settings.bits_may_vary else ("nondeterministic",)
    step = Step((Tensor.view("a", dtype, a.shape), b, starts), (y,), (node,), excluded=excluded)
    # It leaves rows before the first group unwritten, and gives those after the last to that.
    return definition.without_spare_rows(request.launch(step, reads)["y"], arrays)
