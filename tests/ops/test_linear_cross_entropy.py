import functools
from typing import ClassVar
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import cudnn_jax
from cudnn_jax import ops
from cudnn_jax.ops._cross_entropy import op, triton
from tests.support import machine
from tests.support.compare import assert_as_good_as, assert_same, normal
from tests.support.own_kernels import (
    accesses_outside,
    assert_compiles,
    configuration,
    with_gradients,
)
from tests.support.transforms import (
    AXES,
    TransformSuite,
    collectives,
    emulated_devices,
    make_mesh,
    sampled_suite,
)

optax = pytest.importorskip("optax")
forward = functools.partial(ops.linear_cross_entropy_forward_jax, implementation="triton")
backward = functools.partial(ops.linear_cross_entropy_backward_jax, implementation="triton")


def problem(seed, tokens, width, vocabulary, dtype="bfloat16", has_bias=True):
    inputs = {
        "x": normal(seed, (*tokens, width), dtype),
        "weight": normal(seed + 1, (width, vocabulary), dtype) * 3 * width**-0.5,
    }
    if has_bias:
        inputs["bias"] = normal(seed + 2, (vocabulary,), dtype)
    return inputs, np.random.default_rng(seed).integers(vocabulary, size=tokens, dtype="i4")


def plain(
    inputs, labels, softcap=None, ignore_label=None, transpose_weight=False, reduction=None, scale=1
):
    logits = inputs["x"] @ (inputs["weight"].T if transpose_weight else inputs["weight"]) * scale
    if "bias" in inputs:
        logits += jax.lax.broadcast_to_rank(inputs["bias"], logits.ndim)
    logits = logits.astype(jnp.float32)
    logits = softcap * jnp.tanh(logits / softcap) if softcap else logits
    counts = np.not_equal(labels, ignore_label)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels * counts)
    if reduction:
        return (losses * counts).sum() / (max(counts.sum(), 1) if reduction == "mean" else 1)
    return losses * counts, jax.nn.logsumexp(logits, -1)


def ours(inputs, labels, **options):
    return forward(**inputs, labels=labels, return_residual=not options.get("reduction"), **options)


def narrow_strips():
    return mock.patch.multiple(triton, _STRIP_ELEMENTS=1, _NARROWEST_STRIP=256, _LONGEST_RUN=128)


