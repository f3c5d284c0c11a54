"""Writes docs/performance.md and its chart from results.json: `python -m benchmarks.report`."""

import json
from pathlib import Path
from typing import Any

from benchmarks import chart, host_time, training
from benchmarks.harness import LARGEST_SLOWDOWN, OURS, ROUNDS, SECONDS_PER_TURN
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
    "Mixtures of experts": ("grouped/", "glu/", "moe/"),
    "Linear attention": ("kda/", "gdn/"),
    "DeepSeek sparse attention": ("dsa/",),
    "Native sparse attention": ("nsa/",),
    "Graphs": ("gnn/",),
    "Cross-entropy": ("loss/",),
}
_CANDIDATES = (
    OURS,
    training.ACCELERATED,
    training.IMPORTED,
    training.FP8,
    training.STOCK,
    training.HAND_TUNED,
    training.PYTORCH,
)

_TEXT = """\
# Performance

<!-- Generated from benchmarks/results.json by `python -m benchmarks.report`. -->

Measured on {platform}, with JAX {jax}, in bfloat16 unless said. No figure is from another GPU.
Attention's shapes are those of the query, `[batch, length, heads, head_dim]`, and a matmul's are
M x K x N. Times are in microseconds unless said.

![The speed of some models and ops over that of their fastest peer](speedups.svg)

## Whole models

{models}

## Stock models under `accelerate`

{accelerated}

{tables}

## Calls from outside JAX

The host's time for a warm forward call of the [other variants](variants.md), on small arrays of
float16. Pointers and CuPy's arrays go to `_standalone`. Each is the median of {host_rounds} runs of
{host_calls} calls, which do not wait for the GPU.

{host}

## Lowering

Milliseconds to lower a function under `fuse`, with its plan, in a process that has loaded cuDNN.
"Cold" has empty caches, the driver's included. Python's garbage is collected before each timing.
The first row's tuned times include importing Triton, whose version is in the cache's key.

{planning}

## Where cudnn-jax is slower

- **`sdpa/chain`.** The calls replay as one CUDA graph, so the GPU's time per launch is the limit.
  `jax.nn`'s cuDNN path is limited by the host instead, so its time varies widely with the CPU.
  At this size XLA's own kernels beat both. `implementation="triton"` comes near them, but compiles
  for each shape.
- **`sdpa/documents`, forward + backward.** Clearing the results, whose padding cuDNN does not
  write, takes a ninth of the time, and cuDNN's two passes around its backward kernel a quarter.
  Our `flex_attention` has neither, and is faster than both. With segment ids our kernels are slower
  than cuDNN's, since they first sort the ids and zero the padding in copies.
- **`norm/instance`, forward + backward.** Here the cotangent does not depend on the output, so XLA
  reads `x` once for the output and for the backward sums. A model cannot do that. With a barrier
  between the passes, ours is the faster.
- **`model/resnet` with the import alone.** XLA cannot fuse the ReLU and the skip into our batch
  norm. Given them as arguments, it is faster than stock Flax.
- **`grouped/qwen3-skewed`, against a dense product.** Padding each of its many small groups to 128
  rows adds 12% to the tiles. No grouped peer is faster.
- **`loss/tokens`, forward + backward.** It computes the logits twice, which makes four products
  for XLA's three. `loss/mean` has three, and is no more than level: each run of tokens adds to the
  weight's gradient in float32, which the tensor cores wait for.

FP8 gains little over a whole step. Its rounding takes a tenth of Llama's kernel time, and
with the scales it doubles the launches. Attention, the head and the optimizer do not change.

A fused activation gains less in forward + backward than forward. XLA computes it there in the pass
that computes its derivative, which a model cannot do. Our backward pass is two products and that
one pass, since cuDNN's kernels that scale a factor on the way in take twice as long.

Softcap, ALiBi and score functions add arithmetic for every logit, which the forward pass feels
most. They also keep a call on cuDNN, while their "causal" baseline runs on our faster kernels. On
cuDNN, nearly all of softcap's cost is the `tanh` itself.

## Method

    python -m benchmarks [filter] --json benchmarks/results.json
    python -m benchmarks.report

Each candidate is compiled with `jax.jit` and run on random data. Its output and gradients must
agree with the first peer that runs; a peer that does not is marked, and is not compared with. The
candidates then take {rounds} turns each, in shuffled order, in one process. A turn is about {turn}
ms of back-to-back calls, and the tables give the median. Runs on separate machines differ, so
compare only within a row. "Level" means within {level:.0%}. A row marked "looped" is so short that
the host's dispatch could limit it, so each candidate is called {repeats} times in one program.
XLA runs with `--xla_gpu_autotune_level=3`, at which it times its kernels and skips their check.
Rows compile side by side, which can disturb that timing, so run a row alone if its peer looks slow.
A large product is timed after each row. If it has lost over {slowdown:.0%} of its rate, in this
run or since the stored one, the GPU is throttling, and the run ends without saving that row.
On a GPU of 80 GB, the peer of `moe/qwen3` needs a run of its own, with
`XLA_PYTHON_CLIENT_MEM_FRACTION=0.93`.

"Of limit" is the least time that the row's arithmetic or memory traffic allows, over ours. The
limits are measured at the start of a run; the last gave {flops:.0f} TFLOP/s for a large product,
and {bytes:.2f} TB/s for a copy. A row that only reads can pass the copy's rate, and one in FP8 the
product's. Each array counts once, except that batch, instance and group norms must read their
inputs twice. That overstates the share of a strided 1x1 convolution, which skips most of its input,
and understates that of `norm/residual`, whose two cotangents are one array. The share of a backward
pass alone comes from the difference between the two tables.

In `sdpa/`, ours is `implementation=None`. The rows that show a "cudnn" baseline, and `sdpa/window`
and `sdpa/sinks`, run on [our own kernels](attention.md#which-kernel-runs).

A baseline is another call of ours, timed in the same turns: mostly the same without the row's
option. Where no peer has the option, "plain JAX" is `implementation="xla"`, or in a block-sparse
row a gather of the keys.
In a fusion's row it is the same formula written with `jax.lax` and `jax.nn`, and for norms and
pooling it is Flax's layers, whose variance takes one pass. Ours is then tuned, and "Runs on" gives
the winner of each op or piece. Where that is "xla", the time is of our JAX definition.
The rows `resnet50/*` are the distinct convolutions of ResNet-50 v1.5.

In a grouped row, M x K x N has equal groups, or if skewed, sizes in proportion to 1, 1/2, 1/3 and
so on, shuffled. A gated row's N counts both weights. DeepSeek-V3's rows have 16 of its 256 experts.
"Dense" is XLA's product with one matrix. PyTorch's is `torch._grouped_mm`. Pallas is JAX's
`ragged_dot_mgpu`, which has no gradient, with the best of 17 to 21 configurations in a sweep,
except in `grouped/decode`. A gated row's peer and baseline are our `grouped_gemm` and XLA's
activation. FP8 weights lie as `[E, N, K]`. The layer's peer is the same layer on
`jax.lax.ragged_dot`. In all these rows ours is `implementation="triton"`, with tuning off.

Linear attention's heads are those of the keys, then the values. All candidates normalize and
activate in their kernels. FLA is `fla-core` 0.6.2, with `chunk_kda` or `chunk_gated_delta_rule`,
tuned with 12 ms for each configuration, first at 8k tokens. It has Triton 3.6, and asks for 3.9.
The host limits its short calls, so it is also replayed as a CUDA graph. These rows run with
`--xla_gpu_enable_triton_gemm=false`.

For DeepSeek's indexer and attention, plain JAX takes 256 queries at a time, under `jax.checkpoint`;
no other number was tried. Its top-k is `jax.lax.top_k`, and both candidates also sum their indices.
Every list is full, with one random key from each of equal stretches. `dsa/indexer*` hides no key.

For native sparse attention, plain JAX likewise takes 256 to 4,096 queries at a time, and these
numbers were not tuned either. Its selection gathers blocks, or masks dense logits. A list holds the
four fixed blocks and random others, seldom shared by neighbours; in `nsa/selection-alike`
neighbours mostly agree. FLA is `parallel_nsa` with given blocks, tuned as above at 8k tokens. The
block compresses by the mean, and its branches share their keys.

The graphs are random. With power-law degrees, a node is the number of nodes times the cube of a
uniform number, at either end. All candidates get their edges sorted beforehand, and PyG's layers
have no projections. Memory is what a call needs beside its inputs, results included. The limit
counts one read of a row for each edge, so caching can beat it. `gnn/basis` mixes 16 types into 4.
Plain JAX is told that the receivers are sorted, in its gathers too. For `gnn/gat`, XLA then fuses
them with its sums, and stores no array of edges times features.

The rows of 64k tokens in `nsa/`, those of `products` and `gnn/gat-arxiv-hub` have 3 rounds.

The loss's peers round the logits to bfloat16. Plain JAX picks the label by a comparison, whose
gradient XLA fuses, and Optax by a gather. These rows run with `--xla_gpu_enable_triton_gemm=false`.

A model's step has float32 weights, bfloat16 activations, AdamW, no dropout and no remat. Its loss
and the norm of its gradient must be within 5% of stock Flax's. The candidates share one state, and
take {model_rounds} turns each. Memory is what XLA reserves for the program. Each compile time is
of a new process, in which XLA's timed choices are cached as ours are; so is each time to trace.
These processes run side by side, one for every two cores. All candidates run with
`--xla_gpu_enable_triton_gemm=false`, so cuBLAS does their products.

| Candidate | Is |
| --- | --- |
| cudnn-jax | Our NNX layers, given `activation=`, `pre_add=` and `skip=` |
| Accelerated | Stock Flax, with `accelerate` around its loss function |
| Import only | Our layers, with none of those arguments |
| FP8 | The first, with `fp8=True` in every linear layer but the tied head |
| Hand-tuned Flax | Flax's layers with `jax.nn`'s cuDNN attention; ViT's length is padded for it |
| PyTorch | From `transformers` and `torchvision`: eager, autocast, fused AdamW. Alone, unchecked |

FlashAttention-3 is `flash-attn3-jax` 0.2.3. FlexAttention is PyTorch's, compiled in the default
mode, with its block mask made beforehand and its arrays in its own order,
`[batch, heads, length, head_dim]`. Our times include listing the blocks. Other PyTorch peers run
eagerly, channels last. Each is timed if it is installed.
"""


