"""The public functions on whole sequences."""

from typing import Any

import jax
from jax.typing import ArrayLike

from cudnn_jax._primitive.config import Implementation
from cudnn_jax._primitive.results import result
from cudnn_jax.ops import _arguments as check
from cudnn_jax.ops._bound import Bound, for_backward
from cudnn_jax.ops._delta_rule import arguments, sharded
from cudnn_jax.ops._delta_rule.op import GATED, KIMI


@result
class DeltaRuleOutput:
    out: jax.Array
    final_state: jax.Array


@result
class DeltaRuleGradients:
    """Each is like its input, and is None where that is absent."""

    query: jax.Array
    key: jax.Array
    value: jax.Array
    gate: jax.Array
    beta: jax.Array
    a_log: jax.Array | None = None
    dt_bias: jax.Array | None = None
    initial_state: jax.Array | None = None


def kimi_delta_attention_forward_jax(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    gate: ArrayLike,
    beta: ArrayLike,
    *,
    scale: float | None = None,
    normalize_query_key: bool = False,
    gate_activation: str | None = None,
    a_log: ArrayLike | None = None,
    dt_bias: ArrayLike | None = None,
    gate_lower_bound: float | None = None,
    beta_activation: str | None = None,
    initial_state: ArrayLike | None = None,
    return_final_state: bool = False,
    segment_ids: ArrayLike | None = None,
    padding_segment_id: int = -1,
    num_segments: int | None = None,
    axis_name: str | None = None,
    precision: jax.lax.PrecisionLike = None,
    return_residual: bool = False,
    checkpoint_name: str = KIMI,
    implementation: Implementation | None = None,
) -> Any:
    """Linear attention by the delta rule, with a decay for each channel (arXiv 2510.26692).

    Each head has a state `X` of `[V, K]`, and for each token:

        X   = X * exp(gate)
        X   = X + beta * outer(value - X @ key, key)
        out = scale * X @ query

    >>> ones, gate = jnp.ones((1, 2, 1, 1)), jnp.zeros((1, 2, 1, 1))
    >>> beta = jnp.full((1, 2, 1), 0.5)
    >>> ops.kimi_delta_attention_forward_jax(ones, ones, ones, gate, beta).ravel().tolist()
    [0.5, 0.75]

    Args:
      query: `[B, T, heads, K]`. It, `key` and `value` have one dtype, and each has `H` heads or a
        divisor of that many, of which each serves a run of neighbours.
      key: `[B, T, heads, K]`.
      value: `[B, T, heads, V]`.
      gate: `[B, T, H, K]`, the decay's logarithm: from -inf to 0.
      beta: `[B, T, H]`.
      scale: `K ** -0.5` by default.
      normalize_query_key: first divide each by `sqrt(sum of its squares + 1e-6)`.
      gate_activation: makes the logarithm from `gate`. With `x = gate + dt_bias`, "softplus" gives
        `-exp(a_log) * softplus(x)`, "sigmoid" gives `gate_lower_bound * sigmoid(exp(a_log) * x)`,
        and "log" gives `log(max(gate, 1e-10))`.
      a_log: `[H]`, or 0.
      dt_bias: `[H, K]`, or 0.
      gate_lower_bound: -5 by default.
      beta_activation: "sigmoid", or "twice_sigmoid", with which a step can reflect the state.
      initial_state: `[B, H, V, K]`, or zeros. With `segment_ids` it is `[B, S, H, V, K]`, one for
        each of the ids 0 to `S - 1`. Other ids start from zeros.
      return_final_state: also return the last `X`, like `initial_state`, or else in float32.
      segment_ids: `[B, T]`. A sequence is a run of equal ids, and no state leaves it.
      padding_segment_id: tokens with this id give zeros, whatever they hold.
      num_segments: `S`, for final states with no initial ones.
      axis_name: inside `shard_map` or `pmap`, the axis whose devices hold consecutive parts of
        each row. The states are those of the whole row, and are the same on all of them.
      precision: of float32 products. Our kernels use TF32.
      return_residual: also return `saved`, for the backward function.
      checkpoint_name: under which a remat policy may keep the results.
      implementation: "triton", "xla", or None for the first that serves.

    Returns:
      `out`, `[B, T, H, V]`, or with `return_final_state` an object with `out` and `final_state`.
    """
    return _forward(KIMI, **locals())


