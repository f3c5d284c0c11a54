"""Plans, capture, threads and other processes, on a real GPU."""

import functools
import json
import os
import re
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cudnn_jax
from cudnn_jax import ops
from cudnn_jax._primitive import ffi
from cudnn_jax._runtime import native
from cudnn_jax.ops._sdpa import steps
from tests.support import machine
from tests.support.compare import assert_same, normal

pytestmark = pytest.mark.gpu

SHAPE = (2, 128, 4, 64)


def attention(scale, implementation="cudnn"):
    """Each test takes a scale that no other does, so that its plans are new to the process."""
    return functools.partial(ops.sdpa_forward_jax, scale=scale, implementation=implementation)


def plans_made():
    info = cudnn_jax.cache_info()
    return info.built + info.loaded


def test_threads_on_a_cold_cache_build_each_plan_once():
    def work(thread, attend):
        run = jax.jit(lambda q: jax.vjp(attend, q, q, q)[1](q)[2])  # Its own jit: each lowers.
        return [np.asarray(run(normal([thread, call], SHAPE))) for call in range(100)]

    before = plans_made()
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(functools.partial(work, attend=attention(0.101)), range(8)))
    assert plans_made() - before == 2
    for thread, result in enumerate(results):
        np.testing.assert_array_equal(result, work(thread, attention(0.101)))


def test_equal_layers_share_a_plan_per_direction():
    def loss(x):
        for _ in range(12):
            x += attention(0.102)(x, x, x) / 8
        return x.astype(jnp.float32).sum()

    before = plans_made()
    assert jnp.isfinite(jax.jit(jax.grad(loss))(normal(0, SHAPE))).all()
    assert plans_made() - before == 2


def test_decoding_with_a_traced_length_builds_one_plan():
    q, k, v = normal(0, (2, 1, 4, 64)), normal(1, SHAPE), normal(2, SHAPE)
    before = plans_made()
    for length in range(1, 51):
        lengths = np.array([length, 2 * length])
        actual, expected = (
            attention(0.103, name)(q, k, v, key_value_seq_lengths=lengths)
            for name in ("cudnn", "xla")
        )
        assert_same(actual, expected)
    assert plans_made() - before == 1


def test_first_call_inside_a_captured_scan(tmp_path):
    flags = (
        f"{os.environ['XLA_FLAGS']} --xla_gpu_enable_command_buffer=FUSION,CUSTOM_CALL,WHILE "
        f"--xla_gpu_graph_min_graph_size=1 --xla_dump_to={tmp_path} --xla_dump_hlo_module_re=run"
    )
    machine.run_python(
        """
        import functools, jax
        from cudnn_jax import ops
        from tests.support.compare import assert_same, normal

        @functools.partial(jax.jit, static_argnums=1)
        def run(xs, implementation):
            attend = functools.partial(ops.sdpa_forward_jax, implementation=implementation)
            return jax.lax.map(lambda x: jax.vjp(attend, *x)[1](x[0]), xs)

        kept = []  # So that every replay has buffers at new addresses.
        for seed in range(4):
            xs = [normal([seed, i], (3, 2, 77, 4, 64)) for i in range(3)]
            xs.append(normal(seed, (3, 77, 77)))
            kept.append((xs, run(xs, "cudnn")))
            assert_same(kept[-1][1], run(xs, "xla"))
        """,
        XLA_FLAGS=flags,
        CUDNN_JAX_CACHE_DIR="",
    )
    thunks = "".join(path.read_text() for path in tmp_path.glob("*thunk_sequence*.txt"))
    assert re.search(r"kCommandBuffer(.|\n)*kCustomCall", thunks), thunks[:2000]


