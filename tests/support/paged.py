"""Paged caches, made from whole sequences that an oracle can read."""

import dataclasses

import jax.numpy as jnp
import numpy as np

from tests.support.attention import Case


@dataclasses.dataclass(frozen=True)
class PagedCase:
    key_lengths: tuple[int, ...] = (300, 17, 130)
    query_lengths: tuple[int, ...] | None = None
    """None is one each, with no offsets."""
    page_size: int = 16
    interleaved: bool = False
    spare_tokens: int = 0
    attention: tuple[tuple[str, object], ...] = ()
    """Fields of the equivalent `Case`."""

    def __str__(self):
        changed = {k: v for k, v in vars(self).items() if v != getattr(PagedCase, k)}
        return ",".join(f"{k}={v}" for k, v in changed.items()).replace(" ", "") or "plain"

    @property
    def counts(self):
        return np.array(self.query_lengths or [1] * len(self.key_lengths))

    @property
    def dense(self):
        pages = max(self.key_lengths) // self.page_size + 2
        return Case(
            batch=len(self.key_lengths),
            queries=max(*self.counts.tolist(), 1),
            keys=pages * self.page_size,
            key_lengths=self.key_lengths,
            query_lengths=tuple(self.counts.tolist()),
            is_causal=True,
            bottom_right=True,
            **{"key_heads": 2} | dict(self.attention),
        )

    def flat(self, x, spare=0.0):
        """From `[batch, queries, ...]` to `[tokens, ...]`."""
        x = np.asarray(x)[np.arange(x.shape[1]) < self.counts[:, None]]
        return np.concatenate([x, np.full((self.spare_tokens, *x.shape[1:]), spare, x.dtype)])

    def arguments(self):
        """Pages that no sequence uses have entries of -1. They hold NaN, which decoding bears."""
        dense, size = self.dense, self.page_size
        inputs, options = dense.inputs(), dense.options()
        entries = dense.keys // size
        table = np.random.default_rng(0).permutation(dense.batch * entries).reshape(-1, entries)
        is_used = np.arange(entries) * size < np.array(self.key_lengths)[:, None]

        def pool(x):
            pages = np.array(x).reshape(-1, size, *x.shape[2:])
            pages[~is_used.ravel()] = 1000 if self.query_lengths else np.nan
            return pages[np.argsort(table.ravel())]

        key, value = pool(inputs["key"]), pool(inputs["value"])
        pools = (
            {"key_pool": np.stack([key, value], 3)}
            if self.interleaved
            else {"key_pool": key, "value_pool": value}
        )
        arrays = {
            "query": self.flat(inputs["query"], np.nan),
            **pools,
            "page_table": np.where(is_used, table, -1),
            "key_value_seq_lengths": np.array(self.key_lengths),
        }
        if self.query_lengths:
            arrays["query_offsets"] = np.append(0, self.counts.cumsum())
        if "sinks" in inputs:
            arrays["sinks"] = inputs["sinks"][0]
        static = {name: options.get(name) for name in ("scale", "local_window_size", "softcap")}
        return {name: jnp.asarray(x) for name, x in arrays.items()}, static


def random_paged_case(seed):
    rng = np.random.default_rng([2, seed])

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    lengths = [pick(0, 1, 64, *rng.integers(1, 400, 5).tolist()) for _ in range(pick(1, 3, 6))]
    counts = [pick(1, 1, 0, 2, length, length // 2, length + 3) for length in lengths]
    key_heads, interleaved, mixed = pick(1, 2, 3), pick(False, True), pick(False, True, True)
    attention = {
        "key_heads": key_heads,
        "heads": key_heads * pick(1, 4, 5),
        "head_dim": pick(8, 64, 80, 128, 256),
        "value_dim": 0 if interleaved else pick(0, 0, 128),
        "dtype": pick("bfloat16", "float16"),
        "window": pick(None, None, (0, 0), (40, 0), (150, 7)),
        "softcap": pick(None, None, 3.0),
        "sinks": pick(None, None, "n"),
    }
    counts, spare = (tuple(counts), pick(1, 9)) if mixed else (None, 0)
    return PagedCase(
        tuple(lengths),
        counts,
        pick(1, 2, 16, 64, 256),
        interleaved,
        spare,
        tuple(attention.items()),
    )


MIXED = PagedCase(
    key_lengths=(300, 17, 130, 50, 0), query_lengths=(200, 1, 5, 0, 1), spare_tokens=3
)
EVERYTHING = (("window", (40, 0)), ("softcap", 3.0), ("sinks", "n"))
PAGED_CASES = [
    PagedCase(),
    PagedCase(key_lengths=(64, 0, 1), interleaved=True, page_size=64),
    PagedCase(attention=EVERYTHING),
    PagedCase(attention=(("head_dim", 192), ("value_dim", 128))),
    MIXED,
    dataclasses.replace(MIXED, interleaved=True, attention=EVERYTHING),
    PagedCase(key_lengths=(5,), query_lengths=(9,), page_size=1),
    PagedCase(key_lengths=(5, 7), query_lengths=(0, 1)),
]
