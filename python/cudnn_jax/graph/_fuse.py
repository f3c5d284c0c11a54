"""`fuse`: a function whose two passes are each traced, and run as pieces."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np
from jax.custom_derivatives import SymbolicZero

from cudnn_jax._primitive import config, flags
from cudnn_jax._primitive.config import Implementation, Settings
from cudnn_jax._primitive.launcher import is_symbolic
from cudnn_jax.graph import _jaxprs
from cudnn_jax.graph._jaxprs import Closed
from cudnn_jax.graph._partition import is_elementwise
from cudnn_jax.graph._rewriting import run_fused

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def fuse(
    function: Callable[Parameters, Result] | None = None,
    *,
    implementation: Implementation | None = None,
) -> Any:
    """Runs the products of a JAX function, with the elementwise work after them, as cuDNN kernels.

    Each convolution, matmul or average pooling begins a piece, which takes in the arithmetic,
    activations and reductions that follow it. The rest stays with XLA. The gradient is JAX's own,
    fused in the same way. `cudnn_jax.explain` lists the pieces.

    >>> @cudnn_jax.graph.fuse
    ... def layer(x, weight, bias):
    ...     return jax.nn.gelu(x @ weight + bias)
    >>> x = jnp.ones((8, 16), jnp.bfloat16)
    >>> [choice.op for choice in cudnn_jax.explain(layer, x, x.T, x[:1, :8])]
    ['fused_matmul_forward']

    Args:
      function: takes pytrees, and gives pytrees of arrays. It is traced as by `jax.jit`, and
        arguments that are not arrays are static. It may not change its arguments.
      implementation: None runs each piece on whichever of cuDNN and XLA is faster. "cudnn" runs
        them all on cuDNN, or raises. "xla" leaves the function as it is, which `jax.jvp` needs.
    """
    config.current(implementation)
    if function is None:
        return functools.partial(fuse, implementation=implementation)
    if not callable(function):
        raise TypeError(f"function must be callable, got {function!r}")

    @functools.partial(jax.jit, static_argnums=(0, 1, 2), inline=True)
    def run(settings: Settings, structure: Any, static: Any, arrays: dict[int, Any]) -> Any:
        def plain(arrays: dict[int, Any]) -> Any:
            leaves = [arrays.get(place, leaf) for place, (_, leaf) in enumerate(static)]
            args, kwargs = structure.unflatten(leaves)
            result = function(*args, **kwargs)
            if list(map(id, jax.tree.leaves((args, kwargs)))) != list(map(id, leaves)):
                raise ValueError(
                    "a fused function may not change its arguments, since it gets copies. Return "
                    "the new state instead: for an NNX module, with nnx.split and nnx.merge"
                )
            return result

        traced, shapes = jax.make_jaxpr(plain, return_shape=True)(arrays)
        jaxpr = traced.jaxpr
        # What the function closes over may be traced, and need a gradient.
        whole = _jaxprs.part(jaxpr, [*jaxpr.constvars, *jaxpr.invars], jaxpr.eqns, jaxpr.outvars)
        operands = [*traced.consts, *jax.tree.leaves(arrays)]
        if is_symbolic(operands) or _jaxprs.has_refs(jaxpr):
            return _like(shapes, whole(*operands))
        return _like(shapes, _differentiable(_Traced(whole, settings), *operands))

    @functools.wraps(function)
    def fused(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        settings = config.current(implementation)
        if settings.implementation == "xla":
            return function(*args, **kwargs)
        leaves, structure = jax.tree.flatten((args, kwargs))
        kinds = jax.Array, np.ndarray, np.generic
        arrays = {place: x for place, x in enumerate(leaves) if isinstance(x, kinds)}
        # Equal numbers may differ: 1 and True, 0.0 and -0.0.
        static = tuple(
            (None, None) if i in arrays else (isinstance(x, int | float) and repr(x), x)
            for i, x in enumerate(leaves)
        )
        return run(settings, structure, static, arrays)

    return fused


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _fused(plain: Closed, settings: Settings, *operands: Any) -> list[Any]:
    return run_fused(plain, settings, *operands)


@_fused.defjvp
def _second_derivative(plain: Closed, _: Settings, operands: Any, tangents: Any) -> Any:
    """From the jaxpr as it was traced, since the pieces have lost its custom rules."""
    return jax.jvp(plain, tuple(operands), tuple(tangents))


@dataclasses.dataclass(frozen=True, eq=False)
class _Traced:
    plain: Closed
    settings: Settings
    backward_passes: dict[tuple[bool, ...], Any] = dataclasses.field(default_factory=dict)
    """For each choice of the operands that are differentiated: a pytree's structure, whose
    leaves are the residuals."""

    @property
    def slots(self) -> int:
        """For residuals. Their number may not depend on that choice (see `flags`)."""
        return len(self.plain.jaxpr.invars) + 2 * _jaxprs.size(self.plain.jaxpr)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _differentiable(function: _Traced, *operands: Any) -> list[Any]:
    return run_fused(function.plain, function.settings, *operands)


def _forward(function: _Traced, *primals: Any) -> tuple[Any, Any]:
    plain, operands = function.plain, [x.value for x in primals]
    places = range(len(primals))
    moving = [place for place in places if primals[place].perturbed]

    def linearized(*operands: Any) -> Any:
        def of_moving(changed: dict[int, Any]) -> list[Any]:
            return plain(*(dict(enumerate(operands)) | changed).values())

        return jax.linearize(of_moving, {place: operands[place] for place in moving})

    traced, (outputs, linear) = jax.make_jaxpr(linearized, return_shape=True)(*operands)
    whole, count = Closed.of(traced), len(outputs)
    flat = _jaxprs.flatten(whole, keeps_derivatives=True)
    forward, restore = _with_fewer_residuals(flat, count)
    if len(forward.jaxpr.outvars) - count > function.slots:
        forward, restore = _with_no_residuals(flat, count)
    results = _fused(forward, function.settings, *operands)
    types = {place: jax.typeof(operands[place]) for place in moving}

    def backward(saved: Sequence[Any], cotangents: dict[int, Any]) -> Any:
        push = _like(linear, restore(*saved))

        def used(tangents: dict[int, Any]) -> dict[int, Any]:
            return {place: x for place, x in enumerate(push(tangents)) if place in cotangents}

        (gradients,) = jax.linear_transpose(used, types)(cotangents)
        return tuple(gradients.get(place) for place in places)

    choice = tuple(x.perturbed for x in primals)
    saved, structure = jax.tree.flatten(jax.tree_util.Partial(backward, results[count:]))
    function.backward_passes[choice] = structure
    padding = [flags.as_residual(False)] * (function.slots - len(saved))
    return results[:count], (list(map(flags.as_residual, choice)), saved + padding)


def _backward(function: _Traced, residuals: Any, cotangents: Sequence[Any]) -> Any:
    choice, saved = residuals
    structure = function.backward_passes[tuple(map(flags.is_set, choice))]
    backward = structure.unflatten(saved[: structure.num_leaves])
    given = {
        place: x
        for place, x in enumerate(cotangents)
        if not isinstance(x, SymbolicZero) and x.dtype != jax.dtypes.float0
    }
    trace = jax.make_jaxpr(lambda function, given: function(given), return_shape=True)
    traced, shapes = trace(backward, given)
    operands = jax.tree.leaves((backward, given))
    return _like(shapes, _fused(Closed.of(traced), function.settings, *operands))


_differentiable.defvjp(_forward, _backward, symbolic_zeros=True)


def _with_fewer_residuals(flat: Closed, count: int) -> tuple[Closed, Callable[..., list[Any]]]:
    """A forward pass that saves less after its `count` outputs, and what restores the rest.

    JAX saves many values on the way through an activation. XLA would compute them all again from
    the activation's argument, but it cannot look into a piece.
    """
    jaxpr = flat.jaxpr
    outputs, residuals = jaxpr.outvars[:count], jaxpr.outvars[count:]
    needed = _jaxprs.live(jaxpr.eqns, outputs)
    stored = {x for e in needed if not is_elementwise(e) for x in _jaxprs.variables(e.invars)}
    stored.update(_jaxprs.variables(outputs))
    origins: dict[Any, frozenset[Any]] = {}
    recomputed = []

    def origin(x: Any) -> frozenset[Any]:
        return origins.get(x, frozenset({x}))

    for equation in jaxpr.eqns:
        sources = frozenset().union(*map(origin, _jaxprs.variables(equation.invars)))
        is_a_constant = not sources and equation.primitive.name in ("broadcast_in_dim", "pvary")
        is_cheap = is_elementwise(equation) and sum(x.aval.ndim > 0 for x in sources) <= 1
        if is_a_constant or (is_cheap and equation.outvars[0] not in stored):
            origins[equation.outvars[0]] = sources
            recomputed.append(equation)
    recomputed = _jaxprs.live(recomputed, residuals)
    reads = [x for equation in recomputed for x in equation.invars] + list(residuals)
    saved = list(dict.fromkeys(x for x in _jaxprs.variables(reads) if x not in origins))
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    forward = _jaxprs.part(jaxpr, inputs, jaxpr.eqns, [*outputs, *saved])
    closed = Closed.of(_jaxprs.retrace(flat, functools.partial(forward, *flat.consts)))
    return closed, _jaxprs.part(jaxpr, saved, recomputed, residuals)


def _with_no_residuals(flat: Closed, count: int) -> tuple[Closed, Callable[..., list[Any]]]:
    """As `_with_fewer_residuals`, but it saves only the operands."""
    forward = _jaxprs.retrace(flat, lambda *operands: [*flat(*operands)[:count], *operands])
    return Closed.of(forward), lambda *operands: flat(*operands)[count:]


def _like(tree: Any, leaves: Sequence[Any]) -> Any:
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)
