"""Attention on our kernels: all that cuDNN takes, and what it refuses."""

import dataclasses
import functools
import subprocess
import tempfile
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cudnn_jax
from cudnn_jax import ops
from cudnn_jax._runtime.kernels import compiled
from cudnn_jax.ops._sdpa.triton import launches
from tests.support import machine, own_kernels
from tests.support.attention import Case, assert_matches, cotangents_for, ours
from tests.support.attention_cases import (
    CASES,
    OPTION_CASES,
    OPTION_SWEEP,
    SCATTERED,
    SWEEP,
    packed,
)
from tests.support.compare import assert_same, normal, rms, wide
from tests.support.score_mods import BEYOND_CUDNN, POINTS, TABLE, bucket

pytestmark = pytest.mark.usefixtures("kernels")

attend = functools.partial(ops.sdpa_forward_jax, implementation="triton")
long = functools.partial(Case, queries=300, keys=300, heads=2, head_dim=16)

OWN_CASES = [
    long(positions="wrapped", queries=5, is_causal=True, window=(200, 0), alibi="n", key_heads=1),
    packed(is_causal=True, bias="nts", score_mod="relative", alibi="n", heads=2, head_dim=16),
    long(bias="nts", mask="bs", batch=3),
    Case(head_dim=512, heads=1, queries=40, keys=70, is_causal=True),
    long(positions="permuted", is_causal=True, key_lengths=(300, 140)),
    long(positions="keys", window=(400, 20), score_mod="decay"),
    Case(segments=SCATTERED, positions="permuted", is_causal=True),
    long(scale=-0.3, is_causal=True, max_logit=True),
    long(window=(40, -5)),
    long(bias="s", key_heads=1),
    long(mask="ts", keys=289),
    long(bias="bt", softcap=2.0),
    *(long(score_mod=name, is_causal=i % 2 == 0) for i, name in enumerate(BEYOND_CUDNN)),
]


def everything(inputs, options, implementation="triton"):
    run = functools.partial(ours, options=options, through_lse=False, implementation=implementation)
    results = jax.jit(run)(inputs, cotangents=cotangents_for(inputs))
    return results | {"lse": jnp.where(results["lse"] == -jnp.inf, 0, results["lse"])}


def chosen(case, **options):
    inputs = case.inputs()
    run = functools.partial(ours, inputs, case.options() | options, cotangents_for(inputs), False)
    return cudnn_jax.explain(lambda: run(None))


@pytest.mark.parametrize(
    "case",
    machine.sampled(OWN_CASES, 8)
    + machine.sampled(CASES + OPTION_CASES, 52)
    + machine.sampled(SWEEP[:12] + OPTION_SWEEP[:24], 36),
    ids=str,
)
def test_matches_float32(case):
    inputs, checks = case.inputs(), {"through_lse": case.through_lse, "implementation": "triton"}
    assert_matches(case.with_nan_padding(inputs), case.options(), oracle_inputs=inputs, **checks)


def test_the_definition_takes_stored_positions():
    case = OWN_CASES[0]
    inputs, spoilt = case.inputs(), case.with_nan_padding(case.inputs())
    assert_matches(spoilt, case.options(), oracle_inputs=inputs, implementation="xla")


def test_positions_at_the_ends_of_their_range():
    q, k, v = Case(batch=1, queries=2, keys=4, heads=1).inputs().values()
    last = 2**30 - 1
    stored = {"query_positions": [0, last], "key_positions": [0, last, last + 1, -1]}
    for window, seen in [
        ((last - 1, last - 1), np.eye(2, 4)),
        ((-last, last), np.eye(2, 4, 1) * [[1], [0]]),
    ]:
        expected = attend(q, k, v, mask=seen > 0)
        for implementation in ("triton", "xla"):
            options = {"local_window_size": window, "implementation": implementation}
            assert_same(attend(q, k, v, **stored, **options), expected)


@pytest.mark.parametrize("number", [1, 2])
def test_tiles_for_less_shared_memory(number):
    case = long(bias="ts", is_causal=True, key_heads=1, batch=1, queries=140, keys=140)
    with own_kernels.configuration(number), mock.patch.object(launches, "_ENOUGH_PROGRAMS", 1):
        assert_matches(case.inputs(), case.options(), implementation="triton")


