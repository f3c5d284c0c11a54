"""Backward passes that store every logit's gradient stay within the workspace limit."""

import jax
import pytest

import cudnn_jax
from tests.support import machine
from tests.support.attention import Case, assert_matches, cotangents_for, ours
from tests.support.attention_cases import PACKED

pytestmark = pytest.mark.usefixtures("kernels")


def backward_choice(case):
    def run(inputs):
        return ours(inputs, case.options(), cotangents_for(inputs), False, "cudnn")

    return cudnn_jax.explain(run, jax.eval_shape(case.inputs))[1]


LONG = {"batch": 1, "heads": 1, "queries": 512, "keys": 512, "head_dim": 16, "reproducible": True}


@pytest.mark.parametrize(
    ("case", "limit", "launches"),
    machine.sampled(
        [
            (Case(reproducible=True, key_heads=2, head_dim=16), 110_000, 4),
            (Case(bias="nts", is_causal=True), 80_000, 4),
            (Case(bias="ts", key_lengths=(128, 9)), 150_000, 2),
            (Case(**LONG, is_causal=True, alibi="n"), 140_000, 3),
            (Case(**LONG, window=(100, 9), query_lengths=(400,), key_lengths=(300,)), 140_000, 4),
            (Case(**LONG | {"keys": 128}, window=(9, 0), bias="ts", through_lse=True), 40_000, 2),
            (
                Case(**LONG | {"keys": 640}, is_causal=True, bottom_right=True, score_mod="prefix"),
                200_000,
                4,
            ),
            (Case(**LONG, segments=PACKED[1:], is_causal=True), 140_000, 4),
        ],
        2,
    ),
    ids=str,
)
def test_work_is_split(case, limit, launches):
    with cudnn_jax.config(reproducible=case.reproducible, workspace_limit=limit):
        choice = backward_choice(case)
        assert_matches(case.inputs(), case.options(), through_lse=case.through_lse)
    assert len(choice.steps) == launches
    assert not machine.HAS_GPU or choice.workspace_bytes <= limit


def test_a_linear_workspace_is_not_split():
    with cudnn_jax.config(workspace_limit=1):
        assert len(backward_choice(Case()).steps) == 1


def test_a_limit_that_cannot_be_kept_is_named():
    strict = cudnn_jax.config(reproducible=True, workspace_limit=1000)
    with strict, pytest.raises(cudnn_jax.UnsupportedError, match=r"raise config\(workspace_limit="):
        backward_choice(Case())
