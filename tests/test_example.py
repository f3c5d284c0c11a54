import contextlib
import json
import subprocess
import sys

import pytest

from tests.support import machine


def train(*arguments):
    command = [sys.executable, machine.ROOT / "examples/train_gpt.py", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


def test_learns_a_text_and_continues_it(tmp_path):
    text, record = tmp_path / "text", tmp_path / "record.json"
    text.write_text("the quick brown fox jumps over the lazy dog. " * 50)
    process = train(text, "--steps", 150, "--context", 32, "--layers", 1, "--json", record)
    assert process.returncode == 0, process.stderr
    results = json.loads(record.read_text())
    assert results["losses"][-1] < results["losses"][0] / 10
    assert set(results["implementations"].values()) == {"cudnn" if machine.HAS_GPU else "xla"}
    assert "tokens/s" in process.stdout
    assert "jumps over the lazy dog" in process.stdout.partition("sample:")[2]


@pytest.mark.parametrize(("text", "words"), [(None, "cannot read"), ("short", "has 5 bytes")])
def test_bad_file(text, words, tmp_path):
    if text:
        (tmp_path / "text").write_text(text)
    process = train(tmp_path / "text")
    assert process.returncode == 2 and words in process.stderr


def test_custom_fusion():
    code = "import runpy; runpy.run_path('examples/custom_fusion.py', run_name='__main__')"
    with contextlib.chdir(machine.ROOT):
        output = machine.run_python(code, "--rows=16").stdout
    assert "work: matmul, add, max, square, div, tanh, mul" in output and "fused: " in output
    assert float(output.split()[-1]) < 2**-6
