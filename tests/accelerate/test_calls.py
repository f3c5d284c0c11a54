"""What it takes and gives, what it looks through, and what it keeps."""

import functools
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AxisType

import cudnn_jax
from cudnn_jax import accelerate
from cudnn_jax._accelerate import check
from cudnn_jax._accelerate.rules import attention, norms
from tests.support.accelerated import assert_equal_in_float32, both_passes, report, swapped
from tests.support.compare import assert_same, normal
from tests.support.spellings import FOUND, causal, mean, mix, scores
from tests.support.transforms import collectives, emulated_devices, make_mesh

X = np.asarray(normal(0, (2, 24, 6, 16), "float32"))
BLOCK = [("norm", "rms_norm"), ("attention", "causal")]


def block(x, mask=None, mark=lambda x: x):
    y = mark(x * lax.rsqrt(mean(x * x) + 1e-6))
    mask = causal() if mask is None else mask
    return x + mark(mix(jax.nn.softmax(jnp.where(mask, scores(y, y), -1e30)), y))


def with_own_jvp(x, mask):
    function = jax.custom_jvp(lambda x, mask: block(x, mask))
    function.defjvp(lambda xs, tangents: (block(*xs), 3 * tangents[0]))
    return function(x, mask)


WRAPPERS = {
    "jit": jax.jit(jax.jit(block)),
    "vmap": lambda x, mask: jax.vmap(block, (1, None))(jnp.stack([x, -x], 1), mask),
    "scan": lambda x, mask: lax.scan(lambda x, w: (block(x * w, mask), w), x, jnp.ones(2))[0],
    "remat": jax.checkpoint(block),
    "cond": lambda x, mask: lax.cond(x.sum() > 0, lambda x, _: x, block, -abs(x) + 0.5, mask),
    "custom_jvp": with_own_jvp,
    "remat with a constant": jax.checkpoint(
        lambda x, mask: block(jax.jit(lambda x: x * X)(x), mask)
    ),
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_it_looks_through_a_transform_and_knows_the_mask_from_outside(name):
    def function(x):
        return WRAPPERS[name](x, causal())

    assert swapped(function, X) == BLOCK
    assert [each.op for each in report(function, X)] == ["rms_norm_forward", "sdpa_forward"]
    assert_equal_in_float32(function, [X])


def test_a_while_loop():
    def function(x):
        mask = causal()
        return lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, block(s[1], mask)), (0, x))[
            1
        ]

    assert swapped(function, X) == BLOCK
    assert_same(accelerate(function)(X), function(X), 2**-8)


def test_a_carried_mask_is_not_taken_for_its_first_value():
    def function(x):
        return lax.scan(lambda s, _: ((block(*s), s[1].T), None), (x, causal()), length=2)[0][0]

    assert ("attention", "dense mask") in swapped(function, X)
    assert_equal_in_float32(function, [X])


def test_one_body_with_two_masks():
    layer = jax.checkpoint(block)

    def function(x):
        return layer(layer(x, causal()), causal().T)

    assert_equal_in_float32(function, [X])


@pytest.mark.parametrize("style", ["auto", "explicit", "shard_map", "unchecked", "outer", "pmap"])
def test_it_runs_on_shards(style):
    spec = jax.P("x", None, "y")
    with emulated_devices() as devices:
        x = X.astype(jnp.bfloat16)
        expected = both_passes(block, [X])
        if style == "pmap":
            function = accelerate(jax.pmap(block, devices=devices[:2]))
            assert [each.op for each in cudnn_jax.explain(function, np.stack([x, x]))]
            return assert_same(function(np.stack([x, x]))[1], expected[0], 2**-5)
        mesh = make_mesh(
            devices, (2, 2), AxisType.Explicit if style == "explicit" else AxisType.Auto
        )
        mapped = functools.partial(
            jax.shard_map, in_specs=spec, out_specs=spec, check_vma=style != "unchecked"
        )
        with jax.set_mesh(mesh):
            function = accelerate(mapped(block) if style in ("shard_map", "unchecked") else block)
            function = mapped(function) if style == "outer" else function
            x = jax.device_put(x, spec)
            assert cudnn_jax.explain(function, x)[-1].operands["query"].shape == (1, 24, 3, 16)
            assert not collectives(function, x)
            assert_same(both_passes(function, [x]), expected, 2**-4)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_a_loss_over_a_sharded_vocabulary(kind):
    case = FOUND["one_sum_over_everything"]
    with emulated_devices() as devices:
        inputs = jax.device_get(case.inputs("float32"))
        expected = both_passes(case.function, inputs)
        with jax.set_mesh(make_mesh(devices, (2, 2), kind)):
            inputs = jax.device_put(inputs, [jax.P("x"), jax.P(None, "y"), jax.P("x")])
            (choice,) = report(case.function, *inputs)
            assert choice.operands["weight"].shape == (32, 28)
            assert_same(both_passes(accelerate(case.function), inputs), expected)


