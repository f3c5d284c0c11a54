"""What exported programs hold keeps working. Never regenerate the stored steps; add new ones."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cudnn_jax._runtime import native
from tests.support import machine
from tests.support.attention import Case, cotangents_for, ours
from tests.support.compare import assert_same

FORWARD, BACKWARD = (machine.ROOT / "tests/data/steps_format_1.jsonl").read_text().splitlines()
CASE = Case(queries=72, keys=80, key_heads=2, head_dim=16, bias="nts", window=(20, 3))


@pytest.mark.parametrize("version", [1, 2, 3])
def test_every_format_is_read(version):
    machine.require_cudnn()
    steps = (machine.ROOT / f"tests/data/steps_format_{version}.jsonl").read_text().splitlines()
    assert {json.loads(step)["format"] for step in steps} == {version}
    graphs = (step for step in steps if '"kernel"' not in step)
    assert all(native.extension.supporting_engines(step, machine.H100) for step in graphs)


@pytest.mark.gpu
def test_format_1_runs():
    def call(step, operands, results_like):
        types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in results_like]
        target = jax.ffi.ffi_call("cudnn_jax_step_scratch", types)
        return target(*operands, step=step, engine="", workspace_bytes=np.int64(0))

    q, k, v, bias = (inputs := CASE.inputs()).values()
    cotangents = cotangents_for(inputs)
    expected = ours(inputs, CASE.options(), cotangents, False, "xla")

    lengths = [jnp.full(2, length, jnp.int32) for length in (72, 80)]
    outputs = [expected["out"], expected["lse"].swapaxes(1, 2)]
    out, stats = call(FORWARD, [q, k, v, bias, *lengths], outputs)
    assert_same([out, stats], outputs)

    gradients = [expected[name] for name in inputs]
    actual = call(BACKWARD, [q, k, v, out, cotangents[0], stats, bias], gradients)
    assert_same(list(actual), gradients)
