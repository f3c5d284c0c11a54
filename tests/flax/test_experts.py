import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import cudnn_jax
from cudnn_jax.flax import nnx
from tests.support import grouped, machine
from tests.support.compare import assert_same, normal
from tests.support.own_kernels import with_gradients
from tests.support.transforms import emulated_devices, make_mesh

X = normal(0, (4, 96 if machine.HAS_GPU else 6, 16), "float32")
BIASED = {"use_bias": True, "bias_init": nnx.initializers.normal(1)}


def make(**options):
    return nnx.MixtureOfExperts(16, 24, 4, 2, **options, rngs=nnx.Rngs(0))


def every_expert(layer, x, routing=None):
    """Runs all experts on all tokens, and weighs most with 0."""

    def affine(name, y, letters):
        y = jnp.einsum(letters, y, getattr(layer, f"{name}_kernel")[...], precision="highest")
        return y + getattr(layer, f"{name}_bias")[...][None, None] if layer.use_bias else y

    if routing is None:
        shares = jax.nn.softmax(affine("router", x, "btd,de->bte"))
        shares *= shares >= jnp.sort(shares)[..., -layer.top_k, None]
        shares /= shares.sum(-1, keepdims=True) if layer.normalize_weights else 1
    else:
        shares = (jax.nn.one_hot(routing.experts, 4) * routing.weights[..., None]).sum(2)
    gate, up = (affine(name, x, "btd,edf->btef") for name in ("gate", "up"))
    is_swiglu = layer.activation == "silu"
    hidden = jax.nn.silu(gate) * up if is_swiglu else grouped.clamped_swiglu(gate, up)
    return (affine("down", hidden, "btef,efd->bted") * shares[..., None]).sum(2)


def both(function, layer, x=X):
    graph, state = nnx.split(layer)
    return with_gradients(lambda z: function(nnx.merge(graph, z[0]), z[1]), (state, x))


@pytest.mark.parametrize(
    "options",
    [{}, {"normalize_weights": False, "activation": "clamped_swiglu", **BIASED}],
    ids=["mixtral", "biased"],
)
def test_it_is_the_weighted_sum_of_every_expert(options, kernels):
    layer = make(**options, precision="highest", implementation="triton")
    assert_same(both(type(layer).__call__, layer), both(every_expert, layer), 1e-5)


def test_a_routing_of_ones_own_may_crowd_an_expert_or_skip_tokens(kernels):
    experts = jnp.tile(jnp.array([2, 2, -1, 4]), (*X.shape[:2], 1)).at[0].set(-1)
    routing = nnx.Routing(experts, normal(1, experts.shape, "float32"))
    layer = make(dtype=jnp.bfloat16, implementation="triton", **BIASED)
    actual = both(lambda layer, x: layer(x, routing), layer)
    assert actual[0].dtype == jnp.bfloat16 and not actual[0][0].any()
    exact = both(lambda layer, x: every_expert(layer, x, routing), layer)
    used = lambda z: (z[0], z[1][1], {n: x for n, x in z[1][0].items() if "router" not in n})  # noqa: E731
    assert_same(used(actual), used(exact))


@pytest.mark.parametrize("shape", [(16,), (0, 16), (2, 0, 16)], ids=str)
def test_one_token_or_none(shape):
    assert make()(jnp.ones(shape)).shape == shape


def test_vmap_and_second_derivatives(kernels):
    layer = make(precision="highest")
    assert_same(jax.vmap(layer)(X), every_expert(layer, X), 1e-5)

    def penalty(f):
        return jax.jit(jax.grad(lambda x: jnp.square(jax.grad(lambda x: f(x).sum())(x)).sum()))(X)

    assert_same(penalty(layer), penalty(lambda x: every_expert(layer, x)), 1e-4)


def test_no_buffer_has_a_copy_of_the_tokens_for_each_expert(kernels):
    layer = nnx.eval_shape(lambda: nnx.MixtureOfExperts(8, 8, 64, 2, rngs=nnx.Rngs(0)))
    graph, state = nnx.split(layer)
    step = jax.jit(jax.grad(lambda state, x: nnx.merge(graph, state)(x).sum(), (0, 1)))
    program = step.lower(state, jax.ShapeDtypeStruct((1000, 8), "float32")).compile().as_text()
    sizes = [np.prod(list(map(int, s.split(",")))) for s in re.findall(r"32\[([\d,]+)\]", program)]
    assert max(sizes) == 1000 * 64  # The logits.


def test_forward_mode_as_plain_jax():
    layer = make(precision="highest", implementation="xla")
    assert_same(*(jax.jvp(f, (X,), (X,)) for f in (layer, lambda x: every_expert(layer, x))), 1e-5)


