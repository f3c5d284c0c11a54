"""Which implementation runs, and what the user is told about it."""

import dataclasses
import functools
import threading
import warnings

import jax
import jax.numpy as jnp
import pytest

import cudnn_jax
from cudnn_jax import ops
from cudnn_jax._primitive import config, ffi
from tests.support import machine
from tests.support.compare import assert_same, normal

Q = jax.ShapeDtypeStruct((2, 16, 2, 8), jnp.bfloat16)


def attend(q, **options):
    return ops.sdpa_forward_jax(q, q, q, **options)


def beyond_kernels(score, *_):
    return jnp.arctan(score)


def gradient(function):
    return jax.grad(lambda q: function(q).astype(jnp.float32).sum())


def implementations(function, q=Q):
    return [choice.implementation for choice in cudnn_jax.explain(function, q)]


def test_on_a_cpu_the_definition_runs_silently():
    with jax.default_device(jax.devices("cpu")[0]), cudnn_jax.config(fallback="error"):
        assert implementations(gradient(attend)) == ["xla", "xla"]
        with pytest.raises(cudnn_jax.UnsupportedError, match="needs an NVIDIA GPU"):
            attend(normal(0, Q.shape), implementation="cudnn")


@pytest.mark.usefixtures("kernels")
class TestWithKernels:
    def test_cudnn_is_the_default(self):
        assert implementations(gradient(attend)) == ["cudnn", "cudnn"]

    def test_refusal_says_what_why_and_what_to_change(self):
        q = jax.ShapeDtypeStruct((2, 16, 2, 512), jnp.bfloat16)
        with pytest.raises(cudnn_jax.UnsupportedError) as raised:
            jax.jit(gradient(functools.partial(attend, implementation="cudnn"))).lower(q)
        platform = "cuDNN 9." if machine.HAS_GPU else "an emulated GPU"
        for words in (
            "sdpa_backward",
            "query=bfloat16[2,16,2,512]",
            platform,
            "at most 256",
            "xla",
        ):
            assert words in str(raised.value)

    @pytest.mark.parametrize("batch", [2, 0])
    def test_implementation_that_the_op_lacks(self, batch):
        q, everything = normal(0, (batch, *Q.shape[1:])), ops.KeyIntervals(0, 16)
        with pytest.raises(cudnn_jax.UnsupportedError, match=r"cudnn: .* no such implementation"):
            ops.flex_attention_forward_jax(q, q, q, everything, implementation="cudnn")

    def test_fallback_warns_once_and_is_right(self):
        q, unsupported = normal(0, Q.shape), functools.partial(attend, score_mod=beyond_kernels)
        with warnings.catch_warnings(record=True, action="always") as caught:
            actual = jax.jit(lambda q: unsupported(unsupported(q)))(q)
        assert [warning.category for warning in caught] == [cudnn_jax.FallbackWarning]
        assert "no pointwise node for atan" in str(caught[0].message)
        assert "no instruction for atan" in str(caught[0].message)
        assert caught[0].filename == __file__
        with cudnn_jax.config(implementation="xla"):
            assert_same(actual, unsupported(unsupported(q)))
        with cudnn_jax.config(fallback="error"), pytest.raises(cudnn_jax.UnsupportedError):
            unsupported(q)

    def test_argument_wins_over_config(self):
        with cudnn_jax.config(implementation="xla"):
            assert implementations(attend) == ["xla"]
            assert implementations(functools.partial(attend, implementation="cudnn")) == ["cudnn"]

    def test_config_keys_the_cache_of_jit(self):
        jitted = jax.jit(attend)
        assert "sdpa_forward_cudnn" in jitted.lower(Q).as_text()
        with cudnn_jax.config(implementation="xla"):
            assert "sdpa_forward_cudnn" not in jitted.lower(Q).as_text()

    def test_backward_keeps_a_config_that_has_ended(self):
        def reproducibly(q):
            with cudnn_jax.config(reproducible=True):
                return attend(q)

        for function, expected in ((reproducibly, True), (attend, False)):
            _, backward = cudnn_jax.explain(gradient(function), Q)
            assert backward.steps[0].nodes[0].attributes["deterministic"] == expected

    def test_explanation_prints_the_reasons(self):
        with pytest.warns(cudnn_jax.FallbackWarning):
            text = str(cudnn_jax.explain(functools.partial(attend, score_mod=beyond_kernels), Q))
        assert text.startswith("sdpa_forward: xla\n  query=bfloat16[2,16,2,8]")
        assert "not cudnn: score_mod" in text and "not triton: score_mod" in text
        assert str(cudnn_jax.explain(jnp.sin, Q)) == "no cudnn-jax op is called"


def test_config_nests_and_belongs_to_its_thread():
    seen, defaults = [], config.current()
    with cudnn_jax.config(fallback="error"), cudnn_jax.config(reproducible=True):
        assert config.current() == dataclasses.replace(
            defaults, fallback="error", reproducible=True
        )
        thread = threading.Thread(target=lambda: seen.append(config.current()))
        thread.start()
        thread.join()
    assert seen == [config.current()] == [defaults]


@pytest.mark.parametrize(
    "setting",
    [{"implementation": "cuda"}, {"autotune": 1}, {"fallback": None}, {"workspace_limit": 2.5}],
    ids=str,
)
def test_wrong_setting_is_named(setting):
    with pytest.raises(ValueError, match=f"^{next(iter(setting))} must be"):
        cudnn_jax.config(**setting)


def test_defaults_come_from_the_environment(monkeypatch):
    monkeypatch.delenv("CUDNN_JAX_AUTOTUNE")
    code = "from cudnn_jax._primitive import config; print(config.current())"
    process = machine.run_python(
        code, CUDNN_JAX_IMPLEMENTATION="XLA", CUDNN_JAX_REPRODUCIBLE=1, CUDNN_JAX_WORKSPACE_LIMIT=1
    )
    assert process.stdout.strip() == str(
        config.Settings("xla", reproducible=True, workspace_limit=1)
    )
    process = machine.run_python(code, check=False, CUDNN_JAX_FALLBACK="never")
    assert "CUDNN_JAX_FALLBACK must be one of ('warn', 'error')" in process.stderr


@pytest.mark.usefixtures("kernels")
def test_symbolic_shapes_fall_back():
    q = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, t, 2, 8"), jnp.bfloat16)
    with pytest.warns(cudnn_jax.FallbackWarning, match="symbolic"):
        exported = jax.export.export(jax.jit(attend))(q)
    assert_same(exported.call(normal(0, Q.shape)), attend(normal(0, Q.shape)))


def test_the_usual_call_is_two_custom_calls_and_no_glue():
    q = jax.ShapeDtypeStruct((2, 256, 4, 64), jnp.bfloat16)

    def both_passes(q, k, v, d_out):
        out, pull_back = jax.vjp(functools.partial(ops.sdpa_forward_jax, is_causal=True), q, k, v)
        return out, pull_back(d_out)

    text = jax.jit(both_passes).trace(q, q, q, q).lower(lowering_platforms=("cuda",)).as_text()
    assert text.count(f"custom_call @{ffi.CAPTURABLE_TARGET}") == 2
    lines = [line for line in text.splitlines() if "xbf16>" in line and "stablehlo." in line]
    assert all("custom_call" in line for line in lines)


def test_the_suite_runs_with_the_settings_of_its_environment():
    assert config.current() == config._from_environment()
