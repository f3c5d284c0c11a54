import contextlib
import statistics
import time

import jax
import jax.numpy as jnp
import pytest

from tests.support import machine
from tests.support.compare import assert_same
from tests.support.delta_rule import NAMES, Case

PERIOD = 256


@pytest.mark.large
@pytest.mark.parametrize("name", NAMES)
def test_time_and_memory_are_linear_to_beyond_32_bit_offsets(name):
    """The same tokens repeat, and begin by forgetting. The longer row has over 2**31 of states."""
    case = Case(name, PERIOD, heads=(32, 32, 32), widths=(128, 128))
    inputs = case.inputs()
    inputs["gate"] = inputs["gate"].astype("bfloat16").at[:, 0].set(-jnp.inf)

    def last_results(inputs, copies, implementation):
        whole = {n: jnp.tile(x, (1, copies, 1, 1)[: x.ndim]) for n, x in inputs.items()}
        out, pull_back = jax.vjp(lambda x: case(x, implementation), whole)
        return jax.tree.map(lambda x: x[:, -PERIOD:], (out, pull_back(out)))

    run, costs = jax.jit(last_results, static_argnums=(1, 2)), []
    expected = run(inputs, 1, "xla")
    for copies in (129, 8 * 129):
        program, seconds = run.lower(inputs, copies, "triton").compile(), []
        assert_same(program(inputs), expected)
        for _ in range(5):
            start = time.perf_counter()
            jax.block_until_ready(program(inputs))
            seconds.append(time.perf_counter() - start)
        costs.append((statistics.median(seconds), program.memory_analysis().temp_size_in_bytes))
    print(name, "seconds and bytes:", costs)
    assert all(long < 8 * 1.1 * short for short, long in zip(*costs, strict=True))


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
def test_the_first_call_takes_under_30_seconds(name, tmp_path):
    code = """
        import sys, time, jax
        from tests.support.delta_rule import AS_IN_MODELS, Case

        case = Case(sys.argv[1], 2048, heads=(32,) * 3, widths=(128, 128), options=AS_IN_MODELS)
        inputs, start = case.inputs(), time.perf_counter()
        jax.block_until_ready(jax.jit(jax.value_and_grad(lambda x: case(x).sum()))(inputs))
        print(time.perf_counter() - start)
    """
    caches = {"TRITON_CACHE_DIR": tmp_path, "CUDNN_JAX_CACHE_DIR": tmp_path, "XLA_FLAGS": ""}
    with contextlib.chdir(machine.ROOT):
        seconds = float(machine.run_python(code, name, CUDNN_JAX_AUTOTUNE=1, **caches).stdout)
    print(name, "first call:", seconds)
    assert seconds < 30
