"""`accelerate`: calling a function through its jaxpr."""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
from jax.tree_util import Partial

from cudnn_jax._accelerate import rewriting
from cudnn_jax._accelerate.scope import Scope
from cudnn_jax._primitive import config
from cudnn_jax.graph._jaxprs import Closed

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def accelerate(fn: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """`fn`, with our ops in the place of the attention, norms and losses that it spells out.

    It also takes `ragged_dot`, max pooling, and products that an activation follows. Each swap is
    checked against the piece that it replaces, and whatever only resembles one of them stays.
    `cudnn_jax.explain` lists both kinds. Put it inside `jax.grad` and `jax.jit`.

    >>> def attend(q, k, v):
    ...     logits = jnp.where(jnp.tri(len(q), dtype=bool), q @ k.T / 8, -1e30)
    ...     return jax.nn.softmax(logits) @ v
    >>> q = jnp.ones((128, 64), jnp.bfloat16)
    >>> report = cudnn_jax.explain(cudnn_jax.accelerate(attend), q, q, q)
    >>> [(each.pattern, each.text) for each in report.swapped]
    [('attention', 'causal')]

    Args:
      fn: takes and gives anything. At each call it is traced, so it may not branch on the values of
        JAX arrays. It may change the variables of NNX modules among its arguments.
    """
    if not callable(fn):
        raise TypeError(f"fn must be callable, got {fn!r}")

    @functools.wraps(fn, updated=())
    def accelerated(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if config.current().implementation == "xla":
            return fn(*args, **kwargs)
        return _call_with_state([_as_a_tree(fn), args, kwargs])

    return accelerated


def _as_a_tree(fn: Any) -> Any:
    """With what is bound to it among its leaves."""
    if isinstance(fn, types.MethodType):
        return Partial(fn.__func__, fn.__self__)
    if type(fn) is functools.partial:
        return Partial(_call, _as_a_tree(fn.func), *fn.args, **fn.keywords)
    return fn


def _call(fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    return fn(*args, **kwargs)


def _call_with_state(call: list[Any]) -> Any:
    """NNX lets only the trace that made a variable change it, so the call gets copies."""
    nnx: Any = sys.modules.get("flax.nnx")

    def is_a_node(x: Any) -> bool:
        return bool(nnx) and isinstance(x, nnx.Pytree | nnx.Variable)

    leaves, structure = jax.tree.flatten(call if nnx else None, is_a_node)
    if not (nodes := {place: x for place, x in enumerate(leaves) if is_a_node(x)}):
        return _through_jaxpr(lambda: call[0](*call[1], **call[2]))
    graph, state = nnx.split(nodes)

    def pure() -> tuple[Any, Any]:
        copies = nnx.merge(graph, state, copy=True)
        fn, args, kwargs = jax.tree.unflatten(
            structure, (dict(enumerate(leaves)) | copies).values()
        )
        result = fn(*args, **kwargs)
        new_graph, new_state = nnx.split(copies)
        if new_graph != graph:
            raise ValueError(
                "fn may change the values of an NNX module's variables, but not its attributes. "
                "Split the module outside fn, and merge it inside."
            )
        old = dict(nnx.to_flat_state(state))
        changed = {p: x for p, x in nnx.to_flat_state(new_state) if _ids(x) != _ids(old[p])}
        return result, nnx.from_flat_state(changed)

    result, changed = _through_jaxpr(pure)
    nnx.update(nodes, changed)
    return result


def _ids(tree: Any) -> list[int]:
    return list(map(id, jax.tree.leaves(tree)))


def _through_jaxpr(function: Callable[[], Any]) -> Any:
    """It closes over its arguments, so those that are not arrays need no treatment."""
    others: list[Any] = []

    def arrays() -> dict[int, jax.Array]:
        leaves, structure = jax.tree.flatten(function())
        others.extend([structure, [None if isinstance(x, jax.Array) else x for x in leaves]])
        return {place: x for place, x in enumerate(leaves) if isinstance(x, jax.Array)}

    results = iter(rewriting.run(Scope(Closed.of(jax.make_jaxpr(arrays)()))))
    structure, leaves = others
    return structure.unflatten(jax.numpy.asarray(next(results)) if x is None else x for x in leaves)
