"""`fuse`: a function whose two passes are each traced, and run as pieces."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.interpreters.ad import zeros_like_aval

from cudnn_jax._primitive import config, flags
from cudnn_jax._primitive.config import Implementation, Settings
from cudnn_jax._primitive.launcher import is_symbolic
from cudnn_jax.graph import _jaxprs
from cudnn_jax.graph._jaxprs import Closed
from cudnn_jax.graph._partition import is_elementwise
from cudnn_jax.graph._rewriting import run_fused

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
Tangents = dict[int, Any]
"""By the place of an operand, or of an output."""


@overload
def fuse(
    function: Callable[Parameters, Result], *, implementation: Implementation | None = None
) -> Callable[Parameters, Result]: ...
@overload
def fuse(
    *, implementation: Implementation | None = None
) -> Callable[[Callable[Parameters, Result]], Callable[Parameters, Result]]: ...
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
        return _like(shapes, _differentiable(whole, settings, *operands))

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


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _differentiable(plain: Closed, settings: Settings, *operands: Any) -> list[Any]:
    return run_fused(plain, settings, *operands)


def _forward(plain: Closed, settings: Settings, *primals: Any) -> tuple[Any, Any]:
    """What it saves may not depend on which operands are differentiated (see `flags`)."""
    operands, count = [x.value for x in primals], len(plain.jaxpr.outvars)
    try:
        forward, pull_back = _linearized(plain, operands)
    except Exception:  # One that has no derivative may not need it. If it does, this comes again.
        results = [*_fused(plain, settings, *operands), *operands]
        pull_back = functools.partial(_pull_back_anew, plain)
    else:
        results = _fused(forward, settings, *operands)
    wanted = [flags.as_residual(x.perturbed) for x in primals]
    return results[:count], (wanted, jax.tree_util.Partial(pull_back, results[count:]))


def _linearized(plain: Closed, operands: Sequence[Any]) -> tuple[Closed, Callable[..., Any]]:
    """A forward pass that also gives residuals, and the backward pass that takes them."""
    floats = {i: x for i, x in enumerate(operands) if jnp.issubdtype(x.dtype, jnp.inexact)}

    def linearize(*operands: Any) -> Any:
        return jax.linearize(_replacing(plain, operands), {i: operands[i] for i in floats})

    traced, (outputs, linear) = jax.make_jaxpr(linearize, return_shape=True)(*operands)
    flat = _jaxprs.flatten(Closed.of(traced), keeps_derivatives=True)
    forward, restore = _with_fewer_residuals(flat, len(outputs))
    types = {place: jax.typeof(x) for place, x in floats.items()}

    def pull_back(saved: Sequence[Any], wanted: Sequence[int], cotangents: Tangents) -> Any:
        push = _like(linear, restore(*saved))
        still = {i: zeros_like_aval(x) for i, x in types.items() if i not in wanted}

        def used(tangents: Tangents) -> Tangents:
            return {i: x for i, x in enumerate(push(still | tangents)) if i in cotangents}

        return jax.linear_transpose(used, {i: types[i] for i in wanted})(cotangents)[0]

    return forward, pull_back


def _pull_back_anew(
    plain: Closed, operands: Sequence[Any], wanted: Sequence[int], cotangents: Tangents
) -> Any:
    def used(moving: dict[int, Any]) -> dict[int, Any]:
        return {i: x for i, x in enumerate(_replacing(plain, operands)(moving)) if i in cotangents}

    return jax.vjp(used, {i: operands[i] for i in wanted})[1](cotangents)[0]


def _replacing(plain: Closed, operands: Sequence[Any]) -> Callable[[dict[int, Any]], list[Any]]:
    return lambda changed: plain(*(dict(enumerate(operands)) | changed).values())


def _backward(_: Closed, settings: Settings, residuals: Any, cotangents: Sequence[Any]) -> Any:
    marks, pull_back = residuals
    wanted = [place for place, mark in enumerate(marks) if flags.is_set(mark)]
    given = {
        place: x
        for place, x in enumerate(cotangents)
        if not isinstance(x, SymbolicZero) and x.dtype != jax.dtypes.float0
    }
    trace = jax.make_jaxpr(lambda function, given: function(wanted, given), return_shape=True)
    traced, shapes = trace(pull_back, given)
    backward, operands = _reading_less(Closed.of(traced), jax.tree.leaves((pull_back, given)))
    return tuple(map(_like(shapes, _fused(backward, settings, *operands)).get, range(len(marks))))


_differentiable.defvjp(_forward, _backward, symbolic_zeros=True)


def _with_fewer_residuals(flat: Closed, count: int) -> tuple[Closed, Closed]:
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


def _reading_less(function: Closed, operands: Sequence[Any]) -> tuple[Closed, list[Any]]:
    """Without the operands that it ignores, which JAX would keep alive for a custom rule."""
    flat = _jaxprs.flatten(function, keeps_derivatives=True)
    jaxpr = flat.jaxpr
    equations = _jaxprs.live(jaxpr.eqns, jaxpr.outvars)
    read = set(_jaxprs.variables([*jaxpr.outvars, *(x for e in equations for x in e.invars)]))
    kept = {x: value for x, value in zip(jaxpr.invars, operands, strict=True) if x in read}
    pruned = jaxpr.replace(
        invars=list(kept), eqns=equations, debug_info=jaxpr.debug_info.with_unknown_names()
    )
    return Closed(pruned, flat.consts), list(kept.values())


def _like(tree: Any, leaves: Sequence[Any]) -> Any:
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)
