"""Attention problems, and a naive oracle that shares no code with the package."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from cudnn_jax import ops
from tests.support import machine
from tests.support.compare import assert_as_good_as, normal
from tests.support.score_mods import BEYOND_CUDNN, SCORE_MODS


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
    bottom_right: bool = False
    segments: tuple[tuple[tuple[int, int], ...], ...] | None = None
    """For each row, runs of (id, length). The rest is padding."""
    key_segments: tuple[tuple[tuple[int, int], ...], ...] | None = None
    max_segments: int | None = None
    softcap: float | None = None
    alibi: str | None = None
    sinks: str | None = None
    score_mod: str | None = None
    dropout: float = 0.0
    max_logit: bool = False
    positions: str | None = None
    """Stored ones: "wrapped" as in a ring buffer, "permuted", or "keys" for the keys alone."""

    def __str__(self):
        changed = {k: v for k, v in vars(self).items() if v != getattr(Case, k)}
        return ",".join(f"{k}={v!s:.40}" for k, v in changed.items()).replace(" ", "") or "plain"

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
        if self.sinks is not None:
            inputs["sinks"] = 3 + normal(7, self.logits_shape(self.sinks)[:2], "float32")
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
        if self.segments is not None:
            options["query_segment_ids"] = ids_of(self.segments, self.queries)
            options["key_segment_ids"] = ids_of(self.key_segments or self.segments, self.keys)
        if self.alibi is not None:
            slopes = np.random.default_rng(8).random(self.logits_shape(self.alibi)[:2], np.float32)
            options["alibi_slopes"] = slopes / 8
        if self.dropout:
            options |= {"dropout_rate": self.dropout, "dropout_key": np.array([0, 9], np.uint32)}
        if self.positions is not None:
            options |= self._stored_positions()
        static = {
            "causal_alignment": "bottom_right" if self.bottom_right else None,
            "max_segments": self.max_segments,
            "softcap": self.softcap,
            "score_mod": self.score_mod and (SCORE_MODS | BEYOND_CUDNN)[self.score_mod],
            "return_max_logit": self.max_logit,
        }
        return options | {name: x for name, x in static.items() if x}

    def _stored_positions(self):
        rng = np.random.default_rng(9)
        if self.positions == "wrapped":  # The last row's cache is not full yet.
            ends = np.linspace(5 * self.keys + 77, self.keys // 2, self.batch, dtype=int)[:, None]
            keys = ends - 1 - (ends - 1 - np.arange(self.keys)) % self.keys
            queries = ends - self.queries + np.arange(self.queries)
        else:
            queries, keys = (
                rng.permuted(np.tile(np.arange(size), (self.batch, 1)), axis=1)
                for size in (self.queries, self.keys)
            )
        stored = {"key_positions": keys} | (
            {"query_positions": queries} if self.positions != "keys" else {}
        )
        return {name: x.astype(np.int32) for name, x in stored.items()}

    def with_nan_padding(self, inputs):
        queries, keys = token_ids(self.logits_shape(), self.options())
        sides = {"query": queries, "key": keys, "value": keys}
        return inputs | {name: nan_at(ids == -1, inputs[name]) for name, ids in sides.items()}


def ids_of(rows, length):
    expanded = [[i for i, count in row for _ in range(count)] + [-1] * length for row in rows]
    return np.array([row[:length] for row in expanded], np.int32)


def nan_at(tokens, x):
    x = np.array(x)
    x[tokens] = np.nan
    return jnp.asarray(x)


def nan_past(lengths, x):
    return nan_at(np.arange(x.shape[1]) >= np.array(lengths)[:, None], x)


def token_ids(shape, options):
    """The segment of each query and of each key. Padding is -1."""
    batch, _, queries, keys = shape
    for size, side, lengths in (
        (queries, "query", "query_seq_lengths"),
        (keys, "key", "key_value_seq_lengths"),
    ):
        ids = np.array(options.get(f"{side}_segment_ids", np.zeros((batch, size), int)))
        ids[options.get(f"{side}_positions", 0 * ids) < 0] = -1
        ids[np.arange(size) >= options.get(lengths, np.full(batch, size))[:, None]] = -1
        yield ids


def positions(shape, options):
    query_ids, key_ids = token_ids(shape, options)
    rows, columns = np.zeros_like(query_ids, np.int32), np.zeros_like(key_ids, np.int32)
    for b, ids in enumerate(query_ids):
        for segment in set(ids) - {-1}:
            queries, keys = np.flatnonzero(ids == segment), np.flatnonzero(key_ids[b] == segment)
            first = len(keys) - len(queries) if "causal_alignment" in options else 0
            rows[b, queries], columns[b, keys] = first + np.arange(len(queries)), range(len(keys))
    rows, columns = options.get("query_positions", rows), options.get("key_positions", columns)
    return rows[:, None, :, None], columns[:, None, None, :]


def visible(shape, options):
    (query_ids, key_ids), (row, column) = token_ids(shape, options), positions(shape, options)
    seen = np.ones(shape, bool) & options.get("mask", True)
    seen &= ((query_ids[:, :, None] == key_ids[:, None]) & (key_ids != -1)[:, None])[:, None]
    if options.get("is_causal"):
        seen &= column <= row
    if (window := options.get("local_window_size")) is not None:
        seen &= (row - window[0] <= column) & (column <= row + window[1])
    if "score_mod" in options:
        with jax.default_device(jax.devices("cpu")[0]):
            seen &= np.array(_modified(jnp.zeros(shape), row, column, options) > -1e8)
    return seen


def _modified(scores, row, column, options):
    if "softcap" in options:
        scores = options["softcap"] * jnp.tanh(scores / options["softcap"])
    if "score_mod" in options:
        batch, head, _, _ = jnp.indices(scores.shape, sparse=True)
        modified = options["score_mod"](scores, batch, head, jnp.array(row), jnp.array(column))
        scores = jnp.broadcast_to(modified, scores.shape)
    if "alibi_slopes" in options:
        scores -= options["alibi_slopes"][:, :, None, None] * abs(row - column).astype("float32")
    return scores


def naive(inputs, seen, scale, options=None, factors=1):
    """Every step in the dtype of the query. The lse of a query that sees nothing is 0."""
    q, options = inputs["query"], options or {}
    k, v = (jnp.repeat(inputs[n], q.shape[2] // inputs[n].shape[2], 2) for n in ("key", "value"))
    logits = jnp.einsum("btnh,bsnh->bnts", q, k, precision="highest") * scale
    points = positions(logits.shape, options)
    logits = _modified(logits.astype("float32"), *points, options).astype(q.dtype)
    logits += inputs.get("bias", jnp.zeros((), q.dtype)).astype(q.dtype)
    logits = jnp.where(seen, logits, -jnp.inf)
    largest = jax.lax.stop_gradient(logits.max((0, 2, 3)))
    if "sinks" in inputs:
        is_real = (next(token_ids(logits.shape, options)) != -1)[:, None, :, None]
        sinks = jnp.where(is_real, inputs["sinks"][:, :, None, None].astype(q.dtype), -jnp.inf)
        logits = jnp.concatenate([logits, jnp.broadcast_to(sinks, (*logits.shape[:3], 1))], -1)
    sees_any = (logits != -jnp.inf).any(-1, keepdims=True)
    logits = jnp.where(sees_any, logits, 0)
    weights = jnp.where(sees_any, jax.nn.softmax(logits), 0)[..., : k.shape[1]]
    weights *= jnp.asarray(factors, q.dtype)
    lse = jnp.where(sees_any[..., 0], jax.nn.logsumexp(logits, -1), 0).swapaxes(1, 2)
    return jnp.einsum("bnts,bsnh->btnh", weights, v, precision="highest"), lse, largest


def with_gradients(attend, inputs, cotangents):
    (out, lse, largest), pull_back = jax.vjp(attend, inputs)
    d_out, d_lse = cotangents
    (gradients,) = pull_back((d_out.astype(out.dtype), d_lse.astype(lse.dtype), 0 * largest))
    return {"out": out, "lse": lse, "max_logit": largest, **gradients}


def public(inputs, options, **others):
    """Calls the op that takes these options."""
    function = ops.sdpa_forward_jax
    if "intervals" in options:
        function = ops.flex_attention_forward_jax
    if "block_indices" in options:
        function = ops.block_sparse_attention_forward_jax
    return function(**inputs, **options | others)


def ours(inputs, options, cotangents, through_lse, implementation):
    def attend(inputs):
        out, lse = public(inputs, options, implementation=implementation, return_residual=True)
        others = {"lse": lse}
        if options.get("return_max_logit"):
            out, others["max_logit"] = out.out, out.max_logit
        return (out, lse) if through_lse else out, others

    results, pull_back, others = jax.vjp(attend, inputs, has_aux=True)
    (gradients,) = pull_back(cotangents if through_lse else cotangents[0])
    return {"out": results[0] if through_lse else results, **others, **gradients}


def dropout_mask(attend, inputs):
    """Which weights `attend(inputs)` keeps, read off with values that are rows of the identity."""
    batch, keys, key_heads, width = inputs["value"].shape
    columns = []
    for start in range(0, keys, width):
        rows = np.broadcast_to(
            np.eye(keys, width, -start)[:, None], (batch, keys, key_heads, width)
        )
        probe = {
            "query": jnp.zeros_like(inputs["query"]),
            "value": rows.astype(inputs["value"].dtype),
        }
        columns.append(np.asarray(attend(inputs | probe)) != 0)
    return np.concatenate(columns, -1)[..., :keys].swapaxes(1, 2)


def cotangents_for(inputs, through_lse=False):
    rows, dtype = inputs["query"].shape[:3], inputs["query"].dtype
    d_out = normal(5, (*rows, inputs["value"].shape[3]), dtype)
    return d_out, normal(6, rows, jnp.float32) * through_lse


def expected_results(inputs, options, cotangents, seen=None, factors=1):
    batch, queries, heads, head_dim = inputs["query"].shape
    if seen is None:
        seen = visible((batch, heads, queries, inputs["key"].shape[1]), options)
    scale = options.get("scale") or head_dim**-0.5

    @jax.jit
    def oracle(inputs, seen, cotangents, factors):
        attend = functools.partial(naive, seen=seen, scale=scale, options=options, factors=factors)
        exact = jax.tree.map(lambda x: x.astype(jnp.float32), inputs)
        return with_gradients(attend, inputs, cotangents), with_gradients(attend, exact, cotangents)

    return seen, *oracle(
        *jax.device_put((inputs, seen, cotangents, factors), jax.devices("cpu")[0])
    )


def _run_in_dirty_memory(function, inputs, options, *others):
    """`function(inputs, options, *others)`, with the options that are arrays traced."""
    arrays = {
        name: x for name, x in options.items() if isinstance(x, np.ndarray | ops.KeyIntervals)
    }
    run = jax.jit(lambda inputs, arrays, *others: function(inputs, options | arrays, *others))
    compiled = run.lower(inputs, arrays, *others).compile()
    machine.fill_free_memory_with_nan()
    return jax.device_get(compiled(inputs, arrays, *others))


def assert_output_matches(inputs, options, *, oracle_inputs, implementation="cudnn"):
    options = options | {"return_max_logit": False}

    def attend(inputs, options):
        return public(inputs, options, implementation=implementation)

    seen, plain, exact = expected_results(oracle_inputs, options, cotangents_for(inputs))
    out = _run_in_dirty_memory(attend, inputs, options)
    assert not out[~seen.any(-1).swapaxes(1, 2)].any()
    assert_as_good_as(out, plain["out"], exact["out"], "out")


def assert_matches(
    inputs, options, *, through_lse=False, implementation="cudnn", seen=None, oracle_inputs=None
):
    """Output, log-sum-exp and all gradients are finite, and agree with float32."""
    cotangents = cotangents_for(inputs, through_lse)
    run = functools.partial(ours, through_lse=through_lse, implementation=implementation)
    factors = 1
    if rate := options.get("dropout_rate"):
        plain_options = options | {"return_max_logit": False, "implementation": implementation}
        attend = jax.jit(lambda inputs: public(inputs, plain_options))
        factors = dropout_mask(attend, inputs) / np.float32(1 - rate)
    seen, plain, exact = expected_results(
        oracle_inputs or inputs, options, cotangents, seen, factors
    )
    actual = _run_in_dirty_memory(run, inputs, options, cotangents)

    blind = ~seen.any(-1).swapaxes(1, 2)
    assert actual["lse"].dtype == jnp.float32
    assert not actual["out"][blind].any() and not actual["query"][blind].any()
    if "sinks" in inputs:
        blind &= (next(token_ids(seen.shape, options)) == -1)[:, :, None]
    assert (actual["lse"][blind] == -np.inf).all()
    actual["lse"] = np.where(blind, 0, actual["lse"])
    if "max_logit" in actual:
        largest, expected = actual.pop("max_logit"), exact["max_logit"]
        np.testing.assert_allclose(largest, expected, rtol=2e-3, atol=2e-3)
    for name in exact.keys() - {"max_logit"}:
        assert name == "lse" or actual[name].dtype == plain[name].dtype
        term_size = (
            (seen.shape[0] * seen.shape[2]) ** 0.5 if name == "sinks" else 1
        )  # Sums of rows.
        rounded = plain[name].astype(plain["out"].dtype) if name == "sinks" else plain[name]
        assert_as_good_as(actual[name], rounded, exact[name], name, term_size)
    return actual
