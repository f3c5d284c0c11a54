"""The causal convolution in plain JAX. With no segment ids, a row is one sequence of id 0."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from cudnn_jax._primitive.declaration import Arrays
from cudnn_jax._primitive.precision import wide
from cudnn_jax.graph._kinds import ACTIVATIONS
from cudnn_jax.ops._arrays import pick, shifted
from cudnn_jax.ops._causal_conv1d.sequences import Sequences


class Options(NamedTuple):
    activation: str
    padding_id: int = -1
    states: int = 1
    """In each row."""
    returns_state: bool = False


def sequences(arrays: Arrays, options: Options) -> Sequences:
    ids = arrays.get("segment_ids", jnp.zeros(arrays["x"].shape[:2], jnp.int32))
    is_padding = ids == (options.padding_id if "segment_ids" in arrays else -1)
    return Sequences(ids, is_padding, options.states, reach=arrays["weight"].shape[0] - 1)


def states(arrays: Arrays, name: str = "initial_state") -> jax.Array:
    """As `[B, S, W - 1, D]`."""
    return arrays[name] if "segment_ids" in arrays else arrays[name][:, None]


def forward(arrays: Arrays, options: Options) -> Arrays:
    x, packed = arrays["x"], sequences(arrays, options)
    if "segment_ids" in arrays:
        x = jnp.where(packed.is_padding[..., None], 0, x)
        taps = [_packed_tap(x, lag, packed, arrays) for lag in range(packed.reach, -1, -1)]
        out = jnp.where(packed.is_padding[..., None], 0, _mix(taps, arrays, options))
    else:
        empty = jnp.zeros((x.shape[0], packed.reach, x.shape[2]), x.dtype)
        history = jnp.concatenate([wide(arrays.get("initial_state", empty)), wide(x)], 1)
        out = _mix(
            [history[:, i : i + x.shape[1]] for i in range(packed.reach + 1)], arrays, options
        )
    outputs = {"out": out.astype(x.dtype)}
    return outputs | (
        {"final_state": final_state(arrays, options)} if options.returns_state else {}
    )


def final_state(arrays: Arrays, options: Options) -> jax.Array:
    tokens, entries = sequences(arrays, options).tails()
    state = pick(arrays["x"], tokens)
    if "initial_state" in arrays:
        state = jnp.where((entries < 0)[..., None], state, kept(states(arrays), entries))
    return state if "segment_ids" in arrays else state[:, 0]


def kept(initial: jax.Array, entries: jax.Array) -> jax.Array:
    """What sequences that are shorter than the window leave of their initial states."""
    return jax.vmap(pick)(initial, entries)


def update(arrays: Arrays, options: Options) -> Arrays:
    x, state = arrays["x"], arrays["state"]
    slots = arrays.get("state_indices", jnp.arange(x.shape[0]))
    history = jnp.concatenate([pick(state[None], slots[None])[0], x[:, None]], 1)
    taps = jnp.unstack(history[:, -arrays["weight"].shape[0] :], axis=1)
    is_live = (slots >= 0) & (slots < state.shape[0])
    return {
        "out": jnp.where(is_live[:, None], _mix(taps, arrays, options), 0).astype(x.dtype),
        "new_state": state.at[slots].set(history[:, 1:], mode="drop", wrap_negative_indices=False),
    }


def _packed_tap(x: jax.Array, lag: int, packed: Sequences, arrays: Arrays) -> jax.Array:
    before: Any = 0
    if "initial_state" in arrays and lag:
        batch, count, reach, channels = arrays["initial_state"].shape
        entry = packed.slots * reach + reach - lag + packed.positions
        flat = wide(arrays["initial_state"]).reshape(batch, count * reach, channels)
        before = pick(flat, jnp.where(packed.slots < 0, -1, entry))
    return jnp.where((packed.positions >= lag)[..., None], shifted(wide(x), lag), before)


def _mix(taps: Any, arrays: Arrays, options: Options) -> jax.Array:
    def per_channel(x: jax.Array) -> jax.Array:
        return jnp.expand_dims(wide(x), range(taps[0].ndim - 1))

    z: Any = sum(wide(x) * per_channel(w) for x, w in zip(taps, arrays["weight"], strict=True))
    z += per_channel(arrays["bias"]) if "bias" in arrays else 0
    return ACTIVATIONS[options.activation](z)