@pytest.mark.parametrize(
    "case",
    machine.sampled(
        [
            Case(head_dim=512, heads=1, queries=40),
            long(is_causal=True, bias="nts", head_dim=20),
            Case(head_dim=128, key_heads=1, key_lengths=(0, 90), queries=256),
            Case(head_dim=64, queries=256, keys=256),
        ],
        4,
    ),
    ids=str,
)
@pytest.mark.parametrize(("precision", "tolerance"), [("default", 2**-10), ("highest", 2**-19)])
def test_float32_is_as_precise_as_asked(case, precision, tolerance):
    inputs = dataclasses.replace(case, dtype="float32").inputs()
    inputs["value"] *= 1e6  # Beyond float16, while the tolerances are beyond bfloat16.
    actual = everything(inputs, case.options() | {"precision": precision})
    exact = everything(inputs, case.options() | {"precision": "highest"}, "xla")
    for name, x in exact.items():
        assert rms(wide(actual[name]) - wide(x)) < tolerance * rms(wide(x)), name


@pytest.mark.parametrize(
    "case",
    machine.sampled(
        [
            long(queries=21, keys=133, head_dim=30, value_dim=70, key_heads=1, is_causal=True),
            long(queries=133, keys=21, head_dim=100, value_dim=16),
            long(queries=50, keys=60, head_dim=64),
            long(queries=1, head_dim=128),
            long(head_dim=128, mask="ts"),
            long(head_dim=128, bias="nts", is_causal=True, softcap=3.0),
            long(head_dim=64, segments=SCATTERED, score_mod="decay"),
            long(queries=1000, keys=1000, head_dim=128, batch=1, is_causal=True),
            long(queries=1000, keys=1000, head_dim=64, batch=1),
        ],
        9,
    ),
    ids=str,
)
def test_float32_on_transposed_copies(case):
    inputs = dataclasses.replace(case, dtype="float32").inputs()
    machine.fill_free_memory_with_nan()
    exact = everything(inputs, case.options() | {"precision": "highest"}, "xla")
    assert_same(everything(inputs, case.options()), exact, 2**-8)


@pytest.mark.parametrize("keys", [128, 192])
def test_logits_near_minus_100(keys):
    inputs, size = Case(batch=1, heads=1, queries=70, keys=keys).inputs(), (100 / 8) ** 0.5
    inputs |= {"query": inputs["query"] / 8 - size, "key": inputs["key"] / 8 + size}
    assert -110 < assert_matches(inputs, {}, implementation="triton")["lse"].mean() < -85


@pytest.mark.parametrize(
    ("dtype", "lowest"), [("bfloat16", -1e9), ("float16", -65504), ("float32", -np.inf)]
)
def test_bias_that_stands_for_a_mask(dtype, lowest):
    case = long(batch=1, bias="nts", bias_dtype=dtype, queries=20)
    inputs, seen = case.inputs(), np.ones(case.logits_shape(), bool)
    seen[..., 5, :] = seen[..., 7, :200] = seen[..., 9, 3:] = False
    hidden = inputs | {"bias": jnp.where(seen, inputs["bias"], jnp.array(lowest, dtype))}
    assert_matches(hidden, {}, seen=seen, oracle_inputs=inputs, implementation="triton")


@pytest.mark.parametrize("huge", [2e9, 1e12])
def test_a_huge_bias_forces_its_key(huge):
    inputs = long(batch=1, queries=20).inputs()
    forced = np.arange(300) == 200
    results = everything(inputs | {"bias": jnp.where(forced, huge, 0.0)[None, None, None]}, {})
    expected = everything(inputs, {"mask": forced}, "xla")
    assert_same(*([each["out"], each["value"]] for each in (results, expected)))
    assert all(jnp.isfinite(x).all() for x in results.values())


def test_float32_weights_sum_to_one():
    q = jnp.zeros((1, 16, 1, 16))
    np.testing.assert_array_equal(attend(q, q, q + 1), q + 1)


def test_segment_ids_of_64_bits():
    case = Case(batch=1, queries=40, keys=40, heads=1, is_causal=True, bottom_right=True)
    ids = np.arange(40) // 9 % 3
    expected = everything(case.inputs(), case.options() | {"query_segment_ids": ids}, "xla")
    wide_ids = case.options() | {"query_segment_ids": ids * 2**32}
    with pytest.raises(ValueError, match="query_segment_ids must fit in int32"):
        everything(case.inputs(), wide_ids)
    with jax.enable_x64():
        assert_same(everything(case.inputs(), wide_ids), expected)


def test_nan_in_a_query_is_not_hidden():
    inputs = long(batch=1).inputs()
    inputs["query"] = inputs["query"].at[0, 3, 1, 0].set(jnp.nan)
    out, lse = attend(**inputs, is_causal=True, return_residual=True)
    for x in (wide(out).sum(-1), lse):
        assert np.argwhere(np.isnan(x)).tolist() == [[0, 3, 1]]