def test_names_and_sharding_constraints_stay():
    with jax.set_mesh(make_mesh(jax.devices("cpu"), (2, 2), AxisType.Auto)):

        def mark(x):
            y = checkpoint_name(lax.with_sharding_constraint(x, jax.P("x")), "mine")
            return (y * jnp.full((1, 1, 1, 16), 0.5)).astype(jnp.bfloat16).astype(x.dtype)

        function = functools.partial(block, mark=mark)
        assert swapped(function, X) == BLOCK
        text = str(jax.make_jaxpr(accelerate(function))(X))
    assert text.count("name=mine") == text.count("sharding_constraint") == 2


def test_a_remat_policy_stays():
    policy = jax.checkpoint_policies.save_only_these_names("sdpa")

    def forward_calls(policy):
        loss = accelerate(lambda x: jnp.sin(jax.checkpoint(block, policy=policy)(x)).sum())
        return str(jax.make_jaxpr(jax.grad(loss))(X)).count("= sdpa_forward[")

    assert (forward_calls(policy), forward_calls(None)) == (1, 2)


def test_pytrees_and_values_that_are_not_arrays():
    def function(tree, *, mode, flag=None):
        return {"y": block(tree["x"][0]) * tree["n"], "mode": mode, "none": flag, "one": 1}

    found = accelerate(function)({"x": [jnp.asarray(X)], "n": 2}, mode="train")
    assert_same(found.pop("y"), 2 * block(X), 2**-8)
    assert found == {"mode": "train", "none": None, "one": 1}
    with pytest.raises(TypeError, match="fn must be callable"):
        accelerate(3)


def test_effects_keep_their_order():
    seen = []

    def function(x):
        jax.debug.callback(lambda: seen.append(1), ordered=True)
        ref = jax.new_ref(block(x))
        ref[...] *= 2
        jax.debug.callback(lambda: seen.append(2), ordered=True)
        return block(ref[...])

    assert_same(jax.jit(accelerate(function))(X), block(2 * block(X)), 2**-7)
    jax.effects_barrier()
    assert seen == [1, 2]


def test_nnx_state_is_updated_and_weights_are_never_stale():
    def make():
        rngs = nnx.Rngs(0)
        return nnx.Sequential(
            nnx.RMSNorm(16, rngs=rngs), nnx.BatchNorm(16, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
        )

    ours, stock = make(), make()
    fast = accelerate(ours)
    for _ in range(2):
        assert_same(fast(X), stock(X), 1e-4)
        for model in (ours, stock):
            model.layers[0].scale[...] *= jnp.arange(16.0) - 4
    for model, wrap in ((ours, accelerate), (stock, lambda f: f)):
        nnx.jit(nnx.grad(wrap(lambda model, x: model(x).sum())))(model, X)
    assert_same(
        *(nnx.state(model, (nnx.BatchStat, nnx.RngCount), ...)[0] for model in (ours, stock)), 1e-4
    )


@pytest.mark.parametrize(
    "call",
    [
        lambda model: accelerate(model.__call__)(X),
        lambda model: accelerate(functools.partial(nnx.BatchNorm.__call__, model))(X),
        lambda model: accelerate(lambda tree: tree["models"][0](X))({"models": [model]}),
    ],
)
def test_nnx_state_is_found_in_methods_and_trees(call):
    call(model := nnx.BatchNorm(16, momentum=0, rngs=nnx.Rngs(0)))
    assert_same(model.mean[...], X.mean((0, 1, 2)), 1e-4)


def test_under_strict_promotion():
    case = FOUND["learnt_temperature"]
    with jax.numpy_dtype_promotion("strict"):
        assert (
            both_passes(accelerate(case.function), case.inputs("bfloat16"))[0].dtype == "bfloat16"
        )


def test_a_change_that_would_be_lost_is_an_error():
    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="not its attributes"):
        accelerate(lambda model, x: setattr(model, "x", nnx.Intermediate(x)))(model, X)


