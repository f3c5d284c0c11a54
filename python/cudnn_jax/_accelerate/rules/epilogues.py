"""A matmul or a convolution, and the elementwise work with an activation that follows it.

The same equations run, under `fuse`, whose timing checks each kernel against them.
"""

from typing import Any

import jax

from cudnn_jax._accelerate.scope import POINTWISE, Scope, signature
from cudnn_jax._accelerate.swaps import NearMiss, Swap
from cudnn_jax._accelerate.terms import Term
from cudnn_jax._primitive import config
from cudnn_jax._runtime.step import FLOATS
from cudnn_jax.graph import _jaxprs, fuse
from cudnn_jax.graph._anchors import READERS
from cudnn_jax.graph._jaxprs import variables

_ACTIVATIONS = {"max", "min", "clamp", "logistic", "tanh", "erf", "erfc", "custom_jvp_call"}
_ACTIVATIONS |= {"expm1", "ge"}  # Of the ELU, and of the leaky ReLU.
_BROADCASTS = {"broadcast_in_dim", "pvary"}


def find(product: Term) -> Swap | None:
    scope, first, is_a_matmul = product.scope, product.equation, product.op == "dot_general"
    is_batched = is_a_matmul and first.params["dimension_numbers"][1][0]
    if is_batched or product.dtype.name not in FLOATS or not READERS[product.op](first):
        return None
    if config.current().implementation == "triton" or not (equations := _piece(scope, first)):
        return None
    made = {x for equation in equations for x in equation.outvars}
    factors = (x for e in equations if e.primitive.name == "mul" for x in variables(e.invars))
    sides = (Term.of(scope, x).stored.atom for x in factors if x not in made)
    if any(x.aval.size == product.atom.aval.size for x in sides):
        raise NearMiss("it gates another array, and XLA makes one pass of the two")

    def is_inside(x: Any) -> bool:
        is_a_broadcast = x in scope.producers and scope.producers[x].primitive.name in _BROADCASTS
        return x in made or is_a_broadcast

    def needs(x: Any) -> list[Any]:
        return variables(scope.producers[x].invars) if is_inside(x) else []

    outputs = equations[-1].outvars
    order = _jaxprs.closure(outputs, needs)
    inputs = [x for x in order if not is_inside(x)]
    equations = [scope.producers[x] for x in order if is_inside(x)]
    if (key := signature(equations, inputs, outputs)) not in scope.memo:
        piece = _jaxprs.part(scope.jaxpr, inputs, equations, outputs)
        scope.memo[key] = jax.jit(fuse(lambda *arrays: piece(*arrays)))
    spared = {product.atom: "a value inside it is used elsewhere"}
    kind = "matmul" if is_a_matmul else "convolution"
    return Swap(scope.memo[key], inputs, outputs, first, kind, spared)


def _piece(scope: Scope, first: Any) -> list[Any]:
    """The longest run from `first` that has an activation, and that gives one array."""
    taken, best = [first], []
    waiting = {id(reader): reader for reader in scope.readers[first.outvars[0]]}
    while id(None) not in waiting:
        equation = waiting.pop(min(waiting, key=scope.places.__getitem__))
        turns_the_product = equation.primitive.name == "transpose" and len(taken) == 1
        if not ((turns_the_product and not waiting) or _is_elementwise(scope, equation, taken[-1])):
            break
        taken.append(equation)
        (result,) = equation.outvars
        has_activation = any(each.primitive.name in _ACTIVATIONS for each in taken)
        is_stored = Term.of(scope, result).stored.atom is result  # Other swaps read past casts.
        if has_activation and is_stored and result.aval.dtype.name in FLOATS and not waiting:
            best = list(taken)
        waiting |= {id(reader): reader for reader in scope.readers[result]}
    return best


def _is_elementwise(scope: Scope, equation: Any, last: Any) -> bool:
    name, (result, *others) = equation.primitive.name, equation.outvars or [None]
    if name == "custom_jvp_call" and result in scope.aliases:  # One of JAX's own, such as ReLU.
        is_pointwise = not Term.of(scope, result).comes_from("reduce_sum")
    else:
        is_pointwise = name in POINTWISE and result in scope.producers
    return is_pointwise and not others and result.aval.shape == last.outvars[0].aval.shape