def test_export_for_any_number_of_tokens():
    layer, shape = make(precision="highest", **BIASED), jax.export.symbolic_shape("b, t, 16")
    with cudnn_jax.config(implementation="xla"):
        exported = jax.export.export(jax.jit(lambda x: layer(x)))(
            jax.ShapeDtypeStruct(shape, X.dtype)
        )
    for x in (X, X[:1, :1]):
        assert_same(exported.call(x), every_expert(layer, x), 1e-5)


def specs(state, experts, router=None):
    def spec(path, _):
        name = path[0].key
        return (router or P()) if name == "router_kernel" else P() if "router" in name else experts

    return jax.tree.map_with_path(spec, state)


def placed(layer, experts, router=None):
    graph, state = nnx.split(layer)
    return nnx.merge(graph, jax.device_put(state, specs(state, experts, router)))


@pytest.mark.parametrize("check_vma", [True, False])
def test_experts_under_shard_map(check_vma):
    with emulated_devices() as devices:
        layer = make(axis_name="x", precision="highest", **BIASED)
        graph, state = nnx.split(layer)
        mapped = jax.shard_map(
            lambda state, x: nnx.merge(graph, state)(x),
            mesh=make_mesh(devices, (2, 2), AxisType.Auto),
            in_specs=(specs(state, P("x")), P(("y", "x"))),
            out_specs=P(("y", "x")),
            check_vma=check_vma,
        )
        actual = with_gradients(lambda z: mapped(*z), (state, np.asarray(X)))
        assert_same(actual, both(every_expert, layer, np.asarray(X)), 1e-5)


@pytest.mark.parametrize(
    ("axis_type", "tokens", "experts"),
    [
        (AxisType.Auto, P("x"), P("y")),
        (AxisType.Explicit, P(("x", "y")), P("y")),
        (AxisType.Explicit, P("x", "y"), P(None, "x")),
    ],
    ids=str,
)
def test_mesh(axis_type, tokens, experts):
    with emulated_devices() as devices:
        layer = make(precision="highest", **BIASED)
        exact = both(every_expert, layer, np.asarray(X))
        with jax.set_mesh(make_mesh(devices, (2, 2), axis_type)):
            layer = placed(layer, experts)
            x = jax.device_put(np.asarray(X), tokens)
            actual = both(type(layer).__call__, layer, x)
            assert_same(actual, exact, 1e-5)
            if axis_type == AxisType.Explicit:
                assert actual[0].sharding.is_equivalent_to(x.sharding, 3)
                rows = cudnn_jax.explain(lambda f, x: f(x), layer, x)[0].operands["a"].shape[1]
                assert rows == X[..., 0].size // (1 if experts == P("y") else 2)


@pytest.mark.parametrize("router", [P("y"), P(None, "y")], ids=str)
def test_vmap_and_a_sharded_router_on_an_explicit_mesh(router):
    with emulated_devices() as devices:
        layer, x = make(precision="highest"), np.asarray(X)
        exact = both(every_expert, layer, x)
        with jax.set_mesh(make_mesh(devices, (2, 2), AxisType.Explicit)):
            layer, x = placed(layer, P("y"), router), jax.device_put(x, P("x", None, "y"))
            assert_same(both(lambda layer, x: jax.vmap(layer)(x), layer, x), exact, 1e-5)


def test_a_partly_manual_mesh_is_refused():
    with emulated_devices() as devices, jax.set_mesh(make_mesh(devices, (2, 2), AxisType.Explicit)):
        graph, state = nnx.split(placed(make(axis_name="x"), P("x")))
        mapped = jax.shard_map(
            lambda state, x: nnx.merge(graph, state)(x),
            in_specs=(specs(state, P("x")), P("x")),
            out_specs=P("x"),
            axis_names={"x"},
        )
        with pytest.raises(ValueError, match="must take all the mesh's Explicit axes"):
            jax.jit(mapped)(state, jax.device_put(np.asarray(X), P("x", "y")))


def test_whole_experts_on_each_device_are_refused():
    with emulated_devices() as devices, pytest.raises(ValueError, match="split evenly over the 2"):
        mesh = make_mesh(devices, (2, 1), AxisType.Auto)
        jax.shard_map(make(axis_name="x"), mesh=mesh, in_specs=P("x"), out_specs=P("x"))(
            np.asarray(X)
        )


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("top_k", lambda: nnx.MixtureOfExperts(8, 8, 2, 3, rngs=nnx.Rngs(0))),
        ("activation", lambda: make(activation="swiglu")),
        ("inputs", lambda: make()(X[..., 1:])),
        ("routing", lambda: make()(X, make().route(X[0]))),
        ("routing", lambda: make()(X, (X, X))),
        ("routing.experts", lambda: make()(X, nnx.Routing(X, X))),
    ],
)
def test_the_error_names_the_argument(name, call):
    with pytest.raises((TypeError, ValueError), match=rf"^{name} "):
        call()