def test_with_xla_nothing_is_swapped_and_forward_mode_works():
    with cudnn_jax.config(implementation="xla"):
        assert not swapped(block, X)
        assert_same(*(jax.jvp(f, (X,), (X,)) for f in (accelerate(block), block)), 0)


def test_around_a_gradient_everything_stays():
    gradient = jax.grad(lambda x: block(x).sum())
    assert {each.pattern for each in report(gradient, X).left} == {"attention", "norm"}
    assert_same(accelerate(gradient)(X), gradient(X), 2**-8)


def test_the_report_has_source_lines():
    text = repr(report(block, X))
    assert re.search(r"swapped norm at .*test_calls.py:\d+.*: rms_norm\n", text)
    assert "\nsdpa_forward: " in text


@pytest.mark.parametrize("shape", [(0, 24, 6, 16), "b, 24, 6, 16"])
def test_empty_and_symbolic_shapes_are_left(shape):
    x = jax.ShapeDtypeStruct(
        jax.export.symbolic_shape(shape) if isinstance(shape, str) else shape, "f4"
    )
    assert "sdpa" not in str(jax.make_jaxpr(accelerate(block))(x))


def test_float64_is_left():
    with jax.enable_x64():
        found = report(block, np.float64(X))
        assert not found.swapped
        assert {each.text for each in found.left} == {"no kernel takes float64"}
        assert swapped(block, X) == BLOCK
        assert not swapped(lambda x: block(x.astype("f8")).astype("f4"), X)


@pytest.mark.parametrize(
    ("module", "name", "spoil", "reason"),
    [
        (attention, "_attend", lambda x: x * 1.01, "values"),
        (attention, "_attend", lambda x: x[:, ::-1], "values"),
        (norms, "_normalize", lambda x: 2 * x - lax.stop_gradient(x), "gradients"),
    ],
)
def test_the_check_stops_a_rule_that_is_wrong(module, name, spoil, reason):
    right = getattr(module, name)
    with mock.patch.object(module, name, lambda *a, **k: list(map(spoil, right(*a, **k)))):
        assert {each.text for each in report(block, X).left} == {
            f"on small random inputs, ours gives other {reason}"
        }
        assert_equal_in_float32(block, [X])


def test_equal_layers_are_checked_once():
    check._verdicts.cache_clear()
    jax.eval_shape(accelerate(lambda x: block(block(block(x)))), X)
    assert check._verdicts.cache_info().currsize == 2


@pytest.mark.parametrize("seed", range(8))
def test_random_layouts_and_bands(seed):
    rng = np.random.default_rng(seed)
    sizes = dict(zip("bkgtshv", rng.choice([1, 2, 3, 6], 7).tolist(), strict=True))
    sizes |= {"t": int(rng.integers(7, 12)), "s": int(rng.integers(7, 12)), "h": 4}
    q, k, v, logits, out = (
        "".join(rng.permutation(list(x))) for x in ("bkgth", "bksh", "bksv", "bkgts", "bkgtv")
    )
    before, after = rng.integers(-1, 6, 2).tolist()

    def function(*arrays):
        i, j = (
            lax.broadcasted_iota(int, [sizes[x] for x in logits], logits.index(x)) for x in "ts"
        )
        found = jnp.einsum(f"{q},{k}->{logits}", *arrays[:2])
        found = jnp.where((j >= i - before) & (j - i <= after + 2), found, -1e9)
        return jnp.einsum(
            f"{logits},{v}->{out}", jax.nn.softmax(found, logits.index("s")), arrays[2]
        )

    inputs = [normal(seed, [sizes[x] for x in each], "f4") for seed, each in enumerate((q, k, v))]
    ((pattern, text),) = swapped(function, *inputs)
    assert pattern == "attention"
    assert "window" in text
    assert "dense" not in text
    assert_equal_in_float32(function, inputs)
