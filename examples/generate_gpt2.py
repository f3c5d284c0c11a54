"""Continues prompts with GPT-2, from a checkpoint of Hugging Face and with a paged cache."""

import argparse
import functools
import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
import tokenizers

from cudnn_jax import ops
from cudnn_jax.flax import linen as nn  # In place of `from flax import linen as nn`.

PAGE_SIZE = 16
FILES = ["config.json", "model.safetensors", "tokenizer.json"]


class Gpt2(nn.Module):
    """It takes the new tokens of all sequences in one flat array. Names are the checkpoint's."""

    layers: int
    heads: int
    width: int
    vocabulary: int
    context: int
    dtype: Any

    @nn.compact
    def __call__(self, tokens: Any, positions: Any, pools: Any, addresses: Any) -> Any:
        dense = functools.partial(nn.Dense, dtype=self.dtype)
        norm = functools.partial(nn.LayerNorm, epsilon=1e-5, dtype=self.dtype)
        embed = nn.Embed(self.vocabulary, self.width, name="wte")
        x = embed(tokens) + nn.Embed(self.context, self.width, name="wpe")(positions)
        written = []
        for layer, pool in enumerate(pools):
            name = functools.partial("h.{}.{}".format, layer)
            qkv = dense(3 * self.width, name=name("attn.c_attn"))(norm(name=name("ln_1"))(x))
            query, key, value = jnp.unstack(qkv.reshape(len(x), 3, self.heads, -1), axis=1)
            written.append(ops.kv_cache_update_forward_jax(key, value, pool, **addresses).key_pool)
            mixed = ops.paged_attention_forward_jax(query, written[-1], **addresses)
            x += dense(self.width, name=name("attn.c_proj"))(mixed.reshape(x.shape))
            up = dense(4 * self.width, activation="gelu", name=name("mlp.c_fc"))
            x += dense(self.width, name=name("mlp.c_proj"))(up(norm(name=name("ln_2"))(x)))
        last = x[addresses["query_offsets"][1:] - 1]
        return embed.attend(norm(name="ln_f")(last)), written


def load(folder: Path, dtype: Any) -> tuple[Gpt2, Any]:
    config = json.loads((folder / "config.json").read_text())
    sizes = (config[name] for name in ("n_layer", "n_head", "n_embd", "vocab_size", "n_positions"))
    params: dict[str, Any] = {}
    for path, x in safetensors.numpy.load_file(folder / "model.safetensors").items():
        layer, _, name = path.removeprefix("transformer.").rpartition(".")
        if name == "weight":
            name = "embedding" if layer in ("wte", "wpe") else ("scale", "kernel")[x.ndim - 1]
        if not layer.endswith(".attn"):  # That one is a stored causal mask.
            params.setdefault(layer, {})[name] = jnp.asarray(x)
    return Gpt2(*sizes, dtype), {"params": params}


def generate(
    model: Gpt2, weights: Any, prompts: Sequence[Sequence[int]], count: int
) -> Iterator[np.ndarray]:
    """The logits of each sequence's next token, `count` times. It goes on with the likeliest."""
    most = [-(-(len(prompt) + count) // PAGE_SIZE) for prompt in prompts]
    shape = (sum(most), PAGE_SIZE, model.heads, 2, model.width // model.heads)
    pools = [jnp.zeros(shape, model.dtype) for _ in range(model.layers)]
    table, free = np.full((len(prompts), max(most)), -1, np.int32), itertools.count()
    step = jax.jit(model.apply, donate_argnums=3)  # So that the pools are written in place.

    new, lengths = prompts, np.zeros(len(prompts), np.int32)
    for _ in range(count):
        counts = np.array([len(each) for each in new], np.int32)
        positions = np.concatenate([*map(np.arange, lengths, lengths + counts)])
        lengths = lengths + counts
        for row, length in zip(table, lengths, strict=True):  # A page is taken when it is needed.
            for place in range((row >= 0).sum(), -(-length // PAGE_SIZE)):
                row[place] = next(free)
        addresses = {
            "page_table": table.copy(),
            "key_value_seq_lengths": lengths,
            "query_offsets": np.cumsum([0, *counts], dtype=np.int32),
        }
        logits, pools = step(weights, np.concatenate(new), positions, pools, addresses)
        yield np.asarray(logits)
        new = np.argmax(logits, -1)[:, None].tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="*", default=["The Eiffel Tower is", "My favourite food"])
    parser.add_argument("--model", default="openai-community/gpt2", help="a name, or a folder")
    parser.add_argument("--tokens", type=int, default=30)
    arguments = parser.parse_args()

    folder = Path(arguments.model)
    if not folder.is_dir():
        folder = Path(huggingface_hub.snapshot_download(arguments.model, allow_patterns=FILES))
    model, weights = load(folder, "float32" if jax.default_backend() == "cpu" else "bfloat16")
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    prompts = [tokenizer.encode(prompt).ids for prompt in arguments.prompts]
    if arguments.tokens < 1 or not all(
        0 < len(p) <= model.context - arguments.tokens for p in prompts
    ):
        parser.error(f"a prompt and --tokens each need a token, and {model.context} at most in all")
    chosen = np.argmax([*generate(model, weights, prompts, arguments.tokens)], -1)
    for prompt, tokens in zip(prompts, chosen.T.tolist(), strict=True):
        print(tokenizer.decode(prompt + tokens), end="\n\n")


if __name__ == "__main__":
    main()
