"""Four models in NNX. Each is written once, on layers that are Flax's or ours."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from cudnn_jax.flax import nnx as ours
from cudnn_jax.ops._norms.api import NormOutput

DTYPE = jnp.bfloat16


@dataclasses.dataclass(frozen=True)
class Layers:
    module: Any
    attention_fn: Callable[..., jax.Array]
    is_fused: bool = False
    """Whether the module's layers are given the activations and sums around them."""
    fp8: bool = False
    is_accelerated: bool = False

    def make(self, name: str, *arguments: Any, **options: Any) -> Any:
        layer = getattr(self.module, name)
        layer = layer if self.is_fused else _with_plain_work(layer)
        options |= {"fp8": True} if self.fp8 and name == "Linear" else {}
        return layer(*arguments, **options, dtype=DTYPE, rngs=nnx.Rngs(0))


@functools.cache
def _with_plain_work(base: Any) -> Any:
    class Layer(base):
        def __init__(self, *arguments: Any, activation: str | None = None, **options: Any) -> None:
            super().__init__(*arguments, **options)
            self.then = activation

        def __call__(self, x: jax.Array, pre_add: Any = None, skip: Any = None) -> Any:
            x = x if pre_add is None else x + pre_add
            y = super().__call__(x)
            y = y if skip is None else y + skip
            y = getattr(jax.nn, self.then)(y) if self.then else y
            return y if pre_add is None else NormOutput(y, x)

    return Layer


def _jax_cudnn_attention(*arrays: jax.Array, is_causal: bool, **_: Any) -> jax.Array:
    attend = functools.partial(
        jax.nn.dot_product_attention, is_causal=is_causal, implementation="cudnn"
    )
    batch, length = arrays[0].shape[:2]
    if length % 2 == 0:
        return attend(*arrays)
    # Its backward pass refuses an odd length.
    padded = (jnp.pad(x, ((0, 0), (0, 1), (0, 0), (0, 0))) for x in arrays)
    return attend(*padded, key_value_seq_lengths=jnp.full(batch, length, jnp.int32))[:, :length]


FUSED = Layers(ours, ours.dot_product_attention, is_fused=True)
FP8 = dataclasses.replace(FUSED, fp8=True)
IMPORTED = Layers(ours, ours.dot_product_attention)
STOCK = Layers(nnx, nnx.dot_product_attention)
ACCELERATED = dataclasses.replace(STOCK, is_accelerated=True)
HAND_TUNED = Layers(nnx, _jax_cudnn_attention)


class _Block(nnx.Module):
    """GPT-2's and ViT's. It takes and gives the residual stream, and what is yet to be added."""

    def __init__(self, layers: Layers, width: int, is_causal: bool) -> None:
        self.is_causal = is_causal
        self.norms = nnx.List(layers.make("LayerNorm", width) for _ in range(2))
        self.attention = layers.module.MultiHeadAttention(
            width // 64,
            width,
            attention_fn=layers.attention_fn,
            decode=False,
            dtype=DTYPE,
            rngs=nnx.Rngs(0),
        )
        self.up = layers.make("Linear", width, 4 * width, activation="gelu")
        self.down = layers.make("Linear", 4 * width, width)

    def __call__(self, stream: jax.Array, update: jax.Array) -> tuple[jax.Array, jax.Array]:
        x = self.norms[0](stream, pre_add=update)
        x = self.norms[1](x.sum, pre_add=self.attention(x.out, is_causal=self.is_causal))
        return x.sum, self.down(self.up(x.out))


class _Trunk(nnx.Module):
    def __init__(self, layers: Layers, depth: int, length: int, width: int, causal: bool) -> None:
        self.positions = nnx.Param(jnp.zeros((1, length, width)))
        self.blocks = nnx.Sequential(*(_Block(layers, width, causal) for _ in range(depth)))
        self.norm = layers.make("LayerNorm", width)

    def __call__(self, x: jax.Array) -> jax.Array:
        x, update = self.blocks(x, jnp.broadcast_to(self.positions[...].astype(DTYPE), x.shape))
        return self.norm(x, pre_add=update).out


class Gpt2Medium(nnx.Module):
    vocabulary = 50304  # 50,257, padded as is usual.

    def __init__(self, layers: Layers, depth: int = 24) -> None:
        self.embed = nnx.Embed(self.vocabulary, 1024, dtype=DTYPE, rngs=nnx.Rngs(0))
        self.trunk = _Trunk(layers, depth, 1024, 1024, causal=True)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        return self.embed.attend(self.trunk(self.embed(tokens)))


