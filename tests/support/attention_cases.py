"""The attention problems that tests sweep: chosen ones, and seeded random ones."""

import dataclasses

import numpy as np

from tests.support import machine
from tests.support.attention import Case


def random_case(seed):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    def sometimes(value):
        return value if rng.random() < 0.35 else None

    batch, queries = pick(1, 2, 3), pick(1, 3, 16, 63, 64, 129, 256, 300)
    keys = pick(queries, queries, 1, 9, 128, 200, 384)
    key_heads, head_dim = pick(1, 2, 3), pick(8, 12, 32, 64, 80, 128, 192, 256)
    return Case(
        batch=batch,
        queries=queries,
        keys=keys,
        heads=key_heads * pick(1, 1, 2, 3),
        key_heads=key_heads,
        head_dim=head_dim,
        value_dim=pick(0, 0, 0, 20, 128),
        dtype=pick("bfloat16", "bfloat16", "float16"),
        bias=sometimes(pick("bnts", "nts", "bts", "ts", "s", "bns")),
        bias_dtype=sometimes("float32"),
        mask=sometimes(pick("bnts", "bts", "ts", "bs", "bt")),
        is_causal=pick(False, True),
        window=sometimes((pick(0, 5, 70, 140), pick(0, 3, 130))),
        query_lengths=sometimes(tuple(rng.integers(0, queries + 1, batch).tolist())),
        key_lengths=sometimes(tuple(rng.integers(0, keys + 1, batch).tolist())),
        scale=sometimes(pick(0.5, 2.0) * head_dim**-0.5),
        through_lse=pick(False, False, True),
        reproducible=pick(False, False, True),
    )


CASES = [
    Case(),
    Case(is_causal=True, dtype="float16"),
    Case(is_causal=True, key_heads=2, head_dim=128),
    Case(key_heads=1, queries=1),
    Case(queries=1, keys=1),
    Case(batch=1, heads=1, queries=1),
    Case(queries=128, keys=384, is_causal=True),
    Case(queries=384, keys=128, is_causal=True),
    Case(head_dim=192, value_dim=128, is_causal=True),
    Case(head_dim=256, through_lse=True),
    Case(is_causal=True, through_lse=True, bias="nts"),
    Case(batch=4, queries=32, keys=32, head_dim=16, mask="bs"),
    Case(batch=4, queries=32, keys=32, head_dim=16, mask="bs", bias="nts"),
    *(Case(bias=full) for full in ("ts", "nts", "bts", "bnts", "s", "bnt", "")),
    Case(bias="nts", bias_dtype="float32"),
    Case(bias="bnts", queries=384, keys=384, is_causal=True),
    Case(bias="ts", queries=384, keys=384, window=(40, 10), key_lengths=(384, 100)),
    *(
        Case(queries=256, keys=256, window=w)
        for w in ((31, 0), (16, 16), (0, 0), (300, 2), (2, 300))
    ),
    Case(queries=256, keys=256, window=(16, 16), is_causal=True, key_lengths=(256, 70)),
    Case(queries=384, keys=128, window=(20, 20)),
    Case(queries=128, keys=512, window=(20, 20)),
    Case(batch=3, key_lengths=(128, 0, 17), query_lengths=(128, 64, 0)),
    Case(batch=3, key_lengths=(128, 0, 17)),
    Case(batch=3, queries=1, keys=1024, key_heads=1, key_lengths=(1024, 0, 17)),
    Case(batch=3, key_heads=2, key_lengths=(128, 0, 17), query_lengths=(0, 64, 128)),
    Case(batch=3, query_lengths=(128, 64, 0), is_causal=True),
    Case(key_lengths=(1000, -5), query_lengths=(2**31 - 1, 100)),
    *(Case(queries=n, keys=n, bias=b) for n in (2, 77, 197, 257) for b in (None, "nts")),
    *(Case(head_dim=size, is_causal=True) for size in (7, 20, 72, 256)),
]

# Each costs a second or two in emulation, and less than that on a GPU's many host cores.
SWEEP = [random_case(seed) for seed in range(120 if machine.HAS_GPU else 40)]


INFERENCE = [
    dataclasses.replace(
        case, queries=1, keys=case.keys * 5, query_lengths=None, is_causal=False, window=None
    )
    if seed % 2
    else case
    for seed in range(64 if machine.HAS_GPU else 12)
    for case in [random_case(500 + seed)]
]
