"""Both passes on our kernels. The way back through an activation or a scale is XLA's."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from cudnn_jax._primitive.declaration import Arrays, Request, cotangent, primal
from cudnn_jax._runtime.step import FP8, Unsupported
from cudnn_jax.ops._grouped_gemm import definition, tilings
from cudnn_jax.ops._grouped_gemm.launches import Launches
from cudnn_jax.ops._grouped_gemm.problem import Gating
from cudnn_jax.ops._lines.registers import Registers
from cudnn_jax.ops._lines.translation import Translator
from cudnn_jax.ops._products import gating
from cudnn_jax.ops._products.op import Activation, Options

_PREFIXES = ("", "second_")


def forward(arrays: Arrays, options: Options, request: Request) -> Arrays:
    sides = definition.sides(options)
    if _gains_by_widening(arrays, options):
        unscaled = {name: x for name, x in arrays.items() if not name.endswith("scale")}
        arrays = unscaled | definition.dequantized(arrays, options)
    names = {name: name for name in ("a", "a_scale", "router_weight")}
    for prefix, side in zip(_PREFIXES, sides, strict=False):
        names |= {prefix + role: getattr(side, role) for role in ("weight", "scale", "bias")}
    reads = {role: arrays[name] for role, name in names.items() if name in arrays}
    dtypes = {"out": options.out_dtype}
    if request.wanted != ("out",):
        dtypes |= {side.result: options.product_dtype for side in sides}
    activation = _translated(options.activation) if options.activation else None
    return Launches(arrays, options, request).product(reads, dtypes, gating=activation)


def backward(arrays: Arrays, options: Options, request: Request) -> Arrays:
    sides, wanted = definition.sides(options), set(map(primal, request.wanted))
    if options.factor_dtype == "float16":  # A wider product's gradients may be beyond its range.
        options = dataclasses.replace(options, factor_dtype=options.product_dtype)
    plain = dataclasses.replace(options, product_dtype=options.factor_dtype)
    launches = Launches(arrays, plain, request)
    gradients = _through_gating(arrays, options) if options.activation else {"out": arrays["d_out"]}
    d_products = [gradients.pop(side.result).astype(options.factor_dtype) for side in sides]

    scales = {"a": "a_scale"} | {side.weight: side.scale for side in sides}
    stored = {name: arrays[name] for name in (*scales, *scales.values()) if name in wanted}
    factors, pull_back = jax.vjp(lambda x: definition.dequantized(arrays | x, options), stored)
    d_factors = {}
    if not wanted.isdisjoint({"a", "a_scale"}):
        reads: Arrays = {}
        for prefix, side, d_product in zip(_PREFIXES, sides, d_products, strict=False):
            reads |= {f"{prefix}a": d_product, f"{prefix}weight": factors[side.weight]}
        d_a = launches.product(reads, {"out": options.factor_dtype}, is_transposed=True)
        d_factors["a"] = d_a["out"]
    for side, d_product in zip(sides, d_products, strict=True):
        if not wanted.isdisjoint({side.weight, side.scale}):
            d_weight = launches.weight_gradient(factors["a"], d_product, options.factor_dtype)
            d_factors[side.weight] = d_weight
        if side.bias in wanted:
            d_bias = launches.weight_gradient(None, d_product, arrays[side.bias].dtype)
            gradients[side.bias] = d_bias[:, :, 0]

    (d_stored,) = pull_back({n: d_factors.get(n, jnp.zeros_like(x)) for n, x in factors.items()})
    return {cotangent(name): x for name, x in (gradients | d_stored).items()}


def _gains_by_widening(arrays: Arrays, options: Options) -> bool:
    """It rounds scaled factors, so their dtype must have the product's range and precision."""
    a, *weights = (arrays[n] for n in ("a", *(side.weight for side in definition.sides(options))))
    return (
        a.shape[1] >= tilings.MANY_ROWS * weights[0].shape[1]
        and not all(x.dtype.name in FP8 for x in (a, *weights))
        and options.factor_dtype == options.product_dtype
    )


def _through_gating(arrays: Arrays, options: Options) -> Arrays:
    """The gradients of gate, up and the router's weight. No kernel reads their spare rows."""
    given = {name: arrays[name] for name in ("gate", "up", "router_weight") if name in arrays}
    _, pull_back = jax.vjp(functools.partial(definition.gated, options=options), given)
    (gradients,) = pull_back(arrays["d_out"])
    for name in given:
        if name == "router_weight":
            gradients[name] = definition.without_spare_rows(gradients[name], arrays)
        elif cotangent(name) in arrays:
            gradients[name] += arrays[cotangent(name)]
    return gradients


def _translated(activation: Activation) -> Gating:
    if activation.of_gate:
        return Gating(activation.of_gate)
    registers = Registers(inputs=2)
    try:
        result = Translator(registers).run(gating.trace(activation.function), list(np.arange(2)))
        lines, new = registers.finish(result)
    except Unsupported as reason:
        raise Unsupported(f"activation is beyond its kernel: {reason}") from None
    return Gating(None, lines, new[result])
