"""cuDNN's elementwise nodes, and the bodies that are made of them."""

import operator
from collections.abc import Callable
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np

from cudnn_jax._primitive.declaration import Arrays
from cudnn_jax._runtime.pointwise import COMPARISONS
from cudnn_jax._runtime.step import Body, Node

_FUNCTIONS: dict[str, Callable[..., jax.Array]] = {
    "identity": lambda x: x,
    "reciprocal": jnp.reciprocal,
    "and": operator.and_,
    "max": jnp.fmax,
    "min": jnp.fmin,
    "pow": lambda x, y: jnp.exp(y * jnp.log(x)),
    "gelu": jax.nn.gelu,
    "gelu_exact": lambda x: jax.nn.gelu(x, approximate=False),
    "silu": jax.nn.silu,
}


def evaluate(body: Body, argument: jax.Array, values: Arrays) -> jax.Array:
    """Adds the body's tensors to `values`, and returns its result."""
    values[body.input] = argument
    for node in body.nodes:
        evaluate_node(node, values)
    return jnp.broadcast_to(values[body.output], argument.shape)


def evaluate_node(node: Node, values: Arrays) -> None:
    operands = [values[node.inputs[port]] for port in sorted(node.inputs)]
    values[node.outputs["y"]] = _apply(node, operands).astype(str(node.attributes["dtype"]))


def _apply(node: Node, operands: list[jax.Array]) -> jax.Array:
    attributes = node.attributes
    if node.kind == "scalar":
        return jnp.asarray(np.int32(cast(int, attributes["bits"])).view(str(attributes["dtype"])))
    if node.kind == "index":
        return jax.lax.broadcasted_iota(jnp.int32, operands[0].shape, cast(int, attributes["axis"]))
    if node.kind == "select":
        return jnp.where(operands[2], operands[0], operands[1])
    is_comparison = node.kind in COMPARISONS
    compute = jnp.result_type(*operands) if is_comparison else str(attributes["compute"])
    function = _FUNCTIONS.get(node.kind) or getattr(jax.lax, node.kind)
    return function(*jnp.broadcast_arrays(*(x.astype(compute) for x in operands)))
