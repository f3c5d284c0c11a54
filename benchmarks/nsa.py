"""The steps of native sparse attention, at the sizes of its paper."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import pytorch
from benchmarks.attention import beside_cudnn
from benchmarks.dsa import PEER, in_parts
from benchmarks.harness import OURS, Row
from cudnn_jax import ops
from cudnn_jax.ops import nsa

MASKED = "plain JAX with a mask"
HEADS, KEY_HEADS, VALUE_WIDTH = 64, 4, 128
RATIO, BLOCK, PICKED, WINDOW = 16, 64, 16, 512
SHORT, LONG, WIDE = 8192, 65536, 192
ROUNDS = 3
"""Of the long rows, whose peers take up to seconds."""
_FIRST, _LAST = 1, 2
_compress = functools.partial(nsa.compression_attention_forward_jax, ratio=RATIO)
_pick = functools.partial(nsa.top_k_reduction_forward_jax, ratio=RATIO, implementation="triton")


def _shapes(length: int, keys: int, width: int) -> tuple[tuple[int, ...], ...]:
    return (1, length, HEADS, width), (1, keys, KEY_HEADS, width), (1, keys, KEY_HEADS, VALUE_WIDTH)


def _labels(name: str, what: str, length: int, width: int) -> tuple[str, str]:
    return (
        f"nsa/{name}-{length // 1024}k" + f"-{width}" * (width != VALUE_WIDTH),
        f"{length} tokens, {HEADS}:{KEY_HEADS} heads of {width}, {what}",
    )


def _row(
    name: str, what: str, sizes: tuple[int, int, int], seen: float, candidates: Any, **more: Any
) -> Row:
    """Of an attention in which a query sees `seen` keys on average."""
    length, _, width = sizes
    pairs = 2 * length * seen * HEADS
    return Row(
        *_labels(name, what, length, width),
        _shapes(*sizes),
        candidates,
        pairs * (width + VALUE_WIDTH),
        pairs * (3 * width + 2 * VALUE_WIDTH),
        out_shape=(1, length, HEADS, VALUE_WIDTH),
        **more,
    )


def _logits(query: jax.Array, keys: jax.Array) -> jax.Array:
    """Of one query `[N, D]` and its keys `[K, S, D]`."""
    groups = query.reshape(KEY_HEADS, -1, query.shape[1])
    products = jnp.einsum("kgd,ksd->kgs", groups, keys, preferred_element_type=jnp.float32)
    return products * query.shape[1] ** -0.5


def _attend(query: jax.Array, keys: jax.Array, values: jax.Array, mask: jax.Array) -> jax.Array:
    logits = jnp.where(mask[..., None, :], _logits(query, keys.astype(query.dtype)), -1e30)
    out = jax.nn.softmax(logits).astype(query.dtype) @ values.astype(query.dtype)
    return jnp.where(mask.any(), out, 0).reshape(HEADS, -1)


def _by_head(*arrays: jax.Array) -> list[jax.Array]:
    """In float32, since their gradients are long sums."""
    return [x[0].swapaxes(0, 1).astype(jnp.float32) for x in arrays]


def _tokens(query: jax.Array) -> jax.Array:
    return jnp.arange(query.shape[1])[None]


def _plain_compression(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
    keys, values = _by_head(key, value)

    def one(query: jax.Array, token: jax.Array) -> jax.Array:
        return _attend(query, keys, values, jnp.arange(key.shape[1]) < (token + 1) // RATIO)

    return in_parts(one, query, _tokens(query), at_once=1024)


def _plain_top_k(query: jax.Array, key: jax.Array, lse: jax.Array | None = None) -> jax.Array:
    keys, block = key[0].swapaxes(0, 1), jnp.arange(query.shape[1] // BLOCK)

    def one(query: jax.Array, token: jax.Array, lse: jax.Array | None = None) -> jax.Array:
        logits = _logits(query, keys)
        if lse is None:
            lse = jax.nn.logsumexp(logits, 2, where=jnp.arange(key.shape[1]) < (token + 1) // RATIO)
        weights = jnp.exp(logits - lse.reshape(KEY_HEADS, -1, 1))
        scores = weights.sum(1).reshape(KEY_HEADS, len(block), -1).sum(2)
        wins = (block < _FIRST) | (block >= (token + 1) // BLOCK - _LAST)
        scores = jnp.where(block > token // BLOCK, -1, jnp.where(wins, jnp.inf, scores))
        best, at = jax.lax.top_k(scores, PICKED)
        return jnp.where(best < 0, -1, at)

    return in_parts(one, query, _tokens(query), *[] if lse is None else [lse], at_once=1024)


def _plain_selection(query: Any, key: Any, value: Any, block_indices: Any) -> jax.Array:
    blocks = [x.reshape(KEY_HEADS, -1, BLOCK, x.shape[2]) for x in _by_head(key, value)]

    def one(query: jax.Array, token: jax.Array, listed: jax.Array) -> jax.Array:
        head = jnp.arange(KEY_HEADS)[:, None]
        keys, values = (jax.lax.collapse(x[head, listed].astype(query.dtype), 1, 3) for x in blocks)
        places = jax.lax.collapse(listed[..., None] * BLOCK + jnp.arange(BLOCK), 1)
        return _attend(query, keys, values, (places >= 0) & (places <= token))

    return in_parts(one, query, _tokens(query), block_indices)


def _masked_selection(query: Any, key: Any, value: Any, block_indices: Any) -> jax.Array:
    (keys, values), tokens = _by_head(key, value), _tokens(query)

    def one(query: jax.Array, token: jax.Array, listed: jax.Array) -> jax.Array:
        is_listed = (listed[..., None] == jnp.arange(key.shape[1] // BLOCK)).any(1)
        return _attend(query, keys, values, is_listed.repeat(BLOCK, 1) & (tokens <= token))

    return in_parts(one, query, tokens, block_indices, at_once=512)


def _plain_window(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
    """Each run of `WINDOW` queries meets its own keys, and those of the run before."""

    def in_runs(x: jax.Array) -> jax.Array:
        return x.reshape(1, -1, WINDOW, *x.shape[2:])

    def in_pairs(x: jax.Array) -> jax.Array:
        return jnp.concatenate([jnp.roll(in_runs(x), 1, 1), in_runs(x)], 2).swapaxes(2, 3)

    def one(queries: Any, keys: Any, values: Any, tokens: Any) -> jax.Array:
        places = tokens[0] + jnp.arange(-WINDOW, WINDOW)
        lags = tokens[:, None] - places
        mask = (places >= 0) & (lags >= 0) & (lags < WINDOW)
        return jax.vmap(_attend, (0, None, None, 0))(queries, keys, values, mask)

    runs = in_runs(query), in_pairs(key), in_pairs(value), in_runs(_tokens(query))
    return jax.lax.collapse(in_parts(one, *runs, at_once=8), 1, 3)


def _fla(block_indices: Any) -> Callable[..., Any]:
    from fla.ops.nsa import parallel_nsa

    pytorch.shorten_triton_tuning()
    return functools.partial(
        parallel_nsa, block_indices=block_indices, block_counts=PICKED, block_size=BLOCK
    )


@functools.cache
def _lists(length: int, run: int) -> np.ndarray:
    """The blocks that always win, and a random one from each of equal stretches of the others.

    A query draws each slot anew with a chance of `1 / run`, and else keeps its neighbour's.
    """
    draw, token = np.random.default_rng(0), np.arange(length)[:, None, None]
    own, slot = token // BLOCK, np.arange(PICKED)
    free = PICKED - _FIRST - _LAST - 1
    shape, others = (length, KEY_HEADS, PICKED), own - _LAST - _FIRST
    drawn = np.maximum.accumulate(np.where(draw.random(shape) < 1 / run, token, 0))
    low, high = ((slot - _FIRST + end) * others // free for end in (0, 1))
    shares = np.take_along_axis(draw.random(shape), drawn, 0)
    picked = _FIRST + low + (shares * (high - low)).astype(int)
    picked = np.where(slot >= _FIRST + free, own + slot + 1 - PICKED, picked)
    picked = np.where((slot < _FIRST) | (own < PICKED), np.where(slot <= own, slot, -1), picked)
    return picked[None].astype(np.int32)


def _compression(length: int, width: int = VALUE_WIDTH) -> Row:
    def with_mask(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
        mask = jnp.arange(key.shape[1]) < (_tokens(query)[..., None] + 1) // RATIO
        out = jax.nn.dot_product_attention(query, key, value, mask=mask, implementation="cudnn")
        return jnp.where(mask.any(2)[..., None, None], out, 0)

    default_first: Any = ("cudnn", "triton") if width == WIDE else ("triton", "cudnn")
    ours, other = (functools.partial(_compress, implementation=name) for name in default_first)
    return _row(
        "compression",
        f"a key for each {RATIO}",
        (length, length // RATIO, width),
        length / RATIO / 2,
        {OURS: ours, PEER: _plain_compression, "jax.nn cudnn": with_mask},
        baselines={other.keywords["implementation"]: other},
    )


def _top_k(length: int, width: int = VALUE_WIDTH) -> Row:
    def with_lse(query: jax.Array, key: jax.Array) -> list[jax.Array]:
        _, lse = _compress(query, key, key, return_residual=True)
        return [query, key, lse]

    # The two give their indices in different orders.
    candidates = {
        OURS: lambda *x: _pick(*x).sum(3),
        PEER: lambda *x: _plain_top_k(*x).sum(3),
    }
    return Row(
        *_labels("top-k", f"{PICKED} blocks of {BLOCK}", length, width),
        _shapes(length, length // RATIO, width)[:2],
        candidates,
        length * (length // RATIO) * HEADS * width,
        None,
        prepare=dict.fromkeys(candidates, with_lse),
        tolerance=2**-8,
        out_shape=(1, length, KEY_HEADS, 2 * PICKED),
    )


def _selection(length: int, width: int = VALUE_WIDTH, run: int = 1, **peers: Any) -> Row:
    ours = functools.partial(nsa.selection_attention_forward_jax, implementation="triton")
    return _row(
        "selection" if run == 1 else "selection-alike",
        f"{PICKED} blocks of {BLOCK}" + f", each kept for {run} queries on average" * (run > 1),
        (length, length, width),
        (_lists(length, run) >= 0).sum(3).mean() * BLOCK - BLOCK / 2,
        {OURS: ours, **peers},
        constants={"block_indices": _lists(length, run)},
        torch_peers={"FLA": _fla, "FLA as a graph": pytorch.Captured(_fla)},
    )


def _window(length: int) -> Row:
    stock = functools.partial(jax.nn.dot_product_attention, implementation="cudnn")
    candidates = {
        OURS: nsa.sliding_window_attention_forward_jax,
        PEER: _plain_window,
        "jax.nn cudnn": functools.partial(stock, is_causal=True, local_window_size=(WINDOW - 1, 0)),
    }
    sizes = length, length, VALUE_WIDTH
    return beside_cudnn(_row("window", f"a window of {WINDOW}", sizes, WINDOW, candidates))


def _mixed(branches: Callable[..., Any], query: Any, key: Any, value: Any) -> jax.Array:
    """Keys are compressed by their mean, and the gates are three of the query's channels."""
    short = (x.reshape(1, -1, RATIO, *x.shape[2:]).mean(2) for x in (key, value))
    gates = jax.nn.sigmoid(query[..., :3])
    first, second, third = branches(query, key, value, *short)
    return gates[..., :1] * first + gates[..., 1:2] * second + gates[..., 2:] * third


