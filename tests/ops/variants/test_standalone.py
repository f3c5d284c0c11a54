import dataclasses
import re
import threading
import types
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cudnn_jax
from cudnn_jax import ops, standalone
from cudnn_jax._primitive.tuning import store
from cudnn_jax._runtime import native
from cudnn_jax.ops._variants import calls
from cudnn_jax.ops._variants import standalone as variants
from tests.support import machine
from tests.support.variants import CASES, QUICK, Memory, assert_equal, jitted

pytestmark = pytest.mark.usefixtures("kernels")


@pytest.mark.parametrize("case", machine.first(CASES, len(QUICK)), ids=lambda case: case.op)
def test_equals_the_jax_variant(case):
    (inputs, options), memory = case.arguments, Memory()
    backward = case.function("backward", "_jax")
    if "summary" not in case.op and backward:
        options = options | {"return_residual": True}
    with cudnn_jax.config(autotune=False):
        expected = jitted(case.function("forward", "_jax"), *inputs, **options)
        assert_equal(
            memory.run(case.function("forward", "_standalone"), *inputs, **options), expected
        )
        if options.pop("return_residual", False):
            inputs = expected[0], *expected, *inputs
            found = memory.run(case.function("backward", "_standalone"), *inputs, **options)
            assert_equal(found, jitted(backward, *inputs, **options))


def test_every_variant_has_a_case():
    names = (machine.ROOT / "tests/api_index/api_index.txt").read_text().split()
    found = {re.fullmatch(r"cudnn_jax.ops.(.*)_forward_standalone", name) for name in names}
    assert {match[1] for match in found if match} == {case.op for case in CASES}


X = np.arange(2 * 6 * 8, dtype=np.float32).reshape(2, 6, 8)


def normalizing(memory):
    """The arguments of a call that needs a workspace."""
    inputs = {"x": X, "weight": X[0, 0]}
    launch, _ = memory.bind(ops.instance_norm_forward_standalone, **inputs)
    return launch.keywords | {"stream": 0}


def moved(pointer, offset):
    return dataclasses.replace(pointer, address=pointer.address + offset)


def exposing(pointer, **changes):
    interface = {"data": (pointer.address, False), "shape": pointer.shape, "typestr": "<f4"}
    return types.SimpleNamespace(__cuda_array_interface__=interface | changes)


@pytest.mark.parametrize(
    ("name", "change", "error", "words"),
    [
        ("x", lambda x, _: moved(x, -x.address), ValueError, "x is a null pointer"),
        ("weight", lambda x, _: moved(x, 4), ValueError, "weight must be aligned to 16 bytes"),
        ("x", lambda *_: X, TypeError, "x must be a standalone.Pointer or an object with"),
        ("x", lambda x, _: exposing(x, strides=(4, 8, 48)), ValueError, "x must be contiguous"),
        ("x", lambda x, _: exposing(x, typestr="|V2"), ValueError, "x must have a known dtype"),
        ("weight", lambda x, _: dataclasses.replace(x, shape=[7]), ValueError, "weight must"),
        ("results", lambda *_: X, TypeError, "results must be a standalone.Pointer"),
        ("results", lambda x, _: {"y": x}, ValueError, "results must hold results, got results.y"),
        ("results", lambda x, _: [x, x], ValueError, "results must hold the 1 arrays"),
        ("results", lambda _, given: given["weight"], ValueError, "must be float32[2, 6, 8], got"),
        (
            "results",
            lambda _, given: moved(given["x"], 16),
            ValueError,
            "results must not overlap x",
        ),
        (
            "results",
            lambda x, _: exposing(x, data=(x.address, True)),
            ValueError,
            "not be read-only",
        ),
        ("workspace", lambda *_: None, ValueError, "workspace must have"),
        (
            "workspace",
            lambda x, _: dataclasses.replace(x, shape=[x.shape[0] - 1]),
            ValueError,
            "workspace must have",
        ),
        ("workspace", lambda x, _: x.address, TypeError, "workspace must be a standalone.Pointer"),
        ("stream", lambda *_: None, TypeError, "stream must be a CUDA stream"),
        ("epsilon", lambda *_: {1e-5}, TypeError, "epsilon must be"),
        ("implementation", lambda *_: "fast", ValueError, "implementation must be one of"),
    ],
)
def test_bad_arguments_launch_nothing(name, change, error, words):
    given = normalizing(memory := Memory())
    with pytest.raises(error, match=re.escape(words)):
        ops.instance_norm_forward_standalone(**given | {name: change(given.get(name), given)})
    assert np.isnan(memory.get(given["results"])).all()