def _table(records: list[dict[str, Any]]) -> str:
    peers = sorted({name for r in records for name in (*r["microseconds"], *r["notes"])} - {OURS})
    titles = {"runs_on": "Runs on", "baselines": "Our time over a baseline's"}
    further = [field for field in titles if any(record[field] for record in records)]
    lines = [["Row", "Shape", OURS, *peers, "Against the fastest peer", "Of limit"]]
    lines[0] += [titles[field] for field in further]
    lines.append(["---"] * 2 + ["--:"] * (len(peers) + 3) + ["---"] * len(further))
    for record in records:
        cells = {name: f"{time:,.0f}" for name, time in record["microseconds"].items()}
        for name, size in record.get("mebibytes", {}).items():
            cells[name] += f" in {size:,} MiB"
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
                *(", ".join(shares if each == "baselines" else record[each]) for each in further),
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


def model_tables(models: dict[str, dict[str, Any]]) -> str:
    def table(title: str, field: str, ratios: dict[str, tuple[str, str]]) -> list[str]:
        figures = {row: model[field] for row, model in models.items() if field in model}
        names = [name for name in _CANDIDATES if any(name in each for each in figures.values())]
        ratios = {heading: pair for heading, pair in ratios.items() if {*pair} <= {*names}}
        lines = [["Row", "Model", *names, *ratios], ["---"] * 2 + ["--:"] * len([*names, *ratios])]
        for row, found in figures.items():
            cells = [f"{found[name]:.1f}" if name in found else "" for name in names]
            pairs = ratios.values()
            cells += [f"{found[a] / found[b]:.2f}" if {a, b} <= {*found} else "" for a, b in pairs]
            lines.append([row, models[row]["description"], *cells])
        return [title, _markdown(lines)] if figures else []

    share = {
        "Ours over stock": (OURS, training.STOCK),
        "Accelerated over stock": (training.ACCELERATED, training.STOCK),
    }
    speedups = {
        "Against stock": (training.STOCK, OURS),
        "Against hand-tuned": (training.HAND_TUNED, OURS),
        "FP8 against bfloat16": (OURS, training.FP8),
        "Accelerated against stock": (training.STOCK, training.ACCELERATED),
        "Accelerated over ours": (training.ACCELERATED, OURS),
    }
    parts = table("Milliseconds for a training step:", "milliseconds", speedups)
    parts += table("Its memory in GiB, with the optimizer's state:", "gibibytes", share)
    parts += table("Seconds to trace and compile it, once tuned:", "compile_seconds", share)
    parts += table("Seconds to trace it, with the checks of its swaps:", "trace_seconds", share)
    for row, model in models.items():
        if curves := model["losses"]:
            ends = [
                (i + 1) * training.CURVE_STEPS // len(curves[OURS])
                for i in range(len(curves[OURS]))
            ]
            lines = [[row, *(f"To step {end}" for end in ends)], ["---", *["--:"] * len(ends)]]
            lines += [[name, *(f"{x:.3f}" for x in losses)] for name, losses in curves.items()]
            parts += ["Mean losses on the bytes of Python's standard library:", _markdown(lines)]
    return "\n\n".join(parts)


