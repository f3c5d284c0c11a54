"""Hopper's own kernels. Gluon has no interpreter, so with no GPU they are only compiled."""

import dataclasses
import functools
import itertools
import random
import subprocess
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cudnn_jax
from cudnn_jax import ops
from cudnn_jax._runtime import kernels, native
from cudnn_jax.ops._sdpa import preference
from cudnn_jax.ops._sdpa.triton import hopper, launches
from tests.support import machine
from tests.support.attention import Case, assert_matches, cotangents_for, ours
from tests.support.attention_cases import SCATTERED
from tests.support.compare import assert_same, normal, wide
from tests.support.transforms import emulated_devices

pytestmark = pytest.mark.usefixtures("kernels")
on_hopper = pytest.mark.skipif(
    not machine.HAS_GPU or native.compute_capability(0) != 90, reason="needs a Hopper GPU"
)
wide_heads = functools.partial(Case, queries=300, keys=300, head_dim=128)
RESIDENT = ["resident_forward", "resident_backward"]


def random_case(seed):
    draw = random.Random(seed)
    heads, key_heads = draw.choice([(1, 1), (3, 3), (4, 2), (6, 1)])
    return Case(
        batch=draw.randint(1, 3),
        queries=draw.choice([128, 512, draw.randint(65, 700)]),
        keys=draw.choice([128, 512, draw.randint(65, 700)]),
        heads=heads,
        key_heads=key_heads,
        head_dim=draw.choice([128, 128, 96, 70]),
        value_dim=draw.choice([128, 128, 80]),
        dtype=draw.choice(["bfloat16", "float16"]),
        is_causal=draw.random() < 0.5,
        bottom_right=draw.random() < 0.4,
        window=draw.choice([None, None, (draw.randint(0, 300), draw.randint(0, 300))]),
    )


CASES = [
    wide_heads(is_causal=True, key_heads=1, through_lse=True, max_logit=True),
    wide_heads(queries=700, is_causal=True, bottom_right=True),
    wide_heads(keys=700, is_causal=True, sinks="n"),
    wide_heads(window=(200, -70), scale=-0.1),
    wide_heads(query_lengths=(300, 0), key_lengths=(129, 300), key_heads=2),
    wide_heads(segments=SCATTERED, is_causal=True),
    wide_heads(positions="permuted", window=(100, 10)),
    wide_heads(mask="nts", key_heads=1),
    wide_heads(mask="bs", keys=289),
    wide_heads(queries=700, keys=700, window=(200, 0), key_heads=1),
    wide_heads(queries=650, keys=700, window=(70, 130), key_heads=2),
    wide_heads(queries=700, keys=170, mask="ts"),
    wide_heads(batch=4, queries=700, keys=170, mask="bts", key_heads=1),
    *map(random_case, range(20)),
]


@pytest.fixture
def at_any_size(monkeypatch):
    """With so few programs that each takes several jobs, of all the heads in a group."""
    monkeypatch.setattr(hopper, "_SHORTEST", 65)
    monkeypatch.setattr(hopper, "_FEWEST_TOKENS", 1)
    monkeypatch.setattr(kernels, "PROCESSORS", 2)
    monkeypatch.setattr(launches, "_ENOUGH_PROGRAMS", 8)
    if not machine.HAS_GPU:
        monkeypatch.setattr(hopper, "has_hopper", lambda _: True)
    jax.clear_caches()


def resident_steps(function, *arguments):
    steps = (s for choice in cudnn_jax.explain(function, *arguments) for s in choice.steps)
    return {
        s.kernel.function.rpartition(":")[2]: s
        for s in steps
        if s.kernel and "resident" in s.kernel.function
    }


def both_passes(case, implementation="triton"):
    return lambda x: ours(x, case.options(), cotangents_for(x), case.through_lse, implementation)


@on_hopper
@pytest.mark.usefixtures("at_any_size")
@pytest.mark.parametrize("case", CASES, ids=str)
def test_matches_float32(case):
    inputs, checks = case.inputs(), {"through_lse": case.through_lse, "implementation": "triton"}
    assert_matches(case.with_nan_padding(inputs), case.options(), oracle_inputs=inputs, **checks)
    assert list(resident_steps(both_passes(case), inputs)) == RESIDENT


@on_hopper
@pytest.mark.usefixtures("at_any_size")
def test_logits_near_minus_100():
    inputs, size = wide_heads(batch=1, heads=1, keys=200).inputs(), (100 / 128**0.5) ** 0.5
    inputs |= {"query": inputs["query"] / 8 - size, "key": inputs["key"] / 8 + size}
    assert -110 < assert_matches(inputs, {}, implementation="triton")["lse"].mean() < -85


@on_hopper
@pytest.mark.usefixtures("at_any_size")
def test_nan_stays_in_its_sequence_and_head():
    case = wide_heads(is_causal=True, head_dim=96)
    inputs = case.inputs()
    inputs["key"] = inputs["key"].at[1, 0, 2, 0].set(jnp.nan)
    for name, x in jax.jit(both_passes(case))(inputs).items():
        spoilt = np.isnan(wide(x)).reshape(*x.shape[:3], -1).any((1, 3))
        assert np.argwhere(spoilt).tolist() == [[1, 2]], name


