"""The real cuDNN says that an H100 runs every graph that attention emits. Needs no GPU."""

import dataclasses
import functools

import jax
import pytest

import cudnn_jax
from cudnn_jax._primitive import emulation
from cudnn_jax._runtime import native
from cudnn_jax._runtime.step import Unsupported
from cudnn_jax.ops._sdpa import steps
from tests.support import machine, option_table
from tests.support.attention import Case, cotangents_for, ours
from tests.support.attention_cases import CASES, OPTION_CASES, OPTION_SWEEP, SWEEP
from tests.support.score_mods import SCORE_MODS


@pytest.fixture(autouse=True)
def _cudnn():
    machine.require_cudnn()


@pytest.mark.parametrize(
    "case",
    machine.sampled(CASES + OPTION_CASES, 2) + machine.sampled(SWEEP + OPTION_SWEEP, 21),
    ids=str,
)
def test_h100_supports_both_passes(case):
    def run(inputs):
        return ours(inputs, case.options(), cotangents_for(inputs), case.through_lse, "cudnn")

    with cudnn_jax.testing.emulate(), cudnn_jax.config(reproducible=case.reproducible):
        forward, backward = cudnn_jax.explain(run, jax.eval_shape(case.inputs))
    assert forward.steps and backward.steps
    for step in forward.steps + backward.steps:
        native.check_support(step, machine.H100)


@pytest.mark.parametrize("name", machine.sampled(SCORE_MODS, 2))
def test_h100_supports_score_functions_beside_every_mask(name):
    masks = {"key_lengths": (9, 99), "is_causal": True, "bottom_right": True, "window": (9, 0)}
    test_h100_supports_both_passes(Case(score_mod=name, **masks))


@pytest.mark.native
@pytest.mark.parametrize("case", [Case(dtype="float32", bias="ts"), Case(head_dim=512)], ids=str)
def test_h100_supports_what_has_only_a_forward_pass(case):
    with cudnn_jax.testing.emulate():
        (choice,) = cudnn_jax.explain(cudnn_jax.ops.sdpa_forward_jax, **case.inputs())
    native.check_support(choice.steps[0], machine.H100)


@pytest.mark.native
@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"dtype": "float32"}, "no engine runs this combination"),
        ({"value_shape": (2, 128, 4, 512)}, "less than or equal to 256"),
    ],
)
def test_cudnns_refusal_is_given_in_words(changes, words):
    shape = (2, 128, 4, 64)
    problem = dataclasses.replace(steps.Problem("bfloat16", shape, shape, shape, 1.0), **changes)
    step = steps.backward(problem, with_bias_gradient=False, reproducible=False)
    with pytest.raises(Unsupported, match=words) as refusal:
        native.check_support(step, machine.H100)
    assert "CUDNN_STATUS" not in str(refusal.value)
    assert len(str(refusal.value)) < 700


def test_packed_sequences_never_become_a_mask_where_cudnn_refuses_them(monkeypatch):
    """As it does on an A100, in the backward pass."""

    def launch(step, arrays):
        if any(tensor.ragged for tensor in step.operands):
            raise Unsupported("no ragged tensors")
        return emulated(step, arrays)

    emulated, q = emulation.launch, jax.ShapeDtypeStruct((1, 64, 1, 16), "bfloat16")
    monkeypatch.setattr(emulation, "launch", launch)
    attend = functools.partial(cudnn_jax.ops.sdpa_forward_jax, query_segment_ids=[1, 2] * 32)
    with cudnn_jax.testing.emulate(), jax.default_device(jax.devices("cpu")[0]):
        (choice,) = cudnn_jax.explain(attend, q, q, q)
    assert choice.implementation == "triton"


def test_the_manual_shows_which_options_combine():
    page = option_table.PAGE.read_text()
    assert "| 1. causal |" in page
    assert page == option_table.updated_page(), "run python -m tests.support.option_table"
