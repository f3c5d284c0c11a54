"""From a call to the launches of our kernels."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from cudnn_jax._primitive.declaration import Arrays, Request, primal
from cudnn_jax._runtime import kernels
from cudnn_jax._runtime.step import Step
from cudnn_jax.ops._sdpa import dropout, fp8, sinks
from cudnn_jax.ops._sdpa.options import Options
from cudnn_jax.ops._sdpa.triton import hopper, translation
from cudnn_jax.ops._sdpa.triton.launches import Launches, parts_of
from cudnn_jax.ops._sdpa.triton.problem import Tiling

_DRAW = 2  # The definition's is 0, and cuDNN's are odd.
_TERM_COPY_WORDS = 2**22
_TOKEN_GRADIENTS = frozenset({"d_query", "d_key", "d_value"})


def forward(arrays: Arrays, options: Options, request: Request) -> Arrays:
    wanted = {*request.wanted, *["out", "lse"] * ("sinks" in arrays)}
    wanted |= {"out"} if fp8.is_fp8(arrays["query"]) else set()
    attend = functools.partial(_forward, options=options, request=request.wanting(*sorted(wanted)))
    with_sinks = functools.partial(sinks.forward, attend, options=options)
    return fp8.forward(with_sinks, arrays, jnp.bfloat16)


def backward(arrays: Arrays, options: Options, request: Request) -> Arrays:
    if fp8.is_fp8(arrays["query"]):
        request = request.wanting(*request.wanted, *sorted(_TOKEN_GRADIENTS))
    attend = functools.partial(_backward, options=options, request=request)
    with_sinks = functools.partial(sinks.backward, attend, options=options)
    return fp8.backward(with_sinks, arrays, jnp.bfloat16)


def _forward(arrays: Arrays, options: Options, request: Request) -> Arrays:
    launches = Launches(arrays, options, request)
    rows = jax.ShapeDtypeStruct(arrays["query"].shape[:3], jnp.float32)
    value = launches.reads["value"]
    out = jax.ShapeDtypeStruct((*rows.shape, value.shape[3]), value.dtype)
    types = {"out": ("out", out), "lse": ("lse", rows), "max_logit": ("peaks", rows)}
    writes = dict(each for name, each in types.items() if name in request.wanted)
    reads = launches.reads | launches.transposed("value")
    if "transposed_value" in reads:
        del reads["value"]
    if "out" in writes and hopper.serves(arrays, options, request.settings):
        results = hopper.forward(launches, writes)
    else:
        results = launches.attend("forward", "query", reads, writes) if writes else {}
    if "out" in results:
        results["out"] = results["out"][..., : arrays["value"].shape[3]]
    if "peaks" in results:
        results["max_logit"] = results["peaks"].max(1)
    if "seeds" in arrays:
        results["draw"] = jnp.full_like(arrays["seeds"][..., 0], _DRAW)
    return results


def _backward(arrays: Arrays, options: Options, request: Request) -> Arrays:
    arrays, wanted = dropout.checked(arrays, jnp.uint32(_DRAW)), set(request.wanted)
    launches = Launches(arrays, options, request)
    reads = launches.reads | {"d_out": launches.prepared["d_out"]}
    wants_both_sides = "d_query" in wanted and not wanted.isdisjoint({"d_key", "d_value"})
    on_hopper = wants_both_sides and hopper.serves(arrays, options, request.settings)
    gradients = _query_gradient(launches, arrays, wanted - {"d_query"} if on_hopper else wanted)
    if "row_sums" in gradients:
        reads["row_sums"] = gradients.pop("row_sums")
    if on_hopper:
        gradients |= hopper.backward(launches, reads, arrays["lse"])
    elif wanted & {"d_key", "d_value"}:
        gradients |= _key_gradients(launches, reads, wanted)
    if "d_bias" in wanted:
        gradients["d_bias"] = _bias_gradient(launches, reads)
    for name in sorted(gradients.keys() & _TOKEN_GRADIENTS):
        gradients[name] = gradients[name][..., : arrays[primal(name)].shape[3]]
    return {name: x.astype(arrays[primal(name)].dtype) for name, x in gradients.items()}


def _query_gradient(launches: Launches, arrays: Arrays, wanted: set[str]) -> Arrays:
    problem = launches.problem
    reads = launches.reads | {name: arrays[name] for name in ("lse", "d_lse") if name in arrays}
    reads |= {name: launches.prepared[name] for name in ("out", "d_out")}
    writes: dict[str, Any] = {}
    if "d_query" in wanted:
        reads |= launches.transposed("key")
        writes["d_query"] = reads["query"]
    if wanted & {"d_key", "d_value", "d_bias"}:
        shape = problem.batch, problem.queries.heads, 2, problem.queries.aligned_length
        writes["row_sums"] = jax.ShapeDtypeStruct(shape, jnp.float32)
    copies = 1
    if launches.learnt:  # With a copy each, programs seldom wait for each other's additions.
        assert problem.score is not None
        programs = math.prod(arrays["query"].shape[:3]) // problem.query_block
        copies = max(min(_TERM_COPY_WORDS // problem.score.words, programs), 1)
        writes["d_terms"] = jax.ShapeDtypeStruct((copies, problem.score.words), jnp.float32)
    if not writes:
        return {}
    results = launches.attend(
        "query_gradient", "query", reads, writes, zeroed=writes.keys() & {"d_terms"}, COPIES=copies
    )
    if launches.learnt:
        d_terms = translation.unpack(results.pop("d_terms").sum(0), launches.terms)
        results |= {f"d_{name}": d_terms[name] for name in launches.learnt}
    return results


def _key_gradients(launches: Launches, reads: Arrays, wanted: set[str]) -> Arrays:
    problem = launches.problem
    blocks = kernels.blocks(problem.keys.length, problem.key_block)
    parts = parts_of(problem.group, problem.batch * problem.keys.heads * blocks)

    def in_parts(x: jax.Array) -> Any:
        shape = (*x.shape[:3], parts, x.shape[3])
        return jax.ShapeDtypeStruct(shape, x.dtype if parts == 1 else jnp.float32)

    writes: Arrays = {
        n: in_parts(launches.reads[primal(n)]) for n in ("d_key", "d_value") if n in wanted
    }
    reads, members = reads | launches.transposed("query", "d_out"), problem.group // parts
    results = launches.attend("key_gradients", "key", reads, writes, members=members)
    return {name: x[:, :, :, 0] if parts == 1 else x.sum(3) for name, x in results.items()}


def _bias_gradient(launches: Launches, reads: Arrays) -> jax.Array:
    problem = launches.problem
    bias, lengths = launches.reads["bias"], (problem.queries.length, problem.keys.length)
    planes = math.prod(bias.shape[:2])
    sharers = problem.batch * problem.queries.heads // planes
    summed = [axis for axis in (2, 3) if bias.shape[axis] == 1]

    def step(tiling: Tiling) -> Step:
        tiles = tuple(map(kernels.blocks, lengths, (tiling.held, tiling.streamed)))
        parts = parts_of(sharers, planes * math.prod(tiles))
        sizes = [tiles[axis - 2] if axis in summed else bias.shape[axis] for axis in (2, 3)]
        dtype = bias.dtype if parts == 1 and not summed else jnp.float32
        writes = {"d_bias": jax.ShapeDtypeStruct((*bias.shape[:2], parts, *sizes), dtype)}
        tiling = dataclasses.replace(tiling, members=sharers // parts)
        return launches.step(
            "bias_gradient", reads, writes, planes * parts * math.prod(tiles), tiling
        )

    steps = map(step, launches.tilings("bias_gradient", "query"))
    d_bias = launches.request.launch(kernels.one_of(steps), reads)["d_bias"]
    return d_bias.sum([2, *(axis + 1 for axis in summed)]).reshape(bias.shape)
