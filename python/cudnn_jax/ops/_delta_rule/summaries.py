"""The summaries in plain JAX. The final state is affine in the initial one."""

import jax
import jax.numpy as jnp

from cudnn_jax._primitive.declaration import Arrays
from cudnn_jax._primitive.manual_axes import vary_together
from cudnn_jax._primitive.precision import wide_dtype
from cudnn_jax.ops._delta_rule import definition
from cudnn_jax.ops._delta_rule.definition import Options

_TRANSITION_INPUTS = ("key", "gate", "beta", "a_log", "dt_bias", "segment_ids")


def identity(arrays: Arrays, options: Options) -> jax.Array:
    key, shape = arrays["key"], definition.state_type(arrays, options).shape
    eye = jnp.eye(key.shape[3], dtype=wide_dtype(key))
    return jnp.broadcast_to(eye, shape[:-2] + eye.shape)


def forward(arrays: Arrays, options: Options) -> Arrays:
    return definition.forward(arrays, options) | {"transition": _transition(arrays, options)}


def reverse(arrays: Arrays, options: Options) -> Arrays:
    d_out, kind = arrays["d_out"], definition.state_type(arrays, options)
    zeros, *_ = vary_together([jnp.zeros(kind.shape, kind.dtype), *arrays.values()])

    def run(state: jax.Array) -> Arrays:
        given = {"value": jnp.zeros_like(d_out), "initial_state": state}
        return definition.forward(arrays | given, options)

    _, pull_back = jax.vjp(run, zeros)
    (d_initial,) = pull_back({"out": d_out, "final_state": arrays.get("d_final_state", zeros)})
    return {"d_initial_state": d_initial, "transition": _transition(arrays, options).mT}


def _transition(arrays: Arrays, options: Options) -> jax.Array:
    given = {name: arrays[name] for name in _TRANSITION_INPUTS if name in arrays}
    given |= {"value": jnp.zeros_like(arrays["key"]), "initial_state": identity(arrays, options)}
    return definition.forward(given, options)["final_state"]
