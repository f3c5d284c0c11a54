"""The causal convolution's public functions."""

from typing import Any

import jax
from jax.typing import ArrayLike

from cudnn_jax._primitive.config import Implementation
from cudnn_jax._primitive.results import result
from cudnn_jax.ops import _arguments as check
from cudnn_jax.ops import _runs
from cudnn_jax.ops._bound import Bound, for_backward
from cudnn_jax.ops._causal_conv1d import op
from cudnn_jax.ops._causal_conv1d.definition import Options


@result
class CausalConvOutput:
    out: jax.Array
    final_state: jax.Array


@result
class CausalConvUpdate:
    out: jax.Array
    state: jax.Array


@result
class CausalConvGradients:
    """Each is like its input, and is None where that is absent."""

    x: jax.Array
    weight: jax.Array
    bias: jax.Array | None = None
    initial_state: jax.Array | None = None


def causal_conv1d_forward_jax(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    activation: str | None = None,
    initial_state: ArrayLike | None = None,
    return_final_state: bool = False,
    segment_ids: ArrayLike | None = None,
    padding_segment_id: int = -1,
    num_segments: int | None = None,
    return_residual: bool = False,
    checkpoint_name: str = "causal_conv1d",
    implementation: Implementation | None = None,
) -> Any:
    """A depthwise convolution over time, whose last tap meets the current token.

        out[b, t] = activation(bias + sum over i of weight[i] * x[b, t - (W - 1) + i])

    >>> x, weight = jnp.ones((1, 3, 1)), jnp.array([[1.0], [10.0]])
    >>> ops.causal_conv1d_forward_jax(x, weight).ravel().tolist()
    [10.0, 11.0, 11.0]

    Args:
      x: `[B, T, D]`.
      weight: `[W, D]`, or Flax's `[W, 1, D]`.
      bias: `[D]`.
      activation: a name from `jax.nn`, or "gelu_exact".
      initial_state: `[B, W - 1, D]`, of the dtype of `x`: the tokens before the first, oldest
        first. They are zeros by default. With `segment_ids` it is `[B, S, W - 1, D]`, one for
        each of the ids 0 to `S - 1`. Other ids have no states, so ids from 1 to n need n + 1.
      return_final_state: also return the last `W - 1` tokens, shaped as `initial_state`.
      segment_ids: `[B, T]`. A sequence is a run of equal ids, and no tap leaves it.
      padding_segment_id: tokens with this id give zeros.
      num_segments: `S`, for final states with no initial ones.
      return_residual: also return `saved`, for `causal_conv1d_backward_jax`.
      checkpoint_name: under which a remat policy may keep the results.
      implementation: "triton", "xla", or None for the faster.

    Returns:
      `out`, or with `return_final_state` an object with `out` and `final_state`.
    """
    call = _parse(
        x,
        weight,
        bias,
        activation=activation,
        initial_state=initial_state,
        return_final_state=return_final_state,
        segment_ids=segment_ids,
        padding_segment_id=padding_segment_id,
        num_segments=num_segments,
    )
    outputs, saved = call.forward(implementation, checkpoint_name, return_residual)
    out = CausalConvOutput(**outputs) if return_final_state else outputs["out"]
    return (out, saved) if return_residual else out


def causal_conv1d_backward_jax(
    d_out: Any,
    out: Any,
    saved: Any,
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    implementation: Implementation | None = None,
    **options: Any,
) -> CausalConvGradients:
    """The gradients of `causal_conv1d_forward_jax`, equal to `jax.vjp`'s. It takes its options.

        d_x[b, t] = sum over i of weight[i] * d_z[b, t + (W - 1) - i]    # z: before the activation

    >>> x, weight = jnp.ones((1, 3, 1)), jnp.ones((2, 1))
    >>> out, saved = ops.causal_conv1d_forward_jax(x, weight, return_residual=True)
    >>> ops.causal_conv1d_backward_jax(x, out, saved, x, weight).x.ravel().tolist()
    [2.0, 2.0, 1.0]
    """
    call = for_backward(_parse, x, weight, bias, **options)
    gradients = call.backward(d_out, out, saved, implementation)
    gradients["weight"] = gradients["weight"].reshape(check.array("weight", weight).shape)
    return CausalConvGradients(**gradients)