@on_hopper
@pytest.mark.parametrize(
    ("length", "key_heads", "window"), [(2100, 16, None), (2100, 2, (700, 0)), (8200, 2, None)]
)
def test_every_run_of_a_large_call_agrees_with_cudnn(length, key_heads, window):
    """A race would show in some runs only. The queries' gradient alone has no fixed bits."""
    case = Case(8400 // length, length, length, 16, key_heads, 128, is_causal=True, window=window)
    inputs, run = case.inputs(), jax.jit(both_passes(case, None))
    assert list(resident_steps(run, inputs)) == RESIDENT
    first = run(inputs)
    assert_same(first, jax.jit(both_passes(case, "cudnn"))(inputs))

    @jax.jit
    def differs(again, first):  # XLA would take minutes to fold `first` as a constant.
        gaps = {name: abs(again[name] - x).max() / abs(x).max() for name, x in first.items()}
        return ~(gaps.pop("query") < 2**-7) | (sum(gaps.values()) != 0)

    assert not any(differs(run(inputs), first) for _ in range(200))


def test_a_symbolic_head_size_is_exported_as_plain_jax():
    q = jax.ShapeDtypeStruct((1, 128, 2, 16), jnp.bfloat16)
    v = jax.ShapeDtypeStruct(jax.export.symbolic_shape("1, 128, 2, v"), q.dtype)
    with pytest.warns(cudnn_jax.FallbackWarning, match="symbolic"):
        assert (
            jax.export.export(jax.jit(ops.sdpa_forward_jax))(q, q, v).out_avals[0].shape == v.shape
        )


LARGE = Case(batch=8, queries=1024, keys=1024, head_dim=128, is_causal=True)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, "hopper hopper"),
        ({"reproducible": True}, "hopper cudnn"),
        ({"batch": 7}, "cudnn cudnn"),
        ({"key_lengths": (5,) * 8}, "cudnn cudnn"),
        ({"softcap": 5.0}, "cudnn cudnn"),
        ({"segments": (((1, 600), (2, 424)),) * 8, "max_segments": 2}, "cudnn cudnn"),
        ({"head_dim": 64}, "triton triton"),
        ({"head_dim": 64, "is_causal": False}, "cudnn cudnn"),
        ({"head_dim": 64, "is_causal": False, "bias": "s"}, "triton triton"),
        ({"head_dim": 64, "queries": 512, "batch": 16}, "cudnn triton"),
    ],
    ids=str,
)
def test_what_an_h100_chooses(monkeypatch, changes, expected):
    for module in (hopper, preference):
        monkeypatch.setattr(module, "has_hopper", lambda _: True)
    case = dataclasses.replace(LARGE, **changes)
    with emulated_devices(), cudnn_jax.config(reproducible=case.reproducible):
        choices = cudnn_jax.explain(both_passes(case, None), jax.eval_shape(case.inputs))
    jax.clear_caches()
    found = ["hopper" if "resident" in str(c.steps) else c.implementation for c in choices]
    assert found == expected.split()


@pytest.mark.parametrize(
    ("length", "window", "heads"), [(4096, None, 4), (8192, None, 1), (8192, (4095, 0), 4)]
)
def test_a_job_takes_one_head_where_its_keys_reach_far(monkeypatch, length, window, heads):
    monkeypatch.setattr(hopper, "has_hopper", lambda _: True)
    case = Case(4, length, length, 32, 8, 128, is_causal=True, window=window)
    query, key = (jax.ShapeDtypeStruct((4, length, n, 128), case.dtype) for n in (32, 8))
    attend = functools.partial(ops.sdpa_forward_jax, **case.options(), implementation="triton")
    with emulated_devices():
        steps = resident_steps(lambda *x: jax.vjp(attend, *x)[1](x[0]), query, key, key)
    jax.clear_caches()
    assert steps["resident_backward"].kernel.constants["T"].members == heads


@pytest.mark.usefixtures("at_any_size")
@pytest.mark.parametrize("case", machine.first(CASES[:1] + CASES[4:9], 2), ids=str)
def test_they_compile_and_their_products_overlap(case):
    from triton import knobs

    steps = resident_steps(both_passes(case), case.inputs())
    assert list(steps) == RESIDENT
    for step in steps.values():
        compiled = kernels.compiled(step, 90).kernel.compiled
        assert compiled["shared_bytes"] <= 227 * 1024
        with tempfile.NamedTemporaryFile() as cubin:
            cubin.write(bytes.fromhex(compiled["binary"]))
            cubin.flush()
            code = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-sass", cubin.name])
        assert 2 * code.count(b"WARPGROUP.DEPBAR") < code.count(b"HGMMA")


@pytest.mark.parametrize("seed", machine.first(list(range(10)), 6))
def test_a_band_at_its_extremes(seed):
    """The general kernels find their tiles as Hopper's do."""
    queries, keys = (40, 70) if seed % 2 else (70, 40)
    q, k = normal(0, (1, queries, 1, 16)), normal(1, (1, keys, 1, 16))
    reaches = [3 - queries, 3 - keys, -17, 0, 15, queries - 2, keys - 2, 2**30 - 1]
    windows = [
        (before, after)
        for before, after in itertools.product(reaches, repeat=2)
        if before + after > 0 and before > 2 - queries and after > 2 - keys
    ]
    window = random.Random(seed).choice(windows)

    @functools.partial(jax.jit, static_argnums=0)
    def run(implementation):
        options = {"local_window_size": window, "causal_alignment": "bottom_right"}
        attend = functools.partial(ops.sdpa_forward_jax, **options, implementation=implementation)
        out, pull_back = jax.vjp(attend, q, k, k)
        return out, pull_back(q)

    assert_same(run("triton"), run("xla"))
