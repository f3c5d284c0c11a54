"""Calls of the delta rule, and its recurrence a token at a time."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from cudnn_jax import ops
from tests.support import machine, own_kernels
from tests.support.compare import assert_as_good_as, assert_same, normal, rms

NAMES = KIMI, GATED = "kimi_delta_attention", "gated_delta_net"
TOKENS = "query", "key", "value", "gate", "beta"
PARAMETERS = "a_log", "dt_bias"
AS_IN_MODELS = {
    "normalize_query_key": True,
    "gate_activation": "softplus",
    "beta_activation": "sigmoid",
}


@dataclasses.dataclass(frozen=True, eq=False)
class Case:
    name: str
    length: int = 150
    batch: int = 1
    heads: tuple = (1, 1, 1)
    """Of the query, the key and the value."""
    widths: tuple = (32, 16)
    dtype: str = "bfloat16"
    options: dict = dataclasses.field(default_factory=dict)
    state: str | None = None
    """The initial state's dtype."""
    returns_state: bool = False
    runs: tuple | None = None
    """The id and the length of each. Later rows have them in another order."""
    segments: int = 3

    def __repr__(self):
        default = Case(self.name)
        changed = (f"{n}={x}" for n, x in vars(self).items() if x != getattr(default, n))
        return ",".join([self.name[:4], *changed]).replace(" ", "")

    @property
    def ids(self):
        if self.runs is None:
            return None
        rows = [np.roll(self.runs, row, 0).T for row in range(self.batch)]
        return np.stack([np.repeat(*row) for row in rows])

    @property
    def tokens(self):
        return self.batch, self.length if self.runs is None else self.ids.shape[1]

    @property
    def state_shape(self):
        segments = [self.segments] * (self.runs is not None)
        return self.batch, *segments, max(self.heads), *self.widths[::-1]

    def inputs(self, seed=0):
        rng, (channels, width) = np.random.default_rng(seed), self.widths
        sizes = zip(self.heads, (channels, channels, width), strict=True)
        query, key, value = (rng.standard_normal(self.tokens + size) for size in sizes)
        if not self.options.get("normalize_query_key"):
            key /= np.linalg.norm(key, axis=-1, keepdims=True)
        each = max(self.heads), *[channels] * (self.name == KIMI)
        # Some channels or tokens forget at once, and others hardly.
        gate = -np.exp(rng.normal(-4, 1.5, self.tokens + each) + rng.normal(0, 1, each))
        beta, extras = rng.uniform(0, 1, (*self.tokens, each[0])), {}
        if (activation := self.options.get("gate_activation")) == "log":
            gate = np.exp(gate)
        elif activation:
            gate = rng.normal(-4, 1.5, gate.shape)
            extras = {"a_log": rng.normal(0, 0.3, each[:1]), "dt_bias": rng.normal(0, 1, each)}
        if self.options.get("beta_activation"):
            beta = rng.standard_normal(beta.shape)
        narrow = {"query": query, "key": key, "value": value, "beta": beta}
        inputs = {n: jnp.asarray(x.astype(jnp.dtype(self.dtype))) for n, x in narrow.items()}
        inputs |= {n: jnp.asarray(np.float32(x)) for n, x in (extras | {"gate": gate}).items()}
        if self.state:
            inputs["initial_state"] = normal(seed + 50, self.state_shape, jnp.dtype(self.state))
        return inputs

    @property
    def keywords(self):
        packed = {"segment_ids": self.ids} if self.runs is not None else {}
        counted = {"num_segments": self.segments} if packed and self.returns_state else {}
        return self.options | packed | counted

    def function(self, suffix):
        return getattr(ops, f"{self.name}_{suffix}_jax")

    def __call__(self, inputs, implementation="triton", **others):
        options = {"return_final_state": self.returns_state, "implementation": implementation}
        out = self.function("forward")(**inputs, **self.keywords | options | others)
        return (out.out, out.final_state) if self.returns_state else out

    def activated(self, inputs):
        query, key, value, gate, beta = (inputs[name] for name in TOKENS)
        if self.options.get("normalize_query_key"):
            query, key = (x / jnp.sqrt((x * x).sum(-1, keepdims=True) + 1e-6) for x in (query, key))
        if activation := self.options.get("beta_activation"):
            beta = jax.nn.sigmoid(beta) * (1 if activation == "sigmoid" else 2)
        gate += inputs["dt_bias"][None, None] if "dt_bias" in inputs else 0
        gate = gate if self.name == KIMI else gate[..., None]
        rate = jnp.exp(inputs["a_log"])[None, None, :, None] if "a_log" in inputs else 1
        decay = {
            None: lambda: jnp.exp(gate),
            "softplus": lambda: jnp.exp(-rate * jax.nn.softplus(gate)),
            "sigmoid": lambda: jnp.exp(
                self.options.get("gate_lower_bound", -5) * jax.nn.sigmoid(rate * gate)
            ),
            "log": lambda: jnp.maximum(gate, 1e-10),
        }[self.options.get("gate_activation")]()
        query *= self.options.get("scale", self.widths[0] ** -0.5)
        vectors = (x.repeat(max(self.heads) // x.shape[2], 2) for x in (query, key, value))
        return *vectors, decay, beta

    def expected(self, inputs, dtype="float32"):
        tokens, ids = [x.astype(dtype) for x in self.activated(inputs)], self.ids
        initial = inputs.get("initial_state", jnp.zeros(self.state_shape)).astype(dtype)
        if ids is None:
            out, final = jax.vmap(recurrence)(initial, tokens)
            return (out, final) if self.returns_state else out
        out, final = jnp.zeros_like(tokens[2]), initial
        for row, own in enumerate(ids):
            starts = [0, *np.flatnonzero(np.diff(own)) + 1]
            for start, end in zip(starts, [*starts[1:], len(own)], strict=True):
                if (slot := own[start]) == -1:
                    continue
                has_state = 0 <= slot < self.segments
                state = initial[row, slot % self.segments] * (has_state and slot not in own[:start])
                part, state = recurrence(state, [x[row, start:end] for x in tokens])
                out = out.at[row, start:end].set(part)
                final = final.at[row, slot].set(state) if has_state else final
        return (out, final) if self.returns_state else out


def recurrence(state, tokens):
    def step(state, token):
        query, key, value, decay, beta = token
        state *= decay[:, None]
        error = value - (state * key[:, None]).sum(-1)
        state += (beta[:, None] * error)[..., None] * key[:, None]
        return state, (state * query[:, None]).sum(-1)

    return jax.lax.scan(step, state, tokens)[::-1]


def assert_matches(case, inputs=None, implementation="triton"):
    """Values and gradients, against the recurrence on the same numbers in float32 and in 16 bits.

    TF32 has the digits of float16.
    """
    inputs = case.inputs() if inputs is None else inputs
    machine.fill_free_memory_with_nan()
    actual = own_kernels.with_gradients(lambda x: case(x, implementation), inputs)
    assert jax.tree.map(jnp.result_type, actual[1]) == jax.tree.map(jnp.result_type, inputs)
    narrow = "float16" if case.dtype == "float32" else case.dtype
    with jax.default_device(jax.devices("cpu")[0]):
        wide = {name: np.asarray(x, np.float32) for name, x in inputs.items()}
        plain, exact = (
            own_kernels.with_gradients(functools.partial(case.expected, dtype=dtype), wide)
            for dtype in (narrow, "float32")
        )
    assert jax.tree.structure(actual) == jax.tree.structure(exact)
    leaves = jax.tree.leaves_with_path(actual), jax.tree.leaves(plain), jax.tree.leaves(exact)
    for (path, a), p, e in zip(*leaves, strict=True):
        # A parameter's gradient sums those of all the gates.
        is_sum = getattr(path[-1], "key", "") in PARAMETERS
        terms = 4 * np.linalg.norm(exact[1]["gate"]) if is_sum else rms(np.float64(e))
        p = np.asarray(p).astype(jnp.bfloat16 if a.dtype == jnp.bfloat16 else narrow)
        assert_as_good_as(a, p, e, jax.tree_util.keystr(path), terms)


def assert_agree(actual, expected, tolerance=2**-6):
    """Results of `with_gradients`. A parameter's is a sum that may nearly cancel."""
    terms = 4 * np.linalg.norm(expected[1]["gate"])
    shifts = {n: np.copysign(terms, x) for n, x in expected[1].items() if n in PARAMETERS}

    def shifted(out, gradients):
        return out, gradients | {n: gradients[n] + shift for n, shift in shifts.items()}

    assert_same(shifted(*actual), shifted(*expected), tolerance)
