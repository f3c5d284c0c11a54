"""Writes docs/performance.md from benchmarks/results.json: `python -m benchmarks.report`."""

import json
from pathlib import Path
from typing import Any

from benchmarks.harness import OURS, ROUNDS, SECONDS_PER_TURN
from benchmarks.planning import NEW_SHAPES
from cudnn_jax._primitive.tuning import clock

RESULTS = Path(__file__).with_name("results.json")
PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
LEVEL = 0.03
_FAMILIES = {
    "Attention": ("sdpa/", "paged/"),
    "Attention on our own kernels": ("sparse/", "flex/"),
    "Fusions": ("conv/", "matmul/", "fuse/", "resnet50/"),
    "Norms, pooling and causal convolution": ("norm/", "pool/", "causal/"),
}

_TEXT = """\
# Performance

<!-- Generated from benchmarks/results.json by `python -m benchmarks.report`. -->

Measured on {platform}, with JAX {jax}, in bfloat16 unless said. No other GPU has been measured.
Attention's shapes are those of the query, `[batch, length, heads, head_dim]`, and a matmul's are
M x K x N. Times are in microseconds.

{tables}

## Lowering

Milliseconds to lower a function under `fuse`, with its plan, in a process that has loaded cuDNN.
"Cold" has empty caches, the driver's included. Python's garbage is collected before each timing.

{planning}

## Where cudnn-jax is slower

- **Long causal rows, with a window too.** The time is that of cuDNN's kernel, and
  FlashAttention-3's is faster.
- **`sdpa/chain`.** The calls replay as one CUDA graph, so the GPU's time per launch is the limit.
  `jax.nn`'s cuDNN path is limited by the host instead, so its time varies widely with the CPU.
  At this size XLA's own kernels beat both.
- **`sdpa/documents`, forward + backward.** Clearing the results, whose padding cuDNN does not
  write, takes a ninth of the time, and cuDNN's two passes around its backward kernel a quarter.
  Our `flex_attention` has neither, and is faster than both.
- **`norm/instance`, forward + backward.** Here the cotangent does not depend on the output, so XLA
  reads `x` once for the output and for the backward sums. A model cannot do that. With a barrier
  between the passes, ours is the faster.

Softcap, ALiBi and score functions add arithmetic for every logit, which the forward pass feels
most. Nearly all of softcap's cost is the `tanh` itself.

## Method

    python -m benchmarks [filter] --json benchmarks/results.json
    python -m benchmarks.report

Each candidate is compiled with `jax.jit` and run on random data. Its output and gradients must
agree with the first peer that runs; a peer that does not is marked, and is not compared with. The
candidates then take {rounds} turns each, in shuffled order, in one process. A turn is about {turn}
ms of back-to-back calls, and the tables give the median. Runs on separate machines differ, so
compare only within a row. "Level" means within {level:.0%}. A row marked "looped" is so short that
the host's dispatch would limit it, so each candidate is called {repeats} times in one program.

"Of limit" is the least time that the row's arithmetic or memory traffic allows, over ours. The
limits are measured at the start of a run; the last gave {flops:.0f} TFLOP/s for a large product,
and {bytes:.2f} TB/s for a copy. A row that only reads can pass the copy's rate. Each array counts
once, except that batch, instance and group norms must read their inputs twice. That overstates the
share of a strided 1x1 convolution, which skips most of its input, and understates that of
`norm/residual`, whose two cotangents are one array. The share of a backward pass alone comes from
the difference between the two tables.

A baseline is another call of ours, timed in the same turns: mostly the same without the row's
option. Where no peer has the option, "plain JAX" is `implementation="xla"`, or in a block-sparse
row a gather of the keys.
In a fusion's row it is the same formula written with `jax.lax` and `jax.nn`, and for norms and
pooling it is Flax's layers, whose variance takes one pass. Ours is then tuned, and "Runs on" gives
the winner of each op or piece. Where that is "xla", the time is of our JAX definition.
The rows `resnet50/*` are the distinct convolutions of ResNet-50 v1.5.

FlashAttention-3 is `flash-attn3-jax` 0.2.3. FlexAttention is PyTorch's, compiled in the default
mode, with its block mask made beforehand and its arrays in its own order,
`[batch, heads, length, head_dim]`. Our times include listing the blocks. Other PyTorch peers run
eagerly, channels last. Each is timed if it is installed.
"""


def _table(records: list[dict[str, Any]]) -> str:
    peers = sorted({name for r in records for name in (*r["microseconds"], *r["notes"])} - {OURS})
    is_tuned = any(record["runs_on"] for record in records)
    lines = [["Row", "Shape", OURS, *peers, "Against the fastest peer", "Of limit"]]
    lines[0].append("Runs on" if is_tuned else "Our time over a baseline's")
    lines.append(["---"] * 2 + ["--:"] * (len(peers) + 3) + ["---"])
    for record in records:
        cells = {name: f"{time:,.0f}" for name, time in record["microseconds"].items()}
        for name, note in record["notes"].items():
            cells[name] = f"{cells[name]} ({note})" if name in cells else note
        speedup = record["speedup"]
        verdict = (
            "level" if abs(speedup - 1) <= LEVEL else "faster" if speedup > 1 else "**slower**"
        )
        ours = record["microseconds"][OURS]
        shares = [f"{ours / time:.2f} of {name}" for name, time in record["baselines"].items()]
        of_limit = f"{record['share_of_limit']:.0%}"
        if backward := record.get("backward_share_of_limit"):
            of_limit += f"; backward {backward:.0%}"
        lines.append(
            [
                record["row"] + " (looped)" * record.get("is_looped", False),
                record["description"],
                *(cells.get(name, "") for name in (OURS, *peers)),
                f"{speedup:.2f}, {verdict}",
                of_limit,
                ", ".join(record["runs_on"] or shares),
            ]
        )
    return _markdown(lines)


def tables(records: list[dict[str, Any]]) -> str:
    sections: dict[str, list[dict[str, Any]]] = {}
    by_pass = sorted(records, key=lambda record: record["pass"], reverse=True)
    for family, prefixes in _FAMILIES.items():
        for record in by_pass:
            if record["row"].startswith(prefixes):
                sections.setdefault(f"{family}, {record['pass']}", []).append(record)
    return "\n\n".join(f"## {title}\n\n{_table(each)}" for title, each in sections.items())


def planning_table(times: dict[str, dict[str, float]]) -> str:
    stages = {
        "cold": "Tuned, cold",
        "cached": "Tuned, from the disk cache",
        "first shape": "Tuning off, first shape",
        "new shape": f"The slowest of {NEW_SHAPES} further shapes",
    }
    lines = [["Row", *stages.values()], ["---", *["--:"] * len(stages)]]
    lines += [[name, *(f"{each[stage]:,.0f}" for stage in stages)] for name, each in times.items()]
    return _markdown(lines)


def _markdown(lines: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def render(results: dict[str, Any]) -> str:
    return _TEXT.format(
        platform=results["platform"],
        jax=results["jax"],
        tables=tables(results["records"]),
        planning=planning_table(results["planning"]),
        rounds=ROUNDS,
        turn=round(SECONDS_PER_TURN * 1000),
        level=LEVEL,
        repeats=clock.REPEATS,
        flops=results["limits"]["flops"] / 1e12,
        bytes=results["limits"]["bytes"] / 1e12,
    )


if __name__ == "__main__":
    PAGE.write_text(render(json.loads(RESULTS.read_text())))