def _models_section(models: dict[str, dict[str, Any]], prefix: str) -> str:
    names = [name for name in training.ROWS if name.startswith(prefix)]
    missing = ", ".join(f"`{name}`" for name in names if name not in models)
    found = {name: models[name] for name in names if name in models}
    parts = [model_tables(found)] if found else []
    return "\n\n".join(parts + [f"Not measured yet: {missing}."] * bool(missing))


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


def host_table(times: dict[str, dict[str, float]]) -> str:
    callers = [*dict.fromkeys(caller for each in times.values() for caller in each)]
    lines = [["Op", *callers], ["---", *["--:"] * len(callers)]]
    lines += [[op, *(str(each.get(name, "")) for name in callers)] for op, each in times.items()]
    return _markdown(lines)


def _markdown(lines: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def render(results: dict[str, Any]) -> str:
    return _TEXT.format(
        platform=results["platform"],
        jax=results["jax"],
        models=_models_section(results["models"], "model/"),
        accelerated=_models_section(results["models"], "accelerate/"),
        tables=tables(results["records"]),
        planning=planning_table(results["planning"]),
        host=host_table(results["host_time"]),
        host_calls=host_time.CALLS,
        host_rounds=host_time.ROUNDS,
        rounds=ROUNDS,
        model_rounds=training.ROUNDS,
        turn=round(SECONDS_PER_TURN * 1000),
        level=LEVEL,
        slowdown=LARGEST_SLOWDOWN,
        repeats=clock.REPEATS,
        flops=results["limits"]["flops"] / 1e12,
        bytes=results["limits"]["bytes"] / 1e12,
    )


if __name__ == "__main__":
    stored = json.loads(RESULTS.read_text())
    PAGE.write_text(render(stored))
    chart.draw(stored)
