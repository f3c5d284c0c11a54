"""Attention's declaration."""

import dataclasses
import functools

from cudnn_jax._primitive.declaration import Op, Pass
from cudnn_jax.ops._sdpa import definition
from cudnn_jax.ops._sdpa.cudnn import passes

SDPA = Op(
    name="sdpa",
    inputs={
        "query": "b t n h",
        "key": "b s n h",
        "value": "b s n v",
        "bias": "b n t s",
        "mask": "b n t s",
        "query_lengths": "b",
        "key_lengths": "b",
        "query_segments": "b t",
        "key_segments": "b s",
        "slopes": "b n",
        "sinks": "b n",
        "seeds": "b n r",
        "query_scale": "",
        "key_scale": "",
        "value_scale": "",
        "out_scale": "",
        "gradient_scales": "g",
    },
    outputs={"out": "b t n v", "lse": "b t n", "draw": "b n", "max_logit": "b n", "amax": ""},
    residuals=frozenset({"lse", "draw"}),
    statistics=frozenset({"max_logit", "amax"}),
    maxima=frozenset({"amax", "d_gradient_scales"}),
    seeds=frozenset({"seeds"}),
    parallel=("b", "n"),
    broadcasts=frozenset({"bias", "mask", "slopes", "sinks"}),
    forward=Pass(definition.forward, {"cudnn": passes.forward}),
    backward=Pass(definition.backward, {"cudnn": passes.backward}),
)


@functools.cache
def with_terms(*terms: tuple[str, int]) -> Op:
    """The op with further inputs for a score function: each a name and a rank."""
    inputs = {
        name: " ".join(["b", "n", *(f"{name}x{axis}" for axis in range(rank - 2))])
        for name, rank in terms
    }
    if not inputs:
        return SDPA
    return dataclasses.replace(
        SDPA, inputs={**SDPA.inputs, **inputs}, broadcasts=SDPA.broadcasts.union(inputs)
    )
