"""Calls of the convolutions and matmuls, and references that share no code with them."""

import dataclasses
import functools
import math
import random

import jax
import jax.numpy as jnp

import cudnn_jax
from cudnn_jax import ops
from tests.support import machine
from tests.support.compare import assert_as_good_as, normal

E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"
ACTIVATIONS = {None: lambda x: x, "gelu_exact": functools.partial(jax.nn.gelu, approximate=False)}


def activate(name, x):
    return (ACTIVATIONS.get(name) or getattr(jax.nn, name))(x)


@dataclasses.dataclass(frozen=True)
class Case:
    op: str
    shapes: dict
    """Of the floating-point inputs, by name."""
    options: dict = dataclasses.field(default_factory=dict)
    dtype: str = "bfloat16"

    def __str__(self):
        fields = ",".join(f"{k}={v}" for k, v in (self.shapes | self.options).items())
        return f"{self.op}({fields},{self.dtype})".replace(" ", "")

    def inputs(self, seed=0):
        """Weights are scaled so that products are near 1, where activations bend."""

        def array(place, name, shape):
            summed = shape[-2:-1] if self.op in ("matmul", "gemm_glu") else shape[:-1]
            size = math.prod(summed) if name.endswith("weight") or name == "b" else 1
            x = normal(10 * seed + place, shape, "float32") / math.sqrt(max(size, 1))
            return x.astype(self.dtype)

        return {n: array(i, n, shape) for i, (n, shape) in enumerate(self.shapes.items())}

    def ours(self, inputs, implementation="cudnn", **options):
        function = getattr(ops, f"{self.op}_forward_jax")
        return function(**inputs, **self.options, **options, implementation=implementation)

    def gradients(self, d_out, out, saved, inputs, implementation):
        """From the public backward function."""
        function = getattr(ops, f"{self.op}_backward_jax")
        found = function(d_out, out, saved, **inputs, **self.options, implementation=implementation)
        return {name: getattr(found, name) for name in inputs}

    def reference(self, inputs):
        options = {name: x for name, x in self.options.items() if name != "precision"}
        with jax.numpy_rank_promotion("allow"):
            return globals()[self.op](**inputs, **options)


def matmul(a, b, bias=0, skip=0, activation=None):
    return activate(activation, a @ b + skip + bias)


def gemm_glu(x, gate_weight, up_weight, gate_bias=0, up_bias=0, activation="silu"):
    gate, up = x @ gate_weight + gate_bias, x @ up_weight + up_bias
    return activation(gate, up) if callable(activation) else activate(activation, gate) * up


def _convolution(convolve, x, weight, bias=0, skip=0, activation=None, **geometry):
    axes = x.ndim - 2
    strides, dilation = (geometry.get(name, 1) for name in ("strides", "dilation"))
    strides, dilation = ((n,) * axes if isinstance(n, int) else n for n in (strides, dilation))
    padding, groups = geometry.get("padding", "SAME"), geometry.get("groups", 1)
    if padding == "CAUSAL":
        padding = [((size - 1) * gap, 0) for size, gap in zip(weight.shape, dilation, strict=False)]
    elif isinstance(padding, int):
        padding = [(padding, padding)] * axes
    numbers = tuple(each.format("XYZ"[:axes]) for each in ("N{}C", "{}IO", "N{}C"))
    parts = zip(jnp.split(x, groups, -1), jnp.split(weight, groups, -1), strict=True)
    options = {"rhs_dilation": dilation, "dimension_numbers": numbers}
    y = jnp.concatenate([convolve(*part, strides, padding, **options) for part in parts], -1)
    if jnp.ndim(bias) == 2:
        bias = bias.reshape(len(bias), *[1] * axes, -1)
    return activate(activation, y + skip + bias)


conv = functools.partial(_convolution, jax.lax.conv_general_dilated)
conv_transpose = functools.partial(_convolution, jax.lax.conv_transpose)


def with_gradients(function, inputs):
    out, pull_back = jax.vjp(function, inputs)
    return {"out": out, **pull_back(normal(99, out.shape).astype(out.dtype))[0]}


def assert_matches(function, reference, inputs):
    """Results and gradients are at most twice as far from float32 as plain JAX's are."""
    machine.fill_free_memory_with_nan()
    actual = jax.jit(functools.partial(with_gradients, function))(inputs)
    with jax.default_device(jax.devices("cpu")[0]):
        inputs = jax.device_get(inputs)
        run = jax.jit(functools.partial(with_gradients, reference))
        exact = run({name: x.astype("float32") for name, x in inputs.items()})
        # float32 is multiplied as TF32, which has float16's precision.
        plain = run({n: x.astype("float16") if x.itemsize == 4 else x for n, x in inputs.items()})
    for name, x in actual.items():
        assert_as_good_as(x, plain[name], exact[name], name)


def kinds(function, *arguments):
    """For each launch, its nodes."""
    steps = [step for choice in cudnn_jax.explain(function, *arguments) for step in choice.steps]
    return [[node.kind for node in step.nodes if node.kind != "scalar"] for step in steps]


def _epilogue(rng, out, biases):
    shapes = {"bias": rng.choice(biases)} if rng.random() < 0.7 else {}
    shapes |= {"skip": out} if rng.random() < 0.4 else {}
    names = [None, "relu", "silu", "gelu", "gelu_exact", "tanh", "sigmoid", "elu", "softplus"]
    return shapes, rng.choice(names), rng.choice(["bfloat16", "bfloat16", "float16", "float32"])


def random_convolution(seed):
    rng = random.Random(seed)
    axes, groups = rng.choice([1, 2, 2, 3]), rng.choice([1, 1, 1, 2, 3])
    op = rng.choice(["conv", "conv", "conv_transpose"])

    def each(*choices):
        return tuple(rng.choice(choices) for _ in range(axes))

    inner, outer = (rng.choice([1, 3, 8, 16, 24]) for _ in range(2))
    shapes = {
        "x": (rng.choice([1, 2, 5]), *each(9, 10, 13), inner * groups),
        "weight": (*each(1, 2, 3, 4), inner, outer * groups),
    }
    pairs = tuple(zip(each(-1, 0, 1, 4), each(-1, 0, 2, 5), strict=True))
    options = {"strides": each(1, 1, 2, 3), "dilation": each(1, 1, 2), "groups": groups}
    options["padding"] = rng.choice(["SAME", "VALID", pairs])
    case = Case(op, shapes, options)
    out = jax.eval_shape(case.reference, jax.eval_shape(case.inputs)).shape
    more, activation, dtype = _epilogue(rng, out, [out[-1:], (out[0], out[-1])])
    return Case(op, shapes | more, options | {"activation": activation}, dtype)


def random_matmul(seed):
    rng = random.Random(seed)
    m, k, n = (rng.choice([1, 7, 8, 24, 64, 129, 200]) for _ in range(3))
    a, b = rng.choice(
        [((), ()), ((3,), ()), ((), (2,)), ((2,), (2,)), ((2, 1), (3,)), ((2, 3), ())]
    )
    out = (*jnp.broadcast_shapes(a, b), m, n)
    more, activation, dtype = _epilogue(rng, out, [(n,), (m, 1), (*out[:-2], 1, n)])
    return Case(
        "matmul", {"a": (*a, m, k), "b": (*b, k, n)} | more, {"activation": activation}, dtype
    )
