"""Decoding and prefill from a cache, against peers that read the same keys from a dense array."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import attention
from benchmarks.harness import OURS, Row
from cudnn_jax import ops

SEQUENCES, KEYS, PAGE = 64, 4096, 64
PROMPT = 1024
_TABLE = (
    np.random.default_rng(0)
    .permutation(SEQUENCES * KEYS // PAGE)
    .astype(np.int32)
    .reshape(SEQUENCES, -1)
)
_LENGTHS = {"key_value_seq_lengths": np.full(SEQUENCES, KEYS, np.int32)}

paged = functools.partial(ops.paged_attention_forward_jax, implementation="cudnn")
dense = functools.partial(jax.nn.dot_product_attention, implementation="cudnn")


def _decode(name: str, description: str, **changes: Any) -> Row:
    description = f"{KEYS} keys, 8 key heads, {description}"
    row = attention.row(name, description, (SEQUENCES, 1, 32, 128), keys=KEYS, key_heads=8)
    return dataclasses.replace(row, **changes)


def _in_pages(query: jax.Array, *caches: jax.Array, interleaved: bool = False) -> list[jax.Array]:
    pools = [x.reshape(-1, PAGE, *x.shape[2:])[np.argsort(_TABLE.ravel())] for x in caches]
    return [query[:, 0], *([jnp.stack(pools, 3)] if interleaved else pools)]


def _paged(name: str, description: str, *, interleaved: bool) -> Row:
    return _decode(
        name,
        f"pages of {PAGE}{description}",
        candidates={
            OURS: paged,
            "jax.nn cudnn": lambda query, key, value, **_: dense(query, key, value)[:, 0],
        },
        constants=_LENGTHS | {"page_table": _TABLE},
        prepare={OURS: functools.partial(_in_pages, interleaved=interleaved)},
    )


def _mixed() -> Row:
    """The first sequence is a whole prompt, and each of the others decodes one token."""

    def two_calls(query: jax.Array, key: jax.Array, value: jax.Array, **_: Any) -> jax.Array:
        prompt = dense(
            query[None, :PROMPT, 0], key[:1, :PROMPT], value[:1, :PROMPT], is_causal=True
        )
        return jnp.concatenate([prompt[0], dense(query[PROMPT - 1 :], key, value)[1:, 0]])

    row = _paged("paged/mixed", "", interleaved=False)
    lengths = {"key_value_seq_lengths": np.array([PROMPT] + [KEYS] * (SEQUENCES - 1), np.int32)}
    offsets = {"query_offsets": np.array([0, *range(PROMPT, PROMPT + SEQUENCES)], np.int32)}
    return dataclasses.replace(
        row,
        description=f"{row.description}; one sequence is a prompt of {PROMPT}",
        shapes=((PROMPT + SEQUENCES - 1, 1, 32, 128), *row.shapes[1:]),
        candidates={OURS: paged, "jax.nn cudnn": two_calls},
        constants={**row.constants, **lengths, **offsets},
    )


def _update(name: str, description: str, tokens_each: int) -> Row:
    tokens = SEQUENCES * tokens_each

    def update(implementation: Any, *arrays: jax.Array, **addresses: Any) -> jax.Array:
        function = ops.kv_cache_update_forward_jax
        return function(*arrays, **addresses, implementation=implementation).key_pool

    offsets = {"query_offsets": np.arange(SEQUENCES + 1, dtype=np.int32) * tokens_each}
    return Row(
        name,
        f"{description}, 8 heads of 128, one pool",
        ((tokens, 8, 128), (tokens, 8, 128), (_TABLE.size, PAGE, 8, 2, 128)),
        {OURS: functools.partial(update, "triton"), "plain JAX": functools.partial(update, "xla")},
        flops=0,
        backward_flops=None,
        constants=_LENGTHS | offsets | {"page_table": _TABLE},
        moved_bytes=tokens * 8 * 128 * 2 * 4,
        donates=2,
    )


def rows() -> list[Row]:
    from_cache = functools.partial(
        ops.sdpa_forward_jax,
        is_causal=True,
        causal_alignment="bottom_right",
        implementation="cudnn",
    )
    return [
        _decode(
            "sdpa/decode-cache",
            "traced lengths",
            candidates={OURS: from_cache, "jax.nn cudnn": dense},
            constants=_LENGTHS,
        ),
        _paged("paged/decode", "", interleaved=False),
        _paged("paged/interleaved", ", one pool", interleaved=True),
        _mixed(),
        _update("paged/update-decode", f"{SEQUENCES} tokens", 1),
        _update("paged/update-prefill", f"{SEQUENCES} prompts of {PROMPT}", PROMPT),
    ]
