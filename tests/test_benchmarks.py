"""The harness, on rows small enough for any device."""

import json
import time

import jax.numpy as jnp
import pytest

from benchmarks import harness, report
from benchmarks.__main__ import all_rows

LIMITS = {"flops": 1e12, "bytes": 1e12}


@pytest.fixture(autouse=True)
def _short_turns(monkeypatch):
    monkeypatch.setattr(harness, "SECONDS_PER_TURN", 0.001)


def measure(ours, **peers):
    row = harness.Row("toy", "", ((8, 8),), {harness.OURS: ours, **peers}, 1e3, 1e3)
    return harness.measure(row, LIMITS)


def refuse(x):
    raise ValueError("no")


def test_peers_that_fail_are_named():
    records = measure(jnp.sin, refuses=refuse, right=jnp.sin, wrong=jnp.cos)
    assert [record["pass"] for record in records] == ["forward", "forward + backward"]
    for record in records:
        assert set(record["microseconds"]) == {harness.OURS, "right", "wrong"}
        assert record["notes"] == {"refuses": "refused", "wrong": "wrong result"}


@pytest.mark.parametrize(
    ("peer", "words"), [(jnp.cos, "differs from the reference"), (refuse, "nothing checks")]
)
def test_our_result_is_never_timed_unchecked(peer, words):
    with pytest.raises(RuntimeError, match=words):
        measure(jnp.sin, peer=peer)


def test_each_time_belongs_to_its_candidate():
    seconds = harness.time_in_turn({"slow": lambda: time.sleep(0.02), "fast": lambda: None})
    assert seconds["fast"] < 0.02 <= seconds["slow"]


def test_page_shows_the_committed_results_of_every_row():
    results = json.loads(report.RESULTS.read_text())
    assert {record["row"] for record in results["records"]} == {row.name for row in all_rows()}
    assert all(f"| {row.name} " in report.PAGE.read_text() for row in all_rows())
    assert report.PAGE.read_text() == report.render(results), "run python -m benchmarks.report"
