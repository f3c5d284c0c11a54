"""Calls of the delta rule, and its recurrence a token at a time."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from cudnn_jax import ops
from tests.support import machine, own_kernels
from tests.support.compare import normal

NAMES = KIMI, GATED = "kimi_delta_attention", "gated_delta_net"
TOKENS = "query", "key", "value", "gate", "beta"
AS_IN_MODELS = {
    "normalize_query_key": True,
    "gate_activation": "softplus",
    "beta_activation": "sigmoid",
}


@dataclasses.dataclass(frozen=True)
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

    def expected(self, inputs):
        tokens, ids = self.activated(inputs), self.ids
        initial = inputs.get("initial_state", jnp.zeros(self.state_shape))
        if ids is None:
            out, final = jax.vmap(recurrence)(initial, tokens)
            return (out, final) if self.returns_state else out
        out, final = jnp.zeros(tokens[2].shape), initial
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


def assert_close(actual, exact, dtype, roundings=4):
    """A chunk rounds the state, the keys, its matrices and what it writes, each once, to `dtype`.

    TF32 has float16's digits, and drops the rest where that rounds.
    """
    assert jax.tree.structure(actual) == jax.tree.structure(exact)
    unit = {"bfloat16": 2**-8, "float16": 2**-11, "float32": 2**-9, "exact": 2**-19}[dtype]
    for (path, a), e in zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(exact), strict=True):
        where, own = jax.tree_util.keystr(path), float(jnp.finfo(a.dtype).eps) / 2
        a, e = np.asarray(a, np.float64), np.asarray(e, np.float64)
        assert a.shape == e.shape, where
        # A sum over all tokens of a few terms with either sign can be far smaller than they are.
        luck = 8 if "a_log" in where or e.size < 32 else 1
        for norm in (np.linalg.norm, lambda x: np.abs(x).max(initial=0) / 2):
            allowed = luck * (roundings * unit + own) * norm(e) * (1 if norm is np.linalg.norm else 2)
            assert norm(a - e) <= allowed + 1e-6, f"{where}: {norm(a - e):.3g} > {allowed:.3g}"


def assert_matches(case, inputs=None, implementation="triton", roundings=4):
    """Values and gradients, against the recurrence on the same numbers in float32."""
    inputs = case.inputs() if inputs is None else inputs
    machine.fill_free_memory_with_nan()
    others = {"precision": "highest"} if implementation == "xla" else {}
    actual = own_kernels.with_gradients(lambda x: case(x, implementation, **others), inputs)
    assert jax.tree.map(jnp.result_type, actual[1]) == jax.tree.map(jnp.result_type, inputs)
    with jax.default_device(jax.devices("cpu")[0]):
        wide = {name: np.asarray(x, np.float32) for name, x in inputs.items()}
        exact = own_kernels.with_gradients(case.expected, wide)
    assert_close(actual, exact, "exact" if implementation == "xla" else case.dtype, roundings)
