"""What each kind of node computes, in plain JAX. Inputs are positional, attributes keywords.

Saved graphs hold these names and attributes, so none may change its meaning.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from cudnn_jax._primitive.precision import wide
from cudnn_jax.graph import _upsampling, _windows
from cudnn_jax.graph._windows import Geometry

Kind = Callable[..., jax.Array]

ACTIVATIONS: dict[str, Kind] = {
    name: getattr(jax.nn, name)
    for name in (
        *("celu", "elu", "gelu", "hard_sigmoid", "hard_silu", "hard_swish", "hard_tanh"),
        *("leaky_relu", "log_sigmoid", "mish", "relu", "relu6", "selu", "sigmoid", "silu"),
        *("soft_sign", "softplus", "squareplus", "swish", "tanh"),
    )
} | {"gelu_exact": functools.partial(jax.nn.gelu, approximate=False), "identity": lambda x: x}


def _derivative(activation: Kind) -> Kind:
    return lambda d_out, x: jax.vjp(activation, x)[1](jnp.broadcast_to(d_out, x.shape))[0]


def _logical(function: Kind) -> Kind:
    def kind(*operands: jax.Array) -> jax.Array:
        if any(jnp.result_type(x) != jnp.bool_ for x in operands):
            raise TypeError("its inputs must be booleans")
        return function(*operands)

    return kind


_UNARY: dict[str, Kind] = {
    name: getattr(jnp, name)
    for name in (
        *("abs", "ceil", "cos", "exp", "expm1", "floor", "log", "log1p"),
        *("negative", "reciprocal", "sign", "sin", "sqrt", "square", "tan"),
    )
} | {"erf": jax.lax.erf, "rsqrt": jax.lax.rsqrt, **ACTIVATIONS}

_BINARY: dict[str, Kind] = {
    name: getattr(jnp, name)
    for name in (
        *("add", "subtract", "multiply", "divide", "fmod", "power", "maximum", "minimum"),
        *("equal", "not_equal", "less", "less_equal", "greater", "greater_equal"),
    )
} | {f"{name}_backward": _derivative(function) for name, function in ACTIVATIONS.items()}

POINTWISE: dict[str, Kind] = {
    **{name: (lambda f: lambda x: f(x))(function) for name, function in _UNARY.items()},
    **{name: (lambda f: lambda a, b: f(a, b))(function) for name, function in _BINARY.items()},
    **{name: _logical(getattr(jnp, name)) for name in ("logical_and", "logical_or", "logical_not")},
    "where": lambda condition, yes, no: jnp.where(condition, yes, no),
    "clip": lambda x, low, high: jnp.clip(x, low, high),
}


def _reduction(reduce: Kind) -> Kind:
    def kind(x: jax.Array, *, axes: Any = None, keepdims: bool = False) -> jax.Array:
        return reduce(x, axis=axes, keepdims=keepdims)

    return kind


def _norm2(x: jax.Array, **options: Any) -> jax.Array:
    return jnp.sqrt(jnp.square(wide(x)).sum(**options)).astype(jnp.result_type(x, 1.0))


REDUCTIONS: dict[str, Kind] = {
    **{name: _reduction(getattr(jnp, name)) for name in ("sum", "mean", "max", "min", "prod")},
    "amax": _reduction(lambda x, **options: jnp.abs(x).max(**options)),
    "norm1": _reduction(lambda x, **options: jnp.abs(x).sum(**options)),
    "norm2": _reduction(_norm2),
}


def _conv(x: jax.Array, weight: jax.Array, **geometry: Any) -> jax.Array:
    dtype = jnp.result_type(x, weight)
    return Geometry.parse(x.shape, weight.shape, **geometry).convolve(
        x.astype(dtype), weight.astype(dtype)
    )


def _transposed(linear: Kind, shape: Any, d_out: jax.Array) -> jax.Array:
    """Applies the transpose of `linear`, which takes an array of `shape`."""
    out, pull_back = jax.vjp(linear, jnp.zeros_like(d_out, shape=shape))
    if out.shape != d_out.shape:
        raise ValueError(f"d_out must have the convolution's shape, {out.shape}, got {d_out.shape}")
    return pull_back(d_out.astype(out.dtype))[0]


def _conv_data_gradient(d_out: Any, weight: Any, *, size: Any, **geometry: Any) -> jax.Array:
    space = _windows.per_axis("size", size, d_out.ndim - 2)
    shape = (d_out.shape[0], *space, weight.shape[-2] * geometry["groups"])
    return _transposed(lambda x: _conv(x, weight, **geometry), shape, d_out)


def _conv_weight_gradient(d_out: Any, x: Any, *, window: Any, **geometry: Any) -> jax.Array:
    space = _windows.per_axis("window", window, x.ndim - 2)
    shape = (*space, x.shape[-1] // geometry["groups"], d_out.shape[-1])
    return _transposed(lambda weight: _conv(x, weight, **geometry), shape, d_out)


def _space(x: jax.Array) -> int:
    if not 3 <= x.ndim <= 5:
        raise ValueError(f"x must be [N, *space, C] with 1 to 3 axes of space, got shape {x.shape}")
    return x.ndim - 2


def pooling(x: jax.Array, *, window: Any, strides: Any, padding: Any) -> _windows.Pooling:
    """A graph's strides are by default its window."""
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(f"x must be floating-point, got {x.dtype}")
    return _windows.Pooling.parse(
        _space(x), window, window if strides is None else strides, padding
    )


def _avg_pool(x: jax.Array, **geometry: Any) -> jax.Array:
    windows = pooling(x, **geometry)
    total = windows.reduce(wide(x), 0.0, jax.lax.add)
    return (total / math.prod(windows.window)).astype(x.dtype)


def _upsample(x: jax.Array, *, factor: Any, method: str) -> jax.Array:
    if method not in ("nearest", "linear"):
        raise ValueError(f'method must be "nearest" or "linear", got {method!r}')
    factors = _windows.per_axis("factor", factor, _space(x))
    return getattr(_upsampling, method)(x, factors)


def _slice(x: jax.Array, *, index: Any) -> jax.Array:
    used = (each for each in index if each is not None)
    for each, size in zip(used, x.shape, strict=False):
        if isinstance(each, int) and isinstance(size, int) and not -size <= each < size:
            raise ValueError(f"index {each} is outside a size of {size}")  # JAX would clip it.
    return x[tuple(slice(*each) if isinstance(each, tuple) else each for each in index)]


KINDS: dict[str, Kind] = {
    **POINTWISE,
    **REDUCTIONS,
    "astype": lambda x, *, dtype: x.astype(dtype),
    "avg_pool": _avg_pool,
    "conv": _conv,
    "conv_data_gradient": _conv_data_gradient,
    "conv_weight_gradient": _conv_weight_gradient,
    "index": lambda x, *, axis: jax.lax.broadcasted_iota(jnp.int32, x.shape, range(x.ndim)[axis]),
    "matmul": lambda a, b: jnp.matmul(a, b),
    "reshape": lambda x, *, shape: x.reshape(shape),
    "slice": _slice,
    "transpose": lambda x, *, axes: x.transpose(axes),
    "upsample": _upsample,
}
"""`cudnn_jax.ops`, which is a layer above, adds "attention", "max_pool" and the norms."""
