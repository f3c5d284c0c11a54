"""Products and norms."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx
from flax.nnx.nn import dtypes

from cudnn_jax._primitive import config
from cudnn_jax._primitive.config import Implementation
from cudnn_jax.flax import _norms, _products
from cudnn_jax.flax._hooks import State
from cudnn_jax.ops import _arguments as check


class Fp8Stat(nnx.Variable):
    """The largest magnitudes that an FP8 layer has seen of late. Its calls update them."""


class _Fused(nnx.Module):
    def __init__(
        self,
        *arguments: Any,
        activation: str | None = None,
        implementation: Implementation | None = None,
        **options: Any,
    ) -> None:
        check.activation("activation", activation)
        config.current(implementation)
        super().__init__(*arguments, **options)
        self.fused_activation = activation  # A subclass may have an `activation` of its own.
        self.implementation = implementation


def _state(variable: Any) -> State:
    return State(lambda: variable[...], functools.partial(variable.__setitem__, ...))


class Linear(_Fused, nnx.Linear):
    """Flax's layer, with a fused `activation`, and with `fp8` all three of its products in FP8.

    The scales follow the last `amax_history_length` calls. With 0, the layer has no more state
    than Flax's. Then, and after `eval()`, each call finds its own scales.
    """

    def __init__(
        self, *arguments: Any, fp8: bool = False, amax_history_length: int = 16, **options: Any
    ) -> None:
        super().__init__(*arguments, **options)
        self.fp8 = check.flag("fp8", fp8)
        if check.integer("amax_history_length", amax_history_length, 0) and fp8:
            self.use_running_average = False  # `eval()` sets it.
            self.amax_history = Fp8Stat(_products.empty_history(amax_history_length))

    def __call__(self, inputs: Any, out_sharding: Any = None) -> jax.Array:
        is_training = hasattr(self, "amax_history") and not self.use_running_average
        history = _state(self.amax_history) if is_training else None
        return _products.dense(super().__call__, inputs, history, out_sharding=out_sharding)

    def set_view(self, use_running_average: bool | None = None) -> None:
        """For `nnx.view`.

        Args:
          use_running_average: whether an FP8 layer leaves its history alone, as after `eval()`.
        """
        if use_running_average is not None and hasattr(self, "use_running_average"):
            self.use_running_average = use_running_average


class Conv(_Fused, nnx.Conv):
    """Flax's layer on `ops.conv_forward_jax`, with a fused `activation`."""

    def __call__(self, inputs: Any, out_sharding: Any = None) -> jax.Array:
        return _products.conv(super().__call__, inputs, out_sharding=out_sharding)


class ConvTranspose(_Fused, nnx.ConvTranspose):
    """Flax's layer on `ops.conv_transpose_forward_jax`, with a fused `activation`."""

    def __call__(self, inputs: Any) -> jax.Array:
        return _products.conv_transpose(super().__call__, inputs)


def _normalize(layer: Any, describe: Any, flax: Any, x: Any, **options: Any) -> Any:
    variables = (getattr(layer, name, None) for name in ("scale", "bias"))
    arrays = [None if variable is None else variable[...] for variable in variables]
    has_hook = layer.promote_dtype is not dtypes.promote_dtype
    return _norms.normalize(
        layer, describe, flax, lambda _: arrays, x, custom_promote_dtype=has_hook, **options
    )


def _norm_call(describe: Callable[..., _norms.Norm], base: Any) -> Callable[..., Any]:
    def __call__(
        self: Any, x: Any, mask: Any = None, *, pre_add: Any = None, skip: Any = None
    ) -> Any:
        flax = functools.partial(base.__call__, self)
        return _normalize(self, describe, flax, x, mask=mask, pre_add=pre_add, skip=skip)

    return __call__


class LayerNorm(_Fused, nnx.LayerNorm):
    """Flax's layer on `ops.layer_norm_forward_jax`, with its `activation`, `pre_add` and `skip`."""

    __call__ = _norm_call(_norms.layer_norm, nnx.LayerNorm)


class RMSNorm(_Fused, nnx.RMSNorm):
    """As `LayerNorm`, on `ops.rms_norm_forward_jax`."""

    __call__ = _norm_call(_norms.rms_norm, nnx.RMSNorm)


class GroupNorm(_Fused, nnx.GroupNorm):
    """As `LayerNorm`, on `ops.group_norm_forward_jax`."""

    __call__ = _norm_call(_norms.group_norm, nnx.GroupNorm)


class InstanceNorm(_Fused, nnx.InstanceNorm):
    """As `LayerNorm`, on `ops.instance_norm_forward_jax`."""

    __call__ = _norm_call(_norms.instance_norm, nnx.InstanceNorm)


class BatchNorm(_Fused, nnx.BatchNorm):
    """As `LayerNorm`, on `ops.batch_norm_forward_jax`."""

    def __call__(
        self,
        x: Any,
        use_running_average: bool | None = None,
        *,
        mask: Any = None,
        pre_add: Any = None,
        skip: Any = None,
    ) -> Any:
        is_fixed = self.use_running_average if use_running_average is None else use_running_average
        if is_fixed is None:
            raise ValueError("use_running_average must be given to the layer or to its call")
        return _normalize(
            self,
            _norms.batch_norm,
            functools.partial(super().__call__, use_running_average=is_fixed),
            x,
            mask=mask,
            pre_add=pre_add,
            skip=skip,
            running=[_state(self.mean), _state(self.var)],
            is_training=not is_fixed,
            least_dtype=self.mean.dtype,
        )
