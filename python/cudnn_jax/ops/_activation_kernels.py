"""The named activations inside a Triton kernel. At a kink, each has the slope that JAX gives it."""

import triton
import triton.language as tl


@triton.jit
def activate(z, NAME: tl.constexpr):
    return value_and_slope(z, NAME)[0]


@triton.jit
def pull_back(d_out, z, NAME: tl.constexpr):
    """The cotangent of `z`. A flat part stops even an infinite one, as in JAX."""
    slope = value_and_slope(z, NAME)[1]
    if NAME == "relu" or NAME == "relu6" or NAME == "hard_tanh" or NAME == "hard_sigmoid":
        return tl.where(slope == 0, 0.0, d_out * slope)
    else:
        return d_out * slope


@triton.jit
def value_and_slope(z, NAME: tl.constexpr):
    if NAME == "identity":
        return z, 1.0
    elif NAME == "relu":
        return tl.where(z < 0, 0.0, z), tl.where(z > 0, 1.0, 0.0)
    elif NAME == "relu6":
        return _clip(z, 0.0, 6.0), tl.where((z > 0) & (z < 6), 1.0, 0.0)
    elif NAME == "leaky_relu":
        slope = tl.where(z >= 0, 1.0, 0.01)
        return z * slope, slope
    elif NAME == "hard_tanh":
        return _clip(z, -1.0, 1.0), tl.where(tl.abs(z) > 1, 0.0, 1.0)
    elif NAME == "hard_sigmoid":
        return _hard_sigmoid(z)
    elif NAME == "hard_silu" or NAME == "hard_swish":
        share, slope = _hard_sigmoid(z)
        return z * share, share + z * slope
    elif NAME == "sigmoid":
        share = _sigmoid(z)
        return share, share * (1 - share)
    elif NAME == "silu" or NAME == "swish":
        share = _sigmoid(z)
        return z * share, share * (1 + z * (1 - share))
    elif NAME == "gelu":
        share = _sigmoid(z * (1.5957691216057308 + 0.07135481627260025 * z * z))
        inner = 1.5957691216057308 + 0.21406444881780073 * z * z
        return z * share, share + z * share * (1 - share) * inner
    elif NAME == "gelu_exact":
        share = 0.5 + 0.5 * tl.erf(z * 0.7071067811865476)
        return z * share, share + z * 0.3989422804014327 * tl.exp(-0.5 * z * z)
    elif NAME == "tanh":
        value = _tanh(z)
        return value, 1 - value * value
    elif NAME == "elu" or NAME == "celu":
        return tl.where(z > 0, z, expm1(z)), tl.where(z > 0, 1.0, tl.exp(z))
    elif NAME == "selu":
        below = 1.7580993408473768 * expm1(z), 1.7580993408473768 * tl.exp(z)
        value = tl.where(z > 0, 1.0507009873554805 * z, below[0])
        return value, tl.where(z > 0, 1.0507009873554805, below[1])
    elif NAME == "softplus":
        return _softplus(z), _sigmoid(z)
    elif NAME == "log_sigmoid":
        return -_softplus(-z), _sigmoid(-z)
    elif NAME == "mish":
        share = _tanh(_softplus(z))
        return z * share, share + z * (1 - share * share) * _sigmoid(z)
    elif NAME == "soft_sign":
        inverse = 1 / (1 + tl.abs(z))
        return z * inverse, inverse * inverse
    else:
        tl.static_assert(NAME == "squareplus")
        root = tl.sqrt(z * z + 4)
        value = tl.where(z < 0, 2 / (root - z), (root + z) / 2)  # The sum would cancel.
        return value, value / root


@triton.jit
def _clip(z, low, high):
    """Keeps NaN."""
    return tl.where(z < low, low, tl.where(z > high, high, z))


@triton.jit
def _hard_sigmoid(z):
    return _clip(z + 3, 0.0, 6.0) / 6, tl.where(tl.abs(z) < 3, 1 / 6, 0.0)


@triton.jit
def _sigmoid(z):
    """`exp` and `/` would take twice the instructions, to care for subnormal numbers."""
    root = tl.rsqrt(1 + tl.exp2(-1.4426950408889634 * z))
    return root * root


@triton.jit
def expm1(z):
    series = z * (1 + z * (1 / 2 + z * (1 / 6 + z * (1 / 24 + z * (1 / 120 + z / 720)))))
    return tl.where(tl.abs(z) < 0.25, series, tl.exp(z) - 1)


@triton.jit
def _tanh(z):
    below = expm1(-2 * tl.abs(z))
    return tl.where(z < 0, below, -below) / (2 + below)


@triton.jit
def log1p(z):
    series = z * (1 - z * (1 / 2 - z * (1 / 3 - z * (1 / 4 - z / 5))))
    return tl.where(tl.abs(z) < 0.05, series, tl.log(1 + z))


@triton.jit
def _softplus(z):
    """A least-squares fit gives `log1p(u) / u` on [0, 1] to 3e-7, in far fewer instructions."""
    u = tl.exp2(-1.4426950408889634 * tl.abs(z))
    high = 0.17768381 + u * (-0.10787294 + u * (0.044156003 - 0.008543284 * u))
    ratio = 1 + u * (-0.49997927 + u * (0.33279553 + u * (-0.24509279 + u * high)))
    return tl.where(z < 0, 0.0, z) + u * ratio
