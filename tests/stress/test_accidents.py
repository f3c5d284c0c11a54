"""After an accident, the same process and the next one still work."""

import signal
import textwrap

import pytest

from tests.support import machine

pytestmark = pytest.mark.gpu

START = """
import functools, os, pathlib, resource, signal
import jax, jax.numpy as jnp, pytest, cudnn_jax
from cudnn_jax import ops
from cudnn_jax._primitive.tuning import clock, store
from cudnn_jax._runtime import kernels, native
from tests.support.compare import assert_same, normal

X = normal(0, (1, 128, 2, 64))

def model(x, kernels=("cudnn", "triton")):
    y = ops.sdpa_forward_jax(x, x, x, implementation=kernels[0])
    return ops.rms_norm_forward_jax(y, implementation=kernels[1])

def check():
    assert_same(jax.jit(lambda x: model(x))(X), model(X, ("xla", "xla")))
"""


@pytest.fixture
def run(tmp_path):
    def run(code, **options):
        return machine.run_python(
            START + textwrap.dedent(code),
            CUDNN_JAX_AUTOTUNE=1,
            CUDNN_JAX_CACHE_DIR=tmp_path / "ours",
            TRITON_CACHE_DIR=tmp_path / "triton",
            **options,
        )

    return run


def test_out_of_memory(run):
    run(
        """
        quarter = jax.devices()[0].memory_stats()["bytes_limit"] // 4
        large = jnp.ones((quarter // 2**22, 1024, 16, 128), jnp.bfloat16)
        # There is no room to time this, but there is to run it.
        assert jax.jit(lambda x: (ops.rms_norm_forward_jax(x) == 1).all())(large)
        assert not list((native.cache_folder() / "tuning").glob("*"))

        attend = functools.partial(ops.sdpa_forward_jax, implementation="cudnn")
        pull_back = jax.jit(lambda x: jax.vjp(attend, x, x, x)[1](x))
        with pytest.raises(Exception, match="RESOURCE_EXHAUSTED"):
            jax.block_until_ready(pull_back(large))
        # XLA never frees the buffers that the failed call had got, so only this makes room.
        del large
        check()
        """,
        XLA_PYTHON_CLIENT_MEM_FRACTION=0.015,
        XLA_PYTHON_CLIENT_PREALLOCATE="true",
    )


def test_interrupt_during_tuning(run):
    run(
        """
        time_in_turn = clock.time_in_turn

        def interrupted(*arguments, **options):
            clock.time_in_turn = time_in_turn
            os.kill(os.getpid(), signal.SIGINT)
            return time_in_turn(*arguments, **options)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        clock.time_in_turn = interrupted
        with pytest.raises(KeyboardInterrupt):
            check()
        check()
        """
    )
    run("check(); assert not cudnn_jax.cache_info().built")


@pytest.mark.parametrize("writer", ["native.plan", "kernels._compile", "store._write"])
def test_death_halfway_through_a_cache_file(run, writer):
    process = run(
        f"""
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        write = {writer}

        def dying(*arguments):
            resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
            return write(*arguments)

        {writer} = dying
        check()
        """,
        check=False,
        CUDA_CACHE_DISABLE=1,
    )
    assert process.returncode == -signal.SIGXFSZ, process.stderr[-2000:]
    run("check()")


@pytest.mark.parametrize(("ending", "code"), [("pass", 0), ("raise SystemExit(3)", 3)])
def test_exit_with_work_in_flight(run, ending, code):
    process = run(
        f"""
        with cudnn_jax.config(autotune=False):
            loop = jax.jit(lambda x: jax.lax.fori_loop(0, 100, lambda _, x: model(x), x))
            x = loop(jnp.ones((1, 16384, 8, 64), jnp.bfloat16)).block_until_ready()
            for _ in range(3):
                x = loop(x)
        assert not x.is_ready()
        {ending}
        """,
        check=False,
    )
    assert process.returncode == code, process.stderr[-2000:]
    assert "CUDA_ERROR" not in process.stderr and "Traceback" not in process.stderr
