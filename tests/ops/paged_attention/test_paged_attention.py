"""Paged attention equals attention on the sequences that the pages hold."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import cudnn_jax
from cudnn_jax import ops
from cudnn_jax._runtime import native
from tests.support import machine
from tests.support.attention import cotangents_for, expected_results
from tests.support.compare import assert_as_good_as, assert_same, wide
from tests.support.paged import EVERYTHING, MIXED, PAGED_CASES, PagedCase, random_paged_case
from tests.support.transforms import collectives, emulated_devices, make_mesh, stack

pytestmark = pytest.mark.usefixtures("kernels")

SWEEP = PAGED_CASES + [random_paged_case(seed) for seed in range(24)]
SMALL = PagedCase((40, 17, 9), (20, 1, 0), 8, False, 2, (("head_dim", 16), *EVERYTHING))


def attend(arrays, static=(), implementation="cudnn", **options):
    return ops.paged_attention_forward_jax(
        **arrays, **dict(static), **options, implementation=implementation
    )


@pytest.mark.parametrize("case", machine.sampled(SWEEP, 12), ids=str)
def test_matches_float32(case):
    inputs, (arrays, static) = case.dense.inputs(), case.arguments()
    seen, plain, exact = expected_results(inputs, case.dense.options(), cotangents_for(inputs))
    is_blind = case.flat(~seen.any(-1).swapaxes(1, 2), True)
    for implementation in ("cudnn", "xla"):
        run = functools.partial(attend, static=static, implementation=implementation)
        compiled = (
            jax.jit(lambda x, run=run: (run(x), *run(x, return_residual=True)))
            .lower(arrays)
            .compile()
        )
        machine.fill_free_memory_with_nan()
        *outs, lse = jax.device_get(compiled(arrays))
        assert (lse[is_blind] == -np.inf).all()
        for name, x in (*(("out", out) for out in outs), ("lse", np.where(is_blind, 0, lse))):
            references = (case.flat(each[name]) for each in (plain, exact))
            mask = is_blind.reshape(is_blind.shape + (1,) * (x.ndim - 2))
            assert_as_good_as(x, *(np.where(mask, 0, r).astype(r.dtype) for r in references), name)


@pytest.mark.parametrize("case", machine.sampled(SWEEP, 2), ids=str)
def test_h100_supports_it_and_the_pools_are_read_in_place(case):
    machine.require_cudnn()
    arrays, static = case.arguments()
    with cudnn_jax.testing.emulate():
        (choice,) = cudnn_jax.explain(functools.partial(attend, static=static), arrays)
    for step in choice.steps:
        assert step.operands[1].shape == arrays["key_pool"].shape
        native.check_support(step, machine.H100)


@pytest.mark.parametrize("decodes", [True, False])
def test_operands_out_of_range_are_clipped(decodes):
    arrays, _ = (PagedCase() if decodes else MIXED).arguments()
    arrays = {n: jnp.clip(jnp.nan_to_num(x), -3, 3) if x.ndim > 2 else x for n, x in arrays.items()}
    for seed in range(4):
        rng = np.random.default_rng(seed)
        for name in arrays.keys() & {"page_table", "key_value_seq_lengths", "query_offsets"}:
            values = [-(2**31), -1, 2**31 - 1, 10**6, *rng.integers(0, 200, 6)]
            arrays[name] = rng.choice(values, arrays[name].shape).astype(np.int32)
        actual, expected = (wide(attend(arrays, implementation=name)) for name in ("cudnn", "xla"))
        np.testing.assert_allclose(actual, expected, rtol=2**-6, atol=2**-5, equal_nan=False)


def test_traced_scale():
    arrays, static = SMALL.arguments()
    traced = jax.jit(lambda scale: attend(arrays, static | {"scale": scale}))
    assert_same(traced(0.3), attend(arrays, static | {"scale": 0.3}))


def test_vmap_over_queries_with_one_cache():
    arrays, static = SMALL.arguments()
    queries = [arrays["query"], -arrays["query"]]

    def one(query):
        return attend(arrays | {"query": query}, static)

    assert_same(jax.vmap(one)(stack(queries)), stack([one(query) for query in queries]))


def test_only_the_definition_is_differentiable():
    arrays, static = dataclasses.replace(SMALL, spare_tokens=0).arguments()

    def gradient(implementation):
        def loss(query):
            return attend(arrays | {"query": query}, static, implementation).astype("float32").sum()

        return jax.grad(loss)(arrays["query"])

    assert np.isfinite(wide(gradient("xla"))).all()
    with pytest.raises(NotImplementedError, match="paged_attention has no backward pass"):
        gradient("cudnn")


@pytest.mark.parametrize("setting", [AxisType.Auto, AxisType.Explicit, "shard_map"], ids=str)
@pytest.mark.parametrize("interleaved", machine.sampled([True, False], 2))
def test_update_and_attention_with_sharded_heads(setting, interleaved):
    with emulated_devices() as devices:
        arrays, static = dataclasses.replace(SMALL, interleaved=interleaved).arguments()

        def step(arrays):
            new = jnp.nan_to_num(arrays["query"][:, ::2])
            cache = {name: x for name, x in arrays.items() if name not in ("query", "sinks")}
            pools = ops.kv_cache_update_forward_jax(new, -new, **cache)
            return attend(arrays | vars(pools), static)

        expected = step(arrays)
        heads = {"query": P(None, "x"), "sinks": P("x")}
        specs = {n: P(None, None, "x") if "pool" in n else heads.get(n, P()) for n in arrays}
        mesh = make_mesh(devices, (2, 1), AxisType.Auto if setting == "shard_map" else setting)
        if setting == "shard_map":
            step = jax.shard_map(step, mesh=mesh, in_specs=(specs,), out_specs=heads["query"])
        with jax.set_mesh(mesh):
            placed = jax.device_put(arrays, specs)
            assert_same(jax.jit(step)(placed), expected)
            assert collectives(step, placed) == set()
            assert cudnn_jax.explain(step, placed)[-1].operands["query"].shape[1] == 2


@pytest.mark.parametrize(
    ("case", "words"),
    [
        (PagedCase(page_size=24), "power of two"),
        (PagedCase(attention=(("head_dim", 20),)), "multiples of 8"),
        (PagedCase(attention=(("dtype", "float32"),)), "float32"),
    ],
    ids=str,
)
def test_what_cudnn_lacks_falls_back(case, words):
    arrays, _ = case.arguments()
    with pytest.warns(cudnn_jax.FallbackWarning, match=words):
        assert_same(attend(arrays, implementation=None), attend(arrays, implementation="xla"))


@pytest.mark.parametrize(
    ("name", "change", "error"),
    [
        ("query", lambda x: x[None], ValueError),
        ("query", lambda x: x[..., :8], ValueError),
        ("query", lambda x: x.astype("float16"), TypeError),
        ("key_pool", lambda x: x[0], ValueError),
        ("key_pool", lambda x: x[:0], ValueError),
        ("key_pool", lambda x: x.astype("int8"), TypeError),
        ("value_pool", lambda x: x[1:], ValueError),
        ("page_table", lambda x: x[0], ValueError),
        ("page_table", lambda x: x / 2, TypeError),
        ("key_value_seq_lengths", lambda x: x[1:], ValueError),
        ("query_offsets", lambda x: x[1:], ValueError),
        ("query_offsets", lambda x: None, ValueError),
        ("sinks", lambda x: x[1:], ValueError),
    ],
)
def test_wrong_argument_is_named(name, change, error):
    arrays, _ = SMALL.arguments()
    with pytest.raises(error, match=f"^{name} must"):
        attend(arrays | {name: change(arrays[name])})
