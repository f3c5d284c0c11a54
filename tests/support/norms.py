"""Cases of the norms, and a reference that shares no code with them."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from cudnn_jax import ops
from tests.support.compare import normal

ACTIVATIONS = {None: lambda x: x, "gelu_exact": lambda x: jax.nn.gelu(x, approximate=False)}
ACTIVATIONS["identity"] = ACTIVATIONS[None]


def activate(name, x):
    return (ACTIVATIONS.get(name) or getattr(jax.nn, name))(x)


@dataclasses.dataclass(frozen=True)
class Case:
    kind: str
    shape: tuple
    operands: dict = dataclasses.field(default_factory=dict)
    """Their shapes, with None for that of `x`."""
    options: dict = dataclasses.field(default_factory=dict)
    dtype: str = "bfloat16"
    in_float32: tuple = ("weight", "bias")

    def __str__(self):
        words = [self.kind, self.shape, self.dtype, *self.operands, *self.options.values()]
        return ",".join(map(str, words)).replace(" ", "")

    def inputs(self, seed=0):
        shapes = {"x": None, **self.operands}
        return {
            name: normal(
                [seed, i],
                self.shape if shape is None else shape,
                "float32" if name in self.in_float32 else self.dtype,
            )
            for i, (name, shape) in enumerate(shapes.items())
        }

    def ours(self, inputs, implementation="triton", **options):
        function = getattr(ops, f"{self.kind}_norm_forward_jax")
        result = function(**inputs, **self.options, **options, implementation=implementation)
        return (result.out, result.sum) if "pre_add" in inputs else result

    def reference(self, inputs):
        with jax.numpy_rank_promotion("allow"):
            return self._reference(inputs, **self.options)

    def _reference(self, inputs, axes=None, num_groups=32, epsilon=1e-6, **options):
        x = inputs["x"] + inputs.get("pre_add", 0)
        if "pre_add" in inputs and "pre_add" not in self.in_float32:
            info = jnp.finfo(self.dtype)
            x += jax.lax.stop_gradient(jax.lax.reduce_precision(x, info.nexp, info.nmant) - x)
        space = tuple(range(1, x.ndim - 1))
        usual = {"batch": (0, *space), "instance": space, "group": space}.get(self.kind, -1)
        axes, y = tuple(np.atleast_1d(usual if axes is None else axes).astype(int)), x
        if self.kind == "group":
            y, axes = x.reshape(*x.shape[:-1], num_groups, -1), (*axes, -1)
        if self.kind != "rms":
            y -= y.mean(axes, keepdims=True)
        y = (y / jnp.sqrt((y * y).mean(axes, keepdims=True) + epsilon)).reshape(x.shape)
        if "weight" in inputs:
            y *= inputs["weight"] + options.get("zero_centered_weight", 0)
        y += inputs.get("bias", 0)
        if "gate" in inputs:
            y *= activate(options.get("gate_activation", "silu"), inputs["gate"])
        out = activate(options.get("activation"), y + inputs.get("skip", 0))
        return (out, x) if "pre_add" in inputs else out


def random_case(seed):
    rng = np.random.default_rng(seed)
    kind = ("layer", "rms", "batch", "instance", "group")[seed % 5]
    rank = rng.integers(3, 6) if kind == "instance" else rng.integers(2, 5)
    shape = [*rng.choice([1, 3, 4, 11], rank - 1), rng.choice([6, 24, 64, 130, 300])]
    if kind in ("batch", "instance"):  # With fewer elements, the gradient is only noise.
        shape[rank - 2] = 23
    shape, options = tuple(map(int, shape)), {}
    if kind == "group":
        options["num_groups"] = int(rng.choice([1, 2]))
    operands = {name: None for name in ("pre_add", "gate", "skip") if rng.random() < 0.35}
    for name in ("weight", "bias"):
        varying = tuple(size if rng.random() < 0.5 else 1 for size in shape)
        if (which := rng.integers(4)) < 3:
            operands[name] = varying if which == 0 else shape[-1:]
    if rng.random() < 0.5:
        options["activation"] = str(rng.choice(["relu", "silu", "gelu"]))
    if rng.random() < 0.3:
        options["zero_centered_weight"] = True
    dtype = str(rng.choice(["bfloat16", "float16", "float32"]))
    in_float32 = tuple(name for name in operands if rng.random() < 0.4)
    return Case(kind, shape, operands, options | {"epsilon": 1e-3}, dtype, in_float32)