def _block(length: int, width: int = VALUE_WIDTH) -> Row:
    def ours(query: Any, key: Any, value: Any, *short: Any) -> Any:
        coarse, lse = _compress(query, *short, return_residual=True)
        blocks = _pick(query, short[0], lse)
        return (
            coarse,
            nsa.selection_attention_forward_jax(query, key, value, blocks, implementation="triton"),
            nsa.sliding_window_attention_forward_jax(query, key, value),
        )

    def plain(query: Any, key: Any, value: Any, *short: Any) -> Any:
        blocks = _plain_top_k(*jax.lax.stop_gradient((query, short[0])))
        selected = _plain_selection(query, key, value, blocks)
        return _plain_compression(query, *short), selected, _plain_window(query, key, value)

    dense = functools.partial(ops.sdpa_forward_jax, is_causal=True)
    return _row(
        "block",
        "all steps and their gates",
        (length, length, width),
        length / RATIO / 2 + PICKED * BLOCK + WINDOW,
        {OURS: functools.partial(_mixed, ours), PEER: functools.partial(_mixed, plain)},
        baselines={"dense causal": dense},
    )


def rows() -> list[Row]:
    plain: Any = {PEER: _plain_selection}
    masked: Any = plain | {MASKED: _masked_selection}
    found = [
        *(_compression(SHORT), _compression(LONG), _compression(LONG, WIDE)),
        *(_top_k(SHORT), _top_k(LONG), _top_k(LONG, WIDE)),
        *(_selection(SHORT, **masked), _selection(SHORT, WIDE)),
        *(_selection(LONG, **plain), _selection(LONG, WIDE), _selection(LONG, run=4)),
        *(_window(SHORT), _window(LONG)),
        *(_block(SHORT), _block(LONG), _block(LONG, WIDE)),
    ]
    return [dataclasses.replace(r, rounds=ROUNDS) if LONG in r.shapes[0] else r for r in found]
