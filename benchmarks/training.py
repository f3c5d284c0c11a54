"""One optimizer step of whole models: its time, its memory, and how long it takes to compile."""

import dataclasses
import functools
import json
import math
import os
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import cudnn_jax
from benchmarks import harness, models, pytorch
from benchmarks.harness import OURS
from cudnn_jax._primitive.tuning import clock

IMPORTED, FP8, ACCELERATED = "Import only", "FP8", "Accelerated"
STOCK, HAND_TUNED, PYTORCH = "Stock Flax", "Hand-tuned Flax", "PyTorch"
ROUNDS, CURVE_STEPS, CURVE_POINTS = 7, 100, 5
TOLERANCE = 0.05

_XLA_FLAGS = "--xla_gpu_enable_triton_gemm=false"  # Timing those kernels takes many minutes.
_OPTIMIZER = optax.adamw(optax.linear_schedule(0, 2e-4, CURVE_STEPS // 4), b2=0.95)
_USUAL = {STOCK: models.STOCK, OURS: models.FUSED, IMPORTED: models.IMPORTED}
_WITH_ACCELERATED = {STOCK: models.STOCK, OURS: models.FUSED, ACCELERATED: models.ACCELERATED}
_WITH_ATTENTION = _USUAL | {HAND_TUNED: models.HAND_TUNED}


@dataclasses.dataclass(frozen=True)
class Row:
    description: str
    model: Any
    shape: tuple[int, ...]
    """Of a batch of tokens, or of images."""
    candidates: Mapping[str, models.Layers]
    """The first is the reference."""

    def batch(self) -> tuple[np.ndarray, np.ndarray]:
        rng, has_tokens = np.random.default_rng(0), len(self.shape) == 2
        labels = rng.integers(self.model.vocabulary, size=self.shape[: 1 + has_tokens], dtype="i4")
        if has_tokens:
            return np.roll(labels, 1), labels
        return rng.standard_normal(self.shape, np.float32).astype(models.DTYPE), labels


_IMAGES = (128, 224, 224, 3)
ROWS = {
    "model/gpt2": Row("GPT-2 medium, 8 x 1024", models.Gpt2Medium, (8, 1024), _WITH_ATTENTION),
    "model/llama": Row(
        "Llama-3.2-1B, 1 x 4096", models.Llama1B, (1, 4096), _WITH_ATTENTION | {FP8: models.FP8}
    ),
    "model/vit": Row("ViT-B/16, 128 images", models.VitBase, _IMAGES, _WITH_ATTENTION),
    "model/resnet": Row("ResNet-50, 128 images", models.ResNet50, _IMAGES, _USUAL),
}
ROWS |= {
    f"accelerate/{name}": dataclasses.replace(ROWS[f"model/{name}"], candidates=_WITH_ACCELERATED)
    for name in ("gpt2", "llama")
}


def measure(names: Sequence[str]) -> dict[str, Any]:
    """Each stage is a process of its own. It has to run before this one takes the GPU's memory."""
    if not names:
        return {}
    with tempfile.TemporaryDirectory() as folder:
        run = functools.partial(_run_stage, folder)
        records = run("steps", *names)
        usual = [name for name in names if ACCELERATED not in ROWS[name].candidates]
        jobs = [("compile", name, candidate) for name in usual for candidate in (OURS, STOCK)]
        jobs += [("trace", n, c) for n in names if n not in usual for c in (ACCELERATED, STOCK)]
        with ThreadPoolExecutor(max((os.cpu_count() or 1) // 2, 1)) as pool:
            seconds = pool.map(lambda job: run(*job), jobs)
            for (stage, name, candidate), each in zip(jobs, seconds, strict=True):
                records[name].setdefault(f"{stage}_seconds", {})[candidate] = each
        for name, each in run("pytorch", *usual).items() if usual else ():
            records[name]["milliseconds"][PYTORCH], records[name]["gibibytes"][PYTORCH] = each
    return records


def _run_stage(folder: str, stage: str, *arguments: str) -> Any:
    """`folder` keeps XLA's own timed choices from one stage to the next."""
    flags = f"{_XLA_FLAGS} --xla_gpu_per_fusion_autotune_cache_dir={folder}"
    variables = os.environ | {
        "XLA_FLAGS": f"{flags} {os.environ.get('XLA_FLAGS', '')}",
        "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.95",
        "XLA_PYTHON_CLIENT_PREALLOCATE": str(stage == "steps").lower(),
    }
    command = [sys.executable, "-m", __spec__.name, stage, *arguments]
    process = subprocess.run(command, env=variables, check=True, stdout=subprocess.PIPE)
    return json.loads(process.stdout)


class Step:
    """A candidate's training step. Candidates share the weights and the optimizer's state."""

    def __init__(self, row: Row, layers: models.Layers) -> None:
        abstract = nnx.eval_shape(lambda: row.model(layers))
        graph, self.weights, self.own = _split(abstract)

        def loss_of(weights: Any, own: Any, inputs: Any, labels: Any) -> Any:
            model = nnx.merge(graph, weights, own, copy=True)
            logits = model(inputs).astype(jnp.float32)
            loss = optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
            return loss, _split(model)[2]

        loss_function = cudnn_jax.accelerate(loss_of) if layers.is_accelerated else loss_of

        def step(shared: Any, own: Any, batch: Any) -> Any:
            weights, moments = shared
            both = jax.value_and_grad(loss_function, has_aux=True)
            (loss, own), gradients = both(weights, own, *batch)
            updates, moments = _OPTIMIZER.update(gradients, moments, weights)
            return (optax.apply_updates(weights, updates), moments), own, loss

        shared = self.weights, jax.eval_shape(_OPTIMIZER.init, self.weights)
        batch, start = row.batch(), time.perf_counter()
        self.traced = jax.jit(step, donate_argnums=0).trace(shared, self.own, batch)
        self.trace_seconds = time.perf_counter() - start

    def lower(self) -> "Step":
        self.lowered = self.traced.lower()
        return self

    def compile(self) -> None:
        self.program = self.lowered.compile()

    def start(self, shared: list[Any]) -> None:
        """Puts a new state in `shared`, whose old one it frees first."""
        shared.clear()
        self.own, weights = _initial(self.own), _initial(self.weights)
        shared.append((weights, _OPTIMIZER.init(weights)))

    def __call__(self, shared: list[Any], batch: Any) -> jax.Array:
        shared[0], self.own, loss = self.program(shared[0], self.own, batch)
        return loss


def _split(model: Any) -> Any:
    return nnx.split(model, nnx.Param, ...)


def _initial(types: Any) -> Any:
    """Flax's initializers would take longer to compile than the step."""

    def leaf(seed: int, path: Any, x: Any) -> jax.Array:
        words = jax.tree_util.keystr(path)
        if x.ndim == 1 or "history" in words:
            value = 0.1 if "widen" in words else 1  # A ResNet's blocks start near the identity.
            return jnp.full(x.shape, value * ("scale" in words or "var" in words), x.dtype)
        deviation = math.prod(x.shape[:-1]) ** -0.5 if x.ndim == 4 else 0.02
        return harness.normal(seed, x.shape).astype(x.dtype) * deviation

    leaves, structure = jax.tree.flatten_with_path(types)
    return jax.tree.unflatten(structure, [leaf(seed, *each) for seed, each in enumerate(leaves)])


def compiled_steps(rows: Mapping[str, Row]) -> dict[str, dict[str, Step]]:
    # Lowering tunes, so it ends before XLA begins to time kernels of its own.
    steps = {
        name: {candidate: Step(row, layers).lower() for candidate, layers in row.candidates.items()}
        for name, row in rows.items()
    }
    references, others = [], []
    for reference, *rest in (each.values() for each in steps.values()):
        references.append(reference)
        others += rest
    with ThreadPoolExecutor() as pool:
        for wave in (references, others):  # The others then find most of XLA's choices made.
            list(pool.map(Step.compile, wave))
    return steps


def record(row: Row, steps: Mapping[str, Step]) -> dict[str, Any]:
    shared: list[Any] = []
    batch, reference = jax.device_put(row.batch()), None
    for name, step in steps.items():
        step.start(shared)
        loss = step(shared, batch)
        means = jax.tree.leaves(optax.tree_utils.tree_get(shared[0][1], "mu"))
        found = [float(loss), math.hypot(*(float(jnp.linalg.norm(x)) for x in means))]
        del means
        reference = reference or found
        if not np.allclose(found, reference, TOLERANCE, 0):
            raise RuntimeError(f"{name} has the loss and gradient norm {found}, not {reference}")
    calls = {name: functools.partial(step, shared, batch) for name, step in steps.items()}
    seconds = clock.time_in_turn(calls, ROUNDS, harness.SECONDS_PER_TURN)
    return {
        "description": row.description,
        "milliseconds": {name: round(each * 1e3, 3) for name, each in seconds.items()},
        "gibibytes": {name: _gibibytes(step.program) for name, step in steps.items()},
        "losses": {n: _curve(row, steps[n], shared) for n in (OURS, FP8) if FP8 in steps},
    }


def _gibibytes(program: Any) -> float:
    sizes = program.memory_analysis()
    arrays = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return (arrays + sizes.temp_size_in_bytes) / 2**30


def _curve(row: Row, step: Step, shared: list[Any]) -> list[float]:
    """Mean losses, on the bytes of Python's standard library."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = np.frombuffer(b"".join(each.read_bytes() for each in files), np.uint8).astype("i4")
    step.start(shared)
    rng, (batch, length) = np.random.default_rng(0), row.shape
    losses = []
    for starts in rng.integers(len(text) - length, size=(CURVE_STEPS, batch, 1)):
        places = starts + np.arange(length)
        losses.append(step(shared, (text[places], text[places + 1])))
    return np.reshape(np.array(losses, float), (CURVE_POINTS, -1)).mean(1).round(3).tolist()


def _stage(stage: str, *names: str) -> Any:
    if stage == "steps":
        steps = compiled_steps({name: ROWS[name] for name in names})
        return {name: record(ROWS[name], steps.pop(name)) for name in names}
    if stage == "pytorch":
        return pytorch.training_steps({name: ROWS[name].batch() for name in names}, ROUNDS)
    row, _ = ROWS[names[0]], jax.devices()
    start = time.perf_counter()
    step = Step(row, row.candidates[names[1]])
    if stage == "trace":
        return round(step.trace_seconds, 2)
    step.lower().compile()
    return round(time.perf_counter() - start, 1)


if __name__ == "__main__":
    print(json.dumps(_stage(*sys.argv[1:])))
