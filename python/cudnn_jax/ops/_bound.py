"""The way from an op's checked arguments to its primitive, and back to the user's shapes."""

import functools
import inspect
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from cudnn_jax._primitive import apply, config
from cudnn_jax._primitive.config import Implementation
from cudnn_jax._primitive.declaration import Arrays, Op, cotangent
from cudnn_jax.ops import _arguments as check

T = TypeVar("T")
_OF_RESULTS = ("checkpoint_name", "return_amax", "return_max_logit", "return_residual")


class Bound(NamedTuple):
    """An input with fewer dimensions than `op` declares gets sizes of 1 in front. The outputs
    lose as many as the first input got."""

    op: Op
    inputs: Mapping[str, jax.Array | None]
    options: Any

    def forward(
        self,
        implementation: Implementation | None,
        checkpoint_name: str,
        return_residual: bool,
        statistics: Iterable[str] = (),
    ) -> tuple[Arrays, Arrays]:
        """The outputs, with the `statistics` or residuals that are named, and `saved`."""
        config.current(implementation)  # Checks it, before jit needs its hash.
        return _forward(
            self.op,
            self.options,
            implementation,
            check.string("checkpoint_name", checkpoint_name),
            check.flag("return_residual", return_residual),
            tuple(statistics),
            self._present,
        )

    def outputs(
        self,
        implementation: Implementation | None,
        checkpoint_name: str,
        statistics: Iterable[str] = (),
    ) -> Arrays:
        return self.forward(implementation, checkpoint_name, False, statistics)[0]

    def backward(
        self,
        d_out: Any,
        out: Any,
        saved: Any,
        implementation: Implementation | None,
        d_lse: Any = None,
    ) -> Arrays:
        """`d_lse` is an attention's `d_saved`."""
        op, inputs = self.op, _lifted(self.op, self._present)
        given = self.checked_outputs(d_out, out, saved)
        if d_lse is not None:
            lse = given["lse"]
            given["d_lse"] = check.exactly("d_saved", d_lse, lse.shape, lse.dtype, "saved")
        gradients = apply.backward(
            op,
            inputs | _lifted(op, given),
            self.options,
            implementation=implementation,
            wanted=[name for name, x in inputs.items() if jnp.issubdtype(x.dtype, jnp.floating)],
        )
        return {n: _lowered(x, x.ndim - self._present[n].ndim) for n, x in gradients.items()}

    def checked_outputs(self, d_out: Any, out: Any, saved: Any) -> Arrays:
        """`d_out` and `out` are arrays, or have the outputs as attributes."""
        op = self.op
        types = apply.output_types(op, _lifted(op, self._present), self.options)
        residuals, added = op.residuals & types.keys(), _added(op, self._present)
        if not isinstance(saved, Mapping) or saved.keys() != residuals:
            raise ValueError(
                "saved must be what the forward pass gave with return_residual=True "
                "and the same options"
            )

        def checked(label: str, name: str, x: Any, lead: int) -> jax.Array:
            shape, dtype = types[name].shape[lead:], types[name].dtype
            return check.exactly(label, x, shape, dtype, "the forward pass's")

        operands = {name: checked("saved", name, x, 0) for name, x in saved.items()}
        for name in op.in_order(types.keys() - residuals - op.statistics):
            suffix = "" if name == "out" else f".{name}"
            if (d_x := _field(d_out, name)) is not None or name == "out":
                d_x = checked(f"d_out{suffix}", name, d_x, added)
            if (x := _field(out, name)) is None:
                raise ValueError(f"out must be the forward pass's whole result, with its {name}")
            x = checked(f"out{suffix}", name, x, added)
            operands |= {name: x, cotangent(name): jnp.zeros_like(x) if d_x is None else d_x}
        return operands

    @property
    def _present(self) -> Arrays:
        return {name: x for name, x in self.inputs.items() if x is not None}


def for_backward(parse: Callable[..., T], *inputs: Any, **options: Any) -> T:
    """The backward function takes all the forward's options, and has no use for some."""
    return parsed(parse, *inputs, **{n: x for n, x in options.items() if n not in _OF_RESULTS})


def parsed(parse: Callable[..., T], *inputs: Any, **options: Any) -> T:
    """Python's own error for an unknown option would name the private function."""
    if not (code := parse.__code__).co_flags & inspect.CO_VARKEYWORDS:
        check.no_others(
            options.keys() - code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        )
    return parse(*inputs, **options)


# Jitted, since an eager change of rank would copy.
@functools.partial(jax.jit, static_argnums=range(6), inline=True)
def _forward(
    op: Op,
    options: Hashable,
    implementation: Implementation | None,
    checkpoint_name: str,
    return_residual: bool,
    statistics: tuple[str, ...],
    inputs: Arrays,
) -> tuple[Arrays, Arrays]:
    residuals = op.residuals if return_residual else frozenset()
    outputs = apply.forward(
        op,
        _lifted(op, inputs),
        options,
        implementation=implementation,
        checkpoint_name=checkpoint_name,
        extras=[*residuals, *statistics],
    )
    shown = op.in_order(outputs.keys() - residuals.difference(statistics))
    saved = {name: x for name, x in outputs.items() if name in residuals}
    return {name: _lowered(outputs[name], _added(op, inputs)) for name in shown}, saved


def _field(result: Any, name: str) -> Any:
    if hasattr(result, "__dataclass_fields__"):
        return getattr(result, name, None)
    return result if name == "out" else None


def _added(op: Op, inputs: Arrays) -> int:
    first = op.in_order(inputs)[0]
    return len(op.dims[first]) - inputs[first].ndim


def _lifted(op: Op, arrays: Arrays) -> Arrays:
    return {
        name: jax.lax.expand_dims(x, missing)
        if (missing := range(len(op.dims[name]) - x.ndim))
        else x
        for name, x in arrays.items()
    }


def _lowered(x: jax.Array, axes: int) -> jax.Array:
    return jax.lax.squeeze(x, range(axes))
