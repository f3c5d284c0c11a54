"""Kernel steps, on an op that is declared in a few lines."""

import dataclasses
import functools
import json
import os
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import cudnn_jax
from cudnn_jax import ops
from cudnn_jax._primitive import apply, tuning
from cudnn_jax._primitive.declaration import Op, Pass
from cudnn_jax._runtime import kernels
from cudnn_jax._runtime.step import Unsupported
from tests.support import machine
from tests.support.compare import assert_same, normal
from tests.support.own_kernels import with_gradients

X = np.asarray(normal(0, (100, 64), "float32"))


def step(block=32, factor=2.0, **more):
    grid, arrays = [kernels.blocks(len(X), block)], ({"x": X}, {"out": X})
    constants = {"ROWS": len(X), "BLOCK": block, "FACTOR": factor} | more
    return kernels.step("tests.support.toy_kernels:scale", *arrays, grid, **constants)


def launch(arrays, factors, request):
    steps = (step(16 << i, factor) for i, factor in enumerate(factors))
    return request.launch(kernels.one_of(steps), arrays)


DOUBLE = Op(
    name="double",
    inputs={"x": "m n"},
    outputs={"out": "m n"},
    parallel=(),
    forward=Pass(lambda arrays, _: {"out": 2 * arrays["x"]}, {"triton": launch}),
    backward=None,
    is_tuned=True,
)


def double(x, factors=(2.0,)):
    return apply.forward(DOUBLE, {"x": x}, factors, implementation="triton", checkpoint_name="")[
        "out"
    ]


@pytest.mark.native
@pytest.mark.usefixtures("kernels")
def test_tensor_descriptors_in_a_captured_loop():
    loop = jax.jit(lambda x: jax.lax.fori_loop(0, 2, lambda _, x: double(double(double(x))), x))
    for _ in range(3):
        np.testing.assert_array_equal(loop(X), 64 * X)


def test_exit_while_a_kernel_is_emulated():
    machine.run_python(
        """
        import jax, cudnn_jax
        from tests.runtime.test_kernels import X, double

        with cudnn_jax.testing.emulate():
            jax.jit(lambda x: jax.lax.fori_loop(0, 1000, lambda _, x: double(x), x @ x.T @ x))(X)
        """,
        JAX_PLATFORMS="cpu",
    )


@pytest.mark.parametrize("access", ["reads", "writes", "updates"])
def test_the_interpreter_stops_a_stray_access(access):
    interpreter = pytest.importorskip("cudnn_jax._runtime.interpreter")
    around = np.zeros(9, np.float32)
    arrays = {"x": around[1:8]}

    def touch(first):
        constants = {"ACCESS": access, "FIRST": first}
        step = kernels.step("tests.support.toy_kernels:touch", {}, arrays, [1], **constants)
        interpreter.run(step, arrays)

    for first in (-1, 1):
        with pytest.raises(Exception, match=f"touch {access} outside its arrays"):
            touch(first)
    touch(0)
    assert around.tolist() == [0, *[access != "reads"] * 7, 0]


def test_descriptors_get_their_scratch_memory_and_threads_compile_together():
    with ThreadPoolExecutor() as pool:
        compiled = list(pool.map(lambda block: kernels.compiled(step(block), 90), (16, 32, 64)))
    for each in compiled:
        described = json.loads(each.to_json())["kernel"]
        assert described["scratch_bytes"] >= 2 * 128 * described["grid"][0]
        assert str(machine.ROOT).encode() not in bytes.fromhex(described["binary"])
    assert not kernels.lock.locked()


def test_a_cache_that_cannot_be_written_only_costs_time(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert kernels.compiled(step(), 80).kernel.compiled["binary"]


def test_compiling_leaves_the_environment_alone(monkeypatch):
    for name in ("TRITON_DISABLE_LINE_INFO", "TRITON_STORE_BINARY_ONLY"):
        monkeypatch.delenv(name, raising=False)
    before = dict(os.environ)
    with kernels._compiling:
        kernels._use_temporary_cache()
        assert os.environ == before
        assert b"toy_kernels" not in bytes.fromhex(
            kernels.compiled(step(), 90).kernel.compiled["binary"]
        )


def test_a_damaged_cache_only_costs_time(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    intact = kernels.compiled(step(), 80)
    (index,) = tmp_path.glob("*/__grp__*")
    index.write_text("")
    assert kernels.compiled(step(), 80) == intact


def test_the_cache_tells_records_apart_by_their_properties():
    def key(number):
        inner = dataclasses.make_dataclass("Tile", [], namespace={"x": property(lambda _: number)})
        outer = dataclasses.make_dataclass("Problem", ["tiles"])
        return str(kernels._Record(outer((inner(),))))

    assert key(1) == key(1) != key(2)


def test_a_failure_of_the_compiler_is_a_refusal():
    with pytest.raises(Unsupported, match="Triton fails to compile"):
        kernels.compiled(step(block=24), 90)


def test_a_misspelt_argument_is_not_taken_for_an_absent_one():
    with pytest.raises(AssertionError, match="FACTR"):
        kernels.compiled(step(FACTR=1), 90)


@pytest.mark.gpu
class TestTuning:
    @pytest.fixture(autouse=True)
    def _new_process(self, monkeypatch, tmp_path):
        monkeypatch.setenv("CUDNN_JAX_CACHE_DIR", str(tmp_path))
        monkeypatch.setattr(tuning, "_timed", {})
        with cudnn_jax.config(autotune=True):
            yield

    def test_only_a_configuration_that_agrees_runs(self):
        for factors in ((3.0, 2.0, 3.0), (3.0, 3.0, 2.0)):
            np.testing.assert_array_equal(double(X, factors), 2 * X)
        with pytest.raises(cudnn_jax.UnsupportedError, match="differ from the definition"):
            double(X, (3.0,))

    @pytest.mark.parametrize(
        ("function", "shapes", "candidates"),
        [
            (ops.layer_norm_forward_jax, [(512, 1024), (1024,), (1024,)], {"cudnn"}),
            (lambda x, y: ops.rms_norm_forward_jax(x, pre_add=y, gate=y), [(99, 96)] * 2, set()),
            (ops.rmsnorm_rht_amax_forward_jax, [(64, 256), (256,)], set()),
            (
                lambda x, y: ops.batch_norm_forward_jax(x, skip=y, activation="relu"),
                [(8, 9, 9, 64)] * 2,
                set(),
            ),
            (functools.partial(ops.max_pool_forward_jax, window=3), [(4, 9, 9, 64)], set()),
            (
                lambda x, weight, state: ops.causal_conv1d_forward_jax(
                    x, weight, initial_state=state, segment_ids=np.arange(160).reshape(2, 80) // 50
                ),
                [(2, 80, 64), (4, 64), (2, 3, 3, 64)],
                set(),
            ),
        ],
        ids=["layer", "fused", "rotated", "batch", "pool", "causal"],
    )
    def test_every_pass_agrees_with_its_definition_and_is_timed(self, function, shapes, candidates):
        inputs = [normal(seed, shape) for seed, shape in enumerate(shapes)]
        run = functools.partial(with_gradients, lambda inputs: function(*inputs))
        for choice in cudnn_jax.explain(run, inputs):
            assert choice.microseconds.keys() == {"triton", "xla", *candidates}, choice
        actual = run(inputs)
        with cudnn_jax.config(implementation="xla"):
            assert_same(actual, run(inputs))
