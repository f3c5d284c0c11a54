"""Calls of the grouped products, and a loop over the groups that says what they should give."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np

from cudnn_jax import ops
from tests.support.compare import normal


def clamped_swiglu(gate, up):
    """The comparisons are written otherwise than the op's, and also pass a gradient at a bound."""
    gate = jnp.where(gate <= 7, gate, 7)
    up = jnp.where(jnp.abs(up) <= 7, up, 7 * jnp.sign(up))
    return (up + 1) * gate / (1 + jnp.exp(-1.702 * gate))


@dataclasses.dataclass(frozen=True)
class Case:
    sizes: tuple
    rows: int = 256
    depth: int = 128
    columns: int = 64
    activation: object = None
    """With one, it is the gated op."""
    terms: tuple = ()
    """Of "bias" and "router_weight"."""
    dtype: str = "bfloat16"
    offset: int | None = None
    experts: int | None = None

    def __str__(self):
        shown = {n: getattr(x, "__name__", x) for n, x in vars(self).items() if x not in (None, ())}
        return "-".join(map(str, shown.values())).replace(" ", "")[:90]

    @property
    def sides(self):
        gated = [("gate_weight", "gate_bias"), ("up_weight", "up_bias")]
        return gated if self.activation else [("b", "bias")]

    def inputs(self, seed=0):
        experts = self.experts or len(self.sizes)
        shapes = {"a": (self.rows, self.depth)}
        shapes |= {weight: (experts, self.depth, self.columns) for weight, _ in self.sides}
        if "bias" in self.terms:
            shapes |= {bias: (experts, self.columns) for _, bias in self.sides}
        if "router_weight" in self.terms:
            shapes["router_weight"] = (self.rows,)
        sizes = {weight: max(self.depth, 1) ** -0.5 for weight, _ in self.sides}
        return {
            name: (normal(10 * seed + i, shape, "float32") * sizes.get(name, 1)).astype(self.dtype)
            for i, (name, shape) in enumerate(shapes.items())
        }

    def function(self, direction="forward"):
        return getattr(ops, f"grouped_gemm{'_glu' * bool(self.activation)}_{direction}_jax")

    @property
    def options(self):
        options = {"group_sizes": np.array(self.sizes, np.int32)}
        if self.offset is not None:
            options["group_offset"] = np.array(self.offset, np.int32)
        return options | ({"activation": self.activation} if self.activation else {})

    def __call__(self, inputs, implementation="triton", **options):
        return self.function()(**inputs, **self.options | options, implementation=implementation)

    def backward(self, d_out, inputs, implementation):
        out, saved = self(inputs, implementation, return_residual=True)
        gradients = self.function("backward")(
            d_out, out, saved, **inputs, **self.options, implementation=implementation
        )
        return {name: getattr(gradients, name) for name in inputs}

    def expected(self, inputs):
        ends = [0, *itertools.accumulate(max(size, 0) for size in self.sizes)]
        out = jnp.zeros((self.rows, self.columns), jnp.float32)
        for group, (start, end) in enumerate(itertools.pairwise(ends)):
            expert = group - (self.offset or 0)
            rows = slice(min(start, self.rows), min(end, self.rows))
            if 0 <= expert < (self.experts or len(self.sizes)) and rows.start < rows.stop:
                out = out.at[rows].set(self._of_expert(inputs, expert, rows))
        return out

    def _of_expert(self, inputs, expert, rows):
        products = [
            jnp.matmul(inputs["a"][rows], inputs[weight][expert], precision="highest")
            + (inputs[bias][expert][None] if bias in inputs else 0)
            for weight, bias in self.sides
        ]
        if not self.activation:
            return products[0]
        if callable(self.activation):
            y = self.activation(*products)
        elif self.activation == "clamped_swiglu":
            y = clamped_swiglu(*products)
        else:
            y = getattr(jax.nn, self.activation)(products[0]) * products[1]
        return y * inputs["router_weight"][rows, None] if "router_weight" in inputs else y


def drawn(seed, largest=300):
    """Any sizes and options. Three in four have widths that Hopper's kernels take."""
    draw = np.random.default_rng(seed)
    unit = 8 if seed % 4 else 1
    depth, columns = (unit * int(draw.integers(1, largest // unit)) for _ in range(2))
    groups, rows = int(draw.integers(1, 7)), int(draw.integers(1, 3 * largest))
    shares = draw.dirichlet(np.full(groups, 0.5)) * draw.choice([0.7, 1, 1, 1.3])
    activation = [None, None, "silu", "gelu", "clamped_swiglu"][draw.integers(5)]
    terms = ("bias", "router_weight") if activation else ("bias",)
    experts = int(draw.integers(1, groups + 1))
    return Case(
        tuple((shares * rows).astype(int).tolist()),
        rows,
        depth,
        columns,
        activation,
        tuple(name for name in terms if draw.random() < 0.5),
        str(draw.choice(["bfloat16", "float16"])),
        *((int(draw.integers(groups - experts + 1)), experts) if seed % 3 == 0 else ()),
    )
