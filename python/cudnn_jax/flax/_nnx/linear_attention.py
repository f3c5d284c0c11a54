"""The linear-attention blocks of Kimi Linear and Qwen3-Next."""

import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike

from cudnn_jax import ops
from cudnn_jax._primitive import config
from cudnn_jax._primitive.config import Implementation
from cudnn_jax._primitive.precision import wide_dtype
from cudnn_jax._primitive.sharding import explicit_sharding
from cudnn_jax.ops import _arguments as check

_LECUN = nnx.initializers.lecun_normal()
# As in Mamba 2, a decay's logarithm begins as minus a rate times a step.
_RATES, _STEPS = (1.0, 16.0), (1e-3, 1e-1)


class _ShortConv(nnx.Module):
    """A projection, a causal depthwise convolution and SiLU."""

    def __init__(self, projection: nnx.Linear, width: int, rngs: nnx.Rngs) -> None:
        self.projection, shape = projection, (width, projection.out_features)
        self.kernel = nnx.Param(_LECUN(rngs.params(), shape, projection.param_dtype))
        self.history: nnx.Cache | None = nnx.data(None)

    def __call__(self, x: jax.Array, ids: Any, decode: bool, implementation: Any) -> jax.Array:
        x, kernel = self.projection(x), self.kernel[...]
        options: Any = {"activation": "silu", "implementation": implementation}
        if not decode:
            return ops.causal_conv1d_forward_jax(x, kernel, segment_ids=ids, **options)
        functions = ops.causal_conv1d_forward_jax, ops.causal_conv1d_update_forward_jax
        whole, step = (functools.partial(f, weight=kernel, **options) for f in functions)
        assert self.history is not None
        history = self.history[...].astype(x.dtype)
        out, history = _continue(whole, step, [x], ids, history)
        self.history.set_value(history.astype(self.history.dtype))  # As a loop's carry needs.
        return out