@pytest.mark.parametrize("seed", machine.sampled(range(36), 5))
def test_random_cases_equal_optax(seed):
    rng = np.random.default_rng(seed)
    tokens = [(70,), (3, 47), (1,), (2, 1, 9), (), (2200,) if machine.HAS_GPU else (5,)][seed % 6]
    width, vocabulary = rng.choice([1, 20, 64, 136, 264]), rng.choice([2, 77, 512, 601])
    dtype = ("bfloat16", "float16", "float32", "bfloat16")[seed % 4]
    inputs, labels = problem(seed, tokens, int(width), int(vocabulary), dtype, rng.integers(2))
    options = {
        "softcap": rng.choice([None, 4.0]),
        "ignore_label": rng.choice([None, -100, 1]),
        "transpose_weight": bool(rng.integers(2)),
        "scale": (1, 0.5)[seed % 5 == 0],
        "reduction": (None, "sum", None, "mean")[seed // 6 % 4],
    }
    if options["transpose_weight"]:
        inputs["weight"] = inputs["weight"].T
    if options["ignore_label"]:
        labels = np.where(rng.random(tokens) < 0.3, options["ignore_label"], labels)
    machine.fill_free_memory_with_nan()
    with configuration(0), narrow_strips():
        actual = with_gradients(functools.partial(ours, labels=labels, **options), inputs)
    reference = functools.partial(plain, labels=labels, **options)
    # TF32 has the bits of float16, and truncates.
    naive = jax.tree.map(lambda x: x.astype("bfloat16" if dtype == "float32" else dtype), inputs)
    with jax.default_device(jax.devices("cpu")[0]):
        rounded = with_gradients(reference, jax.device_get(naive))
        exact = with_gradients(reference, jax.tree.map(lambda x: np.asarray(x, "f4"), inputs))
    assert jax.tree.map(jnp.result_type, actual[1]) == jax.tree.map(jnp.result_type, inputs)
    for found, *others in zip(*map(jax.tree.leaves, (actual, rounded, exact)), strict=True):
        if found.size < 1000:  # The naive loss is float32, but its logits were not.
            others[0] = others[0].astype(naive["x"].dtype)
        assert_as_good_as(found, *others)


def test_float32_at_the_highest_precision(kernels):
    inputs, labels = problem(0, (40,), 24, 150, "float32")
    with jax.default_matmul_precision("highest"):
        found, exact = (with_gradients(lambda x: f(x, labels), inputs) for f in (ours, plain))  # noqa: B023
    assert_same(found, exact, 1e-5)


@pytest.mark.parametrize("reduction", [None, "mean"])
@pytest.mark.parametrize(
    ("penalty", "dtype"),
    machine.sampled(
        [(-3.4e38, "bfloat16"), (-np.inf, "bfloat16"), (-1e30, "bfloat16"), (-1e9, "float16")], 4
    ),
)
def test_large_logits_and_hidden_columns(kernels, reduction, penalty, dtype):
    inputs, labels = problem(0, (9,), 16, 600, dtype)
    inputs["bias"] = jnp.where(jnp.arange(600) < 300, 3000.0, penalty)
    ours = functools.partial(forward, labels=labels % 300, reduction=reduction)
    expected = with_gradients(lambda x: ours(**x, implementation="xla"), inputs)
    assert_same(with_gradients(lambda x: ours(**x), inputs), expected)


@pytest.mark.parametrize("reduction", [None, "sum"])
def test_a_confident_tokens_gradient_does_not_cancel(kernels, reduction):
    weight = jnp.array([[8.0, 0.0]], jnp.bfloat16)
    loss = functools.partial(
        forward, jnp.ones((1, 1), jnp.bfloat16), labels=[0], reduction=reduction
    )
    gradient = jax.grad(lambda weight: loss(weight).sum())(weight).astype("f4")
    np.testing.assert_allclose(gradient, [[-np.exp(-8), np.exp(-8)]], 0.01)


@pytest.mark.parametrize(
    ("reduction", "scale"), [(None, 2.0**-20), (None, 2.0**17), ("sum", 2.0**15)]
)
def test_float16_keeps_small_and_large_gradients(kernels, reduction, scale):
    x, weight = jnp.full((1, 1), 2**-4, "f2"), jnp.array([[2**-4, 0, 0]], "f2")

    def gradient(implementation):
        loss = functools.partial(
            forward, x, weight, [2], reduction=reduction, implementation=implementation
        )
        return jax.grad(lambda bias: scale * loss(bias).sum())(jnp.array([0.0, -16, 0]))

    np.testing.assert_allclose(gradient("triton"), gradient("xla"), 0.3)
    assert gradient("triton").all()


def test_a_float16_mean_whose_sum_would_overflow():
    x, weight = np.full((300, 8), 300, "f2"), np.zeros((8, 8), "f2")
    loss = functools.partial(forward, x, labels=[0] * 300, reduction="mean", implementation=None)
    assert jax.grad(loss)(weight)[0, 0] == -262.5


def test_the_backward_function_of_a_sum_has_a_derivative(kernels):
    inputs, labels = problem(0, (5,), 8, 12, "float32")

    def by_hand(inputs):
        given = inputs | {"labels": labels, "reduction": "sum"}
        return vars(backward(1.0, *forward(**given, return_residual=True), **given))

    def second(first):
        return jax.grad(lambda x: sum((each**2).sum() for each in first(x).values()))(inputs)

    assert_same(second(by_hand), second(jax.grad(lambda x: plain(x, labels, reduction="sum"))))


@pytest.mark.skipif(machine.HAS_GPU, reason="it watches the interpreter")
@pytest.mark.parametrize("reduction", [None, "sum"])
def test_no_label_leads_outside_a_buffer(reduction):
    inputs, labels = problem(0, (5,), 20, 301)[0], np.array([-(2**31), 2**31 - 1, 301, -1, 300])
    with configuration(0), narrow_strips(), accesses_outside() as strays:
        jax.block_until_ready(
            with_gradients(lambda x: ours(x, labels, reduction=reduction), inputs)
        )
    assert strays
    assert not any(strays)


@pytest.mark.parametrize("implementation", ["triton", "xla"])
def test_a_wrong_label_or_a_nan_shows(kernels, implementation):
    inputs, _ = problem(0, (6,), 8, 10)
    inputs["x"] = inputs["x"].at[5, 0].set(jnp.nan)
    labels = np.array([9, 10, -1, 2**32, -100, 0])
    function = functools.partial(
        forward, labels=labels, ignore_label=-100, implementation=implementation
    )
    out, gradients = with_gradients(lambda inputs: function(**inputs), inputs)
    is_spoilt = [False, True, True, True, False, True]
    assert np.isnan(out).tolist() == np.isnan(gradients["x"]).all(1).tolist() == is_spoilt
    assert out[4] == 0
    assert not gradients["x"][4].any()
    assert np.isnan(function(**inputs | {"x": inputs["x"].at[5].set(0)}, reduction="sum"))
    assert function(**inputs, labels=np.full(6, -100), reduction="mean") == 0


@pytest.mark.parametrize(("tokens", "width"), [((0,), 8), ((3,), 0)])
def test_empty_arrays(kernels, tokens, width):
    inputs = {"x": jnp.ones((*tokens, width)), "weight": jnp.ones((width, 5))}
    (out, _), gradients = with_gradients(lambda x: ours(x, jnp.zeros(tokens, int)), inputs)
    np.testing.assert_allclose(out, np.full(tokens, np.log(5)), 1e-6)
    np.testing.assert_array_equal(gradients["weight"], np.zeros((width, 5)))


def test_the_backward_function_takes_the_cotangent_of_lse(kernels):
    (inputs, labels), options = problem(0, (9,), 16, 40), {"softcap": 3.0, "ignore_label": 7}
    labels[0] = 7
    d_out, d_lse = normal(5, (2, 9), "float32")
    results, pull_back = jax.vjp(lambda inputs: ours(inputs, labels, **options), inputs)
    gradients = backward(d_out, *results, **inputs, labels=labels, d_saved=d_lse, **options)
    assert_same(vars(gradients), *pull_back((d_out, d_lse)))


@pytest.mark.parametrize("style", ["shard_map", "backward", "explicit", "auto"])
def test_a_sharded_vocabulary(style):
    inputs, labels = problem(0, (2, 5), 16, 48)
    labels[0, 0] = -100
    specs = {"x": jax.P("x"), "weight": jax.P(None, "y"), "bias": jax.P("y")}
    options = {"ignore_label": -100, "softcap": 5.0}

    def mapped(function, *out_specs):
        return jax.shard_map(function, in_specs=(specs, jax.P("x")), out_specs=out_specs)

    def by_hand(inputs, labels):
        out, lse = ours(inputs, labels, axis_name="y", **options)
        found = backward(out, out, lse, **inputs, labels=labels, axis_name="y", **options)
        return out, vars(found)

    def both(function, inputs, labels):
        (out, lse), pull_back = jax.vjp(lambda inputs: function(inputs, labels), inputs)
        return out, *pull_back((out, jnp.zeros_like(lse)))

    with emulated_devices() as devices:
        inputs = jax.device_get(inputs)
        expected = both(functools.partial(ours, implementation="xla", **options), inputs, labels)
        kind = AxisType.Explicit if style == "explicit" else AxisType.Auto
        with jax.set_mesh(make_mesh(devices, (2, 2), kind)):
            arguments = jax.device_put((inputs, labels), (specs, jax.P("x")))
            function = functools.partial(ours, **options)
            if style == "shard_map":
                function = mapped(functools.partial(function, axis_name="y"), *[jax.P("x")] * 2)
            run = functools.partial(both, function)
            run = mapped(by_hand, jax.P("x"), specs) if style == "backward" else run
            assert_same(jax.jit(run)(*arguments), expected)
            assert collectives(run, *arguments) == {"all-reduce"}


def test_under_an_untracked_axis_the_backward_function_equals_vjp():
    inputs, labels = problem(0, (5,), 8, 12, "float32", has_bias=False)
    given = {"labels": labels, "axis_name": "y", "implementation": "xla"}

    def both(weight):
        out, pull_back = jax.vjp(functools.partial(forward, **given), inputs["x"], weight)
        _, lse = forward(inputs["x"], weight, **given, return_residual=True)
        found = backward(out, out, lse, inputs["x"], weight, **given)
        return (found.x, found.weight), pull_back(out)

    assert_same(*jax.vmap(both, 1, axis_name="y")(inputs["weight"].reshape(8, 2, 6)))


@pytest.mark.parametrize("specs", [(jax.P("y"), jax.P(None, "y"), jax.P("y")), (jax.P(),) * 3])
def test_an_axis_that_does_not_split_only_the_vocabulary_is_an_error(specs):
    mesh = make_mesh(jax.devices("cpu"), (1, 2), AxisType.Auto)
    function = functools.partial(forward, axis_name="y")
    with pytest.raises(ValueError, match="axis_name must split the weight"):
        mapped = jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=jax.P("y"))
        mapped(np.ones((4, 8), "f4"), np.ones((8, 6), "f4"), np.arange(4))


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("x", 1.0, ValueError),
        ("x", np.ones((3, 8), int), TypeError),
        ("weight", np.ones((5, 8), "f4"), ValueError),
        ("weight", np.ones((8, 0), "f4"), ValueError),
        ("weight", np.ones((8, 5), "f2"), TypeError),
        ("labels", np.ones(3), TypeError),
        ("labels", np.ones((3, 1), int), ValueError),
        ("bias", np.ones(8), ValueError),
        ("softcap", 0, ValueError),
        ("reduction", "max", ValueError),
        ("ignore_label", 0.5, TypeError),
        ("transpose_weight", 1, TypeError),
        ("axis_name", "nowhere", ValueError),
    ],
)
def test_errors_name_the_argument(name, value, error):
    given = {"x": np.ones((3, 8), "f4"), "weight": np.ones((8, 5), "f4"), "labels": [0, 1, 2]}
    with pytest.raises(error, match=f"^{name} must"):
        forward(**given | {name: value})


