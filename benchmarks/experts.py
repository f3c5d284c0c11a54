"""Grouped GEMM, its gated form, and a whole mixture of experts, at the sizes of real models."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import cudnn_jax
from benchmarks.harness import OURS, Function, Row
from cudnn_jax import ops
from cudnn_jax._primitive.config import Implementation
from cudnn_jax.flax import nnx
from cudnn_jax.ops._products import gating

E4M3 = jnp.float8_e4m3fn


class Model(NamedTuple):
    experts: int
    top_k: int
    width: int
    hidden: int
    rows: int
    activation: str = "silu"


MODELS = {
    "mixtral": Model(8, 2, 4096, 14336, 16384),
    "qwen3": Model(128, 8, 2048, 768, 65536),
    "deepseek": Model(16, 8, 7168, 2048, 16384),
    "gpt-oss": Model(32, 4, 2880, 2880, 32768, "clamped_swiglu"),
}
# The rows and columns of a block, and the blocks of a band, that were fastest in a sweep.
_PALLAS = (128, 192, 4)
_PALLAS_OF = {
    "grouped/mixtral": (192, 128, 8),
    **dict.fromkeys(("grouped/qwen3", "grouped/qwen3-skewed"), (128, 192, 8)),
    **dict.fromkeys(("grouped/deepseek-skewed", "grouped/gpt-oss-skewed"), (128, 192, 8)),
    "grouped/decode": (64, 128, 4),
}


def _sizes(model: Model, is_skewed: bool) -> np.ndarray:
    if not is_skewed:
        return np.full(model.experts, model.rows // model.experts, np.int32)
    draw = np.random.default_rng(0)
    shares = draw.permutation(1 / np.arange(1, model.experts + 1))
    return draw.multinomial(model.rows, shares / shares.sum()).astype(np.int32)


def _pallas(name: str, a: jax.Array, b: jax.Array, group_sizes: jax.Array) -> jax.Array:
    from jax.experimental.pallas.ops.gpu import ragged_dot_mgpu

    rows, columns, band = _PALLAS_OF.get(name, _PALLAS)
    blocks: Any = {"block_m": rows, "block_n": columns, "block_k": 64, "grid_block_n": band}
    return ragged_dot_mgpu.ragged_dot(
        a, b, group_sizes=group_sizes, max_concurrent_steps=4, **blocks
    )


def _pytorch(group_sizes: Any) -> Function:
    import torch

    return functools.partial(torch._grouped_mm, offs=group_sizes.cumsum(0).int())


def _on(implementation: Implementation, function: Function) -> Function:
    """Untuned: our kernels have one configuration, and tuning takes longer than the row."""

    def run(*inputs: Any, **constants: Any) -> Any:
        with cudnn_jax.config(autotune=False, implementation=implementation):
            return function(*inputs, **constants)

    return run


_on_kernels = functools.partial(_on, "triton")


def _grouped(name: str, model: Model, is_skewed: bool) -> Row:
    m, e, k, n = model.rows, model.experts, model.width, 2 * model.hidden
    return Row(
        name,
        f"{m} x {k} x {n}, {e} groups",
        ((m, k), (e, k, n)),
        {
            OURS: _on_kernels(ops.grouped_gemm_forward_jax),
            "Pallas": functools.partial(_pallas, name),
        },
        2 * m * k * n,
        4 * m * k * n,
        constants={"group_sizes": _sizes(model, is_skewed)},
        baselines={"dense": lambda a, b, group_sizes: a @ b},
        prepare={"dense": lambda a, b: [a, b[0]]},
        torch_peers={"PyTorch": _pytorch},
        out_shape=(m, n),
        weights=(1,),
    )


def _gated(name: str, model: Model, is_skewed: bool) -> Row:
    activation = gating.parse(model.activation).function

    def ours(a: Any, gate: Any, up: Any, weight: Any, group_sizes: Any) -> jax.Array:
        options = {"router_weight": weight, "activation": model.activation}
        return ops.grouped_gemm_glu_forward_jax(a, gate, up, group_sizes, **options)

    def finish(gate: jax.Array, up: jax.Array, weight: jax.Array) -> jax.Array:
        return (activation(gate.astype("float32"), up) * weight[:, None]).astype(up.dtype)

    def twice(a: Any, gate: Any, up: Any, weight: Any, group_sizes: Any) -> jax.Array:
        gate, up = (ops.grouped_gemm_forward_jax(a, b, group_sizes) for b in (gate, up))
        return finish(gate, up, weight)

    def once(a: Any, both: Any, weight: Any, group_sizes: Any) -> jax.Array:
        gate, up = jnp.split(ops.grouped_gemm_forward_jax(a, both, group_sizes), 2, 1)
        return finish(gate, up, weight)

    row, weight = _grouped(name, model, is_skewed), (model.experts, model.width, model.hidden)
    return dataclasses.replace(
        row,
        description=f"{row.description}, {model.activation}",
        shapes=(row.shapes[0], weight, weight, (model.rows,)),
        candidates={OURS: _on_kernels(ours), "Two grouped GEMMs": _on_kernels(twice)},
        baselines={"one joined GEMM": _on_kernels(once)},
        prepare={"one joined GEMM": lambda a, g, u, w: [a, jnp.concatenate([g, u], 2), w]},
        torch_peers={},
        out_shape=(model.rows, model.hidden),
        weights=(1, 2),
    )


def _fp8(name: str, words: str, blocks: int, widths: int) -> Row:
    def product(a: Any, b: Any, **options: Any) -> jax.Array:
        return ops.grouped_gemm_forward_jax(a, b.swapaxes(1, 2), **options)

    def narrowed(a: jax.Array, b: jax.Array) -> list[jax.Array]:
        return [a.astype(E4M3), (256 * b).astype(E4M3).swapaxes(1, 2)]

    def wide(a: Any, b: Any, group_sizes: Any, **_: Any) -> jax.Array:
        return ops.grouped_gemm_forward_jax(a, b, group_sizes)

    model, draw = MODELS["deepseek"], np.random.default_rng(0)
    row = _grouped(name, model, is_skewed=False)
    shapes = {"a_scale": (model.rows, blocks), "b_scale": (model.experts, blocks, widths)}
    candidates = {OURS: _on_kernels(product), "plain JAX": _on("xla", product)}
    return dataclasses.replace(
        row,
        description=f"{row.description}, FP8, scales per {words}",
        candidates=candidates,
        backward_flops=None,
        constants={n: draw.uniform(1, 2, s).astype("float32") for n, s in shapes.items()}
        | dict(row.constants),
        baselines={"bfloat16": _on_kernels(wide)},
        prepare=dict.fromkeys(candidates, narrowed),
        torch_peers={},
    )


def _layer(name: str, model: Model, tokens: int) -> Row:
    e, top_k, k, n = model[:4]

    def layer(*kernels: jax.Array) -> nnx.MixtureOfExperts:
        made = nnx.eval_shape(
            lambda: nnx.MixtureOfExperts(
                k, n, e, top_k, activation=model.activation, rngs=nnx.Rngs(0)
            )
        )
        for role, kernel in zip(("router", "gate", "up", "down"), kernels, strict=True):
            setattr(made, f"{role}_kernel", nnx.Param(kernel))
        return made

    def plain(x: jax.Array, *kernels: jax.Array) -> jax.Array:
        routing, (_, gate, up, down) = layer(*kernels).route(x), kernels
        order = jnp.argsort(routing.experts.ravel())
        sizes = jnp.bincount(routing.experts.ravel(), length=e)
        gate, up = (jax.lax.ragged_dot(x[order // top_k], b, sizes) for b in (gate, up))
        hidden = gating.parse(model.activation).function(gate.astype("float32"), up)
        hidden = (hidden * routing.weights.ravel()[order, None]).astype(x.dtype)
        y = jax.lax.ragged_dot(hidden, down, sizes)
        return y[jnp.argsort(order)].reshape(tokens, top_k, k).sum(1)

    flops = 6 * tokens * top_k * k * n
    return Row(
        name,
        f"{tokens} tokens of {k}, {top_k} of {e} experts of {n}",
        ((tokens, k), (k, e), (e, k, n), (e, k, n), (e, n, k)),
        {OURS: _on_kernels(lambda x, *kernels: layer(*kernels)(x)), "ragged_dot": plain},
        flops,
        2 * flops,
        weights=(1, 2, 3, 4),
    )


def rows() -> list[Row]:
    listed = [
        make(f"{family}/{name}{'-skewed' * is_skewed}", model, is_skewed)
        for family, make in (("grouped", _grouped), ("glu", _gated))
        for name, model in MODELS.items()
        for is_skewed in (False, True)
    ]
    decode = _grouped("grouped/decode", MODELS["qwen3"]._replace(rows=512), is_skewed=False)
    return [
        *listed,
        dataclasses.replace(decode, backward_flops=None, baselines={}),
        _fp8("grouped/fp8", "channel", 1, 4096),
        _fp8("grouped/fp8-blocks", "block", 7168 // 128, 4096 // 128),
        *(_layer(f"moe/{name}", model, tokens=4096) for name, model in MODELS.items()),
    ]
