"""Attention problems, and a naive oracle that shares no code with the package."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from cudnn_jax import ops
from tests.support import machine
from tests.support.compare import assert_as_good_as, normal


@dataclasses.dataclass(frozen=True)
class Case:
    batch: int = 2
    queries: int = 128
    keys: int = 128
    heads: int = 4
    key_heads: int = 0
    head_dim: int = 64
    value_dim: int = 0
    dtype: str = "bfloat16"
    bias: str | None = None
    """Which of "bnts" it has in full, such as "nts" for [1, N, T, S]."""
    bias_dtype: str | None = None
    mask: str | None = None
    is_causal: bool = False
    window: tuple[int, int] | None = None
    query_lengths: tuple[int, ...] | None = None
    key_lengths: tuple[int, ...] | None = None
    scale: float | None = None
    through_lse: bool = False
    reproducible: bool = False

    def __str__(self):
        changed = {k: v for k, v in vars(self).items() if v != getattr(Case, k)}
        return ",".join(f"{k}={v}" for k, v in changed.items()).replace(" ", "") or "plain"

    def logits_shape(self, full="bnts"):
        sizes = (self.batch, self.heads, self.queries, self.keys)
        return tuple(size if dim in full else 1 for dim, size in zip("bnts", sizes, strict=True))

    def inputs(self):
        kv = (self.batch, self.keys, self.key_heads or self.heads)
        inputs = {
            "query": normal(0, (self.batch, self.queries, self.heads, self.head_dim), self.dtype),
            "key": normal(1, (*kv, self.head_dim), self.dtype),
            "value": normal(2, (*kv, self.value_dim or self.head_dim), self.dtype),
        }
        if self.bias is not None:
            inputs["bias"] = normal(3, self.logits_shape(self.bias), self.bias_dtype or self.dtype)
        return inputs

    def options(self):
        options = {"scale": self.scale, "is_causal": self.is_causal}
        options["local_window_size"] = self.window
        if self.mask is not None:
            options["mask"] = np.random.default_rng(4).random(self.logits_shape(self.mask)) < 0.7
        if self.query_lengths is not None:
            options["query_seq_lengths"] = np.array(self.query_lengths, np.int32)
        if self.key_lengths is not None:
            options["key_value_seq_lengths"] = np.array(self.key_lengths, np.int32)
        return options

    def with_nan_padding(self, inputs):
        lengths = {"query": self.query_lengths, "key": self.key_lengths, "value": self.key_lengths}
        return {name: nan_past(lengths.get(name), x) for name, x in inputs.items()}


def nan_past(lengths, x):
    if lengths is None:
        return x
    x = np.array(x)
    x[np.arange(x.shape[1]) >= np.array(lengths)[:, None]] = np.nan
    return jnp.asarray(x)


def visible(shape, options):
    batch, _, row, column = np.indices(shape, sparse=True)
    seen = np.ones(shape, bool) & options.get("mask", True)
    if options.get("is_causal"):
        seen &= column <= row
    if (window := options.get("local_window_size")) is not None:
        seen &= (row - window[0] <= column) & (column <= row + window[1])
    if "query_seq_lengths" in options:
        seen &= row < options["query_seq_lengths"][batch]
    if "key_value_seq_lengths" in options:
        seen &= column < options["key_value_seq_lengths"][batch]
    return seen


def naive(inputs, seen, scale):
    """Every step in the dtype of the query. The lse of a query that sees nothing is 0."""
    q = inputs["query"]
    k, v = (jnp.repeat(inputs[n], q.shape[2] // inputs[n].shape[2], 2) for n in ("key", "value"))
    logits = jnp.einsum("btnh,bsnh->bnts", q, k, precision="highest") * scale
    logits += inputs.get("bias", jnp.zeros((), q.dtype)).astype(q.dtype)
    sees_any = seen.any(-1, keepdims=True)
    logits = jnp.where(sees_any, jnp.where(seen, logits, -jnp.inf), 0)
    weights = jnp.where(sees_any, jax.nn.softmax(logits), 0)
    lse = jnp.where(sees_any[..., 0], jax.nn.logsumexp(logits, -1), 0)
    return jnp.einsum("bnts,bsnh->btnh", weights, v, precision="highest"), lse.swapaxes(1, 2)


def with_gradients(attend, inputs, cotangents):
    (out, lse), pull_back = jax.vjp(attend, inputs)
    d_out, d_lse = cotangents
    (gradients,) = pull_back((d_out.astype(out.dtype), d_lse.astype(lse.dtype)))
    return {"out": out, "lse": lse, **gradients}


@functools.partial(jax.jit, static_argnums=3)
def _oracle(inputs, seen, cotangents, scale):
    attend = functools.partial(naive, seen=seen, scale=scale)
    exact = jax.tree.map(lambda x: x.astype(jnp.float32), inputs)
    return with_gradients(attend, inputs, cotangents), with_gradients(attend, exact, cotangents)


def ours(inputs, options, cotangents, through_lse, implementation):
    def attend(inputs):
        out, lse = ops.sdpa_forward_jax(
            **inputs, **options, implementation=implementation, return_residual=True
        )
        return (out, lse) if through_lse else out, lse

    results, pull_back, lse = jax.vjp(attend, inputs, has_aux=True)
    (gradients,) = pull_back(cotangents if through_lse else cotangents[0])
    return {"out": results[0] if through_lse else results, "lse": lse, **gradients}


def cotangents_for(inputs, through_lse=False):
    rows, dtype = inputs["query"].shape[:3], inputs["query"].dtype
    d_out = normal(5, (*rows, inputs["value"].shape[3]), dtype)
    return d_out, normal(6, rows, jnp.float32) * through_lse


def _expected(inputs, options, cotangents, seen=None):
    batch, queries, heads, head_dim = inputs["query"].shape
    if seen is None:
        seen = visible((batch, heads, queries, inputs["key"].shape[1]), options)
    on_cpu = jax.device_put((inputs, seen, cotangents), jax.devices("cpu")[0])
    return seen, *_oracle(*on_cpu, options.get("scale") or head_dim**-0.5)


def _run_in_dirty_memory(function, inputs, options, *others):
    """`function(inputs, options, *others)`, with the options that are arrays traced."""
    arrays = {name: x for name, x in options.items() if isinstance(x, np.ndarray)}
    run = jax.jit(lambda inputs, arrays, *others: function(inputs, options | arrays, *others))
    compiled = run.lower(inputs, arrays, *others).compile()
    machine.fill_free_memory_with_nan()
    return jax.device_get(compiled(inputs, arrays, *others))


def assert_output_matches(inputs, options, *, oracle_inputs):
    def attend(inputs, options):
        return ops.sdpa_forward_jax(**inputs, **options, implementation="cudnn")

    seen, plain, exact = _expected(oracle_inputs, options, cotangents_for(inputs))
    out = _run_in_dirty_memory(attend, inputs, options)
    assert not out[~seen.any(-1).swapaxes(1, 2)].any()
    assert_as_good_as(out, plain["out"], exact["out"], "out")


def assert_matches(
    inputs, options, *, through_lse=False, implementation="cudnn", seen=None, oracle_inputs=None
):
    """Output, log-sum-exp and all gradients are finite, and agree with float32."""
    cotangents = cotangents_for(inputs, through_lse)
    seen, plain, exact = _expected(oracle_inputs or inputs, options, cotangents, seen)
    run = functools.partial(ours, through_lse=through_lse, implementation=implementation)
    actual = _run_in_dirty_memory(run, inputs, options, cotangents)

    blind = ~seen.any(-1).swapaxes(1, 2)
    assert actual["lse"].dtype == jnp.float32
    assert (actual["lse"][blind] == -np.inf).all()
    assert not actual["out"][blind].any() and not actual["query"][blind].any()
    actual["lse"] = np.where(blind, 0, actual["lse"])
    for name in exact:
        assert name == "lse" or actual[name].dtype == plain[name].dtype
        assert_as_good_as(actual[name], plain[name], exact[name], name)
    return actual
