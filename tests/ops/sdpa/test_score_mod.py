"""What a score function may close over, and what cuDNN cannot take. test_values.py has the rest."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import cudnn_jax
from cudnn_jax import ops
from cudnn_jax.ops._sdpa import arguments
from tests.support.attention import Case, assert_matches, cotangents_for, naive, ours
from tests.support.compare import assert_same, normal
from tests.support.score_mods import SCORE_MODS
from tests.support.transforms import emulated_devices, make_mesh

pytestmark = pytest.mark.usefixtures("kernels")

CASE = Case(queries=24, keys=24, head_dim=16)
SEEN = np.tri(24, dtype=bool)[None, None]


def loss(make_mod, implementation, weights, inputs):
    score_mod = make_mod(weights)
    if implementation == "oracle":
        exact = jax.tree.map(lambda x: x.astype("float32"), inputs)
        out = naive(exact, SEEN, 0.25, {"score_mod": score_mod})[0]
    else:
        out = ops.sdpa_forward_jax(
            **inputs, is_causal=True, score_mod=score_mod, implementation=implementation
        )
    return jnp.sin(out.astype("float32")).sum()


def per_head(weights):
    return lambda s, b, h, i, j: jax.nn.softplus(s * weights[h])


def by_distance(weights):
    return lambda s, b, h, i, j: s + weights[jnp.clip(i - j, 0, 3)]


def test_traced_arrays_stay_on_cudnn_and_need_no_new_plan():
    gradient = jax.jit(jax.grad(functools.partial(loss, per_head, "cudnn"), 1))
    for seed in range(2):
        given = normal(seed, 4, "float32"), CASE.inputs()
        assert_same(
            gradient(*given), jax.grad(functools.partial(loss, per_head, "oracle"), 1)(*given)
        )
    assert gradient._cache_size() == 1


@pytest.mark.parametrize(
    ("make_mod", "words"), [(per_head, "no gradient for"), (by_distance, "score_mod")]
)
def test_gradient_of_a_closed_over_array_is_left_to_triton(make_mod, words):
    def gradients(implementation):
        run = jax.grad(functools.partial(loss, make_mod, implementation), (0, 1))
        return jax.jit(run)(normal(0, 4, "float32"), CASE.inputs())

    with pytest.raises(cudnn_jax.UnsupportedError, match=words):
        gradients("cudnn")
    for implementation in (None, "xla"):
        assert_same(gradients(implementation), gradients("oracle"), 2**-5)


@pytest.mark.parametrize(
    ("score_mod", "words"),
    [
        (lambda s, b, h, i, j: s.astype("bfloat16") * 2, "uses bfloat16"),
        (lambda s, b, h, i, j: s + jnp.arange(24.0)[j] / 9, "cannot read an array"),
        (lambda s, b, h, i, j: s + (i ^ j), "no pointwise node for xor on int32"),
    ],
)
def test_what_cudnn_lacks_is_left_to_triton(score_mod, words):
    with pytest.raises(cudnn_jax.UnsupportedError, match=words):
        ops.sdpa_forward_jax(**CASE.inputs(), score_mod=score_mod, implementation="cudnn")
    assert_matches(CASE.inputs(), {"score_mod": score_mod}, implementation=None)


def test_what_no_kernel_takes_falls_back():
    options = {"score_mod": lambda s, b, h, i, j: jnp.arctan(s)}
    with pytest.warns(cudnn_jax.FallbackWarning, match="no pointwise node for atan"):
        assert_matches(CASE.inputs(), options, implementation=None)


@pytest.mark.parametrize("implementation", ["cudnn", "xla"])
def test_a_function_may_be_singular_where_keys_are_hidden(implementation):
    options = {"is_causal": True, "score_mod": lambda s, b, h, i, j: s / (1 + i - j)}
    safe = options | {"score_mod": lambda s, b, h, i, j: s / (1 + abs(i - j))}
    inputs = CASE.inputs()
    run = functools.partial(ours, inputs, cotangents=cotangents_for(inputs), through_lse=False)
    assert_same(run(options, implementation=implementation), run(safe, implementation="xla"))


def test_equal_functions_share_their_compilation_and_others_do_not():
    def options(factor):
        return arguments.parse(**CASE.inputs(), score_mod=lambda s, *_: s * factor).options

    assert options(2.0) == options(2.0) and hash(options(2.0)) == hash(options(2.0))
    assert options(2.0) != options(2.0000005)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize("implementation", ["cudnn", "xla"])
def test_batch_and_head_are_global_on_a_mesh(axis_type, implementation):
    with emulated_devices() as devices:
        inputs, options = CASE.inputs(), {"score_mod": SCORE_MODS["per_sequence"]}

        def run(inputs):
            return ours(inputs, options, (inputs["query"], None), False, implementation)

        expected = run(inputs)
        with jax.set_mesh(make_mesh(devices, (2, 2), axis_type)):
            assert_same(jax.jit(run)(jax.device_put(inputs, P("x", None, "y"))), expected)


@pytest.mark.parametrize("implementation", ["cudnn", "xla"])
def test_closing_over_the_shards_of_an_array(implementation):
    with emulated_devices() as devices:
        given, spec = (normal(0, 4, "float32"), CASE.inputs()), P("x", None, "y")

        def total(weights, inputs):
            return jax.lax.psum(loss(per_head, implementation, weights, inputs), ("x", "y"))

        mesh = make_mesh(devices, (2, 2), AxisType.Auto)
        mapped = jax.shard_map(total, mesh=mesh, in_specs=(P("y"), spec), out_specs=P())
        wanted = (0, 1) if implementation == "xla" else 1
        expected = jax.grad(functools.partial(loss, per_head, "oracle"), wanted)(*given)
        assert_same(jax.jit(jax.grad(mapped, wanted))(*given), expected, 2**-5)


def test_cond_runs_on_cudnn():
    def branching(weights):
        return lambda s, b, h, i, j: jax.lax.cond(
            i > j + 3, lambda w: s * w, lambda w: s, weights[h]
        )

    def selecting(weights):
        return lambda s, b, h, i, j: jnp.where(i > j + 3, s * weights[h], s)

    given = normal(0, 4, "float32"), CASE.inputs()
    expected = jax.grad(functools.partial(loss, selecting, "oracle"), (0, 1))(*given)
    assert_same(jax.grad(functools.partial(loss, branching, "cudnn"), 1)(*given), expected[1])
    assert_same(
        jax.grad(functools.partial(loss, branching, "xla"), (0, 1))(*given), expected, 2**-5
    )


def test_random_numbers_fall_back():
    def noisy(s, b, h, i, j, key=jax.random.key(0)):  # noqa: B008
        return s + jax.random.normal(jax.random.fold_in(key, j))

    with pytest.warns(cudnn_jax.FallbackWarning, match="draw from a key"):
        ops.sdpa_forward_jax(**CASE.inputs(), score_mod=noisy)


def test_with_64_bit_defaults():
    with jax.enable_x64():
        (_, backward) = cudnn_jax.explain(
            jax.grad(functools.partial(loss, per_head, "cudnn"), 1),
            normal(0, 4, "float32"),
            CASE.inputs(),
        )
    assert len(backward.steps[0].nodes[0].bodies) == 2


def test_global_heads_under_shard_map_and_on_a_mesh():
    with emulated_devices() as devices:
        weights, inputs, spec = normal(0, 4, "float32"), CASE.inputs(), P(None, None, "y")
        expected = ops.sdpa_forward_jax(**inputs, score_mod=per_head(weights))

        def on_shard(weights, inputs):
            def score_mod(s, b, h, i, j):
                return per_head(weights)(s, b, h + 2 * jax.lax.axis_index("y"), i, j)

            return ops.sdpa_forward_jax(**inputs, score_mod=score_mod)

        with jax.set_mesh(make_mesh(devices, (1, 2), AxisType.Explicit)):
            placed = jax.device_put(inputs, spec)
            mapped = jax.shard_map(on_shard, in_specs=(P(), spec), out_specs=spec)
            assert_same(jax.jit(mapped)(np.asarray(weights), placed), expected)
            can_index_shards = jax.__version_info__ >= (0, 11)
            sharded = jax.device_put(weights, P("y") if can_index_shards else P())
            assert_same(ops.sdpa_forward_jax(**placed, score_mod=per_head(sharded)), expected)


def test_nan_is_not_clipped_away():
    inputs = CASE.inputs()
    inputs["key"] = inputs["key"].at[0, 3, 1, 0].set(jnp.nan)
    out = ops.sdpa_forward_jax(
        **inputs, score_mod=lambda s, *_: jnp.clip(s, -5, 5), implementation="cudnn"
    )
    assert jnp.isnan(out[0, :, 1]).all() and not jnp.isnan(out[1]).any()
