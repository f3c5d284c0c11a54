"""Launches for compute-sanitizer, under which XLA cannot start on a GPU."""

import dataclasses
import sys

import jax
import jax.numpy as jnp
import numpy as np

from cudnn_jax import ops, standalone

_draw = np.random.default_rng(0)


def _normal(*shape):
    return _draw.standard_normal(shape, np.float32).astype(jnp.bfloat16)


def _attention(queries, keys, key_heads, width=128, **options):
    inputs = _normal(2, queries, 16, width), *_normal(2, 2, keys, key_heads, width)
    return "sdpa", inputs, options


def _loss(**options):
    labels = _draw.integers(-5, 1010, 333, np.int32)  # Some are out of range.
    return "linear_cross_entropy", (_normal(333, 72), _normal(72, 1003), labels), options


# Long enough for Hopper's kernels, and no multiple of a tile.
CASES = {
    "causal": lambda: _attention(1061, 1061, 16, is_causal=True),
    "window": lambda: _attention(1031, 1200, 2, 96, local_window_size=(200, 7)),
    "mask": lambda: _attention(1100, 1031, 4, mask=_draw.random((2, 1, 1100, 1031)) < 0.5),
    "tokens": lambda: _loss(softcap=5.0),
    "mean": lambda: _loss(reduction="mean"),
}


def _allocate(t):
    import cupy

    size = int(np.prod(t.shape)) * np.dtype(t.dtype).itemsize
    return standalone.Pointer(cupy.cuda.runtime.malloc(max(size, 1)), t.shape, t.dtype)


def _put(x):
    import cupy

    if not isinstance(x, np.ndarray):
        return x
    pointer, runtime = _allocate(x), cupy.cuda.runtime
    runtime.memcpy(pointer.address, x.ctypes.data, x.nbytes, runtime.memcpyHostToDevice)
    return pointer


def _launch(name, *inputs, **options):
    import cupy

    function, options = getattr(ops, f"{name}_standalone"), options | {"implementation": "triton"}
    needs = standalone.query(function, *inputs, **options)
    results = jax.tree.map(_allocate, needs.results)
    workspace = _allocate(jax.ShapeDtypeStruct((needs.workspace_bytes,), np.uint8))
    function(*inputs, **options, results=results, workspace=workspace, stream=0)
    cupy.cuda.runtime.deviceSynchronize()
    return results


def main(name):
    if name == "overrun":
        _launch("rms_norm_forward", dataclasses.replace(_put(_normal(8, 64)), shape=(9, 64)))
        return
    op, *arguments = CASES[name]()
    inputs, options = jax.tree.map(_put, arguments)
    out, saved = _launch(f"{op}_forward", *inputs, **options, return_residual=True)
    _launch(f"{op}_backward", out, out, saved, *inputs, **options)


if __name__ == "__main__":
    main(sys.argv[1])