def test_arrays_on_different_devices(monkeypatch):
    given = normalizing(Memory())
    monkeypatch.setattr(variants, "devices_of", lambda addresses: [0, 0, 1, 0])
    with pytest.raises(ValueError, match=r"results is on GPU 1, and (x|weight) on GPU 0"):
        ops.instance_norm_forward_standalone(**given)


def test_an_array_interface_and_a_workspace_at_any_multiple_of_16():
    given = normalizing(memory := Memory())
    room = memory.empty(np.zeros(given["workspace"].shape[0] + 16, np.uint8))
    workspace = dataclasses.replace(given["workspace"], address=room.address + 16)
    changes = {"x": exposing(given["x"], strides=X.strides), "workspace": workspace}
    ops.instance_norm_forward_standalone(**given | changes)
    assert_equal(memory.get(given["results"]), jitted(ops.instance_norm_forward_jax, X, X[0, 0]))


def test_a_state_is_updated_in_place():
    inputs, memory = (X[:, 0], X[:, :3], X[0, :4]), Memory()
    launch, results = memory.bind(ops.causal_conv1d_update_forward_standalone, *inputs)
    results = dataclasses.replace(results, state=launch.args[1])
    launch(results=results, stream=0)
    expected = jitted(ops.causal_conv1d_update_forward_jax, *inputs)
    assert_equal(jax.tree.map(memory.get, results), expected)


def test_indices_of_64_bits_do_not_wrap():
    inputs, sizes = (X[0], np.ones((2, 8, 8), np.float32)), np.array([2**32 + 2, 1])
    found = Memory().run(ops.grouped_gemm_forward_standalone, *inputs, sizes)
    assert_equal(found, jitted(ops.grouped_gemm_forward_jax, *inputs, np.array([6, 0])))


def test_what_only_xla_can_do_is_refused():
    x = jax.ShapeDtypeStruct((8, 8), jnp.float32)
    with pytest.raises(cudnn_jax.UnsupportedError, match=r"dot_general.*matmul_forward_jax"):
        standalone.query(ops.matmul_forward_standalone, x, x, implementation="xla")


@machine.needs_extension
def test_no_back_end_starts_and_pytorch_is_not_imported():
    machine.run_python(
        """
        import contextlib, sys
        import jax, numpy as np
        from jax._src import xla_bridge
        import cudnn_jax
        from cudnn_jax import ops, standalone

        def typed(*shape):
            return jax.ShapeDtypeStruct(shape, "bfloat16")

        graph = ops.gnn.CscGraph.from_edges([0, 1], [1, 1], 2, to_device=lambda x: x)
        calls = {
            "sdpa": [typed(1, 128, 2, 64)] * 3,
            "matmul": [typed(64, 64), typed(64, 64), typed(64)],
            "batch_norm": [typed(64, 64), typed(64)],
            "agg_simple": [graph, typed(2, 64)],
        }
        with contextlib.nullcontext() if sys.argv[1] == "True" else cudnn_jax.testing.emulate():
            for name, inputs in calls.items():
                module = ops.gnn if name == "agg_simple" else ops
                forward = getattr(module, f"{name}_forward_standalone")
                backward = getattr(module, f"{name}_backward_standalone")
                out, saved = standalone.query(forward, *inputs, return_residual=True).results
                standalone.query(backward, out, out, saved, *inputs)
        assert not xla_bridge.backends_are_initialized() and "torch" not in sys.modules
        """,
        machine.HAS_GPU,
    )


@pytest.mark.gpu
def test_host_memory_is_refused():
    cupy, given = pytest.importorskip("cupy"), normalizing(Memory())
    pinned = cupy.cuda.alloc_pinned_memory(X.nbytes)
    for address in (X.ctypes.data, pinned.ptr):
        with pytest.raises(ValueError, match="x must be in a GPU's memory"):
            x = standalone.Pointer(address, X.shape, X.dtype)
            ops.instance_norm_forward_standalone(**given | {"x": x})