def test_blocks_that_a_mask_hides_are_not_visited():
    """A weight of 0 would not stop their NaN."""
    inputs = long(batch=1, queries=384, keys=384).inputs()
    mask = np.tri(384, dtype=bool) & (np.arange(384) // 128 != 1)
    spoilt = inputs | {name: inputs[name].at[:, 128:256].set(jnp.nan) for name in ("key", "value")}
    assert_matches(spoilt, {"mask": mask}, oracle_inputs=inputs, implementation="triton")


def test_gradients_of_slopes_and_of_what_score_mod_reads():
    inputs = long(dtype="float32", queries=150, keys=150).inputs()
    learnt = {"table": TABLE, "points": POINTS, "gain": 0.7, "slopes": np.float32([0.1, 0.02])}

    def loss(learnt, implementation):
        def score_mod(s, b, h, i, j):
            near = jnp.square(learnt["points"][i] - learnt["points"][j]).sum() / 8
            near += jnp.asarray(POINTS)[j, 0]  # It is fixed.
            return s * learnt["gain"] + learnt["table"][h, bucket(i - j)] - near

        options = {"is_causal": True, "alibi_slopes": learnt["slopes"], "precision": "highest"}
        out = attend(**inputs, **options, score_mod=score_mod, implementation=implementation)
        return (out * normal(4, out.shape, "float32")).sum()

    gradients = jax.jit(jax.grad(loss), static_argnums=1)
    assert_same(gradients(learnt, "triton"), gradients(learnt, "xla"), 1e-4)
    refusal = pytest.raises(cudnn_jax.UnsupportedError, match="not reproducible")
    with cudnn_jax.config(reproducible=True), refusal:
        gradients(learnt, "triton")


@pytest.mark.parametrize(
    ("score_mod", "reason"),
    [
        (lambda s, b, h, i, j: jnp.arctan2(s, 2.0), "no instruction for atan2"),
        (lambda s, b, h, i, j: s + (jnp.asarray(POINTS) * i).sum(), r"not of shape \(300, 3\)"),
        (lambda s, b, h, i, j: s.astype(jnp.float8_e5m2).astype(s.dtype), "compute in float8_e5m2"),
    ],
)
def test_a_score_mod_that_is_refused_says_why(score_mod, reason):
    with pytest.raises(cudnn_jax.UnsupportedError, match=reason):
        attend(**Case().inputs(), score_mod=score_mod)


def test_dropout_draws_each_weight_alone():
    size, rate = 128, 0.25
    q, v = jnp.zeros((2, size, 2, size), jnp.bfloat16), jnp.eye(size, dtype=jnp.bfloat16)
    v = jnp.broadcast_to(v[:, None], q.shape)
    draw = jax.jit(lambda key: attend(q, q, v, dropout_rate=rate, dropout_key=key) == 0)
    first, again, other = (np.array(draw(jax.random.key(seed))) for seed in (0, 0, 1))
    assert (first == again).all()
    noise = (np.stack([first, other]) - rate) / (rate * (1 - rate)) ** 0.5
    limit = 5 * (2 / noise.size) ** 0.5
    assert abs(noise.mean()) < limit
    for axis, size in enumerate(noise.shape):
        for lag in range(1, min(size, 10)):
            assert abs((noise * np.roll(noise, lag, axis)).mean()) < limit
    pairs = noise * np.roll(noise, 1, 2)
    assert abs((pairs * np.roll(pairs, 1, 4)).mean()) < limit  # The corners of a rectangle.


def test_fp8_is_widened():
    inputs = jax.tree.map(lambda x: x.astype(jnp.float8_e4m3fn), long(queries=20).inputs())
    options = {"key_positions": np.arange(300)[::-1], "is_causal": True, "out_scale": 0.25}
    assert_same(everything(inputs, options), everything(inputs, options, "xla"), 2**-3)


def test_equal_bits():
    case = long(bias="ts", is_causal=True, key_heads=1, batch=64 if machine.HAS_GPU else 1)
    first, second = (everything(case.inputs(), case.options()) for _ in range(2))
    assert jax.tree.all(jax.tree.map(np.array_equal, first, second))


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        (Case(dtype="float32"), "cudnn triton"),
        (Case(dtype="float32", queries=512), "triton triton"),
        (Case(dtype="float32", head_dim=136), "triton triton"),
        (Case(dtype="float32", value_dim=256), "triton triton"),
        (Case(dtype="float32", dropout=0.1), "triton triton"),
        (Case(head_dim=512), "cudnn triton"),
        (Case(score_mod="buckets"), "triton triton"),
        (Case(positions="keys", is_causal=True), "triton triton"),
        (Case(bias="nts", mask="bs"), "triton triton"),
        (Case(bias="nts", segments=SCATTERED), "triton triton"),
        (Case(queries=512, keys=512, mask="ts"), "triton triton"),
        (Case(queries=512, keys=512, mask="bs"), "cudnn cudnn"),
        (Case(queries=512, keys=512, bias="ts"), "cudnn cudnn"),
        (Case(mask="ts"), "cudnn cudnn"),
    ],
    ids=str,
)
def test_which_implementation_is_chosen(case, expected):
    assert [choice.implementation for choice in chosen(case)] == expected.split()


