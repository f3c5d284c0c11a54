"""Norms, pooling and the causal convolution, whose least cost is that of moving their arrays."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen

from benchmarks.harness import OURS, Function, Row
from benchmarks.products import PEER
from cudnn_jax import ops

Shape = tuple[int, ...]
_ELEMENTS = 2**27
_EPSILON = 1e-6
_UPDATES = 64


def _row(
    name: str,
    words: str,
    shapes: tuple[Shape, ...],
    ours: Function,
    plain: Function,
    torch: Callable[..., Any] | None = None,
    arrays: tuple[float, float] = (2, 3),
    **fields: Any,
) -> Row:
    """`arrays` is how many of the size of `x` each pass reads and writes. `torch` first takes
    PyTorch's functions."""

    def torch_peer(**_: Any) -> Any:
        from torch.nn import functional

        assert torch is not None
        return functools.partial(torch, functional)

    forward, backward = (round(2 * math.prod(shapes[0]) * count) for count in arrays)
    return Row(
        name,
        ", ".join(filter(None, [str(list(shapes[0])), words])),
        shapes,
        {OURS: ours, PEER: plain},
        flops=0,
        backward_flops=0,
        torch_peers={"PyTorch": torch_peer} if torch else {},
        moved_bytes=forward,
        backward_bytes=backward,
        is_tuned=True,
        **fields,
    )


def _flax(layer: Any, **options: Any) -> Function:
    module = layer(epsilon=_EPSILON, dtype=jnp.bfloat16, **options)

    def apply(x: jax.Array, *parameters: jax.Array) -> jax.Array:
        named = dict(zip(("scale", "bias"), parameters, strict=False))
        return module.apply({"params": named}, x, mutable="batch_stats")[0]

    return apply


def _channels_first(function: Callable[..., Any]) -> Callable[..., Any]:
    """Only a view, so that PyTorch runs its channels-last kernels."""
    return lambda f, x, *others: function(f, x.movedim(-1, 1), *others).movedim(1, -1)