def gated_delta_net_forward_jax(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    gate: ArrayLike,
    beta: ArrayLike,
    *,
    scale: float | None = None,
    normalize_query_key: bool = False,
    gate_activation: str | None = None,
    a_log: ArrayLike | None = None,
    dt_bias: ArrayLike | None = None,
    gate_lower_bound: float | None = None,
    beta_activation: str | None = None,
    initial_state: ArrayLike | None = None,
    return_final_state: bool = False,
    segment_ids: ArrayLike | None = None,
    padding_segment_id: int = -1,
    num_segments: int | None = None,
    axis_name: str | None = None,
    precision: jax.lax.PrecisionLike = None,
    return_residual: bool = False,
    checkpoint_name: str = GATED,
    implementation: Implementation | None = None,
) -> Any:
    """`kimi_delta_attention_forward_jax` with one decay for all channels (arXiv 2412.06464).

    So `gate` is `[B, T, H]`, and `dt_bias` is `[H]`.

    >>> ones, gate = jnp.ones((1, 2, 1, 1)), jnp.full((1, 2, 1), -jnp.inf)
    >>> beta = jnp.full((1, 2, 1), 0.5)
    >>> ops.gated_delta_net_forward_jax(ones, ones, ones, gate, beta).ravel().tolist()
    [0.5, 0.5]
    """
    return _forward(GATED, **locals())


def kimi_delta_attention_backward_jax(
    d_out: Any,
    out: Any,
    saved: Any,
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    gate: ArrayLike,
    beta: ArrayLike,
    **options: Any,
) -> DeltaRuleGradients:
    """The gradients of the forward function, equal to `jax.vjp`'s. It takes that one's options.

    >>> x, beta = jnp.ones((1, 2, 1, 1)), jnp.full((1, 2, 1), 0.5)
    >>> inputs = x, x, x, 0 * x, beta
    >>> out, saved = ops.kimi_delta_attention_forward_jax(*inputs, return_residual=True)
    >>> ops.kimi_delta_attention_backward_jax(x, out, saved, *inputs).value.ravel().tolist()
    [0.75, 0.5]
    """
    return for_backward(
        _backward, KIMI, d_out, out, saved, query, key, value, gate, beta, **options
    )


def gated_delta_net_backward_jax(
    d_out: Any,
    out: Any,
    saved: Any,
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    gate: ArrayLike,
    beta: ArrayLike,
    **options: Any,
) -> DeltaRuleGradients:
    """The gradients of the forward function, equal to `jax.vjp`'s. It takes that one's options.

    >>> x, beta = jnp.ones((1, 2, 1, 1)), jnp.full((1, 2, 1), 0.5)
    >>> inputs = x, x, x, 0 * beta, beta
    >>> out, saved = ops.gated_delta_net_forward_jax(*inputs, return_residual=True)
    >>> ops.gated_delta_net_backward_jax(x, out, saved, *inputs).value.ravel().tolist()
    [0.75, 0.5]
    """
    return for_backward(
        _backward, GATED, d_out, out, saved, query, key, value, gate, beta, **options
    )


def _forward(
    name: str,
    *,
    axis_name: Any,
    return_residual: Any,
    checkpoint_name: Any,
    implementation: Any,
    **others: Any,
) -> Any:
    call = arguments.attention(name, **others)
    if axis_name is None:
        outputs = call.outputs(implementation, checkpoint_name)
    else:
        axis = check.string("axis_name", axis_name)
        outputs = sharded.forward(call, axis, implementation, checkpoint_name)
    out = DeltaRuleOutput(**outputs) if call.options.returns_state else outputs["out"]
    return (out, {}) if check.flag("return_residual", return_residual) else out


def _backward(
    name: str,
    d_out: Any,
    out: Any,
    saved: Any,
    *inputs: Any,
    axis_name: Any = None,
    implementation: Any = None,
    **options: Any,
) -> DeltaRuleGradients:
    call: Bound = arguments.attention(name, *inputs, **options)
    if axis_name is None:
        return DeltaRuleGradients(**call.backward(d_out, out, saved, implementation))
    axis = check.string("axis_name", axis_name)
    given = call.checked_outputs(d_out, out, saved)
    return DeltaRuleGradients(**sharded.backward(call, given, axis, implementation))
