"""The declaration of such an op, and its definition but for the product itself."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cudnn_jax._primitive import ffi
from cudnn_jax._primitive.declaration import Arrays, Op, Pass, Request, cotangent
from cudnn_jax._primitive.precision import Frozen, wide
from cudnn_jax._primitive.sharding import explicit_sharding
from cudnn_jax._runtime.step import FP8, Unsupported
from cudnn_jax.graph._rewriting import fused
from cudnn_jax.ops._arrays import largest_magnitude
from cudnn_jax.ops._products import activation, cublas


@dataclasses.dataclass(frozen=True)
class Activation:
    """Takes the op's linear results, in order."""

    function: Callable[..., jax.Array] = dataclasses.field(repr=False)
    text: str
    """What it computes, in words that are the same in every process."""
    of_gate: str | None = dataclasses.field(default=None, repr=False)
    """The name of `f`, if it is `f(gate) * up`."""


@dataclasses.dataclass(frozen=True)
class Options:
    activation: Activation | None
    factor_dtype: str
    """In which the factors are multiplied. It holds any narrower ones exactly."""
    product_dtype: str
    out_dtype: str
    precision: Frozen
    own: Hashable = None
    """The options of one op alone."""
    is_for_xla: bool = dataclasses.field(default=True, repr=False)


Linear = Callable[[Arrays, Options], Arrays]
"""From the inputs to the values that the activation takes, under the names of the residuals."""


@functools.cache
def declare(
    name: str,
    linear: Linear,
    inputs: tuple[tuple[str, str], ...],
    out: str,
    residuals: tuple[str, ...],
    parallel: tuple[str, ...],
    xla_suffices: bool = False,
) -> Op:
    backwards = _as_pass(functools.partial(backward, linear, residuals))
    if len(residuals) == 1:
        ours = {"triton": functools.partial(_backward_on_triton, linear)}
        backwards = Pass(backwards.definition, {**backwards.implementations, **ours})
    return Op(
        name=name,
        inputs=dict(inputs),
        outputs={"out": out, **dict.fromkeys(residuals, out), "amax": ""},
        residuals=frozenset(residuals),
        statistics=frozenset({"amax"}),
        maxima=frozenset({"amax"}),
        broadcasts=frozenset(name for name, _ in inputs[2:]),
        parallel=parallel,
        forward=_as_pass(functools.partial(forward, linear)),
        backward=backwards,
        is_tuned=True,
        xla_suffices=xla_suffices,
    )


def _as_pass(definition: Callable[[Arrays, Options], Arrays]) -> Pass:
    def for_cudnn(arrays: Arrays, options: Options) -> Arrays:
        return definition(arrays, dataclasses.replace(options, is_for_xla=False))

    return Pass(definition, {"cudnn": fused(for_cudnn)})


def multiply(a: jax.Array, b: jax.Array, options: Options) -> jax.Array:
    def matmul(a: jax.Array, b: jax.Array, precision: Frozen) -> jax.Array:
        with jax.numpy_rank_promotion("allow"):
            return jnp.matmul(
                a, b, precision=precision, preferred_element_type=options.product_dtype
            )

    plain = matmul(
        a.astype(options.factor_dtype), b.astype(options.factor_dtype), options.precision
    )
    if not _is_for_cublas(a, b, options):
        return plain
    return cublas.in_fp8(
        plain,
        functools.partial(matmul, *jax.lax.stop_gradient((a, b))),
        (a.dtype, b.dtype),
        (*a.shape[-2:], b.shape[-1]),
        is_precise=options.precision != jax.lax.Precision.DEFAULT,
    )


def multiply_scaled(a: jax.Array, b: jax.Array, scales: Arrays, options: Options) -> jax.Array:
    product = multiply(a, b, options)
    exact = affine(product, scales)
    if not scales or any(x.ndim for x in scales.values()) or not _is_for_cublas(a, b, options):
        return exact
    # In the product's dtype, XLA gives the scale to cuBLAS, and with it what follows.
    scale = functools.reduce(jnp.multiply, map(wide, scales.values())).astype(product.dtype)
    return cublas.standing_for(exact.astype(product.dtype), product * scale)


def _is_for_cublas(a: jax.Array, b: jax.Array, options: Options) -> bool:
    return options.is_for_xla and {a.dtype.name, b.dtype.name} <= set(FP8)


def affine(product: jax.Array, terms: Mapping[str, jax.Array | None]) -> jax.Array:
    """`product` times the terms that are scales, plus the others. Each may have a lower rank."""
    present = {name: x for name, x in terms.items() if x is not None}
    y = product
    for name, x in present.items():
        x = jax.lax.broadcast_to_rank(x, product.ndim)
        y = y * x if name.endswith("scale") else _plus(y, x)
    return y