class VitBase(nnx.Module):
    vocabulary = 1000

    def __init__(self, layers: Layers, depth: int = 12) -> None:
        self.patches = layers.make("Conv", 3, 768, (16, 16), 16)
        self.first = nnx.Param(jnp.zeros((1, 1, 768)))
        self.trunk = _Trunk(layers, depth, 197, 768, causal=False)
        self.head = layers.make("Linear", 768, self.vocabulary)

    def __call__(self, images: jax.Array) -> jax.Array:
        x = jax.lax.collapse(self.patches(images), 1, 3)
        first = jnp.tile(self.first[...].astype(DTYPE), (len(x), 1, 1))
        return self.head(self.trunk(jnp.concatenate([first, x], 1))[:, 0])


def _rotated(x: jax.Array) -> jax.Array:
    angles = jnp.outer(jnp.arange(x.shape[1]), 500_000 ** (-jnp.arange(32) / 32))[None, :, None]
    cos, sin, (a, b) = jnp.cos(angles), jnp.sin(angles), jnp.split(x, 2, -1)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1).astype(x.dtype)


class _LlamaBlock(nnx.Module):
    def __init__(self, layers: Layers) -> None:
        linear = functools.partial(layers.make, "Linear", use_bias=False)
        self.attend = layers.attention_fn
        self.norms = nnx.List(layers.make("RMSNorm", 2048) for _ in range(2))
        self.qkv = nnx.List(linear(2048, heads * 64) for heads in (32, 8, 8))
        self.out = linear(2048, 2048)
        self.gate, self.up, self.down = linear(2048, 8192), linear(2048, 8192), linear(8192, 2048)

    def __call__(self, stream: jax.Array, update: jax.Array) -> tuple[jax.Array, jax.Array]:
        x = self.norms[0](stream, pre_add=update)
        q, k, v = (layer(x.out).reshape(*stream.shape[:2], -1, 64) for layer in self.qkv)
        mixed = self.attend(_rotated(q), _rotated(k), v, is_causal=True)
        x = self.norms[1](x.sum, pre_add=self.out(mixed.reshape(stream.shape)))
        return x.sum, self.down(jax.nn.silu(self.gate(x.out)) * self.up(x.out))


class Llama1B(nnx.Module):
    vocabulary = 128256

    def __init__(self, layers: Layers, depth: int = 16) -> None:
        self.embed = nnx.Embed(self.vocabulary, 2048, dtype=DTYPE, rngs=nnx.Rngs(0))
        self.blocks = nnx.Sequential(*(_LlamaBlock(layers) for _ in range(depth)))
        self.norm = layers.make("RMSNorm", 2048)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = self.embed(tokens)
        x, update = self.blocks(x, jnp.zeros_like(x))
        return self.embed.attend(self.norm(x, pre_add=update).out)


class _ConvNorm(nnx.Module):
    def __init__(
        self, layers: Layers, sizes: tuple[int, int, int, int], activation: str | None = "relu"
    ) -> None:
        channels, features, window, stride = sizes
        self.conv = layers.make("Conv", channels, features, (window,) * 2, stride, use_bias=False)
        self.norm = layers.make("BatchNorm", features, momentum=0.9, activation=activation)

    def __call__(self, x: jax.Array, skip: Any = None) -> jax.Array:
        return self.norm(self.conv(x), skip=skip)


class _Bottleneck(nnx.Module):
    def __init__(self, layers: Layers, channels: int, width: int, stride: int) -> None:
        self.narrow = _ConvNorm(layers, (channels, width, 1, 1))
        self.mix = _ConvNorm(layers, (width, width, 3, stride))
        self.widen = _ConvNorm(layers, (width, 4 * width, 1, 1))
        changes = (channels, 4 * width, 1, stride)
        self.skip = _ConvNorm(layers, changes, None) if channels != 4 * width else None

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.widen(self.mix(self.narrow(x)), self.skip(x) if self.skip else x)


class ResNet50(nnx.Module):
    vocabulary = 1000

    def __init__(self, layers: Layers, depth: int = 6) -> None:
        self.stem, self.pool = _ConvNorm(layers, (3, 64, 7, 2)), layers.module.max_pool
        blocks, channels = [], 64
        for width, count in ((64, 3), (128, 4), (256, 6), (512, 3)):
            for place in range(min(count, depth)):
                stride = 2 if place == 0 and width > 64 else 1
                blocks.append(_Bottleneck(layers, channels, width, stride))
                channels = 4 * width
        self.blocks = nnx.Sequential(*blocks)
        self.head = layers.make("Linear", channels, self.vocabulary)

    def __call__(self, images: jax.Array) -> jax.Array:
        x = self.pool(self.stem(images), (3, 3), (2, 2), "SAME")
        return self.head(self.blocks(x).mean((1, 2)))
