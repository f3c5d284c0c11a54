"""What exported programs hold keeps working. Never regenerate the stored files; add new ones."""

import functools
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cudnn_jax
from cudnn_jax import ops
from cudnn_jax._primitive import ffi
from cudnn_jax._runtime import kernels, native
from tests.runtime.test_kernels import X, step
from tests.support import machine, stored
from tests.support.compare import assert_same

DATA = machine.ROOT / "tests/data"
PROGRAMS = {
    "program_format_1": (1, stored.attention),
    "program_format_2": (2, stored.packed_attention),
    "program_format_3": (3, stored.fusion),
    "program_format_3_h100": (3, stored.block),
}


def assert_are_read(steps, version):
    machine.require_cudnn()
    assert {json.loads(step)["format"] for step in steps} == {version}
    graphs = [step for step in steps if '"kernel"' not in step]
    assert graphs and all(native.extension.supporting_engines(s, machine.H100) for s in graphs)


def opened(name):
    if name.endswith("h100") and jax.__version_info__ < (0, 11):
        pytest.skip("a later JAX exported it")
    return jax.export.deserialize(bytearray((DATA / f"{name}.bin").read_bytes()))


@pytest.mark.native
@pytest.mark.parametrize("version", [1, 2, 3])
def test_every_kind_of_step_is_read(version):
    assert_are_read((DATA / f"steps_format_{version}.jsonl").read_text().splitlines(), version)


@pytest.mark.parametrize("name", PROGRAMS)
def test_programs_open(name):
    (version, function), program = PROGRAMS[name], opened(name)
    escaped = re.findall(r'\bstep = "([^"]*)"', program.mlir_module())
    assert_are_read([step.replace("\\22", '"') for step in escaped], version)
    assert program.out_tree == jax.tree.structure(jax.eval_shape(function, *stored.INPUTS))


@pytest.mark.gpu
@pytest.mark.parametrize("name", PROGRAMS)
def test_programs_run(name):
    if name.endswith("h100") and native.compute_capability(0) != 90:
        with pytest.raises(jax.errors.JaxRuntimeError, match="lowered for NVIDIA H100"):
            jax.block_until_ready(opened(name).call(*stored.INPUTS))
        return
    plain = {"kernels": ("xla", "xla")} if name.endswith("h100") else {}
    with cudnn_jax.config(implementation="xla"):
        expected = PROGRAMS[name][1](*stored.INPUTS, **plain)
    assert_same(opened(name).call(*stored.INPUTS), expected)


@pytest.mark.gpu
def test_a_kernel_for_another_architecture_says_so():
    foreign = kernels.compiled(step(), 80 if native.compute_capability(0) >= 90 else 90)
    plan = native.Plan('{"platform":"another GPU","id":0,"knobs":[]}', 2**16)
    words = "lowered for another GPU, and cannot run on .* is for another kind of GPU"
    with pytest.raises(jax.errors.JaxRuntimeError, match=words):
        jax.block_until_ready(jax.jit(functools.partial(ffi.launch, foreign, plan))({"x": X}))


def test_a_tuning_file_from_an_h100_decides_there(monkeypatch):
    path = DATA / "tuning_format_2_h100.json"
    decisions = json.loads(path.read_text())["decisions"].values()
    (platform,) = {decision["platform"] for decision in decisions}
    if not machine.HAS_GPU:
        monkeypatch.setattr(ffi, "planning_device", lambda: 0)
        monkeypatch.setattr(native, "compute_capability", lambda _: 90)
        monkeypatch.setattr(native, "plan", lambda *_: native.Plan("first", 0))
        monkeypatch.setattr(native, "build", lambda _, engine, __: native.Plan(engine, 0))
    monkeypatch.setattr(native, "platform", lambda _: platform)

    def lower(*inputs):
        jax.jit(lambda *x: stored.block(*x)).trace(*inputs).lower(lowering_platforms=("cuda",))

    with cudnn_jax.config(tuning_file=path):
        timed = [c for c in cudnn_jax.explain(lower, *stored.INPUTS) if c.microseconds]
    assert len(timed) == len(decisions)
    for choice in timed:
        (decision,) = (each for each in decisions if each["call"].startswith(choice.op))
        assert {step.identity for step in choice.steps} <= decision["engines"].keys()


@pytest.mark.parametrize("name", [n for n in cudnn_jax.results.__all__ if n not in stored.REPORTS])
def test_results_keep_their_stored_names_and_fields(name):
    kind = getattr(cudnn_jax.results, name)
    fields = json.loads((DATA / "results_format_1.json").read_text())[name]
    program = jax.export.export(jax.jit(lambda x: kind(**dict.fromkeys(fields, x))))(1.0)
    data = program.serialize()
    assert f"cudnn_jax.{name}".encode() in data
    assert jax.export.deserialize(data).call(2.0) == kind(**dict.fromkeys(fields, 2.0))


def test_graphs_and_intervals_are_arguments_of_exported_programs():
    graph = ops.gnn.CscGraph.from_edges([2, 0, 1], [1, 1, 0], 3)
    inputs = graph, ops.KeyIntervals.causal(3), np.arange(3.0, dtype="float32")[:, None]

    def function(graph, intervals, x):
        return ops.gnn.agg_simple_forward_jax(graph, x, implementation="xla"), intervals

    data = jax.export.export(jax.jit(function))(*inputs).serialize()
    out, intervals = jax.export.deserialize(data).call(*inputs)
    assert out.ravel().tolist() == [1, 2, 0] and jnp.array_equal(intervals.stops, inputs[1].stops)
