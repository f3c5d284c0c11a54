"""With no GPU, a made-up one stands in for it, and a made-up trial for the timing."""

import dataclasses
import functools
import json
import logging
import re
import tempfile
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.layout import Format, Layout

import cudnn_jax
from cudnn_jax import ops
from cudnn_jax._primitive import ffi, tuning
from cudnn_jax._primitive.tuning import checks, clock, store, trial
from cudnn_jax._primitive.tuning.store import Decision
from cudnn_jax._runtime import native
from tests.support import machine, products
from tests.support.compare import assert_same, normal
from tests.support.products import Case

STORED = {n: machine.ROOT / f"tests/data/tuning_format_{n}.json" for n in (1, 2)}
CASE = Case("matmul", {"a": (64, 32), "b": (32, 48), "bias": (48,)}, {"activation": "gelu"})


@pytest.fixture(autouse=True)
def _new_process(monkeypatch, tmp_path):
    monkeypatch.setenv("CUDNN_JAX_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(tuning, "_timed", {})
    monkeypatch.setattr(tuning, "_in_use", {})
    with cudnn_jax.config(autotune=True):
        yield


def choose(implementation=None, case=CASE, **settings):
    def lower(inputs):
        traced = jax.jit(lambda inputs: case.ours(inputs, implementation)).trace(inputs)
        traced.lower(lowering_platforms=("cuda",))
        return 0

    with cudnn_jax.config(**settings):
        (choice,) = cudnn_jax.explain(lower, jax.eval_shape(case.inputs))
    return choice


@pytest.fixture
def made_up(monkeypatch):
    """Records the trials and the engines that are built. `winner` decides the next trial."""
    state = types.SimpleNamespace(trials=0, winner="cudnn", platform="GPU A", built=[])

    def run(call, operands, gpu):
        state.trials += 1
        with cudnn_jax.testing.emulate():
            (step,) = cudnn_jax.explain(CASE.ours, jax.eval_shape(CASE.inputs))[0].steps
        engines, times = {step.identity: "tuned"}, {"cudnn": 1.0, "xla": 2.0}
        return state.winner and Decision(state.winner, engines, times, platform=state.platform)

    def plan(engine):
        state.built.append(engine)
        return native.Plan(engine, 0)

    monkeypatch.setattr(ffi, "planning_gpu", lambda: types.SimpleNamespace(local_hardware_id=0))
    monkeypatch.setattr(native, "platform", lambda _: state.platform)
    monkeypatch.setattr(native, "build", lambda step, engine, _: plan(engine))
    monkeypatch.setattr(native, "plan", lambda step, *_: plan("shared" if step.family else "first"))
    monkeypatch.setattr(trial, "run", run)
    return state


def forget():
    tuning._timed.clear()
    tuning._in_use.clear()


@machine.needs_extension
class TestPolicy:
    def test_the_winner_runs_and_is_timed_once(self, made_up):
        choice = choose()
        assert (choice.implementation, made_up.built) == ("cudnn", ["tuned"])
        assert "timed: cudnn 1 us, xla 2 us" in str(choice)
        forget()
        assert choose() == choice and made_up.trials == 1
        made_up.platform = "GPU B"
        choose()
        assert made_up.trials == 2

    def test_xla_wins_silently_unless_cudnn_is_named(self, made_up):
        made_up.winner = "xla"
        assert choose(fallback="error").implementation == "xla"
        assert choose("cudnn").implementation == "cudnn" and made_up.built == ["tuned"]

    def test_a_convolution_with_nothing_to_fuse_is_left_to_xla_untimed(self, made_up):
        shapes = {"x": (2, 8, 8, 16), "weight": (3, 3, 16, 16)}
        assert choose(case=Case("conv", shapes)).implementation == "xla" and not made_up.trials
        assert choose(case=Case("conv", shapes), reproducible=True).implementation == "cudnn"
        choose("cudnn", Case("conv", shapes))
        for options in ({"activation": "relu"}, {"strides": 2}, {"out_dtype": "float32"}):
            choose(case=Case("conv", shapes, options))
        assert made_up.trials == 4

    def test_the_fixed_order(self, made_up, monkeypatch):
        assert choose(autotune=False).implementation == "xla"
        assert choose(reproducible=True).implementation == "cudnn"
        assert choose("cudnn", autotune=False).implementation == "cudnn"
        monkeypatch.setattr(jax, "process_count", lambda: 2)
        assert choose().implementation == "xla" and choose("cudnn").implementation == "cudnn"
        assert made_up.trials == 0 and made_up.built == ["first", "shared", "first"]

    def test_engines_that_were_wrong_stay_out(self, made_up, monkeypatch):
        wrong = Decision("xla", wrong=("cudnn",))
        monkeypatch.setattr(tuning, "_find", lambda *_: wrong)
        with pytest.raises(cudnn_jax.UnsupportedError, match="differ from the definition"):
            choose("cudnn", reproducible=True)

    def test_too_little_memory_is_not_remembered(self, made_up):
        made_up.winner = None
        assert choose().implementation == "xla"
        made_up.winner = "cudnn"
        assert choose().implementation == "cudnn"

    def test_installing_triton_times_again(self, made_up, monkeypatch):
        choose()
        forget()
        monkeypatch.setattr(store.kernels, "triton_version", lambda: "another")
        choose()
        assert made_up.trials == 2

    def test_a_cluster_obeys_the_file_and_not_its_caches(self, made_up, monkeypatch, tmp_path):
        choose()
        assert cudnn_jax.save_tuning(path := tmp_path / "job.json") == 1
        monkeypatch.setattr(jax, "process_count", lambda: 2)
        assert choose().implementation == "xla"
        assert choose(tuning_file=path).implementation == "cudnn"
        assert made_up.built == ["tuned"] * 2 and made_up.trials == 1
        made_up.platform = "GPU B"
        with pytest.warns(UserWarning, match="made for GPU A, so it decides nothing on GPU B"):
            assert choose(tuning_file=path).implementation == "xla"

    @pytest.mark.parametrize("damage", [b"", b"\xff{", b"[]", b'{"format": 9}'])
    def test_a_damaged_cache_is_rebuilt(self, made_up, tmp_path, damage):
        choose()
        (entry,) = tmp_path.glob("cache/tuning/*")
        intact = entry.read_bytes()
        entry.write_bytes(damage)
        forget()
        assert choose().implementation == "cudnn" and made_up.trials == 2
        assert entry.read_bytes() == intact

    def test_a_cache_that_cannot_be_written_only_costs_time(self, made_up, tmp_path):
        (tmp_path / "cache").write_text("not a folder")
        assert choose().implementation == "cudnn"

    @pytest.mark.parametrize("version", STORED)
    def test_every_format_is_obeyed(self, made_up, version):
        """Never regenerate the stored file; add a new one. It pins the keys too."""
        assert choose(tuning_file=STORED[version], autotune=False).implementation == "cudnn"
        assert made_up.built == ["tuned"]

    @pytest.mark.parametrize(
        ("text", "words"),
        [
            (None, "No such file"),
            ("{", "Expecting"),
            ('{"format": 3}', "Upgrade cudnn-jax"),
            ('{"format": 1, "decisions": {"key": {"implementation": "c"}}}', "key is damaged"),
        ],
    )
    def test_a_bad_file_is_an_error_and_is_never_overwritten(self, made_up, tmp_path, text, words):
        path = tmp_path / "job.json"
        if text:
            path.write_text(text)
            with pytest.raises(ValueError, match=words):
                cudnn_jax.save_tuning(path)
            assert path.read_text() == text
        with pytest.raises(ValueError, match=f"tuning_file {path} cannot be read: .*{words}"):
            choose(tuning_file=path)


@pytest.mark.parametrize(
    ("settings", "excluded"),
    [
        ({}, ("nondeterministic", "low_precision")),
        ({"allow_nondeterministic": True, "allow_low_precision": True}, ()),
        (
            {"allow_nondeterministic": True, "reproducible": True},
            ("nondeterministic", "low_precision"),
        ),
    ],
)
def test_engines_are_excluded_unless_allowed(settings, excluded):
    with cudnn_jax.testing.emulate(), cudnn_jax.config(**settings):
        assert cudnn_jax.explain(CASE.ours, CASE.inputs())[0].steps[0].excluded == excluded


def test_cudnn_obeys_exclusions():
    machine.require_cudnn()
    case = Case("conv", {"x": (8, 28, 28, 64), "weight": (3, 3, 64, 64)}, dtype="float32")
    with cudnn_jax.testing.emulate():
        gradient = jax.grad(lambda w, x: case.ours({"x": x, "weight": w}).sum())
        (step,) = cudnn_jax.explain(gradient, *reversed(case.inputs().values()))[-1].steps
    strict, loose = (
        set(native.extension.supporting_engines(each.to_json(), machine.H100))
        for each in (step, dataclasses.replace(step, excluded=()))
    )
    assert strict < loose


def test_processes_that_save_at_once_lose_nothing(tmp_path):
    code = """
        import sys
        from cudnn_jax._primitive.tuning import store
        for i in range(40):
            store.add_to_file(sys.argv[1], {f"{sys.argv[2]} {i}": store.Decision("xla")})
    """
    path = tmp_path / "job.json"
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda name: machine.run_python(code, path, name), "ab"))
    assert len(store.read_file(str(path))) == 80 and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("cudnn", "triton", "winner"), [(94, 99, "cudnn"), (96, 97, "xla"), (90, 80, "triton")]
)
def test_xla_wins_unless_it_is_clearly_beaten(cudnn, triton, winner):
    assert trial._winner({"cudnn": cudnn, "triton": triton, "xla": 100}, 0.05) == winner


