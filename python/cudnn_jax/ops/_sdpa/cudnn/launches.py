"""One pass in 16 or 32 bits, on inputs that are laid out."""

import jax
import jax.numpy as jnp

from cudnn_jax._primitive.declaration import Arrays, Request
from cudnn_jax.ops._arrays import keep, pad
from cudnn_jax.ops._sdpa import steps
from cudnn_jax.ops._sdpa.cudnn.layouts import Layout
from cudnn_jax.ops._sdpa.options import sum_to_shape


def forward(layout: Layout, arrays: Arrays, request: Request) -> Arrays:
    with_stats, with_max = "lse" in request.wanted, "max_logit" in request.wanted
    step = steps.forward(layout.problem, with_stats=with_stats, with_max=with_max)
    return outputs(layout, arrays, request.launch(step, layout.buffers))


def outputs(layout: Layout, arrays: Arrays, results: Arrays) -> Arrays:
    shape = (*arrays["query"].shape[:3], arrays["value"].shape[3])
    found = {"out": layout.finished(layout.real_queries, results["o"], shape)}
    if "max" in results:
        is_blind = results["max"] <= jnp.finfo(jnp.float32).min
        largest = jnp.where(is_blind, -jnp.inf, results["max"])
        lse = jnp.where(is_blind, -jnp.inf, largest + jnp.log(results["sum_exp"]))
        found["max_logit"] = layout.finished_statistic(largest).max(1)
        found["lse"] = layout.finished_statistic(lse)
    if "stats" in results:
        found["lse"] = layout.finished_statistic(results["stats"])
    return found


def backward(layout: Layout, arrays: Arrays, request: Request) -> Arrays:
    with_bias = "d_bias" in request.wanted
    counts = counting_queries(layout, arrays)
    graphs = steps.backward_graphs(
        layout.problem, with_bias_gradient=with_bias, reproducible=request.settings.reproducible
    )

    def launch(out: jax.Array, d_out: jax.Array, **others: jax.Array) -> Arrays:
        buffers = backward_buffers(layout, counts, out, d_out, arrays["lse"]) | others
        return {name: x for step in graphs for name, x in request.launch(step, buffers).items()}

    results = launch(arrays["out"], arrays["d_out"])
    if "d_lse" in arrays:
        d_lse = keep(counts, arrays["d_lse"])[..., None]
        out, d_out, unit = _lse_as_output(d_lse, arrays["out"].dtype)
        extra = launch(out, d_out, v=jnp.zeros_like(layout.buffers["v"]))
        results = {
            name: x if name == "dv" else (x + unit * extra[name]).astype(x.dtype)
            for name, x in results.items()
        }

    found = gradients(layout, arrays, results)
    if with_bias:
        bias, queries, keys = arrays["bias"], arrays["query"].shape[1], arrays["key"].shape[1]
        d_logits = results["dbias"][:, :, :queries, :keys].astype(jnp.float32)
        found["d_bias"] = sum_to_shape(d_logits, bias.shape).astype(bias.dtype)
    return found


def counting_queries(layout: Layout, arrays: Arrays) -> jax.Array | None:
    """Those that see a key. None is all."""
    if "bias" in layout.buffers or layout.hides_by_score:
        return keep(layout.real_queries, arrays["lse"] != -jnp.inf, False)
    return layout.real_queries


def backward_buffers(
    layout: Layout, counts: jax.Array | None, out: jax.Array, d_out: jax.Array, lse: jax.Array
) -> Arrays:
    # A ragged launch reads no padding, so only a query that a score function blinds can hold NaN.
    read = None if layout.problem.ragged and not layout.hides_by_score else counts
    out, d_out = (pad(keep(read, x), layout.problem.out_shape) for x in (out, d_out))
    # A log-sum-exp of +inf gives a row weights of 0, where its true -inf would give NaN.
    stats = keep(read, lse, jnp.inf)[..., None]
    stats = layout.transposed(pad(stats, (*layout.problem.out_shape[:3], 1)))
    return layout.buffers | {"o": out, "do": d_out, "stats": stats}


def gradients(layout: Layout, arrays: Arrays, results: Arrays) -> Arrays:
    sides = {"query": layout.real_queries, "key": layout.real_keys, "value": layout.real_keys}
    return {
        f"d_{name}": layout.finished(real, results[f"d{name[0]}"], arrays[name].shape)
        for name, real in sides.items()
    }


def _lse_as_output(d_lse: jax.Array, dtype: jnp.dtype) -> tuple[jax.Array, jax.Array, jax.Array]:
    """An output and a cotangent that give the log-sum-exp's gradient, and that gradient's unit.

    cuDNN has no input for that cotangent, but it computes d_logits = P (dO V' - dO.O). With V = 0
    and dO.O = -d_lse this is P d_lse, as wanted. The unit keeps a scaled loss within float16.
    """
    largest = jnp.abs(d_lse).max(where=jnp.isfinite(d_lse), initial=0)
    unit = jnp.maximum(1, largest / (float(jnp.finfo(dtype).max) / 4))
    return (-d_lse / unit).astype(dtype), jnp.ones_like(d_lse, dtype), unit
