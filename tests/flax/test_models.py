"""Whole models with the import changed: checkpoints, meshes and clusters."""

import functools
import socket
from concurrent.futures import ThreadPoolExecutor

import flax.linen as nn
import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from jax.sharding import AxisType

import cudnn_jax
from tests.support import machine
from tests.support.compare import assert_same, normal
from tests.support.layers import OURS, both_apis, build, step, trained
from tests.support.transforms import COLLECTIVE, emulated_devices, make_mesh


def every_layer(module, x, seed):
    """The variables of a model, and its function of them."""
    layers = [
        ("Conv", 8, (3,)),
        ("ConvTranspose", 8, (3,)),
        ("Dense", 8),
        ("GroupNorm", 2),
        *((name,) for name in ("BatchNorm", "LayerNorm", "RMSNorm", "InstanceNorm")),
    ]
    if module in (nn, OURS[nn]):

        class Model(module.Module):
            @module.compact
            def __call__(self, x):
                for name, *arguments in layers:
                    x = getattr(module, name)(*arguments or [True] * (name == "BatchNorm"))(x)
                return module.MultiHeadAttention(2)(module.MultiHeadDotProductAttention(2)(x))

        return jax.jit(Model().init)(jax.random.key(seed), x), Model().apply

    rngs = module.Rngs(seed)
    model = module.Sequential(
        *(
            getattr(module, n.replace("Dense", "Linear"))(8, *rest, rngs=rngs)
            for n, *rest in layers
        ),
        module.MultiHeadAttention(2, 8, decode=False, rngs=rngs),
    )
    model.eval()
    graph, state = module.split(model)
    return state, lambda state, x: module.merge(graph, state)(x)


@both_apis
def test_orbax_checkpoint_moves_both_ways(api, tmp_path):
    x = normal(0, (2, 6, 8), "float32")
    with cudnn_jax.config(implementation="xla"), ocp.StandardCheckpointer() as checkpointer:
        models = [every_layer(module, x, seed) for seed, module in enumerate((api, OURS[api]))]
        models = [(variables, jax.jit(apply)) for variables, apply in models]
        for name, ((saved, write), (blank, read)) in {"in": models, "out": models[::-1]}.items():
            checkpointer.save(tmp_path / name, saved := trained(saved))
            checkpointer.wait_until_finished()
            assert_same(
                read(checkpointer.restore(tmp_path / name, blank), x), write(saved, x), 2**-7
            )


def test_linen_keeps_sharding_annotations():
    def specs(module):
        kernel = nn.with_partitioning(nn.initializers.ones, ("x", "y"))
        scale = nn.with_logical_partitioning(nn.initializers.ones, ("embed",))
        model = nn.Sequential(
            [module.Dense(8, kernel_init=kernel), module.RMSNorm(scale_init=scale)]
        )
        variables = model.init(jax.random.key(0), x := jnp.ones((2, 8)))
        return nn.get_partition_spec(variables), model.apply(variables, x).tolist()

    with cudnn_jax.config(implementation="xla"):
        assert specs(OURS[nn]) == specs(nn)


class Transformer(nnx.Module):
    """With FSDP over "x", and tensor parallelism over "y"."""

    def __init__(self, module):
        def sharded(*spec):
            return nnx.with_partitioning(nnx.initializers.lecun_normal(), spec)

        common = {"dtype": "bfloat16", "rngs": nnx.Rngs(0)}
        self.is_fused = module is not nnx
        fused = {"activation": "gelu"} if self.is_fused else {}
        self.norms = nnx.List([module.LayerNorm(32, **common), module.RMSNorm(32, **common)])
        inits = {"kernel_init": sharded("x", "y", None), "out_kernel_init": sharded("y", None, "x")}
        self.attention = module.MultiHeadAttention(4, 32, use_bias=False, **inits, **common)
        self.up = module.Linear(32, 64, kernel_init=sharded("x", "y"), **fused, **common)
        self.down = module.Linear(64, 32, kernel_init=sharded("y", "x"), **common)

    def __call__(self, x):
        x += self.attention(self.norms[0](x), is_causal=True, decode=False)
        x = jax.lax.with_sharding_constraint(x, jax.P("x"))
        hidden = self.up(self.norms[1](x))
        return x + self.down(hidden if self.is_fused else jax.nn.gelu(hidden))


def convolutional(module):
    common = {"dtype": "bfloat16", "rngs": nnx.Rngs(0)}
    return nnx.Sequential(
        module.Conv(32, 16, 3, use_bias=False, **common),
        module.BatchNorm(16, **common),
        functools.partial(module.avg_pool, window_shape=(2,)),
        module.Conv(16, 32, 3, **common),
        module.GroupNorm(32, 2, **common),
    )