def _continue(
    whole: Callable[..., Any],
    step: Callable[..., Any],
    tokens: list[jax.Array],
    ids: Any,
    state: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """Runs an op from `state`. Gives its output and the state after it."""
    if ids is None and tokens[0].shape[1] == 1:
        stepped = step(*(x[:, 0] for x in tokens), state=state)
        return stepped.out[:, None], stepped.state
    initial = state if ids is None else state[:, None]
    result = whole(*tokens, initial_state=initial, segment_ids=ids, return_final_state=True)
    return result.out, result.final_state.reshape(state.shape)


class _DeltaRule(nnx.Module):
    _is_per_channel: ClassVar[bool]
    _functions: ClassVar[tuple[Callable[..., Any], Callable[..., Any]]]

    def __init__(
        self,
        num_heads: int,
        in_features: int,
        *,
        head_dim: int | None = None,
        value_head_dim: int | None = None,
        num_key_heads: int | None = None,
        conv_width: int = 4,
        epsilon: float = 1e-6,
        decode: bool = False,
        dtype: Any = None,
        param_dtype: Any = jnp.float32,
        precision: jax.lax.PrecisionLike = None,
        kernel_init: nnx.Initializer = _LECUN,
        implementation: Implementation | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        def size(name: str, value: Any, default: int | None = None) -> int:
            return check.integer(name, default if value is None else value, 1)

        self.num_heads = heads = size("num_heads", num_heads)
        self.in_features = size("in_features", in_features)
        if head_dim is None and in_features % heads:
            raise ValueError(f"head_dim must be given, as {heads} heads cannot share {in_features}")
        self.head_dim = size("head_dim", head_dim, in_features // heads)
        self.value_head_dim = size("value_head_dim", value_head_dim, self.head_dim)
        self.num_key_heads = size("num_key_heads", num_key_heads, heads)
        if heads % self.num_key_heads:
            raise ValueError(f"num_key_heads must divide num_heads, {heads}, got {num_key_heads}")
        self.conv_width, self.epsilon = (
            size("conv_width", conv_width),
            check.number("epsilon", epsilon),
        )
        config.current(implementation)
        self.decode, self.implementation = check.flag("decode", decode), implementation
        self.dtype, self.precision = dtype, precision

        shared: Any = {"dtype": dtype, "param_dtype": param_dtype, "precision": precision}
        linear: Any = functools.partial(
            nnx.Linear, use_bias=False, kernel_init=kernel_init, rngs=rngs, **shared
        )

        def gate(rank: int, features: int) -> Callable[..., jax.Array]:
            if not self._is_per_channel:
                return linear(in_features, features)
            return nnx.Sequential(linear(in_features, rank), linear(rank, features))

        keys, values = self.num_key_heads * self.head_dim, heads * self.value_head_dim
        gates = (heads, self.head_dim) if self._is_per_channel else (heads,)
        self.query, self.key, self.value = (
            _ShortConv(linear(in_features, features), conv_width, rngs)
            for features in (keys, keys, values)
        )
        self.gate, self.beta = gate(self.head_dim, math.prod(gates)), linear(in_features, heads)
        self.out_gate, self.out = gate(self.value_head_dim, values), linear(values, in_features)
        self.norm_scale = nnx.Param(jnp.ones(self.value_head_dim, param_dtype))

        rates = jax.random.uniform(rngs.params(), (heads,), jnp.float32, *_RATES)
        steps = jnp.exp(
            jax.random.uniform(rngs.params(), gates, jnp.float32, *map(math.log, _STEPS))
        )
        self.a_log, self.dt_bias = nnx.Param(jnp.log(rates)), nnx.Param(jnp.log(jnp.expm1(steps)))
        self.state: nnx.Cache | None = nnx.data(None)

    def init_cache(
        self, input_shape: tuple[int, ...], dtype: Any = None, *, batch_axes: Any = None
    ) -> None:
        """Empties the cache, for inputs of `[batch, any length, in_features]`.

        Args:
          dtype: of the convolutions' tokens; by default the layer's, or float32. The recurrent
            state is at least float32.
          batch_axes: on an Explicit mesh, those over which the inputs' batch is sharded.
        """
        if len(input_shape) != 3:
            raise ValueError(f"input_shape must be (batch, length, features), got {input_shape}")
        stack = self.a_log.shape[:-1]  # Of layers that `nnx.vmap` made together.
        spec = None if batch_axes is None else jax.P(*[None] * len(stack), batch_axes)

        def empty(dtype: Any, *shape: int) -> nnx.Cache:
            return nnx.Cache(jnp.zeros((*stack, input_shape[0], *shape), dtype, out_sharding=spec))

        dtype = dtype or self.dtype or wide_dtype(self.norm_scale[...])
        for conv in (self.query, self.key, self.value):
            conv.history = history = empty(dtype, self.conv_width - 1, conv.kernel.shape[-1])
        wide = wide_dtype(history[...])
        self.state = empty(wide, self.num_heads, self.value_head_dim, self.head_dim)

    def set_view(
        self, decode: bool | None = None, batch_size: int | None = None, batch_axes: Any = None
    ) -> None:
        """For `nnx.view`. A `batch_size` makes an empty cache."""
        self.decode = self.decode if decode is None else check.flag("decode", decode)
        if self.decode and batch_size is not None:
            self.init_cache((batch_size, 1, self.in_features), batch_axes=batch_axes)

    def __call__(
        self, inputs: ArrayLike, *, segment_ids: ArrayLike | None = None, decode: bool | None = None
    ) -> jax.Array:
        """`inputs` is `[batch, length, in_features]`. Tokens with the id -1 are padding.

        With `decode`, tokens continue the cached sequences; given ids, those with the id 0 do.
        """
        x = check.array("inputs", inputs)
        if x.ndim != 3 or x.shape[2] != self.in_features:
            raise ValueError(f"inputs must be [batch, length, {self.in_features}], got {x.shape}")
        decode = self.decode if decode is None else check.flag("decode", decode)
        if decode and (self.state is None or len(self.state) != len(x)):
            raise ValueError(f"decode needs init_cache first, with the batch of inputs, {len(x)}")

        def heads(y: jax.Array, width: int) -> jax.Array:
            return y.reshape(*y.shape[:2], y.shape[2] // width, width)

        query, key, value = (
            conv(x, segment_ids, decode, self.implementation)
            for conv in (self.query, self.key, self.value)
        )
        vectors = (
            heads(query, self.head_dim),
            heads(key, self.head_dim),
            heads(value, self.value_head_dim),
        )
        gate = heads(self.gate(x), self.head_dim) if self._is_per_channel else self.gate(x)
        out = ops.rms_norm_forward_jax(
            self._attend([*vectors, gate, self.beta(x)], segment_ids, decode),
            self.norm_scale[...],
            epsilon=self.epsilon,
            gate=heads(self.out_gate(x), self.value_head_dim),
            gate_activation="sigmoid" if self._is_per_channel else "silu",
            implementation=self.implementation,
        )
        return self.out(out.reshape(value.shape), out_sharding=explicit_sharding(x))

    def _attend(self, tokens: list[jax.Array], ids: Any, decode: bool) -> jax.Array:
        whole, step = (
            functools.partial(
                function,
                normalize_query_key=True,
                gate_activation="softplus",
                a_log=self.a_log[...],
                dt_bias=self.dt_bias[...],
                beta_activation="sigmoid",
                precision=self.precision,
                implementation=self.implementation,
            )
            for function in self._functions
        )
        if not decode:
            return whole(*tokens, segment_ids=ids)
        assert self.state is not None
        out, state = _continue(whole, step, tokens, ids, self.state[...])
        self.state.set_value(state)
        return out


class KimiDeltaAttention(_DeltaRule):
    """Projections, causal convolutions, `ops.kimi_delta_attention_forward_jax` and a gated norm.

    >>> from cudnn_jax.flax import nnx
    >>> nnx.KimiDeltaAttention(2, 16, rngs=nnx.Rngs(0))(jnp.ones((1, 5, 16))).shape
    (1, 5, 16)

    Args:
      num_heads: of the values and the states.
      in_features: of the tokens, and of the result.
      head_dim: of the queries and keys; by default `in_features / num_heads`.
      value_head_dim: by default `head_dim`.
      num_key_heads: of the queries and keys; by default `num_heads`.
      conv_width: the taps of each convolution.
      epsilon: the norm's.
      decode: whether calls continue from the cache that `init_cache` made.
      param_dtype: of all but `a_log` and `dt_bias`, which are float32.
      kernel_init: for the projections.
    """

    _is_per_channel = True
    _functions = ops.kimi_delta_attention_forward_jax, ops.kimi_delta_attention_update_forward_jax


class GatedDeltaNet(_DeltaRule):
    """Projections, causal convolutions, `ops.gated_delta_net_forward_jax` and a gated norm.

    It takes the arguments of `KimiDeltaAttention`. Its gates' projections have full rank, and the
    norm's gate is SiLU, not a sigmoid.

    >>> from cudnn_jax.flax import nnx
    >>> nnx.GatedDeltaNet(2, 16, num_key_heads=1, rngs=nnx.Rngs(0))(jnp.ones((1, 5, 16))).shape
    (1, 5, 16)
    """

    _is_per_channel = False
    _functions = ops.gated_delta_net_forward_jax, ops.gated_delta_net_update_forward_jax
