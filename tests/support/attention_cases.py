"""The attention problems that tests sweep: chosen ones, and seeded random ones."""

import dataclasses
import functools

import numpy as np

from tests.support.attention import Case
from tests.support.score_mods import SCORE_MODS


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


def random_runs(rng, length, scattered):
    count = rng.choice([1, 2, 5, 40])
    ids = rng.integers(-1, 4, count) if scattered else rng.permutation(count + 1)[:count] - 1
    return tuple(
        zip(
            ids.tolist(),
            rng.multinomial(length, rng.dirichlet(np.ones(count))).tolist(),
            strict=True,
        )
    )


def random_case_with_options(seed):
    """Any mix of options that cuDNN takes."""
    rng, case = np.random.default_rng([1, seed]), random_case(1000 + seed)

    def sometimes(*choices):
        return choices[rng.integers(len(choices))] if rng.random() < 0.35 else None

    changes = {
        "bottom_right": bool(sometimes(True)),
        "softcap": sometimes(2.0, 30.0),
        "alibi": sometimes("n", "bn", ""),
        "sinks": sometimes("n", "bn"),
        "score_mod": sometimes(*SCORE_MODS),
        "dropout": sometimes(0.1, 0.5) or 0.0,
        "max_logit": bool(sometimes(True)),
    }
    if seed % 3:  # Else nearly every case has a bias or a mask, and so the dense layout.
        changes |= {"bias": None, "bias_dtype": None, "mask": None}
    if seed % 2:
        for field, length in (("segments", case.queries), ("key_segments", case.keys)):
            if field == "segments" or case.queries != case.keys:
                scattered = bool(sometimes(True))
                changes[field] = tuple(
                    random_runs(rng, length, scattered) for _ in range(case.batch)
                )
    case = dataclasses.replace(case, **changes)
    if case.segments and (case.bias or case.mask or case.reproducible):
        return dataclasses.replace(case, alibi=None, score_mod=None)
    return case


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

PACKED = ((0, 100), (1, 0), (2, 150)), ((7, 3), (-1, 20), (4, 200), (5, 33))
ONE_TOKEN_EACH = (tuple((i, 1 + i % 3) for i in range(60)), ((3, 128),))
SCATTERED = ((0, 30), (1, 40), (0, 58)), ((2, 10), (-1, 5), (2, 100))
packed = functools.partial(Case, queries=256, keys=256, segments=PACKED)
cache = functools.partial(
    Case,
    batch=3,
    keys=384,
    key_heads=2,
    is_causal=True,
    bottom_right=True,
    key_lengths=(384, 0, 17),
)

OPTION_CASES = [
    packed(),
    packed(is_causal=True, key_heads=2, head_dim=128, max_segments=3),
    packed(window=(20, 5), through_lse=True, head_dim=72),
    packed(is_causal=True, softcap=5.0, alibi="bn", sinks="n", max_logit=True),
    packed(is_causal=True, bias="nts", key_lengths=(256, 100)),
    packed(is_causal=True, reproducible=True, softcap=5.0),
    packed(
        keys=384, key_segments=(((2, 300), (0, 9)), ((5, 384),)), is_causal=True, bottom_right=True
    ),
    packed(is_causal=True, dropout=0.25),
    Case(segments=ONE_TOKEN_EACH, is_causal=True, dropout=0.25, max_logit=True),
    Case(segments=SCATTERED, window=(30, 0), alibi="n"),
    Case(segments=((), ())),
    Case(
        batch=3, segments=(((0, 128),),) * 3, key_lengths=(128, 0, 17), query_lengths=(128, 64, 0)
    ),
    cache(queries=1),
    cache(queries=1, window=(9, 0), softcap=5.0, sinks="n", alibi="bn", max_logit=True),
    cache(queries=40),
    cache(queries=200, window=(30, 0), query_lengths=(100, 200, 200)),
    cache(queries=200, window=(30, 400), is_causal=False),
    cache(queries=40, bias="ts", alibi="n"),
    cache(queries=40, alibi="bn", max_logit=True),
    cache(queries=40, is_causal=False, score_mod="anti_causal"),
    Case(queries=1, is_causal=True, softcap=2.0, score_mod="anti_causal", max_logit=True),
    Case(queries=16, keys=16, head_dim=256, value_dim=128, key_lengths=(7, 3), reproducible=True),
    *(
        Case(queries=200, keys=200, head_dim=h, value_dim=v, key_lengths=(170, 3), key_heads=2)
        for h, v in ((256, 128), (192, 128), (128, 64), (64, 128))
    ),
    Case(queries=1, key_heads=2, segments=(((0, 1),), ()), key_segments=(((1, 9), (0, 99)),) * 2),
    cache(queries=40, dropout=0.25),
    cache(queries=130, key_lengths=None, score_mod="relative"),
    cache(queries=130, key_lengths=None, window=(300, 0)),
    cache(queries=400, key_lengths=None),
    Case(is_causal=True, softcap=2.0),
    Case(queries=77, keys=200, softcap=2.0, bias="nts"),
    Case(is_causal=True, alibi="n"),
    Case(queries=256, keys=256, window=(40, 40), alibi="bn", key_heads=1),
    Case(is_causal=True, sinks="n", through_lse=True),
    Case(sinks="bn", mask="bt", query_lengths=(128, 9), max_logit=True),
    Case(dropout=0.25, through_lse=True),
    Case(dropout=0.25, is_causal=True, bias="nts", key_heads=2, head_dim=192, value_dim=128),
    Case(dropout=0.25, reproducible=True, queries=77, keys=200),
    Case(max_logit=True, is_causal=True),
    Case(max_logit=True, score_mod="anti_causal", key_lengths=(128, 50)),
    *(Case(queries=256, keys=256, heads=2, head_dim=16, score_mod=name) for name in SCORE_MODS),
]

SWEEP = [random_case(seed) for seed in range(40)]
OPTION_SWEEP = [random_case_with_options(seed) for seed in range(80)]


INFERENCE = [
    dataclasses.replace(
        case, queries=1, keys=case.keys * 5, query_lengths=None, is_causal=False, window=None
    )
    if seed % 2
    else case
    for seed in range(40)
    for drawn in [
        random_case(500 + seed) if seed % 4 < 2 else random_case_with_options(500 + seed // 2)
    ]
    for case in [dataclasses.replace(drawn, dropout=0.0)]
]
