"""The passes on our kernels. Neither holds more than a part of the logits."""

import dataclasses

import jax
import jax.numpy as jnp

from cudnn_jax._primitive.declaration import Arrays, Request, cotangent, primal
from cudnn_jax._primitive.manual_axes import vary_together
from cudnn_jax._runtime import kernels
from cudnn_jax.ops._cross_entropy import definition
from cudnn_jax.ops._cross_entropy.definition import EARLY, Options
from cudnn_jax.ops._cross_entropy.launches import Problem, launch, like, prepare

_STRIP_ELEMENTS, _NARROWEST_STRIP = 2**28, 2048
_LONGEST_RUN = 4096  # Each run adds to all of the weight's gradient, so short ones are slow.
_ROWS_OF_A_PASS = 32
_TOP_OF_FLOAT16 = 2**15


def forward(arrays: Arrays, options: Options, request: Request) -> Arrays:
    problem, reads = prepare(arrays, options, request)
    found = _statistics(reads, problem, request)
    return {name: found[name].reshape(arrays["labels"].shape) for name in ("picked", "lse")}


def backward(arrays: Arrays, options: Options, request: Request) -> Arrays:
    """Computes the logits again, a strip of the vocabulary at a time."""
    problem, reads = prepare(arrays, options, request)
    widest = max(_STRIP_ELEMENTS // kernels.power_of_two(problem.tokens), _NARROWEST_STRIP)
    problem = dataclasses.replace(problem, strip=min(problem.strip, widest), summed="d_x")
    cotangents = {name: arrays[name].ravel() for name in ("d_lse", "d_picked")}
    units = _units(reads, abs(cotangents["d_lse"]) + abs(cotangents["d_picked"]))
    reads |= {name: x / units.get("unit", 1) for name, x in cotangents.items()}
    reads["lse"] = arrays["lse"].ravel()

    def add_strip(sums: Arrays, first: jax.Array) -> tuple[Arrays, Arrays]:
        given = reads | {"first": first}
        writes = _logits("d_logits", reads, problem)
        given |= launch("logit_gradient", given, writes, problem, request)
        found = _gradients(given | units, sums, request.wanted, problem, request)
        return {name: found.pop(name) for name in sums}, found

    x = reads["x"]
    zeros = {"d_x": jnp.zeros(x.shape, jnp.float32), "d_weight": jnp.zeros_like(reads["weight"])}
    firsts = jnp.arange(0, problem.vocabulary, problem.strip, jnp.int32)[:, None]
    sums, stacked = jax.lax.scan(add_strip, _wanted(zeros, request.wanted, x), firsts)
    found = sums | {name: each.ravel() for name, each in stacked.items()}
    inputs = {name: arrays[primal(name)] for name in found}
    return {name: like(x, found[name]).astype(x.dtype) for name, x in inputs.items()}


def summed_forward(arrays: Arrays, options: Options, request: Request) -> Arrays:
    """Takes a run of tokens at a time, and keeps its logits until it has their gradients."""
    wanted = tuple(cotangent(name) for name, early in EARLY.items() if early in request.wanted)
    counts = definition.counts_of(arrays)
    if not wanted:
        return {"out": definition.total(forward(arrays, options, request), counts)}
    whole, reads = prepare(arrays, options, request)
    runs = kernels.blocks(whole.tokens, _LONGEST_RUN)
    length = kernels.round_up(kernels.blocks(whole.tokens, runs), whole.tile.rows)
    problem = dataclasses.replace(whole, tokens=length, summed="d_weight")
    units = _units(reads, jnp.ones(1, jnp.float32))

    def in_runs(x: jax.Array) -> jax.Array:
        spare = [(0, runs * problem.tokens - whole.tokens)] + [(0, 0)] * (x.ndim - 1)
        return jnp.pad(x, spare).reshape(runs, problem.tokens, *x.shape[1:])

    def add_run(sums: Arrays, run: tuple[Arrays, jax.Array]) -> tuple[Arrays, Arrays]:
        given, counts = reads | run[0], run[1]
        found = _statistics(given, problem, request, keeps_logits=True)
        factors = counts / units.get("unit", 1)
        given["d_logits"] = _logit_gradient(found, given["labels"], factors, problem, request)
        results = _gradients(given | units, sums, wanted, problem, request)
        results["out"] = definition.total(found, counts)
        return {name: results.pop(name) for name in sums}, results

    tokens = {name: reads[name] for name in ("x", "labels")}, counts.ravel()
    zeros = _wanted({"d_weight": jnp.zeros(reads["weight"].shape, jnp.float32)}, wanted, reads["x"])
    sums, stacked = jax.lax.scan(add_run, zeros, jax.tree.map(in_runs, tokens))
    for name, x in stacked.items():
        sums[name] = jax.lax.collapse(x, 0, 2) if name == "d_x" else x.sum(0)
    early = {EARLY[primal(name)]: like(arrays[primal(name)], sums[name]) for name in wanted}
    return early | {"out": sums["out"]}


def _statistics(
    reads: Arrays, problem: Problem, request: Request, *, keeps_logits: bool = False
) -> Arrays:
    of_tiles = jax.ShapeDtypeStruct((problem.tiles_across, problem.tokens), jnp.float32)
    writes = {"lse": of_tiles, "picked": jax.ShapeDtypeStruct((problem.tokens,), jnp.float32)}
    if keeps_logits:
        writes |= {"peaks": of_tiles} | _logits("powers", reads, problem)
    found = launch("statistics", reads, writes, problem, request)
    picked = jnp.where(reads["labels"] >= 0, found["picked"], 0)
    return found | {"picked": picked, "lse": jax.nn.logsumexp(found["lse"], 0)}


def _logit_gradient(
    found: Arrays, labels: jax.Array, counts: jax.Array, problem: Problem, request: Request
) -> jax.Array:
    """The label's entry is not taken from a rounded power, since it may nearly cancel."""
    picked, lse = found["picked"], found["lse"]
    slope = 1 - jnp.square(picked / problem.softcap) if problem.softcap else 1
    reads = {
        "earlier": found["powers"],
        "factors": counts[None] * jnp.exp(found["peaks"] - lse[None]),
        "labels": labels,
        "d_label": counts * jnp.expm1(picked - lse) * slope,
    }
    programs = problem.tiles_across * kernels.blocks(problem.tokens, _ROWS_OF_A_PASS)
    writes = {"d_logits": found["powers"]}
    results = launch("normalize", reads, writes, problem, request, programs, ROWS=_ROWS_OF_A_PASS)
    return results["d_logits"]


def _gradients(
    given: Arrays, earlier: Arrays, wanted: tuple[str, ...], problem: Problem, request: Request
) -> Arrays:
    """From `d_logits`. A gradient that has an `earlier` value is updated in place."""
    shared = {name: given[name] for name in ("d_logits", "first", "unit") if name in given}
    found: Arrays = {}
    for own, other in (("x", "weight"), ("weight", "x")):
        if (name := cotangent(own)) in wanted:
            reads = shared | {other: given[other]}
            reads |= {"earlier": earlier[name]} if name in earlier else {}
            writes = {name: earlier.get(name, given[own])}
            found |= launch(f"{own}_gradient", reads, writes, problem, request)
    if "d_bias" in wanted:
        found["d_bias"] = given["d_logits"].sum(0, jnp.float32) * given.get("unit", 1)
    return found


def _units(reads: Arrays, bounds: jax.Array) -> Arrays:
    """In float16, `d_logits` counts in a `unit` that puts its largest entry near the top."""
    if reads["x"].dtype != jnp.float16:
        return {}
    largest = jnp.where(jnp.isfinite(bounds), bounds, 0).max(keepdims=True)
    return {"unit": jnp.maximum(largest / _TOP_OF_FLOAT16, jnp.finfo(jnp.float32).tiny)}


def _logits(name: str, reads: Arrays, problem: Problem) -> dict[str, jax.ShapeDtypeStruct]:
    return {name: jax.ShapeDtypeStruct((problem.tokens, problem.strip), reads["x"].dtype)}


def _wanted(zeros: Arrays, wanted: tuple[str, ...], x: jax.Array) -> Arrays:
    return {name: vary_together([each, x])[0] for name, each in zeros.items() if name in wanted}