def _layer(width: int, rows: int | None = None) -> Row:
    return _row(
        f"norm/layer-{width}",
        "",
        ((rows or _ELEMENTS // width, width), (width,), (width,)),
        ops.layer_norm_forward_jax,
        _flax(linen.LayerNorm),
        lambda f, x, weight, bias: f.layer_norm(x, [width], weight, bias, _EPSILON),
    )


def _rms(width: int) -> Row:
    return _row(
        f"norm/rms-{width}",
        "",
        ((_ELEMENTS // width, width), (width,)),
        ops.rms_norm_forward_jax,
        _flax(linen.RMSNorm),
        lambda f, x, weight: f.rms_norm(x, [width], weight, _EPSILON),
    )


def _rotated(width: int, rows: int | None = None) -> Row:
    def ours(x: jax.Array, weight: jax.Array) -> Any:
        result = ops.rmsnorm_rht_amax_forward_jax(x, weight, epsilon=_EPSILON, rows_per_cta=8)
        return result.out, result.amax

    def plain(x: jax.Array, weight: jax.Array) -> Any:
        matrix = functools.reduce(np.kron, [np.array([[0.5, 0.5], [0.5, -0.5]])] * 4) * 4
        runs = _flax(linen.RMSNorm)(x, weight).reshape(-1, 16)
        out = (runs @ matrix.astype(x.dtype)).reshape(x.shape)
        amax = jnp.abs(out).reshape(-1, 8 * width).max(1).astype(jnp.float32)
        return out, jax.lax.stop_gradient(amax)

    shapes = (rows or _ELEMENTS // width, width), (width,)
    return _row(f"norm/rht-{width}", "", shapes, ours, plain)


def _blocks() -> list[Row]:
    rms, layer = _flax(linen.RMSNorm), _flax(linen.LayerNorm, use_scale=False, use_bias=False)

    def residual(x: jax.Array, weight: jax.Array, stream: jax.Array) -> Any:
        result = ops.rms_norm_forward_jax(x, weight, pre_add=stream)
        return result.out, result.sum

    stream, heads, tokens = (16384, 4096), (16384, 32, 128), (64, 1024, 1152)
    return [
        _row(
            "norm/residual",
            "RMS, pre_add",
            (stream, stream[-1:], stream),
            residual,
            lambda x, weight, stream: (rms(x + stream, weight), x + stream),
            arrays=(4, 3),  # Both results get the same cotangent.
        ),
        _row(
            "norm/gated",
            "RMS, gate",
            (heads, heads[-1:], heads),
            lambda x, weight, gate: ops.rms_norm_forward_jax(x, weight, gate=gate),
            lambda x, weight, gate: rms(x, weight) * jax.nn.silu(gate),
            lambda f, x, weight, gate: f.rms_norm(x, heads[-1:], weight, _EPSILON) * f.silu(gate),
            arrays=(3, 5),
        ),
        _row(
            "norm/adaptive",
            "layer, weight and bias per sample",
            (tokens, *[(tokens[0], 1, tokens[2])] * 2),
            functools.partial(ops.layer_norm_forward_jax, zero_centered_weight=True),
            lambda x, weight, bias: layer(x) * (1 + weight) + bias,
            lambda f, x, w, bias: f.layer_norm(x, tokens[-1:], eps=_EPSILON) * (1 + w) + bias,
        ),
    ]


def _image_norms() -> list[Row]:
    batch = _flax(linen.BatchNorm, use_running_average=False)
    batch_shapes = (128, 56, 56, 256), (256,), (256,)
    group_shapes = (32, 64, 64, 512), (512,), (512,)

    def ours(x: jax.Array, weight: jax.Array, bias: jax.Array, skip: jax.Array) -> Any:
        return ops.batch_norm_forward_jax(x, weight, bias, skip=skip, activation="relu")

    def plain(x: jax.Array, weight: jax.Array, bias: jax.Array, skip: jax.Array) -> Any:
        wide = linen.BatchNorm(False, epsilon=_EPSILON, dtype=jnp.float32)
        y, _ = wide.apply({"params": {"scale": weight, "bias": bias}}, x, mutable="batch_stats")
        return jax.nn.relu(y + skip).astype(x.dtype)

    @_channels_first
    def torch_batch(f: Any, x: Any, weight: Any, bias: Any) -> Any:
        return f.batch_norm(x, None, None, weight.float(), bias.float(), True, eps=_EPSILON)

    # Their statistics need a pass of their own in each direction.
    return [
        _row(
            "norm/batch", "", batch_shapes, ops.batch_norm_forward_jax, batch, torch_batch, (3, 5)
        ),
        _row(
            "norm/batch-skip",
            "skip, relu",
            (*batch_shapes, batch_shapes[0]),
            ours,
            plain,
            lambda f, x, weight, bias, skip: f.relu(torch_batch(f, x, weight, bias) + skip),
            (4, 7),
            tolerance=2**-4,
        ),
        _row(
            "norm/instance",
            "",
            group_shapes,
            ops.instance_norm_forward_jax,
            _flax(linen.InstanceNorm),
            _channels_first(lambda f, x, w, b: f.instance_norm(x, weight=w, bias=b, eps=_EPSILON)),
            (3, 5),
        ),
        _row(
            "norm/group",
            "32 groups, silu",
            group_shapes,
            functools.partial(ops.group_norm_forward_jax, activation="silu"),
            lambda *inputs: jax.nn.silu(_flax(linen.GroupNorm)(*inputs)),
            _channels_first(lambda f, x, w, b: f.silu(f.group_norm(x, 32, w, b, _EPSILON))),
            (3, 5),
        ),
    ]


def _pool(kind: str, shape: Shape, window: int, padding: int) -> Row:
    options: Any = {"strides": (2, 2), "padding": [(padding, padding)] * 2}
    ours, flax = getattr(ops, f"{kind}_pool_forward_jax"), getattr(linen, f"{kind}_pool")
    return _row(
        f"pool/{kind}",
        f"{window}x{window}, stride 2",
        (shape,),
        lambda x: ours(x, window, **options),
        lambda x: flax(x, (window, window), **options),
        _channels_first(lambda f, x: getattr(f, f"{kind}_pool2d")(x, window, 2, padding)),
        (1.25, 1.25),
        out_shape=(shape[0], shape[1] // 2, shape[2] // 2, shape[3]),
    )


def _shifted_sums(x: jax.Array, weight: jax.Array, bias: jax.Array, segment_ids: Any = None) -> Any:
    z, length = bias.astype(jnp.float32), x.shape[1]
    for lag, tap in enumerate(weight[::-1].astype(jnp.float32)):
        earlier = jnp.pad(x, ((0, 0), (lag, 0), (0, 0)))[:, :length]
        if segment_ids is not None:
            is_same = jnp.pad(segment_ids, ((0, 0), (lag, 0)))[:, :length] == segment_ids
            earlier = jnp.where(is_same[..., None], earlier, 0)
        z += earlier * tap
    return jax.nn.silu(z).astype(x.dtype)


def _causal() -> list[Row]:
    shapes = (8, 4096, 4096), (4, 4096), (4096,)
    ours = functools.partial(ops.causal_conv1d_forward_jax, activation="silu")

    @_channels_first
    def torch(f: Any, x: Any, weight: Any, bias: Any) -> Any:
        return f.silu(f.conv1d(x, weight.T[:, None], bias, padding=3, groups=4096)[..., :-3])

    def decode(implementation: Any, x: Any, state: Any, weight: Any, **indices: Any) -> Any:
        def step(state: jax.Array, x: jax.Array) -> Any:
            options: Any = indices | {"activation": "silu", "implementation": implementation}
            result = ops.causal_conv1d_update_forward_jax(x, state, weight, **options)
            return result.state, result.out

        return jax.lax.scan(step, state, x)[1]

    ids = np.broadcast_to(np.arange(4096, dtype=np.int32) // 500, (8, 4096))
    update = Row(
        "causal/update",
        f"{_UPDATES} steps of 256 rows of 8192, width 4, silu",
        ((_UPDATES, 256, 8192), (256, 3, 8192), (4, 8192)),
        {OURS: functools.partial(decode, "triton"), PEER: functools.partial(decode, "xla")},
        flops=0,
        backward_flops=None,
        constants={"state_indices": np.random.default_rng(0).permutation(256).astype(np.int32)},
    )
    packed = _row("causal/packed", "width 4, silu, documents of 500", shapes, ours, _shifted_sums)
    return [
        _row("causal/silu", "width 4, silu", shapes, ours, _shifted_sums, torch),
        dataclasses.replace(packed, constants={"segment_ids": ids}),
        dataclasses.replace(update, is_tuned=True),
    ]


def rows() -> list[Row]:
    return [
        _layer(64),
        _layer(768, rows=131072),
        *map(_layer, (4096, 8192, 16384)),
        *map(_rms, (64, 1024, 4096, 16384)),
        _rotated(64),
        _rotated(2048),
        _rotated(7168, rows=16384),
        _rotated(16384),
        *_blocks(),
        *_image_norms(),
        _pool("max", (128, 112, 112, 64), 3, 1),
        _pool("avg", (128, 56, 56, 256), 2, 0),
        *_causal(),
    ]