@pytest.mark.parametrize(
    "case",
    [
        Case(batch=768, queries=768, keys=768, head_dim=32, bias="nts"),
        Case(batch=1, queries=2**14, keys=2**14, dtype="float32", is_causal=True),
    ],
    ids=["triangle", "float32"],
)
def test_no_buffer_holds_all_logits(case):
    inputs = jax.eval_shape(lambda: jax.tree.map(jnp.zeros_like, Case().inputs()))
    shape = case.batch, case.queries, case.heads, case.head_dim
    inputs = dict.fromkeys(inputs, jax.ShapeDtypeStruct(shape, case.dtype))
    if case.bias:
        inputs["bias"] = jax.ShapeDtypeStruct(case.logits_shape(case.bias), case.dtype)
    mask = jax.ShapeDtypeStruct(case.logits_shape("bs"), bool)

    def run(inputs, mask):
        options = {"mask": mask, "is_causal": case.is_causal}
        return ours(inputs, options, (inputs["query"], None), False, "triton")

    memory = jax.jit(run).lower(inputs, mask).compile().memory_analysis()
    assert memory.temp_size_in_bytes < np.prod(case.logits_shape()) // 2


@pytest.mark.parametrize("implementation", ["triton", "cudnn"])
@pytest.mark.parametrize("bias_axis", [0, None])
def test_bias_for_each_lane_of_vmap(implementation, bias_axis):
    """As in AlphaFold, whose rows share it."""
    q, k, v = (normal(seed, (2, 3, 16, 2, 16)) for seed in range(3))
    bias = normal(3, (2, 1, 2, 16, 16) if bias_axis == 0 else (1, 2, 16, 16))

    def run(implementation):
        lane = functools.partial(attend, implementation=implementation)
        out, pull_back = jax.vjp(jax.vmap(lane, (0, 0, 0, bias_axis)), q, k, v, bias)
        return out, pull_back(v)

    assert_same(run(implementation), run("xla"))
    steps = [step for choice in cudnn_jax.explain(lambda: run("triton")) for step in choice.steps]
    assert max(t.shape[0] for step in steps for t in step.operands if t.name == "bias") == 2


def test_a_gradient_that_nobody_reads_is_not_computed():
    q, k, v = long().inputs().values()

    def kernels_for(argnums):
        gradient = jax.grad(lambda *inputs: attend(*inputs).astype("float32").sum(), argnums)
        steps = cudnn_jax.explain(gradient, q, k, v)[1].steps
        return [[t.name for t in step.results] for step in steps]

    assert kernels_for(0) == [["d_query"]]
    assert kernels_for(2) == [["row_sums"], ["d_value"]]


@pytest.mark.parametrize(
    "case",
    machine.sampled(
        [
            Case(
                queries=16,
                keys=16,
                head_dim=16,
                bias="s",
                mask="ts",
                dropout=0.1,
                score_mod="buckets",
            ),
            long(is_causal=True, head_dim=128, key_heads=1),
            long(segments=SCATTERED, dtype="float32", bias="nts"),
            *(Case(queries=16, keys=16, head_dim=16, score_mod=name) for name in BEYOND_CUDNN),
        ],
        20,
    ),
    ids=str,
)
def test_kernels_compile(case):
    inputs, options = case.inputs(), case.options()
    own_kernels.assert_compiles(
        lambda x: ours(x, options, cotangents_for(x), False, "triton"), inputs
    )


@pytest.mark.parametrize(
    "case",
    [
        long(head_dim=128, mask="ts"),
        long(head_dim=128, segments=SCATTERED),
        Case(queries=256, keys=256, bias="nts", is_causal=True),
    ],
    ids=str,
)
def test_hiding_logits_does_not_spoil_the_compiled_forward_pass(case):
    from triton import knobs

    (choice,) = cudnn_jax.explain(lambda x: attend(**x, **case.options()), case.inputs())
    step = choice.steps[-1]
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(bytes.fromhex(compiled(step, 90).kernel.compiled["binary"]))
        cubin.flush()
        code = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-sass", cubin.name])
    tiling = step.kernel.constants["T"]
    logits_of_a_thread = tiling.held * tiling.streamed // (32 * tiling.warps)
    assert logits_of_a_thread <= code.count(b"EX2") < 2 * logits_of_a_thread
    assert code.count(b"WARPGROUP.DEPBAR") < code.count(b"HGMMA")
