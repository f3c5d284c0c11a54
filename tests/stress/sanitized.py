"""Launches for compute-sanitizer, under which XLA cannot start on a GPU."""

import dataclasses
import sys
from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest

from cudnn_jax import ops, standalone
from cudnn_jax._runtime import native
from tests.support.variants import Memory

_draw = np.random.default_rng(0)


def _normal(*shape):
    return _draw.standard_normal(shape, np.float32).astype(jnp.bfloat16)


def _attention(queries, keys, key_heads, width=128, **options):
    inputs = _normal(2, queries, 16, width), *_normal(2, 2, keys, key_heads, width)
    return "sdpa", inputs, options


def _loss(**options):
    labels = _draw.integers(-5, 1010, 333, np.int32)  # Some are out of range.
    return "linear_cross_entropy", (_normal(333, 72), _normal(72, 1003), labels), options


# Long enough for Hopper's kernels, and no multiple of a tile. The window's jobs have four heads.
ATTENTION = {
    "causal": lambda: _attention(1061, 1061, 16, is_causal=True),
    "window": lambda: _attention(8431, 8600, 2, 96, local_window_size=(200, 7)),
    "mask": lambda: _attention(1100, 1031, 4, mask=_draw.random((2, 1, 1100, 1031)) < 0.5),
}
CASES = ATTENTION | {
    "tokens": lambda: _loss(softcap=5.0),
    "mean": lambda: _loss(reduction="mean"),
}


class ExactMemory(Memory):
    """An allocation for each array, of its very size. In a pool, memcheck would see no overrun."""

    def __init__(self):
        self.runtime = pytest.importorskip("cupy").cuda.runtime

    def empty(self, t):
        size = int(np.prod(t.shape)) * np.dtype(t.dtype).itemsize
        return standalone.Pointer(self.runtime.malloc(max(size, 1)), t.shape, t.dtype)

    def write(self, pointer, x):
        upload = self.runtime.memcpyHostToDevice
        self.runtime.memcpy(pointer.address, x.ctypes.data, x.nbytes, upload)

    def launch(self, name, *inputs, **options):
        function = getattr(ops, f"{name}_standalone")
        launch, results = self.bind(function, *inputs, **options, implementation="triton")
        launch(stream=0)
        self.runtime.deviceSynchronize()
        return results


def main(name):
    """Prints the kernels that ran."""
    memory = ExactMemory()
    if name == "overrun":
        too_short = dataclasses.replace(memory.put(_normal(8, 64)), shape=(9, 64))
        memory.launch("rms_norm_forward", too_short)
        return
    op, inputs, options = CASES[name]()
    with mock.patch.object(native, "plan", wraps=native.plan) as plan:
        out, saved = memory.launch(f"{op}_forward", *inputs, **options, return_residual=True)
        memory.launch(f"{op}_backward", out, out, saved, *inputs, **options)
    print({call.args[0].kernel.function for call in plan.mock_calls if call.args[0].kernel})


if __name__ == "__main__":
    main(sys.argv[1])
