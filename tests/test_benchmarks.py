"""The harness, on rows small enough for any device."""

import dataclasses
import json
import time

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

from benchmarks import __main__ as command
from benchmarks import chart, harness, models, report, training

LIMITS = {"flops": 1e12, "bytes": 1e12}


@pytest.fixture(autouse=True)
def _short_turns(monkeypatch):
    monkeypatch.setattr(harness, "SECONDS_PER_TURN", 0.001)


def toy(ours, **peers):
    return harness.Row("toy", "", ((8, 8),), {harness.OURS: ours, **peers}, 1e3, 1e3)


def measure(ours, **peers):
    return harness.measure(toy(ours, **peers), LIMITS)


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


def test_what_is_compiled_ahead_is_not_compiled_again():
    traces = []

    def counted(x):
        traces.append(x)
        return jnp.sin(x)

    row = toy(counted, right=jnp.sin, refuses=refuse)
    harness.compile_ahead([row])
    assert len(traces) == 2
    records = harness.measure(row, LIMITS)
    assert len(traces) == 2 and records[1]["notes"] == {"refuses": "refused"}


def test_our_tuning_is_left_until_the_peers_have_compiled():
    traced = []
    ours, peer = (lambda x, name=name: traced.append(name) or x for name in ("ours", "peer"))
    harness.compile_ahead([dataclasses.replace(toy(ours, peer=peer), is_tuned=True)])
    assert traced == ["peer"] * 2


def test_a_row_that_fills_the_gpu_is_not_compiled_beside_others():
    traced = []
    row = toy(jnp.sin, peer=lambda x: traced.append(x) or x)
    harness.compile_ahead([dataclasses.replace(row, compiles_alone=True)])
    assert not traced


def test_large_constants_are_made_once_and_only_to_be_measured():
    made = []

    def make():
        gain = jnp.ones((8, 8))
        made.append(not isinstance(gain, jax.core.Tracer))
        return {"gain": gain}

    row = toy(lambda x, gain: x * gain, peer=lambda x, gain: gain * x)
    row = dataclasses.replace(row, make_constants=make)
    harness.compile_ahead([row])
    assert made and not any(made)
    harness.measure(row, LIMITS)
    assert sum(made) == 1


def test_each_time_belongs_to_its_candidate():
    seconds = harness.time_in_turn({"slow": lambda: time.sleep(0.02), "fast": lambda: None})
    assert seconds["fast"] < 0.02 <= seconds["slow"]


@pytest.mark.parametrize(
    ("limit", "rates", "saved"),
    [(10, [10, 8, 3], ["old", "first"]), (3, [3], ["old"])],
    ids=["during the run", "before the run"],
)
def test_nothing_is_saved_from_a_gpu_that_has_slowed(monkeypatch, tmp_path, limit, rates, saved):
    rows = [dataclasses.replace(toy(jnp.sin), name=name) for name in ("old", "first", "second")]
    stored = {"platform": "toy", "jax": jax.__version__, "limits": {"flops": 10}}
    path, rates = tmp_path / "results.json", iter(rates)
    path.write_text(json.dumps(stored | {"records": [{"row": "old"}]}))
    monkeypatch.setenv("XLA_FLAGS", "")
    monkeypatch.setattr("sys.argv", ["benchmarks", "first|second", "--json", str(path)])
    monkeypatch.setattr(command, "all_rows", lambda: rows)
    monkeypatch.setattr(command.shutil, "which", lambda name: name)
    monkeypatch.setattr(command.ffi, "planning_device", lambda: 0)
    monkeypatch.setattr(command.native, "platform", lambda _: "toy")
    monkeypatch.setattr(harness, "compile_ahead", lambda _: None)
    monkeypatch.setattr(harness, "measure", lambda row, _: [{"row": row.name}])
    monkeypatch.setattr(harness, "measure_limits", lambda: {"flops": limit})
    monkeypatch.setattr(harness, "_large_product", lambda: (None, next(rates)))
    monkeypatch.setattr(harness, "time_in_turn", lambda calls, rounds: dict.fromkeys(calls, 1))
    with pytest.raises(RuntimeError, match="the GPU has slowed"):
        command.main()
    results = json.loads(path.read_text())
    assert [record["row"] for record in results["records"]] == saved
    assert results["limits"] == stored["limits"]


def test_page_shows_the_committed_results_of_every_row():
    results = json.loads(report.RESULTS.read_text())
    measured = {row.name for row in command.all_rows()}
    assert {record["row"] for record in results["records"]} == measured
    assert all(f"| {name} " in report.PAGE.read_text() for name in measured)
    assert report.PAGE.read_text() == report.render(results), "run python -m benchmarks.report"
    assert all(chart.caption(*bar[1:]) in chart.PATH.read_text() for bar in chart.bars(results))


@pytest.mark.parametrize(
    ("model", "millions"),
    [(models.Gpt2Medium, 355), (models.Llama1B, 1236), (models.VitBase, 87)],
)
def test_model_has_its_published_size(model, millions):
    def size(*depth):
        weights = nnx.state(nnx.eval_shape(lambda: model(models.STOCK, *depth)), nnx.Param)
        return sum(x.size for x in jax.tree.leaves(weights))

    (depth,), none = model.__init__.__defaults__, size(0)
    assert round((none + depth * (size(1) - none)) / 1e6) == millions


def test_a_step_is_never_timed_unchecked():
    class Toy(nnx.Module):
        vocabulary = 8

        def __init__(self, layers):
            self.layer = layers.make("Linear", 8, 8, activation="tanh")
            self.gain = 1 + layers.fp8

        def __call__(self, images):
            return self.gain * self.layer(images[:, 0, 0])

    def record(row):
        with jax.numpy_rank_promotion("allow"):
            return training.record(row, training.compiled_steps({"toy": row})["toy"])

    candidates = {training.STOCK: models.STOCK, harness.OURS: models.FUSED}
    row = training.Row("", Toy, (16, 1, 1, 8), candidates)
    tables = report.model_tables({"toy": record(row)})
    assert tables.count("| toy |") == 2 and "| Stock Flax | Against stock |" in tables
    with pytest.raises(RuntimeError, match=r"^wrong has the loss"):
        record(dataclasses.replace(row, candidates={"stock": models.STOCK, "wrong": models.FP8}))
