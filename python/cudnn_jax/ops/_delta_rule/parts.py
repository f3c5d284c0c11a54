"""The public functions on parts of a sequence: one token, and the summary of many."""

from typing import Any

import jax
from jax.typing import ArrayLike

from cudnn_jax._primitive.declaration import Arrays
from cudnn_jax._primitive.results import result
from cudnn_jax.ops._bound import Bound
from cudnn_jax.ops._delta_rule import arguments
from cudnn_jax.ops._delta_rule.op import GATED, KIMI


@result
class DeltaRuleUpdate:
    out: jax.Array
    state: jax.Array


@result
class DeltaRuleSummary:
    final_state: jax.Array
    transition: jax.Array


@result
class DeltaRuleReverseSummary:
    d_initial_state: jax.Array
    transition: jax.Array


def kimi_delta_attention_update_forward_jax(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    gate: ArrayLike,
    beta: ArrayLike,
    state: ArrayLike,
    *,
    state_indices: ArrayLike | None = None,
    **options: Any,
) -> DeltaRuleUpdate:
    """One decoding step of `kimi_delta_attention_forward_jax`, in float32. It has no gradient.

    Arrays have `N` rows in place of `B, T`. It writes in place if `state` is donated to `jax.jit`.

    >>> x, state = jnp.ones((1, 1, 1)), jnp.full((1, 1, 1, 1), 3.0)
    >>> step = ops.kimi_delta_attention_update_forward_jax(x, x, x, 0 * x, x[0] / 2, state)
    >>> step.out.item(), step.state.item()
    (2.0, 2.0)

    Args:
      state: `[S, H, V, K]`.
      state_indices: `[N]`, each row's slot; by default its own number. They must be distinct. A row
        whose index is -1, or otherwise outside, is padding: it gives zeros and changes nothing.
      **options: `implementation`, and those from `scale` to `beta_activation`.

    Returns:
      An object with `out` and the new `state`.
    """
    return _update(KIMI, query, key, value, gate, beta, state, state_indices, **options)


def gated_delta_net_update_forward_jax(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    gate: ArrayLike,
    beta: ArrayLike,
    state: ArrayLike,
    *,
    state_indices: ArrayLike | None = None,
    **options: Any,
) -> DeltaRuleUpdate:
    """`kimi_delta_attention_update_forward_jax` with a `gate` of `[N, H]`.

    >>> x, state = jnp.ones((1, 1, 1)), jnp.full((1, 1, 1, 1), 3.0)
    >>> ops.gated_delta_net_update_forward_jax(x, x, x, 0 * x[0], x[0] / 2, state).state.item()
    2.0
    """
    return _update(GATED, query, key, value, gate, beta, state, state_indices, **options)


def kimi_delta_attention_summary_forward_jax(
    key: ArrayLike, value: ArrayLike, gate: ArrayLike, beta: ArrayLike, **options: Any
) -> DeltaRuleSummary:
    """What these tokens do to a state, in float32. It has no gradient.

        X after them = X before them @ transition + (final_state from zeros)

    >>> x, beta = jnp.ones((1, 2, 1, 1)), jnp.full((1, 2, 1), 0.5)
    >>> summary = ops.kimi_delta_attention_summary_forward_jax(x, x, 0 * x, beta)
    >>> summary.final_state.item(), summary.transition.item()
    (0.75, 0.25)

    Args:
      **options: those of `kimi_delta_attention_forward_jax` from `scale` to `initial_state`, those
        of segments, `precision` and `implementation`.

    Returns:
      An object with `final_state`, and `transition` of `[B, H, K, K]`, or `[B, S, H, K, K]`.
    """
    return _summary(KIMI, key, value, gate, beta, **options)


def gated_delta_net_summary_forward_jax(
    key: ArrayLike, value: ArrayLike, gate: ArrayLike, beta: ArrayLike, **options: Any
) -> DeltaRuleSummary:
    """`kimi_delta_attention_summary_forward_jax` with a `gate` of `[B, T, H]`.

    >>> x, beta = jnp.ones((1, 2, 1, 1)), jnp.full((1, 2, 1), 0.5)
    >>> ops.gated_delta_net_summary_forward_jax(x, x, 0 * beta, beta).transition.item()
    0.25
    """
    return _summary(GATED, key, value, gate, beta, **options)


def kimi_delta_attention_summary_backward_jax(
    d_out: ArrayLike,
    query: ArrayLike,
    key: ArrayLike,
    gate: ArrayLike,
    beta: ArrayLike,
    **options: Any,
) -> DeltaRuleReverseSummary:
    """What these tokens do to a state's cotangent. It is not the forward summary's derivative.

        d_X before them = d_X after them @ transition + (d_initial_state from zeros)

    >>> x, beta = jnp.ones((1, 2, 1, 1)), jnp.full((1, 2, 1), 0.5)
    >>> ops.kimi_delta_attention_summary_backward_jax(x, x, x, 0 * x, beta).d_initial_state.item()
    0.75

    Args:
      d_out: the cotangent of the output of `kimi_delta_attention_forward_jax`.
      **options: the forward summary's, with `d_final_state` in place of `initial_state`.

    Returns:
      An object with `d_initial_state`, and the transpose of the forward `transition`.
    """
    return _reverse_summary(KIMI, d_out, query, key, gate, beta, **options)


def gated_delta_net_summary_backward_jax(
    d_out: ArrayLike,
    query: ArrayLike,
    key: ArrayLike,
    gate: ArrayLike,
    beta: ArrayLike,
    **options: Any,
) -> DeltaRuleReverseSummary:
    """`kimi_delta_attention_summary_backward_jax` with a `gate` of `[B, T, H]`.

    >>> x, beta = jnp.ones((1, 2, 1, 1)), jnp.full((1, 2, 1), 0.5)
    >>> ops.gated_delta_net_summary_backward_jax(x, x, x, 0 * beta, beta).d_initial_state.item()
    0.75
    """
    return _reverse_summary(GATED, d_out, query, key, gate, beta, **options)


def _run(call: Bound, implementation: Any) -> Arrays:
    return call.outputs(implementation, call.op.name)


def _update(*inputs: Any, implementation: Any = None, **options: Any) -> DeltaRuleUpdate:
    outputs = _run(arguments.update(*inputs, **options), implementation)
    return DeltaRuleUpdate(outputs["out"], outputs["new_state"])


def _summary(*inputs: Any, implementation: Any = None, **options: Any) -> DeltaRuleSummary:
    return DeltaRuleSummary(**_run(arguments.summary(*inputs, **options), implementation))


def _reverse_summary(
    *inputs: Any, implementation: Any = None, **options: Any
) -> DeltaRuleReverseSummary:
    call = arguments.reverse_summary(*inputs, **options)
    return DeltaRuleReverseSummary(**_run(call, implementation))
