import re
import subprocess
from pathlib import Path

import pytest

from tests.support.machine import ROOT

SOURCE = Path(__file__).with_name("caches_test.cc")
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    path = tmp_path_factory.mktemp("build") / "caches_test"
    sources = [SOURCE, ROOT / "cc/plan_store.cc"]
    subprocess.run(
        ["c++", "-std=c++17", "-pthread", *SANITIZERS, f"-I{ROOT}/cc", *sources, "-o", path],
        check=True,
    )
    return path


@pytest.mark.parametrize("case", re.findall(r"^void (\w+)", SOURCE.read_text(), re.MULTILINE))
def test_case(program, case, tmp_path):
    process = subprocess.run([program, case], cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