@pytest.mark.parametrize("error", [jax.errors.JaxRuntimeError, ValueError])
def test_a_trial_that_runs_out_of_memory_decides_nothing(monkeypatch, error):
    def decide(_):
        raise error(words)

    monkeypatch.setattr(trial._Trial, "decide", decide)
    monkeypatch.setattr(trial, "result_types", lambda *_: [])
    words = "RESOURCE_EXHAUSTED: Out of memory"
    assert trial.run(None, [], jax.devices()[0]) is None
    words = "something else"
    with pytest.raises(error, match=words):
        trial.run(None, [], jax.devices()[0])


@pytest.mark.gpu
def test_a_repeated_call_stays_in_its_loop():
    x = normal(0, (64, 64), "float32")
    program = jax.jit(clock.repeated(lambda x: [jnp.sin(x)])).lower(x).compile()
    assert_same(program(x), [jnp.sin(x)])
    entry = program.as_text().partition("ENTRY")[2]
    assert " while(" in entry and "sine" not in entry


def test_format_1_keeps_wrong_engines_out(tmp_path):
    (path := tmp_path / "job.json").write_text(STORED[1].read_text().replace("true", "false"))
    assert [decision.wrong for decision in store.read_file(str(path)).values()] == [("cudnn",)]


def test_the_check_notices_small_faults():
    (x,) = checks.samples([jax.ShapeDtypeStruct((512, 512), "bfloat16")], False)
    assert abs(x.astype("float32").mean()) < 0.01 and checks.agree([x * 1.004], [x])
    for wrong in (x.at[7, 7].set(jnp.nan), x.at[-1, -4:].set(9), x * 1.1):
        assert not checks.agree([x, wrong], [x, x])
    taps = jnp.arange(999)
    assert checks.agree([taps], [taps]) and not checks.agree([taps.at[5].add(1)], [taps])
    for expected in (x * 1e30, x * jnp.nan):
        assert checks.agree([expected], [expected]) and not checks.agree([x], [expected])


