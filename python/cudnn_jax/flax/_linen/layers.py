"""Products and norms. `init` runs Flax's own code, so that it tunes no kernel for its batch."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax

from cudnn_jax._primitive.config import Implementation
from cudnn_jax.flax import _norms, _products
from cudnn_jax.flax._hooks import State, activated, inherited
from cudnn_jax.ops import _arguments as check

_FP8_STATS, _BATCH_STATS = "fp8_stats", "batch_stats"


class _Fused(nn.Module):
    activation: str | None = None
    implementation: Implementation | None = None

    @property
    def fused_activation(self) -> str | None:
        """None in a subclass that declares an `activation` of its own, and so applies it."""
        owner = next(c for c in type(self).__mro__ if "activation" in inspect.get_annotations(c))
        return self.activation if owner is _Fused else None


def _state(layer: nn.Module, *arguments: Any) -> State:
    """Declared on first use, since Flax's own call may declare it instead."""
    variable = functools.cache(lambda: layer.variable(*arguments))
    return State(lambda: variable().value, lambda x: setattr(variable(), "value", x))


def _product(run: Callable[..., jax.Array], method: Any, inputs: Any, *others: Any) -> jax.Array:
    if method.__self__.is_initializing():
        return activated(method.__self__, inherited(method)(inputs))
    return run(method, inputs, *others)


class Dense(_Fused, nn.Dense):
    """Flax's layer, with a fused `activation`, and with `fp8` all three of its products in FP8.

    The scales follow the last `amax_history_length` calls if the collection "fp8_stats" is mutable.
    Otherwise, or with a length of 0, each call finds its own.
    """

    fp8: bool = False
    amax_history_length: int = 16

    @nn.compact
    def __call__(self, inputs: Any) -> jax.Array:
        length = check.integer("amax_history_length", self.amax_history_length, 0)
        history = None
        if check.flag("fp8", self.fp8) and length and self.is_mutable_collection(_FP8_STATS):
            history = _state(self, _FP8_STATS, "amax_history", _products.empty_history, length)
            history.get()  # So that `init` makes it.
        return _product(_products.dense, super().__call__, inputs, history)


class Conv(_Fused, nn.Conv):
    """Flax's layer on `ops.conv_forward_jax`, with a fused `activation`."""

    @nn.compact
    def __call__(self, inputs: Any) -> jax.Array:
        return _product(_products.conv, super().__call__, inputs)


class ConvTranspose(_Fused, nn.ConvTranspose):
    """Flax's layer on `ops.conv_transpose_forward_jax`, with a fused `activation`."""

    @nn.compact
    def __call__(self, inputs: Any) -> jax.Array:
        return _product(_products.conv_transpose, super().__call__, inputs)


def _parameters(layer: Any) -> _norms.Parameters | None:
    def read(shape: list[int]) -> list[Any]:
        return [
            layer.param(name, getattr(layer, f"{name}_init"), shape, layer.param_dtype)
            if getattr(layer, f"use_{name}", False)
            else None
            for name in ("scale", "bias")
        ]

    return None if layer.is_initializing() else read


def _norm_call(describe: Callable[..., _norms.Norm], base: Any) -> Callable[..., Any]:
    def __call__(
        self: Any, x: Any, *, mask: Any = None, pre_add: Any = None, skip: Any = None
    ) -> Any:
        flax = inherited(base.__call__.__get__(self))
        return _norms.normalize(
            self, describe, flax, _parameters(self), x, mask=mask, pre_add=pre_add, skip=skip
        )

    return nn.compact(__call__)


class LayerNorm(_Fused, nn.LayerNorm):
    """Flax's layer on `ops.layer_norm_forward_jax`, with its `activation`, `pre_add` and `skip`."""

    __call__ = _norm_call(_norms.layer_norm, nn.LayerNorm)


class RMSNorm(_Fused, nn.RMSNorm):
    """As `LayerNorm`, on `ops.rms_norm_forward_jax`."""

    __call__ = _norm_call(_norms.rms_norm, nn.RMSNorm)


class GroupNorm(_Fused, nn.GroupNorm):
    """As `LayerNorm`, on `ops.group_norm_forward_jax`."""

    __call__ = _norm_call(_norms.group_norm, nn.GroupNorm)


class InstanceNorm(_Fused, nn.InstanceNorm):
    """As `LayerNorm`, on `ops.instance_norm_forward_jax`."""

    __call__ = _norm_call(_norms.instance_norm, nn.InstanceNorm)


class BatchNorm(_Fused, nn.BatchNorm):
    """As `LayerNorm`, on `ops.batch_norm_forward_jax`."""

    @nn.compact
    def __call__(
        self,
        x: Any,
        use_running_average: bool | None = None,
        *,
        mask: Any = None,
        pre_add: Any = None,
        skip: Any = None,
    ) -> Any:
        is_fixed = nn.merge_param(
            "use_running_average", self.use_running_average, use_running_average
        )
        return _norms.normalize(
            self,
            _norms.batch_norm,
            functools.partial(inherited(super().__call__), use_running_average=use_running_average),
            _parameters(self) if self.has_variable(_BATCH_STATS, "mean") else None,
            x,
            mask=mask,
            pre_add=pre_add,
            skip=skip,
            running=[_state(self, _BATCH_STATS, name) for name in ("mean", "var")],
            is_training=not is_fixed,
        )
