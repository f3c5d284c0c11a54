import jax
import numpy as np
import pytest

import cudnn_jax
from tests.support import machine, spellings
from tests.support.accelerated import (
    assert_equal_in_float32,
    assert_runs_on_kernels,
    both_passes,
    report,
)
from tests.support.spellings import FOUND, MISSES


@pytest.mark.parametrize("name", FOUND)
def test_a_spelling_is_found_and_keeps_its_meaning(name):
    case = FOUND[name]
    for dtype in ("bfloat16", "float32"):
        found = report(case.function, *case.inputs(dtype))
        assert [(each.pattern, each.text) for each in found.swapped] == [
            (case.pattern, case.text)
        ], found.left
        assert not found.left
    assert_equal_in_float32(case.function, case.inputs("float32"))


@pytest.mark.parametrize("name", machine.sampled(list(FOUND), 7))
def test_a_spelling_runs_on_kernels(name):
    assert_runs_on_kernels(FOUND[name].function, FOUND[name].inputs("bfloat16"))


@pytest.mark.parametrize("name", MISSES)
def test_a_near_miss_is_left_alone(name):
    case = MISSES[name]
    inputs = case.inputs("float32")
    found = report(case.function, *inputs)
    assert not found.swapped
    assert not found
    assert not any("bug" in each.text or "cannot be checked" in each.text for each in found.left)
    if case.text is not None:
        assert any(
            each.pattern == case.pattern and case.text in each.text for each in found.left
        ), found.left
        assert all(
            spellings.__file__ in each.source or "site-packages" in each.source
            for each in found.left
        )
    values = (both_passes(f, inputs) for f in (cudnn_jax.accelerate(case.function), case.function))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-4, 1e-4), *values)
