import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from cudnn_jax import ops
from cudnn_jax.ops._sdpa.op import BLOCK_SPARSE
from tests.support import machine
from tests.support.attention import Case, assert_matches, cotangents_for, ours, visible
from tests.support.compare import assert_same, normal
from tests.support.score_mods import SCORE_MODS
from tests.support.transforms import TransformSuite, collectives, emulated_devices, make_mesh

pytestmark = pytest.mark.usefixtures("kernels")

attend = functools.partial(ops.block_sparse_attention_forward_jax, implementation="triton")


def seen_by_loops(case, block_indices, block_size, block_counts=2**30, block_sizes=2**30, **_):
    seen = np.zeros(case.logits_shape(), bool)
    rows, columns = (-(-size // block_size) for size in seen.shape[2:])
    heads = seen.shape[:2]
    indices = np.broadcast_to(block_indices, (*heads, rows, block_indices.shape[-1]))
    counts, sizes = (
        np.broadcast_to(block_counts, (*heads, rows)),
        np.broadcast_to(block_sizes, (*heads, columns)),
    )
    for b, n, row in itertools.product(*map(range, counts.shape)):
        for column in indices[b, n, row, : max(counts[b, n, row], 0)].tolist():
            if 0 <= column < columns:
                first, size = column * block_size, np.clip(sizes[b, n, column], 0, block_size)
                seen[b, n, row * block_size : (row + 1) * block_size, first : first + size] = True
    return seen


@pytest.mark.parametrize("seed", machine.sampled(range(15), 5))
def test_random_lists(seed):
    """They repeat blocks, and hold numbers far out of range."""
    rng = np.random.default_rng(seed)
    size = (64, 128)[seed % 2]
    case = Case(
        queries=int(rng.choice([1, 2 * size, 2 * size + 9])),
        keys=int(rng.choice([30, 3 * size, 3 * size + 1])),
        heads=2,
        key_heads=int(rng.choice([1, 2])),
        head_dim=int(rng.choice([64, 96, 128])),
    )
    rows, columns = (-(-length // size) for length in (case.queries, case.keys))

    def shape(*last):
        return (*case.logits_shape(rng.choice(["bn", "n", "b", ""]))[:2], *last)

    indices = rng.integers(-1, columns + 1, shape(rows, 3), np.int32)
    indices[rng.random(indices.shape) < 0.1] = rng.choice([-(2**31), 2**31 - 1, 2**25])
    options = {"block_indices": indices, "block_size": size}
    if seed % 3 or seed == 6:
        options["block_counts"] = rng.integers(-1, 5, shape(rows), np.int32)
    if seed % 4 in (1, 2):
        options["block_sizes"] = rng.integers(-9, size + 40, shape(columns), np.int32)
    if seed == 9:
        options["score_mod"] = SCORE_MODS["causal"]
    seen = visible(case.logits_shape(), options | {"mask": seen_by_loops(case, **options)})
    implementation = "xla" if seed == 6 else "triton"
    assert_matches(case.inputs(), options, seen=seen, implementation=implementation)


def test_other_blocks_are_not_visited():
    """A weight of 0 would not stop their NaN."""
    case = Case(batch=1, queries=128, keys=192, heads=1)
    inputs, options = (
        case.inputs(),
        {"block_indices": np.array([[2, 0], [0, -1]]), "block_size": 64},
    )
    spoilt = inputs | {name: inputs[name].at[:, 64:128].set(jnp.nan) for name in ("key", "value")}
    seen = seen_by_loops(case, **options)
    assert_matches(spoilt, options, seen=seen, oracle_inputs=inputs, implementation="triton")


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_each_shard_gets_its_own_lists(axis_type):
    inputs = Case(queries=128, keys=128, heads=2, head_dim=16).inputs()
    indices = np.random.default_rng(0).integers(0, 2, (2, 2, 2, 1))

    def run(inputs, indices, implementation="triton"):
        cotangents = jnp.ones_like(inputs["query"]), None
        return ours(inputs, {"block_indices": indices}, cotangents, False, implementation)

    expected = run(inputs, indices, "xla")
    with emulated_devices() as devices, jax.set_mesh(mesh := make_mesh(devices, (2, 2), axis_type)):
        inputs = jax.device_put(inputs, NamedSharding(mesh, P("x", None, "y")))
        indices = jax.device_put(indices, NamedSharding(mesh, P("x", "y")))
        assert not collectives(run, inputs, indices)
        results = [jax.jit(run, static_argnums=2)(inputs, indices, n) for n in ("triton", "xla")]
    assert_same(results, [expected] * 2)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"block_size": 32}, ValueError, r"block_size must be one of \(64, 128\)"),
        ({"block_size": 64.0}, TypeError, "block_size must be an int"),
        ({"block_indices": np.zeros(2, int)}, ValueError, "block_indices must end in"),
        ({"block_indices": np.zeros((3, 1), int)}, ValueError, "block_indices must broadcast"),
        ({"block_indices": np.zeros((2, 2), bool)}, TypeError, "block_indices must hold integers"),
        ({"block_counts": np.zeros(3, int)}, ValueError, "block_counts must broadcast"),
        ({"block_sizes": np.zeros(3, int)}, ValueError, "block_sizes must broadcast"),
        ({"query": jnp.zeros((2, 128, 4, 64), jnp.float8_e5m2)}, TypeError, "query must have"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        attend(**Case().inputs() | {"block_indices": np.zeros((2, 1), int)} | arguments)


def test_no_slot_gives_zeros():
    inputs, options = Case().inputs(), {"block_indices": np.zeros((2, 0), int)}
    results = ours(inputs, options, cotangents_for(inputs), False, "triton")
    assert (results.pop("lse") == -np.inf).all()
    assert not any(x.any() for x in results.values())


@pytest.mark.thorough
class TestTransforms(TransformSuite):
    op, implementation = BLOCK_SPARSE, "triton"
    indices = np.array([[1]])

    def inputs(self, seed):
        shapes = {"query": (2, 16, 4, 16), "key": (2, 80, 2, 16), "value": (2, 80, 2, 16)}
        return {name: normal([seed, i], shape) for i, (name, shape) in enumerate(shapes.items())}

    def forward(self, inputs, implementation):
        return attend(**inputs, block_indices=self.indices, implementation=implementation)

    def backward(self, d_out, inputs, implementation):
        others = {"block_indices": self.indices, "implementation": implementation}
        out, lse = attend(**inputs, **others, return_residual=True)
        gradients = ops.block_sparse_attention_backward_jax(d_out, out, lse, **inputs, **others)
        return {name: getattr(gradients, name) for name in inputs}
