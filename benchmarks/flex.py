"""Flex attention against PyTorch's, under the four usual masks."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from benchmarks import attention, pytorch
from benchmarks.harness import OURS, Row
from cudnn_jax import ops
from cudnn_jax.ops import KeyIntervals

_SHAPES = (4, 4096, 32, 128), (1, 16384, 32, 64), (1, 65536, 8, 128)
_WINDOW, _PREFIX, _DOCUMENTS = 1024, 1000, (256, 2048)


class _Mask(NamedTuple):
    description: str
    intervals: Callable[[int, Any], KeyIntervals]
    """From the length and the segment ids."""
    is_visible: Callable[..., Any]
    """From the segment ids, and the numbers of the sequence, the query and the key."""

    def ours(
        self, query: jax.Array, key: jax.Array, value: jax.Array, segment_ids: jax.Array
    ) -> jax.Array:
        intervals = self.intervals(query.shape[1], segment_ids)
        return ops.flex_attention_forward_jax(query, key, value, intervals, implementation="triton")

    def peers(self) -> dict[str, Callable[..., Any]]:
        return {"FlexAttention": functools.partial(pytorch.flex_attention, self.is_visible)}


MASKS = {
    "causal": _Mask("causal", lambda n, _: KeyIntervals.causal(n), lambda _, b, i, j: j <= i),
    "window": _Mask(
        f"causal, window of {_WINDOW}",
        lambda n, _: KeyIntervals.window(n, (_WINDOW - 1, 0)),
        lambda _, b, i, j: (j <= i) & (i - j < _WINDOW),
    ),
    "documents": _Mask(
        "causal, documents of {} to {}".format(*_DOCUMENTS),
        lambda n, ids: KeyIntervals.causal(n) & KeyIntervals.documents(ids),
        lambda ids, b, i, j: (ids[b, i] == ids[b, j]) & (j <= i),
    ),
    "prefix": _Mask(
        f"causal after a prefix of {_PREFIX}",
        lambda n, _: KeyIntervals.prefix_lm(n, _PREFIX),
        lambda _, b, i, j: (j <= i) | (j < _PREFIX),
    ),
}


def _segment_ids(batch: int, length: int) -> np.ndarray:
    sizes = np.random.default_rng(0).integers(*_DOCUMENTS, (batch, length // _DOCUMENTS[0]))
    return np.array([np.repeat(np.arange(len(each)), each)[:length] for each in sizes], np.int32)


def _row(name: str, mask: _Mask, shape: tuple[int, int, int, int]) -> Row:
    batch, length, _, head_dim = shape
    ids = _segment_ids(batch, length)

    # A sample of the queries is enough for the share of the limit.
    b, i, j = np.ix_(range(batch), range(0, length, length // 256 + 1), range(length))
    visible = float(np.mean(mask.is_visible(ids, b, i, j)))
    row = attention.row(
        f"flex/{name}-{length // 1024}k-{head_dim}", mask.description, shape, visible=visible
    )
    return dataclasses.replace(
        row,
        candidates={OURS: mask.ours},
        constants={"segment_ids": ids},
        torch_peers=mask.peers(),
        torch_heads_first=True,
    )


def rows() -> list[Row]:
    return [_row(name, mask, shape) for name, mask in MASKS.items() for shape in _SHAPES]
