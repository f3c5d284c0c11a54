"""Attention's numbers, from cuDNN on a GPU and from emulation elsewhere."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cudnn_jax
from cudnn_jax import ops
from cudnn_jax.ops._sdpa.cudnn import parts
from tests.support import machine
from tests.support.attention import (
    Case,
    assert_matches,
    assert_output_matches,
    cotangents_for,
    naive,
    nan_past,
    ours,
)
from tests.support.attention_cases import (
    CASES,
    INFERENCE,
    OPTION_CASES,
    OPTION_SWEEP,
    PACKED,
    SWEEP,
)
from tests.support.compare import assert_same, normal, rms, wide

pytestmark = pytest.mark.usefixtures("kernels")

attend = functools.partial(ops.sdpa_forward_jax, implementation="cudnn")
both = pytest.mark.parametrize("implementation", ["cudnn", "xla"])


@pytest.mark.parametrize(
    "case",
    machine.sampled(CASES + OPTION_CASES, 12) + machine.sampled(SWEEP + OPTION_SWEEP, 52),
    ids=str,
)
def test_matches_float32(case):
    inputs, options = case.inputs(), case.options()
    with cudnn_jax.config(reproducible=case.reproducible):
        spoilt = case.with_nan_padding(inputs)
        assert_matches(spoilt, options, through_lse=case.through_lse, oracle_inputs=inputs)


@pytest.mark.parametrize("case", machine.sampled(INFERENCE, 18), ids=str)
def test_forward_alone_matches_float32(case):
    """With no log-sum-exp to write, and with a single query, cuDNN picks other kernels."""
    inputs, options = case.inputs(), case.options()
    assert_output_matches(case.with_nan_padding(inputs), options, oracle_inputs=inputs)


@both
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_mask_with_an_empty_row(dtype, implementation):
    mask = np.ones((1, 1, 256, 256), bool)
    mask[..., 5, :] = mask[..., 7, :200] = False
    inputs = Case(queries=256, keys=256, dtype=dtype).inputs()
    assert_matches(inputs, {"mask": mask}, implementation=implementation)


@both
@pytest.mark.parametrize(
    ("dtype", "bias_dtype", "lowest"),
    [
        ("bfloat16", "bfloat16", -np.inf),
        ("bfloat16", "bfloat16", jnp.finfo("bfloat16").min),
        ("bfloat16", "bfloat16", -1e9),
        ("float16", "float16", jnp.finfo("float16").min),
        ("float16", "float32", jnp.finfo("float32").min),
        ("float16", "float32", -1e30),
    ],
)
def test_bias_that_stands_for_a_mask(dtype, bias_dtype, lowest, implementation):
    case = Case(queries=256, keys=256, dtype=dtype, bias="nts", bias_dtype=bias_dtype)
    inputs, seen = case.inputs(), np.ones(case.logits_shape(), bool)
    seen[..., 5, :] = seen[..., 7, :200] = seen[..., 9, 3:] = False
    hidden = inputs | {"bias": jnp.where(seen[:1], inputs["bias"], jnp.array(lowest, bias_dtype))}
    assert_matches(hidden, {}, seen=seen, oracle_inputs=inputs, implementation=implementation)


def test_float32_bias_is_not_rounded():
    inputs = Case(bias="nts", bias_dtype="float32").inputs()
    shifted = inputs | {"bias": inputs["bias"] + 1000}  # In bfloat16 only the 1000 would be left.
    cotangents = cotangents_for(inputs)
    results = [ours(x, {}, cotangents, False, "cudnn") | {"lse": None} for x in (shifted, inputs)]
    assert_same(*results)


@pytest.mark.parametrize("mask", [None, "bs"])
@pytest.mark.parametrize(
    ("queries", "keys"),
    machine.sampled(
        [(n, n) for n in (64, 192, 384, 704, 1000, 1280)] + [(1, 128), (128, 192), (192, 128)], 6
    ),
)
def test_logits_near_minus_100(queries, keys, mask):
    case = Case(batch=1, heads=2, queries=queries, keys=keys, mask=mask)
    inputs = case.inputs()
    size = (100 / 8) ** 0.5
    inputs["query"] = inputs["query"] / 8 - size
    inputs["key"] = inputs["key"] / 8 + size
    assert -110 < assert_matches(inputs, case.options())["lse"].mean() < -85


def test_large_logits():
    inputs = Case(is_causal=True).inputs()
    assert_matches(inputs | {"query": inputs["query"] * 32}, {"is_causal": True})


@both
def test_nan_in_padding_does_not_spread(implementation):
    case = Case(batch=3, query_lengths=(128, 64, 9), key_lengths=(100, 0, 17), through_lse=True)
    inputs, options = case.inputs(), case.options()

    spoilt = case.with_nan_padding(inputs)
    clean = assert_matches(spoilt, options, oracle_inputs=inputs, implementation=implementation)

    d_out, d_lse = (nan_past(case.query_lengths, x) for x in cotangents_for(inputs))
    results = ours(spoilt, options, (d_out, d_lse), True, implementation)
    assert_same(results | {"lse": None}, clean | {"lse": None})


@both
@pytest.mark.parametrize("options", [{}, {"mask": np.arange(128) > 3}], ids=["plain", "masked"])
def test_nan_in_a_query_is_not_hidden(options, implementation):
    inputs = Case().inputs()
    inputs["query"] = inputs["query"].at[0, 3, 1, 0].set(jnp.nan)
    out = ops.sdpa_forward_jax(**inputs, **options, implementation=implementation)
    assert np.argwhere(np.isnan(wide(out)).any(-1)).tolist() == [[0, 3, 1]]


def test_window_ignores_later_values():
    q, k, v = Case(queries=256, keys=256).inputs().values()
    before = attend(q, k, v, local_window_size=(31, 0))
    after = attend(q, k, v.at[:, 200:].add(1), local_window_size=(31, 0))
    np.testing.assert_array_equal(wide(before[:, :200]), wide(after[:, :200]))
    assert (before[:, 200:] != after[:, 200:]).any((0, 2, 3)).all()


def test_key_mask_makes_no_dense_buffer():
    case = Case(batch=4, queries=32, keys=32, head_dim=16, mask="bs")
    inputs = case.inputs()
    run = functools.partial(ours, options=case.options(), through_lse=False, implementation="cudnn")
    choices = cudnn_jax.explain(lambda x: run(x, cotangents=cotangents_for(inputs)), inputs)
    biases = [t.shape for c in choices for t in c.steps[0].operands if t.name == "bias"]
    assert biases == [(4, 1, 1, 32)] * 2
    if machine.HAS_GPU:
        compiled = (
            jax.jit(lambda x: run(x, cotangents=cotangents_for(inputs))).lower(inputs).compile()
        )
        assert "[4,4,32,32]" not in compiled.as_text()


def test_halves_merged_by_lse_equal_one_call():
    inputs = Case(keys=256).inputs()

    def merged(query, key, value):
        halves = zip(jnp.split(key, 2, 1), jnp.split(value, 2, 1), strict=True)
        outs, lses = zip(*(attend(query, *kv, return_residual=True) for kv in halves), strict=True)
        shares = jax.nn.softmax(jnp.stack(lses), axis=0)[..., None]
        return (shares * jnp.stack(outs)).sum(0).astype(query.dtype)

    def run(function):
        out, pull_back = jax.vjp(function, *inputs.values())
        return out, pull_back(cotangents_for(inputs)[0])

    assert_same(run(merged), run(attend))


@both
def test_backward_takes_the_lse_of_more_keys(implementation):
    """As in ring attention. The second half is hidden from the first 64 queries."""
    q, k, v = Case(keys=256).inputs().values()
    mask = (np.arange(256) < 128) | (np.arange(128) >= 64)[:, None]
    d_out = normal(7, q.shape)
    out, lse = attend(q, k, v, mask=mask, return_residual=True)
    backward = functools.partial(
        ops.sdpa_backward_jax, d_out, out, lse, q, implementation=implementation
    )
    whole = backward(k, v, mask=mask)
    first, second = (
        backward(k[:, half], v[:, half], mask=mask[:, half]) for half in (np.s_[:128], np.s_[128:])
    )
    assert_same(first.query + second.query, whole.query)
    assert_same(jnp.concatenate([first.key, second.key], 1), whole.key)
    assert_same(jnp.concatenate([first.value, second.value], 1), whole.value)


@pytest.mark.parametrize("with_bias", machine.sampled([True, False], 2))
def test_folded_batch_beyond_cudas_grid(with_bias):
    q, k, v = (normal(seed, (300, 256, 8, 1, 16)) for seed in range(3))
    bias = normal(3, (8, 8)) if with_bias else None

    def run(implementation):
        function = functools.partial(ops.sdpa_forward_jax, implementation=implementation)
        out, pull_back = jax.vjp(jax.vmap(function, (0, 0, 0, None)), q, k, v, bias)
        return out, pull_back(v)

    assert_same(run("cudnn"), run("xla"))


@pytest.mark.parametrize(
    "case",
    [
        Case(batch=3, queries=5, keys=6, heads=6, key_heads=3, bias="nts", key_lengths=(6, 0, 2)),
        Case(batch=1, queries=5, keys=6, heads=5, key_heads=1, bias="ts", through_lse=True),
    ],
    ids=str,
)
def test_backward_beyond_its_limits_runs_in_parts(case, monkeypatch):
    """test_large.py has the real limits. Here a launch holds one head."""
    monkeypatch.setattr(parts, "INDEX_LIMIT", 2 * 128 * 64)
    inputs, options = case.inputs(), case.options()
    assert_matches(inputs, options, through_lse=case.through_lse)
    run = functools.partial(ours, inputs, options, cotangents_for(inputs), False, "cudnn")
    _, backward = cudnn_jax.explain(lambda: run())
    assert [step.operands[0].shape for step in backward.steps] == [(1, 5, 1, 64)] * (
        case.batch * case.heads
    )


@pytest.mark.parametrize("case", [Case(batch=0), Case(queries=0), Case(keys=0, bias="ts")], ids=str)
def test_empty_arrays(case):
    inputs = case.inputs()
    results = ours(inputs, {}, cotangents_for(inputs), False, "cudnn")
    assert (results.pop("lse") == -np.inf).all()
    for name, x in results.items():
        assert x.shape == inputs.get(name, inputs["query"]).shape
        assert not x.any()


@pytest.mark.parametrize(
    "case",
    [
        Case(dtype="float32"),
        Case(dtype="float32", queries=77, keys=300, head_dim=20, is_causal=True),
    ],
    ids=str,
)
def test_float32_is_not_computed_in_16_bits(case):
    inputs = case.inputs()
    inputs["value"] *= 1e6  # Beyond float16, while the tolerance below is beyond bfloat16.
    seen = np.tri(case.queries, case.keys, dtype=bool) | (not case.is_causal)
    exact, *_ = naive(inputs, seen[None, None], case.head_dim**-0.5)

    def error(out):
        return rms(wide(out) - wide(exact)) / rms(wide(exact))

    assert error(attend(**inputs, **case.options())) < 2**-10
    with jax.default_matmul_precision("highest"):
        with pytest.raises(cudnn_jax.UnsupportedError, match="precision=HIGHEST"):
            attend(**inputs, **case.options())
        assert error(ops.sdpa_forward_jax(**inputs, **case.options())) < 2**-20


@pytest.mark.parametrize(
    "case",
    [Case(dtype="float32", mask="bts", key_lengths=(0, 90)), Case(head_dim=512, is_causal=True)],
    ids=str,
)
def test_forward_on_cudnn_with_backward_on_triton(case):
    inputs, options = case.inputs(), case.options()
    run = functools.partial(ours, inputs, options, cotangents_for(inputs), False)
    choices = cudnn_jax.explain(lambda: run(None))
    assert [choice.implementation for choice in choices] == ["cudnn", "triton"]
    assert_same(run(None) | {"lse": None}, run("xla") | {"lse": None})


@pytest.mark.parametrize(
    "case",
    [
        Case(dtype="float32", segments=PACKED, queries=256, keys=256, is_causal=True, sinks="n"),
        Case(dtype="float32", key_lengths=(0, 90), softcap=2.0, alibi="bn", max_logit=True),
        Case(
            dtype="float32",
            queries=40,
            key_lengths=(9, 90),
            is_causal=True,
            bottom_right=True,
            score_mod="decay",
        ),
    ],
    ids=str,
)
def test_options_in_float32(case):
    inputs, options = case.with_nan_padding(case.inputs()), case.options()
    actual, expected = (
        jax.jit(functools.partial(attend, **options, implementation=name))(**inputs)
        for name in ("cudnn", "xla")
    )
    assert_same(actual, expected, 2**-9)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "head_dim", "value_dim"),
    [
        *(("float32", size, size) for size in (8, 40, 72, 104, 128)),
        ("float32", 128, 32),
        ("float32", 32, 128),
        *(("bfloat16", size, size) for size in (264, 384, 512)),
    ],
)
def test_long_rows_on_the_kernels_that_have_only_a_forward_pass(dtype, head_dim, value_dim):
    case = Case(queries=1024, keys=1024, dtype=dtype, head_dim=head_dim, value_dim=value_dim)
    inputs = case.inputs()
    widened = {name: x.astype("float32") for name, x in inputs.items()}
    with jax.default_matmul_precision("highest"):
        exact = jax.jit(functools.partial(attend, implementation="xla"))(**widened)
    assert_same(attend(**inputs), exact, 2**-9 if dtype == "float32" else 2**-7)


def test_decoding_from_a_cache_copies_nothing_and_builds_one_plan():
    q, k, v = Case(queries=50, keys=64, key_heads=2).inputs().values()

    @jax.jit
    def step(i, k, v):
        last = {"is_causal": True, "causal_alignment": "bottom_right"}
        return attend(q[:, i, None], k, v, key_value_seq_lengths=jnp.full(2, i + 1), **last)

    before = cudnn_jax.cache_info().size
    outs = jnp.concatenate([step(i, k, v) for i in range(50)], 1)
    assert cudnn_jax.cache_info().size - before <= 1 and step._cache_size() == 1
    assert_same(outs, attend(q, k, v, is_causal=True, implementation="xla"))
    if machine.HAS_GPU:
        assert step.lower(0, k, v).compile().as_text().count("bf16[2,64,2,64]{3,2,1,0} fusion") == 0


def test_traced_scale_and_its_gradient():
    q, k, v = Case().inputs().values()
    d_out = normal(7, q.shape)

    @jax.jit
    def traced(scale):
        out, lse = attend(q, k, v, scale=scale, return_residual=True)
        return out, ops.sdpa_backward_jax(d_out, out, lse, q, k, v, scale=scale).query

    out, pull_back = jax.vjp(functools.partial(attend, scale=0.2), q, k, v)
    assert_same(traced(0.2), (out, pull_back(d_out)[0]))

    def exact(scale):
        inputs = {"query": q.astype("float32"), "key": k, "value": v}
        return naive(inputs, np.ones((1, 1, 1, 128), bool), scale)

    def d_scale(function):
        return jax.grad(lambda scale: jnp.square(function(scale)[0].astype("float32")).sum())(0.2)

    assert_same(d_scale(traced), d_scale(exact))


def test_nan_in_padding_does_not_reach_the_gradient_of_scale():
    case = Case(query_lengths=(128, 9), key_lengths=(100, 17))

    @jax.grad
    def d_scale(scale, inputs):
        out = attend(**inputs, **case.options() | {"scale": scale})
        return jnp.square(out.astype("float32")).sum()

    assert_same(d_scale(0.2, case.with_nan_padding(case.inputs())), d_scale(0.2, case.inputs()))


def test_lse_cotangent_beyond_float16():
    """As under loss scaling. The gradients themselves fit."""
    inputs = jax.tree.map(lambda x: x / 8, Case(dtype="float16").inputs())
    d_out, d_lse = cotangents_for(inputs, through_lse=True)
    cotangents = d_out, d_lse * 2.0**16
    exact, exact_cotangents = jax.tree.map(lambda x: x.astype("float32"), (inputs, cotangents))
    expected = ours(exact, {}, exact_cotangents, True, "xla")
    assert_same(ours(inputs, {}, cotangents, True, "cudnn"), expected)


def test_reproducible_backward_gives_equal_bits():
    inputs = Case(queries=1024 if machine.HAS_GPU else 128, keys=1024, key_heads=2).inputs()
    run = jax.jit(lambda x: ours(x, {"is_causal": True}, cotangents_for(inputs), False, "cudnn"))
    with cudnn_jax.config(reproducible=True):
        backward = cudnn_jax.explain(run, inputs)[1]
        runs = [jax.tree.map(lambda x: np.asarray(x).tobytes(), run(inputs)) for _ in range(20)]
    assert backward.steps[0].nodes[0].attributes["deterministic"]
    assert all(each == runs[0] for each in runs)
