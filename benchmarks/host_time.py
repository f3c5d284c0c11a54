"""The host's time for a warm call of an op from outside JAX."""

import functools
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from cudnn_jax import ops, standalone

CALLS, ROUNDS = 20, 25
_QUERY, _ROWS, _IMAGES, _HEAD = (2, 128, 4, 64), (2, 64, 256), (2, 16, 16, 32), (4, 32)
_EXPERTS, _SIZES = (4, 64, 128), np.array([20, 0, 70, 38], np.int32)


def _calls() -> dict[str, tuple[list[Any], dict[str, Any]]]:
    """A tuple among the inputs is the shape of an array of float16."""
    draw = np.random.default_rng(0)

    def below(end: int, *shape: int) -> np.ndarray:
        return draw.integers(end, size=shape, dtype=np.int32)

    graph = ops.gnn.CscGraph.from_edges(below(100, 999), below(100, 999), 100, to_device=np.asarray)
    keys, attended = (2, 128, 1, 64), [_QUERY] * 3
    return {
        "sdpa": (attended, {"is_causal": True}),
        "flex_attention": ([*attended, ops.KeyIntervals(3, below(128, 128, 1))], {}),
        "block_sparse_attention": ([*attended, below(2, 2, 1)], {}),
        "conv": ([_IMAGES, (3, 3, 32, 32), (32,)], {"activation": "relu"}),
        "matmul": ([(128, 64), (64, 128), (128,)], {"activation": "gelu"}),
        "grouped_gemm": ([(128, 64), _EXPERTS, _SIZES], {}),
        "grouped_gemm_glu": ([(128, 64), _EXPERTS, _EXPERTS, _SIZES], {}),
        "layer_norm": ([_ROWS, (256,), (256,)], {}),
        "batch_norm": ([_ROWS, (256,), (256,)], {}),
        "rmsnorm_rht_amax": ([(128, 256), (256,)], {}),
        "max_pool": ([_IMAGES, 2], {}),
        "causal_conv1d": ([_ROWS, (4, 256)], {}),
        "causal_conv1d_update": ([(2, 256), (2, 3, 256), (4, 256)], {}),
        "dsa.compressor": ([_ROWS, _ROWS, (4, 256)], {}),
        "dsa.sparse_attention": ([_QUERY, (2, 128, 64), below(128, 2, 128, 16)], {}),
        "nsa.selection_attention": ([_QUERY, keys, keys, below(2, 2, 128, 1, 1)], {}),
        "gnn.agg_simple": ([graph, (100, 128)], {}),
        "gnn.mha_gat": ([graph, (100, *_HEAD), _HEAD, _HEAD], {}),
    }


def measure() -> dict[str, dict[str, float]]:
    """Microseconds, by op and by caller."""
    found = {}
    for op, (inputs, options) in _calls().items():
        arrays = [np.ones(x, np.float16) if isinstance(x, tuple) else x for x in inputs]
        callers = _callers(op, arrays, options)
        found[op] = {name: _time(call) for name, call in callers.items()}
        with ThreadPoolExecutor(1) as pool:  # With new memory, since a graph is kept.
            call = _callers(op, arrays, options)["Pointers"]
            found[op]["Pointers, with a second thread"] = pool.submit(_time, call).result()
    return found


def _callers(op: str, inputs: Any, options: Any) -> dict[str, Callable[[], Any]]:
    import cupy
    import torch

    def variant(suffix: str) -> Any:
        return functools.reduce(getattr, f"{op}_forward{suffix}".split("."), ops)

    def each(convert: Callable[[Any], Any], tree: Any) -> Any:
        return jax.tree.map(lambda x: convert(x) if hasattr(x, "shape") else x, tree)

    def on_tensors(learns: bool) -> Callable[[], Any]:
        def tensor(x: Any) -> Any:
            return torch.tensor(x, device="cuda", requires_grad=learns and x.dtype.kind == "f")

        return functools.partial(variant(""), *each(tensor, inputs), **options)

    function, arrays = variant("_standalone"), each(cupy.asarray, inputs)
    needs = standalone.query(function, *arrays, **options)
    memory = {
        "results": each(lambda t: cupy.empty(t.shape, t.dtype), needs.results),
        "workspace": cupy.empty(needs.workspace_bytes, np.uint8),
    }
    pointers = each(lambda x: standalone.Pointer(x.data.ptr, x.shape, x.dtype), (arrays, memory))
    launch = functools.partial(function, **options, stream=0)
    callers: dict[str, Callable[[], Any]] = {
        "Pointers": functools.partial(launch, *pointers[0], **pointers[1]),
        "CuPy's arrays": functools.partial(launch, *arrays, **memory),
        "PyTorch": on_tensors(learns=False),
    }
    if not op.endswith("_update"):
        callers["PyTorch, recorded for autograd"] = on_tensors(learns=True)
    return callers


def _time(call: Callable[[], Any]) -> float:
    import torch

    samples = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        for _ in range(CALLS):
            call()
        samples.append((time.perf_counter() - start) / CALLS)
        torch.cuda.synchronize()
    return round(statistics.median(samples) * 1e6, 1)
