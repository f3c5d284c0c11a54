"""A damaged or newer description is an error, never a crash."""

import contextlib
import json
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cudnn_jax._primitive import ffi
from cudnn_jax._runtime import native
from cudnn_jax.ops._sdpa import steps
from tests.support import fuzzing, machine

pytestmark = [machine.needs_extension, pytest.mark.native]

SHAPE = (2, 64, 2, 16)
PROBLEM = steps.Problem(
    "bfloat16", SHAPE, SHAPE, SHAPE, 0.25, 9, 0, (1, 2, 64, 64), fixed_lengths=(64, 64)
)
GOOD = steps.backward(PROBLEM, with_bias_gradient=True, reproducible=False).to_json()


def changed(*path, to, text=GOOD):
    return fuzzing.changed(text, *path, to=to)


@pytest.fixture(scope="module")
def call_handler():
    """XLA reads a description when it compiles a program, which it can do for a CPU too."""
    if not machine.HAS_GPU:
        ffi.register("cpu")

    def call(step, engine=""):
        target = jax.ffi.ffi_call(ffi.CAPTURABLE_TARGET, jax.ShapeDtypeStruct((1,), np.uint8))
        return target(jnp.zeros(1), step=step, engine=engine, workspace_bytes=np.int64(0))

    return call


DAMAGED = {
    "Upgrade cudnn-jax": changed("format", to=4),
    "parse error": GOOD[:-20],
    "nested too deeply": "[" * 100_000,
    "unknown field 'dropout'": changed("dropout", to=0.1),
    "tensor 'q' overruns its buffer": changed("tensors", 0, "dims", 2, to=65),
    "the size of tensor 'q' overflows": changed("tensors", 0, "strides", 2, to=2**62),
    "-1 is out of range": changed("tensors", 0, "strides", 0, to=-1),
    "unknown dtype 'int4'": changed("tensors", 1, "dtype", to="int4"),
    "reads the unknown tensor 'x'": changed("nodes", 0, "inputs", "k", to="x"),
    "may not write 'q'": changed("nodes", 0, "outputs", "dq", to="q"),
    "never written": changed("nodes", to=[]),
}


@pytest.mark.parametrize("words", DAMAGED)
def test_handler_reports_damage(call_handler, words):
    with pytest.raises(jax.errors.JaxRuntimeError, match=f"cudnn-jax: .*{words}"):
        call_handler(DAMAGED[words])


def test_handler_reports_a_damaged_engine(call_handler):
    with pytest.raises(jax.errors.JaxRuntimeError, match="cudnn-jax: damaged"):
        call_handler(GOOD, engine='{"id":1}')


def engines(text):
    machine.require_cudnn()
    return native.extension.supporting_engines(text, machine.H100)


@pytest.mark.parametrize(
    ("path", "value", "words"),
    [
        (("kind",), "sort", "unknown node 'sort'"),
        (("attributes", "softcap"), 30.0, "has no attribute 'softcap'"),
        (("attributes", "scale"), True, "has the wrong type for 'scale'"),
        (("inputs", "sinks"), "q", "takes no 'sinks'"),
        (("inputs",), {"q": "q"}, "lacks"),
    ],
)
def test_nothing_in_a_node_is_ignored(path, value, words):
    with pytest.raises(native.extension.BadStep, match=words):
        engines(changed("nodes", 0, *path, to=value))


def test_every_dimension_must_agree_with_the_others():
    for index, tensor in enumerate(json.loads(GOOD)["tensors"]):
        for axis, size in enumerate(tensor["dims"]):
            if size > (2 if tensor["name"].endswith("bias") else 1):  # A bias may broadcast.
                with pytest.raises(native.extension.BadStep, match="wrong dimensions"):
                    engines(changed("tensors", index, "dims", axis, to=size // 2))


PACKED_FORWARD = (machine.ROOT / "tests/data/steps_format_2.jsonl").read_text().splitlines()[0]


@pytest.mark.parametrize(
    ("path", "value", "words"),
    [
        (("tensors", 0, "ragged"), "k", "lacks its ragged offsets"),
        (("tensors", 0, "start"), 10**9, "overruns its buffer"),
        (("nodes", 0, "bodies", 0, "name"), "d_score", "has no body 'd_score'"),
        (("nodes", 0, "bodies", 0, "input"), "q", "two tensors named 'q'"),
        (("nodes", 0, "bodies", 0, "output"), "x", "has no output"),
        (("nodes", 0, "bodies", 0, "nodes", 1, "kind"), "sdpa", "unknown node 'sdpa'"),
        (("nodes", 0, "bodies", 0, "nodes", 1, "inputs", "a"), "o", "reads the unknown tensor 'o'"),
        (("nodes", 0, "bodies", 0, "nodes", 1, "attributes", "dtype"), "int4", "unknown dtype"),
    ],
)
def test_damage_to_ragged_tensors_and_bodies(path, value, words):
    with pytest.raises(native.extension.BadStep, match=words):
        engines(changed(*path, to=value, text=PACKED_FORWARD))


FUSIONS = (machine.ROOT / "tests/data/steps_format_3.jsonl").read_text().splitlines()


@pytest.mark.parametrize(
    ("text", "count"),
    [(GOOD, 1000), *((text, 300) for text in FUSIONS if '"kernel"' not in text)],
    ids=lambda x: json.loads(x)["nodes"][-1]["kind"] if isinstance(x, str) else "",
)
def test_no_single_change_crashes(text, count):
    assert engines(text)
    values = [None, True, -1, 0, 1, 3, 2**31, 2**64, 0.5, "", "int32", [], [1], {}]
    values += [tensor["name"] for tensor in json.loads(text)["tensors"][::3]] + ["product", "mul"]
    changes = [(path, value) for path in fuzzing.paths(json.loads(text)) for value in values]
    accepted = 0
    for path, value in random.Random(0).sample(changes, count):
        with contextlib.suppress(native.extension.BadStep, native.extension.Refusal):
            accepted += bool(engines(changed(*path, to=value, text=text)))
    assert 0 < accepted < count / 5, "most changes are damage, and a few give another valid step"


@pytest.mark.parametrize(
    ("path", "value", "words"),
    [
        (("kernel", "binary"), "xyz!", "not hexadecimal"),
        (("kernel", "arguments", 0), "x", "unknown tensor"),
        (("kernel", "grid"), [1], "3 sizes"),
        (("kernel", "threads"), 0, "out of range"),
        (("results", 0, "alias"), 0, "another size"),
        (("results", 0, "alias"), 9, "out of range"),
    ],
)
def test_damage_to_a_kernel(call_handler, path, value, words):
    with pytest.raises(jax.errors.JaxRuntimeError, match=f"cudnn-jax: .*{words}"):
        call_handler(changed(*path, to=value, text=FUSIONS[-1]))
