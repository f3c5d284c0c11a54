"""What happens to a scaled product before the bias is added."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from cudnn_jax._primitive.declaration import Arrays
from cudnn_jax.ops._sdpa.options import Options


def operands(arrays: Arrays, options: Options) -> Arrays:
    """The arrays that `modify` reads. Each is `[batch, heads, ...]`, or broadcasts to that."""
    names = ("slopes", *(options.score_mod.terms if options.score_mod else ()))
    return {name: arrays[name] for name in names if name in arrays}


def uses_positions(arrays: Arrays, options: Options) -> bool:
    return "slopes" in arrays or options.score_mod is not None


def modify(
    score: jax.Array, query_index: jax.Array, key_index: jax.Array, given: Arrays, options: Options
) -> jax.Array:
    """Of one score and its head's operands, or of all the logits and the whole operands."""
    if options.softcap is not None:
        score = jnp.tanh(score * (1 / options.softcap)) * options.softcap
    if score_mod := options.score_mod:
        apply: Callable[..., jax.Array] = score_mod.on_logits if score.ndim else score_mod
        score = apply(score, query_index, key_index, *(given[name] for name in score_mod.terms))
    if "slopes" in given:
        slopes = given["slopes"][:, :, None, None] if score.ndim else given["slopes"]
        ahead = (key_index - query_index).astype(score.dtype)
        is_causal = options.keys_after is not None and options.keys_after <= 0
        score = score + ahead * slopes if is_causal else score - jnp.abs(ahead) * slopes
    return score