def test_its_kernels_compile():
    inputs, labels = problem(0, (300,), 72, 601)
    loss = functools.partial(ours, labels=labels, softcap=9.0)
    assert_compiles(
        jax.value_and_grad(lambda x: loss(x)[0].sum() + loss(x, reduction="sum")), inputs
    )


@pytest.mark.gpu
@pytest.mark.parametrize("reduction", [None, "sum"])
@pytest.mark.parametrize(
    ("tokens", "width"), [(300, 8), (300, 64), (64, 72), (65, 72), (9000, 520)]
)
def test_every_option_fits_at_the_sizes_where_tiles_change(reduction, tokens, width):
    inputs, labels = problem(0, (tokens,), width, 5003, "float16")
    options = {"labels": labels, "softcap": 9.0, "scale": 0.5, "reduction": reduction}
    found = [
        with_gradients(functools.partial(ours, implementation=name, **options), inputs)
        for name in ("triton", "triton", "xla")
    ]
    assert_same(found[0], found[1], 0)
    assert_same(found[0], found[2], 2**-8)


@pytest.mark.large
@pytest.mark.parametrize(
    ("transpose_weight", "reduction"), [(False, None), (True, None), (True, "sum")]
)
def test_over_four_billion_logits_in_little_memory(transpose_weight, reduction):
    tokens, width, vocabulary = 32768, 2048, 131072 + 8
    keys = jax.random.split(jax.random.key(0), 3)
    x = jax.random.normal(keys[0], (tokens, width), jnp.bfloat16)
    shape = (width, vocabulary)[:: -1 if transpose_weight else 1]
    weight = jax.random.normal(keys[1], shape, jnp.bfloat16) * 0.05
    labels = jax.random.randint(keys[2], (tokens,), 0, vocabulary)

    def both(implementation, x, weight, labels):
        options = {"transpose_weight": transpose_weight, "implementation": implementation}
        options |= {"reduction": reduction, "ignore_label": -1}
        out, pull_back = jax.vjp(
            lambda *a: forward(*a, labels.at[:-4096].set(-1), **options), x, weight
        )
        return jnp.atleast_1d(out), *pull_back(jnp.ones_like(out))

    program = jax.jit(both, static_argnums=0).lower("triton", x, weight, labels).compile()
    assert program.memory_analysis().temp_size_in_bytes < (2.2 if reduction else 1) * 2**30
    out, d_x, d_weight = program(x, weight, labels)
    expected = jax.jit(both, static_argnums=0)("xla", x[-4096:], weight, labels[-4096:])
    for a, b in zip((out[-4096:], d_x[-4096:], d_weight), expected, strict=True):
        a, b = a.astype("f4"), b.astype("f4")
        assert jnp.linalg.norm(a - b) < 2**-7 * jnp.linalg.norm(b)


