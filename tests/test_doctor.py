import sys

import jax.numpy as jnp
import pytest

from cudnn_jax import _cli, _doctor, ops
from cudnn_jax._probes import Probe
from tests.support import machine


def test_passes_here(capsys):
    assert _cli.main(["doctor"]) == 0
    report = capsys.readouterr().out
    assert ("ok: cudnn" if machine.HAS_GPU else "ok: emulated cudnn") in report
    assert ("libcudnn.so.9" in report) == machine.HAS_GPU


@pytest.mark.skipif(machine.HAS_GPU, reason="a GPU needs Triton")
def test_passes_with_neither_a_gpu_nor_triton(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setattr(_doctor, "PROBES", {n: _doctor.PROBES[n] for n in ("conv", "max_pool")})
    assert _cli.main(["doctor"]) == 0
    assert "ok: plain JAX" in capsys.readouterr().out


def test_require_gpu(monkeypatch):
    monkeypatch.setattr(_doctor, "PROBES", {})
    assert _cli.main(["doctor", "--require-gpu"]) == (0 if machine.HAS_GPU else 1)


@pytest.mark.parametrize("factor", [1.05, jnp.nan])
def test_notices_a_wrong_result(factor, monkeypatch, capsys):
    def faulty(*inputs, implementation):
        out = ops.sdpa_forward_jax(*inputs, implementation=implementation)
        return out if implementation == "xla" else out * factor

    monkeypatch.setattr(_doctor, "PROBES", {"sdpa": Probe(faulty, [(1, 16, 2, 8)] * 3)})
    assert _cli.main(["doctor"]) == 1
    assert "problem: sdpa differs" in capsys.readouterr().out