@pytest.mark.filterwarnings("error::cudnn_jax.GatherWarning")
@pytest.mark.parametrize("model", [Transformer, convolutional])
def test_sharded_step_has_no_more_collectives_than_flaxs(model):
    def run(module):
        graph, params, state = nnx.split(model(module), nnx.Param, ...)

        def apply(params, state, x):
            merged = nnx.merge(graph, params, state, copy=True)
            return merged(x), nnx.split(merged, nnx.Param, ...)[2]

        operands = params, state, jax.device_put(normal(0, (4, 8, 32)), jax.P("x"))
        params, state, x = jax.tree.map(lambda x: x.sharding, operands)
        whole = jax.jit(functools.partial(step, apply), out_shardings=(x, state, (params, x)))
        program = whole.lower(*operands).compile()
        return program(*operands), COLLECTIVE.findall(program.as_text())

    with emulated_devices() as devices, jax.set_mesh(make_mesh(devices, (2, 2), AxisType.Auto)):
        (actual, ours), (expected, flaxs) = run(OURS[nnx]), run(nnx)
    assert 0 < len(ours) <= len(flaxs), (sorted(ours), sorted(flaxs))
    assert_same(actual, expected, 2**-4)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_gather_warns(axis_type):
    with emulated_devices() as devices:
        layer = build(OURS[nnx], "Dense", x := normal(0, (4, 16)), 8, activation="relu")
        with jax.set_mesh(make_mesh(devices, (2, 2), axis_type)):
            words = r'matmul cannot split a along its axis -1.* axis "y"'
            with pytest.warns(cudnn_jax.GatherWarning, match=words):
                jax.jit(layer.apply)(*layer[:2], jax.device_put(x, jax.P("x", "y")))


def test_out_sharding():
    with emulated_devices() as devices:
        layer = build(OURS[nnx], "Dense", x := normal(0, (4, 16)), 8, activation="relu")
        with jax.set_mesh(make_mesh(devices, (2, 2), AxisType.Explicit)):
            out, _ = layer.apply(*layer[:2], x, out_sharding=jax.P("x", "y"))
        assert jax.typeof(out).sharding.spec == jax.P("x", "y")


CLUSTER = """
import hashlib, sys
import jax, numpy as np
import cudnn_jax
from cudnn_jax.flax import nnx

address, process = sys.argv[1], int(sys.argv[2])
jax.distributed.initialize(address, 2, process, coordinator_bind_address=address)
x = np.random.default_rng(0).standard_normal((4, 8, 16), np.float32)
common = {"dtype": "bfloat16", "rngs": nnx.Rngs(0)}
graph, state = nnx.split(
    nnx.Sequential(
        nnx.Linear(16, 16, activation="gelu", **common),
        nnx.BatchNorm(16, **common),
        nnx.MultiHeadAttention(2, 16, decode=False, **common),
    )
)
state = jax.tree.map(np.asarray, state)
loss = lambda state, x: jax.numpy.square(nnx.merge(graph, state, copy=True)(x).astype(float)).mean()
step = jax.value_and_grad(loss)
flat = lambda tree: np.concatenate([np.ravel(np.asarray(x)) for x in jax.tree.leaves(tree)])
with cudnn_jax.config(implementation="xla"):
    expected = flat(jax.jit(step)(state, x))
with cudnn_jax.testing.emulate(), jax.set_mesh(jax.make_mesh((2,), ("data",))):
    own = jax.make_array_from_process_local_data(jax.P("data"), np.split(x, 2)[process])
    lowered = jax.jit(step).lower(state, own)
    actual = flat(lowered.compile()(state, own))
error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
print(hashlib.sha256(lowered.as_text().encode()).hexdigest(), error)
"""


def test_two_processes_lower_one_program_and_get_the_whole_batchs_gradients():
    with socket.create_server(("127.0.0.1", 0)) as unused:
        address = f"127.0.0.1:{unused.getsockname()[1]}"

    def run(process):
        output = machine.run_python(
            CLUSTER, address, process, JAX_PLATFORMS="cpu", PYTHONHASHSEED=process
        )
        return output.stdout.split()[-2:]

    with ThreadPoolExecutor() as pool:
        (first, error), (second, _) = pool.map(run, (0, 1))
    assert first == second and float(error) < 2**-6


MOCK_CLUSTER = """
import jax
import cudnn_jax
from cudnn_jax.flax import nnx

jax.config.update("jax_mock_gpu_topology", "1x4x1")
common = {"dtype": "bfloat16", "rngs": nnx.Rngs(0)}
layers = nnx.RMSNorm(128, **common), nnx.MultiHeadAttention(2, 128, decode=False, **common)
graph, state = nnx.split(nnx.Sequential(*layers))
step = jax.jit(jax.grad(lambda state, x: nnx.merge(graph, state)(x).astype(float).sum()))
for kind in (jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit):
    mesh = jax.sharding.Mesh(jax.devices(), "data", axis_types=(kind,))
    with jax.set_mesh(mesh):
        typed = lambda shape, *spec: jax.ShapeDtypeStruct(shape, "float32", sharding=jax.P(*spec))
        types = jax.tree.map(lambda x: typed(x.shape), state), typed((8, 256, 128), "data")
        text = step.lower(*types).compile().as_text()
        choices = cudnn_jax.explain(step, *types)
    assert "all-reduce" in text and "all-gather" not in text and "cudnn_jax_step" in text
    assert {c.implementation for c in choices} == {"cudnn", "triton"}, choices
    assert {c.operands["query"].shape[0] for c in choices if "query" in c.operands} == {2}
"""


@pytest.mark.gpu
def test_step_for_four_gpus_compiles_on_one():
    machine.run_python(MOCK_CLUSTER)