@sampled_suite
class TestTransforms(TransformSuite):
    op = op.declare(2, False)
    implementation = "triton"
    options: ClassVar = {}

    @pytest.fixture(autouse=True)
    def _few_programs(self):
        with configuration(0):
            yield

    def inputs(self, seed):
        return problem(seed, (4, 6), 16, 24)[0]

    def arguments(self, inputs, implementation):
        labels = jnp.argmax(inputs["x"], -1)  # So that they are split as x is.
        return inputs | self.options | {"labels": labels, "implementation": implementation}

    def forward(self, inputs, implementation):
        return forward(**self.arguments(inputs, implementation))

    def backward(self, d_out, inputs, implementation):
        arguments = self.arguments(inputs, implementation)
        return vars(backward(d_out, *forward(**arguments, return_residual=True), **arguments))


@pytest.mark.thorough
class TestSumTransforms(TestTransforms):
    op = op.declare_sum(2, False)
    options: ClassVar = {"reduction": "sum"}
    shards_talk = True

    def forward(self, inputs, implementation):
        """Scaled, since the suite takes its sine."""
        total = super().forward(inputs, implementation) / 128
        return jax.lax.psum(total, self.shards)

    def backward(self, d_out, inputs, implementation):
        return super().backward(d_out / 128, inputs, implementation)

    def test_unwanted_gradients_are_not_computed(self):
        inputs = self.inputs(0)
        gradient = self.gradient(lambda x: self.kernel(inputs | {"x": x}))
        assert cudnn_jax.explain(gradient, inputs["x"])[-1].results == ("out", "x_gradient")

    def assert_runs_on_shards(self, function, placed):
        (choice,), x = cudnn_jax.explain(function, placed), placed["x"]
        assert choice.implementation == self.implementation
        assert choice.operands["x"].shape == x.sharding.shard_shape(x.shape)

    @property
    def shards(self):
        return tuple(set(AXES).intersection(jax.sharding.get_abstract_mesh().manual_axes))