@pytest.mark.gpu
class TestOnGpu:
    def test_a_timed_call_is_right(self, caplog, monkeypatch):
        monkeypatch.setattr(trial, "_PATIENCE_SECONDS", 0.01)
        with caplog.at_level(logging.WARNING, "cudnn_jax"):
            choice = choose()
        assert re.search(r"tuning matmul_forward\(a=.* for \d+ s: ", caplog.text)
        assert choice.microseconds.keys() == {"cudnn", "xla"}
        assert_same(CASE.ours(CASE.inputs()), CASE.reference(CASE.inputs()))

    def test_cudnn_runs_when_it_is_faster(self, monkeypatch):
        """Other tests share the GPU, so the times are made up."""
        monkeypatch.setattr(
            clock, "time_in_turn", lambda calls, **_: {n: 1 + (n == "xla") for n in calls}
        )
        assert choose().implementation == "cudnn"

    def test_wrong_engines_never_win(self, monkeypatch):
        launch = ffi.launch
        monkeypatch.setattr(
            ffi, "launch", lambda *given: {n: x.at[0, 0].add(1) for n, x in launch(*given).items()}
        )
        choice = choose()
        assert (
            choice.implementation == "xla"
            and "differ from the definition" in choice.refusals["cudnn"]
        )
        with pytest.raises(cudnn_jax.UnsupportedError, match="differ from the definition"):
            choose("cudnn")

    def test_a_backward_pass_is_timed_within_the_workspace_limit(self):
        case = Case("conv", {"x": (16, 28, 28, 64), "weight": (3, 3, 64, 64)}, {"strides": 2})
        run = functools.partial(products.with_gradients, case.ours)
        with cudnn_jax.config(workspace_limit=2**18):
            for choice in cudnn_jax.explain(run, case.inputs()):
                assert choice.microseconds and choice.workspace_bytes <= 2**18
            assert_same(
                jax.jit(run)(case.inputs()), products.with_gradients(case.reference, case.inputs())
            )

    def test_a_reproducible_gradient_has_equal_bits(self):
        case = Case(
            "conv",
            {"x": (64, 28, 28, 32), "weight": (3, 3, 32, 32), "bias": (32,)},
            dtype="float32",
        )
        run = jax.jit(functools.partial(products.with_gradients, case.ours))
        with cudnn_jax.config(reproducible=True):
            first, *others = (run(case.inputs()) for _ in range(10))
        for other in others:
            jax.tree.map(np.testing.assert_array_equal, first, other)

    def test_two_processes_tune_at_once_and_a_third_obeys_their_file(self, tmp_path):
        code = """
            import sys, jax, jax.numpy as jnp, cudnn_jax

            layer = cudnn_jax.graph.fuse(lambda x: jax.nn.relu(x @ x + 1), implementation="cudnn")
            for size in map(int, sys.argv[2:]):
                x = jnp.ones((size, size), jnp.bfloat16)
                print(dict(cudnn_jax.explain(layer, x)[0].microseconds))
                assert (layer(x) == size + 1).all()
            cudnn_jax.save_tuning(sys.argv[1])
        """
        path = tmp_path / "job.json"

        def run(*sizes, **environment):
            return machine.run_python(code, path, *sizes, **environment).stdout

        with ThreadPoolExecutor() as pool:
            timed = "".join(pool.map(functools.partial(run, CUDNN_JAX_AUTOTUNE=1), (64, 128)))
        assert timed.count("xla") == 2 == len(json.loads(path.read_text())["decisions"])
        assert len(list(tmp_path.glob("cache/tuning/*"))) == 2
        assert run(64, 128, CUDNN_JAX_TUNING_FILE=path, CUDNN_JAX_CACHE_DIR="") == timed

    def test_new_shapes_share_a_kernel_with_tuning_off(self):
        weight, steps = normal(1, (64, 64)) / 8, []
        layer = functools.partial(ops.matmul_forward_jax, activation="tanh", implementation="cudnn")
        with cudnn_jax.config(autotune=False):
            for rows in (40, 7, 1000, 129):
                x = normal(0, (rows, 64))
                steps += cudnn_jax.explain(layer, x, weight)[0].steps
                assert_same(layer(x, weight), jnp.tanh(x @ weight))
        assert len({(step.family, native.plan(step, 0).engine) for step in steps}) == 1
        assert steps[0].family

    def test_convolution_bias_and_relu_are_one_launch(self, tmp_path):
        weight, bias, x = normal(0, (3, 3, 64, 64)), normal(1, (64,)), normal(2, (16, 28, 28, 64))
        layer = functools.partial(ops.conv_forward_jax, activation="relu", implementation="cudnn")

        def launches(function, *arguments):
            function(*arguments).block_until_ready()
            with jax.profiler.trace(folder := Path(tempfile.mkdtemp(dir=tmp_path))):
                function(*arguments).block_until_ready()
            profile = jax.profiler.ProfileData.from_file(str(next(folder.rglob("*.xplane.pb"))))
            lines = profile.find_plane_with_name("/device:GPU:0").lines
            return [
                event.name
                for line in lines
                if line.name.startswith("Stream")
                for event in line.events
            ]

        layout = Format(Layout(major_to_minor=(3, 0, 1, 2)), weight.sharding)
        with cudnn_jax.config(reproducible=True):
            laid_out = launches(jax.jit(layer), x, jax.device_put(weight, layout), bias)
            fixed = launches(jax.jit(lambda x: layer(x, weight, bias)), x)
            given = launches(jax.jit(layer), x, weight, bias)
        assert len(fixed) == 1 and laid_out == fixed
        assert given[1:] == fixed and "transpose" in given[0], "the weight's layout changes first"
