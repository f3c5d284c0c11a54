"""PyTorch peers, on the same GPU memory as the JAX candidates. PyTorch is imported only if used."""

import dataclasses
import functools
import importlib.util
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from cudnn_jax._primitive.tuning import clock

_SHORTEST_COMPILED_MASK = 2**16


@dataclasses.dataclass(frozen=True)
class _Pending:
    """Results that `jax.block_until_ready` can wait for."""

    tensors: Any

    def block_until_ready(self) -> "_Pending":
        import torch

        torch.cuda.synchronize()
        return self


@dataclasses.dataclass(frozen=True)
class Captured:
    """A peer that is replayed as a CUDA graph, since its dispatch would limit it."""

    peer: Callable[..., Any]

    def __call__(self, **constants: Any) -> Any:
        return self.peer(**constants)


def as_call(
    peer: Callable[..., Any],
    inputs: Sequence[jax.Array],
    d_out: jax.Array | None,
    constants: Mapping[str, jax.Array],
    heads_first: bool,
) -> Callable[[], Any]:
    """The forward pass, and with `d_out` the backward pass too."""
    import torch

    def tensor(x: jax.Array) -> Any:
        shared = torch.from_dlpack(x)
        return shared.transpose(1, 2).contiguous().transpose(1, 2) if heads_first else shared

    jax.block_until_ready((inputs, d_out, constants))
    function = peer(**jax.tree.map(torch.from_dlpack, constants))
    tensors = [tensor(x).requires_grad_(d_out is not None) for x in inputs]
    cotangent = None if d_out is None else tensor(d_out)

    def call() -> _Pending:
        out = function(*tensors)
        return _Pending(
            out if cotangent is None else (out, torch.autograd.grad(out, tensors, cotangent))
        )

    return _replayed(call) if isinstance(peer, Captured) else call


def _replayed(call: Callable[[], _Pending]) -> Callable[[], _Pending]:
    import torch

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        call().block_until_ready()
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="relaxed"):
        results = call()

    def replay(_: Any = call) -> _Pending:  # The default keeps the graph's inputs alive.
        graph.replay()
        return results

    return replay


@functools.cache
def shorten_triton_tuning() -> None:
    """To 12 ms for each configuration. At Triton's 125, FLA's hundreds would take minutes."""
    from triton import testing

    testing.do_bench = functools.partial(testing.do_bench, warmup=2, rep=10)


def peak_bytes(call: Callable[[], _Pending]) -> int:
    import torch

    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call().block_until_ready()
    return torch.cuda.max_memory_allocated() - before


def as_jax(result: Any) -> Any:
    if not isinstance(result, _Pending):
        return result
    return jax.tree.map(lambda x: jnp.from_dlpack(x.detach().contiguous()), result.tensors)


def flex_attention(is_visible: Callable[..., Any], segment_ids: Any) -> Callable[..., Any]:
    """Compiled, and with its block mask made beforehand, as a model does for all its layers."""
    import torch
    from torch.nn.attention import flex_attention as flex

    def mask(batch: Any, _: Any, query: Any, key: Any) -> Any:
        return is_visible(segment_ids, batch, query, key)

    torch.compiler.reset()  # After a few compilations of one function it would run eagerly.
    batch, length = segment_ids.shape
    make_blocks = flex.create_block_mask
    # Run eagerly it holds every logit, but compiling it for middling lengths takes minutes.
    if length >= _SHORTEST_COMPILED_MASK:
        make_blocks = torch.compile(make_blocks, dynamic=False)
    block_mask = make_blocks(mask, batch, None, length, length, device="cuda")
    compiled = torch.compile(flex.flex_attention, dynamic=False)
    return lambda *inputs: compiled(
        *(x.transpose(1, 2) for x in inputs), block_mask=block_mask
    ).transpose(1, 2)


def training_steps(batches: Mapping[str, Any], rounds: int) -> dict[str, tuple[float, float]]:
    """Milliseconds and GiB of each model's step; none if a package is missing."""
    if not all(map(importlib.util.find_spec, ("torch", "torchvision", "transformers"))):
        return {}
    return {name: _training_step(name, x, y, rounds) for name, (x, y) in batches.items()}


def _training_step(name: str, inputs: Any, labels: Any, rounds: int) -> tuple[float, float]:
    import torch

    torch.backends.cudnn.benchmark = True
    torch.cuda.reset_peak_memory_stats()
    with torch.device("cuda"):
        model, labels = _model(name), torch.tensor(labels).long().flatten()
        is_images = inputs.ndim == 4
        x = torch.tensor(inputs.astype("float32" if is_images else "int64"))
    if is_images:
        model, x = model.to(memory_format=torch.channels_last), x.permute(0, 3, 1, 2)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    def step() -> _Pending:
        with torch.autocast("cuda", torch.bfloat16):
            logits = getattr(out := model(x), "logits", out)
            loss = torch.nn.functional.cross_entropy(logits.flatten(0, -2), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return _Pending(None)

    (seconds,) = clock.time_in_turn({name: step}, rounds, seconds_per_turn=0.3).values()
    return round(seconds * 1e3, 2), round(torch.cuda.max_memory_allocated() / 2**30, 1)


def _model(name: str) -> Any:
    import torchvision
    import transformers

    if name == "model/vit":
        return torchvision.models.vit_b_16()
    if name == "model/resnet":
        return torchvision.models.resnet50()
    if name == "model/gpt2":
        no_dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
        sizes = {"vocab_size": 50304, "n_embd": 1024, "n_layer": 24, "n_head": 16}
        config = transformers.GPT2Config(
            **sizes, **no_dropout, activation_function="gelu_pytorch_tanh", use_cache=False
        )
    else:
        config = transformers.LlamaConfig(
            vocab_size=128256,
            hidden_size=2048,
            intermediate_size=8192,
            num_hidden_layers=16,
            num_attention_heads=32,
            num_key_value_heads=8,
            max_position_embeddings=4096,
            tie_word_embeddings=True,
            use_cache=False,
        )
    return transformers.AutoModelForCausalLM.from_config(config)