def causal_conv1d_update_forward_jax(
    x: ArrayLike,
    state: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    activation: str | None = None,
    state_indices: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> CausalConvUpdate:
    """One decoding step of `causal_conv1d_forward_jax`. It has no gradient.

        out[n]      = activation(bias + sum of weight * the last W of (state[slot], x[n]))
        state[slot] = (state[slot, 1:], x[n])

    It writes in place if `state` is donated to `jax.jit`.

    >>> state, weight = jnp.ones((1, 1, 1)), jnp.array([[1.0], [10.0]])
    >>> step = ops.causal_conv1d_update_forward_jax(jnp.array([[2.0]]), state, weight)
    >>> step.out.item(), step.state.item()
    (21.0, 2.0)

    Args:
      x: `[N, D]`.
      state: `[S, L, D]`, of the dtype of `x`, with `L >= W - 1` tokens, oldest first.
      state_indices: `[N]`, each row's slot; by default its own number. They must be distinct. A row
        whose index is -1, or otherwise outside, is padding: it gives zeros and changes nothing.

    Returns:
      An object with `out` and the new `state`.
    """
    x, state = check.real("x", x), check.array("state", state)
    if x.ndim != 2:
        raise ValueError(f"x must be [N, D], got shape {x.shape}")
    inputs = {"x": x, "state": state, **_parameters(weight, bias, x)}
    reach = inputs["weight"].shape[0] - 1
    if state.ndim != 3 or state.shape[1] < reach or state.shape[2] != x.shape[1]:
        raise ValueError(
            f"state must be [S, L, D], with L >= {reach} and D = {x.shape[1]}, "
            f"got shape {state.shape}"
        )
    check.exactly("state", state, state.shape, x.dtype, "x")
    inputs["state_indices"] = _runs.state_indices(state_indices, len(x), len(state))
    declared = op.update(is_indexed=inputs["state_indices"] is not None)
    call = Bound(declared, inputs, Options(check.activation("activation", activation)))
    outputs = call.outputs(implementation, declared.name)
    return CausalConvUpdate(outputs["out"], outputs["new_state"])


def _parameters(weight: Any, bias: Any, x: jax.Array) -> dict[str, Any]:
    weight, channels = check.real("weight", weight), x.shape[-1]
    if weight.shape[1:] not in ((channels,), (1, channels)) or not weight.shape[0]:
        raise ValueError(
            f"weight must be [W, D] or [W, 1, D], with D = {channels}, got shape {weight.shape}"
        )
    if bias is not None:
        bias = check.real("bias", bias)
        check.shaped("bias", bias, [channels], "the channels of x")
    return {"weight": weight.reshape(weight.shape[0], channels), "bias": bias}


def _parse(
    x: Any,
    weight: Any,
    bias: Any,
    *,
    activation: Any = None,
    initial_state: Any = None,
    return_final_state: Any = False,
    segment_ids: Any = None,
    padding_segment_id: Any = -1,
    num_segments: Any = None,
) -> Bound:
    x = check.real("x", x)
    if x.ndim != 3:
        raise ValueError(f"x must be [B, T, D], got shape {x.shape}")
    inputs = {"x": x, **_parameters(weight, bias, x)}
    returns_state = check.flag("return_final_state", return_final_state)
    padding_id = check.padding_segment_id(padding_segment_id)
    state = None if initial_state is None else check.array("initial_state", initial_state)

    given = None if state is None else state.shape[1] if state.ndim == 4 else 1
    inputs["segment_ids"], count = _runs.parse(
        segment_ids, num_segments, x.shape[:2], given, returns_state=returns_state
    )
    if state is not None:
        shape = (x.shape[0], *count, inputs["weight"].shape[0] - 1, x.shape[2])
        like = f"x's {'[B, S, W - 1, D]' if count else '[B, W - 1, D]'}"
        inputs["initial_state"] = check.exactly("initial_state", state, shape, x.dtype, like)

    activation = check.activation("activation", activation)
    options = Options(activation, padding_id, count[0] if count else 1, returns_state)
    return Bound(op.convolution(is_packed=segment_ids is not None), inputs, options)