@pytest.mark.gpu
def test_cupy_arrays_wait_for_earlier_work_on_their_stream():
    cupy = pytest.importorskip("cupy")
    wait = cupy.RawKernel(
        'extern "C" __global__ void wait() { for (auto t = clock64(); clock64() < t + 1e8;); }',
        "wait",
    )
    x, out, ones = cupy.zeros(X.shape, X.dtype), cupy.zeros(X.shape, X.dtype), cupy.asarray(X)
    needs = standalone.query(ops.instance_norm_forward_standalone, x)
    workspace, stream = (
        cupy.empty(needs.workspace_bytes, np.uint8),
        cupy.cuda.Stream(non_blocking=True),
    )
    expected = jitted(ops.instance_norm_forward_jax, X)
    for _ in range(3):  # The later calls replay a graph.
        x[...] = out[...] = 0
        cupy.cuda.Device().synchronize()
        with stream:
            wait((1,), (1,), ())
            x[...] = ones
        ops.instance_norm_forward_standalone(x, results=out, workspace=workspace, stream=stream)
        assert not stream.done
        stream.synchronize()
        assert_equal(out.get(), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("case", QUICK, ids=lambda case: case.op)
def test_a_captured_graph_reads_new_inputs_and_outlives_the_caches(case):
    cupy, memory, (inputs, options) = pytest.importorskip("cupy"), Memory(), case.arguments
    function = case.function("forward", "_standalone")
    launch, results = memory.bind(function, *inputs, **options)
    stream = cupy.cuda.Stream(non_blocking=True)
    stream.begin_capture()
    launch(stream=stream)
    graph = stream.end_capture()
    assert np.isnan(memory.get(results)).all()
    calls.traced.cache_clear()
    variants._checked_call.cache_clear()
    variants._checked_memory.cache_clear()
    inputs = [*inputs[:-1], -inputs[-1]]
    memory.write(launch.args[-1], inputs[-1])
    cupy.cuda.Device().synchronize()
    graph.launch(stream)
    stream.synchronize()
    assert_equal(memory.get(results), memory.run(function, *inputs, **options), 0)


@pytest.mark.gpu
def test_threads_and_ever_new_addresses():
    cupy, found = pytest.importorskip("cupy"), []
    expected = jitted(ops.instance_norm_forward_jax, X)

    def work():
        with cupy.cuda.Stream(non_blocking=True) as stream:
            x, outs = cupy.asarray(X), cupy.zeros((200, *X.shape), X.dtype)
            size = standalone.query(ops.instance_norm_forward_standalone, x).workspace_bytes
            given = {"workspace": cupy.empty(size, np.uint8), "stream": stream}
            for out in outs:
                for _ in range(3):
                    ops.instance_norm_forward_standalone(x, results=out, **given)
            found.append(outs.get())

    threads = [threading.Thread(target=work) for _ in range(3)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert_equal(np.concatenate(found), np.broadcast_to(expected, (600, *X.shape)))


@pytest.mark.gpu
def test_it_follows_a_tuning_file_and_reuses_the_plan(tmp_path):
    a, b = np.ones((264, 136), jnp.bfloat16), np.ones((136, 520), jnp.bfloat16)
    options = {"activation": "gelu", "implementation": "cudnn"}
    with cudnn_jax.config(autotune=True):
        jitted(ops.matmul_forward_jax, a, b, **options)
    cudnn_jax.save_tuning(path := tmp_path / "tuning.json")
    (decision,) = (each for each in store.read_file(str(path)).values() if "[264,136]" in each.call)
    before = cudnn_jax.cache_info()
    with (
        cudnn_jax.config(autotune=False, tuning_file=path),
        mock.patch.object(native, "build", wraps=native.build) as build,
    ):
        Memory().run(ops.matmul_forward_standalone, a, b, **options)
    assert {each.args[1] for each in build.mock_calls} & {*decision.engines.values()}
    after = cudnn_jax.cache_info()
    assert (after.built, after.loaded) == (before.built, before.loaded)