@jax.custom_jvp
def _plus(y: jax.Array, x: jax.Array) -> jax.Array:
    return y + x.astype(y.dtype)


@_plus.defjvp
def _plus_tangent(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """On a CPU, JAX would sum a bias's gradient in 16 bits."""
    d_y, d_x = tangents
    if d_x.shape != d_y.shape:
        d_x = jnp.broadcast_to(wide(d_x), d_y.shape, out_sharding=explicit_sharding(d_y))
    return _plus(*primals), d_y + d_x.astype(d_y.dtype)


def saturated(x: jax.Array, dtype: Any) -> jax.Array:
    """A conversion to FP8 would give NaN beyond its range."""
    if jnp.dtype(dtype).name in FP8:
        largest = np.float32(jnp.finfo(dtype).max)
        x = jax.lax.clamp(-largest, x.astype(jnp.float32), largest)
    return x.astype(dtype)


def amax(x: jax.Array) -> jax.Array:
    magnitudes = jnp.abs(jax.lax.stop_gradient(x).astype(jnp.float32))
    return magnitudes.max() if x.size else magnitudes.sum()


def _finish(linear: Arrays, out_scale: jax.Array | None, options: Options) -> Arrays:
    (y,) = (
        [options.activation.function(*linear.values())] if options.activation else linear.values()
    )
    # On a GPU the plain maximum keeps NaN, and it is what cuDNN and cuBLAS fuse.
    on_cpu = options.is_for_xla and ffi.planning_device() is None
    largest = largest_magnitude(y) if on_cpu else amax(y)
    if out_scale is not None:
        y = wide(y) * (1 / out_scale)
    return {"out": saturated(y, options.out_dtype), "amax": largest}


def _out_is_enough(arrays: Arrays, options: Options) -> bool:
    """Whether the activation has the same slope at the result as at its argument."""
    is_simple = options.activation is None or options.activation.text == "relu"
    is_wide = options.out_dtype in (options.product_dtype, "float32")
    return is_simple and is_wide and "out_scale" not in arrays


def forward(linear: Linear, arrays: Arrays, options: Options) -> Arrays:
    values = linear(arrays, options)
    results = _finish(values, arrays.get("out_scale"), options)
    if _out_is_enough(arrays, options):
        return results
    return results | {name: x.astype(options.product_dtype) for name, x in values.items()}


def backward(linear: Linear, names: tuple[str, ...], arrays: Arrays, options: Options) -> Arrays:
    outputs = {"out", *names, *map(cotangent, ("out", *names))}
    inputs = {name: x for name, x in arrays.items() if name not in outputs}
    moving = {name: x for name, x in inputs.items() if jnp.issubdtype(x.dtype, jnp.floating)}
    # Only a scale's gradient reads `values`. Otherwise the product is not computed again.
    values, pull_back = jax.vjp(lambda moving: linear(inputs | moving, options), moving)

    def finish(saved: Any, out_scale: Any) -> jax.Array:
        return _finish(dict(zip(names, saved, strict=True)), out_scale, options)["out"]

    saved = [arrays.get(name, arrays["out"]).astype(values[name].dtype) for name in names]
    d_saved, d_out_scale = jax.vjp(finish, saved, inputs.get("out_scale"))[1](arrays["d_out"])
    d_values = dict(zip(names, d_saved, strict=True))
    for name in names:
        if cotangent(name) in arrays:
            d_values[name] += arrays[cotangent(name)].astype(d_values[name].dtype)
    gradients = pull_back(d_values)[0] | ({} if d_out_scale is None else {"out_scale": d_out_scale})
    return {cotangent(name): x for name, x in gradients.items()}


def _backward_on_triton(
    linear: Linear, arrays: Arrays, options: Options, request: Request
) -> Arrays:
    """XLA's pass through a smooth activation is limited by its arithmetic. XLA still multiplies."""
    if not options.activation or "linear" not in arrays:
        raise Unsupported("its kernel is for activations other than ReLU")
    if "out_scale" in arrays or "d_linear" in arrays or options.out_dtype in FP8:
        raise Unsupported("its kernel takes only the cotangent of a wide, unscaled result")
    if request.settings.reproducible:
        raise Unsupported("it leaves the products to XLA, whose bits are not fixed")
    found = activation.pull_back(options.activation.text, arrays, request)
    bare = dataclasses.replace(options, activation=None, out_dtype=options.product_dtype)
    return backward(linear, ("linear",), arrays | {"d_out": found.pop("d_linear")}, bare) | found
