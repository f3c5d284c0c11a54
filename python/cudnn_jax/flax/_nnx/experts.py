"""A mixture of experts."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn import dtypes

from cudnn_jax._primitive import config
from cudnn_jax._primitive.config import Implementation
from cudnn_jax._primitive.precision import wide_dtype
from cudnn_jax._primitive.sharding import explicit_sharding
from cudnn_jax.flax import _experts
from cudnn_jax.flax._experts import Experts, Routing
from cudnn_jax.ops import _arguments as check
from cudnn_jax.ops._products import gating

_FOR_EACH_EXPERT = nnx.initializers.lecun_normal(batch_axis=0)
_FOR_THE_ROUTER = nnx.initializers.lecun_normal()


class MixtureOfExperts(nnx.Module):
    """Gated feed-forward experts, of which each token uses `top_k`. No token is dropped.

        out = sum over chosen e of weight[e] * down_e(activation(gate_e(x)) * up_e(x))

    >>> from cudnn_jax.flax import nnx
    >>> layer = nnx.MixtureOfExperts(16, 32, num_experts=4, top_k=2, rngs=nnx.Rngs(0))
    >>> layer(jnp.ones((2, 5, 16))).shape
    (2, 5, 16)

    Args:
      in_features: of the tokens, and of the result.
      hidden_features: of each expert's gate.
      activation: as in `ops.grouped_gemm_glu_forward_jax`.
      normalize_weights: whether the softmax is over a token's chosen experts, or over all.
      use_bias: for the router and each of an expert's three matrices.
      axis_name: of `shard_map`, along which the experts and the tokens are both split.
      kernel_init: for `[num_experts, inputs, outputs]`.
      router_init: for `[in_features, num_experts]`. The router's bias begins as zeros.
      bias_init: for `[num_experts, outputs]`.
    """

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        num_experts: int,
        top_k: int,
        *,
        activation: str | Callable[[jax.Array, jax.Array], jax.Array] = "silu",
        normalize_weights: bool = True,
        use_bias: bool = False,
        axis_name: Any = None,
        dtype: Any = None,
        param_dtype: Any = jnp.float32,
        precision: jax.lax.PrecisionLike = None,
        kernel_init: nnx.Initializer = _FOR_EACH_EXPERT,
        router_init: nnx.Initializer = _FOR_THE_ROUTER,
        bias_init: nnx.Initializer = nnx.initializers.zeros,
        implementation: Implementation | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.in_features = check.integer("in_features", in_features, 1)
        self.hidden_features = check.integer("hidden_features", hidden_features, 1)
        self.num_experts = check.integer("num_experts", num_experts, 1)
        self.top_k = check.integer("top_k", top_k, 1)
        if top_k > num_experts:
            raise ValueError(f"top_k must be at most num_experts, {num_experts}, got {top_k}")
        gating.parse(activation)
        config.current(implementation)
        self.activation, self.implementation, self.axis_name = activation, implementation, axis_name
        self.normalize_weights = check.flag("normalize_weights", normalize_weights)
        self.use_bias = check.flag("use_bias", use_bias)
        self.dtype, self.param_dtype, self.precision = dtype, param_dtype, precision

        def parameters(init: Any, bias_init: Any, *shape: int) -> tuple[Any, Any]:
            kernel = nnx.Param(init(rngs.params(), shape, param_dtype))
            if not use_bias:
                return kernel, nnx.data(None)
            return kernel, nnx.Param(bias_init(rngs.params(), shape[:-2] + shape[-1:], param_dtype))

        inits, sizes = (kernel_init, bias_init), (in_features, hidden_features)
        self.router_kernel, self.router_bias = parameters(
            router_init, nnx.initializers.zeros, in_features, num_experts
        )
        self.gate_kernel, self.gate_bias = parameters(*inits, num_experts, *sizes)
        self.up_kernel, self.up_bias = parameters(*inits, num_experts, *sizes)
        self.down_kernel, self.down_bias = parameters(*inits, num_experts, *sizes[::-1])

    def route(self, inputs: Any) -> Routing:
        """The experts with the largest logits. Those and the weights are at least float32."""
        x, kernel, bias = self._promoted(inputs, self.router_kernel, self.router_bias)
        if sharding := explicit_sharding(x) or explicit_sharding(kernel):
            sharding = sharding.update(spec=jax.P(*jax.typeof(x).sharding.spec[:-1], None))
        options: Any = {"preferred_element_type": wide_dtype(x), "out_sharding": sharding}
        logits = jnp.dot(x, kernel, precision=self.precision, **options)
        if bias is not None:
            logits += jax.lax.broadcast_to_rank(bias, logits.ndim).astype(logits.dtype)
        largest, experts = jax.lax.top_k(logits, self.top_k)
        total = jax.nn.logsumexp(largest if self.normalize_weights else logits, -1, keepdims=True)
        return Routing(experts, jnp.exp(largest - total), logits)

    def __call__(self, inputs: Any, routing: Routing | None = None) -> jax.Array:
        """`inputs` is `[..., in_features]`. `routing` is by default `self.route(inputs)`."""
        kernels = self.gate_kernel, self.up_kernel, self.down_kernel
        biases = self.gate_bias, self.up_bias, self.down_bias
        x, *parameters = self._promoted(inputs, *kernels, *biases)
        experts = Experts(*parameters)
        devices = 1 if self.axis_name is None else jax.lax.axis_size(self.axis_name)
        if any(len(each) * devices != self.num_experts for each in experts if each is not None):
            raise ValueError(
                f"the {self.num_experts} experts must be split evenly over the {devices} devices "
                f"along axis_name={self.axis_name!r}, and this one has {len(experts.gate)}"
            )
        return _experts.mix(
            x,
            _checked(self.route(inputs) if routing is None else routing, x),
            experts,
            self.axis_name,
            activation=self.activation,
            precision=self.precision,
            implementation=self.implementation,
        )

    def _promoted(self, inputs: Any, *parameters: Any) -> Any:
        x = check.array("inputs", inputs)
        if x.shape[-1:] != (self.in_features,):
            raise ValueError(f"inputs must be [..., {self.in_features}], got shape {x.shape}")
        values = (None if each is None else each[...] for each in parameters)
        return dtypes.promote_dtype((x, *values), dtype=self.dtype)


def _checked(routing: Any, x: jax.Array) -> Routing:
    if not isinstance(routing, Routing):
        raise TypeError(f"routing must be a Routing, got {type(routing).__name__}")
    experts = check.indices("routing.experts", routing.experts)
    weights = check.real("routing.weights", routing.weights)
    if experts.shape != weights.shape or experts.shape[:-1] != x.shape[:-1] or not experts.ndim:
        raise ValueError(
            f"routing must have experts and weights of the shape {(*x.shape[:-1], 'top_k')}, "
            f"got {experts.shape} and {weights.shape}"
        )
    return Routing(experts, weights)
