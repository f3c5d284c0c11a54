"""The chart of a few rows' speed against their fastest peers."""

from pathlib import Path
from typing import Any

from benchmarks import training
from benchmarks.harness import OURS

PATH = Path(__file__).parents[1] / "docs" / "speedups.svg"
_MODELS = {
    "gpt2": "GPT-2 medium",
    "llama": "Llama-3.2-1B",
    "vit": "ViT-B/16",
    "resnet": "ResNet-50",
}
_ROWS = {
    "sdpa/causal": "Causal attention",
    "sdpa/window": "Sliding-window attention",
    "flex/documents-16k-64": "Attention over documents",
    "kda/8k": "Kimi delta attention",
    "dsa/v3.2-8k": "DeepSeek sparse attention",
    "grouped/qwen3": "Grouped GEMM",
    "matmul/gelu": "Matmul, bias, GELU",
    "conv/silu": "Convolution, bias, SiLU",
    "norm/layer-4096": "Layer norm",
    "causal/silu": "Causal convolution",
    "gnn/gat-arxiv-power": "Graph attention",
    "loss/mean": "Cross-entropy, the mean",
}


def bars(results: dict[str, Any]) -> list[tuple[str, float, str]]:
    """Each is a name, how many times faster ours is, and the fastest peer."""
    times = {
        name: results["models"][f"model/{row}"]["milliseconds"] for row, name in _MODELS.items()
    }
    peers = training.STOCK, training.HAND_TUNED, training.PYTORCH
    times = {
        name: {n: each[n] for n in (OURS, *peers) if n in each} for name, each in times.items()
    }
    both = {r["row"]: r for r in results["records"] if r["pass"] == "forward + backward"}
    for row, name in _ROWS.items():
        found = both[row]["microseconds"]
        times[name] = {peer: time for peer, time in found.items() if peer not in both[row]["notes"]}
    fastest = {
        name: min(each.keys() - {OURS}, key=each.__getitem__) for name, each in times.items()
    }
    return [(name, times[name][peer] / times[name][OURS], peer) for name, peer in fastest.items()]


def caption(speedup: float, peer: str) -> str:
    return f"{speedup:.2f} x {peer}"


def draw(results: dict[str, Any]) -> None:
    import matplotlib.pyplot as plt

    names, speedups, peers = zip(*bars(results), strict=True)
    with plt.rc_context({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9}):
        figure, axes = plt.subplots(figsize=(7.5, 4.6), layout="constrained")
        colors = ["#2a78b5" if each >= 1 else "#c8553d" for each in speedups]
        axes.barh(names, speedups, 0.7, color=colors)
        for name, speedup, peer in zip(names, speedups, peers, strict=True):
            axes.text(max(speedup, 1) + 0.05, name, caption(speedup, peer), va="center")
        axes.axvline(1, color="0.2", linewidth=0.8)
        axes.set(xlim=(0, 1.3 * max(speedups)), ylim=(len(names) - 0.4, -0.6))
        axes.set_xlabel("Speed over the fastest peer on an H100, forward + backward")
        axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(PATH, metadata={"Date": None, "Creator": None})