PROGRAM = """
    import json, sys, hashlib, pathlib, jax, numpy as np, cudnn_jax
    from tests.support.compare import normal

    hits = []
    jax.monitoring.register_event_listener(lambda event, **_: hits.append(event))
    mode, path = sys.argv[1], pathlib.Path(sys.argv[2])
    inputs = [normal(seed, (2, 200, 4, 64)) for seed in range(3)]

    @jax.jit
    def program(q, k, v):
        with cudnn_jax.config(implementation="cudnn", reproducible=True):
            out, pull_back = jax.vjp(cudnn_jax.ops.sdpa_forward_jax, q, k, v)
        return out, *pull_back(out)

    if mode == "export":
        checks = cudnn_jax.export_checks()
        export = jax.export.export(program, platforms=["cuda"], disabled_checks=checks)
        path.write_bytes(export(*inputs).serialize())
        if jax.default_backend() != "gpu":
            sys.exit()
    if mode == "import":
        program = jax.export.deserialize(bytearray(path.read_bytes())).call
    hits.clear()
    digest = hashlib.sha256(b"".join(np.asarray(x).tobytes() for x in program(*inputs))).hexdigest()
    compiled = not any(event.endswith("cache_hits") for event in hits)
    print(json.dumps({"digest": digest, "compiled": compiled, **cudnn_jax.cache_info()._asdict()}))
"""


def run_program(mode, folder, plans="plans", **environment):
    process = machine.run_python(
        PROGRAM,
        mode,
        folder / "program",
        CUDNN_JAX_CACHE_DIR=folder / plans,
        JAX_COMPILATION_CACHE_DIR=folder / "jax",
        JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS=0,
        **environment,
    )
    return json.loads(process.stdout or "null")


def test_second_process_runs_from_the_caches_and_from_an_export(tmp_path):
    first = run_program("export", tmp_path)
    assert (first["compiled"], first["built"], first["loaded"]) == (True, 2, 0)

    cached = run_program("jit", tmp_path)
    assert (cached["compiled"], cached["built"], cached["loaded"]) == (False, 0, 2)

    for plan in (tmp_path / "plans").rglob("*.plan"):
        plan.write_bytes(plan.read_bytes()[:-100])
    imported = run_program("import", tmp_path)
    assert (imported["built"], imported["loaded"]) == (2, 0), "damaged plans are built again"
    assert first["digest"] == cached["digest"] == imported["digest"]


def test_program_exported_with_no_gpu(tmp_path):
    run_program("export", tmp_path, JAX_PLATFORMS="cpu")
    assert ffi.SCRATCH_TARGET.encode() in (tmp_path / "program").read_bytes()
    assert run_program("import", tmp_path)["digest"] == run_program("jit", tmp_path)["digest"]


def backward_step():
    problem = steps.Problem("bfloat16", SHAPE, SHAPE, SHAPE, 0.125)
    step = steps.backward(problem, with_bias_gradient=False, reproducible=True)
    arrays = {t.name: normal(i, t.shape, t.dtype) for i, t in enumerate(step.operands)}
    return step, native.plan(step, ffi.planning_device()), arrays


def launch(step, plan, arrays):
    return jax.block_until_ready(jax.jit(functools.partial(ffi.launch, step, plan))(arrays))


def test_engine_of_another_platform_is_planned_again():
    step, plan, arrays = backward_step()
    foreign = plan._replace(engine='{"platform":"another GPU","id":9999,"knobs":[]}')
    assert_same(launch(step, foreign, arrays), launch(step, plan, arrays), tolerance=0)
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"lowered for another GPU.*workspace"):
        launch(step, foreign._replace(workspace_bytes=16), arrays)


def test_buffers_are_checked_against_the_step():
    step, plan, arrays = backward_step()
    with pytest.raises(jax.errors.JaxRuntimeError, match="buffer 'k' has 65536 bytes"):
        launch(step, plan, arrays | {"k": arrays["k"][:1]})
    with pytest.raises(jax.errors.JaxRuntimeError, match="the workspace has 16 bytes"):
        launch(step, plan._replace(workspace_bytes=16), arrays)
    with pytest.raises(jax.errors.JaxRuntimeError, match="cudnn-jax"):
        launch(step, plan._replace(engine=re.sub(r'"id":\d+', '"id":9999', plan.engine)), arrays)


def test_explain_gives_the_workspace():
    q = jax.ShapeDtypeStruct(SHAPE, jnp.bfloat16)
    _, backward = cudnn_jax.explain(lambda q: jax.vjp(attention(None), q, q, q)[1](q), q)
    assert backward.workspace_bytes >= 4 * q.size, "cuDNN sums the query's gradient in float32"
