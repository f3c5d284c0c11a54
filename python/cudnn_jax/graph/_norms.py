"""The norms of a graph, as an op on cuDNN. `x` is `[batch, rest, channels]`."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from cudnn_jax._primitive import apply
from cudnn_jax._primitive.declaration import Arrays, Op, Pass, Request
from cudnn_jax._runtime.step import Attribute, Node, Step, Tensor, Unsupported
from cudnn_jax.graph._anchors.base import FLOATS

_AXES = {"layer": (2,), "rms": (2,), "instance": (1,), "batch": (0, 1)}
_PORTS = {"out": "y", "d_out": "dy", "d_x": "dx", "d_weight": "dweight", "d_bias": "dbias"}


class Options(NamedTuple):
    mode: str
    epsilon: float


def normalize(
    mode: str,
    x: jax.Array,
    weight: jax.Array | None = None,
    bias: jax.Array | None = None,
    *,
    epsilon: float,
) -> jax.Array:
    """`x` is `[N, *space, C]`, and the others `[C]`."""
    if x.ndim < 2 + (mode == "instance") or not jnp.issubdtype(x.dtype, jnp.floating):
        raise ValueError(f"x must be floating-point and [N, *space, C], got {jax.typeof(x)}")
    if isinstance(epsilon, bool) or not isinstance(epsilon, int | float) or not 0 < epsilon < 1:
        raise ValueError(f"epsilon must be between 0 and 1, got {epsilon!r}")
    inputs = {"x": x.reshape(x.shape[0], math.prod(x.shape[1:-1]), x.shape[-1])}
    wide = jnp.promote_types(x.dtype, jnp.float32)
    for name, given, fill in (("weight", weight, 1), ("bias", bias, 0))[: 1 + (mode != "rms")]:
        if given is not None and given.shape != x.shape[-1:]:
            raise ValueError(f"{name} must have the shape {x.shape[-1:]}, got {given.shape}")
        inputs[name] = jnp.full(x.shape[-1], fill, wide) if given is None else given.astype(wide)
    op = OPS[mode]
    options = Options(mode, float(epsilon))
    outputs = apply.forward(op, inputs, options, implementation=None, checkpoint_name=op.name)
    return outputs["out"].reshape(x.shape)


def _define(arrays: Arrays, options: Options) -> Arrays:
    axes, weight = _AXES[options.mode], arrays["weight"][None, None]
    x, statistics = arrays["x"].astype(weight.dtype), {}
    if options.mode != "rms":
        statistics["mean"] = x.mean(axes)
        x -= jnp.expand_dims(statistics["mean"], axes)
    statistics["inverse"] = jax.lax.rsqrt(jnp.square(x).mean(axes) + options.epsilon)
    out = x * jnp.expand_dims(statistics["inverse"], axes) * weight
    out += arrays["bias"][None, None] if "bias" in arrays else 0
    return {"out": out.astype(arrays["x"].dtype), **statistics}


def _define_backward(arrays: Arrays, options: Options) -> Arrays:
    inputs = {name: arrays[name] for name in ("x", "weight", "bias") if name in arrays}
    outputs, pull_back = jax.vjp(lambda inputs: _define(inputs, options), inputs)
    cotangents = {n: arrays.get(f"d_{n}", jnp.zeros_like(x)) for n, x in outputs.items()}
    return {f"d_{name}": x for name, x in pull_back(cotangents)[0].items()}


def _forward(arrays: Arrays, options: Options, request: Request) -> Arrays:
    results = jax.eval_shape(lambda arrays: _define(arrays, options), arrays)
    return _launch("norm", arrays, results, options._asdict(), request)


def _backward(arrays: Arrays, options: Options, request: Request) -> Arrays:
    if not arrays.keys().isdisjoint({"d_mean", "d_inverse"}):
        raise Unsupported("its statistics have no cotangents")
    operands = {name: x for name, x in arrays.items() if name not in ("out", "bias")}
    results = {f"d_{name}": arrays[name] for name in ("x", "weight", "bias") if name in arrays}
    return _launch("norm_backward", operands, results, {"mode": options.mode}, request)


def _launch(
    kind: str, operands: Arrays, results: Arrays, attributes: dict[str, Attribute], request: Request
) -> Arrays:
    x = operands["x"]
    if x.dtype.name not in FLOATS or x.size >= 2**31:
        raise Unsupported(f"it takes fewer than 2**31 elements of {', '.join(FLOATS)}")
    is_per_row = _AXES[str(attributes["mode"])] == (2,)

    def tensor(name: str, array: jax.Array) -> Tensor:
        sizes = dict(zip(request.op.dims[name], array.shape, strict=True))
        n, s, c = (sizes.get(dim, 1) for dim in "nsc")
        shape = (n * s, 1, 1, c) if is_per_row else (n, s, 1, c)
        return Tensor.view(name, array.dtype.name, shape, (0, 3, 1, 2))

    reads, writes = (tuple(map(tensor, each, each.values())) for each in (operands, results))
    ports = ({_PORTS.get(name, name): name for name in each} for each in (operands, results))
    step = Step(reads, writes, (Node(kind, next(ports), next(ports), attributes),))
    stored = request.launch(step, {t.name: operands[t.name].reshape(t.shape) for t in reads})
    return {name: stored[name].reshape(x.shape) for name, x in results.items()}


def _declare(mode: str) -> Op:
    kept = [dim for axis, dim in enumerate("nsc") if axis not in _AXES[mode]]
    return Op(
        name=f"{mode}_norm",
        inputs={"x": "n s c", "weight": "c", "bias": "c"},
        outputs={"out": "n s c", "mean": " ".join(kept), "inverse": " ".join(kept)},
        residuals=frozenset({"mean", "inverse"}),
        parallel=tuple(kept),
        forward=Pass(_define, {"cudnn": _forward}),
        backward=Pass(_define_backward, {"cudnn": _backward}),
        is_tuned=True,
        is_optional=True,
    )


OPS = {mode: _declare(mode) for mode in _AXES}
