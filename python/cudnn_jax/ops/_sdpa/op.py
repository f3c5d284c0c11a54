"""The declarations of attention, and of its sparse forms."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp

from cudnn_jax._primitive.declaration import Arrays, Op, Pass
from cudnn_jax.ops._sdpa import definition, preference
from cudnn_jax.ops._sdpa.cudnn import passes as cudnn
from cudnn_jax.ops._sdpa.triton import passes as triton


def _with_runs(attend: Callable[..., Arrays]) -> Callable[..., Arrays]:
    """For a pass whose bias has to be each sequence's own, or the same for all."""

    def run(arrays: Arrays, *others: Any) -> Arrays:
        bias, batch = arrays.get("bias"), arrays["query"].shape[0]
        if bias is None or bias.shape[0] in (1, batch):
            return attend(arrays, *others)
        results = attend(arrays | {"bias": jnp.repeat(bias, batch // len(bias), 0)}, *others)
        if "d_bias" in results:
            results["d_bias"] = results["d_bias"].reshape(len(bias), -1, *bias.shape[1:]).sum(1)
        return results

    return run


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
        "query_positions": "b t",
        "key_positions": "b s",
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
    serves_runs=frozenset({"bias"}),
    forward=Pass(
        _with_runs(definition.forward),
        {"cudnn": _with_runs(cudnn.forward), "triton": triton.forward},
    ),
    backward=Pass(
        _with_runs(definition.backward),
        {"cudnn": _with_runs(cudnn.backward), "triton": triton.backward},
    ),
    prefers=preference.prefers,
)


def _with_shared_inputs(op: Op, inputs: Mapping[str, str]) -> Op:
    return dataclasses.replace(
        op, inputs={**op.inputs, **inputs}, broadcasts=op.broadcasts.union(inputs)
    )


def _sparse(name: str, **inputs: str) -> Op:
    return dataclasses.replace(
        _with_shared_inputs(SDPA, inputs),
        name=name,
        forward=Pass(definition.forward, {"triton": triton.forward}),
        backward=Pass(definition.backward, {"triton": triton.backward}),
        prefers=None,
    )


FLEX = _sparse("flex_attention", starts="b n t interval", stops="b n t interval")
BLOCK_SPARSE = _sparse(
    "block_sparse_attention",
    block_indices="b n query_block slot",
    block_counts="b n query_block",
    block_sizes="b n key_block",
)


@functools.cache
def with_terms(op: Op, *terms: tuple[str, int]) -> Op:
    """The op with further inputs for a score function: each a name and a rank."""
    inputs = {
        name: " ".join(["b", "n", *(f"{name}x{axis}" for axis in range(rank - 2))])
        for name, rank in terms
    }
    return _with_shared_inputs(op, inputs) if inputs else op
