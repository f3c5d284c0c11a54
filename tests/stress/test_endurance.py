"""Many shapes, many steps and many threads. Each test has a process of its own."""

import json

import pytest

from tests.support import machine

pytestmark = pytest.mark.stress


def run(code, tmp_path, **environment):
    process = machine.run_python(code, CUDNN_JAX_CACHE_DIR=tmp_path, **environment)
    print(process.stdout)
    return json.loads(process.stdout)


def test_memory_levels_off_over_2000_shapes(tmp_path):
    found = run(
        """
        import functools, itertools, json
        from concurrent.futures import ThreadPoolExecutor
        import jax, jax.numpy as jnp, numpy as np, cudnn_jax
        from cudnn_jax import ops
        from tests.support.machine import mebibytes_in_use

        def attention(queries, keys):
            draw = np.random.default_rng([queries, keys])
            q, k = (draw.standard_normal((1, n, 1, 64)).astype("float16") for n in (queries, keys))
            weights = np.exp(q[0, :, 0] @ k[0, :, 0].T.astype(float) / 8)
            function = lambda q, k: ops.sdpa_forward_jax(q, k, k, implementation="cudnn")[0, :, 0]
            return function, (q, k), weights / weights.sum(1, keepdims=True) @ k[0, :, 0]

        def norm(rows, width):
            x = np.random.default_rng([rows, width]).standard_normal((rows, width), "float32")
            function = functools.partial(ops.rms_norm_forward_jax, implementation="triton")
            return function, (x,), x / np.sqrt(np.square(x).mean(1, keepdims=True))

        def checked(number):
            make = norm if number % 19 == 0 else attention
            function, inputs, expected = make(2 + number // 50, 9 + number % 50)
            program = jax.jit(function).lower(*inputs).compile()
            check = lambda: np.testing.assert_allclose(program(*inputs), expected, atol=5e-3)
            check()
            return check if number < 40 else None

        alive, sizes = [], []
        with ThreadPoolExecutor(8) as pool:
            for start in range(0, 2000, 400):
                alive += filter(None, pool.map(checked, range(start, start + 400)))
                jax.clear_caches()
                sizes.append(mebibytes_in_use())
        for check in alive:  # Their plans have long left the cache.
            check()
        print(json.dumps({"sizes": sizes, **cudnn_jax.cache_info()._asdict()}))
        """,
        tmp_path,
    )
    assert found["size"] == 1024 and found["evictions"] >= 2000 - 1024
    for first, second, full, _, last in zip(*found["sizes"], strict=True):
        assert last - full <= 16 + (second - first) / 4


def test_evicted_kernels_are_unloaded(tmp_path):
    early, late = run(
        """
        import dataclasses, json
        import jax, jax.numpy as jnp
        from cudnn_jax import ops
        from cudnn_jax._runtime import kernels, native
        from tests.runtime.test_kernels import step
        from tests.support.machine import mebibytes_in_use

        compiled, sizes = kernels.compiled(step(), native.compute_capability(0)), []
        # This program is dropped while its kernel has seconds to run, and then its plan evicted.
        attend = lambda x: ops.sdpa_forward_jax(x, x, x, implementation="triton")
        program = jax.jit(attend)
        running = program(jnp.ones((1, 2**20, 4, 64), jnp.bfloat16))
        assert not running.is_ready()
        del program
        jax.clear_caches()
        for number in range(1, 20_001):
            other = compiled.kernel.compiled | {"grid": (number, 1, 1)}
            kernel = dataclasses.replace(compiled.kernel, compiled=other)
            native.plan(dataclasses.replace(compiled, kernel=kernel), 0)
            if number in (2_000, 20_000):
                sizes.append(mebibytes_in_use())
        assert (running == 1).all()
        print(json.dumps(sizes))
        """,
        tmp_path,
    )
    assert all(after - before <= 16 for before, after in zip(early, late, strict=True))


def test_nothing_grows_over_100_000_training_steps(tmp_path):
    found = run(
        """
        import json
        import jax, jax.numpy as jnp, cudnn_jax
        from cudnn_jax import ops
        from tests.support.compare import normal
        from tests.support.machine import mebibytes_in_use

        x, labels = normal(0, (2, 128, 64)), jnp.arange(256).reshape(2, 128) % 64

        def loss(weight):
            weight = weight.astype(x.dtype)
            y = ops.rms_norm_forward_jax(x, implementation="triton")
            y = ops.matmul_forward_jax(y, weight, activation="gelu", implementation="cudnn")
            y += ops.sdpa_forward_jax(*[y[:, :, None]] * 3, implementation="cudnn")[:, :, 0]
            mean = {"reduction": "mean", "implementation": "triton"}
            return ops.linear_cross_entropy_forward_jax(y, weight, labels, **mean)

        @jax.jit
        def step(weight):
            value, gradient = jax.value_and_grad(loss)(weight)
            return weight - gradient / 256, value

        weight, marks = normal(1, (64, 64), "float32") / 8, []
        for number in range(100_001):
            weight, value = step(weight)
            if number in (5_000, 100_000):
                marks.append([float(value), mebibytes_in_use(), cudnn_jax.cache_info().hits])
        print(json.dumps(marks))
        """,
        tmp_path,
    )
    (early_loss, early, early_hits), (late_loss, late, late_hits) = found
    assert late_loss < early_loss and late_hits == early_hits
    assert all(after - before <= 8 for before, after in zip(early, late, strict=True))


def test_threads_tune_compile_and_run_at_once(tmp_path):
    assert run(
        """
        import functools, json
        from concurrent.futures import ThreadPoolExecutor
        import jax
        from cudnn_jax._probes import PROBES
        from tests.support.compare import assert_same, normal

        def work(name):
            call, shapes, _, kernel = PROBES[name]
            inputs = [normal(seed, shape) for seed, shape in enumerate(shapes)]
            run = jax.jit(functools.partial(call, implementation=kernel))
            first = run(*inputs)
            assert_same(first, jax.jit(functools.partial(call, implementation="xla"))(*inputs))
            return all((run(*inputs) == first).all() for _ in range(500))

        names = "sdpa flex_attention conv matmul layer_norm max_pool grouped_gemm causal_conv1d"
        with ThreadPoolExecutor(16) as pool:
            print(json.dumps(all(pool.map(work, names.split() * 2))))
        """,
        tmp_path,
        CUDNN_JAX_AUTOTUNE=1,
    )
